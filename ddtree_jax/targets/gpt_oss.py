"""gpt-oss (arXiv 2508.10925)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.config import FULL, SLIDING, check_layer_types, parse_stack, with_defaults
from ddtree_jax.layers.experts import Experts, dense_stack
from ddtree_jax.layers.layer import Layer, Mlp
from ddtree_jax.layers.layouts import transposed
from ddtree_jax.layers.linear import Linear, Projections
from ddtree_jax.layers.routing import Router, declare_scorer
from ddtree_jax.layers.skeleton import Scope, select
from ddtree_jax.ops.same_bits import sigmoid
from ddtree_jax.targets.assembly import assemble
from ddtree_jax.targets.family import Raw
from ddtree_jax.targets.target import Target


@dataclasses.dataclass(frozen=True)
class _ClampedSwiglu:
    slope: float
    limit: float

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate, self.limit)
        return (jnp.clip(up, -self.limit, self.limit) + 1) * gate * sigmoid(self.slope * gate)


def gpt_oss(raw: Raw, scope: Scope) -> Target:
    config = with_defaults(
        raw, "gpt_oss", understood=("experts_per_token", "initial_context_length")
    )
    hidden, chosen, bias = config.hidden_size, config.num_experts_per_tok, config.attention_bias
    # OpenAI's own code reads these two keys, and transformers reads others that must agree.
    original = config.rope_parameters.get("original_max_position_embeddings")
    for key, value in (("experts_per_token", chosen), ("initial_context_length", original)):
        if value is not None and raw.get(key, value) != value:
            raise ValueError(f"{key} is {raw[key]}, but the other keys imply {value}")
    activation = _ClampedSwiglu(float(config.swiglu_alpha), float(config.swiglu_limit))
    stack = parse_stack(config, config.layer_types)
    stack = stack.with_arithmetic(chosen=chosen, **dataclasses.asdict(activation))
    check_layer_types(stack, FULL, SLIDING)

    def layer(at: Scope, index: int) -> Layer:
        attention = Attention.declare(
            at / "self_attn", stack, index, input_bias=bias, output_bias=bias
        )
        sinks = at.tensor("self_attn.sinks", stack.heads, split=0)
        scorer = declare_scorer(at / "mlp.router", config.num_local_experts, hidden, bias=True)
        experts = _experts(at / "mlp.experts", config).replace(activation=activation)
        mlp = Experts.of(at, Router(scorer, chosen, normalise=True), experts)
        return Layer.declare(at, stack, attention.replace(sinks=sinks), mlp)

    return assemble(scope, stack, layer, config.tie_word_embeddings)


def _experts(scope: Scope, config: Any) -> Mlp:
    """Declares the experts, whose gate and up outputs alternate in one tensor.

    Unless they are quantised, their matrices are stored with the inputs first.
    """
    count, hidden, size = config.num_local_experts, config.hidden_size, config.intermediate_size

    def stack(name: str, outputs: int, inputs: int, split: int) -> Linear:
        dense = transposed(scope.tensor(name, count, inputs, outputs, split=2 - split))
        weight = scope.formats and scope.formats.stack(scope, name, (count, outputs, inputs), split)
        bias = scope.tensor(f"{name}_bias", count, outputs, split=None if split else 1, fill=0.0)
        return Linear(weight or dense_stack(dense, scope), bias)

    def every_other(first: int) -> Linear:
        outputs = np.arange(first, 2 * size, 2)
        half: Linear = jax.tree.map(lambda tensor: select(tensor, outputs, axis=1), both)
        return half

    both = stack("gate_up_proj", 2 * size, hidden, split=0)
    down = stack("down_proj", hidden, size, split=1)
    return Mlp(Projections.of(every_other(0), every_other(1)), down)
