"""Attention in plain XLA: the reference for the kernels, and what training differentiates."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ddtree_jax.ops.attention.mask import KeyValues, TreeMask, contiguous
from ddtree_jax.ops.matmul.xla import einsum
from ddtree_jax.pallas.gpus import current_device

Grouped = Float[Array, "rows kv_heads blocks group nodes width"]
Visible = Bool[Array, "rows blocks nodes keys"]

# Finite, so that a query that sees nothing gives neither a NaN nor a NaN gradient.
_HIDDEN = -1e30
_MOST_BYTES_AT_ONCE = 2**28


class _Softmax(NamedTuple):
    """A softmax-weighted sum over the keys seen so far, not yet divided by `total`."""

    peak: Array
    total: Array
    weighted: Array

    @property
    def share(self) -> Array:
        return 1 / jnp.where(self.total > 0, self.total, 1)


def xla_attention(
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    sinks: Array | None = None,
    scale: float | None = None,
) -> Array:
    """`tree_attention` in XLA. It reads only the chunks of the context that some query sees."""
    rows, _, blocks, nodes, size = query.shape
    kv_heads = context.keys.shape[1]
    grouped = query.reshape(rows, kv_heads, -1, blocks, nodes, size).swapaxes(2, 3)
    if sinks is not None:
        sinks = sinks.astype(jnp.float32).reshape(kv_heads, 1, -1, 1, 1)
    output: Array = _attend(grouped, own, context, sinks, mask, scale or size**-0.5)
    return output.swapaxes(2, 3).reshape(*query.shape[:-1], -1)


def _initial_softmax(sinks: Array | None) -> _Softmax | None:
    """The softmax's state before any key: just the sinks, if there are any."""
    return None if sinks is None else _Softmax(sinks, jnp.ones(()), jnp.zeros(()))


def _scores(query: Grouped, keys: Array) -> Grouped:
    # With the keys on the left, a CPU need not transpose them.
    return einsum(f"{'rhbkd' if keys.ndim == 5 else 'rhkd'},rhbgnd->rhbgnk", keys, query)


def _matmul(x: Grouped, matrices: Array, dtype: Any = None) -> Grouped:
    """Multiplies `x` by each block's own matrix, or by one that a row's blocks share."""
    # Given more axes to sum over, the derivative would transpose a copy of the scores.
    flat = x.reshape(*matrices.shape[:-2], -1, x.shape[-1])
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    product = jnp.matmul(flat, matrices, precision=precision, preferred_element_type=dtype)
    return product.reshape(*x.shape[:-1], -1)


def _absorb(
    so_far: _Softmax | None, scores: Grouped, values: Array, visible: Visible, scale: float
) -> tuple[_Softmax, Grouped]:
    """One step of the online softmax, and the weights that it gave to `values`."""
    scores = jnp.where(visible[:, None, :, None], scores.astype(jnp.float32) * scale, -jnp.inf)
    peak = lax.stop_gradient(scores.max(-1, keepdims=True, initial=_HIDDEN))
    if so_far is not None:
        peak = jnp.maximum(peak, so_far.peak)
    weights = jnp.exp(scores - peak)
    total, weights = weights.sum(-1, keepdims=True), weights.astype(values.dtype)
    weighted = _matmul(weights, values, jnp.float32)
    if so_far is not None:
        decay = jnp.exp(so_far.peak - peak)
        total, weighted = so_far.total * decay + total, so_far.weighted * decay + weighted
    return _Softmax(peak, total, weighted), weights


def _finite(context: KeyValues, visible: Visible, mask: TreeMask) -> KeyValues:
    """The context with zeros in the slots that no query sees, unless it is known to be finite."""
    live = visible.any((1, 2))[:, None, :, None]
    return context if mask.finite else jax.tree.map(lambda x: jnp.where(live, x, 0), context)


