"""The `Weight` protocol that every format implements, and the dense weight."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.layers.skeleton import Scope, concatenate, static
from ddtree_jax.ops import self_tests
from ddtree_jax.ops.backend import Backend, backend_for
from ddtree_jax.ops.matmul.fused import FusedOps
from ddtree_jax.ops.matmul.gpu_kernel import Coded, Kernel
from ddtree_jax.ops.matmul.xla import Matmul, jvp_where_varying, xla_matmul
from ddtree_jax.pallas.matmul import formats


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

    def tested_kernel(self, dtype: DTypeLike) -> Kernel | None:
        """The GPU kernel, if it can multiply this by inputs of `dtype`. May start a self-test."""
        kernel, coded = self.kernel, self.kernel and self.coded()
        if not (
            kernel and coded and dtype == jnp.bfloat16 and kernel.fits(coded.format, coded.shape)
        ):
            return None
        if not kernel.needs_self_test:
            return kernel
        result = self_tests.passed_result(self_test_of(coded.format.name), kernel.gpu)
        # Several hosts must compile the same program, and each would have other timings.
        return (
            (kernel if jax.process_count() > 1 else kernel.as_measured(result)) if result else None
        )

    def multiply(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        """Computes `x @ matrix.T` in float32."""
        if kernel := self._kernel_for(x):
            return _in_kernel(kernel, jnp.float32, self, x, FusedOps())
        return self.in_xla(x)

    def _kernel_for(self, x: Array) -> Kernel | None:
        tokens = math.prod(x.shape[:-1])
        # A self-test only lowers the limit, so a large pass need not wait for one.
        if self.kernel is None or tokens > self.kernel.most_tokens:
            return None
        kernel = self.tested_kernel(x.dtype)
        return kernel if kernel and tokens <= kernel.most_tokens else None

    def in_xla(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        # The barrier ties the weight to the input, or XLA would dequantise every weight before the
        # decoding loop.
        x, weight = lax.optimization_barrier((x, self))
        return self.matmul(x, weight.matrix(x.dtype))

    def apply(self, x: Float[Array, "*tokens inputs"], fused: FusedOps, dtype: DTypeLike) -> Array:
        """The matmul with its fused operations, rounded to `dtype`."""
        if kernel := self._kernel_for(x):
            return _in_kernel(kernel, dtype, self, x, fused)
        return self.without_gpu_kernel(x, fused, dtype)

    def without_gpu_kernel(self, x: Array, fused: FusedOps, dtype: DTypeLike) -> Array:
        return fused.around(self.multiply, x, dtype)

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
        """Fuses weights along their outputs, or returns None if the format cannot.

        They may be a skeleton's, or loaded ones.
        """
        return None


def self_test_of(format: str) -> self_tests.SelfTest:
    function = f"{__package__}.kernel_check:try_kernel"
    return self_tests.SelfTest(f"{format} matmul", function, (format,))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _in_kernel(kernel: Kernel, dtype: DTypeLike, weight: Any, x: Array, fused: FusedOps) -> Array:
    return kernel(x, weight.coded(), fused, dtype)


@functools.partial(_in_kernel.defjvp, symbolic_zeros=True)
def _jvp(kernel: Kernel, dtype: DTypeLike, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Under a derivative XLA computes the result too, since it needs the same intermediates."""

    def in_xla(weight: Weight, x: Array, fused: FusedOps) -> Array:
        return fused.around(weight.in_xla, x, dtype)

    return jvp_where_varying(in_xla, primals, tangents)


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

    def _kernel_for(self, x: Array) -> Kernel | None:
        """The kernel at any size and speed, since XLA would copy the experts."""
        return self.stack.tested_kernel(x.dtype)

    def in_xla(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        gathered = jax.tree.map(lambda stacked: gather(stacked, self.numbers), self.stack)
        tiles = x.reshape(len(self.numbers), -1, x.shape[-1])
        sums = jax.vmap(type(gathered).in_xla)(gathered, tiles)
        return jnp.where(self.numbers[:, None, None] < 0, 0, sums).reshape(len(x), -1)


class Dense(Weight):
    """A weight that is not quantised.

    Attributes:
        values: The matrix, whose dtype may be narrower than that of the arithmetic.
        never_quantised: Whether it must stay unquantised, as a router's weight must.
    """

    values: Float[Array, "outputs inputs"]
    never_quantised: bool = static(default=False)

    @classmethod
    def declare(cls, scope: Scope, outputs: int, inputs: int, split: int | None) -> Self:
        values = scope.tensor("weight", outputs, inputs, split=split)
        return cls(values).on(backend_for(scope.mesh), split)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        return self.values.astype(dtype)

    def coded(self) -> Coded | None:
        is_known = self.values.dtype == jnp.bfloat16
        return Coded(formats.BFLOAT16, formats.Codes(self.values)) if is_known else None

    def _kernel_for(self, x: Array) -> Kernel | None:
        # On several devices the kernel fuses nothing, so it has nothing to gain over XLA.
        return super()._kernel_for(x) if self.kernel and self.kernel.mesh.size == 1 else None

    def in_xla(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return self.matmul(x, self.values)

    def joined(self, others: Sequence[Weight]) -> Weight | None:
        parts: list[Any] = [self, *others]
        if all(isinstance(weight, Dense) for weight in parts):
            return self.replace(values=concatenate([w.values for w in parts], axis=-2))
        return None
