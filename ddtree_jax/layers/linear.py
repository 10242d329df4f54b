"""Products with a weight."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from ddtree_jax.layers.skeleton import Model, Scope, concatenate, static
from ddtree_jax.layers.storage.weight import Dense, Weight


class Linear(struct.PyTreeNode):
    """`x @ weight.T + bias`, summed in float32."""

    weight: Weight
    bias: Float[Array, " outputs"] | None = None

    @classmethod
    def declare(
        cls, scope: Scope, outputs: int, inputs: int, split: int | None = None, bias: bool = False
    ) -> Self:
        """`split` is 0 to split the outputs over the mesh's model axis, and 1 for the inputs."""
        found = (each(scope, outputs, inputs, split) for each in (*scope.formats, Dense.declare))
        offset = scope.tensor("bias", outputs, split=0 if split == 0 else None, fill=0.0)
        return cls(next(filter(None, found)), offset if bias else None)

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    def with_matrix(self, matrix: Float[Array, "outputs inputs"]) -> Self:
        return self.replace(weight=Dense(matrix, product=self.weight.product))

    def take(self, outputs: Int[Array, " kept"]) -> "Linear":
        """The same map, for only some of its outputs."""
        return Linear(self.weight.take(outputs), None if self.bias is None else self.bias[outputs])

    def span(self, first: Int[Array, ""] | int, size: int) -> "Linear":
        """As `take`, for outputs that lie side by side."""
        bias = None if self.bias is None else lax.dynamic_slice_in_dim(self.bias, first, size)
        return Linear(self.weight.span(first, size), bias)

    def rows(self, outputs: Int[Array, " *ids"], dtype: Any) -> Float[Array, "*ids inputs"]:
        """Of the weight, as an embedding looks them up."""
        return self.weight.take(outputs.ravel()).matrix(dtype).reshape(*outputs.shape, -1)

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        return self.in_float32(x).astype(x.dtype)

    def in_float32(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        product = self.weight.multiply(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


class Projections(struct.PyTreeNode):
    """Several linear maps of one input. `join` makes one product of them."""

    parts: tuple[Linear, ...]
    sizes: tuple[int, ...] = static()

    @classmethod
    def of(cls, *parts: Linear) -> Self:
        return cls(parts, tuple(part.outputs for part in parts))

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> list[Array]:
        if len(self.parts) == len(self.sizes):
            return [part(x) for part in self.parts]
        return jnp.split(self.parts[0](x), list(itertools.accumulate(self.sizes[:-1])), axis=-1)

    def joined(self) -> Self:
        first, *others = self.parts
        weight = first.weight.joined([part.weight for part in others])
        if weight is None:
            return self
        biases: list[Any] = [part.bias for part in self.parts]
        bias: Any = None if first.bias is None else concatenate(biases, axis=-1)
        return self.replace(parts=(Linear(weight, bias),))


def join(skeleton: Model) -> Model:
    """Joins q, k and v, and gate and up. On a skeleton, so that no weight is ever held twice."""

    def is_projections(node: Any) -> bool:
        return isinstance(node, Projections)

    joined: Model = jax.tree.map(
        lambda node: node.joined() if is_projections(node) else node,
        skeleton,
        is_leaf=is_projections,
    )
    return joined
