"""The examples: as scripts, and from the commands on a tiny target."""

import ast
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.evaluation import Experiment, Replay, record
from ddtree_jax.training import new_drafter
from ddtree_jax.training.run import run_folder
from tests import cases

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
CASE = cases.FIXTURES / "sliding-drafter"
KIND, LOSS, SHAPE = (
    f"{EXAMPLES}/{name}" for name in ("medusa.py:Medusa", "loss.py:overlap", "shape.py:patient")
)
PROMPTS = ("--target", CASE / "target", "--prompts", CASE / "prompts.jsonl")
TRAIN = (
    *("train", *PROMPTS, "--steps", 40, "--set", f"drafter.kind={KIND}", "drafter.width=32"),
    *("--set", f"loss.function={LOSS}", "corpus.max_new_tokens=24", "corpus.batch_size=1"),
    *("batch={rows=2,row_length=80,anchors=12}", "optimiser.learning_rate=0.02"),
)


def ddtree(*arguments):
    return main([str(argument) for argument in arguments])


def losses(run):
    return [line["loss"] for line in run_folder.read_metrics(run)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert ddtree(*TRAIN, "--output", folder) == 0
    return folder


def models(run):
    return (*PROMPTS, "--drafter", run / "drafter", "--drafter-kind", KIND)


@pytest.mark.exhaustive
@pytest.mark.hub
@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("medusa", "These are plain decoding's tokens."),
        ("loss", "The loss went from"),
        ("shape", "| patient"),
    ],
)
def test_each_example_runs_with_no_arguments(script, printed, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    command = [sys.executable, EXAMPLES / f"{script}.py"]
    assert printed in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_the_examples_import_only_public_names(script):
    used = []
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ddtree_jax"):
            used += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "dd":
            used.append(("ddtree_jax", node.attr))
    assert used
    for module, name in used:
        assert name in importlib.import_module(module).__all__


@pytest.mark.parametrize(
    "flags",
    [pytest.param((), marks=pytest.mark.exhaustive), ("--shape", SHAPE, "--budget", 5)],
    ids=["adaptive", "own"],
)
def test_it_decodes_in_batches_with_the_targets_tokens(run, flags, capsys):
    options = ("--json", "--max-new-tokens", 24, "--batch-size", 2, *flags)
    assert ddtree("generate", *models(run), *options) == 0
    replies = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    wanted = [row["token_ids"][:24] for row in cases.expected(CASE.name)["rows"]]
    assert [reply["token_ids"] for reply in replies] == wanted
    if flags:
        assert (replies[0]["shape"], max(replies[0]["rounds"]) > 1) == ("patient", True)


def test_it_is_ablated_evaluated_and_exported(run, tmp_path, capsys):
    few = ("--count", 2, "--max-new-tokens", 12, "--budgets", 5)
    assert ddtree("ablate", *models(run), *few, "--shapes", SHAPE, "--no-timing") == 0
    pair = [word for word in models(run) if word != "--prompts"]
    pair.insert(2, "--datasets")
    assert ddtree("eval", *pair, *few, "--methods", SHAPE, "--output", tmp_path / "results") == 0
    assert capsys.readouterr().out.count("| patient") >= 2
    assert ddtree("export", run, "--output", tmp_path / "out", "--drafter-kind", KIND) == 0
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (run / "drafter" / name).read_bytes()


def test_it_resumes_on_a_mesh_after_its_file_has_moved(run, tmp_path, monkeypatch):
    def terminate_at_9(folder, line, append=run_folder.append_metrics):
        append(folder, line)
        if line["step"] == 9:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(run_folder, "append_metrics", terminate_at_9)
    assert ddtree(*TRAIN, "--output", tmp_path / "run") == 130
    moved = shutil.copytree(EXAMPLES, tmp_path / "moved")
    command = [str(word).replace(str(EXAMPLES), str(moved)) for word in TRAIN]
    assert ddtree(*command, "--output", tmp_path / "run", "--mesh", "2,2") == 0
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(run), rtol=1e-3)


