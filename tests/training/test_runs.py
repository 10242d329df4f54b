"""Whole runs, on a tiny target."""

import contextlib
import dataclasses
import errno
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.drafters import Anchors
from ddtree_jax.drafters.fitted_file import fitted_of
from ddtree_jax.files.storage import locked, read_manifest
from ddtree_jax.training import TrainState, deadline, loop, read_recipe, train
from ddtree_jax.training.data.corpus import read_documents
from ddtree_jax.training.run import run_folder
from ddtree_jax.training.run.checkpoints import Checkpoints
from ddtree_jax.training.run.preparation import prepare_data
from ddtree_jax.training.run.trackers import tracking
from ddtree_jax.training.sizing import step_memory
from tests import cases

pytestmark = pytest.mark.slow

CASE = cases.FIXTURES / "sliding-drafter"
RECIPE = """
target = '{case}/target'
prompts = ['{case}/prompts.jsonl']
steps = 40
save_every = 7
evaluate_every = 100
corpus.max_new_tokens = 24
corpus.batch_size = 1
corpus.folder = '{shared}/corpus'
corpus.features_folder = '{shared}/features'
drafter = {{ layers = 1, block_size = 4, feature_layers = [0, 2] }}
loss.weights = 'decay'
batch = {{ rows = 2, row_length = 80, anchors = 12 }}
optimiser = {{ name = 'adamw', learning_rate = 0.005 }}
"""
TRACK = ("--track", "tensorboard")


@pytest.fixture(scope="module")
def recipe_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "recipe.toml").write_text(RECIPE.format(case=CASE, shared=folder))
    return folder / "recipe.toml"


@pytest.fixture(scope="module")
def unbroken(recipe_file):
    run = recipe_file.parent / "run"
    assert main(["train", "--recipe", str(recipe_file), "--output", str(run), *TRACK]) == 0
    return run


def launch(recipe_file, run, *flags, **environment):
    command = [
        sys.executable,
        "-m",
        "ddtree_jax",
        "train",
        "--recipe",
        recipe_file,
        "--output",
        run,
    ]
    return subprocess.Popen([*command, *flags], env=os.environ | environment)


