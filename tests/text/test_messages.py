"""No message is dropped or misplaced, whatever the template can write."""

import json
import random
import re

import pytest

import ddtree_jax as dd
from ddtree_jax.engine.request import prepare
from tests.grammar import kit
from tests.text import templates
from tests.text.templates import calling, prompt, said

TOOLS = [{"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}]


def random_conversation(rng):
    """Its messages, the system's texts, and the other texts in the order that they belong."""
    messages, system, others = [], [], []

    def word(words=others):
        words.append(f"w{len(system) + len(others)}w")
        return words[-1]

    for _ in range(rng.randint(1, 3)):
        for _ in range(rng.randint(0, 2)):
            messages.append(said(rng.choice(["system", "developer"]), word(system)))
        messages += [said("user", word()) for _ in range(rng.randint(1, 2))]
        for _ in range(rng.randint(0, 2)):
            ids = [f"call_{n}" for n in range(rng.randint(1, 3))]
            messages.append(calling(*((id_, "f", {"x": f"x{id_}"}) for id_ in ids)))
            results = [said("tool", word(), tool_call_id=id_) for id_ in ids]
            messages += rng.sample(results, len(results))
        messages += [said("assistant", word()) for _ in range(rng.randint(1, 2))]
    return [*messages, said("user", word())], system, others


@pytest.mark.parametrize("name", [*templates.OWN, *templates.FAMILIES])
def test_every_message_is_read_once_and_in_its_place(name):
    rng = random.Random(name)
    for _ in range(12):
        messages, system, others = random_conversation(rng)
        text = prompt(name, messages, constraint=dd.grammar.Tools(TOOLS))
        read = re.findall(r"w\d+w", text)
        assert [word for word in read if word in system] == system
        assert [word for word in read if word not in system] == others
        ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
        assert re.findall(r"x(call_\d)", text) == ids


def test_system_messages_stay_where_they_are_or_are_merged():
    chat = [said("system", "a"), said("user", "q"), said("system", "b"), said("user", "r")]
    turns = "<go>{}\n{}</s>\n".format
    assert prompt("plain", chat).startswith("".join(turns(*x.values()) for x in chat))
    assert prompt("first-system", chat).startswith(turns("system", "a\n\nb") + turns("user", "q"))
    assert prompt("alternating", chat).startswith(turns("user", "a\n\nb\n\nq\n\nr"))


def test_text_parts_are_joined_by_newlines():
    parts = [{"type": "text", "text": "Add"}, {"type": "input_text", "text": "12"}, "30"]
    assert "user\nAdd\n12\n30</s>" in prompt("plain", [said("user", parts)])
    found = [{"text": "a", "score": 1}]
    assert '[{"text": "a", "score": 1}]' in prompt("plain", [said("tool", found)])
    with pytest.raises(dd.InputError, match="malformed"):
        prompt("plain", [said("user", [{"type": "image_url", "text": "a cat"}])])


def test_a_null_answer_is_an_empty_one():
    chat = [said("user", "q"), said("assistant", None), said("user", "r")]
    assert "<go>assistant\n</s>" in prompt("plain", chat)


ASKED = [said("user", "q"), calling(("a", "f", {}), ("b", "g", {}))]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ([said("tool", "G", tool_call_id="b"), said("tool", "F")], "FG"),
        ([said("tool", "G", name="g"), said("tool", "F", name="f")], "FG"),
        ([said("tool", "F"), said("user", "U"), said("tool", "G", tool_call_id="b")], "FGU"),
        ([said("tool", x, tool_call_id=id_) for x, id_ in zip("FGH", "aba", strict=True)], "FHG"),
    ],
)
def test_results_are_put_in_the_order_of_their_calls(rest, expected):
    assert "".join(re.findall("[A-Z]", prompt("calls", ASKED + rest))) == expected


@pytest.mark.parametrize(
    ("id_", "message"), [("b", "the call of f has no result"), ("c", "no earlier call has that id")]
)
def test_a_result_that_would_be_read_as_anothers_is_refused(id_, message):
    with pytest.raises(dd.InputError, match=message):
        prompt("calls", [*ASKED, said("tool", "G", tool_call_id=id_)])


def with_template(source):
    return templates.target("plain").replace(tokenizer=kit.tokenizer(source))


def test_kimi_gets_its_own_ids():
    source = (
        "{# <|tool_calls_section_begin|> #}{% for m in messages %}{{ m.tool_call_id }}"
        "{{ m.content }}{% for c in m.tool_calls %}[{{ c.id }}{{ c.function.name }}]{% endfor %}"
        "{% endfor %}"
    )
    chat = [*ASKED, said("tool", "G", tool_call_id="b"), said("tool", "F", tool_call_id="a")]
    target = with_template(source)
    text = target.tokenizer.decode(prepare(target, dd.Request(chat)).prompt_ids)
    assert text == "q[functions.f:0f][functions.g:1g]functions.f:0Ffunctions.g:1G"


