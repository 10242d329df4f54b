"""Copies of a prompt are samples of their own, and add no evidence about other prompts."""

import json

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.evaluation import Experiment, Replay, evaluate, record
from ddtree_jax.evaluation.data_sets import Conversation
from ddtree_jax.evaluation.diagnostics import diagnosis
from ddtree_jax.evaluation.live import benchmark
from ddtree_jax.evaluation.statistics import Rounds, ratio
from tests import cases, toys

pytestmark = pytest.mark.slow

CASE = "qwen2-sliding-target"
RANDOM = toys.constant(np.zeros(26))


def test_an_interval_covers_the_truth_although_answers_come_in_groups():
    random, groups, hits = np.random.default_rng(0), np.repeat(np.arange(30), 8), 0
    for _ in range(60):
        values = random.normal(size=30)[groups] + 0.1 * random.normal(size=len(groups))
        _, low, high = ratio([values], [np.ones(len(values))], groups.tolist())
        hits += low < 0 < high
    assert hits >= 52
    assert Rounds([[2], [1, 1], [3]], groups="aaa").tau_estimate() == (1.75, None, None)


@pytest.mark.exhaustive
def test_copies_leave_the_intervals_of_a_replay_as_they_were():
    def estimates(prompts):
        recording = record(*cases.pair(CASE), prompts, max_new_tokens=16, batch_size=1)
        small, large = Replay(*cases.pair(CASE), recording).sweep(["chain"], [1, 3])
        return [large.tau_estimate(), large.mean_of_means(), large.gain_over(small)]

    once = estimates(cases.prompts(CASE)[:4])
    assert all(low < high for _, low, high in once)
    np.testing.assert_allclose(estimates(cases.prompts(CASE)[:4] * 3), once)


def test_copies_leave_the_intervals_of_an_experiment_as_they_were_and_are_sampled_anew(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(benchmark._Runner, "stages", lambda *_: {})
    for name, times in (("once", 1), ("twice", 2)):
        rows = [json.dumps({"input_ids": ids}) + "\n" for ids in cases.prompts(CASE)[:3]]
        (tmp_path / f"{name}.jsonl").write_text("".join(rows * times))
    files = tuple(str(tmp_path / f"{name}.jsonl") for name in ("once", "twice"))
    experiment = Experiment(files, ("chain",), temperatures=(0, 2), max_new_tokens=16)
    _, once, _, twice, *_ = evaluate(*cases.pair(CASE), experiment, tmp_path / "out").results
    assert once.tau.low < once.tau.high
    np.testing.assert_allclose([twice.tau, twice.mean_of_means], [once.tau, once.mean_of_means])
    units = [json.loads(path.read_text()) for path in tmp_path.glob("out/answers/1-1-*")]
    assert len({tuple(unit["plain"][0]["token_ids"]) for unit in units}) == 6


def test_the_turns_of_a_conversation_are_resampled_together():
    rows = [benchmark._Row(Conversation("", "xy"[:n]), (n,), 0) for n in (1, 0, 2)]
    assert benchmark._prompt_of_each_answer(rows) == [(1,), (0,), (2,), (1,), (2,), (2,)]


def test_a_diagnosis_answers_each_prompt_once(monkeypatch):
    def answer(target, requests, *_):
        raise StopIteration([request.prompt for request in requests])

    monkeypatch.setattr(diagnosis, "answer", answer)
    with pytest.raises(StopIteration, match=r"^\['x', 'y'\]$"):
        diagnosis.diagnose(*toys.pair(), ["x", "y", "x", "x"])


def test_unseeded_copies_are_further_samples_and_seeded_ones_are_the_same():
    def texts(prompts, **settings):
        settings |= {"temperature": 1.0, "max_new_tokens": 8}
        return [r.text for r in dd.generate(toys.pair(RANDOM)[0], None, prompts, **settings)]

    samples = texts(["x"], samples=4)
    assert len(set(samples)) == 4
    assert texts(["x", [{"content": "x", "role": "user"}]], samples=2) == samples
    assert texts(["x", "y", "x"])[::2] == samples[:2]
    assert texts(["x", "x"], seed=0) == [samples[0]] * 2


def test_so_they_are_in_the_command(tmp_path, capsys):
    (tmp_path / "p.jsonl").write_text('{"prompt": "x"}\n' * 3)
    command = [
        "generate",
        "--target",
        toys.write_target(tmp_path / "t", RANDOM),
        "--method",
        "plain",
    ]
    command += ["--prompts", tmp_path / "p.jsonl", "--temperature", 1, "--max-new-tokens", 8]
    for flags, count in (([], 3), (["--seed", 0], 1)):
        assert main(list(map(str, command + flags))) == 0
        assert len(set(capsys.readouterr().out.split())) == count


def test_a_recording_never_holds_one_sample_twice():
    settings = {"temperature": 1.0, "max_new_tokens": 8, "seed": 3}
    prompts = ["x", dd.Request("x", **settings)]
    takes = record(*toys.pair(RANDOM), prompts, samples=2, batch_size=1, **settings).takes
    replies = dd.generate(toys.pair(RANDOM)[0], None, ["x"], samples=4, **settings)
    assert [take.token_ids for take in takes] == [reply.token_ids for reply in replies]
