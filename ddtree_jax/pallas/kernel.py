"""What the GPU kernels share: packing, the grid, the warpgroups' roles, loads and stores.

An architecture supplies the two matrix products of each step, and where their sums live.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.mask import KeyValues, TreeMask
from ddtree_jax.pallas.pipeline import ALIGNMENT, Ring, load_key_blocks, swizzled
from ddtree_jax.pallas.schedule import Schedule, Steps, hide, make_schedule
from ddtree_jax.pallas.softmax import Softmax, merge_splits
from ddtree_jax.pallas.tiling import Tiling, ceil_div

_GRID = ("row", "kv_head", "split", "tile")
# Three warpgroups start with 168 registers a thread. The loader needs few, and gives up the rest.
_LOADER_REGISTERS, _COMPUTING_REGISTERS = 40, 232


class Work(NamedTuple):
    """One computing warpgroup's share of a thread block.

    Attributes:
        warpgroup, warpgroups: Its index among those that compute, and their count.
        tile: Its queries, in shared memory. The output takes their place.
        steps: How many key blocks it must acquire from each ring; perhaps none.
        weigh: Masks a step's scores and absorbs them: see `Softmax.absorb`.
        interpreted: Whether this is the interpreter, which lacks some instructions.
    """

    warpgroup: Array
    warpgroups: int
    tile: Any
    keys: Ring
    values: Ring
    steps: Array
    weigh: Callable[[Softmax, Array, Array], tuple[Softmax, Array, Array]]
    interpreted: bool


class Architecture(NamedTuple):
    """What differs between kernels.

    Attributes:
        layout: Of the scores in registers.
        scratch: The types of the memory and barriers that `attend` needs.
        attend: Runs all steps, and leaves the normalised output in `Work.tile`.
        sums_in_registers: If so, two computing warpgroups take the loader's registers.
    """

    name: str
    layout: Any
    scratch: Callable[[Tiling, Any], Any]
    attend: Callable[[Work, Any], Softmax]
    sums_in_registers: bool = False


class _Scratch(NamedTuple):
    tiles: Any
    tiles_filled: Any
    keys: Ring
    values: Ring
    landed: Any
    architecture: Any


def _thread_block(
    query: Any,
    own: KeyValues,
    context: KeyValues,
    schedule: Schedule,
    outputs: Any,
    log_totals: Any,
    scratch: _Scratch,
    *,
    architecture: Architecture,
    tiling: Tiling,
    scale: float,
    interpreted: bool,
) -> None:
    row, kv_head, split, tile = map(lax.axis_index, _GRID)
    warpgroup = lax.axis_index("warpgroup")
    head = row * lax.axis_size("kv_head") + kv_head
    steps = Steps.of_split(schedule.bounds.at[row, tile], split, tiling)
    trades_registers = architecture.sums_in_registers and tiling.warpgroups == 2 and not interpreted

    def load() -> None:
        if trades_registers:
            plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        near, far = jax.tree.map(lambda ref: ref.at[head], (own, context))
        load_key_blocks(steps, near, far, scratch.keys, scratch.values, scratch.landed)

    def compute() -> None:
        if trades_registers:
            plgpu.set_max_registers(_COMPUTING_REGISTERS, action="increase")
        queries = pl.ds((tile * tiling.warpgroups + warpgroup) * tiling.queries, tiling.queries)
        mine, filled = scratch.tiles.at[warpgroup], scratch.tiles_filled.at[warpgroup]
        plgpu.copy_gmem_to_smem(query.at[head, queries], mine, filled)
        plgpu.barrier_wait(filled)
        visible = schedule._replace(
            first_slots=schedule.first_slots.at[row, queries],
            words=schedule.words.at[row, :, queries],
        )

        def weigh(softmax: Softmax, scores: Array, step: Array) -> tuple[Softmax, Array, Array]:
            return softmax.absorb(hide(scores, step, steps, visible, architecture.layout), scale)

        rings = (scratch.keys, scratch.values)
        work = Work(warpgroup, tiling.warpgroups, mine, *rings, steps.length, weigh, interpreted)
        softmax = architecture.attend(work, scratch.architecture)

        part = split * query.shape[0] + head
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(mine, outputs.at[part, queries])
        log_totals[part, queries] = softmax.log_total()
        plgpu.wait_smem_to_gmem(0)

    lax.cond(warpgroup < tiling.warpgroups, compute, load)


def kernel_attention(
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    *,
    architecture: Architecture,
    tiling: Tiling,
    interpret: Any = None,
) -> Array:
    """`tree_attention` for one block a row. `interpret` takes `plgpu.InterpretGPUParams`."""
    rows, heads, _, nodes, head_size = query.shape
    kv_heads = context.keys.shape[1]
    queries = heads // kv_heads * nodes
    tiles = ceil_div(queries, tiling.tile)

    def by_head(operand: Array) -> Array:
        # Free for a cache whose capacity and head size already fit.
        length = operand.size // (rows * kv_heads * head_size)
        padding = (max(length, 1) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT - length
        return jnp.pad(
            operand.reshape(rows * kv_heads, length, head_size),
            [(0, 0), (0, padding), (0, tiling.head_size - head_size)],
        )

    packed, own, context = jax.tree.map(by_head, (query, own, context))
    parts = tiling.splits * rows * kv_heads
    ring = Ring.scratch(tiling, query.dtype)
    scratch = _Scratch(
        tiles=swizzled((tiling.warpgroups, tiling.queries, tiling.head_size), query.dtype),
        tiles_filled=plgpu.Barrier(num_barriers=tiling.warpgroups),
        keys=ring,
        values=ring,
        landed=plgpu.Barrier(),
        architecture=architecture.scratch(tiling, query.dtype),
    )
    outputs, log_totals = plgpu.kernel(
        functools.partial(
            _thread_block,
            architecture=architecture,
            tiling=tiling,
            scale=math.log2(math.e) / math.sqrt(head_size),
            interpreted=interpret is not None,
        ),
        out_type=(
            jax.ShapeDtypeStruct((parts, *packed.shape[1:]), query.dtype),
            jax.ShapeDtypeStruct((parts, tiles * tiling.tile), jnp.float32),
        ),
        scratch_types=[scratch],
        # Tiles vary fastest: those that read the same keys run together, and meet in L2.
        grid=(rows, kv_heads, tiling.splits, tiles),
        grid_names=_GRID,
        num_threads=tiling.warpgroups + 1,
        thread_name="warpgroup",
        kernel_name=f"tree_attention_{architecture.name}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
            reduction_scratch_bytes=0,  # No reduction crosses warps.
        ),
        interpret=interpret,
    )(packed, own, context, make_schedule(mask, heads // kv_heads, tiling))
    return merge_splits(
        outputs[:, :queries, :head_size].reshape(tiling.splits, *query.shape),
        log_totals[:, :queries].reshape(tiling.splits, *query.shape[:-1]),
    )
