"""Which key blocks a thread block visits, and which of their scores it masks.

Usually a tile's key blocks are numbered: first those of the block's own nodes, then those of the
context. A split is a run of them. `by_position.py` has another order.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.softmax import across
from ddtree_jax.pallas.tiling import Tiling, ceil_div

if TYPE_CHECKING:
    from ddtree_jax.ops.attention.mask import TreeMask

WORD_BITS = 32


class Steps(Protocol):
    """The key blocks of one split of one tile."""

    @property
    def length(self) -> Array: ...

    @property
    def keys(self) -> int: ...

    def is_own(self, step: Array) -> Array:
        """Whether the step reads the nodes' own keys, and not the context."""

    def offset(self, step: Array) -> Array:
        """The step's first key: among the own keys if `is_own`, else a slot of the context."""

    def seen(self) -> tuple[Array, Array]:
        """The range of the context outside which no query sees a slot, and any may hold NaN."""

    def hide(self, scores: Array, step: Array, queries: Any, layout: Any) -> Array:
        """Sets the scores that `queries` must not see to minus infinity."""


def by_query(by_node: Array, group: int, tiling: Tiling) -> Array:
    """Repeats the last axis for `group` query heads, and pads it to whole tiles.

    Padding repeats the last query, so it widens no tile's bounds.
    """
    nodes = by_node.shape[-1]
    queries = jnp.arange(ceil_div(group * nodes, tiling.tile) * tiling.tile)
    index = jnp.minimum(queries, group * nodes - 1) % nodes
    return by_node.take(index, axis=-1, mode="clip").astype(jnp.int32)


class Schedule(NamedTuple):
    """A `TreeMask` by tile and by query: arrays outside the kernel, references inside it.

    It depends on the mask alone, so XLA computes it once for all the layers that share one.
    """

    end: Any  # [rows, 1]
    seen_by_any: Any  # [rows, tiles or 1]: the first slot that some query of the tile sees
    seen_by_all: Any  # the same: the first slot that all of them see
    own_blocks: Any  # [rows, tiles], or None if all the nodes are in one key block
    first_slots: Any  # [rows, queries], or None if that is the same for all of a row's queries
    words: Any  # [rows, words, queries]

    @classmethod
    def of(cls, mask: "TreeMask", group: int, tiling: Tiling) -> Self:
        """Lays the mask out for `group` query heads. Each field that is None saves launches."""
        (rows, _, nodes), start = mask.positions.shape, mask.start.astype(jnp.int32)

        def by_tile(by_node: Array) -> Array:
            return by_query(by_node, group, tiling).reshape(rows, -1, tiling.tile)

        own_blocks, first_slots, first = None, None, (start, start)
        if nodes > tiling.keys:
            numbers = jnp.arange(nodes) // tiling.keys + 1
            own_blocks = by_tile(jnp.where(mask.visible_in_block()[:, 0], numbers, 0).max(-1)).max(
                -1
            )
        if mask.window is not None:
            tiled = by_tile(mask.first_visible()[:, 0])
            first_slots, first = tiled.reshape(rows, -1), (tiled.min(-1), tiled.max(-1))
        bits = mask.visible_bits(ceil_div(nodes, tiling.keys) * tiling.keys // WORD_BITS)[:, 0]
        words = by_query(lax.bitcast_convert_type(bits, jnp.int32).swapaxes(1, 2), group, tiling)
        return cls(mask.end.astype(jnp.int32), *first, own_blocks, first_slots, words)

    def steps(self, row: Array, tile: Array, split: Array, tiling: Tiling) -> Steps:
        end, place = self.end[row, 0], 0 if self.first_slots is None else tile
        by_any, by_all = self.seen_by_any[row, place], self.seen_by_all[row, place]
        own_blocks = 1 if self.own_blocks is None else self.own_blocks[row, tile]
        spanned = lax.div(end - 1, tiling.keys) - lax.div(by_any, tiling.keys) + 1
        blocks = own_blocks + jnp.where(by_any < end, spanned, 0)
        # Only the blocks in use are shared out, not the capacity, so short rows use every split
        # too.
        skipped, stop = (lax.div(blocks * i, tiling.splits) for i in (split, split + 1))
        return _Run(
            self, row, end, by_any, by_all, own_blocks, skipped, stop - skipped, tiling.keys
        )


class _Run(NamedTuple):
    """One split of a tile's key blocks: `length` steps, of which step 0 is block `skipped`."""

    schedule: Schedule
    row: Array
    end: Array
    seen_by_any: Array
    seen_by_all: Array
    own_blocks: Array | int
    skipped: Array
    length: Array
    keys: int

    def is_own(self, step: Array) -> Array:
        return self.skipped + step < self.own_blocks

    def offset(self, step: Array) -> Array:
        shift = lax.div(self.seen_by_any, self.keys) - self.own_blocks
        return (self.skipped + step + jnp.where(self.is_own(step), 0, shift)) * self.keys

    def seen(self) -> tuple[Array, Array]:
        return self.seen_by_any, self.end

    def hide(self, scores: Array, step: Array, queries: Any, layout: Any) -> Array:
        """A block in the context's interior costs one branch."""
        offset, schedule = self.offset(step), self.schedule
        word_offsets = range(0, self.keys, WORD_BITS)

        def own_words() -> list[Array]:
            numbers = (lax.div(offset + i, WORD_BITS) for i in word_offsets)
            return [for_queries(schedule.words.at[self.row, n, queries], layout) for n in numbers]

        def context_words() -> list[Array]:
            first = plgpu.layout_cast(jnp.full(len(scores), self.seen_by_all), layout.reduce(1))
            if schedule.first_slots is not None:
                first = for_queries(schedule.first_slots.at[self.row, queries], layout)
            return [
                _low_bits(self.end - offset - i) & ~_low_bits(first - (offset + i))
                for i in word_offsets
            ]

        def masked() -> Array:
            words = lax.cond(self.is_own(step), own_words, context_words)
            key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=layout)
            word = across(words[0], self.keys)
            for i, later in zip(word_offsets[1:], words[1:], strict=True):
                word = jnp.where(key >= i, across(later, self.keys), word)
            return jnp.where(word & (1 << (key & (WORD_BITS - 1))) != 0, scores, -jnp.inf)

        on_edge = self.is_own(step) | (offset < self.seen_by_all) | (offset + self.keys > self.end)
        return lax.cond(on_edge, masked, lambda: scores)


def for_queries(ref: Any, layout: Any) -> Array:
    """Loads one number for each query, given the layout of the scores."""
    return plgpu.load(ref, layout=layout.reduce(1), optimized=False)


def _low_bits(count: Array) -> Array:
    """A word with its lowest `count` bits set, for any `count`. No shift is by 32 or more."""
    shift = jnp.minimum(jnp.maximum(count, 0), WORD_BITS - 1)
    return jnp.where(count >= WORD_BITS, -1, ~(-1 << shift))
