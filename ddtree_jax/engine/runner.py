"""Runs the scheduler's steps on the devices: the pools of pages, and the compiled programs."""

import functools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ddtree_jax.decode import executables, pool, programs
from ddtree_jax.decode.logprobs import Scored
from ddtree_jax.decode.pool import Batch, Outcome, PageKind
from ddtree_jax.decode.rules import Rule
from ddtree_jax.decode.sampling import Stages
from ddtree_jax.decode.sizing import Sizing
from ddtree_jax.decode.state import Status, capacity_for
from ddtree_jax.drafters import Drafter
from ddtree_jax.engine.batches import padded, sequences_of
from ddtree_jax.engine.guided import Steering, legal_trees, masks_for, roots_only
from ddtree_jax.engine.in_flight import InFlight
from ddtree_jax.engine.pages import NO_PAGE, PageCopy, PoolLayout
from ddtree_jax.engine.request import Job, Request
from ddtree_jax.engine.scheduler import Step
from ddtree_jax.ops.memory import options_for_writing
from ddtree_jax.ops.mesh import replicate
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Shape, Tree

MOST_ROUNDS = 64
"""The most rounds that one call of a program runs."""

_IDLE = InFlight(-1, Job(Request(()), (), 0, (), ()), None, "", 0.0)

_read = jax.jit(pool.read_positions, static_argnames="mesh")