def weights(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def losses(run):
    return [record["loss"] for record in run_folder.read_metrics(run)]


def test_a_run_learns_and_leaves_a_drafter_that_loads(unbroken):
    records = run_folder.read_metrics(unbroken)
    assert [record["step"] for record in records] == list(range(1, 41))
    assert np.mean(losses(unbroken)[-5:]) < 0.7 * records[0]["loss"]
    assert records[-1]["tau_tree"] > 1.2
    drafter = dd.load_drafter(unbroken / "drafter", cases.pair("sliding-drafter")[0])
    assert drafter.config.feature_layers == (0, 2)
    assert "steps = 40" in (unbroken / "drafter/README.md").read_text()


def test_a_run_leaves_its_plot_and_its_curves_for_tensorboard(unbroken):
    assert (unbroken / "metrics.png").read_bytes().startswith(b"\x89PNG")
    [events] = (unbroken / "tensorboard").iterdir()
    assert events.read_bytes().count(b"accuracy/slot_1") == 40


def test_wandb_gets_each_step_and_the_same_id_after_a_restart(recipe_file, tmp_path):
    wandb, record = mock.Mock(), {"step": 3, "loss": 1.5, "accuracy": [0.25]}
    for done in (0, 2):
        with tracking({"wandb": wandb}, tmp_path, read_recipe(recipe_file), done) as track:
            track(record)
    first, second = wandb.init.call_args_list
    assert first.kwargs["id"] == second.kwargs["id"]
    wandb.init().log.assert_called_with({"loss": 1.5, "accuracy/slot_1": 0.25}, step=3)


def test_a_dry_run_needs_no_weights_and_splits_the_state(recipe_file, tmp_path):
    (tmp_path / "config.json").write_bytes((CASE / "target/config.json").read_bytes())
    recipe = read_recipe(recipe_file, target=str(tmp_path))
    whole, split = step_memory(recipe), step_memory(recipe, (2, 1))
    target = cases.pair("sliding-drafter")[0]
    assert whole.target == sum(x.nbytes for x in jax.tree.leaves(target))
    assert 0.5 * whole.state <= split.state < 0.6 * whole.state


def test_a_save_that_fails_loses_no_earlier_checkpoint(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    state = TrainState.create(cases.pair("sliding-drafter")[1], optax.sgd(1.0))
    full = OSError(errno.ENOSPC, "No space left on device")
    failing = contextlib.closing(Checkpoints(run, {}))
    rename = mock.patch("os.rename", side_effect=full)
    with rename, pytest.raises(OSError, match="No space"), failing as checkpoints:
        checkpoints.save(41, state)
    with contextlib.closing(Checkpoints(run, {})) as checkpoints:
        assert checkpoints.steps == [28, 35, 40]
    assert main(["export", str(run), "--output", str(tmp_path / "kept")]) == 0
    np.testing.assert_equal(weights(tmp_path / "kept"), weights(unbroken / "drafter"))


def untrained_state():
    return TrainState.create(cases.pair("sliding-drafter")[1], optax.sgd(1.0))


def save_on_a_full_disk(folder):
    state, checkpoints = untrained_state(), Checkpoints(folder, {})
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    with pytest.raises(OSError, match=r"too large: .*checkpoints"), contextlib.closing(checkpoints):
        checkpoints.save(2, state)


def test_a_full_disk_at_a_checkpoint_is_one_error_and_its_remains_are_cleared(tmp_path, capfd):
    state = untrained_state()
    with contextlib.closing(Checkpoints(tmp_path, {})) as checkpoints:
        checkpoints.save(1, state)
    # A failed save's threads write on for a moment, so its process ends first, as a run's does.
    failing = multiprocessing.get_context("spawn").Process(
        target=save_on_a_full_disk, args=[tmp_path]
    )
    failing.start()
    failing.join()
    assert (failing.exitcode, "Traceback" in capfd.readouterr().err) == (0, False)
    assert len(os.listdir(tmp_path / "checkpoints")) == 2
    # Orbax clears them in the background, and only a save waits for that.
    with contextlib.closing(Checkpoints(tmp_path, {}, is_writer=True)) as checkpoints:
        checkpoints.save(3, state)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["1", "3"]


def test_four_devices_match_one(recipe_file, unbroken, tmp_path):
    train(read_recipe(recipe_file), tmp_path, mesh=(2, 2))
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), rtol=1e-3)


def test_a_kill_and_then_a_sigterm_change_no_weight(recipe_file, unbroken, tmp_path, monkeypatch):
    with launch(recipe_file, tmp_path) as process:
        while process.poll() is None and len(run_folder.read_metrics(tmp_path)) < 14:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL

    def terminate_at_30(folder, record, append=run_folder.append_metrics):
        append(folder, record)
        if record["step"] == 30:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(run_folder, "append_metrics", terminate_at_30)
    with pytest.raises(KeyboardInterrupt):
        train(read_recipe(recipe_file), tmp_path)
    assert (tmp_path / "checkpoints/30").is_dir()
    train(read_recipe(recipe_file), tmp_path)
    np.testing.assert_equal(weights(tmp_path / "drafter"), weights(unbroken / "drafter"))
    assert losses(tmp_path) == losses(unbroken)


@pytest.mark.exhaustive
def test_two_processes_match_one(recipe_file, unbroken, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"DDTREE_COORDINATOR": address, "JAX_NUM_CPU_DEVICES": "1"}
    shared["JAX_COORDINATOR_BIND_ADDRESS"] = address
    processes = [
        launch(recipe_file, tmp_path, "--mesh", "2,1", DDTREE_PROCESS=f"{index}/2", **shared)
        for index in range(2)
    ]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), rtol=1e-3)


