"""What DFlash2 adds to a drafter: convolutions along the block, and a selector of children."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ddtree_jax.models.layers import Hidden, static
from ddtree_jax.models.linear import Linear
from ddtree_jax.models.weights import Scope


class Convolution(struct.PyTreeNode):
    """One along the block before a sublayer and one after it, with taps that depend on the input.

    Attributes:
        deltas: What is added to `base`: a value for each side, tap and group of channels.
    """

    base: Float[Array, "2 taps hidden"]
    deltas: Linear

    @classmethod
    def declare(cls, scope: Scope, hidden: int, taps: int, group_size: int) -> "Convolution":
        identity = ((1.0,), *[(0.0,)] * (taps - 1))
        outputs = 2 * taps * (hidden // group_size)
        deltas = Linear.declare(scope / "kernel_projection", outputs, hidden)
        zeros = jax.tree.map(lambda tensor: dataclasses.replace(tensor, fill=0.0), deltas)
        base = scope.tensor("base_kernel", 2, taps, hidden, fill=identity)
        return cls(base, zeros)

    def __call__(self, x: Hidden) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
        """The sublayer's input, and what to apply to its output."""
        _, taps, hidden = self.base.shape
        deltas = self.deltas(x).reshape(*x.shape[:-1], 2, taps, -1)
        kernels = self.base + jnp.repeat(deltas, hidden // deltas.shape[-1], axis=-1)

        def convolve(x: Hidden, side: int) -> Hidden:
            padded = jnp.pad(x, [(0, 0), (0, 0), (taps - 1, 0), (0, 0)])
            earlier = [padded[:, :, taps - 1 - tap :][:, :, : x.shape[2]] for tap in range(taps)]
            return (kernels[..., side, :, :] * jnp.stack(earlier, axis=-2)).sum(-2)

        return convolve(x, 0), lambda output: convolve(output, 1)


class CandidateSelector(struct.PyTreeNode):
    """Scores each of a slot's `top_k` best tokens by how well it follows the token before."""

    predecessors: Float[Array, "vocab rank"]
    successors: Float[Array, "vocab rank"]
    projection: Linear
    top_k: int = static()

    @classmethod
    def declare(
        cls, scope: Scope, vocab: int, hidden: int, rank: int, top_k: int
    ) -> "CandidateSelector":
        return cls(
            predecessors=scope.tensor("predecessor_codebook", vocab, rank),
            successors=scope.tensor("successor_codebook", vocab, rank, fill=0.0),
            projection=Linear.declare(scope / "hidden_projection", rank, hidden),
            top_k=top_k,
        )

    def __call__(
        self,
        hidden: Float[Array, "*slots hidden"],
        before: Int[Array, "*slots before"],
        candidates: Int[Array, "*slots top_k"],
    ) -> Float[Array, "*slots before top_k"]:
        """What is added to each candidate's logit, for each token that may come before it."""
        left = self.predecessors[before] * self.projection.in_float32(hidden)[..., None, :]
        right = self.successors[candidates].astype(jnp.float32)
        return jnp.einsum("...pr,...cr->...pc", left, right, precision="highest")
