"""FP8, with a scale for the tensor, for each output, for each group or for each block."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ddtree_jax.errors import InputError
from ddtree_jax.layers.skeleton import Index, Scope, Source, Tensor, select, static
from ddtree_jax.layers.storage.weight import Weight
from ddtree_jax.ops.platform import platform_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Grid(Tensor):
    """Scales as a matrix, whatever shape they are stored in."""

    stored: tuple[int, ...]

    def read(self, source: Source, index: Index) -> np.ndarray:
        return source.read(self.name, self.stored, ()).reshape(self.shape)[index]


class Fp8(Weight):
    """An entry is its code times the scale of its `group` consecutive inputs."""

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
        return cls(codes, scales, group, product=platform_of(scope.mesh).product)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        scales = self.scales.astype(jnp.float32)
        if scales.shape[1] > 1:
            scales = jnp.repeat(scales, self.group, axis=1)[:, : self.shape[1]]
        return (self.codes.astype(jnp.float32) * scales).astype(dtype)
