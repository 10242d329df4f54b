"""How long a round takes, as a curve over its tokens that is learnt from the rounds that run.

The time is a sum of terms, whose coefficients a Kalman filter tracks. A machine's speed drifts, so
the filter lets them all change in proportion much more freely than one at a time.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import read_json, write_json

_VERSION = 2
_KNOTS = 2.0 ** np.arange(13)  # The curve is linear in the tokens between these.
_SPANS = np.append(_KNOTS[:-1], np.inf)
_ROUNDS_IN_A_CALL = 8
_DRAFTING = slice(4, 6)  # among the terms
_TREE_BUILDING = 0.06  # a guess, in units of the time to read the weights
# Standard deviations, as fractions: of a timing; and from one timing to the next, of the machine's
# speed and of each coefficient.
_NOISE, _DRIFT, _WANDER = 0.06, 0.03, 0.005


class Work(NamedTuple):
    """What one round does on one shard of the data axis. `rows` and `tokens` may be arrays.

    Attributes:
        tokens: How many it verifies, the roots included.
        bucket: How many tokens its program was compiled for.
        drafted: How many rows the drafter ran on, padding included.
    """

    rows: Any
    tokens: Any
    bucket: int
    drafted: int

    @classmethod
    def fixed(cls, rows: int, budget: int) -> "Work":
        return cls(rows, rows * (budget + 1), rows * (budget + 1), rows * (budget > 0))

    def terms(self, calls: float = 1 / _ROUNDS_IN_A_CALL) -> np.ndarray:
        others = (calls, 1, self.rows, self.bucket, self.drafted > 0, self.drafted)
        terms = np.empty((len(others) + len(_KNOTS), *np.shape(self.tokens)))
        for place, term in enumerate(others):
            terms[place] = term
        terms.T[..., len(others) :] = (np.array(self.tokens)[..., None] - _KNOTS).clip(0, _SPANS)
        return terms.T


@dataclasses.dataclass(frozen=True, eq=False)
class Costs:
    """The Kalman filter's estimate of the seconds that each of `Work.terms` costs.

    Attributes:
        free_tokens, skips_padding: As in `Backend`. The first guess follows from them.
        is_timed: Whether any round has been timed. Until then only proportions mean anything.
    """

    free_tokens: float
    skips_padding: bool
    mean: np.ndarray
    covariance: np.ndarray
    is_timed: bool

    @classmethod
    @functools.cache
    def guess(cls, free_tokens: float, skips_padding: bool) -> "Costs":
        """A guess in units of the time to read the weights."""
        token = 0.6 / free_tokens
        others = np.array([0.5, 1, token, token, 0.2, 2 * token])
        slopes = np.full(len(_KNOTS), token)
        # Either the live tokens cost time, or all that were compiled. With experts, both do.
        mean = np.append(others, slopes if skips_padding else 0.1 * slopes)
        mean[3] *= 0.05 if skips_padding else 1
        # The slopes may be off together, and also apart: with experts, the first tokens cost most.
        apart, together = np.append(others / 2, slopes), np.append(0 * others, slopes / 2)
        covariance = np.diag(apart**2) + np.outer(together, together)
        return cls(free_tokens, skips_padding, mean, covariance, False)

    def with_drafter(self, share: float) -> Self:
        """A guess for a drafter with this share of the target's bytes.

        Timings hardly tell the cost of drafting from that of a tree's first nodes, so a drafter
        with few weights must be known to be cheap.
        """
        factors = np.ones_like(self.mean)
        factors[_DRAFTING] = min((_TREE_BUILDING + share) / self.mean[_DRAFTING].sum(), 1)
        covariance = self.covariance * np.sqrt(np.outer(factors, factors))
        return dataclasses.replace(self, mean=self.mean * factors, covariance=covariance)

    def of(self, work: Work) -> Any:
        return work.terms() @ self.mean

    def seconds(self, rows: int, budget: int) -> float:
        """The time of a round in which each of so many rows verifies `budget` drafts."""
        return float(self.of(Work.fixed(rows, budget)))

    def doubt(self, one: Work, other: Work) -> float:
        """The standard deviation of the ratio of two rounds' times, as a fraction of it."""
        difference = one.terms() / self.of(one) - other.terms() / self.of(other)
        return float(np.sqrt(max(difference @ self.covariance @ difference, 0)))

    def after(self, rounds: Work, seconds: float) -> Self:
        """The estimate once a call has been timed, given arrays with an entry for each round."""
        terms = rounds.terms(calls=1 / len(rounds.tokens)).sum(0)
        expected = terms @ self.mean
        scale = 1 if self.is_timed else seconds / expected
        mean, covariance, expected = self.mean * scale, self.covariance * scale**2, expected * scale
        first = self.guess(self.free_tokens, self.skips_padding)
        widest = first.covariance.diagonal() * (expected / (terms @ first.mean)) ** 2
        wander = np.where(covariance.diagonal() < widest, _WANDER**2 * widest, 0)
        covariance = covariance + _DRIFT**2 * np.outer(mean, mean) + np.diag(wander)
        along = covariance @ terms
        variance = terms @ along + (_NOISE * expected) ** 2
        # A stall would distort the estimate, so the error is clipped to two standard deviations.
        surprise = np.clip(seconds - expected, -2 * variance**0.5, 2 * variance**0.5)
        # If tokens seemed free, all trees would be full, and no timing could then show otherwise.
        least = widest**0.5 * np.where(np.arange(len(mean)) < len(mean) - len(_KNOTS), 0.01, 0.25)
        mean = np.maximum(mean + along * surprise / variance, least)
        covariance = covariance - np.outer(along, along) / variance
        return dataclasses.replace(self, mean=mean, covariance=covariance, is_timed=True)

    def save(self, path: Path) -> None:
        fields = {name: np.asarray(x).tolist() for name, x in dataclasses.asdict(self).items()}
        write_json(path, {"version": _VERSION, **fields})

    @classmethod
    def load(cls, path: Path) -> "Costs":
        table = read_json(path)
        try:
            costs = _from_format_1(table) if table["version"] == 1 else _from_table(table)
            variance = costs.covariance @ costs.guess(costs.free_tokens, True).mean
            is_finite = np.isfinite(costs.mean @ variance)
            if is_finite and min(costs.free_tokens, *costs.mean) > 0:
                return costs
        except (ArithmeticError, KeyError, TypeError, ValueError):
            pass
        raise InputError(f"{path} is not a cost table of format {_VERSION}; measure it again")


def _from_table(table: Any) -> Costs:
    if table.pop("version") != _VERSION:
        raise ValueError
    return Costs(**table | {name: np.array(table[name], float) for name in ("mean", "covariance")})


def _from_format_1(table: Any) -> Costs:
    """Format 1 listed the latest timings at each batch size and budget."""
    costs = Costs.guess(table["free_tokens"], skips_padding=table["free_tokens"] < 64)
    for entry in table["timings"]:
        if min(entry["rows"], *entry["seconds"]) <= 0:
            raise ValueError
        work = Work.fixed(entry["rows"], entry["budget"])
        rounds = work._replace(tokens=np.full(_ROUNDS_IN_A_CALL, work.tokens))
        costs = costs.after(rounds, _ROUNDS_IN_A_CALL * float(np.median(entry["seconds"])))
    return costs
