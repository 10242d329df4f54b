"""An order of attention's sums that only positions decide, so that no tree or batch changes it.

A tensor core's rounding depends on where in a key block a key lies. So key block `n` always holds
the positions from `n * keys` on, and always belongs to the split `n % splits`. A masked key adds
exactly zero.

A node's ancestors do not lie at their positions. So in a tree or a plain step, the tensor cores
leave out each query's last `NEAR` positions, which `near.py` sums one by one. The nodes of a chain
are copied to their positions.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.schedule import Steps, by_query, for_queries
from ddtree_jax.pallas.softmax import across
from ddtree_jax.pallas.tiling import NEAR, Tiling

if TYPE_CHECKING:
    from ddtree_jax.ops.attention.mask import KeyValues, TreeMask


def at_their_positions(
    own: "KeyValues", context: "KeyValues", mask: "TreeMask", keys: int
) -> "KeyValues":
    """A chain's keys and values, after those of the context's last, partly filled key block."""
    nodes, page_size = mask.positions.shape[-1], context.keys.shape[2]
    positions = mask.end // keys * keys + jnp.arange(keys + nodes + -nodes % keys)
    tail = jnp.minimum(positions[:, :keys], mask.capacity(context) - 1)
    pages = jnp.take_along_axis(mask.page_table(), tail // page_size, axis=1)
    is_seen = (tail >= mask.first_visible()[:, 0, :1]) & (tail < mask.end)
    node = jnp.clip(positions - mask.end, 0, nodes - 1)[:, None, :, None]

    def placed(new: Array, pool: Array) -> Array:
        old = jnp.where(is_seen[..., None, None], pool[pages, :, tail % page_size], 0).swapaxes(
            1, 2
        )
        old = jnp.pad(old, [(0, 0), (0, 0), (0, positions.shape[1] - keys), (0, 0)])
        is_old = (positions < mask.end)[:, None, :, None]
        return jnp.where(is_old, old, jnp.take_along_axis(new[:, :, 0], node, axis=2))[:, :, None]

    moved: KeyValues = jax.tree.map(placed, own, context)
    return moved


class Ranges(NamedTuple):
    """A mask in which each query sees one range of positions; in the place of a `Schedule`.

    Attributes:
        end: Where the context ends, as `[rows, 1]`.
        by_query: The ranges' starts and stops, as `[rows, 2, queries]`.
        by_tile: The least start, stop, -start and -stop of each tile, as `[rows, 4, tiles]`.
    """

    end: Any
    by_query: Any
    by_tile: Any

    @classmethod
    def of(cls, mask: "TreeMask", group: int, tiling: Tiling) -> Self:
        stops = mask.positions + 1 - (0 if mask.is_chain else NEAR)
        ranges = by_query(jnp.concatenate([mask.first_visible(), stops], axis=1), group, tiling)
        signed = jnp.concatenate([ranges, -ranges], axis=1)
        by_tile = signed.reshape(len(ranges), 4, -1, tiling.tile).min(-1)
        return cls(mask.end.astype(jnp.int32), ranges, by_tile)

    def steps(self, row: Array, tile: Array, split: Array, tiling: Tiling) -> Steps:
        start, least_stop, most_start, stop = (self.by_tile[row, i, tile] for i in range(4))
        keys, splits, end = tiling.keys, tiling.splits, self.end[row, 0]
        first = lax.div(start, keys)
        first += lax.rem(split + splits - lax.rem(first, splits), splits)
        blocks = jnp.where(start < -stop, lax.div(keys - 1 - stop, keys), 0)
        length = lax.div(jnp.maximum(blocks - first, 0) + splits - 1, splits)
        # Only a chain's ranges go past the context.
        first_own = jnp.where(-stop > end, lax.div(end, keys), blocks)
        seen, by_all = (start, jnp.minimum(-stop, end)), (-most_start, least_stop)
        return _EveryFew(
            self.by_query.at[row], seen, by_all, first, first_own, length, splits, keys
        )


class _EveryFew(NamedTuple):
    """`length` key blocks: number `first`, and every `stride`-th after it."""

    ranges: Any
    seen_by_any: tuple[Array, Array]
    seen_by_all: tuple[Array, Array]
    first: Array
    first_own: Array
    length: Array
    stride: int
    keys: int

    def _block(self, step: Array) -> Array:
        return self.first + step * self.stride

    def is_own(self, step: Array) -> Array:
        return self._block(step) >= self.first_own

    def offset(self, step: Array) -> Array:
        return (self._block(step) - jnp.where(self.is_own(step), self.first_own, 0)) * self.keys

    def seen(self) -> tuple[Array, Array]:
        return self.seen_by_any

    def hide(self, scores: Array, step: Array, queries: Any, layout: Any) -> Array:
        position, (low, high) = self._block(step) * self.keys, self.seen_by_all

        def masked() -> Array:
            key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=layout)
            start, stop = (
                across(for_queries(self.ranges.at[side, queries], layout) - position, self.keys)
                for side in range(2)
            )
            return jnp.where((key >= start) & (key < stop), scores, -jnp.inf)

        return lax.cond((position < low) | (position + self.keys > high), masked, lambda: scores)
