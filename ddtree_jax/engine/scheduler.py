"""Decides which requests each forward pass serves, and gives them pages. It touches no device.

A request waits, is prefilled, and then decodes. It takes pages as it grows. When none is free,
cached prefixes are evicted, and then the newest request is preempted, to be prefilled again later.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ddtree_jax.decode.programs import chunk_width
from ddtree_jax.engine.clients import ClientJob, FairQueue
from ddtree_jax.engine.in_flight import InFlight
from ddtree_jax.engine.pages import PageAllocator
from ddtree_jax.engine.prefix_cache import LEAST_PREFIX, Match, PrefixCache, shared_length
from ddtree_jax.ops.backend import Backend


class Step(NamedTuple):
    """One call of a compiled program. Its requests hold the pages for all that it may add.

    Attributes:
        rows: The batch, in equal parts for the shards. None is an idle row.
        turns: The most chunks of a prefill, or the most rounds.
        tokens: The most that a turn adds to a row.
    """

    rows: Sequence[InFlight | None]
    turns: int
    tokens: int

    @property
    def live(self) -> list[tuple[int, InFlight]]:
        return [(row, request) for row, request in enumerate(self.rows) if request]


class Scheduler:
    """Keeps up to `batch_size` requests running.

    Attributes:
        running: The requests that hold pages, the oldest first.
    """

    def __init__(
        self, allocator: PageAllocator, prefixes: PrefixCache, batch_size: int, backend: Backend
    ) -> None:
        self._allocator, self._prefixes = allocator, prefixes
        self._batch_size, self._backend = batch_size, backend
        self._shards = range(allocator.layout.shards)
        self._rows_in_a_shard = -(-batch_size // len(self._shards))
        self._waiting = FairQueue()
        self._preempted: collections.deque[InFlight] = collections.deque()
        self.running: dict[InFlight, None] = {}

    @property
    def decoding(self) -> list[InFlight]:
        return [request for request in self.running if request.is_prefilled]

    @property
    def can_prefill(self) -> bool:
        """Whether a prefill is unfinished, or a waiting request could take a free row."""
        is_queued = bool(self._waiting or self._preempted) and len(self.running) < self._batch_size
        return is_queued or len(self.decoding) < len(self.running)

    def add(self, request: InFlight) -> None:
        self._waiting.add(request)

    def remove(self, request: InFlight) -> None:
        """Takes out a request that has ended, and keeps its text for later prompts."""
        if request in self.running:
            del self.running[request]
            if request.finish_reason != "error":
                self._keep_prefix(request)
            self._allocator.free(request.pages)
        elif request in self._preempted:
            self._preempted.remove(request)
        else:
            self._waiting.remove(request)

    def drop_caches(self) -> None:
        """Gives up every page. The running requests are prefilled again, before any that wait."""
        for request in reversed(list(self.running)):
            self._preempt(request)
        self._prefixes.clear()

    def next_prefill(self, most_chunks: int) -> Step | None:
        """Continues the unfinished prefills, or else admits a group of new requests."""
        group = [request for request in self.running if not request.is_prefilled] or self._admit()
        if not group:
            return None
        rows = 1 if self._fullest_shard(group) == 1 else self._backend.prompts_at_once
        width, unread = chunk_width(self._backend, rows), [each.to_next_stop for each in group]
        # The device stops once the prompts are read, so the second term need only be enough.
        chunks = -(-max(unread) // width) + (rows > 1) * sum(unread) // self._backend.chunk_size
        return self._step(group, rows, min(most_chunks, chunks), width)

    def rows_among(self, buckets: Sequence[int]) -> int:
        """The smallest of `buckets` that holds the decoding requests of the fullest shard."""
        return min(rows for rows in buckets if rows >= self._fullest_shard(self.decoding))

    def next_decode(self, rows: int, rounds: int, tokens: int) -> Step:
        """A step of up to `rounds` rounds of at most `tokens` each, with `rows` in each shard."""
        return self._step(self.decoding, rows, rounds, tokens)

    def advance(self, step: Step) -> None:
        """After a step, frees the pages that it did not use and removes the finished requests."""
        for _, request in step.live:
            self._allocator.trim(request.pages, request.length)
            if request.finish_reason:
                self.remove(request)
            elif request.passed_checkpoint():
                self._keep_prefix(request)

    def _step(self, requests: Sequence[InFlight], rows: int, turns: int, tokens: int) -> Step:
        turns = min(turns, self._allocator.layout.most_at_once // tokens)
        if not all(self._claim(request, turns * tokens) for request in requests):
            turns = 1
            for request in requests:
                self._allocator.trim(request.pages, request.length)
            for request in requests:
                while request in self.running and not self._claim(request, tokens):
                    self._preempt(self._in_shard(self.running, request.pages.shard)[-1])
        batch: list[InFlight | None] = []
        for shard in self._shards:
            own = self._in_shard([each for each in requests if each in self.running], shard)
            batch += [*own, *[None] * (rows - len(own))]
        return Step(batch, turns, tokens)

    def _claim(self, request: InFlight, tokens: int, spare: int = 0) -> bool:
        """Gets the pages for more tokens and the root after them, evicting prefixes if need be."""
        end = min(request.length + tokens + 1, request.job.size)
        end = end if request.is_prefilled else min(end, len(request.tokens) + 1)
        while not self._allocator.claim(request.pages, request.length, end, spare):
            if not self._prefixes.evict(request.pages.shard):
                return False
        return True

    def _preempt(self, request: InFlight) -> None:
        del self.running[request]
        self._allocator.free(request.pages)
        request.is_prefilled = False
        self._preempted.appendleft(request)

    def _admit(self) -> list[InFlight]:
        """Gives rows and pages to the next request, and to those best prefilled along with it."""
        queue = itertools.chain(self._preempted, self._waiting)
        next_up = list(itertools.islice(queue, self._batch_size - len(self.running)))
        if not next_up:
            return []
        first, match = next_up[0], self._match(next_up[0])
        rivals = [
            each for each in next_up[1:] if self._prefixes.limit and _salt(each) == _salt(first)
        ]
        shared = max((shared_length(first.tokens, each.tokens) for each in rivals), default=0)
        group = [first]
        # The first is prefilled alone if later requests can then reuse its prefix.
        if shared < match.length + 2 * LEAST_PREFIX and self._is_short(first):
            group = list(
                itertools.islice(filter(self._is_short, next_up), self._backend.prompts_at_once)
            )
        group = list(itertools.takewhile(self._start, group))
        for request in group:
            # Its prompt is cached at once, unless the batch has no row for a request to reuse it.
            request.checkpoints = [len(request.tokens)] * (self._batch_size > 1)
        if group == [first] and self._prefixes.limit and not self._can_go_back(first):
            size, start = self._backend.chunk_size, first.length
            ends = (max(shared, match.shared), len(first.tokens) - 1)
            chunk_ends = {end - (end - start) % size for end in ends if end - start >= size}
            first.checkpoints[:0] = sorted(chunk_ends)
        return group

    def _is_short(self, request: InFlight) -> bool:
        """Whether it may be prefilled with others, which is so if it needs just a pass or two."""
        unread = len(request.tokens) - self._match(request).length
        most = 2 * chunk_width(self._backend, self._backend.prompts_at_once)
        return unread <= most and not request.wants_prompt_logprobs

    def _start(self, request: InFlight) -> bool:
        """Lets a request run, if its whole prompt fits with a page to spare for each other one."""
        prefix, length, _ = self._match(request)
        if prefix:
            request.pages = self._allocator.share(prefix.pages, length)
            # A granted prefix is an earlier turn, which this one supersedes, so it is left to age.
            if prefix.salt == _salt(request):
                self._prefixes.mark_used(prefix)
        else:
            request.pages = self._allocator.empty(self._open_shards()[0])
        request.length, others = length, self._in_shard(self.running, request.pages.shard)
        size = min(len(request.tokens) + 1, request.job.size)
        # Checked first, so that no prefix is evicted for a request that must wait anyway.
        has_room = self._allocator.has_room(request.pages, size, [each.pages for each in others])
        if not (has_room and self._claim(request, len(request.tokens), spare=len(others))):
            self._allocator.free(request.pages)
            return False
        if request in self._preempted:
            self._preempted.remove(request)
        else:
            self._waiting.remove(request)
            request.cached_tokens = length
        self.running[request] = None
        return True

    def _match(self, request: InFlight) -> Match:
        if request.wants_prompt_logprobs:
            return Match()
        grant = request.job.grant if isinstance(request.job, ClientJob) else None
        return self._prefixes.match(request.tokens, _salt(request), grant, self._open_shards())

    def _keep_prefix(self, request: InFlight) -> None:
        self._prefixes.add(request.tokens[: request.length + 1], request.pages, _salt(request))

    def _can_go_back(self, request: InFlight) -> bool:
        """Whether its caches, once they hold its prompt, can serve every prefix of that."""
        kinds = self._allocator.layout.pages
        return not any(kind.is_row or 0 < kind.span < len(request.tokens) for kind in kinds)

    def _open_shards(self) -> list[int]:
        """The shards that have a free row, the emptiest first."""
        load = collections.Counter(request.pages.shard for request in self.running)
        return sorted(
            (n for n in self._shards if load[n] < self._rows_in_a_shard), key=load.__getitem__
        )

    def _fullest_shard(self, requests: Sequence[InFlight]) -> int:
        return max(len(self._in_shard(requests, shard)) for shard in self._shards)

    @staticmethod
    def _in_shard(requests: Iterable[InFlight], shard: int) -> list[InFlight]:
        return [request for request in requests if request.pages.shard == shard]


def _salt(request: InFlight) -> str | None:
    return request.job.request.cache_salt
