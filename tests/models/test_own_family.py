"""A family of targets from a user's file: `examples/family.py`."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.cli import main
from tests import cases

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/family.py"
FOLDER, KIND = cases.FIXTURES / "own-family", f"{EXAMPLE}:arcee"


def changed(tmp_path, old, new):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    return f"{tmp_path}/mine.py:arcee"


@pytest.mark.parametrize("options", [{}, {"mesh": (1, 2)}, {"weights": "int8"}], ids=str)
def test_it_gives_the_logits_of_transformers(options):
    target, wanted = dd.load_target(FOLDER, kind=KIND, **options), cases.arrays("own-family")
    logits, _ = cases.forward(target, wanted["input_ids"][None])
    np.testing.assert_allclose(logits[0], wanted["logits"], atol=0.2 if target.weights else 1e-4)


def test_the_example_is_short_and_runs(capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert len(json.loads(capsys.readouterr().out)) == 20


def test_a_checkpoint_never_causes_an_import_and_the_error_points_to_the_example(tmp_path):
    folder = cases.edited("own-family", tmp_path / "model", target_kind=KIND, kind=KIND)
    with pytest.raises(dd.InputError, match=r"examples/family\.py.*--target-kind"):
        dd.load_target(folder)


def test_its_code_is_part_of_the_identity_but_not_the_files_place(tmp_path):
    kinds = [KIND]
    for name, power in (("moved", "** 2"), ("changed", "** 3")):
        (tmp_path / name).mkdir()
        kinds.append(changed(tmp_path / name, "** 2", power))
    first, moved, other = (dd.load_target(FOLDER, kind=kind).identity() for kind in kinds)
    assert first == moved != other


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stack.mlp_size", "stack.size", r"line 20 of .*mine\.py \(AttributeError"),
        ("    return assemble(", "    assemble(", "gave no target"),
        ("of(up), down,", "of(up), down.replace(bias=jax.numpy.ones(1)),", "not a declared weight"),
        ("mlp.up_proj", "mlp.up", "lacks the tensor"),
    ],
)
def test_a_mistake_in_it_is_named(old, new, message, tmp_path):
    with pytest.raises(dd.InputError, match=message):
        dd.load_target(FOLDER, kind=changed(tmp_path, old, new))


def test_a_smaller_model_of_the_same_family_can_draft():
    target = dd.load_target(FOLDER, kind=KIND)
    assert dd.load_drafter(FOLDER, target).model.kind is target.kind


def test_the_commands_take_it(tmp_path, capsys):
    prompts, run = tmp_path / "prompts.jsonl", tmp_path / "run"
    prompts.write_text("".join(f'{{"input_ids": [{n}, 2, 3]}}\n' for n in range(4)))
    given = ["--target", str(FOLDER), "--target-kind", KIND, "--prompts", str(prompts)]
    settings = ["corpus.max_new_tokens=8", "corpus.held_out=0", "corpus.batch_size=1"]
    settings += ["batch.row_length=32", "batch.anchors=4", "drafter.layers=1"]
    settings += ["drafter.mask_token_id=0", "drafter.block_size=3", "optimiser.name=adamw"]
    train = ["train", *given, "--output", str(run), "--steps", "1", "--no-fit", "--set", *settings]
    assert main(train) == 0
    assert "family.py" not in (run / "run.json").read_text()
    assert main(["generate", *given, "--method", "plain", "--max-new-tokens", "3", "--json"]) == 0
