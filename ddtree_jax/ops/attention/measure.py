"""Random operands, and the error and time of an implementation on them."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ddtree_jax.ops.attention.reference import xla_attention
from ddtree_jax.pallas.mask import KeyValues, TreeMask, pack_bits
from ddtree_jax.pallas.tiling import Sizes, ceil_div

Operands = tuple[Array, KeyValues, KeyValues, TreeMask]
Attend = Callable[..., Array]

# Rounding to bfloat16 gives under 0.01; a wrong mask, layout or merge gives tenths.
MOST_ERROR = 0.03
_BEYOND_L2_BYTES = 256 << 20
_MOST_LAYERS = 32


def random_tree_mask(shape: Sizes, lengths: Sequence[int]) -> TreeMask:
    """One seeded tree, on top of each row's context."""
    rng = np.random.default_rng(shape.nodes)
    visible = np.eye(shape.nodes, dtype=bool)
    for node in range(1, shape.nodes):
        visible[node] |= visible[rng.integers(node)]
    end = np.array(lengths, np.int32)[:, None]
    positions = end[..., None] + visible.sum(-1, dtype=np.int32) - 1
    bits = jax.jit(pack_bits)(np.broadcast_to(visible, (shape.rows, 1, *visible.shape)))
    start, end, positions = jax.device_put((0 * end, end, positions))
    return TreeMask(start, end, positions, bits, shape.window)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _random_arrays(shape: Sizes, dtype: str, end: Array) -> tuple[Array, KeyValues, KeyValues]:
    keys = (jax.random.key(seed, impl="rbg") for seed in range(5))  # Compiles fastest.

    def normal(*sizes: int) -> Array:
        return jax.random.normal(next(keys), (shape.rows, *sizes, shape.head_size)).astype(dtype)

    live = (jnp.arange(shape.capacity) < end)[:, None, :, None]
    own = [normal(shape.kv_heads, 1, shape.nodes) for _ in range(2)]
    context = [jnp.where(live, normal(shape.kv_heads, shape.capacity), jnp.nan) for _ in range(2)]
    return normal(shape.heads, 1, shape.nodes), KeyValues(*own), KeyValues(*context)


def random_operands(shape: Sizes, dtype: str, lengths: Sequence[int]) -> Operands:
    """The arguments of `tree_attention`, with NaN beyond each row's length."""
    mask = random_tree_mask(shape, lengths)
    query, own, context = _random_arrays(shape, dtype, mask.end)
    return query, own, context, mask


def relative_error(output: Any, operands: Operands) -> float:
    """The worst query's distance from the XLA reference, over its norm; infinite for a NaN."""
    expected = np.asarray(jax.jit(xla_attention)(*operands), np.float32)
    distance = np.linalg.norm(np.asarray(output, np.float32) - expected, axis=-1)
    worst = float((distance / np.linalg.norm(expected, axis=-1)).max())
    return worst if np.isfinite(worst) else np.inf


def layers_to_time(cache_bytes: int) -> int:
    """How many caches to read in turn so that, as in a model, they come from memory and not L2."""
    return min(ceil_div(_BEYOND_L2_BYTES, cache_bytes), _MOST_LAYERS)


def median_seconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """Of one asynchronous call. Calls are queued in batches, so that dispatch overlaps them."""

    def batch(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - began) / calls

    batch(1)  # Compiles.
    calls = min(max(int(0.02 / batch(1)), 1), 100)
    return statistics.median(batch(calls) for _ in range(5))


def seconds_per_call(attend: Attend, query: Array, cache: Any, rest: Any) -> float:
    """Times `attend(query, cache, rest)` in a chain of layers, each with a copy of `cache`."""
    layers = layers_to_time(sum(x.nbytes for x in jax.tree.leaves(cache)))
    caches = [cache, *(jax.tree.map(jnp.copy, cache) for _ in range(layers - 1))]

    @jax.jit
    def chain(query: Array, caches: list[Any], rest: Any) -> Array:
        for cache in caches:
            query = attend(query, cache, rest)
        return query

    return median_seconds(lambda: chain(query, caches, rest), jax.block_until_ready) / layers


def seconds_of(attend: Attend, operands: Operands) -> float:
    """`seconds_per_call` for a function with the arguments of `tree_attention`."""
    query, own, context, mask = operands
    return seconds_per_call(lambda q, kv, mask: attend(q, *kv, mask), query, (own, context), mask)
