"""Solves the gated delta rule's triangular system over a tree, in one kernel launch.

cuBLAS's solver cannot be part of a CUDA graph, and would visit every pair of nodes. Here a thread
has one channel, and a node visits only its ancestors.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

_GRID = ("row", "head", "channels")
_THREADS = 128


def _thread_block(ancestors: Any, weights: Any, known: Any, out: Any, *scratch: Any) -> None:
    row, head, part = map(lax.axis_index, _GRID)
    (*staged, landed), channels = scratch, pl.ds(part * _THREADS, _THREADS)
    sources = (ancestors.at[row], weights.at[row, head], known.at[row, head, :, channels])
    for source, block in zip(sources, staged, strict=True):
        plgpu.copy_gmem_to_smem(source, block, landed)
    plgpu.barrier_wait(landed)
    index, weight, solved = staged

    @pl.loop(1, solved.shape[0])
    def _(node: Array) -> None:  # Parents come before their children.
        terms = (weight[node, n] * solved[index[node, n]] for n in range(index.shape[1]))
        solved[node] -= sum(terms)

    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(solved, out.at[row, head, :, channels])
    plgpu.wait_smem_to_gmem(0)


def solve_along_paths(
    ancestors: Int[Array, "rows nodes depth"],
    weights: Float[Array, "rows heads nodes depth"],
    known: Float[Array, "rows heads nodes size"],
    interpret: Any = None,
) -> Float[Array, "rows heads nodes size"]:
    """The `u` for which `u[i] = known[i] - sum(weights[i] * u[ancestors[i]])`.

    `depth` must be a multiple of 4, and `size` of 128. A spare entry has the weight 0.
    """
    rows, heads, nodes, size = known.shape

    depth = ancestors.shape[-1]
    return plgpu.kernel(
        _thread_block,
        out_type=jax.ShapeDtypeStruct(known.shape, known.dtype),
        scratch_types=[
            plgpu.SMEM((nodes, depth), jnp.int32),
            plgpu.SMEM((nodes, depth), jnp.float32),
            plgpu.SMEM((nodes, _THREADS), jnp.float32),
            plgpu.Barrier(num_arrivals=3),
        ],
        grid=(rows, heads, size // _THREADS),
        grid_names=_GRID,
        kernel_name="delta_rule",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )(ancestors, weights, known)
