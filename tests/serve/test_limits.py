"""A refusal takes little memory, and a response has a limited size."""

import json
import tracemalloc

import pytest

from ddtree_jax.serve import limits
from ddtree_jax.serve.bodies import ChatBody, CompletionBody
from ddtree_jax.serve.errors import ApiError
from ddtree_jax.text.tokenizer import Tokenizer
from tests.serve import kit
from tests.serve.kit import asking

pytestmark = pytest.mark.slow

MANY = 40_000


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5.0] * MANY},
        {"prompt": [[5.0] * MANY]},
        {"prompt": [[]] * 10 * MANY},
        {"prompt": "a", "stop": [1] * MANY},
        {"prompt": "a", "stop_token_ids": [0.5] * MANY},
        {"prompt": "a", "logit_bias": {f"a{n}": None for n in range(MANY)}},
        {"prompt": "a", "structured_outputs": {"choice": [1] * MANY}},
        {"prompt": "a", "ab" * MANY: 1},
        {"messages": [1] * MANY},
        {"messages": asking([1] * MANY)},
        {"messages": [{"role": "assistant", "tool_calls": [1] * MANY}]},
        {"messages": asking("a"), "tools": [1] * MANY},
    ],
    ids=range(12),
)
def test_a_refusal_takes_a_small_multiple_of_the_body(fields):
    content = json.dumps(fields).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError) as caught:
            (ChatBody if "messages" in fields else CompletionBody).parse(content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * len(content)
    assert len(json.dumps(caught.value.body())) < 2500


def test_the_values_in_an_earlier_calls_arguments_count_too():
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 3 * MANY})}}
    messages = [{"role": "assistant", "tool_calls": [call]}, *asking("a")]
    with pytest.raises(ApiError, match="arrays and objects"):
        kit.jobs_of(kit.pair()[0], ChatBody, json.dumps({"messages": messages}).encode())


def test_brackets_and_quotes_inside_strings_are_not_values(monkeypatch):
    monkeypatch.setattr(limits, "MAX_JSON_VALUES", 4)
    texts = ['[{"\\' * 9, "\\", '\\"']
    limits.check_json_values(json.dumps(texts).encode())
    with pytest.raises(ApiError, match="has 5 strings"):
        limits.check_json_values(json.dumps([*texts, {}]).encode())


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (CompletionBody, {"prompt": "a " * 120_000}),
        (ChatBody, {"messages": asking("a " * 120_000)}),
        (ChatBody, {"messages": asking("a"), "chat_template_kwargs": {"mood": [1] * 10**6}}),
    ],
    ids=range(3),
)
def test_a_prompt_far_beyond_the_context_is_not_tokenised_whole(kind, fields, monkeypatch):
    lengths, encode = [], Tokenizer._encode

    def counting(self, text, add_special_tokens):
        lengths.append(len(text))
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "_encode", counting)
    target = limits.with_bounded_tokenizer(kit.pair()[0])
    with pytest.raises(ApiError) as caught:
        kit.jobs_of(target, kind, json.dumps(fields).encode())
    assert caught.value.code == "context_length_exceeded"
    assert 0 < sum(lengths) < 70_000


def test_a_prompt_that_just_fits_is_not_refused_for_being_counted_in_pieces():
    tokenizer, text = kit.pair()[0].tokenizer, "true" * 40_001
    ids = tokenizer.encode(text)
    assert limits.BoundedTokenizer(tokenizer.native, context_length=len(ids)).encode(text) == ids


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_could_pass_the_limit_is_refused(stream):
    scored = {"prompt": [5] * 90, "echo": True, "logprobs": 20, "max_tokens": 0}
    chat = {"messages": asking("ab"), "logprobs": True, "top_logprobs": 20, "max_tokens": 35}
    with kit.serving(max_response_bytes=130_000) as server:
        for path, body in (("/v1/completions", scored), ("/v1/chat/completions", chat)):
            status, text = server.call(path, body | {"n": 2, "stream": stream, "ignore_eos": True})
            assert (status, 30_000 < len(text) < 130_000) == (200, True)
            status, text = server.call(path, body | {"n": 3, "stream": stream})
            assert (status, "limit is 130,000" in text) == (400, True)
