"""What a run keeps of its start, what it says of its result, and variants of a built-in kind."""

import dataclasses
import json
import math
import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.drafters.fitted_file import fitted_bytes, fitted_of
from ddtree_jax.evaluation.recorded.fitting import starting_shapes
from ddtree_jax.evaluation.statistics import Rounds
from ddtree_jax.training import Document, new_drafter, read_recipe, setup, train
from ddtree_jax.training.deadline import NO_DEADLINE
from ddtree_jax.training.run import finishing, run_folder
from ddtree_jax.training.run.export import export
from ddtree_jax.training.run.report import Report
from ddtree_jax.tree.ngrams import Counts
from tests import cases

pytestmark = pytest.mark.slow

CASE = "sliding-drafter"
GATED = f"{Path(__file__).parents[2]}/examples/gated.py:Gated"
SIZES = {"layers": 1, "block_size": 4, "feature_layers": [0, 2]}


@pytest.fixture(scope="module")
def recipe_with(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    lines = [f'{{"input_ids": [{n}, 5, {n + 9}]}}\n' for n in range(8, 24)]
    (folder / "prompts.jsonl").write_text("".join(lines))
    keys = {"target": str(cases.FIXTURES / CASE / "target"), "steps": 3}
    keys |= {"prompts": [str(folder / "prompts.jsonl")], "optimiser.name": "adamw"}
    keys |= {"corpus.folder": str(folder / "corpus"), "corpus.cache_features": False}
    keys |= {"corpus.max_new_tokens": 24, "batch.row_length": 80, "batch.anchors": 12}
    return lambda **changes: read_recipe(None, **keys | changes)


def counted(*tokens):
    return [Document(np.array(tokens), np.ones(len(tokens), bool))]


def test_counts_add_up_over_many_additions_and_in_a_grown_table():
    random = np.random.default_rng(0)
    texts = [random.zipf(1.5, 40) % 50 for _ in range(300)]
    counts = Counts.of(counted(*texts[0]), 2**10).grown(2**17)
    for text in texts[1:]:
        counts = counts.plus(counted(*text))
    wanted = np.bincount(np.concatenate(texts), minlength=50)
    assert counts.total == wanted.sum()
    errors = np.log(counts.of_tokens(50) / wanted)
    assert abs(np.median(errors)) < 0.15
    assert errors.std() < 0.6  # Each addition is rounded at random, to a few bits.


def test_fine_tuning_adds_to_what_it_started_with_and_says_what_it_gained(recipe_with, tmp_path):
    target, start = cases.pair(CASE)
    shapes = starting_shapes(Counts.of(counted(*[7] * 4096), 2**10), False)
    shortlist = tuple(range(0, target.config.vocab_size, 2))
    known = {"shapes": fitted_bytes(shapes), "shortlist": shortlist}
    start = start.replace(metadata=dataclasses.replace(start.metadata, **known))
    dd.save_drafter(start, tmp_path / "start")
    folder = train(recipe_with(**{"drafter.start_from": str(tmp_path / "start")}), tmp_path / "run")

    result = dd.load_drafter(folder, target)
    assert set(result.metadata.shortlist) > set(shortlist)
    counts = fitted_of(result).counts
    assert counts.total > 4096 + 100
    assert counts.of_tokens(8)[7] == pytest.approx(4096, 0.3)

    card = (folder / "README.md").read_text()
    assert re.findall(r"^drafter\.(\w+)", card, re.MULTILINE) == ["start_from"]
    export(tmp_path / "run", tmp_path / "exported")
    assert (tmp_path / "exported/shapes.npz").read_bytes() == result.metadata.shapes

    report = Report.read(tmp_path / "run")
    for sentence, _ in report.sentences():
        assert sentence in " ".join((folder / "README.md").read_text().split())
    prompts = [
        json.loads(x)["input_ids"] for x in Path(recipe_with().prompts[0]).read_text().splitlines()
    ]
    options = {"policy": dd.FixedBudget(15), "max_new_tokens": 24}
    for drafter, found in (
        (start, report.start),
        (dd.load_drafter("lookup", target), report.lookup),
    ):
        decoded = [list(reply.rounds) for reply in dd.generate(target, drafter, prompts, **options)]
        assert len(found) == 4
        assert all(rounds in decoded for rounds in found)


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        ([[3, 3]] * 4, "is better than its start, which has 2.00: +50%"),
        ([[2, 2, 2]] * 4, "is no better than its start"),
        ([[6], [6], [1, 1, 2, 2], [1, 1, 2, 2]], "is not clearly better than its start"),
    ],
)
def test_a_result_that_is_no_better_is_a_warning(result, verdict):
    report = Report([[2, 2, 2]] * 4, [[6]] * 4, {}, 0.0, result, "ngram")
    _, (start, is_warning), (lookup, is_worse) = report.sentences()
    assert verdict in start
    assert is_warning == ("is better" not in verdict)
    assert is_worse
    assert "is no better than `lookup`, which has 6.00" in lookup


