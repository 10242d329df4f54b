"""Granite 3, dense and with experts: Llama with four constant multipliers."""

from collections.abc import Callable

from flax import struct

from ddtree_jax.layers.config import parse_stack, with_defaults
from ddtree_jax.layers.experts import Experts, declare_experts
from ddtree_jax.layers.layer import Hidden, Layer
from ddtree_jax.layers.routing import Router, declare_scorer
from ddtree_jax.layers.skeleton import Scope, static
from ddtree_jax.ops.same_bits import times
from ddtree_jax.targets.assembly import assemble
from ddtree_jax.targets.dense import llama_layer
from ddtree_jax.targets.family import Raw
from ddtree_jax.targets.target import Target

_MULTIPLIERS = (
    "attention_multiplier",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


class _ScaledOutput(struct.PyTreeNode):
    """Multiplies a sublayer's output before it is added to the residual."""

    multiplier: float = static()

    def __call__(self, x: Hidden) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
        return x, lambda output: times(output, self.multiplier)


def granite(raw: Raw, scope: Scope) -> Target:
    config = with_defaults(raw, understood=_MULTIPLIERS)
    multipliers = {key: float(getattr(config, key)) for key in _MULTIPLIERS}
    attention, embedding, residual, divisor = multipliers.values()
    chosen = config.num_experts_per_tok if raw["model_type"] == "granitemoe" else None
    stack = parse_stack(config).with_arithmetic(**multipliers, chosen=chosen)
    scaled, mlp_bias = _ScaledOutput(residual), getattr(config, "mlp_bias", False)

    def experts(at: Scope) -> Experts:
        hidden, count = stack.hidden_size, config.num_local_experts
        router = Router(declare_scorer(at / "router.layer", count, hidden), chosen or 0, True)
        names = ("input_linear.weight", "output_linear.weight")
        return Experts.of(at, router, declare_experts(at, hidden, stack.mlp_size, count, names))

    def layer(at: Scope, index: int) -> Layer:
        made = llama_layer(at, stack, index, config.attention_bias, mlp_bias)
        return made.replace(
            mixer=made.mixer.replace(scale=attention),
            mlp=made.mlp if chosen is None else experts(at / "block_sparse_moe"),
            around_mixer=scaled,
            around_mlp=scaled,
        )

    target = assemble(scope, stack, layer, config.tie_word_embeddings)
    return target.replace(embedding_scale=embedding, logit_scale=1 / divisor)
