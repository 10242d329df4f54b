"""The queue of messages for the engine's thread, and how many rounds a step may run."""

import queue
import time
from typing import Generic, TypeVar

from ddtree_jax.cpu import interrupts
from ddtree_jax.engine.generation import STREAMING_ROUNDS

Message = TypeVar("Message")

_SECONDS_BETWEEN_UPDATES = 0.1
_MOST_ROUNDS = 8
_LULL_SECONDS, _MOST_LULLS = 0.003, 8


class Inbox(Generic[Message]):
    """A message queue that can interrupt the engine.

    If steps are `interruptible`, a new message ends the running step, so steps can be longer.
    """

    def __init__(self, interruptible: bool) -> None:
        self._interruptible = interruptible
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def put(self, message: Message) -> None:
        if self._interruptible:
            interrupts.add(1)
        self._messages.put(message)

    def get(self) -> Message:
        message = self._messages.get()
        if self._interruptible:
            interrupts.add(-1)
        return message

    def await_lull(self) -> None:
        """Waits briefly for the rest of a burst, so that its prompts are prefilled together."""
        for _ in range(_MOST_LULLS):
            waiting = self._messages.qsize()
            time.sleep(_LULL_SECONDS)
            if self._messages.qsize() == waiting:
                return

    def stays_empty(self, seconds: float) -> bool:
        """Waits for up to so long, and returns whether no message came."""
        end = time.monotonic() + seconds
        while self.empty() and time.monotonic() < end:
            time.sleep(_LULL_SECONDS)
        return self.empty()

    def empty(self) -> bool:
        return self._messages.empty()

    def rounds(self, round_seconds: float) -> int:
        """The most rounds that the next step may run, given the duration of one round."""
        if not (self._interruptible and round_seconds):
            return STREAMING_ROUNDS
        return max(1, min(round(_SECONDS_BETWEEN_UPDATES / round_seconds), _MOST_ROUNDS))
