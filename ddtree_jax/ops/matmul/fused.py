"""The operations that are fused into a matmul, and their reference in XLA.

The C++ kernel and the GPU kernel both take this description, and are tested against `finish`.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ddtree_jax.ops.norm import Norm
from ddtree_jax.ops.same_bits import sigmoid, times


class Heads(struct.PyTreeNode):
    """What attention does to a fused QKV projection: a norm for each head, and then RoPE.

    Attributes:
        queries, keys: How many heads each has. The values' heads follow, and stay as they are.
        size: The channels of one head.
    """

    cos: Float[Array, "*tokens pairs"]
    sin: Float[Array, "*tokens pairs"]
    query_norm: Norm | None
    key_norm: Norm | None
    queries: int = struct.field(pytree_node=False)
    keys: int = struct.field(pytree_node=False)
    size: int = struct.field(pytree_node=False)

    def __call__(self, projected: Float[Array, "*tokens outputs"]) -> Array:
        """Takes all heads through one norm and one rotation, which a GPU does in two launches."""
        heads = turned = projected.reshape(*projected.shape[:-1], -1, self.size)
        head = jnp.arange(heads.shape[-2])[:, None]
        if self.query_norm and self.key_norm:
            weight = jnp.where(head < self.queries, self.query_norm.weight, self.key_norm.weight)
            turned = self.key_norm.replace(weight=weight)(heads)
        turned = jnp.where(head < self.queries + self.keys, self._rotated(turned), heads)
        return turned.reshape(projected.shape)

    def _rotated(self, x: Float[Array, "*tokens heads size"]) -> Array:
        """RoPE with no concatenation, which XLA could not fuse."""
        cos, sin = self.cos[..., None, None, :], self.sin[..., None, None, :]
        pairs = cos.shape[-1]
        whole = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -self.size % pairs)])
        parts = whole.reshape(*x.shape[:-1], -1, pairs)
        part = jnp.arange(parts.shape[-2])[:, None]
        turned = parts * cos + jnp.where(part == 0, -parts[..., 1:2, :], parts[..., :1, :]) * sin
        whole = jnp.where(part < 2, turned, parts).reshape(whole.shape)
        return whole[..., : self.size].astype(x.dtype)


class FusedOps(struct.PyTreeNode):
    """The fused prologue and epilogue of a matmul: the norm before it, and the rest after it.

    They are applied in the order of the fields.

    Attributes:
        gated: Whether to apply SwiGLU: the SiLU of the first half of the outputs, times the second
            half.
    """

    norm: Norm | None = None
    bias: Float[Array, " outputs"] | None = None
    gated: bool = struct.field(pytree_node=False, default=False)
    residual: Float[Array, "*tokens outputs"] | None = None
    heads: Heads | None = None

    def start(self, x: Float[Array, "*tokens inputs"]) -> Array:
        return self.norm(x) if self.norm else x

    def finish(self, sums: Array, dtype: DTypeLike, in_float32: bool = True) -> Array:
        """The epilogue, applied to a matmul's float32 `sums`.

        Args:
            in_float32: Whether to round to `dtype` only at the end, as the kernels do. Otherwise
                the sums are rounded first, as in transformers, which halves a gradient's bytes.
        """
        result = sums if self.bias is None else sums + self.bias
        result = result if in_float32 else result.astype(dtype)
        if self.gated:
            gate, up = jnp.split(result, 2, axis=-1)
            result = times(gate * sigmoid(gate), up) if in_float32 else jax.nn.silu(gate) * up
        result = result if self.residual is None else self.residual + result
        result = self.heads(result) if self.heads else result
        return result.astype(dtype) if in_float32 else result

    def around(self, multiply: Callable[[Array], Array], x: Array, dtype: DTypeLike) -> Array:
        """Applies these operations around `multiply`, an XLA matmul of `[tokens, inputs]`."""
        sums = multiply(self.start(x).reshape(-1, x.shape[-1]))
        return self.finish(sums.reshape(*x.shape[:-1], -1), dtype, in_float32=False)

    def by_token(self, tokens: tuple[int, ...]) -> Self:
        """The same operations for inputs whose axes of `tokens` have been flattened into one."""

        def flat(x: Array) -> Array:
            return jnp.broadcast_to(x, (*tokens, x.shape[-1])).reshape(-1, x.shape[-1])

        heads = self.heads
        return self.replace(
            residual=None if self.residual is None else flat(self.residual),
            heads=heads and heads.replace(cos=flat(heads.cos), sin=flat(heads.sin)),
        )
