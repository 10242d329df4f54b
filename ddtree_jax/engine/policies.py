"""Policies, which choose the budget of the next few rounds. They never change the tokens."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from ddtree_jax.decode.sizing import Acceptance
from ddtree_jax.engine.costs import Costs, Work
from ddtree_jax.errors import InputError
from ddtree_jax.settings import is_integer

MAX_BUDGET = 1024
# The drafter is credited with this many accepted tokens beyond its record. That record fades during
# plain decoding, so a drafter that did not pay is tried again, in about one round of a hundred.
_CREDIT = 2.0
# A new engine gives more, which halves every so many steps, since `lookup` has nothing to copy at
# the start of an answer.
_FIRST_CREDIT, _HALVING_STEPS = 12.0, 32
# Acceptance comes in bursts, so one poor answer says little about the next. A small record
# therefore counts three times, up to this many more tokens. That gives a useless drafter nothing.
_MOST_FOR_BURSTS = 4.0


def check_budget(budget: int) -> int:
    if not is_integer(budget) or not 0 <= budget <= MAX_BUDGET:
        raise InputError(f"the budget cannot be {budget!r}; use 0 to {MAX_BUDGET} draft nodes")
    return int(budget)


def _check_nodes(name: str, nodes: int | None) -> None:
    if nodes is not None and not (is_integer(nodes) and 1 <= nodes <= MAX_BUDGET):
        raise InputError(f"{name} cannot be {nodes!r}; use 1 to {MAX_BUDGET}")


class AtMost(int):
    """A budget that is only a limit: each tree's size is chosen in each round, on the device.

    Attributes:
        seconds: The cost curve to choose by, as in `Sizing`; the measured one if None.
    """

    seconds: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Situation:
    """What a policy may look at.

    Attributes:
        live_rows: The number of sequences that are being decoded.
        rows: The compiled batch size, including padding.
        steps: How many times the engine has called the policy before.
        max_nodes: The default limit on a tree, for this device, target and batch size.
        shards: Into how many parts the mesh splits the rows.
        last_budget: What the policy chose the last time.
    """

    live_rows: int
    rows: int
    steps: int
    costs: Costs
    acceptance: Acceptance
    max_nodes: int
    shards: int = 1
    last_budget: int = 0

    def work(self, budget: int) -> Work:
        """The work of a round at this budget; under `AtMost`, of one like the recent ones."""
        live, rows = -(-self.live_rows // self.shards), self.rows // self.shards
        if not isinstance(budget, AtMost):
            return Work.fixed(rows, budget)._replace(rows=live, tokens=live * (budget + 1))
        # The bucket holds one whole tree, the tokens that are free, and a few nodes for each row.
        free = 1 << (math.ceil(self.costs.free_tokens) - 1).bit_length()
        bucket = max(budget + 1, free, rows * (8 if self.costs.skips_padding else 4))
        nodes = float(self.acceptance.nodes) / max(float(self.acceptance.rounds), 1e-9)
        return Work(live, live * (1 + nodes), min(bucket, rows * (budget + 1)), rows)

    def speed(self, budget: int) -> float:
        """The expected tokens per second for each sequence at this budget."""
        seen, rounds = self.acceptance, max(float(self.acceptance.rounds), 1e-9)
        record, first = float(seen.accepted), _FIRST_CREDIT * 0.5 ** (self.steps / _HALVING_STEPS)
        # More rows are more evidence, and need less benefit of the doubt.
        benefit = (first + min(2 * record, _MOST_FOR_BURSTS)) / max(self.live_rows, 1)
        accepted = (record + _CREDIT + benefit) / rounds
        if not isinstance(budget, AtMost):  # Acceptance grows about as the logarithm of the nodes.
            accepted *= math.log1p(budget) / math.log1p(max(float(seen.nodes) / rounds, 1))
            accepted = min(accepted, budget)
        return float((1 + accepted) / self.costs.of(self.work(budget)))


Policy = Callable[[Situation], int]
"""A function that returns a budget; 0 is plain decoding. Each new budget compiles a program."""


@dataclasses.dataclass(frozen=True)
class FixedBudget:
    budget: int

    def __call__(self, situation: Situation) -> int:
        return self.budget


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """Sizes each tree by the drafter's confidence, and decodes plainly where that is faster.

    Attributes:
        max_nodes: The most draft nodes in a tree. The default falls as the batch grows.
        always_drafts: Whether to run the drafter even where plain decoding would be faster.
    """

    max_nodes: int | None = None
    always_drafts: bool = False

    def __post_init__(self) -> None:
        _check_nodes("max_nodes", self.max_nodes)

    def __call__(self, situation: Situation) -> int:
        sized = AtMost(self.max_nodes or situation.max_nodes)
        plain = situation.speed(0)
        if situation.last_budget:  # So plain decoding is timed wherever it might be faster.
            plain *= 1 + situation.costs.doubt(situation.work(0), situation.work(sized))
        return sized if self.always_drafts or situation.speed(sized) > plain else 0


@dataclasses.dataclass(frozen=True)
class Sized:
    """Sizes each tree by confidence under given costs, so that the rounds can be reproduced.

    Replay takes it in the place of a budget.

    Attributes:
        token_cost: The time of one more token, as a fraction of the rest of a round.
        max_nodes: The most draft nodes in a tree.
        shared: If set, the batch shares a budget of this many draft nodes for each of its rows.
    """

    token_cost: float = 0.0
    max_nodes: int = 15
    shared: int | None = None

    def __post_init__(self) -> None:
        _check_nodes("max_nodes", self.max_nodes or 0)
        _check_nodes("shared", self.shared)
        if not (isinstance(self.token_cost, int | float) and 0 <= self.token_cost < math.inf):
            raise InputError(f"token_cost cannot be {self.token_cost!r}; use a number from 0")

    def __str__(self) -> str:
        limits = [f"{self.shared} shared"] * bool(self.shared)
        limits += [f"cost {self.token_cost:g}"] * bool(self.token_cost)
        return ", ".join([*limits, f"max {self.max_nodes}"])

    def seconds(self, rows: int) -> np.ndarray:
        """The cost curve of a batch of so many rows, as in `Sizing`."""
        tokens = rows * (1 + min(self.shared or self.max_nodes, self.max_nodes))
        return 1 + self.token_cost * np.arange(tokens + 1, dtype=np.float32)

    def __call__(self, situation: Situation) -> int:
        budget = AtMost(self.max_nodes)
        budget.seconds = self.seconds(situation.rows // situation.shards)
        return budget


@dataclasses.dataclass(frozen=True)
class BatchThreshold:
    """SGLang's rule: no speculation above `threshold` running sequences; 0 always speculates."""

    threshold: int
    otherwise: Policy

    def __call__(self, situation: Situation) -> int:
        return 0 if 0 < self.threshold < situation.live_rows else self.otherwise(situation)
