"""Attention in plain XLA: the reference for the kernels, and what training differentiates."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ddtree_jax.ops.product import einsum
from ddtree_jax.pallas.cards import current_device
from ddtree_jax.pallas.mask import KeyValues, TreeMask, first_visible_slot, visible_in_block

# Finite, so that a query that sees nothing gives neither a NaN nor a NaN gradient.
_HIDDEN = -1e30
_MOST_BYTES_AT_ONCE = 2**28


class _Softmax(NamedTuple):
    """A softmax-weighted sum over the keys seen so far, not yet divided by `total`."""

    peak: Array
    total: Array
    weighted: Array


def _absorb(
    so_far: _Softmax | None,
    query: Float[Array, "rows kv_heads blocks group nodes head_size"],
    seen: KeyValues,
    visible: Bool[Array, "rows blocks nodes keys"],
    scale: float,
) -> _Softmax:
    """One step of the online softmax. `seen` is each block's own, or shared by a row's blocks."""
    keys = "rhbkd" if seen.keys.ndim == 5 else "rhkd"
    visible = visible[:, None, :, None]
    # With the keys on the left, a CPU need not transpose them.
    scores = einsum(f"{keys},rhbgnd->rhbgnk", seen.keys, query) * scale
    scores = jnp.where(visible, scores, _HIDDEN)
    peak = lax.stop_gradient(scores.max(-1, keepdims=True))
    if so_far is not None:
        peak = jnp.maximum(peak, so_far.peak)
    weights = jnp.where(visible, jnp.exp(scores - peak), 0)
    total = weights.sum(-1, keepdims=True)
    weighted = einsum(f"rhbgnk,{keys}->rhbgnd", weights.astype(query.dtype), seen.values)
    if so_far is None:
        return _Softmax(peak, total, weighted)
    decay = jnp.exp(so_far.peak - peak)
    return _Softmax(peak, so_far.total * decay + total, so_far.weighted * decay + weighted)


def _attend(
    query: Array,
    own: KeyValues,
    context: KeyValues,
    sinks: Array | None,
    mask: TreeMask,
    scale: float,
    chunk: int,
) -> Array:
    rows, _, blocks, nodes, head_size = query.shape
    _, kv_heads, capacity, _ = context.keys.shape
    grouped = query.reshape(rows, kv_heads, -1, blocks, nodes, head_size).swapaxes(2, 3)
    first = first_visible_slot(mask)
    chunk = min(chunk, capacity)

    def absorb_chunk(index: Array | int, so_far: _Softmax) -> _Softmax:
        # The last chunk is moved back to fit; the slots that it repeats are hidden.
        offset = jnp.minimum(index * chunk, capacity - chunk)
        slots = offset + jnp.arange(chunk)
        visible = (slots >= jnp.maximum(first, index * chunk)[..., None]) & (
            slots < mask.end[..., None, None]
        )
        seen = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, offset, chunk, axis=2), context)
        if not mask.finite:
            live = visible.any((1, 2))[:, None, :, None]
            seen = jax.tree.map(lambda x: jnp.where(live, x, 0), seen)
        return _absorb(so_far, grouped, seen, visible, scale)

    sunk = None
    if sinks is not None:
        peak = sinks.astype(jnp.float32).reshape(kv_heads, 1, -1, 1, 1)
        sunk = _Softmax(peak, jnp.ones(()), jnp.zeros(()))
    result = _absorb(sunk, grouped, own, visible_in_block(mask), scale)
    if chunk < capacity:
        result = lax.fori_loop(
            first.min() // chunk, -(-mask.end.max() // chunk), absorb_chunk, result
        )
    elif capacity:
        result = absorb_chunk(0, result)
    output = result.weighted / jnp.where(result.total > 0, result.total, 1)
    return output.swapaxes(2, 3).reshape(*query.shape[:-1], -1).astype(query.dtype)


def xla_attention(
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    sinks: Array | None = None,
    scale: float | None = None,
) -> Array:
    """Reads only the chunks of the context that some query sees."""
    return _in_chunks(query, own, context, sinks, mask, scale or query.shape[-1] ** -0.5)


@functools.partial(jax.custom_jvp, nondiff_argnums=(5,))
def _in_chunks(
    query: Array, own: KeyValues, context: KeyValues, sinks: Any, mask: TreeMask, scale: float
) -> Array:
    return _attend(query, own, context, sinks, mask, scale, _chunk_size(query, context))


def _chunk_size(query: Array, context: KeyValues) -> int:
    """On an accelerator each turn of the loop waits for the host, and copies its chunk.

    Reading the dead slots too costs less than that, unless the cache is very large.
    """
    if current_device().platform == "cpu":
        return 128
    capacity: int = context.keys.shape[2]
    scores = 4 * math.prod(query.shape[:-1]) * capacity
    cache = sum(x.size * x.dtype.itemsize for x in (context.keys, context.values))
    return capacity if scores + cache <= _MOST_BYTES_AT_ONCE else 4096


@_in_chunks.defjvp
def _jvp(scale: float, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    # A loop with a traced bound has no transpose, so derivatives take the context in one chunk.
    *operands, mask = primals
    whole = functools.partial(_attend, mask=mask, scale=scale, chunk=operands[2].keys.shape[2])
    return jax.jvp(whole, tuple(operands), tuple(tangents[:4]))
