"""A time limit for a run, which then answers fewer prompts and hurries its schedule."""

import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self, TypeVar

import jax
import numpy as np
import optax

from ddtree_jax.errors import InputError

Item = TypeVar("Item")

_ANSWERING_SHARE, _WANTED_SHARE, _GRACE_SHARE = 0.4, 0.2, 0.05


@dataclasses.dataclass(frozen=True)
class Deadline:
    """The times, on the monotonic clock, at which answering, training and the run must end."""

    answers: float = math.inf
    steps: float = math.inf
    end: float = math.inf
    seconds: float = math.inf

    @classmethod
    def after(cls, minutes: float | None) -> Self:
        if minutes is None:
            return cls()
        if not minutes > 0:
            raise InputError(f"minutes cannot be {minutes}; use a number above 0")
        if jax.process_count() > 1:
            raise InputError("several hosts would not agree on the time; give steps, not minutes")
        now, seconds = time.monotonic(), 60 * minutes
        return cls(now + seconds * _ANSWERING_SHARE, now + seconds, now + seconds, seconds)

    def leaving(self, needed: float, wanted: float) -> Self:
        """Ends the steps in time for some later work, and for more if that takes only a little."""
        spare = needed + wanted * (wanted < _WANTED_SHARE * self.seconds)
        return dataclasses.replace(self, steps=self.end - spare)

    def has_time_for(self, seconds: float) -> bool:
        return time.monotonic() + seconds < self.end + _GRACE_SHARE * self.seconds

    def while_answering(self, items: Iterable[Item], at_least: int) -> Iterator[Item]:
        """Yields the first `at_least` items, and then more until the time for answering ends."""
        items = iter(items)
        yield from itertools.islice(items, at_least)
        yield from itertools.takewhile(lambda _: time.monotonic() < self.answers, items)


NO_DEADLINE = Deadline()


class Pace:
    """Tracks the position in the learning rate's schedule, and skips ahead if time is short.

    Args:
        position: How many of the schedule's `steps` are done.
        untimed: How many first steps are left out of the timing, since they compile.
    """

    def __init__(self, position: int, steps: int, deadline: Deadline, untimed: int) -> None:
        self.position, self._steps, self._end = position, steps, deadline.steps
        self._untimed, self._started = untimed, (position, 0.0)
        self._first, self._taken = position, 0

    @property
    def steps_left(self) -> int:
        """How many more steps it will take, if they skip as much as those so far."""
        stride = (self.position - self._first) / self._taken if self._taken else 1
        return math.ceil((self._steps - self.position) / stride)

    @property
    def has_ended(self) -> bool:
        return self.position >= self._steps

    def advance(self, state: optax.OptState) -> optax.OptState:
        """Counts one step, and returns the optimiser's state to take it from."""
        now, self._taken = time.monotonic(), self._taken + 1
        if self._taken <= self._untimed + 1:
            self._started = (self.position, now)
        first, then = self._started
        share = (now - then) / (self._end - then) if now < self._end else 1
        due = min(first + int(share * (self._steps - first)), self._steps - 1)
        is_late, self.position = due > self.position, max(due, self.position) + 1
        return _at_position(state, due) if is_late else state


def _is_schedule(node: Any) -> bool:
    return isinstance(node, optax.ScaleByScheduleState)


def position_of(state: optax.OptState) -> int:
    """The optimiser's position in its schedule. Steps that were not finite do not count."""
    nodes = jax.tree.leaves(state, is_leaf=_is_schedule)
    return int(next(filter(_is_schedule, nodes)).count)


def _at_position(state: optax.OptState, position: int) -> optax.OptState:
    def moved(node: Any) -> Any:
        if not _is_schedule(node):
            return node
        return node._replace(count=jax.device_put(np.int32(position), node.count.sharding))

    return jax.tree.map(moved, state, is_leaf=_is_schedule)
