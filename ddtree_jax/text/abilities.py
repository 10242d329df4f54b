"""Which kinds of message a chat template can write, found by rendering a few conversations."""

import dataclasses
import datetime
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ddtree_jax.errors import InputError
from ddtree_jax.text.conversation import REASONING_KEYS, Message
from ddtree_jax.text.tokenizer import Tokenizer
from ddtree_jax.text.tool_results import CallId


class Abilities(NamedTuple):
    """Which inputs a chat template renders correctly. `Chat` rewrites the others for it.

    Attributes:
        plain: Alternating user and assistant messages, with only text.
        system: A system message at the start.
        later_system: System messages elsewhere, and several of them.
        repeated_roles: Two messages in a row with the same role.
        stray_end: The end-of-turn tag that it writes between two assistant messages without
            starting a new turn. Empty if it writes no tag there, or does start a turn.
        tools: The list of tools.
        tool_defaults: Default values for the keys that it needs in every tool's description.
        calls: The tool calls of an earlier turn.
        several_calls: More than one call in a message.
        text_before_calls: A message's text, ahead of its calls.
        text_with_reasoning: Both text and reasoning beside a call.
        reasoning_alone: The reasoning of a message without calls that precedes one with calls.
        results: Messages with the role `tool`, in a way that tells them from the user's. A model
            that takes a result for a question calls the tool again.
        call_id: The form of id that it needs for a call.
        thinks_by_default: Whether it invites reasoning unless it is told not to.
    """

    plain: bool
    system: bool
    later_system: bool
    repeated_roles: bool
    stray_end: str
    tools: bool
    tool_defaults: Mapping[str, Any]
    calls: bool
    several_calls: bool
    text_before_calls: bool
    text_with_reasoning: bool
    reasoning_alone: bool
    results: bool
    call_id: CallId
    thinks_by_default: bool


_NO_ARGUMENTS = {"type": "object", "properties": {}}
_NAMED = {"name": "xqtool"}
_TOOL_DEFAULTS: tuple[dict[str, Any], ...] = (
    {},
    {"description": ""},
    {"description": "", "parameters": _NO_ARGUMENTS},
)
_NINE_CHARACTERS = "call00000"


@functools.lru_cache(maxsize=8)
def abilities_of(tokenizer: Tokenizer, has_tools: bool = False) -> Abilities:
    """Probes the chat template. With `has_tools`, that is the template for tool use, if any."""
    source, usual_tool = tokenizer.template_source, _TOOL_DEFAULTS[-1] if has_tools else None
    # The clock is frozen, since the probes compare texts and a template may write the time.
    tokenizer = dataclasses.replace(tokenizer, now=datetime.datetime.now())

    def text(*messages: Message, tool: Any = usual_tool, thinking: bool | None = True) -> str:
        tools = None if tool is None else [{"type": "function", "function": _NAMED | tool}]
        try:
            return tokenizer.render_chat(messages, thinking, tools=tools)
        except InputError:
            return ""

    def writes(*roles: str) -> bool:
        messages = [_said(role, f"xq{n}") for n, role in enumerate(roles)]
        return _in_order(text(*messages), [message["content"] for message in messages])

    question = _said("user", "xqquestion")

    def with_calls(*answers: Message, call_id: str = _NINE_CHARACTERS) -> str:
        result = {**_said("tool", "xqresult"), "tool_call_id": call_id}
        return text(question, *answers, result)

    call, thought = _calling("xqa"), dict.fromkeys(REASONING_KEYS, "xqthought")
    spoken = {**call, "content": "xqtext"}
    # A template that expects the arguments as a JSON string would print our dict's `repr`.
    calls = "xqa" in with_calls(call) and "{'key'" not in with_calls(call)
    listed = [x for x in _TOOL_DEFAULTS if "xqtool" in text(question, tool=x)]
    systems = ["system", "developer"] if "developer" in source else ["system"]
    answers = text(question, _said("assistant", "xqa"), _said("assistant", "xqb"), question)
    between = answers.partition("xqa")[2].partition("xqb")[0]
    is_stray = tokenizer.frame and between.strip() == tokenizer.frame.after_answer
    call_id: CallId = _own_id
    if "<|tool_calls_section_begin|>" in source:
        call_id = _kimi_id
    elif calls and not with_calls(_calling("xqa", call_id="call_0"), call_id="call_0"):
        call_id = _mistral_id
    asked = call if calls else _said("assistant", "a")
    result, as_question = with_calls(asked), text(question, asked, _said("user", "xqresult"))
    return Abilities(
        plain=writes("user", "assistant", "user"),
        system=writes("system", "user"),
        later_system=all(
            writes("system", role, "user") and writes("user", "assistant", role, "user")
            for role in systems
        ),
        repeated_roles=writes("user", "user", "assistant", "assistant", "user"),
        stray_end=between if is_stray else "",
        tools=bool(listed),
        tool_defaults=listed[0] if listed else {},
        calls=calls,
        several_calls=not calls or _in_order(with_calls(_calling("xqa", "xqb")), ["xqa", "xqb"]),
        text_before_calls=_in_order(with_calls(spoken), ["xqtext", "xqa", "xqresult"]),
        text_with_reasoning=bool(with_calls({**spoken, **thought})),
        reasoning_alone="xqthought" in with_calls({**_said("assistant", "a"), **thought}, call),
        results="xqresult" in result and result != as_question,
        call_id=call_id,
        thinks_by_default=text(question, thinking=None) != text(question, thinking=False),
    )


def _own_id(call: Mapping[str, Any], number: int) -> str:
    return str(call.get("id", f"call_{number}"))


def _kimi_id(call: Mapping[str, Any], number: int) -> str:
    """Kimi's template writes only the id, which is how the model names its tool."""
    return f"functions.{call['function']['name']}:{number}"


def _mistral_id(call: Mapping[str, Any], number: int) -> str:
    own = _own_id(call, number)
    return own if len(own) == len(_NINE_CHARACTERS) else f"call{number:05d}"


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _calling(*names: str, call_id: str = _NINE_CHARACTERS) -> Message:
    functions = ({"name": name, "arguments": {"key": "value"}} for name in names)
    calls = [{"id": call_id, "type": "function", "function": each} for each in functions]
    return {**_said("assistant", ""), "tool_calls": calls}


def _in_order(text: str, parts: Sequence[str]) -> bool:
    places = [text.find(part) for part in parts]
    return -1 not in places and places == sorted(places)
