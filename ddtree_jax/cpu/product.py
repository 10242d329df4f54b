"""Float32 products with bfloat16 weights, which XLA would first widen as a whole."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ddtree_jax.cpu import library

_MOST_TOKENS = 256  # for more, widening is a small part of the work
_LEAST_ENTRIES = 2**15  # a smaller weight is not worth building the kernels for
_STEP = 32  # inputs, with the widest vectors


def suits(shape: tuple[int, ...], tokens: int = 1) -> bool:
    """Whether `multiply` may be called with a weight of this shape."""
    outputs, inputs = shape
    fits = inputs % _STEP == 0 and outputs * inputs >= _LEAST_ENTRIES and tokens <= _MOST_TOKENS
    return fits and library.is_ready()


@jax.custom_jvp
def multiply(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "tokens outputs"]:
    return library.call("product", (len(x), len(weight)), x, weight)


def _in_xla(x: Array, weight: Array) -> Array:
    return jnp.einsum("ti,oi->to", x, weight.astype(jnp.float32))


multiply.defjvps(
    lambda change, _, x, weight: _in_xla(change, weight),
    lambda change, _, x, weight: _in_xla(x, change),
)
