"""Detects which format of tool calls a chat template uses."""

# ruff: noqa: RUF001  (DeepSeek's marks have full-width bars)

import functools
import re

from ddtree_jax.errors import InputError
from ddtree_jax.grammar.calls import as_elements, as_json, as_lists, gemma, harmony
from ddtree_jax.grammar.calls.form import CallFormat
from ddtree_jax.grammar.calls.notation import JSON, PythonNotation

_PRINTS_ALL_VALUES = "args_value if args_value is string else args_value | string"

# Each format, with the strings that identify it in a template. The first match wins.
_FORMATS: tuple[tuple[CallFormat, tuple[str, ...]], ...] = (
    (harmony.Harmony(), ("<|channel|>", "<|call|>")),
    (gemma.Gemma(), ("<|tool_call>call:",)),
    (as_json.Kimi(), ("<|tool_calls_section_begin|>",)),
    (as_elements.Dsml(), ("｜DSML｜", "function_calls>")),
    (as_json.FencedDeepSeek(), ("<｜tool▁sep｜>", "```json")),
    (as_json.DeepSeek(), ("<｜tool▁sep｜>",)),
    (as_lists.Mistral(), ("[TOOL_CALLS]", "[ARGS]")),
    (as_lists.MistralList(" "), ("[TOOL_CALLS] [",)),
    (as_lists.MistralList(""), ("[TOOL_CALLS][",)),
    (as_lists.Granite(), ("<|tool_call|>", "JSON list")),
    (as_elements.Glm("\n"), ("<tool_call>", "</arg_key>\n")),
    (as_elements.Glm(""), ("<tool_call>", "</arg_key>")),
    (as_elements.QwenXml(JSON), ("<tool_call>", "<function=")),
    (as_json.Hermes(), ("<tool_call>", '"arguments"')),
    (as_json.Llama(), ('"parameters": ',)),
)


@functools.lru_cache(maxsize=8)
def known_format(template: str) -> CallFormat | None:
    """The template's call format, or None if it is not recognised.

    A template with no support for tools gets a format that can be described to the model in the
    prompt.
    """
    source = template.replace("\\n", "\n").replace("\\", "")
    found = next((form for form, marks in _FORMATS if all(x in source for x in marks)), None)
    if isinstance(found, as_elements.QwenXml) and _PRINTS_ALL_VALUES in source:
        found = as_elements.QwenXml(PythonNotation())
    if isinstance(found, as_json.Llama) and "invoke" in source:
        found = None  # It lists the tools as Llama's templates do, but calls them in another way.
    if re.search(r"\btools\b", template) or isinstance(found, as_json.Described):
        return found
    return as_json.Hermes()


def call_format(template: str) -> CallFormat:
    if form := known_format(template):
        return form
    raise InputError(
        "the chat template writes tool calls in a format that is not known; describe the calls "
        "with a JSON schema or a Lark grammar"
    )


def call_spelling(template: str) -> as_json.Described:
    """The format for writing calls as plain text, for a template with no support for tools."""
    form = known_format(template)
    return form if isinstance(form, as_json.Described) else as_json.Hermes()
