"""The one helper for products with a weight."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.models.mesh import on_cpu
from ddtree_jax.models.quantisation import Packed, declare_weight
from ddtree_jax.models.weights import Scope
from ddtree_jax.pallas.reference import einsum

_FEW_TOKENS = 64


class Linear(struct.PyTreeNode):
    """`x @ weight.T + bias`, summed in float32."""

    weight: Float[Array, "outputs inputs"] | Packed
    bias: Float[Array, " outputs"] | None = None
    cpu: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def declare(
        cls, scope: Scope, outputs: int, inputs: int, split: int | None = None, bias: bool = False
    ) -> "Linear":
        bias_split = 0 if split == 0 else None
        return cls(
            weight=declare_weight(scope, outputs, inputs, split),
            bias=scope.tensor("bias", outputs, split=bias_split, fill=0.0) if bias else None,
            cpu=on_cpu(scope.mesh),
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
        flat, linear = x.reshape(-1, x.shape[-1]), self
        if isinstance(self.weight, Packed):
            # Tied to the input, or the compiler would unpack every weight before the loop.
            flat, linear = lax.optimization_barrier((flat, self))
        weight = linear.matrix(x.dtype)
        if self.cpu and len(flat) <= _FEW_TOKENS and x.dtype == jnp.float32:
            # XLA's CPU product repacks its right operand on every call, so the small operand goes
            # there. The barriers keep the compiler from folding the transposes back in.
            # Its kernels are also quicker on 4 or 8 columns than on 3 or 6.
            padding = -len(flat) % min(8, 1 << (len(flat) - 1).bit_length())
            columns = lax.optimization_barrier(jnp.pad(flat.T, [(0, 0), (0, padding)]))
            product = lax.optimization_barrier(einsum("oi,it->ot", weight, columns)).T[: len(flat)]
        else:
            product = einsum("ti,oi->to", flat, weight)
        product = product.reshape(*x.shape[:-1], -1)
        return product if self.bias is None else product + self.bias
