"""Self-tests of GPU kernels. A kernel is used only if it is right and, if timed, beats XLA.

The self-test runs in a process of its own, since a kernel that faults or hangs takes its whole CUDA
context with it. Its result is kept in the cache folder, unless a busy machine could explain it.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import pkgutil
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from ddtree_jax.files import cache_folder, write_atomically
from ddtree_jax.pallas import gpus

# Rounding to bfloat16 gives under 0.01; a wrong mask, layout or merge gives tenths.
MOST_ERROR = 0.03
_COMMAND = [sys.executable, "-m", "ddtree_jax.ops.self_tests"]
_SECONDS = 240
_NO_GPU = "the self-test's process found no GPU"
# The ways in which XLA, CUDA, cuBLAS, cuDNN, Python, C++ and the operating system report it.
_LACK_OF_RESOURCES = re.compile(
    r"RESOURCE_EXHAUSTED|out.of.memory|ALLOC(ATION)?_FAILED|failed to allocate|MemoryError"
    r"|bad_alloc|Cannot allocate memory|No space left|Resource temporarily unavailable"
    rf"|DEVICE_UNAVAILABLE|CUBLAS_STATUS_NOT_INITIALIZED|Unable to initialize backend|{_NO_GPU}",
    re.IGNORECASE,
)
# These come from outside, as from the out-of-memory killer. A fault gives SIGABRT or SIGSEGV.
_INTERRUPTIONS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_log = logging.getLogger("ddtree_jax")


class SelfTest(NamedTuple):
    """The self-test of one kernel.

    Attributes:
        subject: The kernel's name in a warning, such as "sm90 attention".
        function: The test's function, as `module:name`. It returns `error`, the worst relative
            error; `repeatable`, whether repeated calls gave equal bits; and, if it timed the
            kernel, `seconds` and `xla_seconds`, with a `baseline` if the latter is not XLA's.
        arguments: The function's arguments. They reach it through JSON, so tuples arrive as lists.
    """

    subject: str
    function: str
    arguments: tuple[Any, ...]


def passed_result(self_test: SelfTest, gpu: gpus.Gpu) -> dict[str, Any] | None:
    """The self-test's result, or None and one line of warning if the kernel did not pass."""
    path = _record_path(self_test, gpu)
    result = _remembered(path, self_test)
    if not (fault := fault_in(result)):
        return result
    again = "the next run tries it again" if "transient" in result else f"delete {path} to retry"
    say_once(f"the {self_test.subject} kernel {fault}, so it is not used ({again})")
    return None


def gpu_that_passes(self_test: SelfTest, mesh: Mesh | None = None) -> gpus.Gpu | None:
    """The GPU of a mesh, or else the current one, if the kernel passes its self-test there.

    A GPU that is absent, and only compiled for, needs no test.
    """
    device = gpus.current_device() if mesh is None else mesh.devices.flat[0]
    with jax.default_device(device):
        gpu = gpus.current_gpu()
    return gpu if gpu and (device not in jax.devices() or passed_result(self_test, gpu)) else None


@functools.cache
def say_once(message: str) -> None:
    _log.warning(message)


def _record_path(self_test: SelfTest, gpu: gpus.Gpu) -> Path:
    # The source stands for this package's version, and also covers an edited checkout.
    digest = hashlib.sha256(json.dumps([gpu, jax.__version__, self_test]).encode())
    package = Path(__file__).parents[1]
    for folder in (package / "pallas", package / "ops", package / "layers/weights"):
        for source in sorted(folder.rglob("*.py")):
            digest.update(source.read_bytes())
    name = self_test.subject.replace(" ", "-")
    return cache_folder() / "self_tests" / f"{name}-{digest.hexdigest()[:16]}.json"


@functools.cache
def _remembered(path: Path, self_test: SelfTest) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        result = json.loads(path.read_text())
        fault_in(result)  # A damaged record is measured again.
        return result
    _log.warning("checking and timing the %s kernel on this GPU, once", self_test.subject)
    result = run(self_test)
    if "transient" not in result:
        _write(path, result)
    return result


def remember(self_test: SelfTest, gpu: gpus.Gpu, result: dict[str, Any]) -> None:
    """Keeps a result of `run` for later processes, even one that a busy machine may explain."""
    _write(_record_path(self_test, gpu), result)


def _write(path: Path, result: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # An unwritable cache only costs another self-test.
        write_atomically(path, json.dumps(result))


def run(self_test: SelfTest) -> dict[str, Any]:
    device = jax.local_devices().index(gpus.current_device())
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # This process holds most of the memory.
    }
    if compiled := jax.config.values["jax_compilation_cache_dir"]:
        # Each kernel's self-test compiles the same XLA reference.
        environment["JAX_COMPILATION_CACHE_DIR"] = compiled
    try:
        done = subprocess.run(
            [*_COMMAND, json.dumps([device, self_test.function, self_test.arguments])],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return _transient(f"did not finish its self-test in {_SECONDS} seconds")
    except OSError as error:
        return _transient(f"could not start its self-test ({error.strerror})")
    if not done.returncode:
        return json.loads(done.stdout.splitlines()[-1])
    if -done.returncode in _INTERRUPTIONS:
        return _transient(f"had its self-test ended by {signal.Signals(-done.returncode).name}")
    if lack := _LACK_OF_RESOURCES.search(done.stderr):
        return _transient(f"lacked the resources for its self-test ({lack[0]})")
    return {"failure": f"failed with status {done.returncode}", "log": done.stderr[-8000:]}


def _transient(failure: str) -> dict[str, Any]:
    """A failure that says nothing about the kernel. It holds for this process alone."""
    return {"failure": failure, "transient": True}


def fault_in(result: dict[str, Any]) -> str | None:
    if "failure" in result:
        return result["failure"]
    if not result["error"] <= MOST_ERROR:
        return f"gave a wrong answer (relative error {result['error']:.2g})"
    if not result["repeatable"]:
        return "gave different results for the same input"
    if "seconds" in result and result["seconds"] > result["xla_seconds"]:
        ratio = result["seconds"] / result["xla_seconds"]
        return f"took {ratio:.2f} times as long as {result.get('baseline', 'XLA')}"
    return None


if __name__ == "__main__":
    device, function, arguments = json.loads(sys.argv[1])
    if gpus.current_gpu() is None:  # JAX falls back to the CPU if CUDA does not start.
        sys.exit(_NO_GPU)
    with jax.default_device(jax.local_devices()[device]):
        print(json.dumps(pkgutil.resolve_name(function)(*arguments)))
