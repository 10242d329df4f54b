import numpy as np
import pytest

import ddtree_jax as dd
from tests import toys
from tests.toys import STOP, Scripted

COUNT = list(range(1, 26))  # what the counting target says after the token 0


def answer(shape, table=None, prompt=(0,), **settings):
    [reply] = dd.generate(*toys.pair(table), [list(prompt)], tree=shape, **settings)
    assert 1 + sum(reply.rounds) == len(reply.token_ids)
    assert len(reply.rounds) == len(reply.predicted) == len(reply.budgets)
    return reply


@pytest.mark.parametrize(
    ("stop", "text"), [("b", "bcdefghijklmnopqrstuvwxyza"), ("ef", "bcdefghijklmnopqrstuvwxyzabcd")]
)
def test_a_stop_string_waits_for_the_end_of_reasoning(stop, text):
    reply = answer(Scripted.of(COUNT), stop=stop, reasoning_end="de", max_new_tokens=40)
    assert (reply.text, reply.reasoning, reply.finish_reason) == (text, "bc", "stop")


def test_the_mask_id_is_an_ordinary_token():
    reply = answer(dd.BestFirst(7), prompt=[9, 9, 6], max_new_tokens=6)
    assert (reply.prompt_ids, reply.token_ids) == ([9, 9, 6], [7, 8, 9, 10, 11, 12])


def test_padding_that_equals_the_stop_id_stops_nothing():
    # Unused slots, padded paths and the decoys are all 0.
    reply = answer(Scripted.of(COUNT, right=2, decoy=0), stop_ids=[0], max_new_tokens=20)
    assert (reply.token_ids, reply.finish_reason) == (COUNT[:20], "length")


@pytest.mark.parametrize("stop", range(1, 11))
def test_a_stop_as_the_first_token_in_each_slot_and_as_the_bonus(stop):
    reply = answer(Scripted.of(COUNT), stop_ids=[stop + 1, stop])
    assert (reply.token_ids, reply.finish_reason) == (COUNT[:stop], "stop")
    assert reply.text == "bcdefghij"[: stop - 1]


@pytest.mark.parametrize("right", range(8))
def test_a_drafter_right_for_k_tokens_beside_a_rejected_branch_of_stops(right):
    reply = answer(Scripted.of(COUNT, right, decoy=STOP), max_new_tokens=1 + 3 * (right + 1))
    assert (reply.rounds, reply.finish_reason) == ([right + 1] * 3, "length")
    assert reply.token_ids == COUNT[: len(reply.token_ids)]


@pytest.mark.parametrize("stop", [{"stop_ids": [4]}, {"stop": "e"}])
@pytest.mark.parametrize(
    ("limit", "tokens", "reason"),
    [(5, [2, 3, 4], "stop"), (3, [2, 3, 4], "stop"), (2, [2, 3], "length")],
)
def test_whichever_of_the_stop_and_the_limit_comes_first(stop, limit, tokens, reason):
    reply = answer(Scripted.of(COUNT[1:]), prompt=[1], max_new_tokens=limit, **stop)
    assert (reply.token_ids, reply.finish_reason, reply.text) == (tokens, reason, "cd")


def test_counters_hold_no_trimmed_token():
    reply = answer(Scripted.of(COUNT), max_new_tokens=11)
    assert (reply.rounds, reply.acceptance_length) == ([8, 2], 5)


def test_a_limit_of_one_needs_no_round():
    reply = answer(Scripted.of(COUNT), max_new_tokens=1)
    assert (reply.token_ids, reply.rounds, reply.finish_reason) == ([1], [], "length")


def test_an_answer_ends_where_the_context_does():
    reply = answer(Scripted.of(COUNT), prompt=[0] * 1019, max_new_tokens=100)
    assert (reply.token_ids, reply.finish_reason) == (COUNT[:5], "length")


def test_a_stop_string_across_rounds_is_never_streamed():
    shape = Scripted.of(COUNT, right=0)
    updates = list(dd.stream(*toys.pair(), [0], tree=shape, stop=["cdx", "efgh", "zz"]))
    assert "".join(update.text for update in updates) == updates[-1].reply.text == "bcd"
    assert [token for update in updates for token in update.token_ids] == COUNT[:7]
    assert len(updates) > 3


def test_logits_that_are_not_finite_are_an_error_not_a_token():
    with pytest.raises(dd.InputError, match="not finite"):
        answer(Scripted.of(COUNT), np.full((32, 32), np.nan))
