"""Random operands for attention, and measurements of an implementation's error and time."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ddtree_jax.ops.attention.mask import KeyValues, TreeMask, pack_bits
from ddtree_jax.ops.attention.xla import xla_attention
from ddtree_jax.pallas.tiling import PAGE_SIZE, Sizes, ceil_div

Operands = tuple[Array, KeyValues, KeyValues, TreeMask]
Attend = Callable[..., Array]

_BEYOND_L2_BYTES = 256 << 20
_MOST_LAYERS = 32
_LEAST_LINKS = 16  # Fewer would time the host.


def random_tree_mask(shape: Sizes, lengths: Sequence[int]) -> TreeMask:
    """The mask of one seeded random tree, after each row's context."""
    rng = np.random.default_rng(shape.nodes)
    visible = np.eye(shape.nodes, dtype=bool)
    for node in range(1, shape.nodes):
        visible[node] |= visible[rng.integers(node)]
    end = np.array(lengths, np.int32)[:, None]
    positions = end[..., None] + visible.sum(-1, dtype=np.int32) - 1
    bits = jax.jit(pack_bits)(np.broadcast_to(visible, (shape.rows, 1, *visible.shape)))
    start, end, positions = jax.device_put((0 * end, end, positions))
    return TreeMask(start, end, positions, bits, shape.window, depth=int(visible.sum(-1).max()) - 1)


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


@jax.jit
def in_pages(operands: Operands) -> Operands:
    """The same operands as an engine has them: with the context in a pool of shuffled pages."""
    query, own, context, mask = operands
    rows, kv_heads, capacity, _ = context.keys.shape
    order = np.random.default_rng(0).permutation(rows * capacity // PAGE_SIZE)

    def pool(x: Array) -> Array:
        pages = x.reshape(rows, kv_heads, -1, PAGE_SIZE, x.shape[-1]).swapaxes(1, 2)
        return pages.reshape(-1, *pages.shape[2:])[order.argsort()]

    return query, own, jax.tree.map(pool, context), mask.replace(pages=order.reshape(rows, -1))


def relative_error(output: Any, operands: Operands) -> float:
    """The worst query's relative distance from the XLA reference, or infinity for a NaN."""
    expected = np.asarray(jax.jit(xla_attention)(*operands), np.float32)
    distance = np.linalg.norm(np.asarray(output, np.float32) - expected, axis=-1)
    worst = float((distance / np.linalg.norm(expected, axis=-1)).max())
    return worst if np.isfinite(worst) else np.inf


def layers_to_time(cache_bytes: int) -> int:
    """How many KV caches to read in turn so that, as in a model, they do not stay in L2."""
    return min(ceil_div(_BEYOND_L2_BYTES, cache_bytes), _MOST_LAYERS)


def median_seconds(call: Callable[[], Any], wait: Callable[[Any], Any], most: int = 100) -> float:
    """The median time of one asynchronous call.

    Up to `most` calls are queued at once, so that their dispatch overlaps their execution.
    """

    def batch(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - began) / calls

    batch(1)  # Compiles.
    calls = min(max(int(0.02 / batch(1)), 1), most)
    return statistics.median(batch(calls) for _ in range(5))


def stopwatch(attend: Attend, query: Array, cache: Any, rest: Any) -> Callable[[], float]:
    """Compiles a chain of `attend(query, cache, rest)`, and returns a function that times it.

    That function returns the seconds for one call. As in a model, the layers have a KV cache each,
    and share any work that depends only on `rest`.
    """
    layers = layers_to_time(sum(x.nbytes for x in jax.tree.leaves(cache)))
    links = max(layers, _LEAST_LINKS)

    @jax.jit
    def chain(query: Array, caches: list[Any], rest: Any) -> Array:
        for link in range(links):
            query = attend(query, caches[link % layers], rest)
        return query

    compiled = chain.lower(query, [cache] * layers, rest).compile()

    def seconds() -> float:
        caches = [cache, *(jax.tree.map(jnp.copy, cache) for _ in range(layers - 1))]
        return median_seconds(lambda: compiled(query, caches, rest), jax.block_until_ready) / links

    return seconds


def stopwatch_of(attend: Attend, operands: Operands) -> Callable[[], float]:
    """The `stopwatch` of a function that has the arguments of `tree_attention`."""

    def link(query: Array, cache: tuple[KeyValues, KeyValues], mask: TreeMask) -> Array:
        # A layer reads the output node by node, so any transposition to that order is timed.
        return jnp.moveaxis(attend(query, *cache, mask), 1, -2).reshape(query.shape)

    # With no page table, unused slots hold zeros, so XLA need not mask them in an extra pass.
    query, own, context, mask = operands
    context = jax.tree.map(jnp.nan_to_num, context)
    return stopwatch(link, query, (own, context), mask.replace(finite=mask.pages is None))
