"""What `auto` means on a GPU: a kernel that has proved correct there, and faster than XLA."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from ddtree_jax.errors import InputError
from ddtree_jax.files import cache_folder, write_atomically
from ddtree_jax.ops.attention.measure import MOST_ERROR
from ddtree_jax.pallas import tiling
from ddtree_jax.pallas.cards import KERNELS, Card, current_device, require_support
from ddtree_jax.pallas.tiling import Sizes, ceil_div

_TRIAL_COMMAND = [sys.executable, "-m", "ddtree_jax.ops.attention.trial"]
_TRIAL_SECONDS = 240
_log = logging.getLogger("ddtree_jax")


def choose_for_card(
    card: Card, heads: Sequence[tuple[int, int, int]], nodes: int, dtype: str
) -> str:
    """The first kernel that passes its trial, else `xla`. Says why any was passed over."""
    kernels = [kernel for kernel, majors in KERNELS.items() if card.major in majors]
    if not kernels:
        _say_once(f"no attention kernel runs on the {card.name}; using XLA")
    for kernel in kernels:
        try:
            require_support(kernel, card, max(size for *_, size in heads), dtype)
        except InputError as refusal:
            _say_once(f"using XLA: {refusal}")
            break
        shapes = _trial_shapes(heads, nodes)
        path = _record_path(card, kernel, shapes, dtype)
        fault = _fault(_remembered_trial(path, kernel, shapes, dtype))
        if fault is None:
            return kernel
        instead = "using XLA" if kernel == kernels[-1] else "trying the next"
        _say_once(f"the {kernel} kernel {fault}; {instead} (delete {path} to try it again)")
    return "xla"


def _trial_shapes(heads: Sequence[tuple[int, int, int]], nodes: int) -> tuple[Sizes, ...]:
    """The target's tree pass, which is timed; then every tiling that the models can meet."""
    # One more than a power of two, so that nearby budgets share a trial.
    nodes = 1 if nodes == 1 else 1 + (1 << max(nodes - 2, 7).bit_length())
    (query_heads, kv_heads, size), *_ = heads
    shapes = [Sizes(1, query_heads, kv_heads, nodes, 4096, size)]
    for query_heads, kv_heads, size in dict.fromkeys(map(tuple, heads)):
        for few_or_many in (1, ceil_div(512 * kv_heads, query_heads)):
            shapes.append(Sizes(2, query_heads, kv_heads, few_or_many, 1024, size, window=700))
    return tuple(shapes)


def _record_path(card: Card, kernel: str, shapes: Sequence[Sizes], dtype: str) -> Path:
    # The source stands for this package's version, and also covers an edited checkout.
    digest = hashlib.sha256(json.dumps([card, jax.__version__, shapes, dtype]).encode())
    for source in sorted(Path(tiling.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return cache_folder() / "attention" / f"{kernel}-{digest.hexdigest()[:16]}.json"


@functools.cache
def _remembered_trial(
    path: Path, kernel: str, shapes: tuple[Sizes, ...], dtype: str
) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        result = json.loads(path.read_text())
        _fault(result)  # A damaged record is measured again.
        return result
    _log.warning("checking and timing the %s attention kernel on this card, once", kernel)
    result = _run_trial(kernel, shapes, dtype)
    with contextlib.suppress(OSError):  # An unwritable cache only costs the next run a trial.
        write_atomically(path, json.dumps(result))
    return result


def _run_trial(kernel: str, shapes: Sequence[Sizes], dtype: str) -> dict[str, Any]:
    """In another process: a kernel that faults or hangs takes its whole CUDA context with it."""
    request = json.dumps([jax.local_devices().index(current_device()), kernel, shapes, dtype])
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # This process holds most of the memory.
    }
    try:
        trial = subprocess.run(
            [*_TRIAL_COMMAND, request],
            env=environment,
            capture_output=True,
            text=True,
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"failure": f"did not finish its trial in {_TRIAL_SECONDS} seconds"}
    if trial.returncode:
        return {"failure": f"failed with status {trial.returncode}", "log": trial.stderr[-8000:]}
    return json.loads(trial.stdout.splitlines()[-1])


def _fault(result: dict[str, Any]) -> str | None:
    if "failure" in result:
        return result["failure"]
    if not result["error"] <= MOST_ERROR:
        return f"gave a wrong answer (relative error {result['error']:.2g})"
    if result["seconds"] > result["xla_seconds"]:
        return f"took {result['seconds'] / result['xla_seconds']:.2f} times as long as XLA"
    return None


@functools.cache
def _say_once(message: str) -> None:
    _log.warning(message)
