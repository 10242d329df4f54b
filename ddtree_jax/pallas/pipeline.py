"""The loading warpgroup, and the ring buffers through which it feeds the computing ones."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.schedule import Steps
from ddtree_jax.pallas.tiling import Tiling

# Shared memory is tiled by this many vectors. TMA counts in whole tiles, so a copy's offset is a
# multiple of it. Past the end, loads give zeros and stores are dropped.
_ALIGNMENT = 8
_ZEROED_AT_ONCE = 32


def aligned(length: int) -> int:
    """Rounds a length up to one that TMA takes: whole tiles, or a part of just one."""
    return max(length, 1) if length < _ALIGNMENT else length + -length % _ALIGNMENT


def swizzled(shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> Any:
    """Shared memory in the arrangement that TMA writes and the tensor cores read."""
    tile = (_ALIGNMENT, 128 // jnp.dtype(dtype).itemsize)
    transforms = (plgpu.TilingTransform(tile), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def fetch(source: Any, block: Any, barrier: Any) -> None:
    plgpu.copy_gmem_to_smem(source, block, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)


class Ring(NamedTuple):
    """A ring buffer of key blocks in shared memory; step `i` uses stage `i % stages`.

    A stage's `filled` and `freed` barriers complete in turn, and every thread that waits on one
    must arrive on the other. So no thread can fall two phases behind and miss a completion.
    """

    blocks: Any
    filled: Any
    freed: Any

    @classmethod
    def scratch(cls, tiling: Tiling, width: int, dtype: jax.typing.DTypeLike) -> Self:
        return cls(
            swizzled((tiling.stages, tiling.keys, width), dtype),
            plgpu.Barrier(num_barriers=tiling.stages),
            plgpu.Barrier(num_arrivals=tiling.warpgroups, num_barriers=tiling.stages),
        )

    def claim(self, step: Array) -> tuple[Any, Any]:
        """For the loader: waits until the stage is free, and returns it and its `filled`."""
        stage = self._stage(step)
        pl.when(step >= self.blocks.shape[0])(lambda: plgpu.barrier_wait(self.freed.at[stage]))
        return self.blocks.at[stage], self.filled.at[stage]

    def acquire(self, step: Array) -> Any:
        """For a computing warpgroup: waits until the step's block is there, and returns it."""
        plgpu.barrier_wait(self.filled.at[self._stage(step)])
        return self.block(step)

    def block(self, step: Array) -> Any:
        """The key block of a step that has already been acquired."""
        return self.blocks.at[self._stage(step)]

    def release(self, step: Array, steps: Array) -> None:
        """Lets the loader overwrite the block. The caller's reads of it must have completed."""
        # Every completion must be awaited, and nobody waits for a stage after its last use.
        reused = step + self.blocks.shape[0] < steps
        pl.when(reused)(lambda: plgpu.barrier_arrive(self.freed.at[self._stage(step)]))

    def _stage(self, step: Array) -> Array:
        return lax.rem(step, self.blocks.shape[0])


def load_key_blocks(
    steps: Steps,
    own: Any,
    context: Any,
    locate: Callable[[Array], tuple[Array, Array]],
    keys: Ring,
    values: Ring,
    landed: Any,
) -> None:
    """Fills the rings with one head's keys and values. `landed` is a barrier of the loader's own.

    Args:
        own: References to that head's own keys and values.
        context: References to those of the context, as `[pages * kv_heads, page_size, width]`.
        locate: Maps a position of that head to its indices on the first two axes of `context`.
    """

    def span(first: Array) -> Any:
        return pl.ds(pl.multiple_of(first, steps.keys), steps.keys)

    def copy(step: Array, own_ref: Any, context_ref: Any, block: Any, barrier: Any) -> None:
        offset = steps.offset(step)

        def from_context() -> None:
            page, slot = locate(offset)
            fetch(context_ref.at[page, span(slot)], block, barrier)

        def from_own() -> None:
            fetch(own_ref.at[span(offset)], block, barrier)

        lax.cond(steps.is_own(step), from_own, from_context)

    def load_values(step: Array) -> None:
        (block, filled), offset, (low, high) = values.claim(step), steps.offset(step), steps.seen()

        def through_registers() -> None:
            copy(step, own.values, context.values, block, landed)
            plgpu.barrier_wait(landed)
            _zero_outside(block, low - offset, high - offset)
            plgpu.barrier_arrive(filled)

        # A masked key's score is replaced, but a masked value is only multiplied by zero, and may
        # be NaN. The block that holds the context's end comes last, so this wait delays no other.
        lax.cond(
            ~steps.is_own(step) & ((offset < low) | (offset + steps.keys > high)),
            through_registers,
            lambda: copy(step, own.values, context.values, block, filled),
        )

    # Keys run one step ahead of values, as the next scores are computed before this step's sum.
    @pl.loop(0, steps.length + 1)
    def _(step: Array) -> None:
        pl.when(step < steps.length)(lambda: copy(step, own.keys, context.keys, *keys.claim(step)))
        pl.when(step > 0)(lambda: load_values(step - 1))


def _zero_outside(block: Any, low: Array, high: Array) -> None:
    """Zeroes a block's vectors outside `[low, high)`."""
    layout = plgpu.Layout.MMA_ACC(block.dtype, m_warps=_ZEROED_AT_ONCE // 16)
    for first in range(0, block.shape[0], _ZEROED_AT_ONCE):
        part = block.at[first : first + _ZEROED_AT_ONCE]
        slot = first + plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=layout)
        part[...] = jnp.where((slot >= low) & (slot < high), plgpu.load(part, layout=layout), 0)
    plgpu.commit_smem()  # Tensor cores and TMA see ordinary stores only after this fence.
