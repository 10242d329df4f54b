import dataclasses
import functools
import logging

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.drafters.tree_choice import prepare_shape
from ddtree_jax.engine import runner
from ddtree_jax.training import Recipe
from ddtree_jax.training.setup import with_shortlist
from ddtree_jax.tree import Shortlist
from tests import cases, toys

CASE = "qwen2-sliding-target"


def drain(engine):
    updates = []
    while engine.unfinished:
        updates += engine.step()
    return {update.ticket: update.reply for update in updates if update.reply}


@functools.cache
def requests_and_solo_runs():
    requests = [
        dd.Request(prompt, max_new_tokens=limit, temperature=0.8, seed=limit, stop_ids=[13])
        for prompt in [*cases.prompts(CASE), [5, 6, 7] * 100]
        for limit in (1, 9, 25)
    ]
    replies = dd.generate(*cases.pair(CASE), requests, tree=dd.BestFirst(0))
    return [(request, reply.token_ids) for request, reply in zip(requests, replies, strict=True)]


def test_a_program_is_compiled_once_whichever_program_made_its_state():
    engine = dd.Engine(*cases.pair(CASE, mesh=(2, 1)), tree=dd.Chain(1), batch_size=2)
    for limit in (30, 4, 9):
        engine.submit(dd.Request([1, 2, 3], max_new_tokens=limit))
    assert len(drain(engine)) == 3
    assert [key[0].__name__ for key in engine._runner._compiled] == ["prefill", "rounds"]


def test_a_longer_request_joins_a_running_row():
    engine = dd.Engine(toys.pair()[0], batch_size=2)
    engine.submit(dd.Request([0], max_new_tokens=25))
    engine.step(), engine.step()
    engine.submit(dd.Request([3] * 600, max_new_tokens=4))
    replies = drain(engine)
    assert (replies[0].token_ids, replies[1].token_ids) == (list(range(1, 26)), [4, 5, 6, 7])


def test_a_free_row_is_refilled_at_once_and_a_thin_batch_shrinks():
    seen = []
    engine = dd.Engine(
        *toys.pair(), policy=lambda s: seen.append((s.live_rows, s.rows)) or 0, batch_size=2
    )
    for limit in (20, 3, 3):
        engine.submit(dd.Request([0], max_new_tokens=limit))
    assert list(drain(engine)) == [1, 2, 0]
    assert (seen[:2], set(seen[2:])) == ([(2, 2), (2, 2)], {(1, 1)})


def test_bad_requests_fail_alone(caplog):
    target, _ = toys.pair()
    # With no epsilon in the norm, a token embedded as zeros gives NaN.
    zeroed = target.embedding.weight.values.at[5].set(0)
    target = target.replace(embedding=target.embedding.with_matrix(zeroed))
    requests = [[10], [99], dd.Request([0], top_p=7), [0] * 2000, [2], [20]]
    replies = dd.generate(target, None, requests, batch_size=2, max_new_tokens=5)
    assert [reply.finish_reason for reply in replies] == ["length", *["error"] * 4, "length"]
    for reply, cause in zip(
        replies[1:], ["99", "top_p", "2000 tokens", "not finite"], strict=False
    ):
        assert cause in reply.error
    assert (replies[4].token_ids, replies[5].token_ids) == ([3, 4, 5], [21, 22, 23, 24, 25])
    assert caplog.text.count("failed") == 4


def test_no_stop_string_may_be_spelt_none():
    [reply] = dd.generate(toys.pair()[0], None, [dd.Request([0], stop=None, max_new_tokens=3)])
    assert reply.text == "bcd"


def test_prompts_read_in_groups_get_the_tokens_of_their_solo_runs(monkeypatch):
    """As on an accelerator. Some end at their first token; one is cancelled while it is read."""
    pool = requests_and_solo_runs()[-11:]
    target, drafter = cases.pair(CASE)
    sizes = {"prompts_at_once": 4, "chunk_size": 256, "free_tokens": 63}
    target = target.replace(backend=dataclasses.replace(target.backend, **sizes))
    groups, prefill = [], runner.Runner.prefill
    monkeypatch.setattr(
        runner.Runner,
        "prefill",
        lambda *given: groups.append(len(given[1].live)) or prefill(*given),
    )
    engine = dd.Engine(target, drafter, tree=dd.BestFirst(3), batch_size=4, prefix_cache_bytes=0)
    for request, _ in pool[::-1]:
        engine.submit(request)
    # Stopping after one pass leaves the long prompts half read.
    engine._prefill(engine._scheduler.next_prefill(1))
    engine.cancel(1)
    replies = drain(engine)
    assert replies.pop(1).finish_reason == "cancelled"
    assert {t: r.token_ids for t, r in replies.items()} == {t: pool[-1 - t][1] for t in replies}
    assert (len(replies), groups[:2], min(groups)) == (10, [4, 3], 1)


