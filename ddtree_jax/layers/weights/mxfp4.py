"""MXFP4: gpt-oss's stacks of experts, and compressed-tensors' single matrices."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from ddtree_jax.layers.skeleton import Index, Scope, Source, Tensor, static
from ddtree_jax.layers.weights.nvfp4 import fp4_values
from ddtree_jax.layers.weights.scales import GroupScaled, filled, split_of_scales
from ddtree_jax.layers.weights.weight import GroupedCodes
from ddtree_jax.ops.backend import backend_for
from ddtree_jax.ops.matmul.gpu_kernel import Coded
from ddtree_jax.pallas.matmul.formats import MXFP4, STEP_BYTES, Codes

GROUP, KERNEL_GROUP = 32, 16

_GROUP_BYTES = GROUP // 2


@dataclasses.dataclass(frozen=True)
class _Blocks(Tensor):
    """Codes that are stored with a last dimension for the bytes of a group."""

    def read(self, source: Source, index: Index) -> np.ndarray:
        *leading, width = self.shape
        start, stop, _ = index[-1].indices(width)
        groups = slice(start // _GROUP_BYTES, -(-stop // _GROUP_BYTES))
        stored = (*leading, width // _GROUP_BYTES, _GROUP_BYTES)
        blocks = source.read(self.name, stored, (*index[:-1], groups))
        first = start % _GROUP_BYTES
        return blocks.reshape(*blocks.shape[:-2], -1)[..., first : first + stop - start]

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        yield self.name, array.reshape(*array.shape[:-1], -1, _GROUP_BYTES)


class Mxfp4(GroupScaled):
    """An MXFP4 weight: each entry is its code's value times 2 ** (scale - 127).

    Each scale covers `group` consecutive inputs.

    Attributes:
        codes: Packed as in NVFP4. They and the scales may have columns of padding beyond `inputs`.
    """

    codes: UInt8[Array, "outputs pairs"]
    scales: UInt8[Array, "outputs groups"]
    inputs: int = static()
    group: int = static(default=GROUP)

    @classmethod
    def declare(cls, scope: Scope, outputs: int, inputs: int, split: int | None) -> Self | None:
        stored = scope.stored_shape("weight_packed"), scope.stored_shape("weight_scale")
        is_stored = stored == ((outputs, inputs // 2), (outputs, inputs // GROUP))
        return cls.outline(scope, outputs, inputs, split) if is_stored else None

    @classmethod
    def outline(cls, scope: Scope, outputs: int, inputs: int, split: int | None) -> Self:
        codes = scope.tensor("weight_packed", outputs, inputs // 2, split=split, dtype=jnp.uint8)
        return cls._with_scales(scope, codes, "weight_scale", split)

    @classmethod
    def stack(cls, scope: Scope, name: str, shape: tuple[int, int, int], split: int) -> Self:
        """Declares a stack of matrices, whose `shape` is (count, outputs, inputs)."""
        pairs = (*shape[:-1], shape[-1] // 2)
        codes = _Blocks(f"{scope.prefix}{name}_blocks", pairs, split + 1, dtype=jnp.uint8)
        return cls._with_scales(scope, codes, f"{name}_scales", split)

    @classmethod
    def _with_scales(cls, scope: Scope, codes: Any, name: str, split: int | None) -> Self:
        *leading, pairs = codes.shape
        apart = None if split_of_scales(scope, split, 2 * pairs, GROUP) is None else codes.split
        scales = scope.tensor(name, *leading, pairs // _GROUP_BYTES, split=apart, dtype=jnp.uint8)
        weight = cls(codes, scales, 2 * pairs).on(backend_for(scope.mesh), split)
        if kernel := weight.kernel:
            # gpt-oss's 2,880 inputs end inside one of the kernel's steps.
            may_grow = kernel.split is None and pairs > STEP_BYTES
            codes = filled(codes, STEP_BYTES) if may_grow else codes
            if kernel.fits(MXFP4, (leading[-1], 2 * codes.shape[-1])):
                doubled = filled(scales, repeats=GROUP // KERNEL_GROUP)
                return weight.replace(codes=codes, scales=doubled, group=KERNEL_GROUP)
        return weight

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        powers = lax.bitcast_convert_type(self.scales.astype(jnp.uint32) << 23, jnp.float32)
        values = fp4_values(self.codes) * jnp.repeat(powers, self.group, axis=1)
        return values[:, : self.inputs].astype(dtype)

    def coded(self) -> Coded | None:
        return Coded(MXFP4, Codes(self.codes, self.scales)) if self.group == KERNEL_GROUP else None

    def grouped_codes(self) -> GroupedCodes:
        return GroupedCodes("fp4", self.group, self.codes, self.scales)
