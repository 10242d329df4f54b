"""The norm."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from ddtree_jax.layers.skeleton import Scope, static


class RmsNorm(struct.PyTreeNode):
    """Scales by `offset + weight`."""

    weight: Float[Array, " channels"]
    epsilon: float = static()
    offset: float = static(default=0.0)

    @classmethod
    def declare(
        cls, scope: Scope, channels: int, epsilon: float = 1e-6, offset: float = 0.0
    ) -> Self:
        return cls(scope.tensor("weight", channels, fill=1 - offset), epsilon, offset)

    def __call__(self, x: Float[Array, "*tokens channels"]) -> Float[Array, "*tokens channels"]:
        wide = x.astype(jnp.float32)
        unit = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return (unit * (self.offset + self.weight.astype(jnp.float32))).astype(x.dtype)
