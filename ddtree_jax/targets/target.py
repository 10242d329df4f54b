"""The target: the model whose output is wanted."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ddtree_jax.files.storage import digest
from ddtree_jax.layers.cache import AcceptedPath
from ddtree_jax.layers.config import StackConfig
from ddtree_jax.layers.experts import Experts
from ddtree_jax.layers.head import Head
from ddtree_jax.layers.kv_cache import commit_layers
from ddtree_jax.layers.layer import Block, Hidden, Layer
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.names import Names
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.padding import skipping_padding
from ddtree_jax.layers.skeleton import static
from ddtree_jax.ops.attention.mask import TreeMask
from ddtree_jax.ops.backend import Backend
from ddtree_jax.ops.flat import Flat
from ddtree_jax.ops.mesh import DATA, constrain
from ddtree_jax.ops.same_bits import times
from ddtree_jax.text.tokenizer import Tokenizer

LayerCaches = tuple[Any, ...]
"""A `Cache` for each layer."""


class Forward(NamedTuple):
    """The outputs of one forward pass of the target.

    Attributes:
        outputs: Each layer's hidden states; the last has the final norm applied. Under `jit`, those
            that nobody uses cost nothing.
        pending: What each node would add to each layer's cache.
        flat: The layout of the tokens, if they are flat. The outputs then have its groups and
            tokens in the place of rows and nodes.
    """

    outputs: tuple[Float[Array, "rows nodes hidden"], ...]
    pending: tuple[Any, ...]
    flat: Flat | None = None

    def features(self, layers: tuple[int, ...]) -> Float[Array, "rows nodes layers hidden"]:
        """The outputs of `layers`, stacked. With no layers, that axis is empty."""
        if not layers:
            return self.outputs[-1][:, :, None][:, :, :0]
        return jnp.stack([self.outputs[layer] for layer in layers], axis=2)


class Target(struct.PyTreeNode):
    """A language model's weights, with what is needed to use them. `load_target` makes one.

    Attributes:
        head: The output projection; None if it is tied to the embedding.
        tokenizer: None if the checkpoint has none; prompts are then token ids.
        weights: `int8` if the weights were quantised on loading, or None if they are the
            checkpoint's own.
        backend: The operations and tuning numbers for its devices.
        stop_ids: The end-of-sequence tokens, from the generation config and the tokenizer.
        attention: The implementation of attention that its forward passes, and its drafter's, use.
        embedding_scale: Multiplies the first layer's input. `embed` does not apply it.
        logit_scale, logit_cap: As `scale` and `cap` in `Head`.
        kind: The user's function that declared it, if its family is not built in.
        config_json: The text of the config that it was declared from.
    """

    embedding: Linear
    layers: tuple[Layer, ...]
    norm: RmsNorm
    head: Linear | None
    config: StackConfig = static()
    mesh: Mesh = static()
    backend: Backend = static()
    names: Names = static(default=None)
    name: str = static(default="")
    tokenizer: Tokenizer | None = static(default=None)
    weights: str | None = static(default=None)
    stop_ids: tuple[int, ...] = static(default=())
    attention: str = static(default="xla")
    embedding_scale: float = static(default=1.0)
    logit_scale: float = static(default=1.0)
    logit_cap: float | None = static(default=None)
    kind: Callable[..., "Target"] | None = static(default=None)
    config_json: str = static(default="{}")

    def __repr__(self) -> str:
        return f"Target({self.name!r}, {self.config.depth} layers, {self.weights or self.dtype})"

    @property
    def dtype(self) -> jnp.dtype:
        return self.norm.weight.dtype

    @property
    def for_prefill(self) -> "Target":
        """The same model with the implementation of attention that suits a prefill."""
        return self.replace(attention=self.backend.attention_for_prefill(self.attention))

    @property
    def output_head(self) -> Head:
        return Head(self.head or self.embedding, scale=self.logit_scale, cap=self.logit_cap)

    def identity(self) -> str:
        """A digest of the weights and the config. It leaves out the dtype and `routing_of`."""
        return digest([self.names.checksums(self), self.config.identity()])

    def embed(self, tokens: Int[Array, "rows *tokens"]) -> Float[Array, "rows *tokens hidden"]:
        return constrain(self.embedding.rows(tokens, self.dtype), self.mesh, DATA)

    def logits(
        self, hidden: Float[Array, "rows *tokens hidden"], flat: Flat | None = None
    ) -> Array:
        """The logits in float32, with each row's whole vocabulary on one device.

        If the tokens are `flat`, those of padding may be anything.
        """
        with jax.named_scope("head"):
            return constrain(skipping_padding(self.output_head, flat)(hidden), self.mesh, DATA)

    def empty_cache(self, rows: int, capacity: int) -> LayerCaches:
        """An empty KV cache for decoding, where a forward pass follows the last committed token."""
        return tuple(each.mixer.decoding_cache(rows, capacity, self.dtype) for each in self.layers)

    def __call__(
        self, tokens: Int[Array, "rows nodes"], cache: LayerCaches, mask: TreeMask
    ) -> Forward:
        """Runs one forward pass over one block of nodes in each row.

        If the mask makes the tokens flat, the pass takes only the nodes that it counts.
        """
        if tokens.size < self.backend.least_tokens:
            forward = self(tokens.repeat(2, axis=1), cache, _padded_mask(mask))
            return Forward(tuple(x[:, :1] for x in forward.outputs), forward.pending, mask.flat)
        block = Block.of(mask, self.layers, self.attention)
        x: Hidden = times(self.embed(mask.pack(tokens, axis=1)[:, None]), self.embedding_scale)
        outputs, pending = [], []
        for index, layer in enumerate(skipping_padding(self.layers, mask.flat)):
            with jax.named_scope(f"layer_{index}"):
                x, added = layer(x, cache[index], block)
            block, added = layer.mixer.hand_on(block, added)
            outputs.append(x[:, 0])
            pending.append(added)
        last = (self.backend.normalise_output or self.norm.normalise)(outputs[-1], self.norm)
        return Forward((*outputs[:-1], last), tuple(pending), mask.flat)

    def commit(self, cache: LayerCaches, forward: Forward, path: AcceptedPath) -> LayerCaches:
        """Adds the nodes of `path` to the KV cache."""
        path = path.replace(flat=forward.flat)
        return commit_layers(cache, forward.pending, path, self.mesh, self.attention)


def routing_of(target: Target) -> dict[str, str]:
    """How many experts a token takes and how they are weighted; empty if it has no experts.

    Stored digests of Qwen's models do not cover this, so it is stored beside the identity.
    """
    routers = (layer.mlp.router for layer in target.layers if isinstance(layer.mlp, Experts))
    rules = {f"top {x.chosen}{', normalised' * x.normalise}" for x in routers}
    return {"routing of experts": "; ".join(sorted(rules))} if rules else {}


def _padded_mask(mask: TreeMask) -> TreeMask:
    """The mask for a single node padded with a copy of itself. Neither sees the other."""
    bits = jnp.concatenate([mask.bits, mask.bits << 1], axis=2)
    return mask.replace(
        positions=mask.positions.repeat(2, axis=2), bits=bits, flat=None, is_chain=False
    )
