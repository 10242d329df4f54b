"""Tests and times the attention kernels on this machine's GPU, in under 8 minutes, offline.

With no GPU it runs the same stages on tiny shapes in the interpreter, and times nothing.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))  # The package need not be installed.

import gpu_report  # noqa: E402

from ddtree_jax.files import write_atomically  # noqa: E402
from ddtree_jax.pallas.cards import KERNELS  # noqa: E402


class Stage(NamedTuple):
    """A process of its own, so that a fault, a hang or PyTorch's memory touches no other stage.

    Attributes:
        arguments: Of Python.
        share: Of the time. What a stage leaves goes to the later ones.
    """

    arguments: list[str]
    share: int
    environment: dict[str, str]


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def all_stages() -> dict[str, Stage]:
    # The suite's conftest.py is for simulated CPU devices.
    tests = ["-m", "pytest", "-q", "--noconftest", "-m", "not hub and not exhaustive"]
    tests += ["tests/pallas/test_back_ends.py", "tests/pallas/test_decoding.py"]
    if installed("xdist") and (os.cpu_count() or 1) >= 8:
        tests += ["-n", "6"]  # Nearly all of their time is compilation.
    return {
        "tests": Stage(tests, 4, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
        "attention": Stage(["eval/gpu_attention.py"], 6, {}),
        "round": Stage(["eval/gpu_round.py"], 5, {}),
        "torch": Stage(["eval/gpu_torch.py"], 3, {"JAX_PLATFORMS": "cpu"}),
        "tune": Stage(["eval/gpu_attention.py", "--tune"], 6, {}),
    }


def run_stage(stage: Stage, seconds: float) -> tuple[str, list[str]]:
    """Returns how it ended, and the lines that it had printed by then."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | stage.environment | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-u", *stage.arguments]
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, process_group=0
        )
        try:
            ending = "failed" if process.wait(seconds) else "finished"
        except subprocess.TimeoutExpired:
            ending = "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # With any workers that it started.
                process.wait()
        output.seek(0)
        return ending, output.read().splitlines()


def run_stages(stages: dict[str, Stage], seconds: float) -> tuple[dict, list[gpu_report.Record]]:
    deadline, shares = time.monotonic() + seconds, sum(stage.share for stage in stages.values())
    endings, records = {}, []
    for name, stage in stages.items():
        print(f"{name} ...", file=sys.stderr)
        ending, lines = run_stage(stage, (deadline - time.monotonic()) * stage.share / shares)
        shares -= stage.share
        records += [json.loads(line) for line in lines if line.startswith('{"kind"')]
        log = [line for line in lines if not line.startswith('{"kind"')]
        endings[name] = {"ending": ending, "log": log[-200:]}
        print(
            *log[-1 if ending == "finished" else -40 :],
            f"{name} {ending}",
            sep="\n",
            file=sys.stderr,
        )
    return endings, records


def main() -> int:
    stages = all_stages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "eval/results/gpu_check.json")
    parser.add_argument("--only", nargs="+", choices=list(stages), help="run just these stages")
    parser.add_argument("--tune", action="store_true", help="time other tilings, and nothing else")
    parser.add_argument("--minutes", type=float, default=7.5, help="for all stages together")
    options = parser.parse_args()
    usual = ["tests", "attention", "round", *(["torch"] if installed("torch") else [])]
    names = ["tune"] if options.tune else options.only or usual
    endings, records = run_stages({name: stages[name] for name in names}, 60 * options.minutes)

    def of_kind(kind: str) -> list[gpu_report.Record]:
        return [record for record in records if record["kind"] == kind]

    machine = next(iter(of_kind("machine")), {})
    results = {
        "attention": gpu_report.compare(of_kind("attention"), machine.get("bandwidth")),
        "round": of_kind("round"),
        "best_tilings": gpu_report.best_tilings(of_kind("tuning")),
    }
    report = {"machine": machine, "stages": endings, **results, "tuning": of_kind("tuning")}
    write_atomically(options.output, json.dumps(report, indent=1) + "\n")
    for section in results.values():
        for record in section:
            print(gpu_report.describe(record))
    if results["attention"] and installed("matplotlib"):
        title = machine["card"]["name"] if machine.get("card") else "No GPU: nothing was timed"
        image = gpu_report.plot(results["attention"], title)
        write_atomically(options.output.with_suffix(".png"), image)
    if machine and not machine["card"]:
        print("JAX found no NVIDIA GPU: the kernels were interpreted, and nothing was timed")
    print(f"wrote {options.output}", file=sys.stderr)

    wrong = any(r.get("name") in KERNELS and not gpu_report.is_right(r) for r in records)
    return int(wrong or any(stage["ending"] != "finished" for stage in endings.values()))


if __name__ == "__main__":
    sys.exit(main())