def test_export_writes_any_kept_checkpoint(unbroken, tmp_path, capsys):
    def export(name, *flags):
        return main(["export", str(unbroken), "--output", str(tmp_path / name), *flags])

    assert (export("last"), export("earlier", "--step", "28")) == (0, 0)
    np.testing.assert_equal(weights(tmp_path / "last"), weights(unbroken / "drafter"))
    assert (
        weights(tmp_path / "earlier")["fc.weight"] != weights(tmp_path / "last")["fc.weight"]
    ).any()
    assert (export("last"), export("absent", "--step", "5")) == (2, 2)
    assert "use 28 or 35 or 40" in capsys.readouterr().err


def test_a_changed_recipe_and_a_second_writer_are_refused(recipe_file, unbroken):
    with pytest.raises(dd.InputError, match="made with seed = 0, not 1"):
        train(read_recipe(recipe_file, seed=1), unbroken)
    with locked(unbroken), pytest.raises(dd.InputError, match="another run"):
        train(read_recipe(recipe_file), unbroken)


def test_a_drafter_reads_no_further_back_than_its_documents_were_long(recipe_file, unbroken):
    target = dd.load_target(CASE / "target")
    drafter = dd.load_drafter(unbroken / "drafter", target)
    lengths = [len(d.tokens) for d in read_documents(recipe_file.parent / "corpus", target)]
    window = min(max(lengths), 80)
    assert drafter.metadata.window == window

    @jax.jit
    def states(features):
        cache = drafter.cache_of(target, jnp.ones((1, 101), int), features)
        return drafter.states(target, cache, Anchors(*jnp.array([[[1]], [[100]], [[0]]]), 3))

    features = jax.random.normal(jax.random.key(0), (1, 101, 2, target.config.hidden_size))
    np.testing.assert_array_equal(states(features.at[0, : 100 - window].mul(-1)), states(features))
    assert (states(features.at[0, 100 - window].mul(-1)) != states(features)).any()


def test_a_run_on_int8_answers_goes_on_without_the_drafter_that_it_started_from(
    recipe_file, unbroken, tmp_path
):
    start = shutil.copytree(unbroken / "drafter", tmp_path / "start")
    folders = {f"corpus.{key}": str(tmp_path / key) for key in ("folder", "features_folder")}
    keys = folders | {"corpus.weights": "int8", "drafter.start_from": str(start)}
    recipe = read_recipe(recipe_file, steps=2, **keys)
    weights = train(recipe, tmp_path / "run", fit=False) / "model.safetensors"
    author = read_manifest(tmp_path / "folder", "corpus", 2)[1]["target"]
    assert author == dd.load_target(recipe.target, weights="int8").identity()
    before = weights.read_bytes()
    shutil.rmtree(start), weights.unlink()
    train(recipe, tmp_path / "run", fit=False)
    assert weights.read_bytes() == before


def test_steps_that_are_not_finite_are_reported_and_then_stop_the_run(
    recipe_file, unbroken, tmp_path
):
    recipe = read_recipe(recipe_file)
    started = dataclasses.replace(recipe.drafter, start_from=str(unbroken / "drafter"))
    with pytest.raises(dd.InputError, match="8 steps in a row"):
        train(
            dataclasses.replace(recipe, drafter=started),
            tmp_path,
            loss=lambda scores: (jnp.nan * scores.cross_entropy, 1.0 * scores.valid),
        )
    records = run_folder.read_metrics(tmp_path)
    assert len(records) == loop.MAX_SKIPPED_STEPS - 1
    assert all(record["skipped_documents"] and record["loss"] is None for record in records)
    assert main(["export", str(tmp_path), "--output", str(tmp_path / "kept")]) == 0
    np.testing.assert_equal(weights(tmp_path / "kept"), weights(unbroken / "drafter"))


QUICK = {
    "drafter.kind": "ubtree",
    "drafter.causal": True,
    "batch.short_block": 3,
    "loss.vocabulary": 64,
    "loss.sampled": 8,
    "optimiser.dtype": "bfloat16",
}


