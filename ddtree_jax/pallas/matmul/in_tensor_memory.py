"""The matmuls of a step where the sums are in tensor memory: by `tcgen05`, on a B200.

The tensor core reads bfloat16 weights from shared memory, so one warpgroup starts all the matmuls.
Other weights are decoded into tensor memory, a whole output to a thread. The two warpgroups then
take the steps in turn, each with sums of its own, so that one decodes during the other's matmul.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.matmul.formats import BFLOAT16, Format
from ddtree_jax.pallas.matmul.tiling import PANEL, WARPGROUPS, Tiling

if TYPE_CHECKING:
    from ddtree_jax.pallas.matmul.kernel import Work

ROW_PER_THREAD = plgpu.Layout.TCGEN05_TMEM_NATIVE


class _Scratch(NamedTuple):
    """Tensor memory, with the warpgroups' columns side by side, and a barrier for each."""

    sums: Any
    decoded: Any
    added: Any


def parts(format: Format) -> int:
    return 1 if format == BFLOAT16 else WARPGROUPS


def scratch(format: Format, tiling: Tiling) -> _Scratch:
    decoded = plgpu.TMEM((PANEL, WARPGROUPS * format.step), jnp.bfloat16, packed=True)
    return _Scratch(
        sums=plgpu.TMEM((PANEL, parts(format) * tiling.tokens), jnp.float32),
        decoded=None if format == BFLOAT16 else decoded,
        added=plgpu.Barrier(num_barriers=parts(format), orders_tensor_core=True),
    )


def multiply(work: "Work", scratch: _Scratch) -> None:
    warpgroup, count = lax.axis_index("warpgroup"), work.sums.shape[0]
    pl.when(warpgroup < count)(lambda: _multiply(work, scratch, warpgroup, count))


def _multiply(work: "Work", scratch: _Scratch, warpgroup: Array, count: int) -> None:
    ring, (_, tokens, width) = work.ring, work.ring.x.shape
    sums, added = scratch.sums.at[:, pl.ds(warpgroup * tokens, tokens)], scratch.added.at[warpgroup]
    turns = lax.div(work.steps - warpgroup + count - 1, count)

    def take_step(turn: Array) -> None:
        step = turn * count + warpgroup
        stage = ring.stage(step)
        plgpu.barrier_wait(ring.filled.at[stage])
        weights = jax.tree.map(lambda ref: ref.at[stage], ring.weights)
        left = weights.values
        if scratch.decoded is not None:
            left = scratch.decoded.at[:, pl.ds(warpgroup * width, width)]
            for run, chunk in work.decoded(weights, step, ROW_PER_THREAD):
                if run.start == 0:  # Until the last matmul is done, the tensor core owns `left`.
                    pl.when(turn > 0)(lambda: plgpu.barrier_wait(added))
                plgpu.async_store_tmem(left.at[:, run], chunk)
            plgpu.commit_smem()  # Without the fence, TMA's next write could overtake our loads.
            plgpu.commit_tmem()
        plgpu.tcgen05_mma(sums, left, ring.x.at[stage].transpose((1, 0)), accumulate=turn > 0)
        # Every completion must be awaited, and nobody waits for a stage after its last use.
        is_reused = step + ring.stages < work.steps
        pl.when(is_reused)(lambda: plgpu.tcgen05_commit_arrive(ring.freed.at[stage]))
        is_awaited = (turn == turns - 1) | (scratch.decoded is not None)
        pl.when(is_awaited)(lambda: plgpu.tcgen05_commit_arrive(added))

    def read() -> Array:
        plgpu.barrier_wait(added)
        total = plgpu.async_load_tmem(sums, layout=ROW_PER_THREAD)
        plgpu.wait_load_tmem()
        return total

    pl.loop(0, turns)(take_step)
    zeros = plgpu.layout_cast(jnp.zeros((PANEL, tokens), jnp.float32), ROW_PER_THREAD)
    total = lax.cond(turns > 0, read, lambda: zeros)
    work.threads.store_transposed(work.sums.at[warpgroup], total, ROW_PER_THREAD)
