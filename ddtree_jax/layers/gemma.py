"""The parts that only Gemma's models have."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.experts import Experts
from ddtree_jax.layers.kv_cache import LayerCache
from ddtree_jax.layers.layer import Block, Hidden, Layer, Mlp
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.rope import Rotation
from ddtree_jax.layers.routing import Router, Routes
from ddtree_jax.ops.attention.mask import KeyValues
from ddtree_jax.ops.mesh import DATA, constrain
from ddtree_jax.ops.same_bits import sigmoid, times


def geglu(gate: Array, up: Array) -> Array:
    """GELU in its tanh approximation, where `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`."""
    x = gate.astype(jnp.float32)
    inner = (x + times(x**3, 0.044715)) * (2 * math.sqrt(2 / math.pi))
    return (x * sigmoid(inner)).astype(up.dtype) * up


class SandwichLayer(Layer):
    """A layer that normalises each sublayer's output as well as its input.

    Attributes:
        scale: Multiplies the whole layer's output.
    """

    _: dataclasses.KW_ONLY
    after_mixer: RmsNorm
    after_mlp: RmsNorm
    scale: Float[Array, " 1"] | None = None

    @jax.jit
    def __call__(self, x: Hidden, cache: LayerCache, block: Block) -> tuple[Hidden, KeyValues]:
        with jax.named_scope("attention"):
            mixed, pending = self.mixer(x, cache, block, self.mixer_norm, None)
        x = constrain(x + self.after_mixer(mixed), self.mesh, DATA)
        with jax.named_scope("mlp"):
            x += self.after_mlp(self.mlp(x, self.mlp_norm, None))
        return constrain(
            x if self.scale is None else times(x, self.scale), self.mesh, DATA
        ), pending


class NormedValueAttention(Attention):
    """Attention whose values go through a norm with no weight.

    If the values have no projection of their own, they share the keys'.
    """

    def project(
        self, x: Hidden, rotation: Rotation, norm: RmsNorm | None = None, fused: bool = False
    ) -> tuple[Array, None, KeyValues]:
        assert self.query_norm is not None
        assert self.key_norm is not None
        query, *others = (
            projected.reshape(*x.shape[:-1], -1, self.head_size)
            for projected in self.projections(x, norm)
        )
        value_norm = self.key_norm.replace(weight=jnp.ones_like(self.key_norm.weight))
        turned = rotation(self.query_norm(query)), rotation(self.key_norm(others[0]))
        query, keys, values = (jnp.moveaxis(y, -2, 1) for y in (*turned, value_norm(others[-1])))
        return query, None, KeyValues(keys, values)


class ScaledRouter(Router):
    _: dataclasses.KW_ONLY
    norm: RmsNorm
    expert_scales: Float[Array, " experts"]

    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Routes:
        weights, chosen = super().__call__(self.norm(x) * x.shape[-1] ** -0.5)
        return weights * self.expert_scales[chosen], chosen


class MlpBesideExperts(struct.PyTreeNode):
    """A dense MLP and a mixture of experts in parallel, whose outputs are added.

    The `norm` of a call is applied only for the MLP. The experts and their router have their own.
    """

    mlp: Mlp
    after_mlp: RmsNorm
    before_experts: RmsNorm
    experts: Experts
    after_experts: RmsNorm

    def __call__(self, x: Hidden, norm: RmsNorm | None, residual: Hidden | None) -> Hidden:
        routed = self.experts.routed(self.before_experts(x), by=x)
        both = self.after_mlp(self.mlp(x, norm)) + self.after_experts(routed)
        return both if residual is None else residual + both
