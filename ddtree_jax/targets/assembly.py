"""Assembles a target from a family's layers, the embedding, the final norm and the head."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ddtree_jax.layers.config import StackConfig
from ddtree_jax.layers.layer import Layer
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.ops.backend import backend_for
from ddtree_jax.ops.mesh import check_divides
from ddtree_jax.targets.target import Target


class TextModel(NamedTuple):
    """The scopes of a language model's parts, which multimodal checkpoints nest in several ways."""

    body: Scope
    layers: Scope
    head: Scope

    @classmethod
    def find(cls, scope: Scope) -> "TextModel":
        bodies = ("model", "model.language_model", "language_model.model")
        name = next((each for each in bodies if scope.stored_shape(f"{each}.norm.weight")), "model")
        body, outer = scope / name, scope / "language_model" if name == bodies[-1] else scope
        # transformers saves Kimi's layers under the name that its vision tower has for them.
        renamed = body.stored_shape("blocks.0.input_layernorm.weight")
        return cls(body, body / ("blocks" if renamed else "layers"), outer / "lm_head")


def assemble(
    scope: Scope,
    stack: StackConfig,
    layer: Callable[[Scope, int], Layer],
    tied: bool,
    split: Mapping[str, int] | None = None,
    repeated: Mapping[str, int] | None = None,
    norm_offset: float = 0.0,
) -> Target:
    """Puts the embedding, the final norm and the head around a family's layers.

    Args:
        layer: Declares one layer, given its scope and its index.
        tied: Whether the head is the embedding.
        split, repeated: The family's further sizes, by name, that the mesh's model axis must
            divide. One that is `repeated` may instead divide the axis.
        norm_offset: The `offset` of the final norm.
    """
    check_divides(
        scope.mesh,
        {"heads": stack.heads, "MLP columns": stack.mlp_size, **(split or {})},
        {"KV heads": stack.kv_heads, **(repeated or {})},
    )
    (at, layers, head), size = TextModel.find(scope), (stack.vocab_size, stack.hidden_size)
    # As in transformers, a head in the checkpoint is used even if the config ties the embeddings.
    tied = tied and not (head.stored_shape("weight") or head.stored_shape("weight_packed"))
    return Target(
        embedding=Linear.declare(at / "embed_tokens", *size, split=0),
        layers=tuple(layer(layers / index, index) for index in range(stack.depth)),
        norm=RmsNorm.declare(at / "norm", stack.hidden_size, stack.norm_epsilon, norm_offset),
        head=None if tied else Linear.declare(head, *size, split=0),
        config=stack,
        mesh=scope.mesh,
        backend=backend_for(scope.mesh),
    )
