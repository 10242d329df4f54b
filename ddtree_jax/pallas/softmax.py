"""The kernels' online softmax, in base 2, and the merging of their splits."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

# Finite, so that a query that has seen nothing subtracts no infinity from another.
_NO_PEAK = -1e30


def across(by_query: Float[Array, " queries"], width: int) -> Float[Array, "queries width"]:
    """Broadcasts along a new last axis, which Mosaic GPU does within a thread's registers."""
    return lax.broadcast_in_dim(by_query, (len(by_query), width), (0,))


class Softmax(NamedTuple):
    """For each query, the greatest scaled score so far and the sum of weights relative to it."""

    peak: Float[Array, " queries"]
    total: Float[Array, " queries"]

    @classmethod
    def empty(cls, queries: int, layout: Any) -> Self:
        """`layout` is that of the scores."""
        zeros = plgpu.layout_cast(jnp.zeros(queries, jnp.float32), layout.reduce(1))
        return cls(zeros + _NO_PEAK, zeros)

    def absorb(self, scores: Array, scale: float) -> tuple[Self, Array, Array]:
        """Returns the next state, these keys' weights, and the decay of all earlier weights."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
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


def merge_splits(
    outputs: Float[Array, "splits *queries head_size"], log_totals: Float[Array, "splits *queries"]
) -> Float[Array, "*queries head_size"]:
    """Averages the splits' normalised outputs, each by its share of the softmax. Runs in XLA."""
    if len(outputs) == 1:
        return outputs[0]
    weights = jnp.exp2(log_totals - log_totals.max(0))[..., None]
    merged = (outputs.astype(jnp.float32) * weights).sum(0) / weights.sum(0)
    return merged.astype(outputs.dtype)
