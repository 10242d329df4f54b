"""From a joined projection to attention's operands, with RoPE."""

import jax
from jaxtyping import Array, Float

from ddtree_jax.cpu import library
from ddtree_jax.errors import InputError

Heads = Float[Array, "rows heads blocks nodes head_size"]
Angles = Float[Array, "rows blocks nodes pairs"]


def split_heads(
    joined: Float[Array, "rows blocks nodes all_heads head_size"],
    cos: Angles,
    sin: Angles,
    kv_heads: int,
) -> tuple[Heads, Heads, Heads]:
    """Queries, keys and values, from their heads in that order, with RoPE on the first two.

    It goes through the kernel, and has no derivative.
    """
    rows, blocks, nodes, all_heads, size = joined.shape
    counts, pairs = (all_heads - 2 * kv_heads, kv_heads, kv_heads), cos.shape[-1]
    angles_suit = cos.shape == sin.shape == (rows, blocks, nodes, pairs) and 2 * pairs <= size
    if (
        min(counts) < 0
        or not angles_suit
        or {x.dtype for x in (joined, cos, sin)} - {*library.FLOATS}
    ):
        raise InputError(
            f"heads of shape {joined.shape} do not suit {kv_heads} KV heads and angles of "
            f"{cos.shape} and {sin.shape}"
        )
    results = [jax.ShapeDtypeStruct((rows, n, blocks, nodes, size), joined.dtype) for n in counts]
    query, keys, values = library.call_for_several("heads", results, joined, cos, sin)
    return query, keys, values
