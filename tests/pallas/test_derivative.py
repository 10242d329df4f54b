"""The reference's own derivative, against JAX's of a plain softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ddtree_jax.pallas import KeyValues, TreeMask, pack_bits, tree_attention

_random = np.random.default_rng(0)
END, SLOTS = np.array([[0, 5, 11], [12, 3, 7]]), np.arange(12)
POSITIONS = END[..., None] + np.arange(4)
IN_BLOCK = _random.random((2, 3, 4, 4)) < 0.5
IN_BLOCK[0, 0, 0] = False  # This query sees nothing.
MASK = TreeMask(END // 3, END, POSITIONS, pack_bits(IN_BLOCK), window=6)
SCALE = 0.3


def normal(*shape):
    return _random.standard_normal(shape, np.float32)


OPERANDS = (
    normal(2, 4, 3, 4, 8),
    KeyValues(normal(2, 2, 3, 4, 8), normal(2, 2, 3, 4, 6)),
    KeyValues(normal(2, 2, 12, 8), normal(2, 2, 12, 6)),
)
SINKS, SLOPE = normal(4), normal(2, 4, 3, 4, 6)


def plain(query, own, context, sinks):
    def join(near, far):
        return jnp.concatenate([near, far[:, :, None].repeat(3, 2)], 3).repeat(2, 1)

    seen = jax.tree.map(join, own, context)
    first = np.maximum(MASK.start[..., None], POSITIONS - 5)[..., None]
    visible = np.concatenate([IN_BLOCK, (first <= SLOTS) & (END[..., None, None] > SLOTS)], -1)
    weights = jnp.exp(SCALE * query @ seen.keys.mT) * visible[:, None]
    sunk = 1e-9 if sinks is None else jnp.exp(sinks)[:, None, None, None]
    return weights @ seen.values / (weights.sum(-1, keepdims=True) + sunk)


def ours(query, own, context, sinks):
    dead = (np.array([11, 12])[:, None] <= SLOTS)[:, None, :, None]
    context = jax.tree.map(lambda x: jnp.where(dead, jnp.nan, x), context)
    return tree_attention(query, own, context, MASK, scale=SCALE, sinks=sinks)


@pytest.mark.parametrize(
    ("dtype", "sinks", "atol"), [("float32", SINKS, 1e-4), ("bfloat16", None, 0.08)]
)
def test_both_modes_are_right(dtype, sinks, atol):
    def derivatives(attend, dtype):
        typed, slope = jax.tree.map(lambda x: jnp.asarray(x, dtype), ((*OPERANDS, sinks), SLOPE))
        return jax.jvp(attend, typed, typed), jax.vjp(attend, *typed)[1](slope)

    run = jax.jit(derivatives, static_argnums=(0, 1))
    found, wanted = run(ours, dtype), run(plain, "float32")
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(np.float32(a), b, atol=atol), found, wanted
    )
