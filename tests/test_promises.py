"""What a release offered keeps working, and what users stored with it keeps opening.

fixtures/stored holds a small file of each format, written by fixtures/make_stored.sh and
make_half_done.py. Each `bundled.recording` is its release's answer to "Name a planet.". Never
write one again: when a format changes, add a new file.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.drafters.dflash.model import DFlash
from ddtree_jax.drafters.fitted_file import fitted_of
from ddtree_jax.engine.costs import Costs
from ddtree_jax.evaluation import (
    Experiment,
    Recording,
    Replay,
    evaluate,
    migrations,
    read_trace,
)
from ddtree_jax.evaluation.live import benchmark
from ddtree_jax.files.storage import read_manifest
from ddtree_jax.layers.linear import join
from ddtree_jax.training import new_drafter, read_recipe, recipe, train
from ddtree_jax.training.run import run_folder
from tests import cases, surface

pytestmark = pytest.mark.slow

CASE = "qwen2-sliding-target"
STORED, ROWS = cases.FIXTURES / "stored", cases.expected(CASE)["rows"]
HALF_DONE = json.loads((STORED / "half-done/expected.json").read_text())


def test_every_recorded_name_argument_flag_and_key_is_still_offered():
    now = surface.surface()
    for name, before in json.loads(surface.RECORD.read_text()).items():
        positional = [each for each in before if each[0] != "*"]
        assert now[name][: len(positional)] == positional, name
        assert set(before) <= set(now[name]), name
        assert all(each.endswith("=") for each in set(now[name]) - set(before)), name


def test_everything_offered_is_recorded():
    assert surface.surface() == json.loads(surface.RECORD.read_text()), (
        "run python -m tests.surface"
    )


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The run's recipe names its target and prompts relative to the fixtures."""
    shutil.copytree(STORED, tmp_path / "stored")
    shutil.copytree(cases.FIXTURES / CASE, tmp_path / CASE)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "stored"


def test_a_run_with_its_corpus_features_and_checkpoint(stored):
    def contents():
        return {path: path.read_bytes() for path in stored.glob("run/[cf]*/*.safetensors")}

    before = contents()
    assert main(["train", "--recipe", "stored/recipe.toml", "--output", "stored/run"]) == 0
    assert (len(before), contents()) == (2, before)
    assert main(["export", "stored/run", "--output", "exported"]) == 0
    weights = (
        safetensors.numpy.load_file(f"{f}/model.safetensors")
        for f in ("exported", "stored/run/drafter")
    )
    np.testing.assert_equal(*weights)


def goes_on(name, **changes):
    """Returns the losses of all six steps, of which the run has taken three."""
    run = Path("stored/half-done", name)
    assert len(run_folder.read_metrics(run)) == 3
    train(dataclasses.replace(read_recipe(run.with_suffix(".toml")), **changes), run)
    assert main(["export", str(run), "--step", "3", "--output", "exported"]) == 0
    return [line["loss"] for line in run_folder.read_metrics(run)]


def test_a_half_done_run_goes_on_with_the_same_losses(stored):
    assert goes_on("dflash2") == pytest.approx(HALF_DONE["losses"]["dflash2"], rel=1e-4)


