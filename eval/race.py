"""Engines that take turns a step at a time, each on a clock of its own.

A noisy machine then slows them all alike. Compilation is on no clock.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

import ddtree_jax as dd

ROUNDS_IN_A_STEP = 4
Result = dict[str, Any]


@dataclasses.dataclass
class Contestant:
    """An engine with the requests yet to arrive, and what its users have seen so far."""

    engine: dd.Engine
    arrivals: collections.deque[tuple[float, dd.Request]]
    clock: float = 0.0
    tokens: int = 0
    last_seen: dict[int, float] = dataclasses.field(default_factory=dict)
    started: set[int] = dataclasses.field(default_factory=set)
    first_tokens: list[float] = dataclasses.field(default_factory=list)
    gaps: list[float] = dataclasses.field(default_factory=list)
    replies: dict[int, dd.Reply] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, engine: dd.Engine, requests: Iterable[dd.Request]) -> "Contestant":
        """With all requests there from the start."""
        return cls(engine, collections.deque((0.0, request) for request in requests))

    @property
    def rounds(self) -> list[int]:
        return [length for reply in self.replies.values() for length in reply.rounds]

    @property
    def speed(self) -> float:
        """Tokens a second over all rows, counting only the time in rounds."""
        return sum(self.rounds) / self.engine.decode_seconds

    def step(self) -> None:
        if not self.engine.unfinished:
            self.clock = max(self.clock, self.arrivals[0][0])
        while self.arrivals and self.arrivals[0][0] <= self.clock:
            arrival, request = self.arrivals.popleft()
            self.last_seen[self.engine.submit(request)] = arrival
        began = perf_counter() - self.engine.compile_seconds
        news = self.engine.step(ROUNDS_IN_A_STEP)
        self.clock += perf_counter() - self.engine.compile_seconds - began
        for update in news:
            waited, count = self.clock - self.last_seen[update.ticket], len(update.token_ids)
            if update.ticket not in self.started:
                self.first_tokens.append(waited)
            elif count:  # Tokens that come together share the wait.
                self.gaps += [waited / count] * count
            self.tokens += count
            self.started.add(update.ticket)
            self.last_seen[update.ticket] = self.clock
            if update.reply:
                self.replies[update.ticket] = update.reply

    def result(self) -> Result:
        budgets = collections.Counter(n for reply in self.replies.values() for n in reply.budgets)
        return {
            "decode": self.speed,
            "overall": self.tokens / self.clock,
            "first_token": np.percentile(self.first_tokens, [50, 99]).tolist(),
            "between_tokens": np.percentile(self.gaps, [50, 99]).tolist(),
            "rounds_by_budget": dict(sorted(budgets.items())),
        }


def race(
    contestants: Sequence[Contestant], step: Callable[[Contestant], None] = Contestant.step
) -> None:
    """The one that is least far along goes next, so that all meet the same spells of noise."""
    while racing := [c for c in contestants if c.arrivals or c.engine.unfinished]:
        step(min(racing, key=lambda c: c.tokens))
