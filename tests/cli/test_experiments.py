"""`eval`, `ablate`, `diagnose` and `fit`, on a trained tiny pair whose rounds are known."""

import json
import re
import shutil

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.drafters.fitted_file import fitted_of, write_fitted
from ddtree_jax.drafters.loading import SHAPES_FILE
from ddtree_jax.evaluation import Experiment, evaluate, fit, record
from ddtree_jax.evaluation.diagnostics import diagnosis
from ddtree_jax.evaluation.live.parts import Parts
from ddtree_jax.evaluation.recorded import fitting
from ddtree_jax.evaluation.recorded.states import answer
from ddtree_jax.tree import NGram
from ddtree_jax.tree.fitted import Fitted
from ddtree_jax.tree.ngrams import Counts
from tests import cases, toys

pytestmark = pytest.mark.slow

CASE = "qwen2-sliding-target"
FOLDER, ROWS = cases.FIXTURES / CASE, cases.expected(CASE)["rows"]
PAIR = ["--target", FOLDER / "target", "--drafter", FOLDER / "drafter"]
PROMPTS = ["--prompts", FOLDER / "prompts.jsonl", "--max-new-tokens", 40]


@pytest.fixture
def ddtree(capsys):
    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


def tau(method, rows=ROWS):
    return np.mean([length for row in rows for length in row["rounds"][method]])


def test_eval_reports_the_reference_rounds_and_resumes(ddtree, tmp_path):
    command = ["eval", *PAIR, "--datasets", FOLDER / "prompts.jsonl", "--count", 3]
    command += ["--methods", "tree", "--budgets", 3, "--max-new-tokens", 40, "--output", tmp_path]
    status, out, _ = ddtree(*command)
    saved = json.loads((tmp_path / "results.json").read_text())
    plain, tree = saved["results"]
    assert (status, plain["tau"]["value"], tree["differences"]) == (0, 1, [])
    assert tree["tau"]["value"] == pytest.approx(tau("tree:3", ROWS[:3]))
    means = [tau("tree:3", [row]) for row in ROWS[:3]]
    assert tree["mean_of_means"]["value"] == pytest.approx(np.mean(means))
    assert min(tree["stage_seconds"].values()) > 0
    assert {"jax", "hardware"} < set(saved["environment"])
    assert out == (tmp_path / "report.md").read_text()
    table = evaluate(*cases.pair(CASE), Experiment(**saved["experiment"]), tmp_path).to_pandas()
    assert table.loc[1, ["tau", "tau_low", "tau_high"]].tolist() == list(tree["tau"].values())

    first, second, third = sorted((tmp_path / "answers").iterdir())
    parts, name = Parts.of(tmp_path), f"answers/{first.name}"
    unit = parts.read(name, dict)
    unit["best-first 3"][0]["token_ids"][5] += 1
    parts.write(name, unit)
    third.unlink()
    assert "2 of 3 parts" in ddtree(*command)[2]
    resumed = json.loads((tmp_path / "results.json").read_text())["results"][1]
    assert (resumed["tau"], resumed["differences"]) == (tree["tau"], [[0, 5]])
    assert "made with seed = 0, not 1" in ddtree(*command, "--seed", 1)[2]
    second.write_text("{}")
    assert "is damaged" in ddtree(*command)[2]


def test_eval_compares_drafters_in_one_run(ddtree, tmp_path):
    own = str(FOLDER / "drafter")
    command = ["eval", *PAIR[:2], "--datasets", FOLDER / "prompts.jsonl", "--count", 3]
    command += ["--methods", "tree", "--budgets", 3, "--max-new-tokens", 40, "--output", tmp_path]
    status, out, _ = ddtree(*command, "--drafters", own, "lookup")
    _, trained, lookup = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (status, trained["drafter"], lookup["drafter"]) == (0, own, "lookup")
    assert trained["tau"]["value"] == pytest.approx(tau("tree:3", ROWS[:3]))
    assert (lookup["differences"], lookup["tau"] != trained["tau"]) == ([], True)
    gain = lookup["tau"]["value"] / trained["tau"]["value"]
    assert (lookup["drafter_gain"]["value"], trained["drafter_gain"]) == (pytest.approx(gain), None)
    [line] = re.findall(r"\| lookup: best-first 3 .*%.*", out)
    assert f"{gain - 1:+.1%}" in line
    assert not re.search(r"\| +\|", out)  # No cell is blank.
    assert "was made with drafters" in ddtree(*command, "--drafters", "lookup")[2]
    assert "both a drafter and drafters" in ddtree(*command, *PAIR[2:], "--drafters", own)[2]


