"""vLLM's other sampling fields, under trees, against a loop that picks one token at a time."""

import functools

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import ddtree_jax as dd
from ddtree_jax.engine import batches
from ddtree_jax.engine.request import prepare
from ddtree_jax.grammar import Choice
from ddtree_jax.tree.noise import gumbel
from tests import cases, toys

pytestmark = pytest.mark.slow

CASE, LIMIT, LENGTH = "llama3-rope-two-stops", 14, 64


def logits_of(ids):
    padded = np.pad(ids, (0, LENGTH - len(ids)))[None]
    return np.array(cases.forward(cases.pair(CASE)[0], padded)[0][0, : len(ids)], np.float64)


def one_at_a_time(request):
    """In the order of vLLM's sampler."""
    target, answer = cases.pair(CASE)[0], []
    key = batches.request_key(prepare(target, request))
    noise = np.array(gumbel(key, np.arange(LIMIT), np.tile(np.arange(96), (LIMIT, 1))))
    stops = request.stop_ids or (() if request.ignore_eos else target.stop_ids)
    while len(answer) < LIMIT and not (answer and answer[-1] in stops):
        logits = logits_of([*request.prompt, *answer])[-1]
        for token, bias in (request.logit_bias or {}).items():
            logits[token] += bias
        if len(answer) < request.min_tokens:
            logits[list(stops)] = -np.inf
        seen = [*request.prompt, *answer]
        logits[seen] *= request.repetition_penalty ** -np.sign(logits[seen])
        if request.temperature:
            logits /= request.temperature
            logits[softmax(logits) < request.min_p * softmax(logits).max()] = -np.inf
            probs = softmax(logits)
            logits[(probs * (probs > probs[:, None])).sum(1) >= request.top_p] = -np.inf
            logits += noise[len(answer)]
        answer.append(int(logits.argmax()))
    return answer


@functools.cache
def answered():
    prompt, stop = cases.prompts(CASE)[1], cases.pair(CASE)[0].stop_ids[0]
    usual = cases.expected(CASE)["rows"][1]["token_ids"]
    every = {
        "usual": {"logprobs": 3, "prompt_logprobs": 2},
        "banned": {"logit_bias": {usual[2]: -100, usual[0]: 0.5}, "logprobs": 0},
        "penalised": {"logit_bias": {usual[1]: 4}, "repetition_penalty": 3.0},
        "eager": {"logit_bias": {stop: 100}, "min_tokens": 6, "logprobs": 20},
        "deaf": {"logit_bias": {stop: 100}, "ignore_eos": True},
        "not yet": {"stop_ids": [usual[3]], "min_tokens": 4},
        "just then": {"stop_ids": [usual[3]], "min_tokens": 3},
        "hot": {"temperature": 3.0, "top_k": -1, "ignore_eos": True},
        "min-p": {"temperature": 3.0, "min_p": 0.3, "ignore_eos": True, "logprobs": 1},
        "and top-p": {"temperature": 3.0, "min_p": 0.15, "top_p": 0.6, "ignore_eos": True},
    }
    requests = [dd.Request(prompt, max_new_tokens=LIMIT, **each) for each in every.values()]
    replies = dd.generate(*cases.pair(CASE), requests, tree=dd.BestFirst(9), batch_size=4)
    return dict(zip(every, zip(requests, replies, strict=True), strict=True))


def test_each_field_gives_the_tokens_of_vllms_rule():
    found = {name: reply.token_ids for name, (_, reply) in answered().items()}
    assert found == {name: one_at_a_time(request) for name, (request, _) in answered().items()}
    assert len(set(map(tuple, found.values()))) == len(found)
    assert (len(found["eager"]), len(found["deaf"]), len(found["just then"])) == (7, LIMIT, 4)
    assert min(max(answered()[name][1].rounds) for name in ("usual", "eager", "not yet")) > 1


@pytest.mark.parametrize("name", ["usual", "banned", "eager", "min-p"])
def test_log_probabilities_are_the_targets_own(name):
    request, reply = answered()[name]
    ids = [*request.prompt, *reply.token_ids]
    wanted = log_softmax(logits_of(ids), axis=-1)
    asked = [(reply.logprobs, len(request.prompt), request.logprobs)]
    if request.prompt_logprobs is not None:
        assert (reply.prompt_logprobs[0], len(reply.prompt_logprobs)) == (None, len(request.prompt))
        asked += [(reply.prompt_logprobs[1:], 1, request.prompt_logprobs)]
    assert len(reply.logprobs) == len(reply.token_ids)
    for scores, first, count in asked:
        for place, (token, logprob, top) in enumerate(scores, first):
            row = wanted[place - 1]
            assert (token, logprob) == (ids[place], pytest.approx(row[token], abs=1e-3))
            assert list(top.values()) == pytest.approx(-np.sort(-row)[:count], abs=1e-3)
            assert list(top.values()) == pytest.approx(row[list(top)], abs=1e-3)


def test_a_long_prompt_is_scored_whole_and_a_stream_joins_up():
    prompt = [n % 26 for n in range(150)]
    settings = {"logprobs": 1, "prompt_logprobs": 0, "stop": "ef", "tree": dd.BestFirst(2)}
    updates = list(dd.stream(*toys.pair(), prompt, **settings))
    reply, likely = updates[-1].reply, log_softmax(toys.counting()[0]).max()
    assert [each for update in updates for each in update.logprobs] == reply.logprobs
    assert [each.token_id for each in reply.logprobs] == [*range(20, 26), *range(6)]
    assert [update.prompt_logprobs for update in updates if update.prompt_logprobs] == [
        [None, *((token, pytest.approx(likely, abs=1e-4), {}) for token in prompt[1:])]
    ]


def test_under_a_grammar_only_legal_tokens_have_a_probability():
    request = dd.Request([0], constraint=Choice(["b", "q"]), logprobs=5)
    [reply] = dd.generate(toys.pair()[0], None, [request])
    assert reply.logprobs[0].top == pytest.approx(
        dict(zip((1, 16), log_softmax([5, 0]), strict=True)), abs=1e-4
    )


@pytest.mark.parametrize(
    ("least", "text"), [(1, "b"), (2, "b"), (3, "bcdefghijklmnopqrstuvwxyzab")]
)
def test_a_stop_string_waits_for_min_tokens(least, text):
    [reply] = dd.generate(toys.pair()[0], None, [[0]], stop="cd", min_tokens=least)
    assert reply.text == text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_p": 1.5}, "min_p cannot be"),
        ({"top_k": -2}, "top_k cannot be"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"logit_bias": {32: 1}}, "logit_bias has the token id 32"),
        ({"logit_bias": {"3": 1}}, "logit_bias has the token id '3'"),
        ({"logit_bias": {3: float("nan")}}, "from -100 to 100"),
        ({"logit_bias": [3]}, "logit_bias cannot be"),
        ({"min_tokens": 9, "max_new_tokens": 8}, "above max_new_tokens"),
        ({"ignore_eos": True, "constraint": Choice(["a"])}, "drop min_tokens and ignore_eos"),
    ],
)
def test_bad_values(settings, message):
    with pytest.raises(dd.InputError, match=message):
        dd.generate(toys.pair()[0], None, [[0]], **settings)
