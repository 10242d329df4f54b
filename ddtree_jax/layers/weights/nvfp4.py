"""NVFP4, as ModelOpt and compressed-tensors store it."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from ddtree_jax.layers.skeleton import Index, Scope, Source, Tensor, concatenate
from ddtree_jax.layers.weights.scales import GroupScaled
from ddtree_jax.layers.weights.weight import GroupedCodes, Weight
from ddtree_jax.ops.backend import backend_for
from ddtree_jax.ops.matmul.gpu_kernel import Coded
from ddtree_jax.pallas.matmul.formats import NVFP4, Codes

GROUP = 16

# The names of the codes and of the global scale, and that scale's exponent: ModelOpt multiplies by
# it, and compressed-tensors divides.
_SPELLINGS = (("weight", "weight_scale_2", 1), ("weight_packed", "weight_global_scale", -1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Factor(Tensor):
    stored: tuple[int, ...]
    power: int

    def read(self, source: Source, index: Index) -> np.ndarray:
        return source.read(self.name, self.stored, ()).astype(np.float32).reshape(()) ** self.power

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        yield self.name, array**self.power


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ForEachOutput(Tensor):
    """A matrix's factor, repeated along a new last dimension."""

    whole: Tensor

    def read(self, source: Source, index: Index) -> np.ndarray:
        factors = np.asarray(self.whole.read(source, index[:-1]))
        return factors[..., None].repeat(self.shape[-1], -1)[..., index[-1]]

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        return self.whole.published(array[..., 0])

    @property
    def joins(self) -> tuple[Tensor, ...]:
        return (self.whole,)

    def unjoined(self, array: Any) -> Iterator[tuple[Tensor, Any]]:
        yield self.whole, array[..., 0]


def _for_each_output(factor: Any, outputs: int) -> Any:
    """Repeats a matrix's factor for each output, in a skeleton or in a loaded model."""
    if not isinstance(factor, Tensor):
        return factor[..., None].repeat(outputs, -1)
    return _ForEachOutput(factor.name, (*factor.shape, outputs), dtype=factor.dtype, whole=factor)


def fp4_values(codes: UInt8[Array, "outputs pairs"]) -> Float[Array, "outputs inputs"]:
    """Decodes two FP4 values from each byte, to float32."""
    nibbles = jnp.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1).astype(jnp.uint16)
    # A sign, two bits of exponent and one of mantissa. Moved to those places in a float16,
    # whose exponent has a bias of 15, not 1, they read 2 ** 14 times too small.
    small = lax.bitcast_convert_type((nibbles & 8) << 12 | (nibbles & 7) << 9, jnp.float16)
    return small.astype(jnp.float32) * 2.0**14


class Nvfp4(GroupScaled):
    """An NVFP4 weight: a code's value, times the scale of its 16 inputs, times `factor`.

    Attributes:
        codes: A byte holds two 4-bit floats, the earlier in the low bits.
        factor: The global scale. Once several matrices are fused, there is one for each output.
    """

    codes: UInt8[Array, "outputs pairs"]
    scales: Float[Array, "outputs groups"]
    factor: Float[Array, ""] | Float[Array, " outputs"]

    @classmethod
    def declare(cls, scope: Scope, outputs: int, inputs: int, split: int | None) -> Self | None:
        for spelling in _SPELLINGS:
            if (stored := scope.stored_shape(spelling[1])) is not None:
                return cls.outline(scope, outputs, inputs, split, spelling, (1,) * len(stored))
        return None

    @classmethod
    def outline(
        cls,
        scope: Scope,
        outputs: int,
        inputs: int,
        split: int | None,
        spelling: tuple[str, str, int] = _SPELLINGS[0],
        stored: tuple[int, ...] = (),
    ) -> Self:
        (codes, second, power), groups = spelling, inputs // GROUP
        name = scope.prefix + second
        factor: Any = _Factor(name, (), dtype=jnp.float32, stored=stored, power=power)
        return cls(
            scope.tensor(codes, outputs, inputs // 2, split=split, dtype=jnp.uint8),
            scope.tensor("weight_scale", outputs, groups, split=split, dtype=jnp.float8_e4m3fn),
            factor,
        ).on(backend_for(scope.mesh), split)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], 2 * self.codes.shape[-1]

    @property
    def group(self) -> int:
        return GROUP

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        scales = jnp.repeat(self.scales.astype(jnp.float32) * self.factor[..., None], GROUP, axis=1)
        return (fp4_values(self.codes) * scales).astype(dtype)

    def coded(self) -> Coded:
        factors = self.factor.reshape(*self.shape[:-2], -1)
        return Coded(NVFP4, Codes(self.codes, self.scales), factors)

    def grouped_codes(self) -> GroupedCodes:
        factors: Any = self.factor
        if factors.shape != self.shape[:-1]:
            factors = _for_each_output(factors, self.shape[-2])
        return GroupedCodes("fp4", GROUP, self.codes, self.scales, factors)

    def joined(self, others: Sequence[Weight]) -> Self | None:
        if (fused := super().joined(others)) is None:
            return None
        parts: list[Any] = [self, *others]
        factors = [_for_each_output(weight.factor, weight.shape[-2]) for weight in parts]
        return fused.replace(factor=concatenate(factors, axis=-1))
