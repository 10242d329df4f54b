"""The sampling noise, which is known before the target draws with it."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, UInt32


def uniform(
    key: UInt32[Array, "2"], position: Int[Array, ""], tokens: Int[Array, " *tokens"]
) -> Float[Array, " *tokens"]:
    """In (0, 1): a function of the key, the position in the answer and the token id alone.

    So the noise of a few tokens can be had without drawing that of the whole vocabulary.
    """
    here = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
    words = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(here, tokens.ravel()))
    # 23 random bits under the exponent of 1.0 are a float in [1, 2).
    bits = (words[:, 0] ^ words[:, 1]) >> 9 | 0x3F800000
    values = lax.bitcast_convert_type(bits, jnp.float32) - 1
    return jnp.maximum(values, jnp.finfo(jnp.float32).tiny).reshape(tokens.shape)


def gumbel(
    key: UInt32[Array, "2"], positions: Int[Array, " positions"], tokens: Int[Array, "positions n"]
) -> Float[Array, "positions n"]:
    return -jnp.log(-jnp.log(jax.vmap(uniform, (None, 0, 0))(key, positions, tokens)))


class Noise(struct.PyTreeNode):
    """A row's sampling noise. The target takes the token with the greatest logit plus noise."""

    key: UInt32[Array, "2"]
    temperature: Float[Array, ""]

    def at(
        self, positions: Int[Array, " positions"], tokens: Int[Array, "positions n"]
    ) -> Float[Array, "positions n"]:
        """On the scale of the logits, so 0 in a greedy row."""
        return self.temperature * gumbel(self.key, positions, tokens)