@pytest.mark.parametrize(
    ("was_fitted", "half", "is_refitted"),
    [
        (True, [[6], [1, 1, 2, 2]], False),
        (True, [[3, 3]] * 2, True),
        (False, [[6], [1, 1, 2, 2]], True),
    ],
)
def test_fitted_shapes_change_only_for_a_clear_gain(was_fitted, half, is_refitted, recipe_with):
    rounds = [[Rounds(each)] for each in ([[2, 2, 2]] * 4, half, half)]
    with mock.patch.multiple(
        finishing,
        held_out_rounds=mock.Mock(side_effect=rounds),
        fitted_of=lambda _: mock.Mock(counts=was_fitted),
        _with_corpus=lambda *_: "as it was",
        fitting=mock.Mock(),
        record=mock.MagicMock(),
    ):
        prompts = {place: [1] for place in range(4)}
        fitted, _ = finishing._fit(None, None, mock.Mock(), recipe_with(), prompts, NO_DEADLINE)
    assert (fitted != "as it was") == is_refitted


def test_a_variant_with_its_change_off_has_the_built_in_kinds_very_losses(recipe_with, tmp_path):
    def losses(name, **drafter):
        keys = {f"drafter.{key}": value for key, value in (SIZES | drafter).items()}
        train(recipe_with(**keys, **{"corpus.held_out": 0}), tmp_path / name, fit=False)
        return [record["loss"] for record in run_folder.read_metrics(tmp_path / name)]

    assert losses("off", kind=GATED, gate=False) == losses("built-in") != losses("on", kind=GATED)
    gated = dd.load_drafter(tmp_path / "on/drafter", cases.pair(CASE)[0], kind=GATED)
    assert gated.config.gate


def test_a_variant_starts_from_a_drafter_of_its_built_in_kind(recipe_with):
    target, start = cases.pair(CASE)
    keys = {"drafter.kind": GATED, "drafter.start_from": str(cases.FIXTURES / CASE / "drafter")}
    skeleton = setup.drafter_skeleton(target, recipe_with(**keys).drafter)
    first = setup.first_drafter(target, skeleton, start, 0, np.zeros(target.config.vocab_size))
    old, new = start.names.published(start), first.names.published(first)
    assert {name.split(".")[-2] for name in new.keys() - old.keys()} == {"gate_proj"}
    for name, array in old.items():
        np.testing.assert_array_equal(new[name], array)


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_a_new_drafter_starts_near_chance_however_large_the_targets_head_is(kind):
    target = cases.pair(CASE)[0]
    target = target.replace(head=jax.tree.map(lambda x: 40 * x, target.head))
    drafter = new_drafter(target, kind=kind, feature_layers=[0, 1, 2])
    state = cases.prefill(target, drafter, dd.new_state(target, drafter, cases.prompts(CASE)[:1]))
    tree = dd.build(dd.BestFirst(1), cases.draft(target, drafter, state))
    assert tree.log_prob[0, 1] < math.log(0.5)
