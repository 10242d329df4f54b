"""The caches of all an engine's requests, as pools of pages on the devices.

Caches of one kind of page share their page tables: page `p` is index `p` of each of their arrays.
A compiled program attaches the pools to a batch, runs on the `State` that results, and detaches it.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from ddtree_jax.decode.sampling import Sampling
from ddtree_jax.decode.sizing import Sizing
from ddtree_jax.decode.state import Caches, Sequences, State, empty_caches, place_caches
from ddtree_jax.drafters import Drafter
from ddtree_jax.layers.cache import AcceptedPath, ByPosition, Cache, Paged, each_cache
from ddtree_jax.ops.mesh import constrain
from ddtree_jax.targets.target import Target

POSITIONS_AT_ONCE = 64


class Pool(NamedTuple):
    """Caches with no page tables, whose arrays start with an axis of pages.

    Attributes:
        text: The requests' tokens, so that the host sends each of them only once.
    """

    caches: Caches
    text: ByPosition

    def place(self, mesh: Mesh) -> "Pool":
        text = jax.tree.map(lambda x: constrain(x, mesh), self.text)
        return Pool(place_caches(mesh, self.caches), text)


class PageKind(NamedTuple):
    """What a page holds.

    Attributes:
        is_row: Whether it is the state of a whole row, and not a run of positions.
        span: How many of a row's last positions are kept; 0 for all.
    """

    is_row: bool = False
    span: int = 0

    @classmethod
    def of(cls, cache: Cache) -> "PageKind":
        return cls(span=cache.span or 0) if isinstance(cache, Paged) else cls(is_row=True)


class Batch(struct.PyTreeNode):
    """The requests that one call of a program serves.

    Attributes:
        sequences: Their `tokens` begin at the `length` that each row had before the call, and
            have room for all that it can add.
        tables: For each kind, the pages of each row; -1 for none.
        sizing, kept_layers, capacity: As in `State`.
    """

    sequences: Sequences
    sampling: Sampling
    tables: Mapping[PageKind, Int[Array, "rows table"]]
    sizing: Sizing | None
    kept_layers: tuple[int, ...] = struct.field(pytree_node=False)
    capacity: int = struct.field(pytree_node=False)


class Outcome(NamedTuple):
    """The parts of a `Batch` that a call has changed."""

    sequences: Sequences
    sizing: Sizing | None


# Under `jit`, a later engine for the same models need not trace it again.
@functools.partial(jax.jit, static_argnames=("capacity", "kept_layers"))
def _one_row(
    target: Target, drafter: Drafter | None, capacity: int, kept_layers: tuple[int, ...]
) -> Pool:
    caches = empty_caches(target, drafter, 1, capacity, kept_layers)
    return Pool(caches, ByPosition.empty(1, capacity, dtype=jnp.int32))


def one_page_of_each(target: Target, drafter: Drafter | None, kept_layers: tuple[int, ...]) -> Pool:
    """A pool of one page, with shapes in the place of its arrays."""
    capacities = (target.backend.page_size_for(target.attention), target.config.context_length)
    page, row = (_one_row.eval_shape(target, drafter, size, kept_layers) for size in capacities)
    pool: Pool = each_cache(lambda x, whole: x if isinstance(x, Paged) else whole, page, row)
    return pool


def page_bytes(pool: Any) -> dict[PageKind, int]:
    """The size of a page of each kind, over all the caches."""
    sizes: dict[PageKind, int] = {}

    def count(cache: Cache) -> None:
        each = (x.size // x.shape[0] * x.dtype.itemsize for x in jax.tree.leaves(cache))
        sizes[PageKind.of(cache)] = sizes.get(PageKind.of(cache), 0) + sum(each)

    each_cache(count, pool)
    return dict(sorted(sizes.items()))


def new_pool(target: Target, one_page: Pool, pages: Mapping[PageKind, int]) -> Pool:
    """A pool of that many pages of each kind, whose contents are arbitrary."""

    whole = NamedSharding(target.mesh, jax.P())

    def sized(cache: Cache) -> Any:
        count = pages[PageKind.of(cache)]
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype, sharding=whole), cache
        )

    like = each_cache(sized, one_page)
    if target.mesh.size > 1:
        placed = jax.jit(Pool.place, static_argnames="mesh").lower(like, target.mesh).compile()
        like = jax.tree.map(
            lambda x, split: x.update(sharding=split), like, placed.output_shardings
        )
    pool: Pool = target.backend.allocate(like)
    return pool


def attach(target: Target, drafter: Drafter | None, pool: Pool, batch: Batch) -> State:
    """The batch with its caches. Pages stay where they are, and a row's own state is gathered."""
    is_new, kept_layers = batch.sequences.length == 0, batch.kept_layers

    def of_batch(cache: Cache, empty: Cache) -> Any:
        table = batch.tables[PageKind.of(cache)]
        if isinstance(cache, Paged):
            return cache.replace(pages=table)
        return jax.tree.map(
            lambda rows, new: jnp.where(is_new, new.T, rows.take(table[:, 0], 0, mode="clip").T).T,
            cache,
            empty,
        )

    # A new row takes its initial recurrent state from these. XLA drops the rest as unused.
    empty = empty_caches(target, drafter, len(is_new), target.config.context_length, kept_layers)
    caches = place_caches(target.mesh, each_cache(of_batch, pool.caches, empty))
    text = pool.text.replace(pages=batch.tables[PageKind()])
    place = jnp.arange(batch.capacity) - batch.sequences.length[:, None]
    sent = jnp.take_along_axis(batch.sequences.tokens, place, axis=1, mode="fill", fill_value=0)
    tokens = jnp.where(place < 0, text.whole(text.values)[:, : batch.capacity], sent)
    sequences = batch.sequences.replace(tokens=tokens)
    return State(sequences, batch.sampling, *caches, kept_layers, batch.sizing)


