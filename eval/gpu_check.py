"""Tests and times the kernels and the round on this machine's GPU, in under 8 minutes, offline.

With no GPU it rehearses every stage on tiny shapes, and times nothing.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))  # The package need not be installed.

from ddtree_jax.files import write_atomically  # noqa: E402
from ddtree_jax.pallas.cards import KERNELS, current_card, current_device  # noqa: E402
from eval.gpu import report  # noqa: E402
from eval.gpu.stage import LOCK_VARIABLE, MARK, Record  # noqa: E402

USUAL = ["tests", "round", "attention", "products", "answers", "torch"]
_LOG_LINES = 200
_USABLE_MEMORY = 0.92  # Each process also has a CUDA context.


class Job(NamedTuple):
    """A process of its own, so that a fault, a hang or PyTorch's memory touches no other job.

    Attributes:
        function: In `eval.gpu`. It takes `rehearsal` and `options`, and yields records.
        gigabytes: Of the card's memory, at most.
    """

    stage: str
    function: str
    gigabytes: int
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.stage} {self.options.get('name', '')}".strip()


def all_jobs(models: dict[str, Any]) -> list[Job]:
    """The longest to compile come first."""
    peers = ("flex", "sdpa-cudnn", "sdpa") if importlib.util.find_spec("torch") else ()
    ours = [*KERNELS, "cudnn", "xla"]
    return [
        Job("machine", "machine:describe", 5, {}),
        Job("round", "round:measure", 34, {}),
        Job("products", "products:measure", 16, {}),
        Job("answers", "answers:measure", 3, models),
        *(Job("attention", "attention:measure_one", 4, {"name": name}) for name in ours),
        *(Job("torch", "torch_peers:measure_one", 3, {"name": name}) for name in peers),
        Job("tests", "machine:run_tests", 12, {}),
        Job("tune", "attention:tune", 8, {}),
    ]


class Memory:
    """Lets jobs start while the card has room for them, or one at a time."""

    def __init__(self, gigabytes: float) -> None:
        self._whole, self._taken, self._changed = gigabytes, 0, threading.Condition()

    @contextlib.contextmanager
    def share(self, gigabytes: int) -> Iterator[float]:
        """Gives the part of the whole that the job may take."""
        with self._changed:
            room = _USABLE_MEMORY * self._whole - gigabytes
            self._changed.wait_for(lambda: self._taken <= max(room, 0))
            self._taken += gigabytes
        try:
            yield min(gigabytes / self._whole, _USABLE_MEMORY)
        finally:
            with self._changed:
                self._taken -= gigabytes
                self._changed.notify_all()


def run_process(
    arguments: list[str],
    settings: dict[str, str],
    stop: threading.Event,
    on_record: Callable[[Record], None],
) -> Record:
    """Runs Python until it ends or `stop` is set. Returns how it ended, and the rest it printed."""
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    )

    def end_when_told() -> None:
        stop.wait()
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # With any workers that it started.

    threading.Thread(target=end_when_told, daemon=True).start()
    log = []
    for line in process.stdout or ():
        if line.startswith(MARK):
            on_record(json.loads(line.removeprefix(MARK)))
        else:
            log.append(line.rstrip())
    ending = "finished" if not process.wait() else "ran out of time" if stop.is_set() else "failed"
    return {"ending": ending, "log": log[-_LOG_LINES:]}


def run_jobs(jobs: list[Job], seconds: float, output: Path) -> report.Results:
    """Side by side. `output` is written again with every record, so an interruption loses none."""
    results, rehearsal = report.Results({}, []), current_card() is None
    memory = Memory(math.inf if rehearsal else current_device().memory_stats()["bytes_limit"] / 1e9)
    stop, writing = threading.Event(), threading.Lock()

    def save() -> None:
        with writing:
            write_atomically(output, json.dumps(results._asdict(), indent=1) + "\n")
            write_atomically(output.with_suffix(".txt"), report.text(results))

    def run(job: Job) -> None:
        def on_record(record: Record) -> None:
            with writing:
                results.records.append({"stage": job.stage, **record})
            save()

        call = [f"eval.gpu.{job.function}", json.dumps({"rehearsal": rehearsal, **job.options})]
        ended = {"ending": "had no time", "log": []}
        with memory.share(job.gigabytes) as share:
            settings = {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(share or 1)}
            if not stop.is_set():
                ended = run_process(["-m", "eval.gpu.stage", *call], settings, stop, on_record)
        with writing:
            results.jobs[job.name] = ended
        save()
        print(f"{job.name} {ended['ending']} ({len(results.jobs)}/{len(jobs)})", file=sys.stderr)

    alarm = threading.Timer(seconds, stop.set)
    alarm.start()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            list(pool.map(run, jobs))
        finally:
            alarm.cancel()
            stop.set()
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "eval/results/gpu_check.json")
    parser.add_argument("--only", nargs="+", choices=[*USUAL, "tune"], help="run just these stages")
    parser.add_argument("--tune", action="store_true", help="time other tilings, and nothing else")
    parser.add_argument("--minutes", type=float, default=7.5, help="for all stages together")
    parser.add_argument("--target", help="for the stage `answers`; SmolLM2-135M by default")
    parser.add_argument("--drafter", help="for it; the bundled one by default")
    parser.add_argument("--prompts", default=str(ROOT / "examples/prompts.txt"), help="for it")
    parser.add_argument("--count", type=int, default=16, help="of those prompts")
    options = parser.parse_args()
    stages = ["machine", *(["tune"] if options.tune else options.only or USUAL)]
    models = {key: getattr(options, key) for key in ("target", "drafter", "prompts", "count")}
    jobs = [job for job in all_jobs(models) if job.stage in stages]

    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "HF_HUB_OFFLINE": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_PYTHON_CLIENT_MEM_FRACTION": "1",
        }
        os.environ.setdefault(LOCK_VARIABLE, str(Path(folder) / "card"))
        results = run_jobs(jobs, 60 * options.minutes, options.output)
    print(report.text(results), end="")
    if importlib.util.find_spec("matplotlib") and (image := report.plot(results)):
        write_atomically(options.output.with_suffix(".png"), image)
    print(f"wrote {options.output.with_suffix('.txt')}, and the logs beside it", file=sys.stderr)
    return int(not report.all_is_well(results))


if __name__ == "__main__":
    sys.exit(main())
