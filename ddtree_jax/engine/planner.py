"""Asks a policy for each step's budget, and keeps the estimates that the policy uses."""

import contextlib
import functools
import itertools
import os
import platform
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from ddtree_jax.decode.sizing import Acceptance, Sizing
from ddtree_jax.drafters import Drafter
from ddtree_jax.engine.costs import Costs
from ddtree_jax.engine.policies import (
    Adaptive,
    AtMost,
    FixedBudget,
    Policy,
    Situation,
    check_budget,
)
from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import cache_folder, digest
from ddtree_jax.ops.mesh import DATA
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Shape

_SECONDS_BETWEEN_SAVES = 10.0

Load = Literal["free", "blind", "aware"]
"""How grammars affect a batch.

With `free`, no sequence has token masks. With `blind`, some do, but the shape builds every tree.
With `aware`, a grammar builds some of the trees.
"""


def default_policy(drafter: Drafter | None, shape: Shape | None) -> Policy:
    if drafter is None or shape is None:
        return FixedBudget(0)
    if shape.budget is not None:
        return FixedBudget(check_budget(shape.budget))
    whole = shape.full_size(drafter.depth)
    return Adaptive() if whole is None else FixedBudget(check_budget(whole))


class Plan(NamedTuple):
    """The rounds of one step.

    Attributes:
        budget, sizing: The most nodes in a tree, and how their number is chosen if it is.
        most_rounds: Small if the step tries a drafter that had been given up.
    """

    budget: int = 0
    sizing: Sizing | None = None
    most_rounds: int = sys.maxsize


class Planner:
    """Plans each step, and learns from it.

    It keeps the costs for later runs, in a file for this machine, these models and this shape.

    Args:
        load: The kind of batch that it plans for. Token masks cost time on the host, and a grammar
            changes acceptance entirely, so each kind has its own planner.
    """

    def __init__(
        self, target: Target, drafter: Drafter, shape: Shape, policy: Policy, load: Load = "free"
    ) -> None:
        backend, self._policy, self._steps = target.backend, policy, itertools.count()
        self._shards, self._last_budget = target.mesh.shape[DATA], 0
        self._max_nodes = functools.partial(backend.max_nodes, _bytes_of(target))
        self._path, self._save_due = _costs_path(target, drafter, shape, load), 0.0
        self.acceptance = Acceptance.empty()
        guess = Costs.guess(backend.free_tokens, backend.skips_padding)
        self.costs = guess.with_drafter(_bytes_of(drafter) / _bytes_of(target))
        with contextlib.suppress(InputError):
            self.costs = Costs.load(self._path)

    @property
    def always_drafts(self) -> bool:
        return isinstance(self._policy, FixedBudget) and self._policy.budget > 0

    def _situation(self, live_rows: int, rows: int, steps: int = 0) -> Situation:
        limits = (self._max_nodes(rows // self._shards), self._shards, self._last_budget)
        return Situation(live_rows, rows, steps, self.costs, self.acceptance, *limits)

    def plan(self, live_rows: int, rows: int) -> Plan:
        situation = self._situation(live_rows, rows, next(self._steps))
        wanted = self._policy(situation)
        budget, is_sized = map(int, _agreed([check_budget(wanted), isinstance(wanted, AtMost)]))
        self._last_budget = budget
        if not (budget and is_sized):
            return Plan(budget)
        work = situation.work(AtMost(budget))
        if (seconds := getattr(wanted, "seconds", None)) is None:
            seconds = self.costs.of(work._replace(tokens=np.arange(work.bucket + 1)))
        plan = Plan(budget, Sizing(_agreed(seconds.astype(np.float32)), self.acceptance))
        is_retry = situation.steps and not situation.last_budget
        return plan._replace(most_rounds=2) if is_retry else plan

    def observe(
        self,
        plan: Plan,
        rows: int,
        rounds: Sequence[Sequence[tuple[int, int]]],
        seconds: float | None,
    ) -> None:
        """Learns from a step.

        Args:
            plan: With the sizing as the step has left it.
            rounds: For each round, each live row's committed tokens and verified drafts.
            seconds: The step's time, or None if that says nothing about later steps.
        """
        if not rounds:
            return
        if seconds:
            live = np.array([len(each) for each in rounds])
            tokens = live + [sum(drafts for _, drafts in each) for each in rounds]
            work = self._situation(rows, rows).work(
                AtMost(plan.budget) if plan.sizing else plan.budget
            )
            shards = self._shards
            self.costs = self.costs.after(
                work._replace(rows=live / shards, tokens=tokens / shards), seconds
            )
        if not plan.budget:
            self.acceptance = self.acceptance.after_plain(len(rounds))
        elif plan.sizing:
            self.acceptance = plan.sizing.acceptance
        else:
            tokens, drafts = np.mean(list(itertools.chain(*rounds)), axis=0, dtype=np.float32)
            self.acceptance = self.acceptance.after_drafts(len(rounds), tokens - 1, drafts)

    def save(self) -> None:
        if (now := time.monotonic()) < self._save_due:
            return
        self._save_due = now + _SECONDS_BETWEEN_SAVES
        # A read-only cache folder only means that the next run starts from guesses.
        with contextlib.suppress(OSError):
            self.costs.save(self._path)


def _agreed(values: Any) -> Any:
    """The first process's values. Each has its own timings, and all must run the same rounds."""
    if jax.process_count() == 1:
        return values
    from jax.experimental.multihost_utils import broadcast_one_to_all

    return broadcast_one_to_all(np.array(values))


def _bytes_of(model: Target | Drafter) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(model))


def _costs_path(target: Target, drafter: Drafter, shape: Shape, load: Load) -> Path:
    machine = (platform.node(), os.cpu_count(), target.mesh.local_devices[0].device_kind)
    # Total sizes, so that the key does not depend on how the weights are laid out in memory.
    sizes = [_bytes_of(target), _bytes_of(drafter)]
    models = (
        target.dtype.name,
        target.weights,
        target.config.depth,
        drafter.kind,
        drafter.depth,
        sizes,
    )
    program = (jax.__version__, target.attention, target.mesh.devices.shape, shape.name, load)
    return cache_folder() / "costs" / f"{digest([machine, models, program])}.json"
