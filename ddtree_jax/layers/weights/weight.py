"""The `Weight` protocol that every format implements, and the dense weight."""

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
from ddtree_jax.ops import self_tests
from ddtree_jax.ops.backend import Backend, backend_for
from ddtree_jax.ops.matmul.gpu_kernel import Coded, Kernel
from ddtree_jax.ops.matmul.xla import Matmul, xla_matmul
from ddtree_jax.pallas.matmul import formats

# An estimate. With more tokens, the arithmetic outweighs the cost of dequantising the weight for
# XLA's own matmul.
_MOST_TOKENS_IN_KERNEL = 1024


class FusedOps(NamedTuple):
    """The fused prologue and epilogue of a matmul: the norm before it, and the rest after it.

    They are applied in the order of the fields. A kernel may do them all in one call.

    Attributes:
        gated: Whether to apply SwiGLU: the SiLU of the first half of the outputs, times the second
            half.
    """

    norm: RmsNorm | None = None
    bias: Float[Array, " outputs"] | None = None
    gated: bool = False
    residual: Array | None = None

    def finish(self, sums: Array, dtype: DTypeLike) -> Array:
        result = (sums if self.bias is None else sums + self.bias).astype(dtype)
        if self.gated:
            gate, up = jnp.split(result, 2, axis=-1)
            result = jax.nn.silu(gate) * up
        return result if self.residual is None else self.residual + result


class GroupedCodes(NamedTuple):
    """A skeleton's quantised weight, in the terms of the C++ kernel.

    Attributes:
        coding, group: As `coding` and `size` in `ops.matmul.layout.Groups`.
        codes, scales: The declarations of `[outputs, codes]` and `[outputs, groups]`. Scales that
            are bytes are exponents, with a bias of 127.
        factors: The declaration of a further scale for each output.
    """

    coding: str
    group: int
    codes: Any
    scales: Any
    factors: Any = None