def detach(target: Target, pool: Pool, batch: Batch, state: State) -> tuple[Pool, Outcome]:
    """The pool with all that has been committed to `state` since it was attached."""

    def of_pool(cache: Cache, changed: Cache) -> Any:
        if isinstance(changed, Paged):
            return changed.replace(pages=None)
        rows = batch.tables[PageKind.of(cache)][:, 0]
        put = functools.partial(_put_rows, rows)
        return jax.tree.map(put, cache, changed)

    start, sequences = batch.sequences.length, state.sequences
    added = AcceptedPath.chain(batch.sequences.tokens.shape[1], sequences.length - start, start)
    tokens = jnp.take_along_axis(sequences.tokens, start[:, None] + added.nodes, 1, mode="clip")
    text = pool.text.replace(pages=batch.tables[PageKind()]).written([tokens], added)
    pool = each_cache(of_pool, pool, Pool(state.caches, text)).place(target.mesh)
    outcome = Outcome(sequences.replace(tokens=tokens), state.sizing)
    return pool, jax.tree.map(lambda x: constrain(x, target.mesh), outcome)


def _put_rows(rows: Array, old: Array, new: Array) -> Array:
    return old.at[rows].set(new, mode="drop", wrap_negative_indices=False)


def copy_page(pool: Pool, source: Array, copy: Array, kind: PageKind, mesh: Mesh) -> Pool:
    """The pool with the page `copy` of one kind made equal to the page `source`."""

    def copied(x: Array) -> Array:
        return lax.dynamic_update_index_in_dim(x, x[source], copy, axis=0)

    changed = each_cache(lambda c: jax.tree.map(copied, c) if PageKind.of(c) == kind else c, pool)
    return changed.place(mesh)


def read_positions(caches: Any, pages: Int[Array, "1 table"], first: Array, mesh: Mesh) -> Any:
    """A request's `POSITIONS_AT_ONCE` entries from `first` on, in each of some pooled caches."""

    def read(cache: ByPosition) -> Array:
        positions = first + jnp.arange(POSITIONS_AT_ONCE)[None]
        return constrain(cache.replace(pages=pages).at(positions)[0], mesh)

    return each_cache(read, caches)
