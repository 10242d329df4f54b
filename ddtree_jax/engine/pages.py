"""Hands out the pages of the KV cache, and counts who holds each. It knows only their numbers."""

import collections
import dataclasses
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ddtree_jax.decode.pool import PageKind
from ddtree_jax.errors import InputError

NO_PAGE = -1


class PoolLayout(NamedTuple):
    """The sizes of an engine's pools.

    Attributes:
        page_size: The positions in a page.
        page_bytes, pages: For each kind of page, its size and how many one shard has.
        shards: The parts of the mesh's data axis. A request's pages all lie in one.
        most_at_once: The most tokens that one call adds to a row. It bounds what a window holds.
    """

    page_size: int
    page_bytes: Mapping[PageKind, int]
    pages: Mapping[PageKind, int]
    shards: int
    most_at_once: int

    def pages_for(self, kind: PageKind, tokens: int) -> int:
        """The most pages of a kind that a request of so many tokens holds at one time."""
        whole = -(-tokens // self.page_size)
        if kind.span:
            return min(whole, (kind.span + self.most_at_once) // self.page_size + 2)
        return 1 if kind.is_row else whole

    def bytes_for(self, tokens: int) -> int:
        return sum(size * self.pages_for(kind, tokens) for kind, size in self.page_bytes.items())

    def holds(self, tokens: int) -> bool:
        """Whether a request of so many tokens fits if it is alone."""
        return all(self.pages_for(kind, tokens) <= count for kind, count in self.pages.items())

    def filling(self, limit: int, texts: int, longest: int, context: int) -> "PoolLayout":
        """The layout with as many pages as `limit` bytes hold, up to what can be needed at once.

        At most `texts` texts are held at once, and at most `longest` of them fill the context.
        Windows and recurrent states do not grow with a text, and get at most half of the bytes.
        """
        each = limit // self.shards
        texts, longest = (-(-n // self.shards) for n in (texts, longest))
        pages = {kind: self.pages_for(kind, context) for kind in self.page_bytes}
        growing = pages.pop(PageKind())
        for_one = sum(self.page_bytes[kind] * count for kind, count in pages.items())
        rows = max(1, min(texts, each // 2 // max(for_one, 1)))
        pages = {kind: rows * count for kind, count in pages.items()}
        pages[PageKind()] = min(
            (each - rows * for_one) // self.page_bytes[PageKind()], longest * growing
        )
        if pages[PageKind()] < 1:
            least = self.shards * (for_one + self.page_bytes[PageKind()])
            raise InputError(
                f"{limit:,} bytes hold no KV cache for this model, which needs {least:,} for one "
                "page; raise kv_cache_bytes, or free some memory"
            )
        return self._replace(pages=pages)


@dataclasses.dataclass
class PageTables:
    """The pages that one request, or one cached prefix, holds.

    Attributes:
        tables: For each kind, the page of each run of positions, or just the page of its state.
        furthest: The most tokens that the pages have held. Positions that had left a sliding window
            by then have been freed.
    """

    shard: int
    tables: dict[PageKind, list[int]]
    furthest: int = 0


class PageCopy(NamedTuple):
    kind: PageKind
    source: int
    copy: int


class PageAllocator:
    """Pages are counted by reference, and a shared page is copied before it is written.

    Attributes:
        copies: What the devices must copy, in this order, before their next forward pass.
    """

    def __init__(self, layout: PoolLayout) -> None:
        self.layout = layout
        self.copies: list[PageCopy] = []
        self._holders: collections.Counter[tuple[PageKind, int]] = collections.Counter()
        # Heaps. Taking the lowest page first keeps the touched part of a CPU's pool small.
        self._free = {
            (kind, shard): list(range(shard * count, (shard + 1) * count))
            for kind, count in layout.pages.items()
            for shard in range(layout.shards)
        }

    @property
    def bytes_in_use(self) -> int:
        return sum(self.layout.page_bytes[kind] for kind, _ in self._holders)

    def bytes_of(self, holders: Iterable[PageTables]) -> int:
        """The size of their pages, of which a shared one counts once."""
        pages = self._pages_of(holders)
        return sum(self.layout.page_bytes[kind] * len(pages[kind]) for kind in pages)

    def has_room(self, held: PageTables, tokens: int, others: Sequence[PageTables]) -> bool:
        """Whether `held` could grow to so many tokens, with a page to spare for each of `others`.

        The pages of any other holder count as free.
        """
        own, taken = self._pages_of([held]), self._pages_of(others)
        return all(
            len(taken[kind] - own[kind])
            + self.layout.pages_for(kind, tokens)
            + len(others) * (kind == PageKind())
            <= count
            for kind, count in self.layout.pages.items()
        )

    def empty(self, shard: int) -> PageTables:
        return PageTables(shard, {kind: [] for kind in self.layout.pages})

    def share(self, held: PageTables, length: int) -> PageTables:
        """Another reference to the pages of the first `length` tokens and of the root."""
        tables = {
            kind: table[: self._count(kind, length + 1)] for kind, table in held.tables.items()
        }
        self._holders.update(
            (kind, page) for kind, table in tables.items() for page in table if page != NO_PAGE
        )
        return PageTables(held.shard, tables, held.furthest)

    def claim(self, held: PageTables, start: int, end: int, spare: int = 0) -> bool:
        """Makes the positions from `start` up to `end` writable, or else changes nothing.

        Args:
            spare: How many pages for whole texts must stay free.
        """
        wanted = {}
        for kind, table in held.tables.items():
            last = min(end, start + self.layout.most_at_once + 1) if kind.span else end
            places = range(self._count(kind, start + 1) - 1, self._count(kind, last))
            wanted[kind] = [
                n for n in places if n >= len(table) or self._holders[kind, table[n]] > 1
            ]
            if len(wanted[kind]) + spare * (kind == PageKind()) > len(self._free[kind, held.shard]):
                return False
        for kind, missing in wanted.items():
            for place in missing:
                page, table = heapq.heappop(self._free[kind, held.shard]), held.tables[kind]
                self._holders[kind, page] = 1
                if place < len(table):
                    self.copies.append(PageCopy(kind, table[place], page))
                    self._release(held, kind, [table[place]])
                table[place : place + 1] = [page]
        return True

    def trim(self, held: PageTables, length: int) -> None:
        """Gives back the pages past the root, and those that lie wholly behind a window."""
        held.furthest = max(held.furthest, length)
        for kind, table in held.tables.items():
            end = self._count(kind, length + 1)
            behind = max(length - kind.span, 0) // self.layout.page_size if kind.span else 0
            self._release(held, kind, table[:behind] + table[end:])
            table[:] = [NO_PAGE] * behind + table[behind:end]

    def free(self, held: PageTables) -> None:
        for kind, table in held.tables.items():
            self._release(held, kind, table)
            table.clear()

    def _pages_of(self, holders: Iterable[PageTables]) -> dict[PageKind, set[int]]:
        pages: dict[PageKind, set[int]] = {kind: set() for kind in self.layout.pages}
        for holder in holders:
            for kind, table in holder.tables.items():
                pages[kind].update(table)
        return {kind: found - {NO_PAGE} for kind, found in pages.items()}

    def _count(self, kind: PageKind, tokens: int) -> int:
        return 1 if kind.is_row else -(-tokens // self.layout.page_size)

    def _release(self, held: PageTables, kind: PageKind, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                self._holders[kind, page] -= 1
                if not self._holders[kind, page]:
                    del self._holders[kind, page]
                    heapq.heappush(self._free[kind, held.shard], page)