def test_a_run_does_not_go_on_with_another_loss(run, tmp_path, capsys):
    (tmp_path / "loss.py").write_text((EXAMPLES / "loss.py").read_text().replace("0.8", "0.7"))
    command = [str(word).replace(LOSS, f"{tmp_path}/loss.py:overlap") for word in TRAIN]
    assert ddtree(*command, "--output", run) == 2
    assert "digest of the loss's code" in capsys.readouterr().err


def test_two_shapes_of_one_name_are_not_taken_for_one(tmp_path):
    methods = (SHAPE, f"{shutil.copy(EXAMPLES / 'shape.py', tmp_path)}:patient")
    experiment = Experiment(datasets=(str(CASE / "prompts.jsonl"),), methods=methods)
    with pytest.raises(dd.InputError, match="two shapes are called patient"):
        experiment.contenders({"": cases.pair(CASE.name)[1]})


def test_a_shortened_drafter_is_saved_whole(run, tmp_path):
    target = cases.pair(CASE.name)[0]
    short = dd.load_drafter(run / "drafter", target, kind=KIND).with_block_size(2)
    dd.save_drafter(short, tmp_path)
    assert (short.depth, dd.load_drafter(tmp_path, target, kind=KIND).depth) == (1, 3)


def test_no_stored_file_makes_code_run(run, tmp_path, capsys):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    named, copy = f"{tmp_path}/code.py:Medusa", shutil.copytree(run, tmp_path / "run")
    for path in (copy / "drafter/config.json", copy / "drafter-config.json", copy / "run.json"):
        path.write_text(path.read_text().replace('"Medusa"', json.dumps(named)))
    baseline = {"input_ids": [1], "token_ids": [1], "rounds": [], "shape": named, "budget": 1}
    (tmp_path / "baseline").write_text(json.dumps(baseline))
    assert ddtree("generate", *PROMPTS, "--drafter", copy / "drafter") == 2
    assert ddtree("export", copy, "--output", tmp_path / "out") == 2
    assert ddtree("diagnose", "--baseline", tmp_path / "baseline") == 2
    assert capsys.readouterr().err.count("--drafter-kind FILE.py:NAME") == 2
    assert not (tmp_path / "ran").exists()


def test_a_recording_is_not_replayed_after_the_drafters_code_has_changed(tmp_path):
    target, source = cases.pair(CASE.name)[0], (EXAMPLES / "medusa.py").read_text()
    drafters = []
    for n, text in enumerate([source, "# A note.\n" + source, source.replace("mixed + ", "")]):
        (tmp_path / f"{n}.py").write_text(text)
        drafters.append(new_drafter(target, kind=f"{tmp_path}/{n}.py:Medusa"))
    recording = record(target, drafters[0], [[1]], max_new_tokens=3)
    Replay(target, drafters[1], recording)
    with pytest.raises(dd.InputError, match="another drafter"):
        Replay(target, drafters[2], recording)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("drafter.kind=absent.py:Mine", "there is no file absent.py"),
        (f"drafter.kind={EXAMPLES}/medusa.py:Medus", "did you mean 'Medusa'"),
        (f"drafter.kind={EXAMPLES}/medusa.py", "write FILE.py:NAME"),
        (f"drafter.kind={LOSS}", "is no kind of drafter"),
        ("drafter.kind=broken.py:Mine", "broken.py, line 2, failed (ZeroDivisionError"),
        (f"loss.function={KIND}", "is no loss"),
        ("drafter.width=3", "unknown key 'drafter.width'"),
        ("batch.rows=many", "batch.rows cannot be 'many'"),
        ("steps.more=1", "steps"),
        ("steps", "write KEY=VALUE"),
        ("target=x", "given twice"),
    ],
)
def test_a_mistake_gets_one_line(setting, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("broken.py").write_text("\n1 / 0")
    assert ddtree("train", *PROMPTS, "--output", "run", "--set", setting) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("run").exists()
