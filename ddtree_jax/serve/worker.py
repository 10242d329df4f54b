"""The one thread that calls the engine. It never waits for a client."""

import asyncio
import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from ddtree_jax.engine.engine import Engine
from ddtree_jax.engine.reply import Update
from ddtree_jax.engine.request import Job
from ddtree_jax.progress import log
from ddtree_jax.serve.errors import ApiError, refusal
from ddtree_jax.serve.inbox import Inbox
from ddtree_jax.serve.metrics import Clock, Metrics

# A client that sends its requests one after another should not meet a step of training.
_IDLE_SECONDS = 0.25

ChoiceUpdate = tuple[int, Update | None]
"""A choice's index and its update. The update is None if the engine has failed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Order:
    """The jobs of one HTTP request, and the queue of their updates.

    Their `max_new_tokens` bounds what the queue can hold for a slow client.
    """

    jobs: Sequence[Job]
    clocks: Sequence[Clock]
    updates: asyncio.Queue[ChoiceUpdate] = dataclasses.field(default_factory=asyncio.Queue)


class Worker:
    """Runs the engine in its own thread.

    Call its public methods only from the event loop, which also keeps all the counts.

    Args:
        engine: The engine to run. The caller may warm it up before `start`.
        new_engine: Makes a replacement engine if a step raises.
        room: The most unfinished requests, and also the most choices that they may have in total
            beyond one each. The two are counted apart, so that requests with a large `n` cannot
            lock out the others.
        interrupts: Whether the engine's steps can be interrupted.
    """

    def __init__(
        self,
        engine: Engine,
        new_engine: Callable[[], Engine],
        room: int,
        metrics: Metrics,
        interrupts: bool,
    ) -> None:
        self._engine: Engine | None = engine
        self._new_engine, self._room, self._metrics = new_engine, room, metrics
        self._preparing = 0
        self._unfinished: dict[Order, int] = {}  # the number of its unfinished choices
        self._inbox = Inbox[tuple[Literal["submit", "cancel"], Order] | None](interrupts)
        self._owners: dict[int, tuple[Order, int]] = {}  # by ticket
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        metrics.compiling.set_function(lambda: getattr(self._engine, "compile_seconds", 0.0))

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """Stops the thread, after waiting for the running step."""
        self._inbox.put(None)
        self._thread.join()

    def check_choices(self, count: int) -> None:
        """Refuses a request with more choices than even an empty queue could take."""
        if count > self._room:
            raise refusal(f"the request asks for {count} answers; ask for at most {self._room}")

    @contextlib.contextmanager
    def place_for_request(self) -> Iterator[None]:
        """Holds a place in the queue while a request is being prepared."""
        if self._preparing + len(self._unfinished) >= self._room:
            raise _queue_full()
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def submit(self, jobs: Sequence[Job], arrival: float) -> Order:
        further_choices = sum(self._unfinished.values()) - len(self._unfinished)
        if further_choices + len(jobs) - 1 > self._room:
            raise _queue_full()
        order = Order(jobs, [self._metrics.arrived(arrival) for _ in jobs])
        self._unfinished[order] = len(jobs)
        self._inbox.put(("submit", order))
        return order

    def cancel(self, order: Order) -> None:
        """Cancels a request. Each of its unfinished choices then gets a last update."""
        self._inbox.put(("cancel", order))

    def _deliver(self, deliveries: Sequence[tuple[Order, int, Update | None]]) -> None:
        for order, index, update in deliveries:
            self._unfinished[order] -= update is None or update.reply is not None
            if not self._unfinished[order]:
                del self._unfinished[order]
            if update is None:
                self._metrics.ended(order.clocks[index], "error")
            else:
                self._metrics.observe(order.clocks[index], update)
            order.updates.put_nowait((index, update))

    def _work(self) -> None:
        while True:
            while not self._owners or not self._inbox.empty():
                self._learn_while_idle()
                match self._inbox.get():
                    case None:
                        if self._engine:
                            self._engine.finish_learning()
                        return
                    case ("submit", order):
                        if not self._owners:
                            self._inbox.await_lull()
                        self._submit(order)
                    case ("cancel", order):
                        self._cancel(order)
            self._step()

    def _learn_while_idle(self) -> None:
        """Lets a learning engine train until a message comes, once it has been idle for a while."""
        try:
            if self._engine and self._engine.learns and self._inbox.stays_empty(_IDLE_SECONDS):
                while self._inbox.empty() and self._engine.learn_step():
                    pass
        except Exception:
            self._give_up()

    def _submit(self, order: Order) -> None:
        for index, job in enumerate(order.jobs):
            try:
                self._engine = self._engine or self._new_engine()
                self._owners[self._engine.submit(job)] = (order, index)
            except Exception:
                self._fail([(order, index)])

    def _cancel(self, order: Order) -> None:
        try:
            for ticket, (owner, _) in self._owners.items():
                if owner is order and self._engine:
                    self._engine.cancel(ticket)
        except Exception:
            self._give_up()

    def _step(self) -> None:
        assert self._engine
        try:
            updates = self._engine.step(self._inbox.rounds(self._engine.round_seconds))
        except Exception:
            self._give_up()
            return
        deliveries = [(*self._owners[update.ticket], update) for update in updates]
        for update in updates:
            if update.reply:
                del self._owners[update.ticket]
        self._loop.call_soon_threadsafe(self._deliver, deliveries)

    def _give_up(self) -> None:
        """Fails every request and drops the engine, whose donated buffers may now be invalid."""
        self._fail(list(self._owners.values()))
        self._owners, self._engine = {}, None

    def _fail(self, choices: Sequence[tuple[Order, int]]) -> None:
        log.error("the engine failed %d answer(s):\n%s", len(choices), traceback.format_exc())
        self._loop.call_soon_threadsafe(self._deliver, [(*choice, None) for choice in choices])


def _queue_full() -> ApiError:
    return ApiError(429, "the queue is full; try again soon", "rate_limit_exceeded")
