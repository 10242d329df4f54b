"""Merges the splits' partial outputs and the sinks, in one kernel launch.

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

from ddtree_jax.pallas.pieces import TOKENS, by_token, in_float32
from ddtree_jax.pallas.softmax import across
from ddtree_jax.pallas.tiling import ceil_div

NODES_AT_ONCE = TOKENS
_GRID = ("row", "head", "nodes")
_LAYOUT = by_token(64)


def _thread_block(outputs: Any, log_totals: Any, sinks: Any, merged: Any, tile: Any) -> None:
    row, head, block = map(lax.axis_index, _GRID)
    _, nodes, heads, width = merged.shape
    splits, _, kv_heads, *_ = outputs.shape
    group, first = heads // kv_heads, block * NODES_AT_ONCE
    queries = pl.ds(lax.rem(head, group) * nodes + first, NODES_AT_ONCE)

    def load(ref: Any, split: int, layout: Any) -> Array:
        return in_float32(ref.at[split, row, lax.div(head, group), queries], layout)

    logs = [load(log_totals, split, _LAYOUT.reduce(1)) for split in range(splits)]
    if sinks is not None:
        logs.append(sinks[head] * math.log2(math.e))
    peak = functools.reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - peak) for log in logs]
    outputs = outputs.at[..., :width]
    terms = (load(outputs, i, _LAYOUT) * across(weights[i], width) for i in range(splits))
    total = functools.reduce(jnp.add, weights)
    tile[...] = (functools.reduce(jnp.add, terms) * across(1 / total, width)).astype(tile.dtype)
    plgpu.commit_smem()
    # What was read past the head's last node is dropped here.
    plgpu.copy_smem_to_gmem(tile, merged.at[row, pl.ds(first, NODES_AT_ONCE), head])
    plgpu.wait_smem_to_gmem(0)


def merge_splits(
    outputs: Float[Array, "splits rows kv_heads queries head_size"],
    log_totals: Float[Array, "splits rows kv_heads queries"],
    sinks: Float[Array, " heads"] | None,
    *,
    shape: tuple[int, int, int, int],
    interpret: Any = None,
) -> Float[Array, "rows nodes heads width"]:
    """Averages the first `width` of the normalised outputs, each by its share of the softmax.

    The operands must have room for a last block of `NODES_AT_ONCE`. The result has `shape`, the
    order that the layer's next matmul reads.
    """
    rows, nodes, heads, width = shape
    # Left to infer a tiling, Mosaic picks one of eight nodes, and then needs a multiple of eight.
    by_node = (plgpu.TilingTransform((1, 64)),)  # type: ignore[abstract]
    return plgpu.kernel(
        _thread_block,
        out_type=jax.ShapeDtypeStruct(shape, outputs.dtype),
        scratch_types=[plgpu.SMEM((NODES_AT_ONCE, width), outputs.dtype, transforms=by_node)],
        grid=(rows, heads, ceil_div(nodes, NODES_AT_ONCE)),
        grid_names=_GRID,
        kernel_name="tree_attention_merge",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        interpret=interpret,
    )(outputs, log_totals, None if sinks is None else sinks.astype(jnp.float32))
