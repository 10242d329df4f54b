"""A batch on the devices, and the compiled programs that change it."""

import os
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ddtree_jax.decode import loop, state
from ddtree_jax.decode.guided import Steering, guided_round
from ddtree_jax.decode.request import Job
from ddtree_jax.decode.sampling import Stages
from ddtree_jax.decode.state import Sequences, State, Status
from ddtree_jax.errors import InputError
from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.mesh import replicate
from ddtree_jax.models.target import Target
from ddtree_jax.progress import log
from ddtree_jax.tree import Shape, Tree

_run = jax.jit(loop.run, donate_argnames="state")
_traced_round = jax.jit(loop.traced_round, donate_argnames="state")
_prefill = jax.jit(loop.prefill, donate_argnames="state")
_insert = jax.jit(state.insert, donate_argnames="state")
_release = jax.jit(state.release, donate_argnames="state")
_resize = jax.jit(state.resize, static_argnames="capacity")


class Batch:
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
        self._compiled: set[Hashable] = set()
        self.compile_seconds = 0.0

    def now(self) -> float:
        return time.perf_counter() - self.compile_seconds

    @property
    def size(self) -> tuple[int, int]:
        """Rows and capacity."""
        return (self._state.rows, self._state.capacity) if self._state else (0, 0)

    def start(self, job: Job, capacity: int) -> State:
        """A state of one row, to prefill apart from the batch."""
        started = time.perf_counter()
        single = state.state_of(*self._models, [job], capacity, self._kept_layers)
        if ("start", capacity) not in self._compiled:
            self._compiled.add(("start", capacity))
            self.compile_seconds += time.perf_counter() - started
        return single

    def prefill(
        self, single: State, max_chunks: int, steering: Steering | None
    ) -> tuple[State, Sequences]:
        key = ("the prefill", single.capacity, single.sampling.stages, steering is None)
        allowed = steering and replicate(steering.guide.after().mask[None, None], self._target.mesh)
        single = self._call(_prefill, key, *self._models, single, max_chunks, None, allowed)
        return single, jax.device_get(single.sequences)

    def adopt(self, single: State, rows: int) -> None:
        """Starts a new batch, with `single` as its row 0."""
        self._state = single
        if rows > 1:
            self.resize([0] + [-1] * (rows - 1), single.capacity)

    def insert(self, row: int, single: State) -> None:
        key = (None, "insert", self.size, self._held.sampling.stages, single.sampling.stages)
        self._state = self._call(_insert, key, self._target, self._held, row, single)

    def resize(self, kept_rows: Sequence[int], capacity: int) -> None:
        key = (None, "resize", self.size, len(kept_rows), capacity, self._held.sampling.stages)
        kept = np.array(kept_rows, np.int32)
        self._state = self._call(_resize, key, *self._models, self._held, kept, capacity)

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
            self._state = self._call(_run, key, *arguments, max_rounds, min_running)
        self._seen = jax.device_get(seen) if self._trace else None
        sequences: Sequences = jax.device_get(self._held.sequences)
        return sequences

    def traced(self, row: int) -> tuple[Tree, np.ndarray] | None:
        """A row's tree and accepted nodes in the last round."""
        seen: tuple[Tree, np.ndarray] | None = jax.tree.map(lambda x: x[row], self._seen)
        return seen

    def features(self, row: int, single: State | None = None) -> np.ndarray | None:
        features = (single or self._held).features
        return None if features is None else np.asarray(features[row])

    def check_fits(self, rows: int, capacity: int) -> None:
        """Refuses a batch whose caches, with those of one row in prefill, exceed the memory."""
        target, drafter = self._models
        caches = jax.eval_shape(
            lambda: (
                target.empty_cache(1, capacity),
                drafter and drafter.empty_context(1, capacity, target.dtype),
            )
        )
        fitting = (_memory(target) - _bytes(self._models)) // _bytes(caches) - 1
        if rows > fitting:
            cure = f"a batch size of at most {fitting}" if fitting > 0 else "fewer new tokens"
            raise InputError(
                f"{rows} row(s) of up to {capacity} tokens need "
                f"{(rows + 1) * _bytes(caches) / 2**30:.1f} GiB of cache, which does not fit in "
                f"memory; use {cure}"
            )

    @property
    def _held(self) -> State:
        assert self._state is not None
        return self._state

    def _call(self, program: Any, key: tuple[Any, ...], *arguments: Any) -> Any:
        """`key` tells apart what `program` compiles; it starts with words for the user, or None."""
        if key not in self._compiled:
            started = time.perf_counter()
            if key[0]:
                log.debug("Compiling %s", key[0])
            program.lower(*arguments).compile()
            self._compiled.add(key)
            self.compile_seconds += time.perf_counter() - started
        return program(*arguments)


def is_prefilled(sequences: Sequences) -> bool:
    return bool(sequences.status[0] != Status.PREFILLING)


def _bytes(arrays: Any) -> int:
    return sum(int(x.size) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def _memory(target: Target) -> int:
    """Of all the mesh's devices together."""
    statistics = target.mesh.local_devices[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return int(statistics["bytes_limit"] * target.mesh.size)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
