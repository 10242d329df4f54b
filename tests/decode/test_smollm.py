import json

import pytest

import ddtree_jax as dd
from tests.cases import FIXTURES

pytestmark = pytest.mark.hub


def test_the_bundled_drafter_gives_the_greedy_tokens_of_transformers():
    target = dd.load_target(dtype="float32")
    lines = (FIXTURES / "references" / "smollm.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    prompts = [row["prompt"] for row in rows]
    drafter = dd.load_drafter(None, target)
    replies = dd.generate(target, drafter, prompts, tree=dd.BestFirst(7), max_new_tokens=32)
    assert [(r.token_ids, r.text) for r in replies] == [(r["token_ids"], r["text"]) for r in rows]
    assert replies[0].acceptance_length > 1.5
