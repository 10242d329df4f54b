"""Each stored file is damaged in each way. It is made again or refused by name, and never used."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.drafters.fitted_file import fitted_of
from ddtree_jax.engine.costs import Costs
from ddtree_jax.evaluation import Experiment, Recording, evaluate, read_trace, record
from ddtree_jax.evaluation.diagnostics.baseline import read_baseline
from ddtree_jax.evaluation.traces import write_trace
from ddtree_jax.files.storage import locked
from ddtree_jax.training import loop, read_recipe, train
from ddtree_jax.training.data.corpus import read_documents, read_part
from ddtree_jax.training.run.export import export
from tests import cases

pytestmark = pytest.mark.slow

CASE = "qwen2-sliding-target"
STORED = cases.FIXTURES / "stored"
DAMAGES = {
    "cut short": lambda content: content[: len(content) // 2 | 1],
    "emptied": lambda content: b"",
    "zeroed": lambda content: bytes(len(content)),
    "zeroed at its end": lambda x: x[: 3 * len(x) // 4].ljust(len(x), b"\0"),
}


def damaged(path, other=None, deleted=True):
    """Yields with the file damaged in one way after another, and puts it back."""
    whole = path.read_bytes()
    contents = {name: damage(whole) for name, damage in DAMAGES.items()}
    contents |= {"swapped": other.read_bytes()} if other else {}
    for name, content in (contents | ({"deleted": None} if deleted else {})).items():
        path.unlink() if content is None else path.write_bytes(content)
        yield name
        path.write_bytes(whole)


def recipe(**changes):
    folder = cases.FIXTURES / CASE
    given = {"target": str(folder / "target"), "prompts": [str(folder / "prompts.jsonl")]}
    return read_recipe(STORED / "recipe.toml", **given | changes)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A finished run, and another with other answers and weights."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "load_target", lambda *_, **__: cases.pair(CASE)[0])
        patch.setattr(loop.run_folder, "plot_metrics", lambda *_: None)
        train(recipe(), folder / "own")
        train(recipe(**{"corpus.temperature": 1.0, "seed": 1}), folder / "other")
        yield folder / "own", folder / "other"


def warnings(caplog):
    lines = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    caplog.clear()
    return [line for line in lines if "damaged" in line or "lost" in line]


@pytest.mark.parametrize(
    "name", ["corpus/*.safetensors", "features/*.safetensors", "drafter/[cm]*"]
)
def test_what_a_run_can_make_again_is_made_again(name, runs, caplog):
    run, other = runs
    for path, foreign in zip(sorted(run.glob(name)), sorted(other.glob(name)), strict=True):
        whole, is_shard = path.read_bytes(), path.parent.name != "drafter"
        before = read_part(path, "features").astype("f") if name.startswith("features") else None
        for damage in damaged(path, foreign if is_shard else None):
            train(recipe(), run)
            if before is not None:  # now from whole documents, which rounds otherwise
                made = read_part(path, "features").astype("f")
                np.testing.assert_allclose(made, before, rtol=0.01, atol=1e-3)
            else:
                assert path.read_bytes() == whole, damage
            assert len(warnings(caplog)) == (damage != "deleted" or not is_shard), damage


def test_fitting_counts_no_damaged_corpus(runs):
    target, _ = cases.pair(CASE)
    [path], [foreign] = (list(run.glob("corpus/*.safetensors")) for run in runs)
    assert len(list(read_documents(runs[0], target))) == len(read_part(path, "lengths"))
    for _ in damaged(path, foreign, deleted=False):
        with pytest.raises(dd.InputError, match=path.name):
            list(read_documents(runs[0], target))


def test_another_runs_drafter_is_neither_reported_nor_overwritten(runs, tmp_path):
    run, foreign = shutil.copytree(runs[0], tmp_path / "run"), runs[1] / "drafter/model.safetensors"
    path = Path(shutil.copy(foreign, run / "drafter"))
    with pytest.raises(dd.InputError, match=r"model\.safetensors is not this run's"):
        train(recipe(), run)
    assert path.read_bytes() == foreign.read_bytes()


@pytest.mark.parametrize("name", ["run.json", "corpus/corpus.json", "features/features.json"])
def test_a_damaged_manifest_is_refused(name, runs):
    for _ in damaged(runs[0] / name):
        with pytest.raises(dd.InputError, match=Path(name).name):
            train(recipe(), runs[0])


def test_a_damaged_checkpoint_is_refused_and_lost_metrics_are_told(runs, caplog):
    files = [path for path in (runs[0] / "checkpoints").rglob("*") if path.is_file()]
    for _ in damaged(max(files, key=lambda path: path.stat().st_size)):
        with pytest.raises(dd.InputError, match=r"checkpoint \d+ in .*checkpoints cannot be read"):
            train(recipe(), runs[0])
    for _ in damaged(runs[0] / "metrics.jsonl"):
        train(recipe(), runs[0])
        assert ["metrics.jsonl" in line for line in warnings(caplog)] == [True]


def test_another_runs_checkpoints_are_refused(runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    shutil.copytree(runs[1] / "checkpoints", run / "checkpoints")
    for use in (lambda: train(recipe(), run), lambda: export(run, tmp_path / "exported")):
        with pytest.raises(dd.InputError, match="is from another run, with seed = 1"):
            use()


def test_a_trace_that_is_cut_between_lines_is_refused(tmp_path):
    path, rounds = tmp_path / "trace", next(iter(read_trace(STORED / "trace.jsonl").values()))
    write_trace(path, [rounds, rounds])
    assert read_trace(path) == {0: rounds, 1: rounds}
    path.write_text("".join(path.read_text().splitlines(keepends=True)[: len(rounds)]))
    with pytest.raises(dd.InputError, match=f"only {len(rounds)} of its {2 * len(rounds)} lines"):
        read_trace(path)


@pytest.mark.parametrize("kind", ["corpus", "features"])
def test_a_shard_of_format_1_has_no_checksum_and_its_zeros_are_seen(kind, runs, tmp_path, caplog):
    old = shutil.copytree(STORED / "run", tmp_path / "old")
    [path] = old.glob(f"{kind}/*.safetensors")
    path.write_bytes(DAMAGES["zeroed at its end"](path.read_bytes()))
    folders = {"corpus.folder": f"{old}/corpus", "corpus.features_folder": f"{old}/features"}
    train(recipe(**folders), tmp_path / "run")
    assert [path.name in line for line in warnings(caplog)] == [True]


def test_what_cannot_be_made_again_is_refused_by_name(runs, tmp_path):
    target, drafter = cases.pair(CASE)
    own = shutil.copytree(runs[0] / "drafter", tmp_path / "drafter")
    record(target, drafter, cases.prompts(CASE)[:2], path=tmp_path / "recording", max_new_tokens=9)
    (tmp_path / "baseline").write_text('{"input_ids": [1], "token_ids": [2, 3], "rounds": [1]}')
    readers = {
        own / "model.safetensors": lambda _: dd.load_drafter(own, target),
        own / "config.json": lambda _: dd.load_drafter(own, target),
        tmp_path / "recording": Recording.load,
        tmp_path / "baseline": read_baseline,
        Path(shutil.copy(STORED / "trace.jsonl", tmp_path)): read_trace,
        Path(shutil.copy(STORED / "costs.json", tmp_path)): Costs.load,
    }
    for path, read in readers.items():
        read(path)
        for _ in damaged(path):
            with pytest.raises(dd.InputError, match=path.name):
                read(path)
    shapes = Path(shutil.copy(STORED / "run/drafter/shapes.npz", own))
    for _ in damaged(shapes, deleted=False):
        with pytest.raises(dd.InputError, match=shapes.name):
            fitted_of(dd.load_drafter(own, target))


def test_an_experiment_measures_a_damaged_part_again_and_has_one_writer(tmp_path, caplog):
    options = {"methods": ("plain",), "count": 2, "max_new_tokens": 4}
    experiment = Experiment(datasets=(str(cases.FIXTURES / CASE / "prompts.jsonl"),), **options)
    evaluate(*cases.pair(CASE), experiment, tmp_path)
    first, second = sorted(tmp_path.glob("answers/*"))
    for _ in damaged(first, second, deleted=False):
        evaluate(*cases.pair(CASE), experiment, tmp_path)
        assert [first.name in line for line in warnings(caplog)] == [True]
    with locked(tmp_path), pytest.raises(dd.InputError, match="another run"):
        evaluate(*cases.pair(CASE), experiment, tmp_path)


def test_a_recordings_states_stay_on_disk_and_outlive_its_file(tmp_path):
    made = record(*cases.pair(CASE), cases.prompts(CASE)[:2], max_new_tokens=9)
    made.save(tmp_path / "recording")
    loaded = Recording.load(tmp_path / "recording")
    (tmp_path / "recording").unlink()
    for one, other in zip(made.takes, loaded.takes, strict=True):
        assert not any(isinstance(take.hidden, np.ndarray) for take in (one, other))
        np.testing.assert_array_equal(one.hidden[3], np.asarray(other.hidden)[3])
