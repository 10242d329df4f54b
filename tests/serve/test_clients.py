"""The requests that agent libraries send, and the defaults that clients of vLLM expect."""

import dataclasses
import json

import jsonschema
import numpy as np
import pytest
import tokenizers

import ddtree_jax as dd
from ddtree_jax.cli import parse
from ddtree_jax.decode.state import Status
from ddtree_jax.engine.batches import sequences_of
from ddtree_jax.engine.in_flight import InFlight
from ddtree_jax.grammar.vocabulary import vocabulary_of
from ddtree_jax.serve.bodies import ChatBody, CompletionBody
from ddtree_jax.serve.completions import Completion
from ddtree_jax.serve.errors import ApiError
from ddtree_jax.text.tokenizer import Tokenizer
from tests.grammar import kit as grammar_kit
from tests.serve import kit
from tests.serve.kit import asking

pytestmark = pytest.mark.slow


def record(name, values):
    properties = {"properties": {name: {"title": name, "enum": values}}, "required": [name]}
    return properties | {"title": "record", "type": "object", "additionalProperties": False}


def tool(name, schema, **more):
    function = {"name": name, "description": "does it", "parameters": schema, **more}
    return {"type": "function", "function": function}


CITY, REPORT = record("city", ["oslo", "rome"]), record("degrees", [3, 17])
WEATHER = tool("weather", CITY, strict=True)
TYPED = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": REPORT}}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


def turn(server, messages, **fields):
    fields = {"seed": 0, "max_tokens": 100, "parallel_tool_calls": False} | fields
    return server.chat(messages=messages, **fields).choices[0].message


def with_result(messages, message):
    [call] = message.tool_calls
    said = {"role": "assistant", "content": None, "tool_calls": [call.model_dump()]}
    return [*messages, said, {"role": "tool", "tool_call_id": call.id, "content": "17"}]


def favouring(character):
    """Makes the tiny model start its answer so, if the grammar lets it."""
    [token] = kit.pair()[0].tokenizer.encode(character)
    return {token: 30}


def test_the_agents_sdk_sends_tools_and_a_typed_result_in_every_turn(server):
    messages = [{"role": "system", "content": "report"}, *asking("weather in oslo")]
    fields = {"tools": [WEATHER], "response_format": TYPED, "store": True}
    first = turn(server, messages, logit_bias=favouring("<"), **fields)
    jsonschema.validate(json.loads(first.tool_calls[0].function.arguments), CITY)
    for more in ({"logit_bias": favouring("{")}, {"tool_choice": "none"}):
        last = turn(server, with_result(messages, first), **fields, **more)
        assert not last.tool_calls
        jsonschema.validate(json.loads(last.content), REPORT)


def test_pydantic_ai_takes_its_result_as_a_call(server):
    fields = {"tools": [WEATHER, tool("final_result", REPORT, strict=True)]}
    first = turn(server, asking("weather"), tool_choice="required", **fields)
    named = {"type": "function", "function": {"name": "final_result"}}
    last = turn(server, with_result(asking("weather"), first), tool_choice=named, **fields)
    jsonschema.validate(json.loads(last.tool_calls[0].function.arguments), REPORT)


def test_smolagents_sends_stop_strings_and_text_parts_beside_its_tools(server):
    texts = {"system": "solve it", "assistant": "calling tools:", "user": "observation:"}
    messages = [{"role": x, "content": [{"type": "text", "text": texts[x]}]} for x in texts]
    fields = {"tools": [tool("weather", CITY)], "tool_choice": "required"}
    [call] = turn(server, messages, stop=["observation:", "city"], **fields).tool_calls
    jsonschema.validate(json.loads(call.function.arguments), CITY)


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(server):
    def status(**more):
        tools = [WEATHER, tool("archive", {"properties": {"notes": UNIQUE}}, **more)]
        return server.call("/v1/chat/completions", {"messages": asking("a"), "tools": tools})[0]

    assert [status(), status(strict=False), status(strict=True)] == [200, 200, 400]


def text_read(template=kit.TEMPLATE, settings=None, **fields):
    """What the model would read for a chat request, and its job."""
    target = kit.pair()[0].replace(tokenizer=grammar_kit.tokenizer(template))
    target = target.replace(config=dataclasses.replace(target.config, vocab_size=300))
    body = json.dumps({"messages": asking("a")} | fields).encode()
    [job] = kit.jobs_of(target, ChatBody, body, **settings or {})
    return target.tokenizer.decode(job.prompt_ids), job


