"""A GPU kernel's trial: it serves a card only once it has proved right there, and faster than XLA.

The trial runs in a process of its own, since a kernel that faults or hangs takes its whole CUDA
context with it. Its result is kept in the cache folder.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ddtree_jax.files import cache_folder, write_atomically
from ddtree_jax.pallas import cards

# Rounding to bfloat16 gives under 0.01; a wrong mask, layout or merge gives tenths.
MOST_ERROR = 0.03
_COMMAND = [sys.executable, "-m", "ddtree_jax.ops.guard"]
_SECONDS = 240
_log = logging.getLogger("ddtree_jax")


class Trial(NamedTuple):
    """
    Attributes:
        subject: As a warning names it: "sm90 attention".
        function: As `module:name`. It returns `error`, the worst relative error; `repeatable`,
            whether repeated calls gave equal bits; and, if it timed the kernel, `seconds` and
            `xla_seconds`.
        arguments: Of the function. They reach it through JSON, so tuples arrive as lists.
    """

    subject: str
    function: str
    arguments: tuple[Any, ...]


def passes(trial: Trial, card: cards.Card, instead: str = "using XLA") -> bool:
    """Runs the trial unless its result is known. A failure gets one line of warning."""
    path = _record_path(trial, card)
    fault = _fault(_remembered(path, trial))
    if fault:
        say_once(f"the {trial.subject} kernel {fault}; {instead} (delete {path} to try it again)")
    return not fault


@functools.cache
def say_once(message: str) -> None:
    _log.warning(message)


def _record_path(trial: Trial, card: cards.Card) -> Path:
    # The source stands for this package's version, and also covers an edited checkout.
    digest = hashlib.sha256(json.dumps([card, jax.__version__, trial]).encode())
    for source in sorted(Path(cards.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    name = trial.subject.replace(" ", "-")
    return cache_folder() / "trials" / f"{name}-{digest.hexdigest()[:16]}.json"


@functools.cache
def _remembered(path: Path, trial: Trial) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        result = json.loads(path.read_text())
        _fault(result)  # A damaged record is measured again.
        return result
    _log.warning("checking and timing the %s kernel on this card, once", trial.subject)
    result = _run(trial)
    with contextlib.suppress(OSError):  # An unwritable cache only costs the next run a trial.
        write_atomically(path, json.dumps(result))
    return result


def _run(trial: Trial) -> dict[str, Any]:
    device = jax.local_devices().index(cards.current_device())
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # This process holds most of the memory.
    }
    try:
        done = subprocess.run(
            [*_COMMAND, json.dumps([device, trial.function, trial.arguments])],
            env=environment,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"failure": f"did not finish its trial in {_SECONDS} seconds"}
    if done.returncode:
        return {"failure": f"failed with status {done.returncode}", "log": done.stderr[-8000:]}
    return json.loads(done.stdout.splitlines()[-1])


def _fault(result: dict[str, Any]) -> str | None:
    if "failure" in result:
        return result["failure"]
    if not result["error"] <= MOST_ERROR:
        return f"gave a wrong answer (relative error {result['error']:.2g})"
    if not result["repeatable"]:
        return "gave two answers to one question"
    if "seconds" in result and result["seconds"] > result["xla_seconds"]:
        return f"took {result['seconds'] / result['xla_seconds']:.2f} times as long as XLA"
    return None


if __name__ == "__main__":
    device, function, arguments = json.loads(sys.argv[1])
    with jax.default_device(jax.local_devices()[device]):
        print(json.dumps(pkgutil.resolve_name(function)(*arguments)))
