"""Makes a recording, and resumes one whose file holds some of the answers already."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.tree_choice import for_drafting
from ddtree_jax.engine.batches import request_key
from ddtree_jax.engine.generation import later_sample, requests_for
from ddtree_jax.engine.request import Job, Prompt, Request, prepare
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation import migrations
from ddtree_jax.evaluation.provenance import inputs_identity, models_identity
from ddtree_jax.evaluation.recorded.recording import RecordedAnswer, Recording, write_recording
from ddtree_jax.evaluation.recorded.states import answer, states_along
from ddtree_jax.evaluation.writers import reserved
from ddtree_jax.files.storage import local_path, unused_name
from ddtree_jax.files.tensors import Spool
from ddtree_jax.progress import log, progress
from ddtree_jax.targets.dated import at_time, time_for
from ddtree_jax.targets.target import Target

SAMPLING = (
    *("temperature", "top_k", "top_p", "seed", "sample"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)

# Beside the sampling settings, a request may set these, since none changes how a token is chosen.
_REPLAYABLE_FIELDS = (
    "prompt",
    "system",
    "thinking",
    "raw",
    "max_new_tokens",
    "stop",
    "stop_ids",
    "ignore_eos",
    "logprobs",
    "prompt_logprobs",
    "template_options",
    "continue_final_message",
)
_TEMPLATE_TIME = "the template's time"
_SECONDS_BETWEEN_SAVES = 120.0


def record(
    target: Target,
    drafter: Drafter,
    prompts: Iterable[Request | Prompt],
    *,
    path: str | Path | None = None,
    batch_size: int = 16,
    samples: int = 1,
    **settings: Any,
) -> Recording:
    """Has the target answer the prompts once, and runs the drafter at every token of the answers.

    Args:
        target, drafter, prompts, batch_size, samples, **settings: As for `generate`. Here every
            copy of a prompt or of a `Request` is another sample, with or without a seed.
        path: A file to keep the recording in. Answers that it already holds are reused.
    """
    drafter.config.check_target(target)
    file = local_path(path) if path else None
    seen = _last_change(file)
    kept = Recording.load(file) if file and seen else Recording(())
    began = (kept.models or {}).get(_TEMPLATE_TIME) or time_for(target)
    dated = at_time(target, began)
    jobs = _jobs(dated, requests_for(prompts, samples, **settings))
    if not jobs:
        raise InputError("there are no prompts to record; give at least one")
    kept = kept.for_models(target, drafter)
    drafter = migrations.drafter_as_stored(drafter, kept.models)
    known = _reusable_answers(kept, file, jobs)
    models = models_identity(target, drafter) | inputs_identity(target, drafter)
    models |= {_TEMPLATE_TIME: began} if began else {}
    if len(known) == len(jobs):
        return Recording(tuple(known.values()), models)

    answers: list[RecordedAnswer] = []
    missing = [job for number, job in enumerate(jobs) if number not in known]
    fresh = _record_answers(dated, drafter, missing, batch_size)
    due = time.monotonic() + _SECONDS_BETWEEN_SAVES
    with reserved(file) if file else contextlib.nullcontext():
        if jax.process_index() == 0 and _last_change(file) != seen:
            raise InputError(f"another run has just written {file}; run the command again")
        if file and len(known) < min(len(kept.takes), len(jobs)):
            _set_aside(file)
        with progress("Recording", len(jobs), len(known)) as show:
            for number in range(len(jobs)):
                answers.append(known[number] if number in known else next(fresh))
                if file and ((now := time.monotonic()) > due or len(answers) == len(jobs)):
                    write_recording(Recording(tuple(answers), models), file)
                    # A save rewrites the whole file, so saves get at most a tenth of the time.
                    due = now + max(_SECONDS_BETWEEN_SAVES, 10 * (time.monotonic() - now))
                show(max(len(answers), len(known)), "answers")
    return Recording(tuple(answers), models)


def _record_answers(
    target: Target, drafter: Drafter, jobs: Sequence[Job], batch_size: int
) -> Iterator[RecordedAnswer]:
    most = sum(job.limit for job in jobs) * drafter.depth
    if (size := most * target.config.hidden_size * target.dtype.itemsize / 1e9) > 1:
        log.info("The recording may take up to %.1f GB of temporary files", size)
    layers = drafter.config.feature_layers
    drafting, spool = for_drafting(target, drafter), Spool()
    replies = answer(target, [job.request for job in jobs], layers, batch_size)
    for job, reply in zip(jobs, replies, strict=True):
        key = request_key(job).tolist()
        recorded = RecordedAnswer(reply.prompt_ids, reply.token_ids, None, _settings(job), key)
        states = states_along(target, drafting, reply, layers, recorded.noise)
        yield recorded._replace(hidden=jax.tree.map(spool, states))


def _last_change(file: Path | None) -> int | None:
    return file.stat().st_mtime_ns if file and file.exists() else None


def _set_aside(file: Path) -> None:
    if jax.process_index() == 0:
        aside = file.rename(unused_name(file.with_name(f"{file.name}.earlier")))
        log.warning(
            "%s has answers with other prompt tokens, samples or stop tokens than today's, which "
            "are recorded again; the old file is now %s",
            *(file, aside),
        )


def _jobs(target: Target, requests: Sequence[Request]) -> list[Job]:
    """Prepares the requests. One that would repeat another's noise takes the next free sample."""
    jobs: list[Job] = []
    used: dict[Any, set[int]] = {}
    for request in requests:
        job, offset = _job(target, request), 0
        taken = used.setdefault((job.prompt_ids, request.seed, request.temperature), set())
        while request.temperature and request.sample + offset in taken:
            offset += 1
        taken.add(request.sample + offset)
        jobs.append(dataclasses.replace(job, request=later_sample(request, offset)))
    return jobs


def _job(target: Target, request: Request) -> Job:
    job = prepare(target, request)
    if request.lossy:
        raise InputError(
            "with an accept threshold the output depends on the tree, so it cannot be replayed; "
            "measure it with `ddtree eval`"
        )
    for field in dataclasses.fields(request):
        if (
            field.name not in SAMPLING + _REPLAYABLE_FIELDS
            and getattr(request, field.name) != field.default
        ):
            raise InputError(f"a request with {field.name} cannot be replayed; decode it live")
    return job


def _settings(job: Job) -> dict[str, Any]:
    ends = {"limit": job.limit, "stop_ids": list(job.stop_ids), "stop": list(job.stop_strings)}
    return {name: np.asarray(getattr(job.request, name)).item() for name in SAMPLING} | ends


def _reusable_answers(
    kept: Recording, file: Path | None, jobs: Sequence[Job]
) -> dict[int, RecordedAnswer]:
    """The stored answers that match today's jobs, by index. Other settings are refused."""
    excused = migrations.outdated_settings(kept.models)
    answers = {}
    for number, (recorded, job) in enumerate(zip(kept.takes, jobs, strict=False)):
        other = [
            key for key, value in _settings(job).items() if recorded.settings.get(key) != value
        ]
        other += ["prompt"] * (tuple(recorded.prompt_ids) != job.prompt_ids)
        if refused := [key for key in other if key not in excused]:
            raise InputError(
                f"answer {number + 1} in {file} was recorded with another {refused[0]}; "
                "restore that, or choose another file"
            )
        if not other:
            answers[number] = recorded
    return answers
