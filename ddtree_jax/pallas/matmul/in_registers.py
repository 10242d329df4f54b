"""The matmuls of a step where the sums are in registers: by `wgmma`, or by `mma.sync`.

Each warpgroup takes half of the panel's outputs, which are the rows of the left operand.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.matmul.formats import Format
from ddtree_jax.pallas.matmul.tiling import PANEL, WARPGROUPS, Tiling

if TYPE_CHECKING:
    from ddtree_jax.pallas.matmul.kernel import Work

_ROWS = PANEL // WARPGROUPS


def parts(format: Format) -> int:
    return 1


def scratch(format: Format, tiling: Tiling) -> None:
    return None


def layouts(instruction: str) -> tuple[Any, Any]:
    """The register layouts of the left operand and of the sums."""
    if instruction == "wgmma":
        return plgpu.Layout.WGMMA, plgpu.Layout.WGMMA
    return plgpu.Layout.MMA_LHS(jnp.bfloat16), plgpu.Layout.MMA_ACC(jnp.bfloat16)


def multiply(work: "Work", _: None) -> None:
    ring, instruction = work.ring, work.tiling.instruction
    (left, layout), rows = layouts(instruction), pl.ds(lax.axis_index("warpgroup") * _ROWS, _ROWS)

    def add(sums: Array, step: Array, stage: Array) -> Array:
        mine = jax.tree.map(lambda ref: ref.at[stage, rows], ring.weights)
        if instruction == "wgmma" and mine.values.dtype == jnp.bfloat16:
            operands: Any = [(mine.values, ring.x.at[stage].transpose((1, 0)))]
        else:
            operands = (
                (weights, ring.x.at[stage, :, run].transpose((1, 0)))
                for run, weights in work.decoded(mine, step, left)
            )

        def on_hopper(total: Any) -> None:
            for weights, inputs in operands:
                plgpu.wgmma_wait(0)  # With three chunks alive at once, registers would run out.
                plgpu.wgmma(total, weights, inputs)

        if work.interpreted:  # The interpreter has no `mma`, and no `wgmma` from registers.
            for weights, inputs in operands:
                sums += jnp.dot(weights[...], inputs[...], preferred_element_type=jnp.float32)
            return sums
        if instruction == "wgmma":
            return pl.run_state(on_hopper)(plgpu.ACC.init(sums))
        for weights, inputs in operands:
            right = plgpu.load(inputs, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16))
            sums = plgpu.mma(sums, weights, right)
        return sums

    def take_step(step: Array, sums: Array) -> Array:
        stage = ring.stage(step)
        plgpu.barrier_wait(ring.filled.at[stage])
        sums = add(sums, step, stage)

        # Every completion must be awaited, and nobody waits for a stage after its last use.
        @pl.when(step + ring.stages < work.steps)
        def _() -> None:
            plgpu.commit_smem()  # Without the fence, TMA's next write could overtake our loads.
            plgpu.barrier_arrive(ring.freed.at[stage])

        return sums

    zeros = plgpu.layout_cast(jnp.zeros((_ROWS, work.tiling.tokens), jnp.float32), layout)
    sums = lax.fori_loop(0, work.steps, take_step, zeros)
    work.threads.store_transposed(work.sums.at[0, :, rows], sums, layout)