@pytest.mark.exhaustive
def test_ubtree_leaves_a_dflash2_drafter_whose_selector_has_learnt(recipe_file, tmp_path):
    run, target = tmp_path / "run", cases.pair("sliding-drafter")[0]
    folder = train(read_recipe(recipe_file, **QUICK), run)
    records = run_folder.read_metrics(run)
    assert [len(record["accuracy"]) for record in records[:4]] == [3, 2, 2, 3]
    assert np.mean(losses(run)[-5:]) < 0.7 * records[0]["loss"]
    drafter = dd.load_drafter(folder, target)
    assert (drafter.kind, drafter.config.causal) == ("dflash2", (True,))
    assert np.abs(drafter.selector.successors).min(0).max() > 0  # also where no token occurred
    assert main(["export", str(run), "--output", str(tmp_path / "last")]) == 0
    np.testing.assert_equal(weights(tmp_path / "last"), weights(folder))
    assert train(read_recipe(recipe_file, **QUICK), run) == folder


def test_minutes_shorten_the_schedule_and_the_run_then_counts_as_done(
    recipe_file, unbroken, tmp_path, monkeypatch
):
    def one_second_a_step():
        return len(run_folder.read_metrics(tmp_path))

    monkeypatch.setattr(deadline, "time", mock.Mock(monotonic=one_second_a_step))
    train(read_recipe(recipe_file), tmp_path, minutes=0.2)
    assert len(losses(tmp_path)) == 13
    assert losses(tmp_path)[:3] == losses(unbroken)[:3]
    assert losses(tmp_path)[3] != losses(unbroken)[3]
    assert "steps = 13" in (tmp_path / "drafter/README.md").read_text()
    train(read_recipe(recipe_file), tmp_path)
    assert len(losses(tmp_path)) == 13
    with pytest.raises(dd.InputError, match="minutes cannot be 0"):
        train(read_recipe(recipe_file), tmp_path, minutes=0)


def test_a_run_ends_with_fitted_shapes_which_fit_may_replace_once(recipe_file, tmp_path):
    prompts, target = tmp_path / "prompts.jsonl", cases.pair("sliding-drafter")[0]
    prompts.write_text("".join(f'{{"input_ids": [{n}, 5, {n + 9}]}}\n' for n in range(8, 24)))
    recipe = read_recipe(recipe_file, prompts=[str(prompts)], steps=2)
    assert not (train(recipe, tmp_path / "run", fit=False) / "shapes.npz").exists()
    folder = train(recipe, tmp_path / "run")
    fitted = fitted_of(dd.load_drafter(folder, target))
    assert fitted.counts.total > 100
    assert np.abs(fitted.weights["noisy_ngram"] - fitted.guess().weights["noisy_ngram"]).max() > 0.1

    command = [
        "fit",
        "--target",
        recipe.target,
        "--drafter",
        str(folder),
        "--prompts",
        str(prompts),
    ]
    assert [main([*command, "--count", "4", "--max-new-tokens", "24"]) for _ in "12"] == [0, 2]
    own = (folder / "shapes.npz").read_bytes()
    assert (train(recipe, tmp_path / "run") / "shapes.npz").read_bytes() == own


def test_a_corpus_that_time_cut_short_stays_so(recipe_file, tmp_path):
    target, settings = cases.pair("sliding-drafter")[0], {"corpus.cache_features": False}
    settings |= {"corpus.folder": str(tmp_path / "corpus")}
    recipe = read_recipe(recipe_file, **settings)
    sources = [dd.Request([1 + n // 50, 1 + n % 50], max_new_tokens=3) for n in range(140)]
    for limit in (deadline.Deadline(answers=0), deadline.NO_DEADLINE):
        assert len(prepare_data(target, None, recipe, sources, tmp_path, limit).corpus) == 64
    (tmp_path / "cut.json").unlink()
    assert len(prepare_data(target, None, recipe, sources, tmp_path, limit).corpus) == 140
