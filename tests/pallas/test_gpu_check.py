"""The jobs and the report of `make gpu-check`, with mocks and made-up times."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import ddtree_jax as dd
from ddtree_jax.ops import append
from eval.gpu import aims, plan, report, shapes
from eval.gpu.results import Results
from eval.gpu.worker import Setup
from tests.pallas.conditions import QWEN3, needs_kernels, needs_no_gpu

ROOT = Path(__file__).parents[2]
H100 = {"gpu": "NVIDIA H100 80GB HBM3", "gigabytes": 85, "kernels": ["sm90", "sm120"], "jax": "0"}
ANSWERS = {"target": None, "drafter": None, "prompts": [], "count": 1}
pytestmark = [pytest.mark.slow, needs_kernels]


def results_of(**groups):
    rates = [{"bytes": 1000, "seconds": 1.0}, {"operations": 800e12, "seconds": 1.0}]
    records = {name: dict(enumerate(each)) for name, each in (groups | {"machine": rates}).items()}
    return Results(H100, records=records)


def aim(results, *words):
    [found] = (a for a in aims.of(results) if all(word in a.measure for word in words))
    return found.value, found.verdict


def rehearse(tmp_path, *flags):
    for hidden in ("llguidance", "tyro"):
        (tmp_path / f"{hidden}.py").write_text("raise ImportError('hidden')")
    command = [sys.executable, "-m", "eval.gpu.check", "--folder", tmp_path, *flags]
    settings = {"PYTHONPATH": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "rehearsal.txt").read_text() == done.stdout
    return json.loads((tmp_path / "rehearsal.json").read_text())


@needs_no_gpu
@pytest.mark.parametrize(
    "flags", [("--only", "probe/xla"), pytest.param((), marks=pytest.mark.exhaustive)]
)
def test_it_rehearses_with_no_gpu_no_llguidance_and_no_tyro_and_keeps_no_time(tmp_path, flags):
    stored = rehearse(tmp_path, *flags)
    assert stored["records"]["probe/xla"]["xla"]["right"]
    assert 'seconds":' not in json.dumps(stored["records"])


@pytest.mark.parametrize("rehearsal", [False, True])
def test_a_model_that_does_not_fit_fails_the_job_and_no_other_takes_its_place(tmp_path, rehearsal):
    from eval.gpu.jobs import answers

    options = ANSWERS | {"target": str(QWEN3 / "target")}
    with (
        mock.patch("ddtree_jax.targets.room.device_bytes", return_value=1000),
        pytest.raises(dd.InputError, match="qwen3/target need"),
    ):
        list(answers.cases(Setup(rehearsal, {"append": {}}, tmp_path), "xla", **options))


def test_answers_get_the_memory_that_their_target_needs(tmp_path):
    def gigabytes(target):
        jobs = plan.all_jobs(["sm90"], ANSWERS | {"target": target})
        return plan.named(jobs, ["answers/xla"])[0].gigabytes

    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(16 * 10**9)
    assert 16 + 32 < gigabytes(str(tmp_path)) < 80  # It is held in bfloat16 and in float32.
    assert gigabytes("Qwen/Qwen3-8B") == math.inf


def test_the_probes_and_then_the_headline_figures_come_first():
    jobs = plan.all_jobs(H100["kernels"], ANSWERS)
    groups = list(dict.fromkeys(job.name.partition("/")[0] for job in jobs))
    assert groups[:6] == ["machine", "probe", "self-tests", "answers", "round", "dflash"]
    for position, job in enumerate(jobs):
        assert set(job.after) <= {earlier.name for earlier in jobs[:position]}
    chosen = plan.with_prerequisites(jobs, plan.named(jobs, ["round/512"]), Results(H100))
    probes = [f"probe/{name}" for name in ("xla", "sm90", "sm120", "append")]
    assert [job.name for job in chosen] == ["machine", *probes, "self-tests", "round/512"]


@pytest.mark.parametrize(
    ("times", "for_trees"),
    [({"sm90": 2, "sm120": 1}, "sm120"), ({"sm120": 3}, "sm120"), ({}, "xla")],
)
def test_rounds_take_the_fastest_kernel_that_passed_and_plain_steps_try_all(times, for_trees):
    from eval.gpu.jobs import round

    probes = {name: {"seconds": seconds} for name, seconds in (times | {"xla": 9}).items()}
    with mock.patch.object(round, "Bench"):
        names = {case.name for case in round.greedy(Setup(False, probes, None), 512)}
    assert {name for name in names if "profiled" not in name} == {
        *(f"plain, {name}" for name in probes),
        *(f"budget {budget}, {for_trees}" for budget in (15, 63, 255)),
    }


def test_both_contexts_are_timed_and_dense_matmuls_even_without_the_kernel():
    from eval.gpu.jobs import matmuls

    jobs = plan.named(plan.all_jobs([], ANSWERS), ["round", "matmuls/dense"])
    assert {job.arguments["context"] for job in jobs if "round" in job.name} == {512, 8192}
    names = [case.name for case in matmuls.cases(Setup(False, {}, None), **jobs[2].arguments)]
    assert "Qwen3-8B gate and up, bfloat16, 1 token(s), xla" in names
    assert not any(name.endswith("kernel") for name in names)


@needs_no_gpu
@pytest.mark.parametrize("is_faulty", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_tokens_are_checked_through_the_append_kernel(tmp_path, monkeypatch, is_faulty):
    """A scatter stands in for the kernel. The faulty one writes only a path's first token."""
    from eval.gpu.jobs import tokens

    def scatter(caches, new, pages, slots, interpret):
        pages = pages.at[:, 1:].set(2**30) if is_faulty else pages
        pairs = zip(caches, new.swapaxes(2, 3), strict=True)
        return [old.at[pages, :, slots].set(x, mode="drop") for old, x in pairs]

    monkeypatch.setattr(append, "append", scatter)
    [case] = tokens.cases(Setup(True, {"append": {}}, tmp_path), "sm90")
    record = case.prepare()
    assert record["longest_path"] > 1
    assert record["right"] != is_faulty, record


