"""From requests that have passed their checks to the arrays of a batch."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ddtree_jax.decode.rules import Rule
from ddtree_jax.decode.sampling import Sampling, Stages, candidates_for
from ddtree_jax.decode.state import Sequences, State, Status, capacity_for, with_own_caches
from ddtree_jax.drafters import Drafter
from ddtree_jax.engine.request import MAX_BIASES, MAX_STOP_IDS, Job, Prompt, Request, prepare
from ddtree_jax.errors import InputError
from ddtree_jax.ops.mesh import replicate
from ddtree_jax.targets.target import Target

_FLOATS = (
    *("temperature", "top_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("accept_threshold_single", "accept_threshold_acc", "min_p"),
)

_with_own_caches = jax.jit(with_own_caches)


def new_state(
    target: Target,
    drafter: Drafter | None,
    requests: Sequence[Request | Prompt],
    rule: Rule | None = None,
) -> State:
    """A batch with a row for each request, ready for `prefill`. Runs on the host."""
    if isinstance(requests, str | Request):
        raise InputError("requests must be a list; put a single request in brackets")
    jobs = [prepare(target, r if isinstance(r, Request) else Request(r)) for r in requests]
    if not jobs:
        raise InputError("the list of requests is empty; give at least one")
    if any(job.is_guided for job in jobs):
        raise InputError("a constraint or a limit on reasoning needs the host; use dd.Engine")
    capacity = capacity_for(max(job.size for job in jobs))
    sequences = sequences_of(jobs, [job.prompt_ids for job in jobs], capacity, capacity)
    # With no stages, one program makes the caches for any settings.
    sampling = sampling_of(jobs)
    placed = replicate((sequences, sampling.replace(stages=Stages())), target.mesh)
    state: State = _with_own_caches(target, drafter, *placed)
    return state.replace(sampling=state.sampling.replace(stages=sampling.stages, rule=rule))


def padded(lists: Sequence[Any], width: int, fill: float) -> np.ndarray:
    table = np.full((len(lists), width), fill, np.float32 if isinstance(fill, float) else np.int32)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return table


def sequences_of(
    jobs: Sequence[Job], tokens: Sequence[Any], capacity: int, most_rounds: int
) -> Sequences:
    """Rows on the host that are about to prefill `tokens`, and have room to record some rounds."""
    rows = len(jobs)
    columns: dict[str, Any] = {
        "tokens": padded(tokens, capacity, 0),
        "length": np.zeros(rows, np.int32),
        "prompt_length": np.array([len(job.prompt_ids) for job in jobs], np.int32),
        "given": np.array(list(map(len, tokens)), np.int32),
        "limit": np.array([job.limit for job in jobs], np.int32),
        "stop_ids": padded([job.stop_ids for job in jobs], MAX_STOP_IDS, -1),
        "status": np.full(rows, Status.PREFILLING, np.int32),
        "rounds": np.zeros((rows, most_rounds), np.int32),
        "predicted": np.zeros((rows, most_rounds), np.float32),
        "verified": np.zeros((rows, most_rounds), np.int32),
        "round_count": np.zeros(rows, np.int32),
    }
    return Sequences(**columns)


def sampling_of(jobs: Sequence[Job]) -> Sampling:
    requests = [job.request for job in jobs]
    biases = [request.logit_bias or {} for request in requests]
    columns: dict[str, Any] = {
        **{name: np.array([getattr(r, name) for r in requests], np.float32) for name in _FLOATS},
        "key": np.stack([request_key(job) for job in jobs]),
        "top_k": np.array([max(request.top_k, 0) for request in requests], np.int32),
        "biased_ids": padded(list(map(list, biases)), MAX_BIASES, 0),
        "biases": padded([list(bias.values()) for bias in biases], MAX_BIASES, 0.0),
        "min_tokens": np.array([request.min_tokens for request in requests], np.int32),
        "late_ids": padded([job.late_ids for job in jobs], 2 * MAX_STOP_IDS, -1),
        "logprobs": np.array([request.logprobs is not None for request in requests]),
        "prompt_logprobs": np.array([request.prompt_logprobs is not None for request in requests]),
    }
    return Sampling(**columns, stages=stages_of(requests))


def stages_of(requests: Iterable[Request]) -> Stages:
    every = list(requests)
    sampled = [r for r in every if r.temperature > 0]
    return Stages(
        noise=bool(sampled),
        top_k=any(r.top_k > 0 for r in sampled),
        top_p=any(r.top_p < 1 for r in sampled),
        penalties=any(
            r.repetition_penalty != 1 or r.frequency_penalty or r.presence_penalty for r in every
        ),
        thresholds=any(r.lossy for r in sampled),
        min_p=any(r.min_p for r in sampled),
        biases=any(r.logit_bias or r.min_tokens for r in every),
        logprobs=any(r.logprobs is not None for r in every),
        prompt_logprobs=any(r.prompt_logprobs is not None for r in every),
        candidates=candidates_for(max(r.top_k, 0) for r in sampled if r.top_k > 0 or r.top_p < 1),
    )


def request_key(job: Job) -> np.ndarray:
    numbers = (job.request.seed, job.request.sample, *job.prompt_ids)
    digest = hashlib.blake2b(" ".join(map(str, numbers)).encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u4")
