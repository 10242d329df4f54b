"""The operands of attention, and who may see whom.

Axis names, here and in the rest of the package:

    rows      independent sequences
    blocks    groups of queries that share a row's context: 1 in decoding, the anchors in training
    nodes     queries in one block: a tree's nodes, a drafter's slots or a chunk of a prompt
    capacity  context slots allocated for a row; slot `s` holds position `s`, but in a ring
"""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

WORD_BITS = 32


class KeyValues(struct.PyTreeNode):
    """Keys and values: of a context, or of a block's own nodes."""

    keys: Float[Array, "rows kv_heads *tokens head_size"]
    values: Float[Array, "rows kv_heads *tokens head_size"]


class TreeMask(struct.PyTreeNode):
    """What each query sees. A query that sees nothing gets zeros.

    Attributes:
        start, end: Every query of a block sees the context slots in `[start, end)`. Slots
            outside all of a row's ranges may hold anything, NaN included.
        positions: Of each node, never below its block's `end`. Siblings share one.
        bits: Node `i` sees node `j` of its own block if bit `j % 32` of word `j // 32` is set.
        window: If set, a key is also hidden unless its position is less than this far from
            the query's, on either side.
        finite: A promise that the hidden slots hold no NaN or infinity, which spares XLA a copy.
        ring: Position `p` of the context lies in slot `p % capacity`, until a later one takes its
            place. `start` and `end` are then positions, and the window must fit in the capacity.
    """

    start: Int[Array, "rows blocks"]
    end: Int[Array, "rows blocks"]
    positions: Int[Array, "rows blocks nodes"]
    bits: UInt32[Array, "rows blocks nodes words"]
    window: int | None = struct.field(pytree_node=False, default=None)
    finite: bool = struct.field(pytree_node=False, default=False)
    ring: bool = struct.field(pytree_node=False, default=False)


def pack_bits(visible: Bool[Array, "*queries keys"]) -> UInt32[Array, "*queries words"]:
    """Packs a dense mask into the words of `TreeMask.bits`."""
    *queries, keys = visible.shape
    padded = jnp.pad(visible, [(0, 0)] * len(queries) + [(0, -keys % WORD_BITS)])
    bits = padded.reshape(*queries, -1, WORD_BITS).astype(jnp.uint32)
    return (bits << jnp.arange(WORD_BITS, dtype=jnp.uint32)).sum(-1, dtype=jnp.uint32)


def unpack_bits(words: UInt32[Array, "*queries words"], keys: int) -> Bool[Array, "*queries keys"]:
    """The inverse of `pack_bits`."""
    bits = (words[..., None] >> jnp.arange(WORD_BITS, dtype=jnp.uint32)) & 1
    return bits.reshape(*words.shape[:-1], -1)[..., :keys].astype(bool)


def visible_in_block(mask: TreeMask) -> Bool[Array, "rows blocks nodes nodes"]:
    """The block's bits with the window applied."""
    visible = unpack_bits(mask.bits, mask.positions.shape[-1])
    if mask.window is None:
        return visible
    distance = mask.positions[..., :, None] - mask.positions[..., None, :]
    return visible & (jnp.abs(distance) < mask.window)


def first_visible_slot(mask: TreeMask) -> Int[Array, "rows blocks nodes"]:
    """Where each query's range of the context starts, with the window applied."""
    start = jnp.broadcast_to(mask.start[..., None], mask.positions.shape)
    if mask.window is None:
        return start
    return jnp.maximum(start, mask.positions - mask.window + 1)


def ring_positions(end: Array, slots: Array, capacity: int) -> Array:
    """The last position before `end` that lies in each slot; negative if there is none."""
    return end - 1 - (end - 1 - slots) % capacity


def visible_in_context(
    mask: TreeMask, slots: Int[Array, " slots"], capacity: int
) -> Bool[Array, "rows blocks nodes slots"]:
    end = mask.end[..., None, None]
    positions = ring_positions(end, slots, capacity) if mask.ring else slots
    return (positions >= first_visible_slot(mask)[..., None]) & (positions < end)
