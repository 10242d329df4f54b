"""The caches of committed tokens: paged ones such as a KV cache, and a state for each row."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from ddtree_jax.errors import InputError
from ddtree_jax.ops.attention.mask import gather_pages, with_short_table
from ddtree_jax.ops.flat import Flat
from ddtree_jax.ops.mesh import DATA, constrain

Caches = TypeVar("Caches")
Result = TypeVar("Result")
PerRow = Int[Array, " rows"]
PerStep = Int[Array, "rows path"]

WINDOW_MARGIN = 64
"""How many tokens a sliding-window layer keeps before its window.

A cached prefix can then be reused if it ends among them.
"""


class AcceptedPath(struct.PyTreeNode):
    """The accepted nodes of each row's tree, which a cache commits.

    In each row, the first `count` of `nodes` become the tokens from position `start` on. `flat` is
    the layout of the forward pass that the nodes were in, if its tokens were flat.
    """

    nodes: PerStep
    count: PerRow
    start: PerRow
    flat: Flat | None = None

    @classmethod
    def chain(cls, length: int, count: PerRow, start: PerRow) -> Self:
        """The path through the first `count` of `length` nodes, in their order."""
        return cls(jnp.broadcast_to(jnp.arange(length), (len(count), length)), count, start)

    def after(self, result: Array) -> Self:
        """The same path, with a data dependency on each row of `result`, so that it comes later.

        Unless the writes to a cache wait for the forward pass that reads it, XLA copies the whole
        cache for that pass. A barrier is no cure, since XLA drops it before it places the copies.
        """
        never = result.reshape(len(result), -1).argmax(1) < 0
        return self.replace(count=jnp.where(never, 0, self.count))

    def gather(self, x: Array, axis: int = 1) -> Array:
        """Takes each row's path from the `axis` of `x` that holds nodes."""
        return jax.vmap(lambda row, nodes: row.take(nodes, axis - 1, mode="clip"))(x, self.nodes)

    def gather_tokens(self, x: Array, axis: int = 1) -> Array:
        """As `gather`, for an array in the layout of the forward pass."""
        if self.flat is None or self.flat.moves_nothing:
            return self.gather(x, axis)
        return self.flat.take(x, self.nodes, axis)

    def write(self, buffer: Array, values: Array, axis: int = 1) -> Array:
        """Writes `values` along the `axis` of each row of `buffer` that holds positions."""
        steps = jnp.arange(self.nodes.shape[1])
        slots = jnp.where(steps < self.count[:, None], self.start[:, None] + steps, 2**31 - 1)

        def write(buffer: Array, slots: Array, values: Array) -> Array:
            return buffer.at[slots].set(values, mode="drop")

        # With the leading axes mapped in their order, the scatter needs no transposed copy.
        for _ in range(axis - 1):
            write = jax.vmap(write, (0, None, 0))
        return jax.vmap(write)(buffer, slots, values.astype(buffer.dtype))


class Cache(struct.PyTreeNode):
    """A cache of arrays whose leading axis is the rows, such as a recurrent layer's state.

    An engine keeps one row of them for each request, and copies it where two requests diverge.
    """

    def place(self, mesh: Mesh) -> Self:
        """The same cache, with a constraint on how it is sharded over the devices."""
        placed: Self = jax.tree.map(lambda x: constrain(x, mesh, DATA), self)
        return placed


