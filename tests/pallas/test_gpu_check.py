"""`make gpu-check`: its rehearsal, and its report on made-up times."""

import importlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.pallas.conditions import needs_kernels, needs_no_gpu

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"eval.{name}")


@needs_kernels
@needs_no_gpu
@pytest.mark.parametrize(
    "stages",
    [
        ["round"],
        pytest.param(["tests", "attention", "products", "answers"], marks=pytest.mark.exhaustive),
    ],
)
def test_it_rehearses_with_no_gpu_no_llguidance_and_no_tyro(tmp_path, stages):
    for hidden in ("llguidance", "tyro"):
        (tmp_path / f"{hidden}.py").write_text("raise ImportError('hidden')")
    output = tmp_path / "check.json"
    command = [sys.executable, ROOT / "eval/gpu_check.py", "--output", output, "--only", *stages]
    settings = {"PYTHONPATH": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "nothing was timed" in done.stdout
    assert output.with_suffix(".txt").read_text() == done.stdout
    records = json.loads(output.read_text())["records"]
    assert {record["stage"] for record in records} == {"machine", *stages}
    assert not any(record.get("seconds") for record in records)


def test_a_kernel_is_compared_with_the_fastest_right_peer_at_its_shape(script):
    report = script("gpu.report")

    def record(name, seconds, error=0.0, nodes=64):
        sizes = {"nodes": nodes, "context": 8192, "rows": 1}
        costs = {"least_bytes": 500, "least_operations": 4e8}
        return (
            {"stage": "attention", "name": name, "seconds": seconds, "error": error} | sizes | costs
        )

    machine = {"card": "card", "jax": "0", "bandwidth": 1e9, "peak_bandwidth": 2e9}
    records = [
        {"stage": "machine", **machine},
        record("sm120", 2e-6),
        record("xla", 8e-6),
        record("torch sdpa", 4e-6),
        record("cudnn", 1e-6, error=0.9),
        record("xla", 1e-7, nodes=1),
    ]
    results = report.Results({}, records)
    [row] = (line.split() for line in report.text(results).splitlines() if " 64 " in line)
    assert row == ["64", "8192", "1", "2.0", "WRONG", "4.0", "8.0", "0.50", "4.00", "200"]
    assert report.plot(results).startswith(b"\x89PNG")
    assert report.all_is_well(results)
    assert not report.all_is_well(report.Results({}, [record("sm100", 1, error=0.9)]))
    assert not report.all_is_well(report.Results({"round": {"ending": "failed"}}, records))


def test_a_job_that_hangs_is_ended_and_keeps_what_it_gave(script):
    stop, records = threading.Event(), []
    program = "print('first'); print('record [1]'); import time; time.sleep(600)"
    ended = script("gpu_check").run_process(
        ["-S", "-c", program], {}, stop, lambda record: (records.append(record), stop.set())
    )
    assert (ended, records) == ({"ending": "ran out of time", "log": ["first"]}, [[1]])


def test_the_manual_holds_the_current_table_of_costs(script):
    assert script("gpu.shapes").cost_table() in (ROOT / "docs/kernels.md").read_text()
