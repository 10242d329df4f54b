"""What a round costs and what it yields, learnt from the rounds that were run."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import read_json, write_json

_COSTS_VERSION = 1
_KEPT_TIMINGS = 9
_SURPRISE = 0.8  # of the time that was expected. Noise only ever slows a round.

# Evidence of n rounds halves in this many rounds over n, plain ones included. So a lone row's
# last 180 count, and a useless drafter gets one round in a hundred.
_MEMORY = 180**2
# The first guess, as if seen: at a budget of 3, four rounds that accepted four drafts.
_HOPE = (3, (4.0, 4.0))
# How many rounds at one budget it takes to outweigh the common curve.
_CURVE_WEIGHT = 32.0


@dataclasses.dataclass(frozen=True)
class Costs:
    """Seconds for a round, by the batch's rows and the budget.

    Attributes:
        free_tokens: About how many tokens a pass takes before arithmetic, not memory, bounds it.
            It shapes the guess at what has not been timed.
        timings: The latest few.
        usual: For each number of rows, the budget that is in use. A machine's speed drifts, and
            only that budget's timings tell of it, so the others' are kept in proportion to them.
        streak: The rows and budget of the last step, and how many steps in a row have had them.
        doubted: Those that lost their place, perhaps to a faster spell, and await a trial.
    """

    free_tokens: float
    timings: Mapping[tuple[int, int], tuple[float, ...]] = dataclasses.field(default_factory=dict)
    usual: Mapping[int, int] = dataclasses.field(default_factory=dict, compare=False)
    streak: tuple[int, int, int] = dataclasses.field(default=(0, 0, 0), compare=False)
    doubted: frozenset[tuple[int, int]] = dataclasses.field(default=frozenset(), compare=False)

    def seconds(self, rows: int, budget: int) -> float:
        """The median of the timings, or a guess scaled to the most similar round that has some."""
        if not self.timings:
            return self._guess(rows, budget)
        nearest = min(
            self.timings,
            key=lambda key: (
                abs(math.log(key[0] / rows)),
                abs(math.log((key[1] + 1) / (budget + 1))),
            ),
        )
        scale = self._guess(rows, budget) / self._guess(*nearest)
        return statistics.median_low(self.timings[nearest]) * scale

    def wants_trial(self, rows: int, budget: int) -> bool:
        """Whether a timing that it has of such a round may well be wrong."""
        return (rows, budget) in self.doubted or len(self.timings.get((rows, budget), ())) == 1

    def _guess(self, rows: int, budget: int) -> float:
        def one_pass(tokens: int) -> float:
            return math.hypot(1, tokens / self.free_tokens)

        return one_pass(rows * (budget + 1)) + (0.15 * one_pass(rows * 8) if budget else 0)

    def after(self, rows: int, budget: int, seconds: float) -> "Costs":
        key, usual = (rows, budget), self.usual.get(rows, budget)
        earlier, timings = self.timings.get(key, ()), dict(self.timings)
        if budget != usual and seconds < _SURPRISE * self.seconds(*key):
            earlier = ()  # Trials are rare, and a median would need several to believe this.
        timings[key] = latest = (*earlier, seconds)[-_KEPT_TIMINGS:]
        if earlier and budget == usual:
            drift = statistics.median_low(latest) / statistics.median_low(earlier)
            others = (other for other in timings if other[0] == rows and other != key)
            timings |= {other: tuple(drift * x for x in timings[other]) for other in others}
        steps, doubted = 1 + self.streak[2] * (self.streak[:2] == key), self.doubted - {key}
        # Another takes over once its median is of fresh timings.
        if budget != usual and steps > _KEPT_TIMINGS // 2:
            usual, doubted = budget, doubted | {(rows, usual)}
        return Costs(self.free_tokens, timings, {**self.usual, rows: usual}, (*key, steps), doubted)

    def save(self, path: Path) -> None:
        timings = [
            {"rows": rows, "budget": budget, "seconds": seconds}
            for (rows, budget), seconds in sorted(self.timings.items())
        ]
        table = {"version": _COSTS_VERSION, "free_tokens": self.free_tokens, "timings": timings}
        write_json(path, table)

    @classmethod
    def load(cls, path: Path) -> "Costs":
        table = read_json(path)
        try:
            timings = {
                (int(entry["rows"]), int(entry["budget"])): tuple(map(float, entry["seconds"]))
                for entry in table["timings"]
            }
            positive = all(min(rows, *seconds) > 0 for (rows, _), seconds in timings.items())
            if table["version"] == _COSTS_VERSION and positive and table["free_tokens"] > 0:
                return cls(table["free_tokens"], timings)
        except (KeyError, TypeError, ValueError):
            pass
        raise InputError(f"{path} is not a cost table of format {_COSTS_VERSION}; measure it again")


@dataclasses.dataclass(frozen=True)
class Acceptance:
    """Acceptance lengths by budget.

    One curve with one learnt number serves all budgets, and a budget's own rounds correct it.
    Evidence fades, so after a stretch of plain decoding the estimate drifts back to a hopeful
    one, and speculation gets another try.

    Attributes:
        depth: The most drafts that a round can accept.
        seen: For each budget, faded counts of rounds and of accepted drafts.
    """

    depth: int
    seen: Mapping[int, tuple[float, float]] = dataclasses.field(default_factory=dict)

    def length(self, budget: int) -> float:
        curve = _drafts(self._odds, budget, self.depth)
        rounds, drafts = self.seen.get(budget, (0.0, 0.0))
        return 1 + (drafts + curve * _CURVE_WEIGHT) / (rounds + _CURVE_WEIGHT)

    @functools.cached_property
    def _odds(self) -> float:
        """Those under which the curve explains as many drafts as were accepted, by bisection."""
        seen = [_HOPE, *self.seen.items()]
        accepted = sum(drafts for _, (_, drafts) in seen)
        low, high = 1e-4, 1e3
        for _ in range(16):
            odds = math.sqrt(low * high)
            explained = sum(n * _drafts(odds, budget, self.depth) for budget, (n, _) in seen)
            low, high = (odds, high) if explained < accepted else (low, odds)
        return odds

    def after(self, budget: int, lengths: Sequence[int], rounds: int) -> "Acceptance":
        """Adds the `lengths` that all rows committed in `rounds` rounds of the batch."""
        fade = 1 / (1 + rounds * sum(n for n, _ in self.seen.values()) / _MEMORY)
        seen = {size: (n * fade, drafts * fade) for size, (n, drafts) in self.seen.items()}
        if budget:
            n, drafts = seen.get(budget, (0.0, 0.0))
            seen[budget] = (n + len(lengths), drafts + sum(lengths) - len(lengths))
        return Acceptance(self.depth, seen)


def _drafts(odds: float, budget: int, depth: int) -> float:
    """Accepted drafts, if the path goes one deeper at odds that grow slowly with the budget."""
    chance = 1 - 1 / (1 + odds * (1 + budget) ** 0.28)
    return float(chance * (1 - chance ** min(budget, depth)) / (1 - chance))
