"""From requests that have passed their checks to the rows of a `State`."""

import hashlib
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from ddtree_jax.decode.sampling import Sampling, Stages, candidates_for
from ddtree_jax.decode.state import State, allocate, capacity_for
from ddtree_jax.drafters import Drafter
from ddtree_jax.engine.request import MAX_STOP_IDS, Job, Prompt, Request, prepare
from ddtree_jax.errors import InputError
from ddtree_jax.ops.mesh import replicate
from ddtree_jax.targets.target import Target

_FLOATS = (
    *("temperature", "top_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("accept_threshold_single", "accept_threshold_acc"),
)

_allocate = jax.jit(allocate, static_argnames="kept_layers")


def new_state(
    target: Target, drafter: Drafter | None, requests: Sequence[Request | Prompt]
) -> State:
    """A batch with a row for each request, ready for `prefill`. Runs on the host."""
    jobs = [prepare(target, r if isinstance(r, Request) else Request(r)) for r in requests]
    if any(job.is_guided for job in jobs):
        raise InputError("a constraint or a limit on reasoning needs the host; use dd.Engine")
    return state_of(target, drafter, jobs, capacity_for(max(job.size for job in jobs)))


def state_of(
    target: Target,
    drafter: Drafter | None,
    jobs: Sequence[Job],
    capacity: int,
    kept_layers: tuple[int, ...] = (),
) -> State:
    placed = replicate((columns_of(jobs, capacity), sampling_of(jobs)), target.mesh)
    state: State = _allocate(target, drafter, *placed, kept_layers)
    return state


def columns_of(jobs: Sequence[Job], capacity: int) -> dict[str, np.ndarray]:
    def padded(lists: Sequence[Sequence[int]], width: int, fill: int) -> np.ndarray:
        table = np.full((len(lists), width), fill, np.int32)
        for row, ids in zip(table, lists, strict=True):
            row[: len(ids)] = ids
        return table

    return {
        "tokens": padded([job.prompt_ids for job in jobs], capacity, 0),
        "prompt_length": np.array([len(job.prompt_ids) for job in jobs], np.int32),
        "limit": np.array([job.limit for job in jobs], np.int32),
        "stop_ids": padded([job.stop_ids for job in jobs], MAX_STOP_IDS, -1),
    }


def sampling_of(jobs: Sequence[Job]) -> Sampling:
    requests = [job.request for job in jobs]
    columns = {name: np.array([getattr(r, name) for r in requests], np.float32) for name in _FLOATS}
    columns["key"] = np.stack([request_key(job) for job in jobs])
    columns["top_k"] = np.array([request.top_k for request in requests], np.int32)
    return Sampling(**columns, stages=stages_of(requests))  # type: ignore[arg-type]


def stages_of(requests: Iterable[Request]) -> Stages:
    requests = list(requests)
    filtering = [r for r in requests if r.temperature > 0 and (r.top_k > 0 or r.top_p < 1)]
    needs = [
        (
            r.temperature > 0,
            r.temperature > 0 and r.top_k > 0,
            r.temperature > 0 and r.top_p < 1,
            bool(r.repetition_penalty != 1 or r.frequency_penalty or r.presence_penalty),
            r.temperature > 0 and r.lossy,
        )
        for r in requests
    ]
    candidates = candidates_for(r.top_k for r in filtering)
    return Stages._make([*map(any, zip(*needs, strict=True)), candidates])


def request_key(job: Job) -> np.ndarray:
    numbers = (job.request.seed, job.request.sample, *job.prompt_ids)
    digest = hashlib.blake2b(" ".join(map(str, numbers)).encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u4")
