"""The operands of attention, and the mask that says which keys each query sees.

Axis names, here and in the rest of the package:

    rows      independent sequences
    blocks    groups of queries that share a row's context: 1 in decoding, the anchors in training
    nodes     queries in one block: a tree's nodes, a drafter's slots or a chunk of a prompt
    capacity  the most positions that a row's context can hold
    pages     the units in which a KV cache is handed out to rows, of `page_size` positions each
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from ddtree_jax.ops.flat import Flat

Result = TypeVar("Result")

WORD_BITS = 32


class KeyValues(struct.PyTreeNode):
    """Keys and values: of a context, or of a block's own nodes."""

    keys: Float[Array, "rows kv_heads *tokens head_size"]
    values: Float[Array, "rows kv_heads *tokens head_size"]


class TreeMask(struct.PyTreeNode):
    """The attention mask of a tree: which keys each query sees. One that sees none gets zeros.

    Attributes:
        start, end: Every query of a block sees the positions in `[start, end)`. Slots
            outside all of a row's ranges may hold anything, NaN included.
        positions: Each node's position, which is never below its block's `end`. Siblings share one.
        bits: Node `i` sees node `j` of its own block if bit `j % 32` of word `j // 32` is set.
        window: If set, a key is also hidden unless its position is less than this far from
            the query's, on either side.
        finite: A promise that the hidden slots hold no NaN or infinity, which spares XLA a copy.
        pages: Makes the context a pool of `[pages, kv_heads, page_size, head_size]`, in which
            position `p` of a row lies in the page `pages[row, p // page_size]`. Rows may share
            pages. An entry that no query reaches may be anything, such as -1.
        flat: Makes the queries, their own keys and values, and the result flat: they have groups
            in the place of rows, and tokens in the place of nodes. There is then one block.
        depth: A promise that each row's one block is a tree of at most this depth. A node sees
            exactly its ancestors and itself, parents come first, and the root is at `end`.
        is_chain: A promise that each row's one block is a chain, from `end` on.
    """

    start: Int[Array, "rows blocks"]
    end: Int[Array, "rows blocks"]
    positions: Int[Array, "rows blocks nodes"]
    bits: UInt32[Array, "rows blocks nodes words"]
    window: int | None = struct.field(pytree_node=False, default=None)
    finite: bool = struct.field(pytree_node=False, default=False)
    pages: Int[Array, "rows table"] | None = None
    flat: Flat | None = None
    depth: int | None = struct.field(pytree_node=False, default=None)
    is_chain: bool = struct.field(pytree_node=False, default=False)

    def pack(self, x: Array, axis: int) -> Array:
        """An array of rows and nodes, in the layout of the queries."""
        return self.flat.pack(x, axis) if self.flat else x

    def spread(self, x: Array, axis: int) -> Array:
        """An array in the layout of the queries, as one of rows and nodes."""
        return self.flat.spread(x, axis) if self.flat else x

    def capacity(self, context: KeyValues) -> int:
        return context.keys.shape[2] * (1 if self.pages is None else self.pages.shape[1])

    def page_table(self) -> Int[Array, "rows table"]:
        """`pages`, or else the table of a contiguous context, which has one page for each row."""
        if self.pages is None:
            return jnp.arange(len(self.end), dtype=jnp.int32)[:, None]
        return self.pages.astype(jnp.int32)

    def visible_in_block(self) -> Bool[Array, "rows blocks nodes nodes"]:
        """The block's bits with the window applied."""
        visible = unpack_bits(self.bits, self.positions.shape[-1])
        if self.window is None:
            return visible
        distance = self.positions[..., :, None] - self.positions[..., None, :]
        return visible & (jnp.abs(distance) < self.window)

    def visible_bits(self, words: int) -> UInt32[Array, "rows blocks nodes words"]:
        """`visible_in_block`, packed like `bits` and padded to a number of `words`."""
        nodes = self.positions.shape[-1]
        if self.window is None:  # Only the bits past the last node need clearing.
            bits = self.bits[..., : -(-nodes // WORD_BITS)] & pack_bits(np.ones(nodes, bool))
        else:
            bits = pack_bits(self.visible_in_block())
        return jnp.pad(bits, [(0, 0)] * 3 + [(0, words - bits.shape[-1])])

    def ancestors(self, count: int) -> Int[Array, "rows count nodes"]:
        """In a tree, the node that is 0, 1, 2 ... positions before each; -1 before the root."""
        positions, nodes = self.positions[:, 0], jnp.arange(self.positions.shape[-1])
        distance = positions[:, None, :, None] - positions[:, None, None]
        is_it = unpack_bits(self.bits, len(nodes)) & (distance == jnp.arange(count)[:, None, None])
        return jnp.where(is_it, nodes, -1).max(-1)

    def first_visible(self) -> Int[Array, "rows blocks nodes"]:
        """The position at which each query's range of the context starts, given the window."""
        start = jnp.broadcast_to(self.start[..., None], self.positions.shape)
        if self.window is None:
            return start
        return jnp.maximum(start, self.positions - self.window + 1)

    def visible_in_context(self, at: Int[Array, " keys"]) -> Bool[Array, "rows blocks nodes keys"]:
        """Which of the context's positions `at` each query sees."""
        return (at >= self.first_visible()[..., None]) & (at < self.end[..., None, None])


def gather_pages(pool: Array, pages: Int[Array, "rows table"], axis: int) -> Array:
    """A copy of each row's pages, end to end along the `axis` of `pool` that holds positions."""
    taken = jnp.moveaxis(pool.take(pages, axis=0, mode="clip"), 1, axis)
    return taken.reshape(len(pages), *pool.shape[1:axis], -1, *pool.shape[axis + 1 :])


def with_short_table(
    function: Callable[[Array | None], Result],
    pages: Int[Array, "rows table"] | None,
    page_size: int,
    longest: Int[Array, ""],
    least: int,
) -> Result:
    """Calls `function` on a start of the page table that holds `longest` positions.

    It is for work that grows with the table's width, since a server's tables span the whole
    context. The function is compiled for a few widths, of at least `least` positions.
    """
    if pages is None or pages.shape[1] * page_size < 4 * least:
        return function(pages)
    widths = [pages.shape[1]]
    while widths[0] * page_size >= 4 * least and widths[0] > 1:
        widths.insert(0, -(-widths[0] // 4))
    branches = [functools.partial(function, pages[:, :width]) for width in widths]
    result: Result = lax.switch(sum(longest > width * page_size for width in widths), branches)
    return result


def contiguous(context: KeyValues, pages: Int[Array, "rows table"] | None) -> KeyValues:
    """A context with one run of positions for each row, copied out of `pages` if there are any."""
    if pages is None:
        return context
    gathered: KeyValues = jax.tree.map(lambda pool: gather_pages(pool, pages, axis=2), context)
    return gathered


def pack_bits(
    visible: Bool[Array | np.ndarray, "*queries keys"],
) -> UInt32[Array, "*queries words"]:
    """Packs a dense mask into the words of `TreeMask.bits`. NumPy packs a constant one."""
    (*queries, keys), library = visible.shape, np if isinstance(visible, np.ndarray) else jnp
    padded = library.pad(visible, [(0, 0)] * len(queries) + [(0, -keys % WORD_BITS)])
    bits = padded.reshape(*queries, -1, WORD_BITS).astype(np.uint32)
    words: Array = (bits << np.arange(WORD_BITS, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return words


def unpack_bits(words: UInt32[Array, "*queries words"], keys: int) -> Bool[Array, "*queries keys"]:
    """The inverse of `pack_bits`."""
    bits = (words[..., None] >> jnp.arange(WORD_BITS, dtype=jnp.uint32)) & 1
    return bits.reshape(*words.shape[:-1], -1)[..., :keys].astype(bool)
