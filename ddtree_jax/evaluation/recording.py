"""A recording: answers of the target's, with the drafter's final states at every possible root."""

import dataclasses
import json
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, Float, Int
from safetensors import SafetensorError, safe_open

from ddtree_jax.decode.engine import Engine
from ddtree_jax.decode.generation import in_order, requests_for, updates
from ddtree_jax.decode.reply import Reply
from ddtree_jax.decode.request import Job, Prompt, Request, prepare
from ddtree_jax.decode.sampling import request_key
from ddtree_jax.decode.state import capacity_for
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation.identity import models_identity
from ddtree_jax.files import write_atomically
from ddtree_jax.models.drafter import Context, Drafter
from ddtree_jax.models.drafter_config import check_pair
from ddtree_jax.models.mesh import constrain
from ddtree_jax.models.target import Target
from ddtree_jax.progress import log, progress

RECORDING_VERSION = 1
SAMPLING = (
    *("temperature", "top_k", "top_p", "seed", "sample"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)

# These only decide the prompt, or where the answer ends.
_HARMLESS = ("prompt", "system", "thinking", "raw", "max_new_tokens", "stop", "stop_ids")
_BLOCKS = 32
_SECONDS_BETWEEN_SAVES = 120.0


class Take(NamedTuple):
    """One recorded answer. Every token of it but the last is an anchor: a round can start there.

    Attributes:
        hidden: The drafter's final states at each anchor.
        settings: Of its request: those in `SAMPLING`, the limit and the stops.
        key: Of its sampling noise.
    """

    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    hidden: Float[np.ndarray, "anchors slots hidden"]
    settings: Mapping[str, Any] = {}
    key: Sequence[int] = (0, 0)

    @property
    def temperature(self) -> float:
        return float(self.settings.get("temperature", 0))


@dataclasses.dataclass(frozen=True)
class Recording:
    """All that replay needs. `record` makes one.

    Attributes:
        models: Digests of the pair that it was made with; None if it need not be checked.
    """

    takes: tuple[Take, ...]
    models: Mapping[str, str] | None = None

    def __repr__(self) -> str:
        tokens = sum(len(take.token_ids) for take in self.takes)
        return f"Recording({len(self.takes)} answers, {tokens} tokens)"

    def check_models(self, target: Target, drafter: Drafter) -> None:
        if self.models is None:
            return
        for part, digest in models_identity(target, drafter).items():
            if self.models.get(part) != digest:
                raise InputError(
                    f"the recording was made with another {part} ({self.models.get(part)}, not "
                    f"{digest}); load the models as they were, or make a new recording"
                )

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Writes one safetensors file: a tensor for each answer, and the rest as JSON."""
        if Path(path).exists() and not overwrite:
            raise InputError(f"{path} exists already; choose another name, or pass overwrite=True")
        tensors = {str(n): np.ascontiguousarray(take.hidden) for n, take in enumerate(self.takes)}
        takes = [take._replace(hidden=np.empty(0))._asdict() for take in self.takes]
        content = json.dumps({"models": self.models, "takes": takes}, default=np.ndarray.tolist)
        metadata = {
            "ddtree_recording": str(RECORDING_VERSION),
            "content": content,
            "crc32": _crc32(content, tensors.values()),
        }
        write_atomically(Path(path), safetensors.numpy.save(tensors, metadata))

    @classmethod
    def load(cls, path: str | Path) -> "Recording":
        if not Path(path).is_file():
            raise InputError(f"there is no recording {path}; check the path, or give prompts")
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                _check_version(path, metadata.get("ddtree_recording"))
                content = json.loads(metadata["content"])
                states = [file.get_tensor(str(n)) for n in range(len(content["takes"]))]
            if _crc32(metadata["content"], states) != metadata["crc32"]:
                raise ValueError("its checksum is wrong")
            pairs = zip(content["takes"], states, strict=True)
            return cls(tuple(Take(**t | {"hidden": x}) for t, x in pairs), content["models"])
        except InputError:
            raise
        except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
            raise InputError(f"the recording {path} is damaged ({error}); make it again") from error


def _check_version(path: str | Path, version: str | None) -> None:
    if version is None:
        raise InputError(f"{path} is not a recording; check the path")
    if version != str(RECORDING_VERSION):
        raise InputError(
            f"{path} has recording format {version}, and this release reads {RECORDING_VERSION}; "
            "make it again, or upgrade ddtree-jax"
        )


def _crc32(content: str, tensors: Iterable[np.ndarray]) -> str:
    crc = zlib.crc32(content.encode())
    for tensor in tensors:
        crc = zlib.crc32(
            tensor.tobytes(), zlib.crc32(f"{tensor.dtype}{tensor.shape}".encode(), crc)
        )
    return str(crc)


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
        target, drafter, prompts, batch_size, samples, **settings: As for `generate`.
        path: Keeps the recording in this file. Answers that it holds already are not made again.
    """
    check_pair(drafter.config, target.config)
    jobs = [_job(target, request) for request in requests_for(prompts, samples, **settings)]
    if not jobs:
        raise InputError("there are no prompts to record; give at least one")
    models = models_identity(target, drafter)
    takes = _kept_takes(target, drafter, Path(path), jobs) if path else []
    missing, saved_at = jobs[len(takes) :], time.monotonic()
    if not missing:
        return Recording(tuple(takes), models)

    most = sum(job.limit for job in jobs) * (drafter.config.block_size - 1)
    if (size := most * target.config.hidden_size * target.dtype.itemsize / 1e9) > 1:
        log.info("The recording may take up to %.1f GB of memory", size)
    layers = drafter.config.feature_layers
    replies = answer(target, [job.request for job in missing], layers, batch_size)
    with progress("Recording", len(jobs), len(takes)) as show:
        for job, reply in zip(missing, replies, strict=True):
            assert reply.features is not None
            hidden = final_states(target, drafter, reply, reply.features)
            key = request_key(job).tolist()
            takes.append(Take(reply.prompt_ids, reply.token_ids, hidden, _settings(job), key))
            is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
            if path and (is_due or len(takes) == len(jobs)):
                Recording(tuple(takes), models).save(path, overwrite=True)
                saved_at = time.monotonic()
            show(len(takes), "answers")
    return Recording(tuple(takes), models)


def _job(target: Target, request: Request) -> Job:
    job = prepare(target, request)
    if request.lossy:
        raise InputError(
            "with an accept threshold the output depends on the tree, so it cannot be replayed; "
            "measure it with `ddtree eval`"
        )
    for field in dataclasses.fields(request):
        if field.name not in SAMPLING + _HARMLESS and getattr(request, field.name) != field.default:
            raise InputError(f"a request with {field.name} cannot be replayed; decode it live")
    return job


def _settings(job: Job) -> dict[str, Any]:
    ends = {"limit": job.limit, "stop_ids": list(job.stop_ids), "stop": list(job.stop_strings)}
    return {name: np.asarray(getattr(job.request, name)).item() for name in SAMPLING} | ends


def _kept_takes(target: Target, drafter: Drafter, path: Path, jobs: Sequence[Job]) -> list[Take]:
    if not path.exists():
        return []
    kept = Recording.load(path)
    kept.check_models(target, drafter)
    for number, (take, job) in enumerate(zip(kept.takes, jobs, strict=False), 1):
        other = [key for key, value in _settings(job).items() if take.settings.get(key) != value]
        if other or tuple(take.prompt_ids) != job.prompt_ids:
            raise InputError(
                f"answer {number} in {path} was recorded with another {(*other, 'prompt')[0]}; "
                "restore that, or choose another file"
            )
    return list(kept.takes[: len(jobs)])


def answer(
    target: Target, requests: Sequence[Request], layers: Sequence[int], batch_size: int
) -> Iterator[Reply]:
    """By plain decoding, with the features of `layers`."""
    engine = Engine(target, batch_size=batch_size, keep_features=layers)
    for number, reply in enumerate(in_order(updates(engine, requests)), 1):
        if reply.error:
            raise InputError(f"prompt {number} failed: {reply.error}")
        yield reply


@jax.jit
def _encode(drafter: Drafter, features: Float[Array, "tokens layers hidden"]) -> Context:
    return drafter.encode(features[None], jnp.arange(len(features))[None])


@jax.jit
def _blocks(
    target: Target,
    drafter: Drafter,
    context: Context,
    roots: Int[Array, " blocks"],
    anchors: Int[Array, " blocks"],
) -> Float[Array, "blocks slots hidden"]:
    hidden = drafter(target, context, roots[None], anchors[None], 0 * anchors[None])
    return constrain(hidden[0], target.mesh)


def final_states(
    target: Target,
    drafter: Drafter,
    reply: Reply,
    features: Float[np.ndarray, "tokens layers hidden"],
) -> Float[np.ndarray, "anchors slots hidden"]:
    """What the drafter makes of each token of an answer but the last, as a root."""
    tokens, first = np.array(reply.prompt_ids + reply.token_ids, np.int32), len(reply.prompt_ids)
    padding = [(0, capacity_for(len(tokens)) - len(features)), (0, 0), (0, 0)]
    context = _encode(drafter, np.pad(features, padding))
    parts = []
    for start in range(first, max(len(tokens) - 1, first + 1), _BLOCKS):
        anchors = np.minimum(start + np.arange(_BLOCKS, dtype=np.int32), len(tokens) - 1)
        parts.append(_blocks(target, drafter, context, tokens[anchors], anchors))
    return np.concatenate(parts)[: len(reply.token_ids) - 1]
