"""Chat templates to test with: small ones of our own, and those that `trl` has collected."""

import dataclasses
import functools
import importlib.util
import re
from pathlib import Path

import pytest

import ddtree_jax as dd
from ddtree_jax.engine.request import prepare
from tests import toys
from tests.grammar import kit

PLAIN = (
    "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)
CALLS = (
    "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
    "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}</s>\n{% endfor %}'
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)
# It reads a system message only if that is the first, and knows no other roles.
FIRST_SYSTEM = PLAIN.replace(
    "in messages",
    "in messages if m.role in ('user', 'assistant') or m is sameas messages[0]",
)
# Users and the assistant must take turns, and there is no other role.
ALTERNATING = (
    "{% for m in messages if m.role != ['user', 'assistant'][messages.index(m) % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endfor %}" + PLAIN
)
# It builds its control tokens from the roles, and edits what users write.
COMPOSING = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content.replace('/think', '') }}</s>"
    "{% endfor %}{{ '<|' + 'assistant|>' if add_generation_prompt }}"
    "{# <|system|> <|user|> <|assistant|> <|tool|> #}"
)
# Kimi's and DeepSeek-V3.2's own are not among those collected. These write calls as they do.
_TOOLS_AND_TURNS = (
    "{{ tools | tojson }}{% for m in messages %}<go>{{ m.role }}\n{{ m.tool_call_id }}"
    "{{ m.content }}{% if m.tool_calls %}CALLS{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)
KIMI = _TOOLS_AND_TURNS.replace(
    "CALLS",
    "<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>",
)
DSML = _TOOLS_AND_TURNS.replace(
    "CALLS",
    '<$function_calls>\n{% for c in m.tool_calls %}<$invoke name="{{ c.function.name }}">\n'
    '{% for key, value in c.function.arguments.items() %}<$parameter name="{{ key }}" '
    'string="{{ value is string | tojson }}">{{ value if value is string else value | tojson }}'
    "</$parameter>\n{% endfor %}</$invoke>\n{% endfor %}</$function_calls>",
).replace("$", "\uff5cDSML\uff5c")
# Like Granite 3's, it lists the tools and asks for a format, but cannot write an earlier call.
GRANITE = (
    "{% if tools %}Write <|tool_call|> and a JSON list. {{ tools | tojson }}{% endif %}" + PLAIN
)
OWN = {
    "granite": GRANITE,
    "kimi": KIMI,
    "dsml": DSML,
    "plain": PLAIN,
    "calls": CALLS,
    "first-system": FIRST_SYSTEM,
    "alternating": ALTERNATING,
    "composing": COMPOSING,
}

# A template of each family that we can load.
FAMILIES = (
    *("qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think", "qwen3_6"),
    *("llama3_1", "smollm2", "deepseekv3", "deepseekv3_v5", "deepseek_r1_distill", "gemma3"),
    *("gemma4", "gemma4_v10", "glm4moe", "glm4_7", "glm5", "gptoss", "smollm3"),
)


def published(name):
    """`make test` installs `trl` without its dependencies, so it is read and never imported."""
    if not (package := importlib.util.find_spec("trl")):
        pytest.skip("trl, which has the published templates, is not installed")
    return (Path(package.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@functools.cache
def target(name):
    """A target with that template, whose tags are all special tokens."""
    source = OWN.get(name) or published(name)
    tags = set(re.findall(r"<[|\uff5c/]?[\w\u2581|\uff5c\"]+>|\[/?[A-Z_]{3,}\]", source))
    tokenizer = kit.tokenizer(source, tuple(sorted((tags | {"<s>"}) - {"</s>"})))
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    toy = toys.pair()[0]
    config = dataclasses.replace(toy.config, vocab_size=400, context_length=16384)
    tokenizer = dataclasses.replace(tokenizer, special_tokens=ends)
    return toy.replace(tokenizer=tokenizer, config=config, stop_ids=(kit.STOP,))


def prompt(name, messages, **settings):
    """The text that the model reads."""
    job = prepare(target(name), dd.Request(messages, **settings))
    return target(name).tokenizer.decode(job.prompt_ids)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*calls, content=None, **more):
    """An answer with calls, each given as its id, its name and its arguments."""
    listed = [{"id": id_, "function": {"name": name, "arguments": x}} for id_, name, x in calls]
    return said("assistant", content, tool_calls=listed, **more)
