"""Lays FP8 and 4-bit weights out for the C++ kernel as they load. No value changes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ddtree_jax.layers.skeleton import Index, Source, Tensor, read_part
from ddtree_jax.layers.weights.packed import Packed
from ddtree_jax.layers.weights.weight import Weight
from ddtree_jax.ops.matmul import layout

_MANTISSA_BITS = 7  # of bfloat16, whose exponent is an MXFP4 scale


def in_panels(weight: Weight) -> Weight:
    """A skeleton's weight in the kernel's layout, or unchanged if the kernel cannot decode it."""
    found = weight.grouped_codes()
    if found is None or found.group % (4 * layout.codes_in_a_byte(found.coding)):
        return weight  # A group must be whole words.
    # bfloat16 holds every scale of one byte exactly.
    dtype = jnp.float32 if jnp.dtype(found.scales.dtype).itemsize == 4 else jnp.bfloat16
    scales: Any = jax.ShapeDtypeStruct((), dtype)
    groups = layout.Groups(scales, found.group, found.coding)
    like: Any = layout.describe(
        weight.shape, jnp.uint8, groups=groups, has_scales=found.factors is not None
    )
    stored = like.replace(
        values=_Codes.of(found.codes, like.values),
        scales=found.factors and _Factors.of(found.factors, like.scales),
        groups=groups.replace(scales=_Scales.of(found.scales, like.groups.scales)),
    )
    return Packed(stored, matmul=weight.matmul)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Rearranged(Tensor):
    """The stored tensor `whole` in another layout, which is never sharded."""

    whole: Tensor

    @classmethod
    def of(cls, whole: Tensor, like: jax.ShapeDtypeStruct) -> Tensor:
        return cls(whole.name, like.shape, dtype=like.dtype, whole=whole)

    def _stored(self, source: Source) -> np.ndarray:
        return read_part(self.whole, source, (slice(None),) * len(self.whole.shape))


class _Codes(_Rearranged):
    def read(self, source: Source, index: Index) -> np.ndarray:
        return layout.to_panels(self._stored(source).view(np.uint8), self)

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        *_, outputs, columns = self.whole.shape
        dtype = np.dtype(self.whole.dtype)
        rows = layout.from_panels(array)[..., :outputs, : columns * dtype.itemsize]
        return self.whole.published(rows.view(dtype))


class _Scales(_Rearranged):
    def read(self, source: Source, index: Index) -> np.ndarray:
        scales = self._stored(source)
        if scales.dtype == np.uint8:
            scales = (scales.astype(np.uint16) << _MANTISSA_BITS).view(jnp.bfloat16)
        return layout.to_panels(scales, self)

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        *_, outputs, groups = self.whole.shape
        scales = layout.from_panels(array)[..., :outputs, :groups]
        if self.whole.dtype == jnp.uint8:
            scales = lax.bitcast_convert_type(scales, jnp.uint16) >> _MANTISSA_BITS
        return self.whole.published(scales.astype(self.whole.dtype))


class _Factors(_Rearranged):
    def read(self, source: Source, index: Index) -> np.ndarray:
        factors = np.zeros(self.shape, np.float32)
        factors[..., : self.whole.shape[-1]] = self._stored(source)
        return factors

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        return self.whole.published(array[..., : self.whole.shape[-1]])
