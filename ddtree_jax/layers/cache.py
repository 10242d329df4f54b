"""Caches: what a model keeps of the committed tokens. Only a cache knows its own layout."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from ddtree_jax.errors import InputError
from ddtree_jax.ops.mesh import DATA, constrain

Caches = TypeVar("Caches")
PerRow = Int[Array, " rows"]


class AcceptedPath(struct.PyTreeNode):
    """For each row, the first `count` of `nodes` become its tokens from position `start` on."""

    nodes: Int[Array, "rows path"]
    count: PerRow
    start: PerRow

    def gather(self, x: Array, axis: int = 1) -> Array:
        """Takes each row's path from the `axis` of `x` that holds nodes."""
        return jax.vmap(lambda row, nodes: row.take(nodes, axis - 1, mode="clip"))(x, self.nodes)

    def write(self, buffer: Array, values: Array, axis: int = 1, ring: bool = False) -> Array:
        """Writes `values` along the `axis` of `buffer` that holds positions, up to `count`.

        With `ring`, positions wrap round, and the last of those that share a slot is kept.
        """
        steps, capacity = jnp.arange(self.nodes.shape[1]), buffer.shape[axis]
        slots, is_kept = self.start[:, None] + steps, steps < self.count[:, None]
        if ring:
            slots, is_kept = slots % capacity, is_kept & (steps >= self.count[:, None] - capacity)
        slots = jnp.where(is_kept, slots, capacity)

        def write(buffer: Array, slots: Array, values: Array) -> Array:
            return buffer.at[slots].set(values, mode="drop")

        # Mapped over leading axes in their order, the scatter needs no transposed copy.
        for _ in range(axis - 1):
            write = jax.vmap(write, (0, None, 0))
        return jax.vmap(write)(buffer, slots, values.astype(buffer.dtype))


class Cache(struct.PyTreeNode):
    """The defaults suit a summary of fixed size: arrays that start with rows, and start as 0."""

    def take_rows(self, rows: PerRow) -> Self:
        taken: Self = jax.tree.map(lambda x: x[rows], self)
        return taken

    def put_rows(self, rows: PerRow, other: Self) -> Self:
        """Replaces `rows` with all of `other`'s. A row past the last is left out."""
        if any(
            x.shape[1:] != y.shape[1:]
            for x, y in zip(*map(jax.tree.leaves, (self, other)), strict=True)
        ):
            raise InputError(f"{type(self).__name__} depends on the capacity; define its `resize`")
        put: Self = jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop"), self, other)
        return put

    def resize(self, capacity: int) -> Self:
        """With room for `capacity` tokens, which is no fewer than any row holds."""
        return self

    def reusable(self, held: PerRow, wanted: PerRow) -> PerRow:
        """The longest prefix, up to `wanted` of the `held` tokens, that it can go back to."""
        return jnp.where(wanted >= held, held, 0)

    def keep_prefix(self, length: PerRow) -> Self:
        """Forgets all but the first `length` tokens: 0, or a length that is `reusable`."""
        kept: Self = jax.tree.map(lambda x: jnp.where(length > 0, x.T, 0).astype(x.dtype).T, self)
        return kept

    def place(self, mesh: Mesh) -> Self:
        """Pins how it is split over the devices."""
        placed: Self = jax.tree.map(lambda x: constrain(x, mesh, DATA), self)
        return placed


class Positional(Cache):
    """Has an entry for each position. Those past a row's length are never read."""

    def reusable(self, held: PerRow, wanted: PerRow) -> PerRow:
        return jnp.minimum(held, wanted)

    def keep_prefix(self, length: PerRow) -> Self:
        return self


class ByPosition(Positional):
    """An array for each committed token."""

    values: Array  # [rows, capacity, ...]

    @classmethod
    def empty(cls, rows: int, capacity: int, *shape: int, dtype: DTypeLike) -> Self:
        return cls(jnp.zeros((rows, capacity, *shape), dtype))

    def commit(self, values: Array, path: AcceptedPath) -> Self:
        """Keeps those of `values`, which are `[rows, nodes, ...]`, that lie on the path."""
        return self.replace(values=path.write(self.values, path.gather(values)))

    def at(self, positions: Int[Array, "rows *positions"]) -> Array:
        """Each row's arrays at its own positions, which are clipped to the capacity."""
        return jax.vmap(lambda row, at: row.take(at, axis=0, mode="clip"))(self.values, positions)

    def row(self, row: int) -> Array:
        """One row's arrays, from position 0 on."""
        return self.values[row]

    def resize(self, capacity: int) -> Self:
        return self.replace(values=with_length(self.values, capacity, axis=1))


def with_length(x: Array, length: int, axis: int) -> Array:
    """Cut, or padded with zeros."""
    change = [(0, (length - x.shape[axis]) * (each == axis), 0) for each in range(x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), change)


def each_cache(function: Callable[..., Any], caches: Caches, *others: Caches) -> Caches:
    """Maps over the caches in any nest of tuples and dicts."""

    def apply(cache: Any, *rest: Any) -> Any:
        if not isinstance(cache, Cache):
            raise InputError(
                "a model's cache holds a bare array, whose layout nothing else can know; keep it "
                "in a ddtree_jax.layers.ByPosition, or in a subclass of Cache"
            )
        return function(cache, *rest)

    mapped: Caches = jax.tree.map(apply, caches, *others, is_leaf=lambda x: isinstance(x, Cache))
    return mapped
