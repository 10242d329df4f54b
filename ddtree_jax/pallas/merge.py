"""Merges the splits' partial outputs, the sinks and any near keys, in one kernel launch.

XLA would take three or four.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ddtree_jax.pallas import near as near_keys
from ddtree_jax.pallas.near import LAYOUT, WIDTH, Near, attend_to_near
from ddtree_jax.pallas.pieces import TOKENS, in_float32
from ddtree_jax.pallas.softmax import across
from ddtree_jax.pallas.tiling import ceil_div

NODES_AT_ONCE = TOKENS
_GRID = ("row", "head", "nodes", "slice")


def _thread_block(
    outputs: Any,
    log_totals: Any,
    sinks: Any,
    near: Near | None,
    merged: Any,
    tile: Any,
    *,
    scale: float,
    gather: Any,
) -> None:
    row, head, block, value_slice = map(lax.axis_index, _GRID)
    (_, nodes, heads, _), (splits, _, kv_heads, *_) = merged.shape, outputs.shape
    group, first, width = heads // kv_heads, block * NODES_AT_ONCE, tile.shape[1]
    kv_head, query = lax.div(head, group), lax.rem(head, group) * nodes + first
    places = [(split, row, kv_head, pl.ds(query, NODES_AT_ONCE)) for split in range(splits)]

    logs = [in_float32(log_totals.at[value_slice, *place], LAYOUT.reduce(1)) for place in places]
    if near is not None:
        log, near_outputs = attend_to_near(near, row, kv_head, query, first, scale, gather)
        logs.append(log)
    if sinks is not None:
        logs.append(sinks[head] * math.log2(math.e))
    peak = functools.reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - peak) for log in logs]
    share = across(1 / functools.reduce(jnp.add, weights), WIDTH)
    for number, column in enumerate(range(0, width, WIDTH)):
        channels = pl.ds(value_slice * width + column, WIDTH)
        parts = [in_float32(outputs.at[*place, channels], LAYOUT) for place in places]
        parts += [] if near is None else [near_outputs[number]]
        terms = (part * across(weight, WIDTH) for part, weight in zip(parts, weights, strict=False))
        tile[:, pl.ds(column, WIDTH)] = (functools.reduce(jnp.add, terms) * share).astype(
            tile.dtype
        )
    plgpu.commit_smem()
    # What was read past the head's last node is dropped here.
    place = (row, pl.ds(first, NODES_AT_ONCE), head, pl.ds(value_slice * width, width))
    plgpu.copy_smem_to_gmem(tile, merged.at[place])
    plgpu.wait_smem_to_gmem(0)


def merge_splits(
    outputs: Float[Array, "splits rows kv_heads queries width"],
    log_totals: Float[Array, "slices splits rows kv_heads queries"],
    sinks: Float[Array, " heads"] | None,
    near: Near | None,
    *,
    shape: tuple[int, int, int, int],
    scale: float,
    interpret: Any = None,
) -> Float[Array, "rows nodes heads width"]:
    """Averages the normalised outputs, each by its share of the softmax.

    The operands must have room for a last block of `NODES_AT_ONCE`. The result has `shape`, the
    order that the layer's next matmul reads.
    """
    (rows, nodes, heads, width), slices = shape, len(log_totals)
    gather = near_keys.gather_in_interpreter if interpret else near_keys.gather_in_threads
    # Left to infer a tiling, Mosaic picks one of eight nodes, and then needs a multiple of eight.
    by_node = (plgpu.TilingTransform((1, 64)),)  # type: ignore[abstract]
    return plgpu.kernel(
        functools.partial(_thread_block, scale=scale, gather=gather),
        out_type=jax.ShapeDtypeStruct(shape, outputs.dtype),
        scratch_types=[
            plgpu.SMEM((NODES_AT_ONCE, width // slices), outputs.dtype, transforms=by_node)
        ],
        grid=(rows, heads, ceil_div(nodes, NODES_AT_ONCE), slices),
        grid_names=_GRID,
        kernel_name="tree_attention_merge",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        interpret=interpret,
    )(outputs, log_totals, None if sinks is None else sinks.astype(jnp.float32), near)
