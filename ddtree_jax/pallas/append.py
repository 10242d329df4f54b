"""Appends to the caches of all layers in one launch, where XLA takes one for each array."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

_GRID = ("row", "head", "step")


def append_in_place(
    caches: Sequence[Float[Array, "rows heads capacity size"]],
    new: Float[Array, "caches rows heads steps size"],
    start: Int[Array, " rows"],
    count: Int[Array, " rows"],
    ring: bool = False,
    interpret: Any = None,
) -> list[Array]:
    """Writes each row's first `count` steps from `start` on, as far as the capacity goes.

    With `ring`, they wrap round, and the last of those that share a slot is kept.

    The size must be a multiple of 128, since each thread of a warpgroup moves a share.
    """
    refs = [jax.new_ref(cache) for cache in caches]
    capacity = caches[0].shape[2]

    def thread_block(new: Any, start: Any, count: Any) -> None:
        row, head, step = map(lax.axis_index, _GRID)
        slot = lax.rem(start[row] + step, capacity) if ring else start[row] + step
        has_room = step >= count[row] - capacity if ring else slot < capacity

        @pl.when((step < count[row]) & has_room)
        def _() -> None:
            # A load that followed a store would have to wait for it.
            vectors = [new[number, row, head, step] for number in range(len(refs))]
            for ref, vector in zip(refs, vectors, strict=True):
                ref[row, head, slot] = vector

    plgpu.kernel(
        thread_block,
        grid=new.shape[1:4],
        grid_names=_GRID,
        kernel_name="append_to_caches",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )(new, start, count)
    return [jax.freeze(ref) for ref in refs]
