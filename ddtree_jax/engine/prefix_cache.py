"""Keeps the pages of earlier requests, so that a prompt which starts alike needs less prefill."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ddtree_jax.engine.pages import PageAllocator, PageTables
from ddtree_jax.layers.cache import WINDOW_MARGIN

LEAST_PREFIX = 8
"""The shortest prefix that is reused. Prefilling a shorter one is faster than copying its page."""


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """The start of an earlier request's text, and a reference to its pages.

    Attributes:
        tokens: The tokens that the pages hold, and the next, which a drafter may have read too.
        salt: Its request's `cache_salt`. Only a prompt with the same one may replace it, or use it
            without a `Grant`.
    """

    tokens: np.ndarray
    pages: PageTables
    salt: str | None

    def can_end_at(self, length: int) -> bool:
        """A recurrent state cannot go back to fewer tokens, and a window only by its margin."""
        furthest = self.pages.furthest
        return all(
            length == len(self.tokens) - 1
            if kind.is_row
            else not 0 < kind.span < furthest or length >= furthest - WINDOW_MARGIN
            for kind in self.pages.tables
        )


class Grant(NamedTuple):
    """Permission to reuse at most the first `length` tokens of what is kept under another salt."""

    salt: str
    length: int


class Match(NamedTuple):
    """What the prefix cache has of a prompt.

    Attributes:
        length: How many tokens can be taken from `prefix`.
        shared: How many some prefix has in common with the prompt, even if it cannot end there.
    """

    prefix: Prefix | None = None
    length: int = 0
    shared: int = 0


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    """How many tokens the caches of one text can give another: one fewer than they start alike."""
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return max(0, int(differences[0] if len(differences) else length) - 1)


class PrefixCache:
    """Holds at most `most` prefixes, in at most `limit` bytes. It evicts in LRU order."""

    def __init__(self, allocator: PageAllocator, most: int, limit: int) -> None:
        self._allocator, self._most, self.limit = allocator, most, limit
        self._kept: list[Prefix] = []

    def match(
        self, tokens: np.ndarray, salt: str | None, grant: Grant | None, shards: Collection[int]
    ) -> Match:
        best = Match()
        allowed: dict[str | None, int] = {grant.salt: grant.length} if grant else {}
        allowed[salt] = len(tokens)
        for prefix in self._kept:
            if prefix.salt in allowed and prefix.pages.shard in shards:
                shared = min(shared_length(prefix.tokens, tokens), allowed[prefix.salt])
                best = best._replace(shared=max(best.shared, shared))
                if shared >= max(best.length, LEAST_PREFIX) and prefix.can_end_at(shared):
                    best = best._replace(prefix=prefix, length=shared)
        return best

    def mark_used(self, used: Prefix) -> None:
        self._kept.sort(key=lambda prefix: prefix is used)

    def add(self, tokens: np.ndarray, pages: PageTables, salt: str | None) -> None:
        """Keeps a reference to pages that hold all but the last of `tokens`."""
        if not self.limit or len(tokens) <= LEAST_PREFIX:
            return
        new = Prefix(tokens, self._allocator.share(pages, len(tokens) - 1), salt)
        for old in list(self._kept):
            length = len(old.tokens) - 1
            is_rival = old.salt == salt and old.pages.shard == pages.shard
            if is_rival and shared_length(old.tokens, tokens) == length and new.can_end_at(length):
                self._drop(old)
        self._kept.append(new)
        while len(self._kept) > self._most or self._bytes() > self.limit:
            self._drop(self._kept[0])

    def evict(self, shard: int) -> bool:
        """Drops a shard's least recently used prefix, and returns whether there was one."""
        oldest = next((prefix for prefix in self._kept if prefix.pages.shard == shard), None)
        if oldest:
            self._drop(oldest)
        return oldest is not None

    def clear(self) -> None:
        while self._kept:
            self._drop(self._kept[0])

    def _bytes(self) -> int:
        return self._allocator.bytes_of(prefix.pages for prefix in self._kept)

    def _drop(self, prefix: Prefix) -> None:
        self._kept.remove(prefix)
        self._allocator.free(prefix.pages)