def test_a_template_that_drops_plain_text_is_refused():
    parts_only = "{% for m in messages %}<go>{% for p in m.content %}{{ p.text }}{% endfor %}"
    with pytest.raises(dd.InputError, match="leaves out a message with the role 'user'"):
        prepare(with_template(parts_only + "{% endfor %}"), dd.Request("q"))


@pytest.mark.parametrize("name", ["plain", *templates.FAMILIES])
def test_a_last_answer_can_be_continued(name):
    chat = [said("user", "q"), said("assistant", "It is ")]
    settings = {"continue_final_message": True, "thinking": True}
    job = prepare(templates.target(name), dd.Request(chat, **settings))
    assert templates.target(name).tokenizer.decode(job.prompt_ids).endswith("It is ")
    assert (job.reasoning, job.continues_text) == (None, True)
    with pytest.raises(dd.InputError, match="needs a last message of the assistant's"):
        prompt(name, chat[:1], **settings)


def test_continued_reasoning_is_still_reasoning():
    chat = [said("user", "q"), said("assistant", "<think>So")]
    job = prepare(templates.target("plain"), dd.Request(chat, continue_final_message=True))
    assert job.reasoning.end == "</think>"


@pytest.mark.parametrize(
    ("name", "thinks"),
    [("qwen3", True), ("glm4moe", True), ("gemma4", False), ("qwen3_instruct_2507", False)],
)
def test_thinking_can_be_left_to_the_template(name, thinks):
    left, chosen = (
        prepare(templates.target(name), dd.Request("q", thinking=x)) for x in (None, thinks)
    )
    assert (left.prompt_ids, left.reasoning) == (chosen.prompt_ids, chosen.reasoning)
    assert (left.reasoning is not None) == thinks


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe"])
def test_an_open_thought_is_continued_as_it_stands(name):
    chat = [said("user", "q"), said("assistant", "<think>\nSo")]
    text = prompt(name, chat, continue_final_message=True)
    assert (text.count("think>"), text.endswith("<think>\nSo")) == (1, True)


@pytest.mark.parametrize(
    "answers",
    [
        [calling(("a", "f", {}), content="One")],
        [said("assistant", "One"), calling(("a", "f", {}))],
    ],
)
def test_gemma_4s_turn_stays_open_between_a_text_and_a_call(answers):
    text = prompt("gemma4", [said("user", "q"), *answers, said("tool", "R", tool_call_id="a")])
    assert "<|turn>model\nOne<|tool_call>call:f{}" in text


@pytest.mark.parametrize("name", ["gemma4", "llama3_1"])
def test_white_space_beside_a_call_makes_no_turn(name):
    blank, none = ([said("user", "q"), calling(("a", "f", {}), content=x)] for x in ("\n", None))
    assert prompt(name, [*blank, said("tool", "R")]) == prompt(name, [*none, said("tool", "R")])


@pytest.mark.parametrize(
    "calls",
    [
        [calling((None, "f", {})), calling((None, "g", {}))],
        [calling(("0", "f", {}), ("0", "g", {}))],
    ],
)
def test_calls_without_ids_of_their_own_get_their_results_in_order(calls):
    chat = [said("user", "q"), *calls, said("tool", "F"), said("tool", "G")]
    assert re.findall(r"response:(\w).*?([FG])", prompt("gemma4", chat)) == [("f", "F"), ("g", "G")]


@pytest.mark.parametrize("result", [[], [{"type": "textbook", "text": "a"}]])
def test_a_result_that_is_a_list_of_no_parts_stays_json(result):
    assert json.dumps(result) in prompt("plain", [said("tool", result)])


def test_a_result_is_marked_where_the_template_would_write_it_as_a_question():
    chat = [said("user", "Go."), calling(("a", "f", {})), said("tool", "17", tool_call_id="a")]
    assert "user\n<tool_response>\n17\n</tool_response><" in prompt("smollm3", chat)


@pytest.mark.parametrize("tools", [json.dumps(TOOLS), TOOLS[0]])
def test_the_first_messages_tools_may_be_json_text_or_one_object(tools):
    wanted = prompt("calls", [said("user", "q", tools=TOOLS)])
    assert wanted != prompt("calls", [said("user", "q")])
    assert prompt("calls", [said("user", "q", tools=tools)]) == wanted


@pytest.mark.parametrize("tools", ["f", ["f"], 3])
def test_malformed_tools_in_a_message_are_refused(tools):
    with pytest.raises(dd.InputError, match="tools are malformed"):
        prompt("calls", [said("user", "q", tools=tools)])
