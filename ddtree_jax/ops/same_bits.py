"""Arithmetic in XLA that gives a number the same bits in every program.

XLA picks the order of a sum by the array's shape. It also fuses a multiplication and an addition
into one rounding in some loops and not in others, even inside its own `exp` and `tanh`. With int8
activations, one such bit soon changes a token.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_LN_2 = (0.693359375, -2.12194440e-4)  # in two parts, so that a multiple of the first is exact
_LEAST_EXPONENT = -87.0


def sum_in_pairs(terms: Array, axis: int = 0) -> Array:
    """A pairwise sum along `axis`, whose order depends only on the number of terms."""
    terms = jnp.moveaxis(terms, axis, 0)
    spare = (1 << (len(terms) - 1).bit_length()) - len(terms)
    terms = jnp.pad(terms, [(0, spare)] + [(0, 0)] * (terms.ndim - 1))
    while len(terms) > 1:
        terms = jnp.add(*jnp.split(terms, 2))
    return terms[0]


def times(one: Array, other: Array | float) -> Array:
    """`one * other`, rounded before anything is added. The compiler cannot fuse across a select."""
    product = one * other
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def divided(terms: Float[Array, "*rows terms"], totals: Float[Array, " *rows"]) -> Array:
    """Multiplies by the reciprocal, which XLA would do only for a single row."""
    return terms * (1 / totals)[..., None]


@jax.custom_jvp
def exp(x: Array) -> Array:
    """`e ** x` for float32 numbers up to 0, as `Exp` in cpu/machine.h computes it."""
    whole = jnp.round(jnp.maximum(x, _LEAST_EXPONENT) * (1 / math.log(2)))
    rest = x - times(whole, _LN_2[0]) - times(whole, _LN_2[1])
    series = jnp.full_like(x, 1 / math.factorial(7))
    for power in reversed(range(7)):
        series = times(series, rest) + 1 / math.factorial(power)
    scale = lax.bitcast_convert_type((whole.astype(jnp.int32) + 127) << 23, jnp.float32)
    return jnp.where(x < _LEAST_EXPONENT, 0, series * scale)


exp.defjvps(lambda change, result, _: change * result)


def sigmoid(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    small = exp(jnp.where(wide < 0, wide, -wide))
    return (jnp.where(wide < 0, small, 1) / (1 + small)).astype(x.dtype)