class Paged(Cache):
    """A cache with an entry for each position, whose arrays' leading axis is the pages.

    An engine's requests share one pool of pages. Slots past a row's length may hold anything.

    Attributes:
        axis: The axis of each array that holds the positions in a page.
        pages: Each row's page table, with -1 for no page. If None, row `r` has just the page `r`.
    """

    axis: ClassVar[int] = 1

    _: dataclasses.KW_ONLY
    pages: Int[Array, "rows table"] | None = None

    @property
    def arrays(self) -> list[Array]:
        return jax.tree.leaves(self.replace(pages=None))

    def with_arrays(self, arrays: list[Array]) -> Self:
        bare: Self = jax.tree.unflatten(jax.tree.structure(self.replace(pages=None)), arrays)
        return bare.replace(pages=self.pages)

    @property
    def page_size(self) -> int:
        return self.arrays[0].shape[self.axis]

    @property
    def capacity(self) -> int:
        """The most positions that a row can have."""
        return self.page_size * (1 if self.pages is None else self.pages.shape[1])

    @property
    def span(self) -> int | None:
        """How many of a row's latest positions the cache keeps, or None if it keeps them all."""
        return None

    def locate(self, positions: Int[Array, "rows *positions"]) -> tuple[Array, Array]:
        """The page and the slot of each position, which is first clipped to the capacity."""
        index, slots = jnp.divmod(jnp.clip(positions, 0, self.capacity - 1), self.page_size)
        table = jnp.arange(len(positions))[:, None] if self.pages is None else self.pages
        return jax.vmap(jnp.take)(table, index), slots

    def destinations(self, path: AcceptedPath) -> tuple[PerStep, PerStep]:
        """The page and the slot to which each token of the path is written.

        A token that is not kept gets the page past the last, so that its write is dropped.
        """
        steps, count = jnp.arange(path.nodes.shape[1]), path.count[:, None]
        positions = path.start[:, None] + steps
        pages, slots = self.locate(positions)
        is_kept = (steps < count) & (positions < self.capacity) & (pages >= 0)
        if self.span is not None:
            is_kept &= steps >= count - self.span
        return jnp.where(is_kept, pages, len(self.arrays[0])), slots

    def written(self, values: list[Array], path: AcceptedPath) -> Self:
        """The cache with `values` written at the path's positions.

        `values` has an entry for each of `arrays`, with the path's tokens on the axis of positions.
        """
        pairs = zip(self.arrays, values, strict=True)
        if self.pages is None:
            return self.with_arrays([path.write(old, new, self.axis) for old, new in pairs])
        index = self._index(*self.destinations(path))
        return self.with_arrays(
            [
                old.at[index].set(jnp.moveaxis(new, self.axis, 1).astype(old.dtype), mode="drop")
                for old, new in pairs
            ]
        )

    def read(self, array: Array, positions: Int[Array, "rows *positions"]) -> Array:
        """Gathers from one of `arrays` at each row's `positions`, whose axes lead the result."""
        if self.pages is None:
            each_row = jax.vmap(lambda row, at: jnp.take(row, at, axis=0, mode="clip"))
            return each_row(jnp.moveaxis(array, self.axis, 1), positions)
        pages, slots = self.locate(positions)
        return array.at[self._index(jnp.maximum(pages, 0), slots)].get(mode="promise_in_bounds")

    def whole(self, array: Array) -> Array:
        """One of `arrays` with each row's positions contiguous, which copies the pages."""
        return array if self.pages is None else gather_pages(array, self.pages, self.axis)

    def shortened(self, function: Callable[[Self], Result], longest: Array, least: int) -> Result:
        """Calls `function` on this cache with a smaller capacity, as `with_short_table` does."""

        def with_table(pages: Array | None) -> Result:
            return function(self.replace(pages=pages))

        return with_short_table(with_table, self.pages, self.page_size, longest, least)

    def _index(self, pages: Array, slots: Array) -> tuple[Any, ...]:
        return (pages, *[slice(None)] * (self.axis - 1), slots)


class ByPosition(Paged):
    """A paged cache that holds one array for each committed token. Read it with `at`."""

    values: Array  # [pages, page_size, ...]

    @classmethod
    def empty(cls, rows: int, capacity: int, *shape: int, dtype: DTypeLike) -> Self:
        return cls(jnp.zeros((rows, capacity, *shape), dtype))

    def commit(self, values: Array, path: AcceptedPath) -> Self:
        """Stores the `values`, of shape `[rows, nodes, ...]`, of the nodes on the path."""
        return self.written([path.gather_tokens(values)], path)

    def at(self, positions: Int[Array, "rows *positions"]) -> Array:
        """Each row's arrays at its own positions, which are clipped to the capacity."""
        return self.read(self.values, positions)


def each_cache(function: Callable[..., Any], caches: Caches, *others: Caches) -> Caches:
    """Maps `function` over the caches in any pytree of them."""

    def apply(cache: Any, *rest: Any) -> Any:
        if not isinstance(cache, Cache):
            raise InputError(
                "a model's cache holds a bare array, whose layout nothing else can know; keep it "
                "in a ddtree_jax.layers.ByPosition, or in a subclass of Cache"
            )
        return function(cache, *rest)

    mapped: Caches = jax.tree.map(apply, caches, *others, is_leaf=lambda x: isinstance(x, Cache))
    return mapped
