"""The stand-in for `registers` in the interpreter, which has no threads.

The decoders are the same.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ddtree_jax.pallas.matmul.formats import CHUNK, Format, Word
from ddtree_jax.pallas.matmul.in_tensor_memory import ROW_PER_THREAD


def _words(ref: Any) -> Array:
    """A block's 32-bit words, as `[rows, the four quarters of a row, words]`."""
    return ref[...].view(jnp.int32).reshape(ref.shape[0], 4, -1)


def _halves(pair: Word) -> Array:
    return jnp.asarray(pair, jnp.int32)[..., None].view(jnp.uint16)


def _fma(a: Word, b: Word, c: Word) -> Word:
    """An `Fma` that handles exponents apart, since XLA on a CPU would flush a subnormal to zero."""

    def parts(pair: Word) -> tuple[Array, Array]:
        bits = _halves(pair).astype(jnp.int32)
        exponent = bits >> 7 & 0xFF
        digits = (bits & 0x7F) + 128 * (exponent > 0)
        return jnp.where(bits >> 15, -digits, digits), jnp.maximum(exponent, 1) - 134

    (left, up), (right, further) = parts(a), parts(b)
    power = (jnp.clip(up + further + 127, 0, 254) << 23).view(jnp.float32)
    total = left * right * power + _halves(c).view(jnp.bfloat16).astype(jnp.float32)
    return total.astype(jnp.bfloat16).view(jnp.int32)[..., 0]


def converted(ref: Any, left: Any) -> Array:
    return jnp.asarray(ref[...], jnp.bfloat16)


def decoded(format: Format, codes: Any, scales: Any, turn: Array, left: Any) -> Iterator[Array]:
    assert format.decode is not None
    words, scale = _words(codes), _words(scales)[..., 0] if format.scale_steps else None
    if scale is not None and format.scale_steps > 1:
        scale = lax.dynamic_slice_in_dim(scale, turn, 1, axis=1)
    pairs = [pair for i in range(8) for pair in format.decode(words[..., i], i, scale, _fma)]
    ordered = jnp.stack(pairs, 2 if left == ROW_PER_THREAD else 1)
    weights = ordered.reshape(len(words), -1).view(jnp.bfloat16)
    yield from jnp.split(weights, format.step // CHUNK, axis=1)


def store_transposed(ref: Any, sums: Array, layout: Any) -> None:
    ref[...] = sums.T


def fence_global_memory() -> None:
    """Does nothing, since the interpreter's barriers order all memory."""
