"""Messages for the engine's thread, and how long a step may keep them waiting."""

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
    """With `is_heard`, a message ends the step that is running, so steps can be longer."""

    def __init__(self, is_heard: bool) -> None:
        self._is_heard = is_heard
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def put(self, message: Message) -> None:
        if self._is_heard:
            interrupts.add(1)
        self._messages.put(message)

    def get(self) -> Message:
        message = self._messages.get()
        if self._is_heard:
            interrupts.add(-1)
        return message

    def await_lull(self) -> None:
        """Lets the rest of a burst arrive, so that its first prompt is not read in a pass alone."""
        for _ in range(_MOST_LULLS):
            waiting = self._messages.qsize()
            time.sleep(_LULL_SECONDS)
            if self._messages.qsize() == waiting:
                return

    def empty(self) -> bool:
        return self._messages.empty()

    def rounds(self, round_seconds: float) -> int:
        if not (self._is_heard and round_seconds):
            return STREAMING_ROUNDS
        return max(1, min(round(_SECONDS_BETWEEN_UPDATES / round_seconds), _MOST_ROUNDS))
