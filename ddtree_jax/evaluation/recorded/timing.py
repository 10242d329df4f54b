"""Times whole rounds, as an engine runs them on some of a recording's answers."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from ddtree_jax.drafters import Drafter
from ddtree_jax.engine.engine import Engine
from ddtree_jax.engine.generation import unhurried_rounds
from ddtree_jax.engine.policies import FixedBudget, Sized
from ddtree_jax.engine.request import Request
from ddtree_jax.evaluation.recorded.recorder import SAMPLING
from ddtree_jax.evaluation.recorded.recording import RecordedAnswer
from ddtree_jax.progress import progress
from ddtree_jax.targets.room import free_bytes
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Shape

_SECONDS, _LEAST_STEPS, _MOST_STEPS = 2.0, 3, 24  # for each setting
_MOST_TOKENS = 128  # of one answer, so that a timing covers several

Method = tuple[Drafter, Shape, int | Sized]


class _Stopwatch:
    """Keeps an engine's batch full, and adds up the time of its rounds."""

    def __init__(self, engine: Engine, requests: Sequence[Request], batch_size: int) -> None:
        self._engine, self._requests, self._rows = engine, itertools.cycle(requests), batch_size
        self.seconds, self.rounds, self.steps = 0.0, 0.0, 0
        self.step()  # It compiles, and so must come before the turns.
        self.seconds, self.rounds, self.steps = 0.0, 0.0, 0

    def step(self) -> None:
        engine, seconds, has_compiled = self._engine, 0.0, False
        while has_compiled or not seconds:  # A program's first call is slow.
            while engine.unfinished < 2 * self._rows:
                engine.submit(next(self._requests))
            before, compiled = engine.decode_seconds, engine.compile_seconds
            engine.step(unhurried_rounds(engine))
            seconds = engine.decode_seconds - before
            has_compiled = engine.compile_seconds != compiled
        self.seconds += seconds
        self.rounds += seconds / engine.round_seconds
        self.steps += 1

    @property
    def has_enough(self) -> bool:
        return self.steps >= (_LEAST_STEPS if self.seconds >= _SECONDS else _MOST_STEPS)


def time_rounds(
    target: Target,
    answers: Sequence[RecordedAnswer],
    methods: Sequence[Method],
    batch_size: int,
    attention: str,
) -> tuple[float, list[float]]:
    """The seconds of a plain step, and of a round of each method.

    A machine's speed drifts, and not by the same factor for arithmetic as for memory. So as many
    engines as fit in half the free memory take turns, each group with one that decodes plainly.
    """
    requests = [_middle_of(answer) for answer in answers if answer.anchors]
    options: dict[str, Any] = {"batch_size": batch_size, "attention": attention}

    def stopwatch(drafter: Drafter | None = None, **method: Any) -> _Stopwatch:
        engine = Engine(target, drafter, prefix_cache_bytes=0, **method, **options)
        return _Stopwatch(engine, requests, batch_size)

    plain_steps: list[float] = []
    ratios: list[float] = []
    with progress("Timing rounds", 2 * len(methods)) as show:
        while not plain_steps or len(ratios) < len(methods):
            group = [stopwatch()]
            floor = free_bytes(target.mesh) / 2
            for drafter, shape, budget in methods[len(ratios) :]:
                show(2 * len(ratios) + len(group) - 1, shape.name)
                policy = budget if isinstance(budget, Sized) else FixedBudget(budget)
                group.append(stopwatch(drafter, tree=shape, policy=policy))
                if free_bytes(target.mesh) < floor:
                    break
            while unfinished := [watch for watch in group if not watch.has_enough]:
                show(2 * (len(ratios) + len(group) - 1) - min(len(unfinished), len(group) - 1), "")
                min(unfinished, key=lambda watch: watch.seconds).step()
            plain, *others = (watch.seconds / watch.rounds for watch in group)
            plain_steps.append(plain)
            ratios += [seconds / plain for seconds in others]
            group.clear()
    step = statistics.mean(plain_steps)
    return step, [ratio * step for ratio in ratios]


def _middle_of(answer: RecordedAnswer) -> Request:
    """A request that decodes the middle of an answer, where its context has the mean length."""
    tokens = min(len(answer.token_ids), _MOST_TOKENS)
    prompt = [*answer.prompt_ids, *answer.token_ids[: (len(answer.token_ids) - tokens) // 2]]
    sampling = {name: answer.settings[name] for name in SAMPLING if name in answer.settings}
    return Request(prompt, max_new_tokens=tokens, ignore_eos=True, **sampling)
