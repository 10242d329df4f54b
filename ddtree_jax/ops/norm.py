"""RMS normalisation that gives a token the same bits however many tokens there are."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from ddtree_jax.cpu import library
from ddtree_jax.errors import InputError
from ddtree_jax.ops.same_bits import times

_DIGIT = 2.0**15
_UNITS = np.float32(_DIGIT) ** np.arange(-3, 4, dtype=np.float32)  # for squares below 2 ** 60


def normalise_in_xla(x: Float[Array, "*tokens channels"], norm: "Norm") -> Array:
    return _scaled(x, jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True), norm)


def _scaled(x: Array, mean_square: Array, norm: "Norm") -> Array:
    unit = x.astype(jnp.float32) * lax.rsqrt(mean_square + norm.epsilon)
    return (unit * (norm.offset + norm.weight.astype(jnp.float32))).astype(x.dtype)


class Norm(struct.PyTreeNode):
    """Divides by the root mean square of the channels, then scales by `offset + weight`."""

    weight: Float[Array, " channels"]
    epsilon: float = struct.field(pytree_node=False)
    offset: float = struct.field(pytree_node=False, default=0.0)
    normalise: Callable[[Array, "Norm"], Array] = struct.field(
        pytree_node=False, default=normalise_in_xla
    )

    def __call__(self, x: Float[Array, "*tokens channels"]) -> Float[Array, "*tokens channels"]:
        return self.normalise(x, self)

    def attributes(self) -> dict[str, np.float32]:
        return {"epsilon": np.float32(self.epsilon), "offset": np.float32(self.offset)}

    def require_fit(self, x: Array) -> None:
        if self.weight.shape != x.shape[-1:] or {x.dtype, self.weight.dtype} - {*library.FLOATS}:
            raise InputError(f"a norm of {jax.typeof(self.weight)} does not suit {jax.typeof(x)}")


@jax.custom_jvp
def normalise(x: Float[Array, "*tokens channels"], norm: Norm) -> Array:
    """RMS normalisation in the C++ kernel, for float32 or bfloat16."""
    norm.require_fit(x)
    return library.call("norm", x.shape, x, norm.weight, dtype=x.dtype, **norm.attributes())


@jax.custom_jvp
def normalise_in_any_order(x: Float[Array, "*tokens channels"], norm: Norm) -> Array:
    """RMS normalisation in XLA, whose result does not depend on the order in which XLA sums.

    The squares are cut into digits of 15 bits, which are summed as integers.
    """
    squares = jnp.square(x.astype(jnp.float32))[..., None, :]
    above = jnp.floor(squares * (1 / _UNITS[:, None]))
    sums = (above - jnp.floor(above * (1 / _DIGIT)) * _DIGIT).astype(jnp.int32).sum(-1)
    total = sum(sums[..., place, None] * unit for place, unit in enumerate(_UNITS))
    return _scaled(x, times(jnp.asarray(total), 1 / x.shape[-1]), norm)


def _jvp(primals: tuple[Array, Norm], tangents: tuple[Array, Norm]) -> tuple[Array, Array]:
    return normalise(*primals), jax.jvp(normalise_in_xla, primals, tangents)[1]


normalise.defjvp(_jvp)
normalise_in_any_order.defjvp(functools.partial(jax.jvp, normalise_in_xla))
