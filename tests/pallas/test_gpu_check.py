"""`make gpu-check`, on tiny shapes in the interpreter; and its arithmetic, on made-up times."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pallas.conditions import needs_kernels, needs_no_gpu

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "eval")
    return importlib.import_module


@needs_kernels
@needs_no_gpu
def test_with_no_gpu_it_checks_answers_and_reports_no_time(tmp_path):
    output = tmp_path / "check.json"
    command = [ROOT / "eval/gpu_check.py", "--only", "attention", "round", "--output", output]
    quick = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run([sys.executable, *command], env=quick, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(output.read_text())
    errors = {record["name"]: record.get("error") for record in report["attention"]}
    assert all(errors[name] < 0.02 for name in ("sm100", "sm120", "jax.nn xla"))
    parts = {record["name"] for record in report["round"]}
    assert parts >= {"plain step", "round", "draft", "build", "verify", "commit"}
    assert all(record.get("seconds") is None for record in report["attention"] + report["round"])
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_kernel_is_compared_with_the_fastest_right_peer_at_its_shape(script):
    def record(name, seconds, error=0.0, nodes=64):
        sizes = {"nodes": nodes, "context": 8192, "rows": 1, "least_bytes": 600}
        return {"name": name, "seconds": seconds, "error": error, **sizes}

    records = [
        record("sm120", 2.0),
        record("sm100", 1.0),
        record("xla", 8.0),
        record("torch sdpa", 3.0),
        record("jax.nn cudnn", 0.5, error=0.9),
        record("torch flex", 0.1, nodes=1),
    ]
    compared = script("gpu_report").compare(records, bandwidth=1000)
    assert (compared[0]["fastest_peer"], compared[0]["speedup"]) == ("torch sdpa", 1.5)
    assert compared[0]["bandwidth_share"] == 0.3
    assert "bandwidth_share" not in compared[4]

    [best] = script("gpu_report").best_tilings([record("sm120", s) for s in (3.0, 2.0, 4.0)])
    assert (best["seconds"], best["speedup"]) == (2.0, 1.5)


def test_a_stage_that_hangs_is_ended_and_keeps_what_it_printed(script):
    check = script("gpu_check")
    stage = check.Stage(["-S", "-c", "print('first'); import time; time.sleep(600)"], 1, {})
    assert check.run_stage(stage, seconds=2) == ("ran out of time", ["first"])


def test_the_manual_holds_the_current_table_of_costs(script):
    assert script("gpu_shapes").cost_table() in (ROOT / "docs/kernels.md").read_text()