def test_so_it_does_after_a_key_is_added_and_weights_are_joined(stored, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Later(recipe.BatchRecipe):
        added: int = 7

    target, declare = cases.pair(CASE)[0], DFlash.declare
    monkeypatch.setattr(DFlash, "declare", lambda *given: join(declare(*given)))
    assert len(new_drafter(target).layers[0].mlp.gate_and_up.parts) == 1
    joined = dd.load_drafter(f"{CASE}/drafter", target)
    Recording.load(STORED / "answer.recording").check_models(target, joined)
    later = Later(row_length=64, anchors=4)
    with pytest.raises(dd.InputError, match=r"batch\.added = 7, not 8"):
        goes_on("reduced", batch=dataclasses.replace(later, added=8))
    losses = goes_on("reduced", batch=later)
    assert losses == pytest.approx(HALF_DONE["losses"]["reduced"], rel=1e-4)


@pytest.mark.parametrize("kind", ["corpus", "features"])
def test_a_changed_target_reuses_nothing_although_format_1_gives_it_the_same_digest(stored, kind):
    def change(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= -1

    cases.edited(f"{CASE}/target", Path("changed"), tensors=change)
    folder = {"corpus.folder": "stored/run/corpus"}
    if kind == "features":
        folder = {"corpus.features_folder": "stored/run/features"}
    with pytest.raises(dd.InputError, match=f"the {kind} in .* a target with other weights"):
        train(read_recipe("stored/recipe.toml", target="changed", **folder), "new")


def test_a_half_done_experiment_goes_on(stored, monkeypatch):
    monkeypatch.setattr(benchmark, "environment", lambda _: {"ddtree-jax": "9.9"})
    options = {"methods": ("tree",), "budgets": (2,), "count": 2, "max_new_tokens": 6}
    experiment = Experiment(datasets=(f"{CASE}/prompts.jsonl",), **options)
    assert str(benchmark.default_folder(experiment)) == HALF_DONE["results folder"]
    target, other = cases.pair(CASE)
    folder = stored / "half-done/results"
    first = (folder / "answers/0-0-00000.json").read_bytes()
    with pytest.raises(dd.InputError, match="made with models"):
        evaluate(target, other, experiment, folder)
    experiment = dataclasses.replace(experiment, drafter="stored/run/drafter")
    report = evaluate(target, dd.load_drafter(experiment.drafter, target), experiment, folder)
    assert [result.answers for result in report.results] == [2, 2]
    assert (folder / "answers/0-0-00000.json").read_bytes() == first


def test_an_experiment_with_an_earlier_bundled_drafter_is_kept_beside_the_new_one(
    stored, monkeypatch
):
    folder, (target, new) = stored / "half-done/results", cases.pair(CASE)
    first = (folder / "answers/0-0-00000.json").read_bytes()
    own = read_manifest(folder, "experiment", 2)[1]["models"]["drafter"]
    released = Recording.load(STORED / "bundled.recording").models["drafter"]
    manifest = folder / "experiment.json"
    manifest.write_text(manifest.read_text().replace(own, released))
    monkeypatch.setattr(migrations, "BUNDLED_DRAFTER", new.metadata.folder)
    experiment = Experiment((f"{CASE}/prompts.jsonl",), ("chain",), count=1, max_new_tokens=2)
    assert [result.answers for result in evaluate(target, new, experiment, folder).results] == [
        1,
        1,
    ]
    aside = folder.with_name("results-earlier-drafter")
    assert (aside / "answers/0-0-00000.json").read_bytes() == first


@pytest.mark.parametrize("folder", HALF_DONE["digests"])
def test_a_recording_of_any_family_is_still_known_as_its_pairs(folder):
    target, own = (
        dd.load_target(cases.FIXTURES / folder),
        (cases.FIXTURES / folder).parent / "drafter",
    )
    as_recorded = {"layers": 1, "feature_layers": list(range(target.config.depth))}
    drafter = dd.load_drafter(own, target) if own.exists() else new_drafter(target, **as_recorded)
    recording = Recording((), HALF_DONE["digests"][folder])
    recording.check_models(target, drafter)
    with pytest.raises(dd.InputError, match="another drafter"):
        recording.check_models(target, drafter.with_block_size(2))


def test_a_drafter_with_its_fitted_shapes():
    drafter = dd.load_drafter(STORED / "run/drafter", cases.pair(CASE)[0])
    assert (drafter.config.block_size, drafter.config.feature_layers) == (3, (1,))
    assert fitted_of(drafter).counts.total > 0


def test_a_recording_replays_the_reference_rounds():
    outcome = Replay(*cases.pair(CASE), Recording.load(STORED / "answer.recording"))(
        dd.BestFirst(3)
    )
    [rounds] = outcome.rounds
    assert (sum(rounds), rounds[:-1]) == (9, ROWS[0]["rounds"]["tree:3"][: len(rounds) - 1])


def test_a_trace_and_a_cost_table():
    first = read_trace(STORED / "trace.jsonl")[0][0]
    assert len(first.accepted) == ROWS[0]["rounds"]["tree:3"][0]
    assert Costs.load(STORED / "costs.json").seconds(1, 3) > 0