def test_a_last_assistant_message_is_continued_only_if_that_is_asked():
    messages = [*asking("a"), {"role": "assistant", "content": "b"}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert text_read(messages=messages, **flags)[0] == "user:a\nassistant:b"
    assert text_read(messages=messages)[0] == "user:a\nassistant:b\nassistant:"
    null = [*asking("a"), {"role": "assistant", "content": None}, *asking("c")]
    assert text_read(messages=null)[0] == "user:a\nassistant:\nuser:c\nassistant:"


def test_beside_tools_the_model_is_shown_the_schema_of_its_answer():
    fields = {"settings": {"system": "be brief"}, "response_format": TYPED}
    system = text_read(tools=[WEATHER], **fields)[0].partition("user:")[0]
    assert system.startswith("system:be brief")
    assert json.dumps(REPORT) in system
    assert text_read(**fields)[0] == "system:be brief\nuser:a\nassistant:"


THINKS_UNLESS_TOLD = (
    grammar_kit.CHAT + "{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "fields", "thinks"),
    [
        (kit.TEMPLATE, {}, False),
        (kit.TEMPLATE, {"reasoning_effort": "low"}, True),
        (kit.TEMPLATE, {"settings": {"thinking": True}}, True),
        (THINKS_UNLESS_TOLD, {}, True),
        (THINKS_UNLESS_TOLD, {"reasoning_effort": "none"}, False),
        (THINKS_UNLESS_TOLD, {"settings": {"thinking": False}}, False),
        (THINKS_UNLESS_TOLD, {"settings": {"thinking": False}, "reasoning_effort": "high"}, True),
        (
            THINKS_UNLESS_TOLD,
            {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}},
            False,
        ),
    ],
    ids=range(8),
)
def test_thinking_follows_the_request_then_the_server_then_the_template(template, fields, thinks):
    assert (text_read(template, **fields)[1].reasoning is not None) == thinks


def test_an_effort_is_refused_by_a_model_that_cannot_reason():
    with pytest.raises(ApiError, match="no reasoning"):
        text_read(grammar_kit.CHAT, reasoning_effort="high")


def test_fields_that_are_left_out_follow_the_generation_config(tmp_path):
    def settings(*flags):
        return parse(["serve", "--target", str(tmp_path), *flags])._settings(None)

    def request(server, **fields):
        chosen = {"sampling": server.sampling, "default_max_tokens": server.default_max_tokens}
        asked = text_read(settings=chosen, **fields)[1].request
        return asked.temperature, asked.top_k, asked.top_p, asked.max_new_tokens

    file = tmp_path / "generation_config.json"
    file.write_text(json.dumps({"temperature": 0.6, "top_k": 20, "max_new_tokens": 77}))
    assert request(settings()) == (0.6, 20, 1, 77)
    assert request(settings(), temperature=0, top_k=0, top_p=None, max_tokens=5) == (0, 0, 1, 5)
    assert request(settings(), top_p=0) == (0.6, 20, 0, 77)
    assert request(settings("--default-max-tokens", "9")) == (0.6, 20, 1, 9)
    assert request(settings("--no-generation-config")) == (1, 0, 1, 1024)
    thinking = [settings(*flags).thinking for flags in ([], ["--thinking"], ["--no-thinking"])]
    assert thinking == [None, True, False]
    [job] = kit.jobs_of(kit.pair()[0], CompletionBody, b'{"prompt": "a"}', sampling={"top_k": 20})
    assert (job.request.top_k, job.limit) == (20, 16)
    file.write_text(json.dumps({"top_p": 7}))
    with pytest.raises(dd.InputError, match=r"generation_config\.json, top_p cannot be 7"):
        settings()


@pytest.mark.parametrize("prompt", ["plan", [1, 2, 3, 4]])
def test_an_echo_keeps_the_space_that_starts_the_answer(prompt):
    words = ["</s>", "▁p", "l", "a", "n", "▁b", "▁", "p", "b"]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(words)}, [("▁", "p"), ("▁", "b")])
    native = tokenizers.Tokenizer(model)
    native.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    native.decoder = tokenizers.decoders.Metaspace()
    target = kit.pair()[0].replace(tokenizer=(tokenizer := Tokenizer(native)))
    content = json.dumps({"prompt": prompt, "logprobs": 0, "echo": True}).encode()
    [job] = kit.jobs_of(target, CompletionBody, content)
    answer = InFlight(0, job, tokenizer, "", 0.0)
    decoded = sequences_of([job], [[*job.prompt_ids, 5, 5]], 8, 1).replace(
        length=np.array([len(job.prompt_ids) + 1]), status=np.array([Status.RUNNING])
    )
    answer.follow(decoded, 0, 0.0)
    pieces = vocabulary_of(tokenizer, target.config.vocab_size).pieces
    choice = Completion(CompletionBody.parse(content), job, tokenizer, pieces)
    written = choice.chunk(answer.update("xla"))
    assert (written["text"], written["logprobs"]["text_offset"]) == ("plan b b", [0, 1, 2, 3, 4, 6])
