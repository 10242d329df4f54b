"""FP8 weights, with a scale for the tensor, for each output, for each group or for each block."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ddtree_jax.errors import InputError
from ddtree_jax.layers.skeleton import Index, Scope, Source, Tensor, static
from ddtree_jax.layers.weights.scales import GroupScaled, filled, split_of_scales
from ddtree_jax.layers.weights.weight import GroupedCodes
from ddtree_jax.ops.backend import backend_for
from ddtree_jax.ops.matmul.gpu_kernel import Coded
from ddtree_jax.ops.mesh import MODEL
from ddtree_jax.pallas.matmul.formats import BLOCK_FP8, FP8, Codes

# The two names of the scales. Despite the second name, both are multiplied by.
_SPELLINGS = ("weight_scale", "weight_scale_inv")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Grid(Tensor):
    """Scales expanded to a row for each output, from a stored row for every `rows` outputs."""

    stored: tuple[int, ...]
    rows: int

    def read(self, source: Source, index: Index) -> np.ndarray:
        grid = source.read(self.name, self.stored, ()).reshape(-1, self.shape[1])
        if grid.dtype in (np.uint8, ml_dtypes.float8_e8m0fnu):
            grid = grid.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        return grid[np.arange(self.shape[0])[index[0]] // self.rows, index[1]]

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        yield self.name, array[:: self.rows]


def _blocks(outputs: int, inputs: int, block: tuple[int, int]) -> tuple[int, int]:
    """The number of blocks along each dimension. Those at the edges may be partial."""
    return -(-outputs // block[0]), -(-inputs // block[1])


class Fp8(GroupScaled):
    """An FP8 weight: each entry is its code times the scale of its `group` consecutive inputs.

    Attributes:
        scales: Their columns form `shares` equal shards, each of which may end in padding.
    """

    codes: Float[Array, "outputs inputs"]
    scales: Float[Array, "outputs groups"]
    group: int = static()
    shares: int = static(default=1)

    @classmethod
    def declare(
        cls, scope: Scope, outputs: int, inputs: int, split: int | None, block: tuple[int, int]
    ) -> Self | None:
        """Declares the weight as the checkpoint stores it, or returns None if it has no scales.

        `block` is what one scale covers according to the config, which need not mention scales for
        the whole tensor, for each output or for each group.
        """
        name = next((x for x in _SPELLINGS if scope.stored_shape(x) is not None), _SPELLINGS[0])
        if (stored := scope.stored_shape(name)) is None:
            return None
        count = math.prod(stored)
        if count == 1:
            block = outputs, inputs
        elif stored != _blocks(outputs, inputs, block) and stored[0] == outputs:
            block = 1, inputs // math.gcd(inputs, count // outputs)
        if [n for n in stored if n > 1] != [n for n in _blocks(outputs, inputs, block) if n > 1]:
            raise InputError(
                f"{scope.prefix}{name} has shape {stored}, which does not suit its weight's "
                f"{(outputs, inputs)}; use the config that came with these weights"
            )
        return cls.outline(scope, outputs, inputs, split, block, name, stored)

    @classmethod
    def outline(
        cls,
        scope: Scope,
        outputs: int,
        inputs: int,
        split: int | None,
        block: tuple[int, int] | None = None,
        name: str = _SPELLINGS[0],
        stored: tuple[int, ...] = (),
    ) -> Self:
        """Declares the weight from its sizes alone. With no `block`, each output has one scale."""
        rows, group = block or (1, inputs)
        groups = -(-inputs // group)
        grid: Any = _Grid(
            scope.prefix + name,
            (outputs, groups),
            split_of_scales(scope, split, inputs, group),
            dtype=jnp.float32,
            stored=stored,
            rows=rows,
        )
        codes = scope.tensor("weight", outputs, inputs, split=split, dtype=jnp.float8_e4m3fn)
        weight = cls(codes, grid, min(group, inputs)).on(backend_for(scope.mesh), split)
        shares = scope.mesh.shape[MODEL] if split == 1 else 1
        if weight.kernel and group == BLOCK_FP8.step < inputs and inputs % (group * shares) == 0:
            return weight.replace(scales=filled(grid, shares=shares), shares=shares)
        return weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        scales = self.scales.astype(jnp.float32)
        if scales.shape[1] > 1:
            runs = jnp.repeat(scales.reshape(len(scales), self.shares, -1), self.group, axis=2)
            scales = runs[..., : self.shape[1] // self.shares].reshape(self.shape)
        return (self.codes.astype(jnp.float32) * scales).astype(dtype)

    def coded(self) -> Coded | None:
        if self.scales.shape[-1] == 1:
            return Coded(FP8, Codes(self.codes), self.scales[..., 0])
        is_known = self.group == BLOCK_FP8.step
        return Coded(BLOCK_FP8, Codes(self.codes, self.scales)) if is_known else None

    def grouped_codes(self) -> GroupedCodes:
        return GroupedCodes("fp8", self.group, self.codes, self.scales)
