"""Dense matmuls, `x @ matrix.T` summed in float32. Each back end names the one that suits it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

Matmul = Callable[
    [Float[Array, "tokens inputs"], Float[Array, "outputs inputs"]], Float[Array, "tokens outputs"]
]

_FEW_TOKENS = 64


def einsum(spec: str, left: Array, right: Array) -> Array:
    """An einsum that sums in float32, and keeps a GPU from rounding float32 operands to TF32."""
    # With 16-bit operands, the highest precision would keep a gradient's matmuls off the tensor
    # cores.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


def _in_one_type(x: Array, matrix: Array) -> tuple[Array, Array]:
    if matrix.dtype.itemsize < x.dtype.itemsize:
        # The barrier ties the weight to the input, or XLA would upcast every weight before the
        # decoding loop.
        x, matrix = lax.optimization_barrier((x, matrix))
    return x, matrix.astype(x.dtype)


def xla_matmul(x: Array, matrix: Array) -> Array:
    return einsum("ti,oi->to", *_in_one_type(x, matrix))


def gpu_xla_matmul(x: Array, matrix: Array) -> Array:
    """The dense matmul on a GPU, which pads a single token to two.

    For a single token XLA upcasts the weight to float32, which for cuBLAS takes a copy of it.
    """
    return xla_matmul(jnp.pad(x, [(0, int(len(x) == 1)), (0, 0)]), matrix)[: len(x)]


def cpu_xla_matmul(x: Array, matrix: Array) -> Array:
    """The dense matmul on a CPU, which makes a few tokens the right operand.

    XLA's CPU matmul repacks its right operand on every call, so that should be the small one.
    """
    if len(x) > _FEW_TOKENS or x.dtype != jnp.float32:
        return xla_matmul(x, matrix)
    x, matrix = _in_one_type(x, matrix)
    # Its kernels are quicker on 4 or 8 columns than on 3 or 6.
    padding = -len(x) % min(8, 1 << (len(x) - 1).bit_length())
    # The barriers keep the compiler from folding the transposes back in.
    columns = lax.optimization_barrier(jnp.pad(x.T, [(0, 0), (0, padding)]))
    return lax.optimization_barrier(einsum("oi,it->ot", matrix, columns)).T[: len(x)]


def jvp_where_varying(
    function: Callable[..., Array], primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    """`jax.jvp` for a rule that takes symbolic zeros, so a frozen weight costs no second matmul."""
    (leaves, structure), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
    varying = {n: x for n, x in enumerate(changes) if not isinstance(x, SymbolicZero)}

    def of_varying(varied: dict[int, Array]) -> Array:
        return function(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | varied).values()))

    result: tuple[Array, Array] = jax.jvp(
        of_varying, ({n: leaves[n] for n in varying},), (varying,)
    )
    return result
