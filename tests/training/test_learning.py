"""Learning while decoding, for a target that counts through the alphabet."""

import asyncio
import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.learning import student, traffic, trials
from ddtree_jax.serve.app import Service
from ddtree_jax.serve.settings import Settings
from tests import toys
from tests.serve import kit

pytestmark = pytest.mark.slow

LENGTH, OPTIONS = 20, {"policy": dd.FixedBudget(15), "learn_share": 0}


def prompts(seed, count):
    return np.random.default_rng(seed).integers(26, size=(count, 4)).tolist()


def answer(engine, prompt, **settings):
    engine.submit(dd.Request(prompt, max_new_tokens=LENGTH, **settings))
    replies = []
    while engine.unfinished:
        replies += [update.reply for update in engine.step() if update.reply]
    return replies[0]


def learning(folder, **options):
    target = toys.pair()[0]
    return dd.Engine(target, dd.load_drafter("lookup", target), learn=folder, **OPTIONS | options)


def progress(folder):
    return json.loads((folder / "progress.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def _short_rows():
    """The answers are short, and padding would take most of the time."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (student, traffic, trials):
            patch.setattr(module, "ROW_LENGTH", 64)
        patch.setattr(traffic, "_CONTEXT", 24)
        patch.setattr(trials, "_ROUNDS", LENGTH - 1)
        yield


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """A folder, its engine's replies, and what a kill before each rename would have left."""
    folder, replies, moments = tmp_path_factory.mktemp("learnt") / "folder", [], []

    def copy_and_then(rename):
        def renaming(*paths):
            moments.append(shutil.copytree(folder, folder.parent / str(len(moments))))
            rename(*paths)

        return renaming

    with mock.patch.multiple(
        os, **{n: copy_and_then(getattr(os, n)) for n in ("replace", "rename")}
    ):
        engine = learning(folder)
        for prompt in prompts(0, 40):
            replies.append(answer(engine, prompt))
            while engine.learn_step():
                pass
        engine.finish_learning()
    return folder, replies, moments


def test_it_drafts_by_lookup_until_its_own_drafter_is_faster_and_the_tokens_stay(learnt):
    folder, replies, _ = learnt
    for prompt, reply in zip(prompts(0, 40), replies, strict=True):
        assert list(reply.token_ids) == [(prompt[-1] + 1 + n) % 26 for n in range(LENGTH)]
    assert max(reply.acceptance_length for reply in replies[:12]) < 2
    assert min(reply.acceptance_length for reply in replies[-4:]) > 4
    taken = [each for each in progress(folder)["trials"] if each["taken"]]
    assert all(each["tau_candidate"] > each["tau_in_use"] for each in taken)
    assert folder.stat().st_mode & 0o077 == 0


def test_the_folders_drafter_is_an_ordinary_one_and_a_new_engine_goes_on_from_it(learnt, tmp_path):
    folder, target = shutil.copytree(learnt[0], tmp_path / "copy"), toys.pair()[0]
    [prompt], before = prompts(1, 1), progress(folder)
    drafter = dd.load_drafter(folder / "drafter", target)
    options = {"policy": OPTIONS["policy"], "max_new_tokens": LENGTH}
    [ordinary] = dd.generate(target, drafter, [prompt], **options)
    engine = learning(folder)
    assert answer(engine, prompt).rounds == ordinary.rounds
    assert ordinary.acceptance_length > 4

    for known in prompts(0, 14):
        answer(engine, known)
    assert not engine.learn_step()
    for new in prompts(2, 14):
        answer(engine, new)
    assert engine.learn_step()
    engine.finish_learning()
    assert progress(folder)["trials"][:-1] == before["trials"]
    assert progress(folder)["answers"] == before["answers"] + 15


def test_a_kill_at_any_moment_leaves_a_folder_that_goes_on(learnt):
    moments = learnt[2]
    assert sum((folder / "drafter").exists() for folder in moments) > 3
    for folder in moments:
        if (folder / "drafter").exists():
            dd.load_drafter(folder / "drafter", toys.pair()[0])
        assert learning(folder).learns


def test_a_candidate_that_is_no_better_is_neither_used_nor_saved(learnt, tmp_path):
    folder = shutil.copytree(learnt[0], tmp_path / "copy")
    before, engine = (folder / "drafter/model.safetensors").read_bytes(), learning(folder)
    drafter = engine.drafter
    for prompt in prompts(3, 14):
        answer(engine, prompt)
    assert engine.learn_step()
    with mock.patch("ddtree_jax.learning.trials.committed", return_value=[3]):
        engine.finish_learning()
    assert not progress(folder)["trials"][-1]["taken"]
    assert engine.drafter is drafter
    assert (folder / "drafter/model.safetensors").read_bytes() == before


def test_a_trial_finds_the_rounds_of_decoding_also_when_sampling(learnt, tmp_path):
    engine = learning(shutil.copytree(learnt[0], tmp_path / "copy"))
    replies = [answer(engine, x, temperature=n % 2, seed=n) for n, x in enumerate(prompts(4, 13))]
    engine.finish_learning()
    wanted = np.mean([length for reply in replies[1:] for length in reply.rounds])
    assert progress(tmp_path / "copy")["trials"][-1]["tau_in_use"] == pytest.approx(wanted, 0.02)


def test_the_buffer_is_bounded_and_no_held_out_answer_is_trained_on(monkeypatch):
    monkeypatch.setattr(traffic, "ROW_LENGTH", 512)
    monkeypatch.setattr(traffic, "_CONTEXT", 192)
    monkeypatch.setattr(traffic, "_MOST_TOKENS", 4000)
    monkeypatch.setattr(traffic, "_MOST_REMEMBERED", 50)
    buffer, random = traffic.Traffic(), np.random.default_rng(0)
    for number in range(200):
        given, new = random.integers(1, 700), random.integers(2, 900)
        request = mock.Mock(token_ids=[number] * new, rounds=[1] * (new - 1))
        request.job.prompt_ids, request.job.request.temperature = [number] * given, 0.0
        with mock.patch.object(traffic, "request_key", return_value=np.zeros(2, np.uint32)):
            buffer.add(request, lambda start, end: np.arange(start, end).reshape(-1, 1, 1) % 200)
        pieces = buffer.held_out[-1].pieces
        assert sum(piece.document.is_answer.sum() for piece in pieces) >= new - 1
        assert all(len(x.features) + 1 == len(x.document.tokens) <= 512 for x in pieces)
        assert sum(len(piece.features) for piece in buffer.pieces) <= 4000
        assert max(len(buffer.seen), len(buffer.uncounted)) <= 50
        if buffer.pieces:
            assert (
                np.max(buffer.next_batch(2, 64, random).tokens) <= number - traffic.HELD_OUT_ANSWERS
            )


def test_a_server_learns_while_it_is_idle(learnt, tmp_path):
    folder, target = shutil.copytree(learnt[0], tmp_path / "copy"), toys.pair()[0]
    engine, before = learning(folder), progress(folder)
    for prompt in prompts(5, 14):
        answer(engine, prompt)
    worker = Service(target, engine, None, Settings("toy"))._worker

    async def idle():
        worker.start()
        kit.until(lambda: progress(folder)["answers"] > before["answers"])
        worker.stop()

    asyncio.run(idle())


def test_a_warm_engine_serves_by_lookup_and_forgets_an_old_targets_answers(tmp_path):
    engine = learning(tmp_path)
    lookup = engine.drafter
    engine.warm_up(0)
    assert engine.drafter is lookup
    for prompt in prompts(7, 14):
        answer(engine, prompt)
    engine.update(target=toys.pair(toys.counting(b=0))[0])
    assert not engine.learn_step()
    assert list(answer(engine, [0]).token_ids) == [1, 0] * (LENGTH // 2)


def test_the_command_learns_in_its_share_of_the_time(learnt, tmp_path, capsys):
    folder = shutil.copytree(learnt[0], tmp_path / "copy")
    lines = [json.dumps({"input_ids": prompt}) + "\n" for prompt in prompts(6, 16)]
    (tmp_path / "prompts.jsonl").write_text("".join(lines))
    target = toys.write_target(tmp_path / "target", toys.counting())
    words = [
        "generate",
        "--target",
        target,
        "--prompts",
        tmp_path / "prompts.jsonl",
        "--budget",
        15,
    ]
    words += ["--max-new-tokens", LENGTH, "--learn", folder, "--learn-share", 0.9]
    assert main(list(map(str, words))) == 0
    assert progress(folder)["answers"] == progress(learnt[0])["answers"] + 16
    assert "steps, the learnt drafter has tau" in capsys.readouterr().err


def test_bad_settings_are_refused_and_no_other_folder_is_written_in(learnt, tmp_path):
    target, drafter = toys.pair()
    (tmp_path / "notes.txt").write_text("mine")
    refusals = {
        "plain decoding has no drafter": lambda: dd.Engine(target, learn=tmp_path / "new"),
        "cannot be 1": lambda: learning(tmp_path / "new", learn_share=1),
        "is a file": lambda: learning(tmp_path / "notes.txt"),
        "other files|not empty": lambda: learning(tmp_path),
        "digest of the target's config": lambda: dd.Engine(*kit.pair(), learn=learnt[0]),
        "learns its own drafter": lambda: learning(learnt[0]).update(drafter=drafter),
    }
    for message, refused in refusals.items():
        with pytest.raises(dd.InputError, match=message):
            refused()
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["notes.txt"]