@functools.partial(jax.custom_jvp, nondiff_argnums=(5,))
def _attend(
    query: Grouped, own: KeyValues, context: KeyValues, sinks: Any, mask: TreeMask, scale: float
) -> Grouped:
    capacity, page_size = mask.capacity(context), 1 if mask.pages is None else context.keys.shape[2]
    chunk = _chunk_size(query, context, capacity)
    chunk = min(chunk + -chunk % page_size, capacity)

    def absorb(so_far: _Softmax | None, seen: KeyValues, visible: Visible) -> _Softmax:
        return _absorb(so_far, _scores(query, seen.keys), seen.values, visible, scale)[0]

    def absorb_chunk(index: Array | int, so_far: _Softmax) -> _Softmax:
        # The last chunk is moved back to fit; the slots that it repeats are hidden.
        offset = jnp.minimum(index * chunk, capacity - chunk)
        slots = offset + jnp.arange(chunk)
        visible = mask.visible_in_context(slots) & (slots >= index * chunk)
        if mask.pages is None:
            seen = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, offset, chunk, 2), context)
        else:
            pages = lax.dynamic_slice_in_dim(mask.pages, offset // page_size, chunk // page_size, 1)
            seen = contiguous(context, pages)
        return absorb(so_far, _finite(seen, visible, mask), visible)

    result = absorb(_initial_softmax(sinks), own, mask.visible_in_block())
    if chunk < capacity:
        first = mask.first_visible().min() // chunk
        end = jnp.minimum(mask.end.max(), capacity)
        result = lax.fori_loop(first, -(-end // chunk), absorb_chunk, result)
    elif capacity:
        result = absorb_chunk(0, result)
    return (result.weighted * result.share).astype(query.dtype)


def _chunk_size(query: Array, context: KeyValues, capacity: int) -> int:
    """How many positions of the context one iteration of the loop reads.

    On an accelerator each iteration waits for the host and copies its chunk. Reading the unused
    slots too costs less than that, unless the KV cache is very large.
    """
    if current_device().platform == "cpu":
        return 128
    scores = 4 * math.prod(query.shape[:-1]) * capacity
    widths = sum(x.shape[-1] * x.dtype.itemsize for x in (context.keys, context.values))
    cache = math.prod(query.shape[:2]) * capacity * widths
    return capacity if scores + cache <= _MOST_BYTES_AT_ONCE else 4096


@_attend.defjvp
def _jvp(scale: float, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """The derivative, which reads the whole context: a loop with a traced bound has no transpose.

    Scores are most of a training step's memory traffic, so here they keep the operands' dtype.
    """
    query, own, context, sinks, mask = primals
    d_query, d_own, d_context, d_sinks, _ = tangents
    parts = [(own, d_own, mask.visible_in_block())]
    if capacity := mask.capacity(context):
        context, d_context = contiguous(context, mask.pages), contiguous(d_context, mask.pages)
        visible = mask.visible_in_context(jnp.arange(capacity))
        parts.append((_finite(context, visible, mask), _finite(d_context, visible, mask), visible))

    result, steps = _initial_softmax(sinks), []
    for seen, d_seen, visible in parts:
        result, weights = _absorb(result, _matmul(query, seen.keys.mT), seen.values, visible, scale)
        d_scores = _matmul(d_query * scale, seen.keys.mT) + _matmul(query * scale, d_seen.keys.mT)
        d_weights = weights * d_scores
        d_weighted = _matmul(d_weights, seen.values) + _matmul(weights, d_seen.values)
        steps.append((result.peak, d_weighted, d_weights.sum(-1, keepdims=True, dtype=jnp.float32)))
    if sinks is not None:
        steps.append((sinks, jnp.zeros(()), d_sinks))
    assert result is not None
    output = result.weighted * result.share
    d_output = functools.reduce(
        jnp.add,
        (
            jnp.exp(peak - result.peak) * result.share * (d_weighted - output * d_total)
            for peak, d_weighted, d_total in steps
        ),
    )
    return output.astype(query.dtype), d_output.astype(query.dtype)
