"""What a layer may ask of a weight, and the dense one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.layers.skeleton import Scope, concatenate, static
from ddtree_jax.ops.platform import platform_of
from ddtree_jax.ops.product import Product, xla_product


class Weight(struct.PyTreeNode):
    """A matrix of `[outputs, inputs]`. A format defines `shape` and `matrix`, and may do the rest
    better. The defaults take every array to be a scalar or to start with the outputs.

    Attributes:
        product: The platform's, for a dense matrix.
    """

    _: dataclasses.KW_ONLY
    product: Product = static(default=xla_product)

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        raise NotImplementedError

    def multiply(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        """In float32."""
        # Tied to the input, or the compiler would unpack every weight before the loop.
        x, weight = lax.optimization_barrier((x, self))
        return self.product(x, weight.matrix(x.dtype))

    def take(self, outputs: Int[Array, " kept"]) -> "Weight":
        taken: Weight = jax.tree.map(lambda x: x[outputs] if x.ndim else x, self)
        return taken

    def span(self, first: Int[Array, ""] | int, size: int) -> "Weight":
        """As `take`, for outputs that lie side by side."""
        spanned: Weight = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, first, size) if x.ndim else x, self
        )
        return spanned

    def joined(self, others: Sequence["Weight"]) -> "Weight | None":
        """In a skeleton: one weight with the outputs of all, if this format can hold them."""
        return None


class Dense(Weight):
    """`values` may have fewer bits than the arithmetic."""

    values: Float[Array, "outputs inputs"]

    @classmethod
    def declare(cls, scope: Scope, outputs: int, inputs: int, split: int | None) -> Self:
        platform, tensor = platform_of(scope.mesh), scope.tensor("weight", outputs, inputs)
        narrow = scope.is_bfloat16("weight") and platform.reads_bfloat16(tensor.shape)
        tensor = dataclasses.replace(tensor, split=split, dtype=jnp.bfloat16 if narrow else None)
        return cls(tensor, product=platform.product)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        return self.values.astype(dtype)

    def multiply(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return self.product(x, self.values)

    def joined(self, others: Sequence[Weight]) -> Weight | None:
        parts: list[Any] = [self, *others]
        if all(isinstance(w, Dense) and w.values.dtype == self.values.dtype for w in parts):
            return self.replace(values=concatenate([w.values for w in parts], axis=-2))
        return None
