"""FP8, with a scale for the tensor, for each output, for each group or for each block."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ddtree_jax.errors import InputError
from ddtree_jax.layers.skeleton import Index, Scope, Source, Tensor, concatenate, select, static
from ddtree_jax.layers.storage.weight import Weight
from ddtree_jax.ops.in_place import Coded
from ddtree_jax.ops.platform import platform_of
from ddtree_jax.pallas.products.formats import BLOCK_FP8, FP8, Codes


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Grid(Tensor):
    """Scales as a matrix, whatever shape they are stored in."""

    stored: tuple[int, ...]

    def read(self, source: Source, index: Index) -> np.ndarray:
        return source.read(self.name, self.stored, ()).reshape(self.shape)[index]


class Fp8(Weight):
    """An entry is its code times the scale of its `group` consecutive inputs.

    Attributes:
        scales: They may have spare columns at the end.
    """

    codes: Float[Array, "outputs inputs"]
    scales: Float[Array, "outputs groups"]
    group: int = static()

    @classmethod
    def declare(
        cls, scope: Scope, outputs: int, inputs: int, split: int | None, block: tuple[int, int]
    ) -> Self | None:
        """`block` is what a scale covers, if the stored ones fit nothing simpler."""
        if (stored := scope.stored_shape("weight_scale")) is None:
            return None
        name, count, (rows, group) = scope.prefix + "weight_scale", math.prod(stored), block
        if count == 1:
            rows, group = outputs, inputs
        elif stored[0] == outputs and inputs % (count // outputs) == 0:
            rows, group = 1, inputs // (count // outputs)
        shape = (-(-outputs // rows), -(-inputs // group))
        if count != math.prod(shape):
            raise InputError(
                f"{name} has shape {stored}, which does not suit its weight's "
                f"{(outputs, inputs)}; use the config that came with these weights"
            )
        grid = _Grid(name, shape, split, dtype=jnp.float32, stored=stored)
        scales: Any = select(grid, np.arange(outputs) // rows)
        codes = scope.tensor("weight", outputs, inputs, split=split, dtype=jnp.float8_e4m3fn)
        weight = cls(codes, scales, group).on(platform_of(scope.mesh), split)
        if weight.kernel and weight.kernel.split != 1 and shape[1] > 1 and group == BLOCK_FP8.step:
            # The kernel copies scales four at a time.
            columns = np.arange(shape[1] + -shape[1] % BLOCK_FP8.scale_steps)
            return weight.replace(scales=select(scales, columns.clip(max=shape[1] - 1), axis=1))
        return weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        scales = self.scales.astype(jnp.float32)
        if scales.shape[1] > 1:
            scales = jnp.repeat(scales, self.group, axis=1)[:, : self.shape[1]]
        return (self.codes.astype(jnp.float32) * scales).astype(dtype)

    def coded(self) -> Coded | None:
        if self.scales.shape[-1] == 1:
            return Coded(FP8, Codes(self.codes), self.scales[..., 0])
        is_known = self.group == BLOCK_FP8.step
        return Coded(BLOCK_FP8, Codes(self.codes, self.scales)) if is_known else None

    def joined(self, others: Sequence[Weight]) -> Weight | None:
        parts: list[Any] = [self, *others]
        if all(isinstance(weight, Fp8) and weight.group == self.group for weight in parts):
            return self.replace(
                codes=concatenate([weight.codes for weight in parts], axis=-2),
                scales=concatenate([weight.scales for weight in parts], axis=-2),
            )
        return None
