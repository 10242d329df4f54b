"""Compiles an engine's programs before they are needed, so that no answer waits for one."""

from collections.abc import Callable
from typing import Any

from ddtree_jax.engine.buckets import Buckets
from ddtree_jax.engine.planner import Plan, Planner
from ddtree_jax.engine.runner import Runner
from ddtree_jax.engine.scheduler import Step
from ddtree_jax.progress import progress
from ddtree_jax.tree import Shape


def compile_programs(
    runner: Runner,
    planner: Planner | None,
    shape_of: Callable[[Plan], Shape | None],
    shards: int,
    prefills: tuple[int, ...],
    buckets: Buckets,
) -> None:
    """Runs a prefill of each size, and each bucket's rounds, once with no requests."""

    def speculative(run: Callable[..., Any], rows: int) -> tuple[Any, ...]:
        plan = planner.plan(1, rows * shards) if planner else Plan()
        return rows, run, shape_of(plan), plan.sizing

    calls: list[tuple[Any, ...]] = [(rows, runner.prefill) for rows in set(prefills)]
    calls += [speculative(runner.rounds, rows) for rows in buckets.drafted if planner]
    calls += [speculative(runner.one_round, rows) for rows in buckets.guided]
    if planner is None or not planner.always_drafts:
        calls += [(rows, runner.rounds, None, None) for rows in buckets.plain]
    with progress("Compiling", len(calls)) as show:
        for done, (rows, run, *arguments) in enumerate(calls, 1):
            run(Step([None] * rows * shards, 1, 1), *arguments)
            show(done, "")
