"""The parts of the matmul kernel that depend on which thread holds which value.

`interpreted` has the same functions for whole arrays.

The weights are the left operand. Where that stays in registers, a thread takes 32 neighbouring
bytes from each of two outputs, which it reads without bank conflicts, and its decoded pairs are the
operand's registers. For tensor memory, a thread takes all 128 bytes of one output.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxtyping import Array

from ddtree_jax.pallas.matmul.formats import CHUNK, SCALE_BYTES, STEP_BYTES, Format, Word
from ddtree_jax.pallas.matmul.in_tensor_memory import ROW_PER_THREAD


def _as_loaded(ref: Any, row_bytes: int, left: Any) -> Any:
    """The layout in which threads hold codes or scales that they decode to the layout `left`."""
    if left == ROW_PER_THREAD:
        return ROW_PER_THREAD(16 // ref.dtype.itemsize)
    # Four neighbouring threads have a quarter each of the same two rows.
    width, vector = row_bytes // ref.dtype.itemsize, min(row_bytes // 4, 16) // ref.dtype.itemsize
    tiles = ((ref.shape[0], width), (16, width), (8, width), (width // 4,), (vector,))
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), (-8,), (-4, -3), -1, _check_canonical=False)
    layout = layout.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _word(register: Any) -> Word:
    return mgpu.FragmentedArray.splat(register, (), is_signed=True)


def _ptx(code: str, *words: Word) -> Word:
    word = ir.IntegerType.get_signless(32)
    operands = [mgpu.c(x, word) if isinstance(x, int) else x.registers.item() for x in words]
    return _word(mgpu.utils.inline_ptx(code, *operands, result_types=word))


_fma = functools.partial(_ptx, "fma.rn.bf16x2 $0, $1, $2, $3;")
# Reads a word from the lane with the given number in each group of four lanes.
_from_neighbour = functools.partial(_ptx, "shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, 0xffffffff;")


def _words(array: Any, shares: int) -> np.ndarray:
    """A thread's 32-bit words, as `[shares, words]`. A share is one quarter of one row."""
    word, words = ir.IntegerType.get_signless(32), []
    for register in array.registers.flat:
        count = mgpu.utils.bitwidth(register.type) // 32
        vector = mgpu.utils.bitcast(register, ir.VectorType.get((count,), word))
        words += [_word(mgpu.utils.vector.extract(vector, [], [i])) for i in range(count)]
    return np.array(words, object).reshape(shares, -1)


def converted(ref: Any, left: Any) -> Array:
    """Loads a step of weights whose dtype the GPU converts to bfloat16 itself."""
    if left == ROW_PER_THREAD:
        wide = plgpu.load(ref, layout=_as_loaded(ref, STEP_BYTES, left)).astype(jnp.bfloat16)
        return plgpu.layout_cast(wide, left)
    return plgpu.load(ref, layout=left).astype(jnp.bfloat16)


def decoded(format: Format, codes: Any, scales: Any, turn: Array, left: Any) -> Iterator[Array]:
    """Yields a step's decoded weights, a chunk at a time, in the layout `left`.

    Args:
        turn: Which of the scales' four words is this step's, if they last four steps.
    """
    has_whole_row, shape = left == ROW_PER_THREAD, (codes.shape[0], CHUNK)
    shares, layouts = 4 if has_whole_row else 2, [_as_loaded(codes, STEP_BYTES, left)]
    held = [plgpu.load(codes, layout=layouts[0])]
    if format.scale_steps:
        layouts.append(_as_loaded(scales, SCALE_BYTES, left))
        held.append(plgpu.load(scales, layout=layouts[1], optimized=False))

    def decode(chunk: int, _: Any, turn: Any, codes: Any, scales: Any = None) -> Any:
        words = _words(codes, shares)
        scales = [None] * shares if scales is None else _words(scales, shares)[:, 0]
        if format.scale_steps > 1 and has_whole_row:
            mine = scales[0]
            for number in range(1, shares):
                mine = (turn == number).select(scales[number], mine)
            scales = [mine] * shares
        elif format.scale_steps > 1:
            scales = [_from_neighbour(word, turn) for word in scales]

        def pairs(share: int, place: int) -> list[Word]:
            assert format.decode is not None
            return format.decode(words[share, place], place, scales[share], _fma)

        count = CHUNK // 2 // format.pairs // (1 if has_whole_row else 4)  # words of each share
        numbers = range(chunk * count, (chunk + 1) * count)
        if has_whole_row:
            ordered = [pair for number in numbers for pair in pairs(*divmod(number, 8))]
        else:
            both = (zip(pairs(0, place), pairs(1, place), strict=True) for place in numbers)
            ordered = [pair for each in both for rows in each for pair in rows]
        two, layout = ir.VectorType.get((2,), ir.BF16Type.get()), left.to_mgpu()
        cast = [mgpu.utils.bitcast(pair.registers.item(), two) for pair in ordered]
        registers = np.array(cast, object).reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    inline = plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WG_SPLAT(()), *layouts),
        return_type=plgpu.ShapeDtypeStruct(shape, np.dtype(jnp.bfloat16), layout=left),
    )
    for chunk in range(format.step // CHUNK):
        yield inline(functools.partial(decode, chunk))(turn, *held)


def store_transposed(ref: Any, sums: Array, layout: Any) -> None:
    """Stores the transposed sums straight to global memory.

    The outputs of eight threads fill a memory sector.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: Any, ref: Any, sums: Any) -> None:
        sums.foreach(lambda value, index: mgpu.utils.memref.store(value, ref, index[::-1]))

    store(ref, sums)


def fence_global_memory() -> None:
    """Orders this warpgroup's accesses of global memory around a barrier of the cluster.

    Such a barrier by itself orders nothing beyond one thread block, and only one thread arrives.
    """

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        mgpu.utils.inline_ptx("fence.acq_rel.gpu;")
        mgpu.utils.warpgroup_barrier()

    fence()