def test_thinking_with_a_drafter_trained_without_it_warns_once(caplog):
    engine = dd.Engine(*toys.pair())
    with caplog.at_level(logging.WARNING):
        engine.submit(dd.Request("abc"))
        assert not caplog.records
        engine.submit(dd.Request("abc", thinking=True))
        engine.submit(dd.Request("abc", thinking=True))
    assert caplog.text.count("thinking is on") == 1


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "must be a list"),
        ([""], {}, "prompt is empty"),
        ([" \n"], {}, "prompt is empty"),
        ([[]], {}, "prompt is empty"),
        ([[1, -1]], {}, "token id -1; use ids from 0 to 31"),
        ([[1.5]], {}, "token id 1.5"),
        ([None], {}, "of type NoneType"),
        ([["a", "b"]], {}, "message is malformed"),
        (["a\udcff"], {}, "not valid Unicode"),
        ([[0] * 1024], {}, "1024 tokens"),
        (["a"], {"max_new_tokens": 0}, "max_new_tokens"),
        (["a"], {"max_new_tokens": 10**9}, "use at most 1024"),
        (["a"], {"temperature": float("nan")}, "temperature"),
        (["a"], {"stop": 5}, "stop cannot be 5"),
        (["a"], {"stop": ["a", ""]}, "not empty"),
        (["a"], {"stop_ids": 3}, "stop_ids cannot be 3; use a list"),
        (["a"], {"system": 3}, "system cannot be 3; use text"),
        (["a"], {"temprature": 1}, "did you mean 'temperature'"),
        (["a"], {"tree": dd.BestFirst(-1)}, "0 to 1024"),
        (["a"], {"tree": dd.BestFirst(10**6)}, "0 to 1024"),
        (["a"], {"tree": 15}, "use a shape"),
        (["a"], {"policy": 15}, "policy cannot be 15"),
        (["a"], {"batch_size": 0}, "batch size"),
        (["a"], {"samples": 0}, "samples"),
        (["a"], {"attention": "flash"}, "flash"),
    ],
)
def test_bad_input(prompts, options, message):
    with pytest.raises(dd.InputError, match=message):
        dd.generate(*toys.pair(), prompts, **options)


@pytest.mark.parametrize("layers", [[99], [-99], [0.5], 0])
def test_only_layers_that_the_target_has_can_be_kept(layers):
    with pytest.raises(dd.InputError, match="keep_features cannot be"):
        dd.Engine(*toys.pair(), keep_features=layers)


@pytest.mark.parametrize(
    ("requests", "message"),
    [("ab", "in brackets"), (dd.Request("a"), "in brackets"), ([], "empty")],
)
def test_a_new_state_needs_a_list_of_requests(requests, message):
    with pytest.raises(dd.InputError, match=message):
        dd.new_state(*toys.pair(), requests)


def test_a_shortlist_is_the_default_and_only_its_tokens_are_drafted(tmp_path):
    target, drafter = toys.pair()
    counts = np.zeros(32, int)
    counts[[2, 3]] = 50
    dd.save_drafter(with_shortlist(target, drafter, Recipe(), counts), tmp_path)
    listed = dd.load_drafter(tmp_path, target)
    assert listed.metadata.shortlist == (2, 3)
    assert not with_shortlist(target, drafter, Recipe(), counts + 1).metadata.shortlist
    # Every path of two tokens fits in the budget, so the drafter's own guesses do not matter.
    options = {"policy": dd.FixedBudget(6), "max_new_tokens": 6}
    [reply] = dd.generate(target, listed.with_block_size(3), [[0]], **options)
    assert (reply.shape, reply.token_ids, reply.rounds) == ("shortlist", [*range(1, 7)], [3, 1, 1])


def test_a_drafter_with_no_shortlist_gets_the_lowest_ids_and_the_stop_tokens():
    target, drafter = toys.pair()
    prepared, _ = prepare_shape(
        target.replace(stop_ids=(30,), tokenizer=None), drafter, Shortlist()
    )
    assert prepared.draft_head.vocabulary.tolist() == [*range(7), 30]
