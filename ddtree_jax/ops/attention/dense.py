"""Attention for training in 16 bits: the whole context at once, and a derivative written out.

Scores are most of what a step moves. These stay in the operands' type, and are never transposed
in memory. Every slot of the context must be finite.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ddtree_jax.pallas.mask import KeyValues, TreeMask, first_visible_slot, visible_in_block

Grouped = Float[Array, "rows kv_heads blocks group nodes head_size"]
Parts = tuple[KeyValues, KeyValues]  # each block's own, and the context
Visible = tuple[Bool[Array, "rows 1 blocks 1 nodes keys"], ...]

_HIDDEN = -1e30


def dense_attention(query: Array, own: KeyValues, context: KeyValues, mask: TreeMask) -> Array:
    rows, _, blocks, nodes, head_size = query.shape
    _, kv_heads, capacity, _ = context.keys.shape
    scaled = query * head_size**-0.5
    grouped = scaled.reshape(rows, kv_heads, -1, blocks, nodes, head_size).swapaxes(2, 3)
    slots = jnp.arange(capacity)
    in_context = (slots >= first_visible_slot(mask)[..., None]) & (
        slots < mask.end[..., None, None]
    )
    visible = tuple(x[:, None, :, None] for x in (visible_in_block(mask), in_context))
    output: Array = _attend(grouped, (own, context), visible)
    return output.swapaxes(2, 3).reshape(*query.shape[:-1], -1)


def _flat(x: Array, keys: Array) -> Array:
    """One matrix for each of `keys`. Given more axes to sum over, XLA would transpose a copy."""
    return x.reshape(*keys.shape[:-2], -1, x.shape[-1])


def _times(x: Array, matrices: Array) -> Array:
    return (_flat(x, matrices) @ matrices).reshape(*x.shape[:-1], -1)


def _forward(query: Grouped, parts: Parts, visible: Visible) -> tuple[Grouped, Any]:
    scores = [
        jnp.where(seen, _times(query, part.keys.mT), -jnp.inf)
        for part, seen in zip(parts, visible, strict=True)
    ]
    near, far = (x.max(-1, keepdims=True, initial=_HIDDEN).astype(jnp.float32) for x in scores)
    weights = [jnp.exp(x - jnp.maximum(near, far)).astype(query.dtype) for x in scores]
    total = sum(x.sum(-1, keepdims=True, dtype=jnp.float32) for x in weights)
    share = 1 / jnp.where(total > 0, total, 1)
    near, far = (_times(x, part.values) for part, x in zip(parts, weights, strict=True))
    output = (near * share + far * share).astype(query.dtype)
    return output, (query, parts, weights, share, output)


def _backward(kept: Any, slope: Grouped) -> tuple[Grouped, Parts, None]:
    query, parts, weights, share, output = kept
    slope = (slope * share).astype(query.dtype)
    mean = (slope.astype(jnp.float32) * output).sum(-1, keepdims=True)
    of_query, of_parts = jnp.zeros_like(query), []
    for part, x in zip(parts, weights, strict=True):
        of_scores = (x * (_times(slope, part.values.mT) - mean)).astype(query.dtype)
        of_query += _times(of_scores, part.keys)
        of_keys, of_values = (
            jnp.einsum("...qk,...qd->...kd", _flat(a, part.keys), _flat(b, part.keys))
            for a, b in ((of_scores, query), (x, slope))
        )
        of_parts.append(KeyValues(of_keys, of_values))
    return of_query, (of_parts[0], of_parts[1]), None


@jax.custom_vjp
def _attend(query: Grouped, parts: Parts, visible: Visible) -> Grouped:
    return _forward(query, parts, visible)[0]


_attend.defvjp(_forward, _backward)
