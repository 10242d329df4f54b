"""Decides which of an engine's programs are compiled before they are needed, and compiles them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ddtree_jax.decode.pool import PageKind
from ddtree_jax.decode.sampling import ALL_STAGES
from ddtree_jax.engine.buckets import Buckets
from ddtree_jax.engine.models import Models
from ddtree_jax.engine.pages import PageCopy, PoolLayout
from ddtree_jax.engine.planner import Plan, Planner
from ddtree_jax.engine.runner import Runner
from ddtree_jax.engine.scheduler import Step
from ddtree_jax.ops.backend import Backend
from ddtree_jax.progress import progress


class Warmer:
    """Compiles a runner's programs in advance, so that no answer waits for one.

    Attributes:
        buckets: The batch sizes that rounds may use. Compiling in advance leaves fewer of them.
        follows_requests: Whether `for_requests` should be called when requests have arrived.
    """

    def __init__(
        self, runner: Runner, layout: PoolLayout, batch_size: int, backend: Backend
    ) -> None:
        self._runner, self._layout = runner, layout
        self.follows_requests = backend.compiles_ahead
        self.buckets = Buckets.up_to(-(-batch_size // layout.shards))
        self._compiled_for: set[Hashable] = set()

    def for_any_request(self, models: Models, planner: Planner | None, most_rows: int) -> None:
        """Settles on the longest text and every sampling stage, and compiles up to `most_rows`."""
        runner, layout, target = self._runner, self._layout, models.target
        room = layout.pages[PageKind()] * layout.page_size
        runner.capacity, runner.stages = min(room, target.config.context_length), ALL_STAGES
        self.buckets, self.follows_requests = self.buckets.thinned(), False
        together = min(target.backend.prompts_at_once, self.buckets.plain[-1])
        self._compile(models, planner, self.buckets.at_most(most_rows), 1 < together <= most_rows)
        runner.copy([PageCopy(kind, 0, 0) for kind in layout.pages])
        runner.scores(None, 0, 0)
        runner.features(None, 0, 0)

    def for_requests(self, models: Models, planner: Planner | None, guided: Sequence[bool]) -> None:
        """Compiles all that the requests in flight can need, so that none pauses once begun.

        Args:
            guided: For each request, whether the host has a part in its rounds.
        """
        self.buckets = self.buckets.thinned()
        buckets = self.buckets.holding(len(guided), free=not all(guided), guided=any(guided))
        needs = (buckets, min(len(guided), self.buckets.plain[-1]) > 1)
        if (key := (needs, self._runner.capacity, self._runner.stages)) not in self._compiled_for:
            self._compiled_for.add(key)
            self._compile(models, planner, *needs)

    def _compile(
        self, models: Models, planner: Planner | None, buckets: Buckets, prefills_together: bool
    ) -> None:
        """Runs a prefill of each size, and each bucket's rounds, once with no requests."""
        runner, shards = self._runner, self._layout.shards

        def speculative(run: Callable[..., Any], rows: int) -> tuple[Any, ...]:
            plan = planner.plan(1, rows * shards) if planner else Plan()
            return rows, run, models.shape_at(plan.budget), plan.sizing

        prefills = {1, models.target.backend.prompts_at_once if prefills_together else 1}
        calls: list[tuple[Any, ...]] = [(rows, runner.prefill) for rows in prefills]
        calls += [speculative(runner.rounds, rows) for rows in buckets.drafted if planner]
        calls += [speculative(runner.one_round, rows) for rows in buckets.guided]
        if planner is None or not planner.always_drafts:
            calls += [(rows, runner.rounds, None, None) for rows in buckets.plain]
        with progress("Compiling", len(calls)) as show:
            for done, (rows, run, *arguments) in enumerate(calls, 1):
                run(Step([None] * rows * shards, 1, 1), *arguments)
                show(done, "")
