"""Work of commit d2034db goes on, although some of its prompts now get other tokens or samples.

fixtures/make_format_2.py wrote the files, and says which prompts those are.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.evaluation import Experiment, Recording, Replay, evaluate, record
from ddtree_jax.evaluation.data_sets import read_data_set
from ddtree_jax.evaluation.live import benchmark
from ddtree_jax.evaluation.recorded.fitting import _count
from ddtree_jax.evaluation.recorded.recording import RecordedAnswer
from ddtree_jax.training import read_recipe, train
from ddtree_jax.training.data import answering
from ddtree_jax.training.data.corpus import read_documents
from ddtree_jax.training.migrations import run_data
from ddtree_jax.training.run import run_folder
from tests import cases, toys
from tests.training.kit import built_corpus

pytestmark = pytest.mark.slow

CASE, OLD = cases.FIXTURES / "qwen2-sliding-target", Path("stored/format-2")
CHATS = str(OLD / "chats.jsonl")


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cases.FIXTURES / OLD, OLD)
    shutil.copytree(CASE / "target", OLD / "target", dirs_exist_ok=True)
    target = dd.load_target(OLD / "target")
    return target, dd.load_drafter(CASE / "drafter", target).with_block_size(3)


def contents(folder, pattern):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob(pattern)}


def test_a_run_keeps_its_corpus_and_batches_but_not_a_tau_that_was_too_high(pair, caplog):
    run, recipe = OLD / "run", read_recipe(OLD / "recipe.toml")
    before = contents(run, "[cf]*/*.safetensors")
    best = json.loads((run / "best.json").read_text())
    best["record"]["tau_tree"] = 3.0  # as if it had learnt the copy by heart
    (run / "best.json").write_text(json.dumps(best))
    for _ in range(2):
        train(recipe, run, fit=False)
        assert (len(before), contents(run, "[cf]*/*.safetensors")) == (2, before)
    losses = [line["loss"] for line in run_folder.read_metrics(run)]
    assert losses == pytest.approx(json.loads((OLD / "losses.json").read_text()), rel=1e-4)
    assert "copies of 1 held-out documents" in caplog.text
    assert json.loads((run / "best.json").read_text())["record"]["step"] == 6
    Path(CHATS).write_text('{"prompt": "z"}')
    with pytest.raises(dd.InputError, match="digest of the prompts"):
        train(recipe, run)


def test_an_old_run_is_refused_if_its_plain_prompts_were_edited(pair):
    Path(CHATS).write_text('{"prompt": "z"}')
    with pytest.raises(dd.InputError, match="made with other prompts"):
        train(read_recipe(OLD / "recipe.toml"), OLD / "run")


def test_shards_are_found_among_other_runs_and_although_rows_were_added(tmp_path, monkeypatch):
    monkeypatch.setattr(answering, "SHARD_DOCUMENTS", 4)
    target = toys.pair()[0]

    def requests(letters, **settings):
        return [dd.Request([toys.BOS, n], max_new_tokens=2, **settings) for n in letters]

    own = built_corpus(target, requests(range(10)), tmp_path).shards
    for seed in range(1, 4):
        built_corpus(target, requests(range(10), seed=seed), tmp_path)
    today = [
        dataclasses.replace(each, sample=1) for each in requests([*range(4), 20, *range(4, 10)])
    ]
    found = run_data._shards_used(target, tmp_path, today)
    assert found == [(own[0], 0, 4), (own[1], 4, 9), (own[2], 9, 11)]


def test_fitting_does_not_count_the_answer_to_a_prompt_that_was_split_otherwise(pair):
    target, documents = pair[0], list(read_documents(OLD / "run", pair[0]))
    for number in (1, 3):
        [reply] = dd.generate(target, None, [read_data_set(CHATS)[number].prompt], max_new_tokens=1)
        old = documents[number]
        assert reply.prompt_ids != old.tokens[~old.is_answer].tolist()
        takes = [RecordedAnswer(reply.prompt_ids, [], None)]
        assert _count(target, [old], takes, 64) is None
        assert _count(target, [documents[0]], takes, 64) is not None


def test_a_recording_replays_and_is_brought_up_to_date_beside_its_old_file(pair):
    path, prompts = OLD / "answers.recording", [row.prompt for row in read_data_set(CHATS, 6)]
    content, old = path.read_bytes(), Recording.load(path)
    assert len(Replay(*pair, old).recording.takes) == 5
    options = {"max_new_tokens": 5, "temperature": 1.0, "batch_size": 1}
    takes, fresh = (record(*pair, prompts, path=each, **options).takes for each in (path, None))
    assert [take[:2] for take in takes] == [take[:2] for take in fresh]
    assert [a[:2] == b[:2] for a, b in zip(old.takes, takes, strict=False)] == [1, 0, 0, 0, 1]
    for take, wanted in zip(Recording.load(path).takes, fresh, strict=True):
        np.testing.assert_allclose(take.hidden, wanted.hidden, atol=1e-4)
    assert (OLD / "answers.recording.earlier-1").read_bytes() == content
    with pytest.raises(dd.InputError, match="another prompt"):
        record(*pair, ["z"], path=path, **options)


def test_so_is_one_that_was_made_with_fewer_stop_tokens(pair):
    path, target = OLD / "answers.recording", pair[0].replace(stop_ids=(*pair[0].stop_ids, 95))
    options = {"path": path, "max_new_tokens": 5, "temperature": 1.0, "batch_size": 1}
    [take] = record(target, pair[1], ["a"], **options).takes
    assert 95 in take.settings["stop_ids"]
    assert len(Recording.load(OLD / "answers.recording.earlier-1").takes) == 5


def test_an_experiment_keeps_what_still_holds_and_sets_the_rest_aside(pair, monkeypatch):
    monkeypatch.setattr(benchmark, "environment", lambda _: {"ddtree-jax": "9.9"})
    monkeypatch.setattr(benchmark._Runner, "stages", lambda *_: {})
    experiment = Experiment((CHATS,), ("chain",), temperatures=(1.0,), count=5, max_new_tokens=5)
    folder, fresh = OLD / "results", Path("fresh")
    before = contents(folder, "answers/*") | contents(folder, "re*")
    report, wanted = (evaluate(*pair, experiment, each) for each in (folder, fresh))

    def answers(folder):
        units = (json.loads(path.read_text()) for path in sorted(folder.glob("answers/*")))
        return [unit["plain"][0]["token_ids"] for unit in units]

    assert answers(folder) == answers(fresh)
    assert report.results[1].tau == wanted.results[1].tau
    kept = {name for name, content in before.items() if (folder / name).read_bytes() == content}
    assert {Path("answers/0-0-00000.json"), Path("answers/0-0-00004.json")} <= kept
    aside = contents(folder / "earlier-1", "**/*.*")
    assert Path("answers/0-0-00002.json") in aside
    assert aside == {name: content for name, content in before.items() if name not in kept}
    monkeypatch.setattr(benchmark._Runner, "measure", None)
    assert evaluate(*pair, experiment, folder).as_json() == report.as_json()
