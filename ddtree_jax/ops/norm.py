"""RMS normalisation that gives a token the same bits however many tokens there are."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from ddtree_jax.cpu import library
from ddtree_jax.errors import InputError


def normalise_in_xla(x: Float[Array, "*tokens channels"], norm: "Norm") -> Array:
    wide = x.astype(jnp.float32)
    unit = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + norm.epsilon)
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


@normalise.defjvp
def _jvp(primals: tuple[Array, Norm], tangents: tuple[Array, Norm]) -> tuple[Array, Array]:
    return normalise(*primals), jax.jvp(normalise_in_xla, primals, tangents)[1]
