"""Self-tests of GPU kernels. A kernel is used only if it is right and, if timed, beats XLA.

The self-test runs in a process of its own, since a kernel that faults or hangs takes its whole CUDA
context with it. Its result is kept in the cache folder, unless a busy machine could explain it.

Most of a self-test is compilation, so several run side by side. Each holds a shared lock, and
trades it for an exclusive one before it times anything.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from ddtree_jax.files import cache_folder, write_atomically
from ddtree_jax.pallas import gpus
from ddtree_jax.progress import log

# Rounding to bfloat16 gives under 0.01; a wrong mask, layout or merge gives tenths.
MOST_ERROR = 0.03
_COMMAND = [sys.executable, "-m", "ddtree_jax.ops.self_tests"]
_SECONDS = 240  # for its checks, and as many for its timings
_MOST_AT_ONCE = 6  # Each takes about 2 GB of the GPU's memory.
_LOCK = "DDTREE_SELF_TEST_LOCK"
_TOO_SLOW = f"did not finish its self-test in {_SECONDS} seconds"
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
_results: dict[Path, dict[str, Any]] = {}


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
    run_together([self_test], gpu)
    result = _results[path]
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
    log.warning(message)


@functools.cache
def _record_name(self_test: SelfTest, gpu: gpus.Gpu) -> str:
    # The source stands for this package's version, and also covers an edited checkout.
    digest = hashlib.sha256(json.dumps([gpu, jax.__version__, self_test]).encode())
    package = Path(__file__).parents[1]
    for folder in (package / "pallas", package / "ops", package / "layers/weights"):
        for source in sorted(folder.rglob("*.py")):
            digest.update(source.read_bytes())
    return f"{self_test.subject.replace(' ', '-')}-{digest.hexdigest()[:16]}.json"


def _record_path(self_test: SelfTest, gpu: gpus.Gpu) -> Path:
    return cache_folder() / "self_tests" / _record_name(self_test, gpu)


def _is_known(path: Path) -> bool:
    if path not in _results:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            result = json.loads(path.read_text())
            fault_in(result)  # A damaged record is measured again.
            _results[path] = result
    return path in _results


def run_together(self_tests: Iterable[SelfTest], gpu: gpus.Gpu) -> None:
    """Runs those of the self-tests that have no result yet, side by side."""
    paths = {_record_path(test, gpu): test for test in self_tests}
    if not (missing := {path: test for path, test in paths.items() if not _is_known(path)}):
        return
    subjects = ", ".join(dict.fromkeys(test.subject for test in missing.values()))
    log.warning("checking and timing kernels on this GPU, once: %s", subjects)
    device = jax.local_devices().index(gpus.current_device())
    at_once = min(max((os.cpu_count() or 1) // 2, 1), _MOST_AT_ONCE, len(missing))
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(at_once) as pool:
        run_one = functools.partial(run, device=device, lock=lock.name)
        results = list(pool.map(run_one, missing.values()))
    for (path, test), result in zip(missing.items(), results, strict=True):
        if result.get("lacked_resources") and at_once > 1:
            result = run(test, device)  # The others may have had the memory.
        _results[path] = result
        if "transient" not in result:
            _write(path, result)


def keep_result(self_test: SelfTest, gpu: gpus.Gpu) -> dict[str, Any]:
    """Returns a finished self-test's result, and stores it even if it is a transient failure."""
    path = _record_path(self_test, gpu)
    _write(path, _results[path])
    return _results[path]


def _write(path: Path, result: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # An unwritable cache only costs another self-test.
        write_atomically(path, json.dumps(result))


def wait_until_alone() -> None:
    """In a self-test's process, waits until the others have ended or are waiting too."""
    if descriptor := os.environ.get(_LOCK):
        signal.alarm(0)
        fcntl.flock(int(descriptor), fcntl.LOCK_UN)
        fcntl.flock(int(descriptor), fcntl.LOCK_EX)
        signal.alarm(_SECONDS)


def run(self_test: SelfTest, device: int = 0, lock: str | None = None) -> dict[str, Any]:
    """Runs a self-test on one of the local devices. Those with the same `lock` file take turns."""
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
            [*_COMMAND, json.dumps([device, lock, self_test.function, self_test.arguments])],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=4 * _SECONDS,  # Its own alarm comes first, and does not count its waiting.
        )
    except subprocess.TimeoutExpired:
        return _transient(_TOO_SLOW)
    except OSError as error:
        return _transient(f"could not start its self-test ({error.strerror})")
    if not done.returncode:
        return json.loads(done.stdout.splitlines()[-1])
    if -done.returncode == signal.SIGALRM:
        return _transient(_TOO_SLOW)
    if -done.returncode in _INTERRUPTIONS:
        return _transient(f"had its self-test ended by {signal.Signals(-done.returncode).name}")
    if lack := _LACK_OF_RESOURCES.search(done.stderr):
        failure = _transient(f"lacked the resources for its self-test ({lack[0]})")
        return failure | {"lacked_resources": True}
    return {"failure": f"failed with status {done.returncode}", "log": done.stderr[-8000:]}


def _transient(failure: str) -> dict[str, Any]:
    """A failure that says nothing about the kernel. It holds for this process alone."""
    return {"failure": failure, "transient": True}


def fault_in(result: dict[str, Any]) -> str | None:
    """Why a self-test's result rules its kernel out, or None if the kernel may be used."""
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
    device, lock, function, arguments = json.loads(sys.argv[1])
    if lock:  # The test imports this module anew, so the descriptor travels in the environment.
        os.environ[_LOCK] = str(os.open(lock, os.O_RDONLY))
        fcntl.flock(int(os.environ[_LOCK]), fcntl.LOCK_SH)
    signal.alarm(_SECONDS)
    if gpus.current_gpu() is None:  # JAX falls back to the CPU if CUDA does not start.
        sys.exit(_NO_GPU)
    with jax.default_device(jax.local_devices()[device]):
        print(json.dumps(pkgutil.resolve_name(function)(*arguments)))
