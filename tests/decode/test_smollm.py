import functools
import json

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.evaluation import Recording, Replay, record
from tests.cases import FIXTURES

pytestmark = [pytest.mark.slow, pytest.mark.hub]


@functools.cache
def smollm():
    return dd.load_target(dtype="float32")


@pytest.mark.usefixtures("optimised")
def test_the_bundled_drafter_gives_the_greedy_tokens_of_transformers():
    target = smollm()
    lines = (FIXTURES / "references" / "smollm.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    prompts = [row["prompt"] for row in rows]
    drafter = dd.load_drafter(None, target)
    replies = dd.generate(target, drafter, prompts, tree=dd.BestFirst(7), max_new_tokens=32)
    assert [(r.token_ids, r.text) for r in replies] == [(r["token_ids"], r["text"]) for r in rows]
    assert replies[0].acceptance_length > 1.5


@pytest.mark.parametrize("release", ["stored", "stored/format-2"])
def test_a_recording_with_an_earlier_releases_bundled_drafter_is_drafted_again(release):
    target, old = smollm(), Recording.load(FIXTURES / release / "bundled.recording")
    drafter = dd.load_drafter(None, target)
    [found] = Replay(target, drafter, old).recording.takes
    [wanted] = record(target, drafter, [found.prompt_ids], max_new_tokens=4, batch_size=1).takes
    assert found.token_ids == wanted.token_ids == old.takes[0].token_ids
    assert old.models["drafter"] != drafter.identity()
    ours, theirs = np.asarray(found.hidden, "f"), np.asarray(wanted.hidden, "f")
    assert np.abs(ours - theirs).mean() < 0.1 * theirs.std()
    with pytest.raises(dd.InputError, match="another drafter"):
        Replay(target, dd.load_drafter("lookup", target), old)
    with pytest.raises(dd.InputError, match="another target"):
        Replay(target, drafter, Recording(old.takes, {**old.models, "target": "0"}))
