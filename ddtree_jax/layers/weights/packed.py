"""Weights that are converted on loading: to int8, or losslessly to the C++ kernel's layout."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.layers.padding import SkipsPadding
from ddtree_jax.layers.skeleton import Index, Source, Tensor, require_castable, static
from ddtree_jax.layers.weights.weight import Dense, Weight
from ddtree_jax.ops.backend import Backend
from ddtree_jax.ops.flat import Flat
from ddtree_jax.ops.matmul import layout, packed
from ddtree_jax.ops.matmul.fused import FusedOps
from ddtree_jax.ops.matmul.gpu_kernel import Coded
from ddtree_jax.ops.matmul.layout import PackedWeight
from ddtree_jax.pallas.matmul.formats import INT8, Codes


class Packed(Weight, SkipsPadding):
    """A weight that is held as a `PackedWeight`.

    Attributes:
        in_integers: Whether XLA, where no kernel is used, quantises the inputs to int8 too.
        live: If set, the kernel computes only that many leading tokens.
        chosen: For a stack of experts, the one that each token takes.
    """

    stored: PackedWeight
    in_integers: bool = static(default=True)
    live: Int[Array, ""] | None = None
    chosen: Int[Array, " *tokens"] | None = None

    @classmethod
    def declare(cls, dense: Dense, dtype: DTypeLike, backend: Backend) -> Self:
        """Declares the conversion of a skeleton's dense weight to int8, or to `dtype`'s panels."""
        whole: Any = dense.values
        in_panels = backend.packs_weights
        like = layout.describe(whole.shape, dtype, in_panels=in_panels)

        def part(array: jax.ShapeDtypeStruct) -> Tensor:
            split = whole.split if not in_panels and whole.split in range(array.ndim) else None
            details = (whole.name, array.shape, split, None, array.dtype)
            return _Converted(*details, whole=whole, like=like)

        split = None if whole.split is None else whole.split - (len(whole.shape) - 2)
        return cls(jax.tree.map(part, like), backend.quantises_inputs).on(backend, split)

    @classmethod
    def quantised(cls, weight: Weight) -> Self:
        """Quantises a loaded weight to int8, in the C++ kernel's layout."""
        first = jax.tree.leaves(weight)[0]
        dtype = jnp.bfloat16 if first.dtype == jnp.bfloat16 else jnp.float32
        matrix = functools.partial(type(weight).matrix, dtype=dtype)
        whole = jax.vmap(matrix)(weight) if len(weight.shape) > 2 else matrix(weight)
        stored = jax.device_put(layout.quantise(np.asarray(whole)), first.sharding)
        return cls(stored, matmul=weight.matmul)

    @classmethod
    def for_gpu_kernel(cls, dense: Dense) -> Self:
        """Quantises a loaded weight to int8, on its own devices."""
        (*_, outputs, inputs), (values, scales) = dense.shape, _quantise(dense.values)
        stored = PackedWeight(values, scales, outputs, inputs, in_panels=False)
        return cls(stored, in_integers=False, matmul=dense.matmul, kernel=dense.kernel)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        return self.stored.matrix(dtype)

    def coded(self) -> Coded | None:
        stored = self.stored
        return None if stored.in_panels else Coded(INT8, Codes(stored.values), stored.scales)

    def for_tokens(self, flat: Flat) -> Self:
        is_one_run = self.stored.in_panels and len(flat.source) == 1
        return self.replace(live=flat.totals[0]) if is_one_run else self

    def in_xla(self, x: Array) -> Array:
        return packed.multiply(x, self.stored, in_integers=self.in_integers)

    def without_gpu_kernel(self, x: Array, fused: FusedOps, dtype: DTypeLike) -> Array:
        multiply = functools.partial(
            packed.multiply,
            x,
            self.stored,
            norm=fused.norm,
            in_integers=self.in_integers,
            live=self.live,
            chosen=self.chosen,
        )
        if fused.bias is None and fused.heads is None:
            return multiply(gated=fused.gated, residual=fused.residual, dtype=dtype)
        return fused.finish(multiply(), dtype)

    def take(self, outputs: Int[Array, " kept"]) -> Weight:
        dtype = jnp.bfloat16 if self.stored.values.dtype == jnp.bfloat16 else jnp.float32
        return Dense(self.stored.rows(outputs, dtype), matmul=self.matmul)

    def span(self, first: Int[Array, ""] | int, size: int) -> Weight:
        return self.take(first + jnp.arange(size))


@jax.jit
def _quantise(matrix: Float[Array, "*outputs inputs"]) -> tuple[Array, Float[Array, " *outputs"]]:
    scales = jnp.abs(matrix).max(-1).astype(jnp.float32) / layout.LEVELS
    units = jnp.maximum(scales, jnp.finfo(jnp.float32).tiny)[..., None]
    return jnp.round(matrix / units).astype(jnp.int8), scales


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Converted(Tensor):
    """The declaration of the values or the scales that the stored matrix `whole` converts to."""

    whole: Tensor
    like: PackedWeight = dataclasses.field(compare=False)

    @property
    def _is_scales(self) -> bool:
        return len(self.shape) < len(self.whole.shape)

    def read(self, source: Source, index: Index) -> np.ndarray:
        dtype, in_panels = self.like.values.dtype, self.like.in_panels
        converted = last_conversion(cast(Hashable, source), self.whole, dtype, in_panels)
        return np.asarray(converted.scales if self._is_scales else converted.values)[index]

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        if not self._is_scales:
            return self.whole.published(self._plain(array))
        column = array[..., : self.like.outputs, None]
        return ((f"{name}_scale", part) for name, part in self.whole.published(column))

    @property
    def joins(self) -> tuple[Tensor, ...]:
        return () if self._is_scales else self.whole.joins

    def unjoined(self, array: Any) -> Iterator[tuple[Tensor, Any]]:
        return self.whole.unjoined(self._plain(array))

    def _plain(self, array: Any) -> Array:
        return self.like.replace(values=array, scales=None).plain().values


@functools.lru_cache(maxsize=1)  # A weight's arrays and their shards are read one after another.
def last_conversion(source: Any, whole: Tensor, dtype: np.dtype, in_panels: bool) -> PackedWeight:
    matrix = whole.read(source, (slice(None),) * len(whole.shape))
    require_castable(whole.name, matrix.dtype, np.dtype(np.float32))
    if dtype == jnp.int8:
        return layout.quantise(matrix, in_panels=in_panels)
    return layout.pack(matrix.astype(dtype, copy=False))
