"""Symmetric INT4, in compressed-tensors' `pack-quantized` format."""

import math
from typing import Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.layers.weights.scales import GroupScaled, filled, split_of_scales
from ddtree_jax.layers.weights.weight import GroupedCodes
from ddtree_jax.ops.backend import backend_for
from ddtree_jax.ops.matmul.gpu_kernel import Coded
from ddtree_jax.pallas.matmul.formats import INT4, Codes

KERNEL_GROUP = 32

_IN_A_WORD, _ZERO = 8, 8


class Int4(GroupScaled):
    """An INT4 weight: each entry is its code minus 8, times the scale of its group of inputs.

    Attributes:
        codes: Each 32-bit word holds eight codes, the first in the lowest bits.
    """

    codes: Int32[Array, "outputs words"]
    scales: Float[Array, "outputs groups"]

    @classmethod
    def declare(cls, scope: Scope, outputs: int, inputs: int, split: int | None) -> Self | None:
        if scope.checkpoint is None or scope.stored_shape("weight_packed") is None:
            return None
        *_, groups = scope.stored_shape("weight_scale") or (1,)
        is_bfloat16 = scope.checkpoint.is_bfloat16(scope.prefix + "weight_scale")
        group = inputs // math.gcd(inputs, groups)
        return cls.outline(scope, outputs, inputs, split, group, "bfloat16" if is_bfloat16 else "f")

    @classmethod
    def outline(
        cls,
        scope: Scope,
        outputs: int,
        inputs: int,
        split: int | None,
        group: int | None = None,
        dtype: DTypeLike = "bfloat16",
    ) -> Self:
        """Declares the weight from its sizes alone.

        Without a `group`, each output has one scale. `dtype` is that of the scales.
        """
        group, words = group or inputs, inputs // _IN_A_WORD
        apart = split_of_scales(scope, split, inputs, group)
        scales = scope.tensor("weight_scale", outputs, inputs // group, split=apart, dtype=dtype)
        codes = scope.tensor("weight_packed", outputs, words, split=split, dtype=jnp.int32)
        weight = cls(codes, scales).on(backend_for(scope.mesh), split)
        suits = dtype == "bfloat16" and group % KERNEL_GROUP == 0 and apart == split
        if suits and weight.kernel and weight.kernel.fits(INT4, weight.shape):
            return weight.replace(scales=filled(scales, repeats=group // KERNEL_GROUP))
        return weight

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], _IN_A_WORD * self.codes.shape[-1]

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        nibbles = self.codes[..., None] >> 4 * jnp.arange(_IN_A_WORD) & 15
        scales = jnp.repeat(self.scales.astype(jnp.float32), self.group, axis=1)
        return ((nibbles.reshape(self.shape) - _ZERO).astype(jnp.float32) * scales).astype(dtype)

    def coded(self) -> Coded | None:
        is_known = self.group == KERNEL_GROUP and self.scales.dtype == jnp.bfloat16
        return Coded(INT4, Codes(self.codes, self.scales)) if is_known else None

    def grouped_codes(self) -> GroupedCodes:
        return GroupedCodes("int4", self.group, self.codes, self.scales)
