"""Statistics, data sets, experiment files and fitting: what needs no model."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax import plots
from ddtree_jax.evaluation.data_sets import DATA_SETS, read_data_set
from ddtree_jax.evaluation.live.experiment import read_experiment
from ddtree_jax.evaluation.live.published import published
from ddtree_jax.evaluation.recorded.likelihood import Cases, fit_model, silent_network
from ddtree_jax.evaluation.statistics import Rounds, first_difference, ratio, repeated_share
from ddtree_jax.tree.evidence import FEATURES, PATH_FEATURES, Evidence
from ddtree_jax.tree.fitted import Fitted, weigh


def test_the_two_taus_and_the_depths():
    rounds = Rounds([[4], [1, 1, 2], []])
    assert (rounds.tau, rounds.mean_of_means().value) == pytest.approx((2, (4 + 4 / 3) / 2))
    assert (rounds.histogram(), rounds.by_depth()) == ([2, 1, 0, 1], [0.5, 0.25, 0.25])
    assert rounds.gain_over(Rounds([[2, 2], [1] * 4, []])).value == 1.5


def test_an_interval_is_that_of_the_normal_approximation():
    values = np.random.default_rng(0).normal(5, 1, 400)
    mean, low, high = ratio([values], [np.ones(400)])
    assert (mean - low, high - mean) == pytest.approx((1.96 * values.std() / 20,) * 2, rel=0.1)
    assert f"{ratio([[3]], [[2]])}" == "1.50"


def test_repeats_and_differences():
    assert repeated_share([[1, 2] * 6, list(range(12)), [1]]) == 3 / 10
    assert [first_difference([1, 2], x) for x in ([1, 2], [1, 3], [1], [])] == [None, 1, 1, 0]


def test_a_named_data_set_gets_the_papers_prompts_and_sample(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    sample = list(datasets.Dataset.from_dict({"n": range(9)}).shuffle(seed=0)["n"])[:3]
    monkeypatch.setitem(sys.modules, "datasets", None)  # A local copy does not need it.
    path = tmp_path / "copy.jsonl"
    rows = [{"question": f"{{{n}}}", "turns": ["a", "b"]} for n in range(9)]
    path.write_text("\n".join(map(json.dumps, rows)))
    suffix = "\nPlease reason step by step, and put your final answer within \\boxed{}."
    prompts = [row.prompt for row in read_data_set(f"gsm8k={path}", 3)]
    assert prompts == [f"{{{n}}}{suffix}" for n in sample]
    assert read_data_set(f"mt-bench={path}", 1) == [("a", ["b"])]
    assert [row.prompt for row in read_data_set(str(path), 2)] == ["{0}", "{1}"]
    with pytest.raises(dd.InputError, match="has no 'problem'"):
        read_data_set(f"math500={path}")
    (tmp_path / "whole.json").write_text(json.dumps(rows, indent=1))
    assert read_data_set(f"gsm8k={tmp_path}/whole.json") == read_data_set(f"gsm8k={path}")
    (tmp_path / "table.csv").write_text("turns\nfirst\n")
    with pytest.raises(dd.InputError, match="JSON or Parquet"):
        read_data_set(f"mt-bench={tmp_path}/table.csv")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(dd.InputError, match=r"ddtree-jax\[datasets\]"):
        read_data_set("gsm8k")
    with pytest.raises(dd.InputError, match=r"ddtree-jax\[plots\]"):
        plots.round_lengths({"tree": [1]})


def test_the_papers_experiment_has_a_published_figure_for_every_cell():
    paper = read_experiment(Path(__file__).parents[2] / "eval" / "paper.toml")
    assert set(paper.datasets) == set(DATA_SETS)
    pair = (paper.target, paper.drafter)
    for name in paper.datasets:
        for temperature in paper.temperatures:
            chain, tree = (published(*pair, name, temperature, m) for m in paper.methods)
            assert chain.speed_up < chain.tau < tree.tau
    assert published(*pair, "math500", 0.0, "best-first") == (7.52, 10.73)
    assert published(*pair, "mt-bench", 1.0, "chain") == (2.30, 3.77)
    assert published(paper.target, "mine", "gsm8k", 0.0, "chain") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a data set"),
        ("datasets = [", "not valid TOML"),
        ('datasets = "gsm8k"', "use a list"),
        ('datasets = ["gsm9k"]', "one of math500, gsm8k, aime24"),
        ('datasets = ["gsm8k"]\nbudget = [3]', "did you mean 'budgets'"),
        ('datasets = ["gsm8k"]\nbudgets = [1.5]', "each item a whole number"),
        ('datasets = ["gsm8k"]\nmethods = ["bush"]', "one of best-first"),
        ('datasets = ["gsm8k"]\ntemperatures = [-1]', "temperature cannot be"),
    ],
)
def test_a_bad_experiment_file(text, message, tmp_path):
    (tmp_path / "e.toml").write_text(text)
    with pytest.raises(dd.InputError, match=message):
        read_experiment(tmp_path / "e.toml")


def test_fitting_finds_a_rule_that_no_log_linear_model_holds():
    random, cases, options = np.random.default_rng(0), 16_000, 5
    features = np.zeros((cases, len(FEATURES), options), "f")
    features[:, [0, -1]] = random.normal(size=(cases, 2, options))
    of_path = np.zeros((cases, len(PATH_FEATURES)), "f")
    of_path[:, 0], of_path[:, -1] = 1, random.choice([3, 7], cases)
    possible = random.random((cases, options)) < [1, 1, 1, 0.5, 1]
    scores = np.where(possible, 2 * features[:, 0] + (of_path[:, -1:] - 5) * features[:, -1], -99)
    labels = (scores + random.gumbel(size=scores.shape)).argmax(-1)
    evidence = Evidence(np.zeros(possible.shape, int), possible, features, of_path)
    guess = Fitted.guess().weights["greedy"]
    (weights, network), _ = fit_model(Cases(evidence, labels, 0 * labels), guess, silent_network())
    found = np.exp(weigh(evidence, weights, network(evidence)))
    wanted = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    assert np.abs(found - wanted).sum(-1).mean() < 0.1
    few = Cases(evidence, labels, 0 * labels).take(np.arange(64))
    (weights, network), _ = fit_model(few, weights, network)
    assert np.abs(np.exp(weigh(evidence, weights, network(evidence))) - wanted).sum(-1).mean() < 0.3