def test_ablate_replays_the_reference_rounds_from_a_kept_recording(ddtree, tmp_path):
    pytest.importorskip("matplotlib")
    command = ["ablate", *PAIR, "--recording", tmp_path / "r", "--shapes", "best-first"]
    files = ["--output", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    status, out, _ = ddtree(*command, *PROMPTS, "--record-batch-size", 1, "--budgets", 3, *files)
    [row] = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (status, row["tau"]["value"]) == (0, pytest.approx(tau("tree:3")))
    assert row["tokens_per_second"] == row["tau"]["value"] / row["round_seconds"]
    assert "Best: " in out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "exists already" in ddtree(*command, *files)[2]
    assert f"budget 3, {tau('tree:3'):.2f}" in ddtree(*command, "--budgets", 3, "--no-timing")[1]


def test_eval_takes_a_rule_for_all_but_plain_decoding(ddtree, tmp_path):
    rule = shutil.copy(cases.FIXTURES.parents[1] / "examples/rule.py", tmp_path)
    command = ["eval", *PAIR, "--datasets", FOLDER / "prompts.jsonl", "--count", 3, "--budgets", 3]
    command += ["--methods", "tree", "--max-new-tokens", 40, "--output", tmp_path / "out"]
    status, out, _ = ddtree(*command, "--rule", f"{rule}:lenient")
    plain, tree = json.loads((tmp_path / "out/results.json").read_text())["results"]
    assert (status, plain["lossy"], tree["lossy"], "is lossy" in out) == (0, False, True, True)
    assert tree["differences"]
    assert ddtree(*command)[0] == 2


def test_diagnose_names_a_planted_fault_and_finds_none_without_it(ddtree, tmp_path):
    settings = json.loads((FOLDER / "drafter" / "config.json").read_text())["dflash_config"]
    flags = [*PROMPTS, "--target", FOLDER / "target", "--block-size", 4, "--drafter"]
    status, out, _ = ddtree("diagnose", *flags, FOLDER / "drafter")
    assert (status, "6 of 6 answers equal" in out, "No fault found" in out) == (0, True, True)
    faulty = settings | {"mask_token_id": settings["mask_token_id"] - 1}
    folder = cases.edited(f"{CASE}/drafter", tmp_path / "d", dflash_config=faulty)
    status, out, _ = ddtree("diagnose", *flags, folder)
    assert (status, "Likely cause: mask id" in out) == (1, True)
    assert f"set mask_token_id to {settings['mask_token_id']}. Then" in out


def test_a_difference_comes_with_its_position_and_logit_gap():
    target, _ = toys.pair()
    [plain] = answer(target, [dd.Request([0], max_new_tokens=4)], [0], batch_size=1)
    other = type(plain)(**vars(plain) | {"token_ids": [1, 2, 9, 10]})
    [found] = diagnosis._differences(target, [plain, plain], [plain, other])
    assert found == (1, 2, pytest.approx(5), False)


def test_a_baseline_shows_the_first_round_that_differs(ddtree, tmp_path):
    row, prompt = ROWS[2], cases.prompts(CASE)[2]
    rounds, tokens = row["rounds"]["tree:3"], row["token_ids"]
    same = {"input_ids": prompt, "token_ids": tokens, "rounds": [*rounds[:-1], 4]}
    same |= {"shape": "best-first", "budget": 3}
    split = next(n for n, length in enumerate(rounds) if n and length > 1)
    lines = [
        same,
        same | {"rounds": [*rounds[:split], 1, rounds[split] - 1, *rounds[split + 1 :]]},
        same | {"token_ids": [*tokens[:9], tokens[9] + 1, *tokens[10:]]},
    ]
    (tmp_path / "b").write_text("\n".join(map(json.dumps, lines)))
    status, out, _ = ddtree("diagnose", *PAIR, "--baseline", tmp_path / "b")
    first, second, third = out.splitlines()
    assert (status, first) == (1, f"Answer 1: the same {len(rounds)} rounds.")
    assert f"round {split + 1} differs, from position {1 + sum(rounds[:split])}" in second
    assert "the tokens differ at position 9" in third
    (tmp_path / "b").write_text(json.dumps(same | {"rounds": [1]}))
    assert "line 1, is not a baseline" in ddtree("diagnose", *PAIR, "--baseline", tmp_path / "b")[2]


def test_fit_stores_weights_once(ddtree, tmp_path):
    folder = shutil.copytree(FOLDER / "drafter", tmp_path / "d")
    command = ["fit", *PROMPTS, "--target", FOLDER / "target", "--drafter", folder]
    status, out, err = ddtree(*command, "--block-size", 3, "--batch-size", 1)
    assert (status, out, err.count("loss")) == (0, f"{folder / SHAPES_FILE}\n", 5)
    fitted = fitted_of(dd.load_drafter(folder, dd.load_target(FOLDER / "target")))
    for model, guess in Fitted.guess().weights.items():
        assert np.abs(fitted.weights[model] - guess).max() > 0.01
        assert np.abs(fitted.networks[model].output).max() > 0.01
    assert "--overwrite" in ddtree(*command)[2]


def test_fitting_again_with_no_corpus_keeps_the_drafters_counts(tmp_path, monkeypatch):
    folder = shutil.copytree(FOLDER / "drafter", tmp_path / "d")
    counts = Counts.of([(np.arange(9), np.ones(9, bool))], 64)
    write_fitted(folder / SHAPES_FILE, Fitted.guess().replace(counts=counts))
    target = dd.load_target(FOLDER / "target")
    drafter = dd.load_drafter(folder, target)
    monkeypatch.setattr(fitting, "refit", lambda target, drafter, answers, start, report: start)
    recording = record(target, drafter, [[1, 2, 3]], max_new_tokens=4)
    np.testing.assert_array_equal(fit(target, drafter, [recording]).counts.table, counts.table)


def test_fitted_weights_change_a_drafters_default_shape(tmp_path):
    target, drafter = toys.pair()
    dd.save_drafter(drafter, tmp_path)
    write_fitted(tmp_path / SHAPES_FILE, Fitted.guess())
    requests = [dd.Request([0], max_new_tokens=1, temperature=t) for t in (0, 1)]
    replies = dd.generate(target, dd.load_drafter(tmp_path, target), requests)
    assert [reply.shape for reply in replies] == ["ngram", "noise-aware"]
    content = (tmp_path / SHAPES_FILE).read_bytes()
    for damaged in (content[:-40], content[:400] + b"\xff" * 99 + content[499:], b""):
        (tmp_path / SHAPES_FILE).write_bytes(damaged)
        with pytest.raises(dd.InputError, match="ddtree fit"):
            dd.Engine(target, dd.load_drafter(tmp_path, target), tree=NGram(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--datasets", "gsm9k"], "one of math500, gsm8k"),
        (["eval", "absent.toml"], "cannot read absent.toml"),
        (["ablate"], "give --prompts to record"),
        (["ablate", "--shapes", "bush"], "one of best-first"),
        (["ablate", "--budgets", 0], "budgets from 1"),
        (["ablate", "--plot", "a.bmp"], "end its name with .png"),
        (["ablate", "--recording", "absent"], "there is no recording absent"),
        (["ablate", "--recording", "r", "--temperature", 1], "has its own --temperature"),
        (["diagnose", *PAIR], "has no tokenizer"),
        (["diagnose", "--baseline", "absent"], "cannot read absent"),
        (["fit", "--prompts", "p"], "--drafter must be a folder"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(arguments, message, ddtree):
    status, out, err = ddtree(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
