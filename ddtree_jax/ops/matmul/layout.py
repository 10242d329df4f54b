"""Weights in the forms that `packed.multiply` takes: int8, floats kept exactly, or codes."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from ddtree_jax.errors import InputError

GROUP = 64
"""How many of a token's inputs share a scale in an int8 matmul."""
PANEL = 16
"""How many outputs are interleaved in one panel of the C++ kernel's layout."""
LEVELS = 127
"""The greatest magnitude of a value that is quantised to int8."""

_WORD_BYTES = 4
_ALIGNMENT = 64  # with it, `jax.device_put` on a CPU makes no copy
_ENTRIES_AT_A_TIME = 2**16  # so that the temporary arrays stay in the CPU's cache
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)

CODINGS = {
    "fp8": np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32),
    "fp4": np.append(_FP4, -_FP4),
    "int4": np.arange(-8, 8, dtype=np.float32),
}
"""The value of each code. A byte holds two 4-bit codes, the earlier in its low bits."""


def codes_in_a_byte(coding: str) -> int:
    return 2 if len(CODINGS[coding]) == 16 else 1


class Groups(struct.PyTreeNode):
    """What the codes of a weight stand for: a code's value, times the scale of its group.

    Attributes:
        scales: `[outputs, groups]`, or in panels `[panels, groups, PANEL, 1]`.
        size: How many consecutive inputs share a scale.
        coding: A key of `CODINGS`.
    """

    scales: Float[Array, "..."]
    size: int = struct.field(pytree_node=False)
    coding: str = struct.field(pytree_node=False)

    def decode(self, codes: Shaped[Array, "*outputs bytes"], inputs: int) -> Array:
        if codes_in_a_byte(self.coding) == 2:
            codes = jnp.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
        scales = self.scales.astype(jnp.float32)[..., np.arange(inputs) // self.size]
        return jnp.asarray(CODINGS[self.coding])[codes[..., :inputs]] * scales


class PackedWeight(struct.PyTreeNode):
    """A matrix of `[outputs, inputs]`. Several may be stacked on leading axes.

    Attributes:
        values: `[outputs, inputs]`; or if `in_panels`, `[panels, steps, PANEL, word]`, where a word
            is four bytes of neighbouring inputs. Zeros pad the outputs to a pair of panels, and the
            inputs to a `GROUP`.
        scales: The scale of each output, padding included. int8 has them, and codes may.
        in_panels: Whether it is laid out for the CPU kernel.
        groups: If set, `values` holds codes, as bytes.
    """

    values: Shaped[Array, "..."]
    scales: Float[Array, " room"] | None
    outputs: int = struct.field(pytree_node=False)
    inputs: int = struct.field(pytree_node=False)
    in_panels: bool = struct.field(pytree_node=False)
    groups: Groups | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def stack(self) -> tuple[int, ...]:
        return self.values.shape[: -4 if self.in_panels else -2]

    def plain(self) -> "PackedWeight":
        """The same weight in row-major order, without panels, padding or codes."""
        return self._rows(slice(self.outputs)) if self.in_panels else self

    def matrix(self, dtype: DTypeLike) -> Float[Array, "*stack outputs inputs"]:
        plain = self.plain()
        if plain.scales is None:
            return plain.values.astype(dtype)
        return (plain.values.astype(jnp.float32) * plain.scales[..., None]).astype(dtype)

    @functools.partial(jax.jit, static_argnames="dtype")
    def rows(self, ids: Int[Array, " kept"], dtype: DTypeLike) -> Float[Array, "kept inputs"]:
        """`matrix(dtype)[ids]`, reading only those rows."""
        return self._rows(ids).matrix(dtype)

    def _rows(self, ids: Any) -> "PackedWeight":
        def of(array: Array) -> Array:
            if not self.in_panels:
                return array[ids]
            if isinstance(ids, slice):
                return from_panels(array)[..., ids, :]
            return array[ids // PANEL, :, ids % PANEL].reshape(len(ids), -1)

        values = of(self.values)
        if groups := self.groups:
            values = groups.replace(scales=of(groups.scales)).decode(values, self.inputs)
        scales = None if self.scales is None else self.scales[..., ids]
        return PackedWeight(
            values[..., : self.inputs], scales, values.shape[-2], self.inputs, False
        )


def describe(
    shape: tuple[int, ...],
    dtype: DTypeLike = jnp.int8,
    *,
    in_panels: bool = True,
    groups: Groups | None = None,
    has_scales: bool = False,
) -> PackedWeight:
    """A packed weight with shapes in the place of arrays.

    Args:
        dtype: int8, bfloat16 or float32; or uint8 for codes.
        groups: For codes. Of its `scales`, only the dtype is read.
        has_scales: Whether codes also have a scale for each output.
    """
    *stack, outputs, inputs = shape
    panels, padded = -(-outputs // (2 * PANEL)) * 2, -(-inputs // GROUP) * GROUP
    word = _WORD_BYTES // jnp.dtype(dtype).itemsize
    steps = padded // word // (codes_in_a_byte(groups.coding) if groups else 1)

    def array(dtype: DTypeLike, *sizes: int) -> Any:
        return jax.ShapeDtypeStruct((*stack, *sizes), dtype)

    values = array(dtype, *((panels, steps, PANEL, word) if in_panels else (outputs, inputs)))
    scales = array(jnp.float32, panels * PANEL if in_panels else outputs)
    if groups:
        count = -(-padded // groups.size)
        groups = groups.replace(scales=array(groups.scales.dtype, panels, count, PANEL, 1))
    has_scales |= values.dtype == jnp.int8
    return PackedWeight(values, scales if has_scales else None, outputs, inputs, in_panels, groups)


def quantise(
    matrix: Float[np.ndarray, "*stack outputs inputs"], *, in_panels: bool = True
) -> PackedWeight:
    """Quantises to int8 on the host, with a scale for each output. The result has NumPy arrays."""
    weight: Any = jax.tree.map(_aligned_zeros, describe(matrix.shape, in_panels=in_panels))
    for index, first, rows in _blocks(matrix):
        wide = rows.astype(np.float32)
        scales = np.maximum(wide.max(1), -wide.min(1)) * np.float32(1 / LEVELS)
        wide /= np.maximum(scales, np.finfo(np.float32).tiny)[:, None]
        _write(weight.values[index], first, np.rint(wide, out=wide).astype(np.int8))
        weight.scales[index][first : first + len(rows)] = scales
    packed: PackedWeight = weight
    return packed


def pack(matrix: Float[np.ndarray, "*stack outputs inputs"]) -> PackedWeight:
    """Lays a matrix of floats out in panels, on the host. The result holds NumPy arrays."""
    if matrix.dtype not in (jnp.bfloat16, jnp.float32):
        raise InputError(f"only bfloat16 and float32 can be packed, not {matrix.dtype.name}")
    like = describe(matrix.shape, matrix.dtype)
    return like.replace(values=to_panels(matrix, like.values))


def to_panels(matrix: Shaped[np.ndarray, "*stack outputs columns"], like: Any) -> np.ndarray:
    """Lays a matrix out in panels of the shape and dtype of `like`, on the host."""
    panels = _aligned_zeros(like)
    for index, first, rows in _blocks(matrix):
        _write(panels[index], first, rows.astype(like.dtype, copy=False))
    return panels


def from_panels(panels: Array) -> Shaped[Array, "*stack outputs columns"]:
    """The inverse of `to_panels`, but for the padding, which stays."""
    *stack, count = panels.shape[:-3]
    return panels.swapaxes(-3, -2).reshape(*stack, count * PANEL, -1)


def _aligned_zeros(like: Any) -> np.ndarray:
    size = math.prod(like.shape) * like.dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    first = -memory.ctypes.data % _ALIGNMENT
    return memory[first : first + size].view(like.dtype).reshape(like.shape)


def _blocks(matrix: np.ndarray) -> Iterator[tuple[tuple[int, ...], int, np.ndarray]]:
    """Yields a few rows at a time, as (their matrix's index, the first row's index, the rows)."""
    *stack, outputs, columns = matrix.shape
    size = PANEL * max(1, _ENTRIES_AT_A_TIME // (PANEL * columns))
    for index, first in itertools.product(np.ndindex(*stack), range(0, outputs, size)):
        yield index, first, matrix[index][first : first + size]


def _write(values: np.ndarray, first: int, rows: np.ndarray) -> None:
    """Writes rows into one matrix, which is in panels unless it has two axes."""
    if values.ndim == 2:
        values[first : first + len(rows)] = rows
        return
    _, steps, _, word = values.shape
    spare = [(0, -len(rows) % PANEL), (0, steps * word - rows.shape[1])]
    rows = np.ascontiguousarray(np.pad(rows, spare) if np.any(spare) else rows)
    whole = f"u{word * values.itemsize}"
    words = rows.view(whole).reshape(len(rows) // PANEL, PANEL, -1).swapaxes(1, 2)
    values.view(whole)[first // PANEL :][: len(words), :, :, 0] = words
