"""Policies: what budget the next few rounds get. The choice never changes the tokens."""

import dataclasses
from collections.abc import Callable

from ddtree_jax.engine.estimates import Acceptance, Costs


@dataclasses.dataclass(frozen=True)
class Situation:
    """What a policy may look at.

    Attributes:
        live_rows: Requests that are being decoded.
        rows: The size of the compiled batch that holds them.
        steps: How many times the engine has asked before.
    """

    live_rows: int
    rows: int
    steps: int
    costs: Costs
    acceptance: Acceptance

    def speed(self, budget: int) -> float:
        """The tokens per second that each row can expect."""
        return self.acceptance.length(budget) / self.costs.seconds(self.rows, budget)


Policy = Callable[[Situation], int]
"""Returns a budget; 0 is plain decoding. Each budget that it returns is compiled once."""


@dataclasses.dataclass(frozen=True)
class FixedBudget:
    budget: int

    def __call__(self, situation: Situation) -> int:
        return self.budget


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """The budget, plain decoding included, with the most expected tokens per second.

    Attributes:
        budgets: The choices. Few, since each one that is used must be compiled.
        probe_every: Once in this many steps a close rival runs instead, so that its cost is known.
        probe_margin: How much slower than the best a rival may be expected to be.
        least_length: A budget that is expected to commit less is never the best. The drafter's
            pass is not free, so only timings from a faster spell of the machine could favour it.
    """

    budgets: tuple[int, ...] = (0, 3, 7, 15, 31, 63, 127, 255)
    probe_every: int = 24
    probe_margin: float = 0.2
    least_length: float = 1.25

    def __call__(self, situation: Situation) -> int:
        def promise(budget: int) -> tuple[bool, float]:
            credible = not budget or situation.acceptance.length(budget) >= self.least_length
            return credible, situation.speed(budget)

        best = max(self.budgets, key=promise)
        others = sorted(set(self.budgets) - {best}, key=situation.speed, reverse=True)
        probes, phase = divmod(situation.steps + 1, self.probe_every)
        # Estimates can be far off, so probes 1, 2, 4, 8 and so on take a rival however poor.
        floor = (1 - self.probe_margin) * situation.speed(best) if probes & (probes - 1) else 0
        rivals = [budget for budget in others[:2] if situation.speed(budget) > floor]
        rivals = [b for b in others if situation.costs.wants_trial(situation.rows, b)] or rivals
        return rivals[-1 if probes % 3 == 0 else 0] if rivals and phase == 0 else best


@dataclasses.dataclass(frozen=True)
class BatchThreshold:
    """SGLang's rule: no speculation above `threshold` live rows. 0 means always speculate."""

    threshold: int
    otherwise: Policy

    def __call__(self, situation: Situation) -> int:
        return 0 if 0 < self.threshold < situation.live_rows else self.otherwise(situation)
