"""What a layer may ask of a weight, and the dense one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import Scope, concatenate, static
from ddtree_jax.ops.platform import platform_of
from ddtree_jax.ops.product import Product, xla_product


class Around(NamedTuple):
    """What surrounds a product, in this order. A kernel may do it all in one call.

    Attributes:
        gated: SwiGLU: the SiLU of the first half of the outputs, times the second half.
    """

    norm: RmsNorm | None = None
    bias: Float[Array, " outputs"] | None = None
    gated: bool = False
    residual: Array | None = None

    def finish(self, product: Array, dtype: DTypeLike) -> Array:
        result = (product if self.bias is None else product + self.bias).astype(dtype)
        if self.gated:
            gate, up = jnp.split(result, 2, axis=-1)
            result = jax.nn.silu(gate) * up
        return result if self.residual is None else self.residual + result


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

    def apply(self, x: Float[Array, "*tokens inputs"], around: Around, dtype: DTypeLike) -> Array:
        x = around.norm(x) if around.norm else x
        product = self.multiply(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return around.finish(product, dtype)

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
    """
    Attributes:
        values: They may have fewer bits than the arithmetic.
        delicate: Whether it must not be quantised, as a router must not.
    """

    values: Float[Array, "outputs inputs"]
    delicate: bool = static(default=False)

    @classmethod
    def declare(cls, scope: Scope, outputs: int, inputs: int, split: int | None) -> Self:
        values = scope.tensor("weight", outputs, inputs, split=split)
        return cls(values, product=platform_of(scope.mesh).product)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        return self.values.astype(dtype)

    def multiply(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return self.product(x, self.values)

    def joined(self, others: Sequence[Weight]) -> Weight | None:
        parts: list[Any] = [self, *others]
        if all(isinstance(weight, Dense) for weight in parts):
            return self.replace(values=concatenate([w.values for w in parts], axis=-2))
        return None
