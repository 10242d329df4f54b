"""The one helper for products with a weight."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.cpu import product as cpu_product
from ddtree_jax.models.mesh import on_cpu
from ddtree_jax.models.quantisation import Packed, declare_weight
from ddtree_jax.models.weights import Scope
from ddtree_jax.pallas.reference import einsum

_FEW_TOKENS = 64


class Linear(struct.PyTreeNode):
    """`x @ weight.T + bias`, summed in float32.

    Attributes:
        weight: May be held in fewer bits than the arithmetic has.
        cpu_devices: Of its mesh; 0 on an accelerator.
    """

    weight: Float[Array, "outputs inputs"] | Packed
    bias: Float[Array, " outputs"] | None = None
    cpu_devices: int = struct.field(pytree_node=False, default=0)

    @classmethod
    def declare(
        cls, scope: Scope, outputs: int, inputs: int, split: int | None = None, bias: bool = False
    ) -> "Linear":
        bias_split = 0 if split == 0 else None
        weight = declare_weight(scope, outputs, inputs, split)
        cpu_devices = scope.mesh.size if on_cpu(scope.mesh) else 0
        if scope.is_bfloat16("weight") and cpu_devices == 1 and cpu_product.suits(weight.shape):
            weight = dataclasses.replace(weight, dtype=jnp.bfloat16)
        return cls(
            weight=weight,
            bias=scope.tensor("bias", outputs, split=bias_split, fill=0.0) if bias else None,
            cpu_devices=cpu_devices,
        )

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        weight = self.weight
        return weight.unpack(dtype) if isinstance(weight, Packed) else weight.astype(dtype)

    def take(self, outputs: Int[Array, " kept"]) -> "Linear":
        """The same map, for only some of its outputs."""
        taken: Linear = jax.tree.map(lambda x: x[outputs] if x.ndim else x, self)
        return taken

    def span(self, first: Int[Array, ""] | int, size: int) -> "Linear":
        """As `take`, for outputs that lie side by side."""
        spanned: Linear = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, first, size) if x.ndim else x, self
        )
        return spanned

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        return self.in_float32(x).astype(x.dtype)

    def in_float32(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        product = self._product(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return product if self.bias is None else product + self.bias

    def _product(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        linear, weight = self, self.weight
        if not isinstance(weight, Packed) and self._suits_cpu_kernel(x, weight):
            return cpu_product.multiply(x, weight)
        if isinstance(weight, Packed) or weight.dtype.itemsize < x.dtype.itemsize:
            # Tied to the input, or the compiler would widen every weight before the loop.
            x, linear = lax.optimization_barrier((x, self))
        matrix = linear.matrix(x.dtype)
        if self.cpu_devices and len(x) <= _FEW_TOKENS and x.dtype == jnp.float32:
            # XLA's CPU product repacks its right operand on every call, so the small operand goes
            # there. The barriers keep the compiler from folding the transposes back in.
            # Its kernels are also quicker on 4 or 8 columns than on 3 or 6.
            padding = -len(x) % min(8, 1 << (len(x) - 1).bit_length())
            columns = lax.optimization_barrier(jnp.pad(x.T, [(0, 0), (0, padding)]))
            return lax.optimization_barrier(einsum("oi,it->ot", matrix, columns)).T[: len(x)]
        return einsum("ti,oi->to", x, matrix)

    def _suits_cpu_kernel(self, x: Array, weight: Array) -> bool:
        types_suit = (x.dtype, weight.dtype) == (jnp.float32, jnp.bfloat16)
        return types_suit and self.cpu_devices == 1 and cpu_product.suits(weight.shape, len(x))
