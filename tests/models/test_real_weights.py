"""Granite and SmolLM3 with their real weights, which are 9 GB to download."""

import functools
import json

import jsonschema
import pytest

import ddtree_jax as dd
from ddtree_jax.grammar import Tools
from tests.cases import FIXTURES
from tests.serve import kit

pytestmark = [pytest.mark.hub, pytest.mark.exhaustive]

MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_temperature", "description": "A city's temperature.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


@functools.lru_cache(maxsize=1)
def pair(name, weights):
    target = dd.load_target(MODELS[name], weights=weights)
    return target, dd.load_drafter("lookup", target)


def references(name):
    lines = (FIXTURES / "references" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def answers(name, weights, tree, batch_size):
    prompts = [row["prompt_ids"] for row in references(name)]
    options = {"tree": tree, "batch_size": batch_size, "max_new_tokens": 48}
    return [reply.token_ids for reply in dd.generate(*pair(name, weights), prompts, **options)]


@pytest.mark.parametrize("name", MODELS)
def test_trees_give_the_float32_tokens_of_transformers(name):
    wanted = [row["token_ids"] for row in references(name)]
    assert answers(name, None, dd.BestFirst(3), 3) == wanted


@pytest.mark.parametrize("name", MODELS)
def test_in_int8_trees_give_the_tokens_of_plain_decoding(name):
    assert answers(name, "int8", dd.BestFirst(7), 2) == answers(name, "int8", None, 1)


def test_smollm3_finishes_a_tool_loop_with_reasoning_through_the_server():
    chat = kit.asking("How warm is it in Oslo right now?")
    options = {"model": kit.MODEL, "tools": TOOLS, "temperature": 0, "max_tokens": 700}
    with kit.serving(models=pair("smollm3", "int8")) as server:
        first = server.client.chat.completions.create(messages=chat, **options).choices[0]
        [call] = first.message.tool_calls
        chat += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "17 C"}]
        second = server.client.chat.completions.create(messages=chat, **options).choices[0]
    print(first, second)
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop")
    assert first.message.reasoning_content
    assert "17" in second.message.content
    assert "think>" not in second.message.content


def test_granite_calls_a_tool_of_its_own_accord():
    request = dd.Request("How warm is it in Oslo?", constraint=Tools(TOOLS), max_new_tokens=60)
    [reply] = dd.generate(*pair("granite", "int8"), [request])
    assert reply.tool_calls == [{"name": "get_temperature", "arguments": {"city": "Oslo"}}]