class Runner:
    """Owns the pools. All else about a request lives on the host, and is sent with each call.

    Args:
        kept_layers: The target's layers whose outputs are kept for each token.
        aware: Whether a row's grammar also builds its tree.

    Attributes:
        capacity, stages: The longest text and the sampling stages that its programs are compiled
            for. They only grow, so that the programs are few.
    """

    def __init__(
        self, layout: PoolLayout, kept_layers: tuple[int, ...], aware: bool, rule: Rule | None
    ) -> None:
        self._layout, self._kept_layers, self._aware, self._rule = layout, kept_layers, aware, rule
        self._compiled: dict[Hashable, Any] = {}
        self._programs: dict[Hashable, dict[Hashable, Any]] = {}  # for each structure of the models
        self.capacity, self.stages, self.compile_seconds = 0, Stages(), 0.0

    def use(self, target: Target, drafter: Drafter | None, shape: Shape | None) -> None:
        """Takes the models to run. If their structure has changed, it makes a new pool."""
        self._target, self._drafter = target, drafter
        leaves, structure = jax.tree.flatten((drafter, shape))
        compiled = self._programs.setdefault((structure, *map(np.shape, leaves)), {})
        if compiled is not self._compiled:
            self._compiled = compiled
            # For each number of rows, the last trees that `one_round` drafted.
            self._guided: dict[int, tuple[Tree, Sizing | None]] = {}
            counts = {kind: self._layout.shards * n for kind, n in self._layout.pages.items()}
            one_page = pool.one_page_of_each(target, drafter, self._kept_layers)
            self._pool: Any = None  # so that two pools are never held
            self._pool = pool.new_pool(target, one_page, counts)

    def now(self) -> float:
        """The time, by a clock that stands still while programs compile."""
        return time.perf_counter() - self.compile_seconds

    def copy(self, copies: Sequence[PageCopy]) -> None:
        for kind, source, copy in copies:
            program = _page_copier(kind, self._target.dtype, self._target.mesh)
            self._pool = self._once(("copy", kind), program, self._pool, source, copy)

    def prefill(self, step: Step) -> Outcome:
        is_alone = len(step.rows) == self._layout.shards
        batch = self._batch(step, None, scores_prompt=is_alone)
        masks = masks_for(self._target, _roots(batch), _steering(step))
        return self._update(programs.prefill, (), batch, np.int32(step.turns), masks)

    def rounds(
        self, step: Step, shape: Shape | None, sizing: Sizing | None, min_running: int = 1
    ) -> Outcome:
        """Runs the step's rounds in one call, or until fewer than `min_running` rows go on."""
        limits, budget = (np.int32(step.turns), np.int32(min_running)), shape and shape.budget
        return self._update(programs.rounds, budget, self._batch(step, sizing), shape, *limits)

    def one_round(
        self, step: Step, shape: Shape | None, sizing: Sizing | None
    ) -> tuple[Outcome, Tree, np.ndarray]:
        """Runs one round under the rows' grammars, and returns its trees and accepted nodes too."""
        batch, steering = self._batch(step, sizing), _steering(step)
        tree = _roots(batch)
        if shape:
            proposal = self._call(programs.propose, shape.budget, batch, shape)
            for row in steering.values():
                row.guide.after()
            # `commit` ends a row whose shape has made an impossible tree.
            steering = {n: x for n, x in steering.items() if np.asarray(proposal.broken)[n] < 0}
            tree = jax.device_get(proposal.tree)
            tree = legal_trees(tree, proposal.drafts, shape, steering) if self._aware else tree
            self._guided[len(step.rows)] = tree, sizing
        elif len(step.rows) in self._guided:  # A plain step can share the programs of those trees.
            like, sizing = self._guided[len(step.rows)]
            tree = roots_only(np.asarray(tree.token[:, 0]), like.token.shape[1], like.max_depth)
            batch = batch.replace(sizing=sizing)
        size = (tree.token.shape[1], tree.max_depth)
        forward = self._call(programs.forward, size, batch, tree)
        masks = masks_for(self._target, tree, steering)
        return self._update(programs.settle, size, batch, tree, forward, masks)

    def scores(self, request: InFlight | None, first: int, end: int) -> Scored:
        """The log-probabilities of a request's tokens from `first` up to `end`."""
        return Scored(*self._entries(self._pool.caches.scores, request or _IDLE, first, end))

    def features(self, request: InFlight | None, first: int, end: int) -> Any:
        """The kept layers' outputs at a request's tokens from `first` up to `end`, or None."""
        return self._entries(self._pool.caches.features, request or _IDLE, first, end)

    def _entries(self, caches: Any, request: InFlight, first: int, end: int) -> Any:
        if caches is None:
            return None
        width = self._table_size(PageKind(), capacity_for(self._target.config.context_length))
        table = padded([request.pages.tables.get(PageKind(), ())], width, NO_PAGE)
        program = functools.partial(_read, mesh=self._target.mesh)
        pieces = [
            self._once(type(caches).__name__, program, caches, table, at)
            for at in range(first, max(end, first + 1), pool.POSITIONS_AT_ONCE)
        ]
        return jax.tree.map(lambda *x: np.concatenate(x)[: end - first], *pieces)

    def _table_size(self, kind: PageKind, capacity: int) -> int:
        return 1 if kind.is_row else -(-capacity // self._layout.page_size)

    def _batch(self, step: Step, sizing: Sizing | None, scores_prompt: bool = False) -> Batch:
        rows = [request or _IDLE for request in step.rows]
        room = min(self._layout.most_at_once + 1, self.capacity)
        unread = [each.tokens[each.length :][:room] for each in rows]
        sequences = sequences_of([each.job for each in rows], unread, room, MOST_ROUNDS).replace(
            length=np.array([each.length for each in rows], np.int32),
            given=np.array([len(each.tokens) for each in rows], np.int32),
            status=np.array([x.status if x else Status.IDLE for x in step.rows], np.int32),
        )
        sampling = jax.tree.map(lambda *x: np.concatenate(x), *(each.sampling for each in rows))
        stages = self.stages._replace(prompt_logprobs=self.stages.prompt_logprobs and scores_prompt)
        tables: dict[PageKind, Any] = {
            kind: padded(
                [each.pages.tables.get(kind, ()) for each in rows],
                self._table_size(kind, self.capacity),
                NO_PAGE,
            )
            for kind in self._layout.pages
        }
        sampling = sampling.replace(stages=stages, rule=self._rule)
        return Batch(sequences, sampling, tables, sizing, self._kept_layers, self.capacity)

    def _update(self, program: Callable[..., Any], key: Hashable, batch: Batch, *rest: Any) -> Any:
        """Calls a program that replaces the pool, and fetches its other results."""
        self._pool, results = self._call(program, key, batch, *rest, donates=True)
        return jax.device_get(results)

    def _call(
        self,
        program: Callable[..., Any],
        key: Hashable,
        batch: Batch,
        *rest: Any,
        donates: bool = False,
    ) -> Any:
        """Starts a program. `key` is whatever decides the shapes of the `rest`."""
        mesh, rows = self._target.mesh, len(batch.sequences.length)
        key = (program, key, rows, batch.sizing and batch.sizing.tokens, self.capacity, self.stages)
        given = (batch, *rest)
        if mesh.size > 1:
            given = jax.tree.map(lambda x: x if isinstance(x, Array) else replicate(x, mesh), given)
        arguments = (self._target, self._drafter, self._pool, *given)
        if key not in self._compiled:
            started = time.perf_counter()
            log.debug("Compiling %s for %d row(s)", program.__name__, rows)
            self._compiled[key] = executables.compiled(program, arguments, donates)
            self.compile_seconds += time.perf_counter() - started
        return self._compiled[key](*arguments)

    def _once(self, key: Hashable, program: Any, *arguments: Any) -> Any:
        """Calls a small program, whose first call counts as compilation."""
        started, result = time.perf_counter(), program(*arguments)
        if key not in self._compiled:
            self._compiled[key] = program
            self.compile_seconds += time.perf_counter() - started
        return result


@functools.lru_cache
def _page_copier(kind: PageKind, dtype: np.dtype, mesh: Mesh) -> Any:
    def copy_page(old: pool.Pool, source: Array, copy: Array) -> pool.Pool:
        return pool.copy_page(old, source, copy, kind, mesh)

    return jax.jit(copy_page, donate_argnums=0, compiler_options=options_for_writing(dtype, mesh))


def _steering(step: Step) -> Mapping[int, Steering]:
    return {row: request.steering for row, request in step.live if request.steering}


def _roots(batch: Batch) -> Tree:
    return roots_only(np.asarray(batch.sequences.tokens[:, 0]))
