"""A batch on the devices, and the compiled programs that change it."""

import os
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ddtree_jax.decode import loop, state
from ddtree_jax.decode.sampling import Stages
from ddtree_jax.decode.state import Sequences, State
from ddtree_jax.drafters import Drafter
from ddtree_jax.engine import programs
from ddtree_jax.engine.guided import Steering, first_masks, guided_round
from ddtree_jax.engine.request import Job
from ddtree_jax.engine.rows import state_of
from ddtree_jax.errors import InputError
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Shape, Tree

_run = jax.jit(loop.run, donate_argnames="state")
_traced_round = jax.jit(loop.traced_round, donate_argnames="state")
_prefill = jax.jit(loop.prefill, donate_argnames="state")
_put_rows = jax.jit(state.put_rows, donate_argnames="state")
_release = jax.jit(state.release, donate_argnames="state")
_take_rows = jax.jit(state.take_rows, static_argnames="capacity")


class Runner:
    """Owns one `State`. Its clock stands still while programs compile.

    With `trace`, a call of `run` is one round, and `traced` then tells what happened in it.
    So it is while any row has masks; `aware` says whether a grammar then builds that row's tree.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        kept_layers: tuple[int, ...],
        trace: bool = False,
        aware: bool = True,
    ) -> None:
        self._trace, self._aware = trace, aware
        self._seen: tuple[Tree, np.ndarray] | None = None
        self._models = (target, drafter)
        self._target = target
        self._kept_layers = kept_layers
        self._state: State | None = None
        self._compiled: dict[Hashable, Any] = {}
        self._room = _memory(target) - _bytes(self._models)
        self._row_bytes: dict[int, int] = {}
        self.compile_seconds = 0.0

    def now(self) -> float:
        return time.perf_counter() - self.compile_seconds

    @property
    def size(self) -> tuple[int, int]:
        """Rows and capacity."""
        return (self._state.rows, self._state.capacity) if self._state else (0, 0)

    def start(self, jobs: Sequence[Job], capacity: int) -> State:
        """A group of rows, to prefill apart from the batch."""
        started, key = time.perf_counter(), ("start", len(jobs), capacity)
        group = state_of(*self._models, jobs, capacity, self._kept_layers)
        if key not in self._compiled:
            self._compiled[key] = None
            self.compile_seconds += time.perf_counter() - started
        return group

    def prefill(
        self, group: State, max_chunks: int, steering: Mapping[int, Steering]
    ) -> tuple[State, Sequences]:
        key = ("the prefill", group.rows, group.capacity, group.sampling.stages, not steering)
        allowed = first_masks(self._target, group.rows, steering) if steering else None
        group = self._call(
            _prefill, key, *self._models, group, max_chunks, None, allowed, like=group
        )
        return group, jax.device_get(group.sequences)

    def adopt(self, group: State, kept_rows: Sequence[int]) -> None:
        """Starts a new batch of a group's rows, as `resize` takes them."""
        self._state = group
        if list(kept_rows) != list(range(group.rows)):
            self.resize(kept_rows, group.capacity)

    def insert(self, rows: Sequence[int], group: State) -> None:
        stages = (self._held.sampling.stages, group.sampling.stages)
        key, places = (None, "insert", self.size, group.rows, stages), np.array(rows, np.int32)
        self._state = self._call(_put_rows, key, self._target, self._held, places, group)

    def resize(self, kept_rows: Sequence[int], capacity: int) -> None:
        """-1 is an idle row."""
        key = (None, "resize", self.size, len(kept_rows), capacity, self._held.sampling.stages)
        kept = np.array(kept_rows, np.int32)
        self._state = self._call(_take_rows, key, self._target, self._held, kept, capacity)

    def release(self, row: int) -> None:
        key = (None, "release", self.size, self._held.sampling.stages)
        chosen = np.arange(self._held.rows) == row
        self._state = self._call(_release, key, self._target, self._held, chosen)

    def clear(self) -> None:
        self._state = None

    def run(
        self,
        shape: Shape | None,
        stages: Stages,
        max_rounds: int,
        min_running: int,
        steering: Mapping[int, Steering],
    ) -> Sequences:
        staged = self._held.replace(sampling=self._held.sampling.replace(stages=stages))
        budget = 0 if shape is None else shape.budget
        key = (f"rounds at budget {budget} for {staged.rows} row(s)", staged.capacity, stages)
        arguments = (*self._models, staged, shape)
        seen = None
        if steering:

            def call(program: Any, *values: Any) -> Any:
                return self._call(program, (*key, program), *values)

            self._state, seen = guided_round(call, *arguments, steering, self._aware)
        elif self._trace:
            self._state, seen = self._call(_traced_round, key, *arguments)
        else:
            self._state = self._call(_run, key, *arguments, max_rounds, min_running, like=staged)
        self._seen = jax.device_get(seen) if self._trace else None
        sequences: Sequences = jax.device_get(self._held.sequences)
        return sequences

    def traced(self, row: int) -> tuple[Tree, np.ndarray] | None:
        """A row's tree and accepted nodes in the last round."""
        seen: tuple[Tree, np.ndarray] | None = jax.tree.map(lambda x: x[row], self._seen)
        return seen

    def features(self, row: int, group: State | None = None) -> np.ndarray | None:
        features = (group or self._held).features
        return None if features is None else np.asarray(features.row(row))

    def spare_rows(self, rows: int, capacity: int) -> int:
        """How many can be prefilled beside a batch. Refuses a batch that leaves room for none."""
        target, drafter = self._models
        if capacity not in self._row_bytes:
            self._row_bytes[capacity] = _bytes(
                jax.eval_shape(
                    lambda: (
                        target.empty_cache(1, capacity),
                        drafter and drafter.empty_cache(1, capacity, target.dtype),
                    )
                )
            )
        fitting = self._room // self._row_bytes[capacity]
        if rows >= fitting:
            cure = f"a batch size of at most {fitting - 1}" if fitting > 1 else "fewer new tokens"
            raise InputError(
                f"{rows} row(s) of up to {capacity} tokens need "
                f"{(rows + 1) * self._row_bytes[capacity] / 2**30:.1f} GiB of cache, which does "
                f"not fit in memory; use {cure}"
            )
        return fitting - rows

    @property
    def _held(self) -> State:
        assert self._state is not None
        return self._state

    def _call(
        self, program: Any, key: tuple[Any, ...], *arguments: Any, like: State | None = None
    ) -> Any:
        """`key` tells apart what `program` compiles; it starts with words for the user, or None."""
        if key not in self._compiled:
            started = time.perf_counter()
            if key[0]:
                log.debug("Compiling %s", key[0])
            self._compiled[key] = programs.compiled(program, arguments, like)
            self.compile_seconds += time.perf_counter() - started
        return self._compiled[key](*arguments)


def _bytes(arrays: Any) -> int:
    return sum(int(x.size) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def _memory(target: Target) -> int:
    """Of all the mesh's devices together."""
    statistics = target.mesh.local_devices[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return int(statistics["bytes_limit"] * target.mesh.size)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
