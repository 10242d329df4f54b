"""The runner of `make gpu-check`, with real processes and mock jobs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from eval.gpu import check as gpu_check
from eval.gpu import plan
from eval.gpu.results import Results
from eval.gpu.runner import ROOT, Job, Runner
from tests.pallas.mock_jobs import events, wait_until

pytestmark = pytest.mark.slow

H100 = {"gpu": "NVIDIA H100", "gigabytes": 80, "kernels": ["sm90", "sm120"], "jax": "0.11.2"}


def job(job_name, function, details=None, gigabytes=1, **arguments):
    return Job(
        job_name, f"tests.pallas.mock_jobs:{function}", gigabytes, arguments, **details or {}
    )


def run(folder, *jobs, results=None, seconds=120, save=dict):
    results = results or Results(H100)
    Runner(results, folder, save, most_processes=4).run(jobs, seconds)
    return results


def assert_no_child_is_left(folder):
    def is_gone(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
        return state.stdout.strip()[:1] in ("", "Z")

    children = [event.split()[1] for event in events(folder) if event.startswith("child")]
    assert children
    wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize(
    ("how", "when"),
    [
        ("hangs", "timing"),
        ("crashes", "timing"),
        ("raises", "timing"),
        ("hangs", "preparing"),
        ("crashes", "preparing"),
        ("raises", "preparing"),
    ],
)
def test_a_bad_kernel_costs_one_result_and_leaves_no_process(tmp_path, how, when):
    details = {"threads": 1, "patience": 3 if (how, when) == ("hangs", "preparing") else 60}
    results = run(tmp_path, job("a", "three_cases", details, folder=tmp_path, how=how, when=when))
    assert sorted(results.records["a"]) == ["first", "second", "third"]
    assert list(results.faults("a")) == ["second"]
    assert events(tmp_path).count("timed first") == 1
    assert not results.is_well("a")
    assert_no_child_is_left(tmp_path)


def test_a_result_is_saved_before_a_later_case_has_ended(tmp_path):
    results, snapshots = Results(H100), []
    hanging = job("a", "three_cases", folder=tmp_path, how="hangs", when="timing")
    run(tmp_path, hanging, results=results, save=lambda: snapshots.append([*results.records["a"]]))
    assert ["first"] in snapshots


def test_jobs_compile_side_by_side_and_nothing_else_runs_while_one_is_timing(tmp_path):
    def meeting(name, others, seconds, gigabytes):
        arguments = {"folder": tmp_path, "name": name, "others": others, "compiles_for": seconds}
        return job(name, "meeting", gigabytes=gigabytes, **arguments)

    # There is memory for `c` as soon as `a` has ended, while `b` has yet to be timed.
    jobs = [meeting("a", "b", 0, 40), meeting("b", "a", 0.5, 20), meeting("c", "", 0, 40)]
    results = run(tmp_path, *jobs)
    assert all(map(results.is_well, "abc"))
    assert events(tmp_path)[4:] == [
        *("+time a", "-time a", "+time b", "-time b"),
        *("+compile c", "-compile c", "+time c", "-time c"),
    ]


def test_later_jobs_go_on_with_the_kernels_that_passed_their_probes(tmp_path):
    def jobs(is_mended):
        after = {"after": ("probe/sm90", "probe/sm120")}
        return [
            job("probe/sm90", "probe", kernel="sm90", right=is_mended),
            job("probe/sm120", "probe", kernel="sm120", right=True),
            job("answers/sm90", "surroundings", after | {"kernels": ("sm90",)}),
            job("round", "surroundings", after),
        ]

    results = run(tmp_path, *jobs(False))
    assert results.jobs["answers/sm90"]["ending"] == "skipped"
    assert results.records["round"]["only"]["probes"] == ["sm120"]
    run(tmp_path, *jobs(True), results=results)
    assert results.records["answers/sm90"]["only"]["probes"] == ["sm120", "sm90"]


def test_the_deadline_ends_a_job_that_is_still_running(tmp_path):
    later = job("b", "surroundings", {"after": ("a",)})
    results = run(tmp_path, job("a", "endless", folder=tmp_path), later, seconds=0.5)
    assert [each["ending"] for each in results.jobs.values()] == ["ran out of time"] * 2


def test_a_job_does_not_outlive_a_runner_that_is_killed(tmp_path):
    program = (
        "import pathlib, sys; from eval.gpu.runner import *;"
        "job = Job('a', 'tests.pallas.mock_jobs:endless', 1, {'folder': sys.argv[1]});"
        f"Runner(Results({H100}), pathlib.Path(sys.argv[1]), dict, 1).run([job], 600)"
    )
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], cwd=ROOT) as runner:
        try:
            wait_until(lambda: events(tmp_path))
        finally:
            runner.kill()
    assert_no_child_is_left(tmp_path)


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs the script on a mock H100 with mock jobs. Returns its status and its stored report."""
    monkeypatch.setattr(gpu_check, "_machine", lambda: H100)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(gpu_check.os, "environ", {"PATH": gpu_check.os.environ["PATH"]})

    def call(jobs, *flags):
        monkeypatch.setattr(plan, "all_jobs", lambda *_: jobs)
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--folder", str(tmp_path), *flags])
        status, path = gpu_check.main(), tmp_path / "nvidia-h100.json"
        return status, json.loads(path.read_text()) if path.exists() else None

    return call


def test_a_second_call_adds_to_the_report_and_repeats_only_what_failed(command, tmp_path):
    def jobs(**fault):
        return [job("a/1", "three_cases", folder=str(tmp_path), **fault), job("b", "surroundings")]

    status, report = command(jobs(how="raises", when="timing"), "--only", "a")
    assert (status, list(report["records"])) == (1, ["a/1"])
    status, report = command(jobs())
    assert (status, list(report["records"])) == (0, ["a/1", "b"])
    assert report["machine"]["gpu"] == "NVIDIA H100"
    timed = [event.split()[1] for event in events(tmp_path) if event.startswith("timed")]
    assert timed == ["first", "second", "third", "second"]
    command(jobs(), "--only", "a/1", "--again")
    assert events(tmp_path).count("timed first") == 2


def test_jobs_share_a_compilation_cache_and_each_has_its_own_memory(command, tmp_path):
    _, report = command([job("a", "surroundings", gigabytes=20)])
    environment = report["records"]["a"]["only"]["environment"]
    assert Path(environment["JAX_COMPILATION_CACHE_DIR"]).parent == tmp_path
    assert environment["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert float(environment["XLA_CLIENT_MEM_FRACTION"]) == 20 / 80


def test_an_unknown_job_and_another_gpus_report_are_refused(command, tmp_path, capsys):
    jobs = [job("round/512", "surroundings")]
    assert command(jobs, "--only", "rond") == (2, None)
    other = Results(H100 | {"gpu": "NVIDIA H200"}).json()
    (tmp_path / "nvidia-h100.json").write_text(other)
    assert command(jobs) == (2, json.loads(other))
    first, second = capsys.readouterr().err.splitlines()
    assert "'round'" in first
    assert "is for NVIDIA H200" in second
