"""What a release offered keeps working, and what users stored with it keeps opening.

fixtures/stored holds a small file of each format, written by fixtures/make_stored.sh. Never write
one again: when a format changes, keep the old file and add a new one.
"""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.decode.estimates import Costs
from ddtree_jax.decode.shaping import read_fitted
from ddtree_jax.evaluation import Recording, Replay, read_trace
from tests import cases, surface

CASE = "qwen2-sliding-target"
STORED, ROWS = cases.FIXTURES / "stored", cases.expected(CASE)["rows"]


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


def test_a_drafter_with_its_fitted_shapes():
    drafter = dd.load_drafter(STORED / "run/drafter", cases.pair(CASE)[0])
    assert (drafter.config.block_size, drafter.config.feature_layers) == (3, (1,))
    assert read_fitted(STORED / "run/drafter/shapes.npz").counts.total > 0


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