def test_answers_are_held_against_the_fastest_plain_decoding():
    def record(mode, attention, seconds, digests="a b c d"):
        fields = {"pair": "x", "prompts": "gsm8k", "mode": mode, "attention": attention}
        counts = {"tokens": 600, "rounds": 200, "mean_budget": 9}
        return fields | counts | {"seconds": seconds, "digests": digests}

    answers = [
        record("plain", "sm90", 14.0, "a b c e"),
        record("plain", "xla", 10.0),
        record("default", "sm90", 5.0, "a b c e"),
        record("default", "sm120", 2.0),
    ]
    assert aim(results_of(answers=answers), "gsm8k", "speed") == (pytest.approx(5), "met")
    results = results_of(answers=answers, auto=[{"attention": "sm90"}])
    assert aim(results, "gsm8k", "speed") == (pytest.approx(2), "MISSED")
    assert aim(results, "gsm8k", "equal") == (0.75, "MISSED")
    assert "75%" in report.text(results)


def test_a_round_is_held_against_the_fastest_plain_step_at_its_own_context():
    def record(budget, attention, seconds, context=512):
        fields = {"budget": budget, "attention": attention, "sampling": "greedy"}
        return fields | {"context": context, "least_bytes": 4000, "seconds": seconds}

    rounds = [
        *(record(0, "sm90", 7.0), record(0, "xla", 5.0), record(0, "xla", 1.0, context=8192)),
        *(record(63, "sm90", 7.5), record(15, "sm90", 6.0)),
    ]
    results = results_of(round=rounds, dflash=[{"context": 512, "budget": 15, "seconds": 18.0}])
    assert aim(results, "512", "plain step over") == (1.25, "MISSED")
    assert aim(results, "512", "budget 63") == (1.5, "MISSED")
    assert aim(results, "512", "dflash") == (3, "met")
    assert aim(results, "8192", "budget 63") == (None, "not measured")
    assert "18000.00" in report.text(results)


def test_a_kernel_is_compared_with_the_fastest_right_library_at_its_shape():
    def record(name, nodes=64, **outcome):
        costs = {"least_bytes": 5e-4, "least_operations": 4e8}
        return {"name": name, "nodes": nodes, "context": 8192, "rows": 1} | costs | outcome

    ours = [
        record("sm90", seconds=1e-7, right=False),
        record("sm120", seconds=2e-6),
        record("cudnn", refused="no"),
        record("xla", seconds=1e-7, nodes=1),
    ]
    results = results_of(attention=ours, torch=[record("torch sdpa", seconds=4e-6)])
    [row] = (line.split() for line in report.text(results).splitlines() if line.startswith("64"))
    assert row == ["64", "8192", "1", "2.0", "WRONG", "refused", "4.0", "0.50", "4.00", "200"]
    assert report.plot(results).startswith(b"\x89PNG")
    results.jobs["attention"] = {"ending": "finished"}
    assert not results.is_well("attention")


def test_matmuls_training_variants_and_tilings_are_reported():
    def matmul(shape, way, seconds):
        fields = {"format": "bfloat16", "shape": shape, "tokens": 1, "way": way}
        return fields | {"bytes": 1000, "seconds": seconds}

    def variant(name, absent_seconds):
        times = {"seconds": 1.0, "absent_seconds": absent_seconds, "spread_seconds": 0.002}
        return {"variant": name, "model": "m", "budget": 0} | times

    tiling = {"name": "sm90", "nodes": 1, "context": 8, "rows": 1, "tiling": "keys=64"}
    times = {"kernel": 1.1, "xla": 1.6}
    results = results_of(
        matmuls=[matmul(s, *each) for s in ([8, 8], [4, 8, 8]) for each in times.items()],
        training=[{"features": "computed", "labels": 50, "operations": 989e12, "seconds": 2.0}],
        variants=[variant("good", 1.25), variant("idle", 1.001), variant("close", 1.011)],
        tune=[tiling | {"is_default": s == 4, "seconds": s} for s in (4, 3)],
    )
    assert aim(results, "bfloat16") == (1.6, "MISSED")  # Models leave dense matrices to XLA.
    assert aim(results, "experts") == (1.1, "met")
    assert (aim(results, "supervised")[0], aim(results, "peak")[0]) == (25, 0.5)
    lines = {line.split()[0]: line for line in report.text(results).splitlines() if line}
    assert lines["good"].split()[-4:] == ["20.0%", "0.2%", "worth", "keeping"]
    assert lines["idle"].endswith("gains under 1%")
    assert lines["close"].endswith("within the noise")
    assert lines["1"].split()[-2] == "0.75"


def test_the_manual_holds_the_current_table_of_costs():
    assert shapes.cost_table() in (ROOT / "eval/gpu/README.md").read_text()
