"""The jobs that time plain steps and rounds of a target with Qwen3-8B's sizes.

The weights are random, so a round commits one token; its time hardly depends on how many.
"""

import collections
import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

import ddtree_jax as dd
from ddtree_jax.drafters.tree_choice import for_drafting
from ddtree_jax.ops import append
from ddtree_jax.pallas.gpus import KERNELS
from eval.gpu import models
from eval.gpu.results import Record
from eval.gpu.timing import lowered, seconds_per_call
from eval.gpu.worker import Case, Measure, Setup, once

BUDGETS = (63, 15, 255)
_ROUNDS = 16  # in one call
_PROFILED_KERNELS = 20


class Loop(NamedTuple):
    """One compiled decode loop. A budget of 0 is plain decoding."""

    budget: int
    attention: str
    sampling: str = "greedy"
    shape: str = "best-first"
    exact_drafter: bool = False

    @property
    def name(self) -> str:
        return f"{f'budget {self.budget}' if self.budget else 'plain'}, {self.attention}"


def passed_attentions(setup: Setup) -> list[str]:
    """XLA's and the kernels that passed their probes, with the fastest on a tree first."""
    names = ["xla", *(name for name in KERNELS if name in setup.probes)]
    return sorted(names, key=lambda name: setup.probes.get(name, {}).get("seconds", math.inf))


def avoid_failed_append(setup: Setup) -> None:
    """Turns off the append kernel if its probe failed. Its self-test could hang for minutes."""
    if "append" not in setup.probes:
        append.kernel_serves = lambda *_: False


class Bench:
    """A random target and drafter, and one sequence with `context` tokens in their KV caches."""

    def __init__(self, setup: Setup, config: dict[str, Any], context: int) -> None:
        avoid_failed_append(setup)
        self._setup = setup
        self.context, self.rounds = (256, 1) if setup.rehearsal else (context, _ROUNDS)
        self.target, self.drafter = models.random_pair(models.TINY if setup.rehearsal else config)
        self._as_run = once(lambda: for_drafting(self.target, self.drafter))

    def _pair(self, loop: Loop) -> tuple[Any, Any]:
        target = self.target.replace(attention=loop.attention)
        if not loop.budget:
            return target, None
        return target, self.drafter if loop.exact_drafter else self._as_run()

    def lower(self, loop: Loop) -> Any:
        pair, shape = (
            self._pair(loop),
            models.shape_of(loop.shape, loop.budget) if loop.budget else None,
        )
        state = models.abstract_state(*pair, self.context, sampling=loop.sampling)
        rounds = functools.partial(dd.run, shape=shape, max_rounds=self.rounds)
        return lowered(rounds, *pair, state, donate_argnums=2)

    def start(self, loop: Loop) -> Any:
        """A fresh state for `loop`. The programs that make it are the same for every attention."""
        drafter = self.drafter if loop.budget else None
        return models.midway(self.target, drafter, self.context, sampling=loop.sampling)

    def caller(self, loop: Loop, program: Any) -> Callable[[], jax.Array]:
        """A function that runs more rounds, and returns whether the sequence is still running."""
        pair, state = self._pair(loop), self.start(loop)

        def call() -> jax.Array:
            nonlocal state
            state = program(*pair, state)
            return state.sequences.running

        return call

    def seconds(self, loop: Loop, program: Any) -> float:
        """The seconds that one round takes."""
        call, is_timed = self.caller(loop, program), self._setup.can_time(loop.attention)
        # With more calls, a fast model would reach `max_new_tokens`.
        seconds = seconds_per_call(call, most_queued=2) / self.rounds if is_timed else 0
        if not call().all():
            raise RuntimeError("the sequence ended, so its time would mean nothing")
        return seconds

    @property
    def least_bytes(self) -> int:
        """What a plain step must read: every weight but the embedding, and the live KV cache."""
        config = self.target.config
        weights = sum(x.nbytes for x in jax.tree.leaves(self.target))
        embedding = 2 * config.vocab_size * config.hidden_size
        kv_cache = 2 * 2 * config.depth * config.kv_heads * config.head_size * self.context
        return weights - embedding + kv_cache


def _launches(call: Callable[[], Any], rounds: int) -> Record:
    """Profiles a round: its number of kernel launches, and the times of its costliest kernels."""
    call()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    counts, seconds = collections.Counter[str](), collections.Counter[str]()
    for plane in (plane for plane in profile.planes if "GPU" in plane.name):
        for line in (line for line in plane.lines if line.name.startswith("Stream")):
            for event in line.events:
                name = event.name.rstrip("0123456789_")[:80]
                counts[name] += 1
                seconds[name] += event.duration_ns * 1e-9
    costliest = {
        name: {"launches": counts[name] / rounds, "seconds": total / rounds}
        for name, total in seconds.most_common(_PROFILED_KERNELS)
    }
    return {"launches": counts.total() / rounds, "costliest": costliest}


def _cases(setup: Setup, context: int, loops: list[Loop], profiled: list[Loop]) -> Iterator[Case]:
    bench = Bench(setup, models.QWEN3_8B, context)
    program = once(lambda loop: bench.lower(loop).compile())
    for loop in {bool(loop.budget): loop for loop in loops}.values():
        bench.start(loop)  # Compiles the small programs that make a state.

    def timed(loop: Loop) -> Measure:
        compiled = program(loop)
        record = {**loop._asdict(), "context": context, "least_bytes": bench.least_bytes}
        return lambda: record | {"seconds": bench.seconds(loop, compiled)}

    def profile(loop: Loop) -> Measure:
        compiled, record = program(loop), {**loop._asdict(), "context": context}
        return lambda: record | _launches(bench.caller(loop, compiled), bench.rounds)

    yield from (Case(loop.name, functools.partial(timed, loop)) for loop in loops)
    # These come last, since the profiler slows every later launch.
    yield from (Case(f"{x.name}, profiled", functools.partial(profile, x)) for x in profiled)


def greedy(setup: Setup, context: int) -> Iterator[Case]:
    """Greedy cases. A plain step is timed with every attention, to give the fastest baseline."""
    attentions = passed_attentions(setup)
    plain = [Loop(0, name) for name in attentions]
    trees = [Loop(budget, attentions[0]) for budget in BUDGETS[: 1 if setup.rehearsal else None]]
    return _cases(setup, context, plain + trees, profiled=[plain[0], trees[0]])


def sampled(setup: Setup, context: int) -> Iterator[Case]:
    attentions = passed_attentions(setup)
    loops = [*(Loop(0, name, "sampled") for name in attentions), Loop(63, attentions[0], "sampled")]
    return _cases(setup, context, loops, profiled=[])
