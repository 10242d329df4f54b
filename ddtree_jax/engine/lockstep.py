"""Plain decoding of very many short answers, in batches whose rows start and end together.

The scheduler follows each row on the host, and compiles again for each number of rows. With
thousands of rows of a small model on a GPU, both should cost more than these idle rows.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from ddtree_jax.decode import loop
from ddtree_jax.decode.sampling import Sampling
from ddtree_jax.decode.state import Sequences, State, Status, allocate
from ddtree_jax.engine.in_flight import NOT_FINITE
from ddtree_jax.engine.request import Job, Request, prepare
from ddtree_jax.engine.rows import columns_of, sampling_of
from ddtree_jax.engine.scheduler import check_batch_size, resolve_attention
from ddtree_jax.errors import InputError
from ddtree_jax.ops.mesh import replicate
from ddtree_jax.targets.target import Target

# So many batches are sorted by length together, so that each needs a cache no longer than its own.
_BATCHES_IN_A_WINDOW = 8
_LENGTH_STEP = 64
_COMPILERS = 8

Answered = tuple[np.ndarray, np.ndarray]
"""The ids of a prompt and of its answer."""


@jax.jit
def _start(target: Target, columns: dict[str, Any], sampling: Sampling) -> State:
    state = allocate(target, None, columns, sampling, ())
    return loop.prefill(target, None, state, chunk_size=_LENGTH_STEP)


def _run(target: Target, state: State) -> State:
    return loop.run(target, None, state, None)


_finish = jax.jit(_run, donate_argnames="state")


def in_lockstep(
    target: Target, requests: Iterable[Request], batch_size: int, attention: str = "auto"
) -> Iterator[Answered]:
    """In the order given. The device works on one window while the host prepares the next."""
    check_batch_size(batch_size)
    target = target.replace(attention=resolve_attention(attention, target, None, None))
    jobs = (_plain_job(target, request) for request in requests)
    with ThreadPoolExecutor(_COMPILERS) as compilers, ThreadPoolExecutor(1) as device:
        batches = _Batches(target, compilers, device)
        earlier: Iterable[Answered] = ()
        try:
            while window := list(itertools.islice(jobs, _BATCHES_IN_A_WINDOW * batch_size)):
                batches.rows = batches.rows or min(batch_size, len(window))
                submitted = batches.submit(window)
                yield from earlier
                earlier = submitted
            yield from earlier
        finally:
            device.shutdown(cancel_futures=True)


def _plain_job(target: Target, request: Request) -> Job:
    job = prepare(target, request)
    if job.is_guided or job.stop_strings:
        raise InputError("a constraint or a stop string needs the host; use dd.Engine")
    return job


class _Batches:
    """All have the same `rows`. Programs compile side by side, as soon as a batch needs them."""

    def __init__(
        self, target: Target, compilers: ThreadPoolExecutor, device: ThreadPoolExecutor
    ) -> None:
        self.rows = 0
        self._target, self._compilers, self._device = target, compilers, device
        self._programs: dict[Any, list[Future[Any]]] = {}

    def submit(self, jobs: Sequence[Job]) -> Iterator[Answered]:
        order = np.argsort([job.size for job in jobs], kind="stable")
        batches = [
            self._device.submit(self._decoder([jobs[n] for n in order[first : first + self.rows]]))
            for first in range(0, len(jobs), self.rows)
        ]
        places = (divmod(place, self.rows) for place in np.argsort(order).tolist())
        return (_answered(batches[batch].result(), row) for batch, row in places)

    def _decoder(self, jobs: list[Job]) -> Callable[[], Sequences]:
        jobs = jobs + jobs[:1] * (self.rows - len(jobs))
        size = max(job.size for job in jobs)
        capacity, sampling = size + -size % _LENGTH_STEP, sampling_of(jobs)
        inputs = (
            self._target,
            *replicate((columns_of(jobs, capacity), sampling), self._target.mesh),
        )
        if (key := (capacity, sampling.stages)) not in self._programs:
            starting = _start.lower(*inputs)
            self._programs[key] = [self._compilers.submit(starting.compile)]
            finishing = _finish.lower(self._target, starting.out_info)
            self._programs[key].append(self._compilers.submit(finishing.compile))

        def decode() -> Sequences:
            start, finish = (program.result() for program in self._programs[key])
            sequences: Sequences = jax.device_get(finish(self._target, start(*inputs)).sequences)
            if (sequences.status == Status.NOT_FINITE).any():
                raise InputError(NOT_FINITE)
            return sequences

        return decode


def _answered(sequences: Sequences, row: int) -> Answered:
    tokens, first = np.asarray(sequences.tokens)[row], sequences.prompt_length[row]
    return tokens[:first], tokens[first : sequences.length[row] + 1]
