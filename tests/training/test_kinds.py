"""Training DSpark, Domino and EAGLE-3: their papers' losses, and whole runs."""

import contextlib

import numpy as np
import pytest
import scipy.special

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.training import TrainState, loop, read_recipe, train
from ddtree_jax.training.recipe import LossRecipe
from ddtree_jax.training.run import run_folder
from ddtree_jax.training.setup import make_objective
from tests import cases
from tests.drafters.test_heads import HEADS, expected, loaded, the_target
from tests.training.test_runs import losses, weights
from tests.training.test_step import SGD, step

pytestmark = pytest.mark.slow

CASE = cases.FIXTURES / "qwen3"
SIZES = {
    "dspark": {"markov_rank": 8, "markov_head_type": "rnn", "vocabulary": 90},
    "domino": {"emb_dim": 8, "gru_hidden_dim": 8},
    "eagle3": {"vocabulary": 90},
}


def default_loss(name, progress=1.0):
    drafter, batch = loaded(name)
    objective = make_objective(read_recipe(None, **{"drafter.kind": drafter.kind}), the_target())
    state = TrainState.create(drafter, SGD)
    return step(the_target(), state, batch, SGD, objective, progress)[1].loss


@pytest.mark.parametrize(
    "name",
    [
        "specforge-dspark-rnn",
        "specforge-domino",
        pytest.param("specforge-domino-fill-in", marks=pytest.mark.exhaustive),
        pytest.param("exported-dspark", marks=pytest.mark.exhaustive),
    ],
)
def test_the_default_loss_is_specforges(name):
    """Domino's is at 0.3 of the uncorrected loss, which SpecForge reaches at 0.35 of a run."""
    np.testing.assert_allclose(default_loss(name, 0.35), expected(name)["loss"], rtol=1e-4)


@pytest.mark.exhaustive
def test_eagle3_distils_over_its_own_vocabulary_with_weights_of_powers_of_08():
    (drafter, batch), ours = loaded("exported-eagle3"), expected("exported-eagle3")["logits"]
    ids = np.asarray(drafter.head(the_target()).vocabulary)
    before = np.asarray(batch.anchors)[0, :, None] + np.arange(drafter.depth)
    theirs = np.asarray(cases.forward(the_target(), batch.tokens)[0])[0, before][..., ids]
    each = -(scipy.special.softmax(theirs, -1) * scipy.special.log_softmax(ours, -1)).sum(-1)
    counted = 0.8 ** np.arange(drafter.depth) * np.isin(batch.tokens[0, before + 1], ids)
    wanted = np.average(each, weights=counted)
    np.testing.assert_allclose(default_loss("exported-eagle3"), wanted, rtol=1e-4)


def test_a_recipe_overrides_the_loss_of_its_kind_key_by_key():
    def loss(**keys):
        return read_recipe(None, **{key.replace("__", "."): x for key, x in keys.items()}).loss

    assert loss() == loss(drafter__kind="dflash2") == LossRecipe()
    assert loss(drafter__kind="dspark") == LossRecipe("l1", 1.0, "decay", 4.0)
    assert loss(drafter__start_from=str(HEADS / "deepspec-dspark")) == loss(drafter__kind="dspark")
    named = loss(drafter__kind="dspark", loss__labels="distribution", loss__weights="d-pace")
    assert named == LossRecipe("distribution", 1.0, "d-pace", 4.0)


def test_a_curriculum_needs_a_correction():
    drafter, batch = loaded("modelopt-dflash-window")
    objective = make_objective(read_recipe(None, **{"loss.curriculum": 0.5}), the_target())
    with pytest.raises(dd.InputError, match="no correction to phase in"):
        step.trace(the_target(), TrainState.create(drafter, SGD), batch, SGD, objective)


def recipe_of(drafter, **more):
    table = {
        "target": str(CASE / "target"),
        "prompts": [str(CASE / "prompts.jsonl")],
        "steps": 60,
        "corpus": {"max_new_tokens": 24, "batch_size": 1},
        "drafter": drafter,
        "batch": {"rows": 2, "row_length": 80, "anchors": 12},
        "optimiser": {"name": "adamw", "learning_rate": 0.01},
    }
    return read_recipe(None, **table | more)


@pytest.mark.parametrize(
    "kind",
    [
        ("domino"),
        *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in ("dspark", "eagle3")),
    ],
)
def test_a_run_learns_resumes_and_exports(kind, tmp_path, monkeypatch):
    recipe = recipe_of({"kind": kind, "layers": 1, "block_size": 4, **SIZES[kind]})
    unbroken = train(recipe, tmp_path / "a", fit=False)
    assert np.mean(losses(tmp_path / "a")[-5:]) < 0.85 * losses(tmp_path / "a")[0]
    assert run_folder.read_metrics(tmp_path / "a")[-1]["tau_tree"] > 1.2

    answers = iter([False] * 10 + [True])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        signals = contextlib.nullcontext(answers.__next__)
        patch.setattr(loop, "_deferred_signals", lambda: signals)
        train(recipe, tmp_path / "b", fit=False)
    train(recipe, tmp_path / "b", fit=False)
    assert main(["export", str(tmp_path / "b"), "--output", str(tmp_path / "c")]) == 0
    np.testing.assert_equal(weights(tmp_path / "c"), weights(unbroken))

    drafter = dd.load_drafter(tmp_path / "c", the_target())
    [reply] = dd.generate(the_target(), drafter, cases.prompts("qwen3")[1:2], max_new_tokens=16)
    assert (drafter.kind, drafter.depth) == (kind, 3)
    assert reply.token_ids == cases.expected("qwen3")["rows"][1]["token_ids"][:16]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["modelopt-dspark-gated", "deepspec-dspark", "specforge-domino"])
def test_a_run_goes_on_from_anothers_drafter_on_a_mesh_in_bfloat16(name, tmp_path):
    optimiser = {"learning_rate": 1e-6, "dtype": "bfloat16"}
    recipe = recipe_of({"start_from": str(HEADS / name)}, steps=2, optimiser=optimiser)
    after, before = weights(train(recipe, tmp_path, mesh=(2, 1), fit=False)), weights(HEADS / name)
    assert None not in losses(tmp_path)
    for key, values in before.items():
        if key not in ("embed_tokens.weight", "lm_head.weight"):
            key = key.replace("confidence_proj", "confidence_head.proj")
            found = after.get(key, after.get(f"markov_head.{key}"))
            np.testing.assert_allclose(found.astype("f"), values.astype("f"), 1e-2, 1e-4)
