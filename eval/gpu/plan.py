"""The jobs of `make gpu-check`, with the most valuable first."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddtree_jax.errors import InputError, did_you_mean
from eval.gpu.results import Results
from eval.gpu.runner import Job

_ONLY_BY_NAME = ("tune",)
_8B_GIGABYTES = 30  # 18.5 of weights, up to 5.5 of KV caches, and the autotuner's operands


def _job(name: str, function: str, gigabytes: float, **details: Any) -> Job:
    return Job(name, f"eval.gpu.jobs.{function}", gigabytes, **details)


def _answers_gigabytes(target: str | None, drafter: str | None) -> float:
    """The memory that the job `answers` needs for the target in both bfloat16 and float32.

    A target of unknown size gets the whole GPU.
    """
    if target is None:
        return 4
    sizes = [
        sum(file.stat().st_size for file in Path(folder).expanduser().glob("*.safetensors")) / 1e9
        for folder in (target, drafter or "bundled")
    ]
    return 3 + 4 * sizes[0] + sizes[1] if sizes[0] else math.inf


def all_jobs(kernels: Sequence[str], answers: dict[str, Any]) -> list[Job]:
    """Every job for a GPU with these attention kernels. `answers` holds that job's options."""
    attentions = ["xla", *kernels]
    models = {key: answers[key] for key in ("target", "drafter")}
    answers_gigabytes = _answers_gigabytes(**models)
    short = {"patience": 150}
    probes = [
        *(
            _job(f"probe/{name}", "probes:attention", 3, arguments={"name": name}, **short)
            for name in attentions
        ),
        _job("probe/append", "probes:append", 2, **short),
    ]

    after_probes = tuple(probe.name for probe in probes)
    self_tests = _job("self-tests", "self_tests:cases", 12, after=after_probes, patience=300)

    def probed(name: str, function: str, gigabytes: float, **arguments: Any) -> Job:
        """A job that waits for the probes, and is skipped if it names a kernel that failed."""
        needed = tuple(kernel for kernel in kernels if kernel == arguments.get("attention"))
        is_model = name.partition("/")[0] not in ("attention", "tune")
        after = after_probes + (self_tests.name,) * is_model
        return _job(name, function, gigabytes, arguments=arguments, after=after, kernels=needed)

    def for_each(
        names: Sequence[str], group: str, function: str, gigabytes: float, **arguments: Any
    ) -> list[Job]:
        return [
            probed(f"{group}/{name}", function, gigabytes, attention=name, **arguments)
            for name in names
        ]

    def in_torch(name: str, function: str, gigabytes: float, *packages: str, **given: Any) -> Job:
        details = {"packages": ("torch", *packages), "threads": 1, "uses_jax": False}
        return _job(name, function, gigabytes, arguments=given, **details)

    def matmuls(kind: str) -> Job:
        details = {"arguments": {"kind": kind}, "after": ("probe/matmul",), "threads": 4}
        return _job(f"matmuls/{kind}", "matmuls:cases", 16, **details)

    return [
        _job("machine", "machine:cases", 12),
        *probes,
        self_tests,
        *for_each(attentions, "answers", "answers:cases", answers_gigabytes, **answers),
        probed("round/8192", "round:greedy", _8B_GIGABYTES, context=8192),
        probed("round/512", "round:greedy", _8B_GIGABYTES, context=512),
        in_torch("dflash", "dflash_peer:cases", 28, "dflash"),
        *for_each(kernels, "tokens", "tokens:cases", 2),
        *for_each([*attentions, "cudnn"], "attention", "attention:cases", 8),
        in_torch("torch/flex", "torch_peers:cases", 3, peer="flex"),
        in_torch("torch/sdpa-cudnn", "torch_peers:cases", 3, peer="sdpa-cudnn"),
        in_torch("torch/sdpa", "torch_peers:cases", 3, peer="sdpa"),
        _job("probe/matmul", "probes:matmul", 2, **short),
        *map(matmuls, ("dense", "experts", "nvfp4", "8-bit")),
        probed("variants/Qwen3-8B", "variants:cases", _8B_GIGABYTES, model="Qwen3-8B"),
        probed("variants/SmolLM2-135M", "variants:cases", 3, model="SmolLM2-135M"),
        probed("variants/Qwen3.6", "variants:cases", 12, model="Qwen3.6, 8 layers"),
        *for_each(attentions, "tests", "suite:attention_tests", 8),
        _job("tests/matmul", "suite:matmul_tests", 8, after=("probe/matmul",)),
        _job("training", "training:cases", 52, patience=420),
        probed("round/sampled", "round:sampled", _8B_GIGABYTES, context=8192),
        probed("auto", "answers:choice_of_auto", answers_gigabytes, **models),
        _job("start", "start:cases", math.inf),
        *for_each(kernels, "tune", "attention:tune", 24),
    ]


def named(jobs: Sequence[Job], names: Sequence[str]) -> list[Job]:
    """The jobs with these job or group names. With no names, all but the opt-in jobs."""

    def group(job: Job) -> str:
        return job.name.partition("/")[0]

    known = [*dict.fromkeys(map(group, jobs)), *(job.name for job in jobs if "/" in job.name)]
    for name in names:
        if name not in known:
            raise InputError(f"there is no job {name!r} on this GPU; {did_you_mean(name, known)}")
    if not names:
        return [job for job in jobs if group(job) not in _ONLY_BY_NAME]
    return [job for job in jobs if job.name in names or group(job) in names]


def with_prerequisites(jobs: Sequence[Job], chosen: Sequence[Job], results: Results) -> list[Job]:
    """Adds the job `machine` and the probes that `chosen` needs, unless they have results."""
    needed = {"machine", *(name for job in chosen for name in job.after)}
    ended = {name for name, job in results.jobs.items() if job["ending"] in ("finished", "failed")}
    return [job for job in jobs if job in chosen or job.name in needed - ended]