class Weight(struct.PyTreeNode):
    """A matrix of `[outputs, inputs]`, in some format.

    A format defines `shape` and `matrix`, and may override the other methods with faster ones. The
    defaults assume that every array is a scalar or has the outputs as its leading axis.

    Attributes:
        matmul: The back end's matmul for a dense matrix.
        kernel: The back end's GPU kernel, which is used for a weight that is `coded`.
    """

    _: dataclasses.KW_ONLY
    matmul: Matmul = static(default=xla_matmul)
    kernel: Kernel | None = static(default=None)

    def on(self, backend: Backend, split: int | None) -> Self:
        """The weight with a back end's matmuls. `split` is as in `Linear.declare`."""
        kernel = backend.kernel and backend.kernel.along(split)
        return self.replace(matmul=backend.matmul, kernel=kernel)

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        raise NotImplementedError

    def coded(self) -> Coded | None:
        """The same arrays as the GPU kernel takes them, or None if it cannot decode them."""
        return None

    def grouped_codes(self) -> GroupedCodes | None:
        """The same declarations as the C++ kernel takes them, or None if it cannot decode them."""
        return None

    def kernel_serves(self, dtype: DTypeLike) -> bool:
        """Whether the GPU kernel can multiply it by inputs of `dtype`. May start a self-test."""
        kernel, coded = self.kernel, self.kernel and self.coded()
        if not (
            kernel and coded and dtype == jnp.bfloat16 and kernel.fits(coded.format, coded.shape)
        ):
            return False
        name = coded.format.name
        self_test = self_tests.SelfTest(
            f"{name} matmul", f"{__package__}.kernel_check:try_kernel", (name,)
        )
        return not kernel.needs_self_test or self_tests.passes(self_test, kernel.gpu)

    def multiply(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        """Computes `x @ matrix.T` in float32."""
        if len(x) <= _MOST_TOKENS_IN_KERNEL and self.kernel_serves(x.dtype):
            return _in_kernel(self, x)
        return self.in_xla(x)

    def in_xla(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        # The barrier ties the weight to the input, or XLA would dequantise every weight before the
        # decoding loop.
        x, weight = lax.optimization_barrier((x, self))
        return self.matmul(x, weight.matrix(x.dtype))

    def apply(self, x: Float[Array, "*tokens inputs"], fused: FusedOps, dtype: DTypeLike) -> Array:
        x = fused.norm(x) if fused.norm else x
        sums = self.multiply(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return fused.finish(sums, dtype)

    def take(self, outputs: Int[Array, " kept"]) -> "Weight":
        taken: Weight = jax.tree.map(lambda x: x[outputs] if x.ndim else x, self)
        return taken

    def span(self, first: Int[Array, ""] | int, size: int) -> "Weight":
        """The weight of the `size` consecutive outputs from `first` on."""
        spanned: Weight = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, first, size) if x.ndim else x, self
        )
        return spanned

    def joined(self, others: Sequence["Weight"]) -> "Weight | None":
        """Fuses a skeleton's weights along their outputs, or returns None if the format cannot."""
        return None


@jax.custom_jvp
def _in_kernel(weight: Any, x: Array) -> Array:
    sums: Array = weight.kernel(x, weight.coded())
    return sums


@_in_kernel.defjvp
def _jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    return _in_kernel(*primals), jax.jvp(lambda w, x: w.in_xla(x), primals, tangents)[1]


def gather(stacked: Array, numbers: Array) -> Array:
    """`stacked[numbers]`. FP8 is gathered as bytes, or XLA on a CPU would widen the whole stack."""
    if stacked.dtype.itemsize > 1:
        return stacked[numbers]
    # The barrier keeps the view in the loop, where it is fused; outside, it would be a copy.
    stacked, numbers = lax.optimization_barrier((stacked, numbers))
    return stacked.view(jnp.uint8)[numbers].view(stacked.dtype)


class Chosen(Weight):
    """A stack of experts' weights for the GPU kernel, with one chosen for each tile of tokens.

    Attributes:
        numbers: Each tile's index into the stack. A tile with -1 gets zeros.
    """

    stack: Weight
    numbers: Int[Array, " tiles"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[-2:]

    def coded(self) -> Coded | None:
        coded = self.stack.coded()
        return coded and coded.replace(chosen=self.numbers)

    def multiply(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return _in_kernel(self.replace(kernel=self.stack.kernel), x)

    def in_xla(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        gathered = jax.tree.map(lambda stacked: gather(stacked, self.numbers), self.stack)
        tiles = x.reshape(len(self.numbers), -1, x.shape[-1])
        sums = jax.vmap(type(gathered).in_xla)(gathered, tiles)
        return jnp.where(self.numbers[:, None, None] < 0, 0, sums).reshape(len(x), -1)


class Dense(Weight):
    """A weight that is not quantised.

    Its `kernel` is set only in a stack of experts, since XLA is as fast on a single matrix.

    Attributes:
        values: The matrix, whose dtype may be narrower than that of the arithmetic.
        never_quantised: Whether it must stay unquantised, as a router's weight must.
    """

    values: Float[Array, "outputs inputs"]
    never_quantised: bool = static(default=False)

    @classmethod
    def declare(cls, scope: Scope, outputs: int, inputs: int, split: int | None) -> Self:
        values = scope.tensor("weight", outputs, inputs, split=split)
        return cls(values, matmul=backend_for(scope.mesh).matmul)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        return self.values.astype(dtype)

    def coded(self) -> Coded | None:
        is_known = self.values.dtype == jnp.bfloat16
        return Coded(formats.BFLOAT16, formats.Codes(self.values)) if is_known else None

    def in_xla(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return self.matmul(x, self.values)

    def joined(self, others: Sequence[Weight]) -> Weight | None:
        parts: list[Any] = [self, *others]
        if all(isinstance(weight, Dense) for weight in parts):
            return self.replace(values=concatenate([w.values for w in parts], axis=-2))
        return None
