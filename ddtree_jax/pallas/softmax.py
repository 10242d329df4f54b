"""The kernels' online softmax, in base 2."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

# Finite, so that a query that has seen nothing subtracts no infinity from another.
NO_PEAK = -1e30
# The running maximum stays until a score is this far above it (FlashAttention-4), so most steps
# rescale nothing. Weights then reach 256, which float16 holds.
_SLACK = 8


def across(by_query: Float[Array, " queries"], width: int) -> Float[Array, "queries width"]:
    """Broadcasts along a new last axis, which Mosaic GPU does within a thread's registers."""
    return lax.broadcast_in_dim(by_query, (len(by_query), width), (0,))


class Softmax(NamedTuple):
    """Each query's running maximum (`peak`, approximate) and sum of weights relative to it.

    A peak is a whole number. So rescaling is exact, and a weight is rounded to 16 bits in the same
    way whichever block or split its key is in.
    """

    peak: Float[Array, " queries"]
    total: Float[Array, " queries"]

    @classmethod
    def empty(cls, queries: int, layout: Any) -> Self:
        """The state before any key has been seen. `layout` is that of the scores."""
        zeros = plgpu.layout_cast(jnp.zeros(queries, jnp.float32), layout.reduce(1))
        return cls(zeros + NO_PEAK, zeros)

    def absorb(self, scores: Array, scale: float) -> tuple[Self, Array, Array]:
        """Returns the next state, these keys' weights, and the decay of all earlier weights."""
        greatest = scores.max(axis=1) * scale
        whole = lax.round(greatest, lax.RoundingMethod.TO_NEAREST_EVEN)
        peak = jnp.where(greatest > self.peak + _SLACK, whole, self.peak)
        weights = jnp.exp2(scores * scale - across(peak, scores.shape[1]))
        decay = jnp.exp2(self.peak - peak)
        return type(self)(peak, self.total * decay + weights.sum(axis=1)), weights, decay

    def normalise(self, weighted: Array) -> Array:
        """Divides by `total`. A query that saw nothing gets zeros: its sum may be uninitialised."""
        width = weighted.shape[1]
        return jnp.where(
            across(self.total, width) == 0, 0, weighted * across(1 / self.total, width)
        )

    def log_total(self) -> Array:
        """The logarithm of the sum of `2 ** scaled score`: a split's weight in the merge."""
        return self.peak + jnp.log2(jnp.where(self.total == 0, 1, self.total))
