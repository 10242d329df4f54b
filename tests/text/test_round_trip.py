"""An answer survives being returned, sent back and templated, in every format of tool calls."""

import json
import random
import re

import pytest

import ddtree_jax as dd
from ddtree_jax.engine.request import prepare
from ddtree_jax.grammar import Tools
from ddtree_jax.grammar.call_formats import _FORMATS, known_format
from ddtree_jax.text.transcript import Transcript
from tests.grammar.test_families import ANALYSIS, ARGUED, EXPECTED, FAMILIES, FINAL, NEXT
from tests.grammar.test_tools import TOOLS
from tests.text import templates
from tests.text.templates import calling, said

HERMES = ("", f'<tool_call>\n{{"name": "sky", "arguments": {ARGUED}}}\n</tool_call>', "\n", "")
QWEN_XML = (
    "<tool_call>\n<function=sky>\n<parameter=city>\n12\n</parameter>\n"
    '<parameter=days>\n["c"]\n</parameter>\n</function>\n</tool_call>'
)
# How each model writes its calls, in the form of `FAMILIES`.
SPELLINGS = {
    **dict.fromkeys(["plain", "calls", "first-system", "alternating", "smollm2", "gemma3"], HERMES),
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_thinking_2507"], HERMES),
    **dict.fromkeys(["qwen3_coder", "qwen3_5_think", "qwen3_6"], ("", QWEN_XML, "\n", "")),
    **dict.fromkeys(["deepseekv3", "deepseek_r1_distill"], FAMILIES["deepseek-v3"]),
    **dict.fromkeys(["gemma4", "gemma4_v10"], FAMILIES["gemma"]),
    **dict.fromkeys(["glm4_7", "glm5"], FAMILIES["glm-5"]),
    "deepseekv3_v5": FAMILIES["deepseek-v3.1"],
    "glm4moe": FAMILIES["glm-4.5"],
    "llama3_1": ("", f'{{"name": "sky", "parameters": {ARGUED}}}', "", ""),
    "gptoss": FAMILIES["gpt-oss"],
    "granite": FAMILIES["granite-3.1"],
    "mistral_7b_v0_3": FAMILIES["mistral-7b"],
    "mistral_nemo": FAMILIES["mistral-nemo"],
    "mistral_medium_3_5": FAMILIES["mistral"],
    "smollm3": HERMES,
    "kimi": FAMILIES["kimi"],
    "dsml": FAMILIES["deepseek-v3.2"],
}
CALLS_ALONE = ("llama3_1", "mistral_7b_v0_3", "mistral_nemo")


def written(name, job, prompt, thought, text, count):
    """What such a model writes, from the end of its prompt up to its stop token."""
    before, call, between, after = SPELLINGS[name]
    calls = before + between.join([call] * count) + after if count else ""
    if name == "gptoss":
        preamble = f"<|channel|>commentary<|message|>{text}{NEXT}" if text else ""
        return f"{ANALYSIS}{thought}{NEXT}" + (preamble + calls if calls else FINAL + text)
    if not job.reasoning:
        return text + calls
    if job.reasoning.end != "</think>":
        return f"{job.reasoning.opening}{thought}{job.reasoning.end}{text}{calls}"
    opening = "" if prompt.rstrip().endswith("<think>") else "\n<think>"
    return f"{opening}{thought}</think>\n\n{text}{calls}"


def returned(target, job, text):
    """The message that a client gets."""
    transcript = Transcript(target.tokenizer, (), job.reasoning)
    for token in target.tokenizer.encode_framed(text):
        transcript.add(token)
    (reasoning, answer), source = transcript.parts(), target.tokenizer.template_source
    calls = job.constraint.calls(answer, source)
    listed = [(f"call_{n}", x["name"], json.dumps(x["arguments"])) for n, x in enumerate(calls)]
    content = job.constraint.content(answer, source) or None
    return calling(*listed, content=content, reasoning_content=reasoning)


def test_every_format_is_tried():
    tried = {known_format(templates.target(name).tokenizer.template_source) for name in SPELLINGS}
    assert tried >= {form for form, _ in _FORMATS}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_answer_survives_being_sent_back(name):
    target, rng = templates.target(name), random.Random(name)
    for _ in range(10):
        settings = {"constraint": Tools(TOOLS), "thinking": rng.random() < 0.7}
        chat = [said("user", "Go.")]
        for turn in range(3):
            job = prepare(target, dd.Request(chat, **settings))
            prompt = target.tokenizer.decode(job.prompt_ids)
            count = rng.randint(0, 1 if name in ("gptoss", "llama3_1") else 2)
            has_text = not count or (name not in CALLS_ALONE and rng.random() < 0.6)
            thought, text = f"Thought{turn}" * bool(job.reasoning), f"Words{turn}" * has_text
            message = returned(target, job, written(name, job, prompt, thought, text, count))
            assert (message["reasoning_content"] or "", message["content"] or "") == (thought, text)
            calls = [call["function"] for call in message["tool_calls"]]
            assert [json.loads(x["arguments"]) for x in calls] == [EXPECTED["arguments"]] * count

            results = [
                said("tool", f"Result{turn}{n}", tool_call_id=f"call_{n}") for n in range(count)
            ]
            following = results or [said("user", f"Result{turn}0")]
            again = templates.prompt(name, [*chat, message, *following], **settings)
            expected = [text] * has_text + [each["content"] for each in following]
            assert re.findall(rf"Words{turn}|Result{turn}\d", again) == expected
            assert again.count("city") == prompt.count("city") + count
            assert not re.search(r"<think>\s*<think>", again)

            # The model is invited just as it is after the barest such turn.
            bare = {**message, "content": "" if count else "x", "reasoning_content": None}
            plainest = templates.prompt(name, [*chat, bare, *following], **settings)
            last = following[-1]["content"]
            assert again.partition(last)[2] == plainest.partition(last)[2]
            # Reasoning stays wherever the template would keep it beside a call alone.
            if thought and count:
                silent = [*chat, {**message, "content": ""}, *following]
                assert again.count(thought) == templates.prompt(name, silent, **settings).count(
                    thought
                )
            chat += [message, *following]
