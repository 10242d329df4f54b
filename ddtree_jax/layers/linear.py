"""Linear layers, and the fusing of several projections into one matmul."""

import dataclasses
import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import (
    Index,
    Model,
    Scope,
    Source,
    Tensor,
    concatenate,
    each_part,
    read_part,
    static,
)
from ddtree_jax.layers.weights.weight import Dense, Weight
from ddtree_jax.ops.matmul.fused import FusedOps, Heads


class Linear(struct.PyTreeNode):
    """`x @ weight.T + bias`, summed in float32."""

    weight: Weight
    bias: Float[Array, " outputs"] | None = None

    @classmethod
    def declare(
        cls, scope: Scope, outputs: int, inputs: int, split: int | None = None, bias: bool = False
    ) -> Self:
        """Declares a linear layer.

        `split` is 0 to shard the outputs over the mesh's model axis, and 1 to shard the inputs.
        """
        packed = scope.formats and scope.formats.weight(scope, outputs, inputs, split)
        offset = scope.tensor("bias", outputs, split=0 if split == 0 else None, fill=0.0)
        return cls(packed or Dense.declare(scope, outputs, inputs, split), offset if bias else None)

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    def with_matrix(self, matrix: Float[Array, "outputs inputs"]) -> Self:
        weight = self.weight
        return self.replace(weight=Dense(matrix, matmul=weight.matmul, kernel=weight.kernel))

    def take(self, outputs: Int[Array, " kept"]) -> "Linear":
        """The same map, for only some of its outputs."""
        return Linear(self.weight.take(outputs), None if self.bias is None else self.bias[outputs])

    def span(self, first: Int[Array, ""] | int, size: int) -> "Linear":
        """The same map, for the `size` consecutive outputs from `first` on."""
        bias = None if self.bias is None else lax.dynamic_slice_in_dim(self.bias, first, size)
        return Linear(self.weight.span(first, size), bias)

    def rows(self, outputs: Int[Array, " *ids"], dtype: Any) -> Float[Array, "*ids inputs"]:
        """Rows of the weight, as an embedding looks them up."""
        return self.weight.take(outputs.ravel()).matrix(dtype).reshape(*outputs.shape, -1)

    def __call__(
        self,
        x: Float[Array, "*tokens inputs"],
        *,
        norm: RmsNorm | None = None,
        gated: bool = False,
        residual: Array | None = None,
        heads: Heads | None = None,
    ) -> Float[Array, "*tokens outputs"]:
        """Computes `residual + self(norm(x))`.

        With `gated`, SwiGLU combines the two halves of the outputs before the residual is added.
        `heads` is for attention's fused projection.
        """
        return self.weight.apply(x, FusedOps(norm, self.bias, gated, residual, heads), x.dtype)

    def in_float32(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        return self.weight.apply(x, FusedOps(bias=self.bias), jnp.float32)


def declare_matrix(scope: Scope, outputs: int, inputs: int, split: int | None = None) -> Any:
    """Declares a weight as a plain array, which is dequantised as it loads.

    This is for a weight that must be sliced or reshaped, and not just multiplied by.
    """
    weight = Linear.declare(scope, outputs, inputs, split).weight
    if isinstance(weight, Dense):
        return weight.values
    return _Unpacked(scope.prefix + "weight", (outputs, inputs), split, weight=weight)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Unpacked(Tensor):
    weight: Weight = dataclasses.field(compare=False)

    def read(self, source: Source, index: Index) -> np.ndarray:
        def rows(tensor: Tensor) -> np.ndarray:
            return read_part(tensor, source, (index[0], slice(None))[: len(tensor.shape)])

        return np.asarray(_in_float32(jax.tree.map(rows, self.weight)))[:, index[1]]


@jax.jit
def _in_float32(weight: Weight) -> Float[Array, "outputs inputs"]:
    return weight.matrix(jnp.float32)


class Projections(struct.PyTreeNode):
    """Several linear maps of one input, which `join` fuses into one matmul."""

    parts: tuple[Linear, ...]
    sizes: tuple[int, ...] = static()

    @classmethod
    def of(cls, *parts: Linear) -> Self:
        return cls(parts, tuple(part.outputs for part in parts))

    @property
    def whole(self) -> Linear | None:
        """The fused linear map, or None if the parts are still separate."""
        return self.parts[0] if len(self.parts) < len(self.sizes) else None

    def __call__(self, x: Float[Array, "*tokens inputs"], norm: RmsNorm | None) -> list[Array]:
        if self.whole is None:
            return [part(x, norm=norm) for part in self.parts]
        return jnp.split(self.whole(x, norm=norm), list(itertools.accumulate(self.sizes[:-1])), -1)

    def joined(self) -> Self:
        first, *others = self.parts
        if not others:
            return self
        weight = first.weight.joined([part.weight for part in others])
        if weight is None or len({part.bias is None for part in self.parts}) > 1:
            return self
        biases: list[Any] = [part.bias for part in self.parts]
        bias: Any = None if first.bias is None else concatenate(biases, axis=-1)
        return self.replace(parts=(Linear(weight, bias),))


def join(skeleton: Model) -> Model:
    """Fuses the q, k and v projections, and the gate and up projections.

    A target is fused as a skeleton, so that no weight is ever held twice.
    """
    return each_part(skeleton, Projections, Projections.joined)
