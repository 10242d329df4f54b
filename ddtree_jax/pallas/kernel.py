"""What the attention kernels share: packing, the grid, the warpgroups' roles, loads and stores.

An architecture supplies the two matmuls of each step, and where their sums live.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.by_position import Ranges, at_their_positions
from ddtree_jax.pallas.merge import NODES_AT_ONCE, merge_splits
from ddtree_jax.pallas.near import Near
from ddtree_jax.pallas.pipeline import Ring, aligned, fetch, load_key_blocks, swizzled
from ddtree_jax.pallas.schedule import Schedule
from ddtree_jax.pallas.softmax import Softmax
from ddtree_jax.pallas.tiling import Tiling, ceil_div

if TYPE_CHECKING:
    from ddtree_jax.ops.attention.mask import KeyValues, TreeMask

_GRID = ("row", "kv_head", "split", "slice", "tile")
# Three warpgroups start with 168 registers a thread. The loader needs few, and gives up the rest.
_LOADER_REGISTERS, _COMPUTING_REGISTERS = 40, 232


class Work(NamedTuple):
    """One computing warpgroup's share of a thread block.

    Attributes:
        warpgroup, warpgroups: Its index among the computing warpgroups, and their count.
        tile, output: Its queries and its output in shared memory. The two are one if they are
            equally wide.
        steps: How many key blocks it must acquire from each ring; perhaps none.
        weigh: Masks a step's scores and absorbs them: see `Softmax.absorb`.
        interpreted: Whether this is the interpreter, which lacks some instructions.
    """

    warpgroup: Array
    warpgroups: int
    tile: Any
    output: Any
    keys: Ring
    values: Ring
    steps: Array
    weigh: Callable[[Softmax, Array, Array], tuple[Softmax, Array, Array]]
    interpreted: bool


class Architecture(NamedTuple):
    """The parts of an attention kernel that differ between GPU architectures.

    Attributes:
        layout: The layout of the scores in registers.
        scratch: The types of the memory and barriers that `attend` needs.
        attend: Runs all steps, and leaves the normalised output in `Work.output`.
        sums_in_registers: Whether the accumulators live in registers. If so, two computing
            warpgroups take over the loader's registers.
    """

    name: str
    layout: Any
    scratch: Callable[[Tiling, Any], Any]
    attend: Callable[[Work, Any], Softmax]
    sums_in_registers: bool = False


class _Scratch(NamedTuple):
    tiles: Any
    tiles_filled: Any
    outputs: Any
    keys: Ring
    values: Ring
    landed: Any
    architecture: Any


def _thread_block(
    query: Any,
    own: "KeyValues",
    context: "KeyValues",
    page_table: Any,
    schedule: Schedule | Ranges,
    outputs: Any,
    log_totals: Any,
    scratch: _Scratch,
    *,
    architecture: Architecture,
    tiling: Tiling,
    scale: float,
    interpreted: bool,
) -> None:
    row, kv_head, split, value_slice, tile = map(lax.axis_index, _GRID)
    warpgroup = lax.axis_index("warpgroup")
    head = row * lax.axis_size("kv_head") + kv_head
    steps = schedule.steps(row, tile, split, tiling)
    channels = pl.ds(value_slice * tiling.value_size, tiling.value_size)
    trades_registers = architecture.sums_in_registers and tiling.warpgroups == 2 and not interpreted

    def locate(position: Array) -> tuple[Array, Array]:
        pages, page_size = context.keys.shape[0] // lax.axis_size("kv_head"), context.keys.shape[1]
        # Clipping the table outside the kernel would cost a launch in each layer.
        page = jnp.minimum(jnp.maximum(page_table[row, lax.div(position, page_size)], 0), pages - 1)
        return page * lax.axis_size("kv_head") + kv_head, lax.rem(position, page_size)

    def load() -> None:
        if trades_registers:
            plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        near, rings = jax.tree.map(lambda ref: ref.at[head], own), (scratch.keys, scratch.values)
        near, far = (x.replace(values=x.values.at[..., channels]) for x in (near, context))
        load_key_blocks(steps, near, far, locate, *rings, scratch.landed)

    def compute() -> None:
        if trades_registers:
            plgpu.set_max_registers(_COMPUTING_REGISTERS, action="increase")
        queries = pl.ds((tile * tiling.warpgroups + warpgroup) * tiling.queries, tiling.queries)
        mine, filled = scratch.tiles.at[warpgroup], scratch.tiles_filled.at[warpgroup]
        fetch(query.at[head, queries], mine, filled)
        plgpu.barrier_wait(filled)

        def weigh(softmax: Softmax, scores: Array, step: Array) -> tuple[Softmax, Array, Array]:
            return softmax.absorb(steps.hide(scores, step, queries, architecture.layout), scale)

        output = mine if scratch.outputs is None else scratch.outputs.at[warpgroup]
        memory = (mine, output, scratch.keys, scratch.values)
        work = Work(warpgroup, tiling.warpgroups, *memory, steps.length, weigh, interpreted)
        softmax = architecture.attend(work, scratch.architecture)

        part = split * query.shape[0] + head
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(output, outputs.at[part, queries, channels])
        log_totals[value_slice, part, queries] = softmax.log_total()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    lax.cond(warpgroup < tiling.warpgroups, compute, load)


def kernel_attention(
    query: Array,
    own: "KeyValues",
    context: "KeyValues",
    mask: "TreeMask",
    sinks: Array | None = None,
    *,
    architecture: Architecture,
    tiling: Tiling,
    scale: float | None = None,
    interpret: Any = None,
) -> Array:
    """`tree_attention` for one block in each row. `interpret` takes `plgpu.InterpretGPUParams`."""
    rows, heads, _, nodes, head_size = query.shape
    _, kv_heads, _, value_size = context.values.shape
    queries = heads // kv_heads * nodes
    tiles = ceil_div(queries, tiling.tile)

    def by_head(operand: Array, width: int) -> Array:
        # This copies nothing if the KV cache's page size and head size are already aligned.
        size, heads = operand.shape[-1], len(operand) * kv_heads
        length = operand.size // (heads * size)
        return jnp.pad(
            operand.reshape(heads, length, size),
            [(0, 0), (0, aligned(length) - length), (0, width - size)],
        )

    packed, page_table = by_head(query, tiling.head_size), mask.page_table()
    width, scale = tiling.slices * tiling.value_size, math.log2(math.e) * (scale or head_size**-0.5)
    if tiling.by_position and mask.is_chain:
        own = at_their_positions(own, context, mask, tiling.keys)
    own, context = (
        seen.replace(
            keys=by_head(seen.keys, tiling.head_size),
            values=by_head(seen.values, width),
        )
        for seen in (own, context)
    )
    near = Near.of(packed, own, context, mask) if tiling.by_position and not mask.is_chain else None
    parts = tiling.splits * rows * kv_heads
    merges = tiling.splits > 1 or sinks is not None or near is not None
    schedule = (Ranges if tiling.by_position else Schedule).of(mask, heads // kv_heads, tiling)
    room = aligned(queries + (-nodes % NODES_AT_ONCE if merges else 0))
    tile, output = (
        swizzled((tiling.warpgroups, tiling.queries, size), query.dtype)
        for size in (tiling.head_size, tiling.value_size)
    )
    scratch = _Scratch(
        tiles=tile,
        tiles_filled=plgpu.Barrier(num_barriers=tiling.warpgroups),
        outputs=output if tiling.value_size < tiling.head_size else None,
        keys=Ring.scratch(tiling, tiling.head_size, query.dtype),
        values=Ring.scratch(tiling, tiling.value_size, query.dtype),
        landed=plgpu.Barrier(),
        architecture=architecture.scratch(tiling, query.dtype),
    )
    outputs, log_totals = plgpu.kernel(
        functools.partial(
            _thread_block,
            architecture=architecture,
            tiling=tiling,
            scale=scale,
            interpreted=interpret is not None,
        ),
        out_type=(
            jax.ShapeDtypeStruct((parts, room, width), query.dtype),
            jax.ShapeDtypeStruct(
                (tiling.slices, parts, max(tiles * tiling.tile, room)), jnp.float32
            ),
        ),
        scratch_types=[scratch],
        # Tiles vary fastest, so that those which read the same keys run together and share them in
        # L2.
        grid=(rows, kv_heads, tiling.splits, tiling.slices, tiles),
        grid_names=_GRID,
        num_threads=tiling.warpgroups + 1,
        thread_name="warpgroup",
        kernel_name=f"tree_attention_{architecture.name}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
            reduction_scratch_bytes=16,  # The least. No reduction crosses warps.
        ),
        interpret=interpret,
    )(packed, own, context, page_table, schedule)
    if not merges:
        attended = outputs[:, :queries].reshape(*query.shape[:-1], -1)
        return attended[..., :value_size]
    by_split = (tiling.splits, rows, kv_heads)
    merged = merge_splits(
        outputs.reshape(*by_split, room, -1),
        log_totals.reshape(tiling.slices, *by_split, -1),
        sinks,
        near,
        shape=(rows, nodes, heads, width),
        scale=scale,
        interpret=interpret,
    )
    return merged.swapaxes(1, 2)[:, :, None, :, :value_size]
