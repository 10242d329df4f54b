"""The matmul kernel's loading warpgroup, and the ring buffer through which it feeds the others.

The loader also applies the norm's weight to the inputs, and sums their squares. The epilogue then
divides each token's sums by the root mean square, which commutes with the matmul.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.matmul.formats import SCALE_BYTES, STEP_BYTES, Codes, Format
from ddtree_jax.pallas.matmul.tiling import PANEL, Tiling
from ddtree_jax.pallas.pieces import TOKENS, by_token, down
from ddtree_jax.pallas.pipeline import fetch, swizzled

_WIDTH = 64  # of the inputs that are normalised at a time


class Ring(NamedTuple):
    """A ring buffer in shared memory. A thread block's step `i` uses stage `i % stages`.

    Attributes:
        gain, landed: With a norm: its weight, and the barriers on which TMA then arrives. The
            loader arrives on `filled` once it has applied the weight.
        filled, freed: Each stage's two barriers, which complete in turn.
    """

    x: Any
    weights: Codes
    gain: Any
    landed: Any
    filled: Any
    freed: Any

    @classmethod
    def scratch(
        cls, x: Array, weights: Codes, norm: Any, format: Format, tiling: Tiling, copies: int
    ) -> Self:
        """The ring's types, if a panel's weights arrive in so many `copies`."""
        stages, in_turn = tiling.stages, tiling.instruction == "tcgen05"

        def staged(array: Array, row_bytes: int) -> tuple[tuple[int, ...], Any]:
            return (stages, PANEL, row_bytes // array.dtype.itemsize), array.dtype

        barriers = functools.partial(plgpu.Barrier, num_barriers=stages)
        by_tma = barriers(num_arrivals=1 + bool(norm) + copies * len(jax.tree.leaves(weights)))
        return cls(
            x=swizzled((stages, tiling.tokens, format.step), x.dtype),
            weights=Codes(
                swizzled(*staged(weights.values, STEP_BYTES)),
                plgpu.SMEM(*staged(weights.scales, SCALE_BYTES)) if format.scale_steps else None,
            ),
            gain=norm and plgpu.SMEM((stages, format.step), norm.weight.dtype),
            landed=norm and by_tma,
            filled=barriers() if norm else by_tma,
            freed=barriers(num_arrivals=1 if in_turn else 2, orders_tensor_core=in_turn),
        )

    @property
    def stages(self) -> int:
        return int(self.x.shape[0])

    def stage(self, step: Array) -> Array:
        return lax.rem(step, self.stages)


def load_steps(
    ring: Ring,
    x: Any,
    weights: list[Codes],
    norm: Any,
    first: Array,
    steps: Array,
    format: Format,
) -> list[tuple[Array, Any]]:
    """Fills the ring with `steps` steps of the inputs, from step `first` on.

    Args:
        x: The reference to this tile's tokens.
        weights: References to the runs of outputs that make up this panel.

    Returns:
        With a norm, the sums of squares of each 16 tokens, with their layout.
    """

    def load(step: Array) -> None:
        stage, place = ring.stage(step), first + step
        pl.when(step >= ring.stages)(lambda: plgpu.barrier_wait(ring.freed.at[stage]))

        def copy(source: Any, block: Any, number: Array) -> None:
            columns = pl.ds(number * block.shape[-1], block.shape[-1])
            fetch(source.at[..., columns], block, (ring.landed if norm else ring.filled).at[stage])

        for number, (values, scales) in enumerate(weights):
            rows = pl.ds(number * values.shape[0], values.shape[0])
            copy(values, ring.weights.values.at[stage, rows], place)
            if format.scale_steps:
                copy(
                    scales, ring.weights.scales.at[stage, rows], lax.div(place, format.scale_steps)
                )
        copy(x, ring.x.at[stage], place)
        if norm:
            copy(norm.weight, ring.gain.at[stage], place)

    if norm is None:
        pl.loop(0, steps)(load)
        return []

    layout, chunks = by_token(_WIDTH), range(0, ring.x.shape[1], TOKENS)

    def weigh(step: Array, sums: list[Array]) -> list[Array]:
        stage, sums = ring.stage(step), list(sums)
        plgpu.barrier_wait(ring.landed.at[stage])
        for column in range(0, format.step, _WIDTH):
            columns = pl.ds(column, _WIDTH)
            gain = down(ring.gain.at[stage, columns], layout) + norm.offset
            for number, token in enumerate(chunks):
                piece = ring.x.at[stage, pl.ds(token, TOKENS), columns]
                wide = plgpu.load(piece, layout=layout).astype(jnp.float32)
                piece[...] = (wide * gain).astype(piece.dtype)
                sums[number] += wide * wide
        plgpu.commit_smem()  # Tensor cores see ordinary stores only after this fence.
        plgpu.barrier_arrive(ring.filled.at[stage])
        return sums

    # Loads run ahead by all stages but one, which the others multiply while the next is weighed.
    def weigh_and_load(step: Array, sums: list[Array]) -> list[Array]:
        sums, ahead = weigh(step, sums), step + ring.stages - 1
        pl.when(ahead < steps)(lambda: load(ahead))
        return sums

    pl.loop(0, jnp.minimum(steps, ring.stages - 1))(load)
    zeros = plgpu.layout_cast(jnp.zeros((TOKENS, _WIDTH), jnp.float32), layout)
    totals = lax.fori_loop(0, steps, weigh_and_load, [zeros] * len(chunks))
    return [(total.sum(axis=1), layout.reduce(1)) for total in totals]
