"""The attention kernel for GPUs without tensor memory: `mma.sync`, with all sums in registers."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.kernel import Architecture, Work
from ddtree_jax.pallas.softmax import Softmax, across

# One layout serves both 16-bit types.
_SUM = plgpu.Layout.MMA_ACC(jnp.bfloat16)
_LEFT = plgpu.Layout.MMA_LHS(jnp.bfloat16)
_RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16)


def _as_left_operand(weights: Array, dtype: jnp.dtype) -> Array:
    """Casts an accumulator to a left operand by rounding it and relabelling its registers.

    Pallas has no cast between these two layouts. But two neighbouring 16 by 8 sums put the same
    elements in the same threads, in the same order, as one 16 by 16 left operand. That spares the
    weights a trip through shared memory.
    """
    result = plgpu.ShapeDtypeStruct(weights.shape, dtype, layout=_LEFT)

    @plgpu.inline_mgpu(arg_types=(_SUM,), return_type=result)
    def rename(_: Any, array: Any) -> Any:
        layout = _LEFT.to_mgpu()
        rounded = array.astype(mgpu.utils.dtype_to_ir_type(dtype))
        registers = rounded.registers.reshape(layout.registers_shape(array.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return rename(weights)


def _attend(work: Work, _: None) -> Softmax:
    (queries, head_size), dtype = work.tile.shape, work.tile.dtype
    value_size, width = work.output.shape[1], head_size if head_size <= 128 else 64

    def zeros(width: int) -> Array:
        return plgpu.layout_cast(jnp.zeros((queries, width), jnp.float32), _SUM)

    def add_matmul(total: Array, left: Array, right_ref: Any) -> Array:
        right = plgpu.load(right_ref, layout=_RIGHT)
        if work.interpreted:
            return total + jnp.dot(left, right, preferred_element_type=jnp.float32)
        return plgpu.mma(total, left, right)

    # The queries stay in registers where that spills nothing. Otherwise each step reads them again.
    held = plgpu.load(work.tile, layout=_LEFT) if work.warpgroups * head_size <= 128 else None

    def take_step(step: Array, carry: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
        softmax, weighted = carry
        keys = work.keys.acquire(step)

        def add_scores(run: Any, scores: Array) -> Array:
            channels = pl.ds(0 if width == head_size else pl.multiple_of(run * width, width), width)
            query = plgpu.load(work.tile.at[:, channels], layout=_LEFT) if held is None else held
            return add_matmul(scores, query, keys.at[:, channels].transpose((1, 0)))

        scores = zeros(keys.shape[0])
        if width == head_size:
            scores = add_scores(0, scores)
        else:  # In a loop, or the compiler would load all of a wide head at once, and spill.
            scores = lax.fori_loop(0, head_size // width, add_scores, scores)
        plgpu.commit_smem()  # Without the fence, TMA's next write could overtake these loads.
        work.keys.release(step, work.steps)

        softmax, weights, decay = work.weigh(softmax, scores, step)
        left = weights.astype(dtype) if work.interpreted else _as_left_operand(weights, dtype)
        weighted *= across(decay, value_size)
        weighted = add_matmul(weighted, left, work.values.acquire(step))
        plgpu.commit_smem()
        work.values.release(step, work.steps)
        return softmax, weighted

    start = (Softmax.empty(queries, _SUM), zeros(value_size))
    softmax, weighted = lax.fori_loop(0, work.steps, take_step, start)
    work.output[...] = softmax.normalise(weighted).astype(dtype)
    return softmax


ARCHITECTURE = Architecture("sm120", _SUM, lambda tiling, dtype: None, _attend, True)
