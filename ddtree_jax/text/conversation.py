"""Normalises a conversation, from a file or from Python, to a list of OpenAI's messages.

`content` is always text. A call's `arguments` are parsed, as templates want them. The tools that
the model may call, if the conversation brings any, are the first message's `tools`.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.text.reasoning import without_opening_tag

Message = Mapping[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in which key they read, so a message has its reasoning under all of them."""
SYSTEM_ROLES = ("system", "developer")
KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "tools", "weight", *REASONING_KEYS)

_CALLERS = ("function_call", "tool_call", "function-call")
_OTHER_NAMES = {
    "system": (),
    "developer": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "ai", "bot", "bard", "bing", "claude", *_CALLERS),
    "tool": (
        *("observation", "function", "ipython"),
        *("function_response", "function-response", "tool_response", "tool_result"),
    ),
}
ROLES = {name: role for role, names in _OTHER_NAMES.items() for name in (role, *names)}


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value)


def conversation_of(items: Iterable[Any]) -> list[Message]:
    """Normalises messages. Unknown roles and keys are kept, since a template may use them."""
    return [_message(item) for item in items]


def question_of(messages: Sequence[Message]) -> list[Message]:
    """The conversation without the assistant's messages at its end."""
    asking = [number for number, message in enumerate(messages, 1) if not is_answer(message)]
    return list(messages[: max(asking, default=0)])


def is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def joined(first: Message, second: Message) -> Message:
    """Merges two assistant messages, with the texts and the calls of both."""
    both = {**first, **second}
    for key in both.keys() & {"content", *REASONING_KEYS}:
        both[key] = "\n\n".join(filter(None, [first.get(key), second.get(key)]))
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return both | ({"tool_calls": calls} if calls else {})


def _message(item: Any) -> Message:
    if not is_message(item):
        raise _malformed()
    given = {key: value for key, value in item.items() if value is not None}
    role = given.pop("role", None) or given.pop("from", None)
    content = given.pop("content", None) if "content" in given else given.pop("value", None)
    if not isinstance(role, str):
        raise _malformed()
    calls = _listed(given.pop("tool_calls", None) or given.pop("function_call", None) or [])
    if role.lower() in _CALLERS and not calls and _is_calls(written := _listed(content)):
        content, calls = "", written
    role = ROLES.get(role.lower(), role)
    reasoning = next(filter(None, [given.pop(key, None) for key in REASONING_KEYS]), "")
    if isinstance(content, list) and role != "tool":
        content = [{"text": part} if isinstance(part, str) else part for part in content]
    if isinstance(content, list) and all(map(_kind, content)) and (content or role != "tool"):
        # vLLM too puts a newline between the parts.
        thoughts = [part["thinking"] for part in content if _kind(part) == "thinking"]
        reasoning = reasoning or "\n".join(thoughts)
        content = "\n".join(part[_kind(part)] for part in content if _kind(part) != "thinking")
    elif role == "tool" and isinstance(content, Mapping | list | int | float):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif content is None and (calls or reasoning or role in ("assistant", "tool")):
        content = ""
    if not isinstance(content, str) or not isinstance(reasoning, str):
        raise _malformed()
    if not _is_calls(calls):
        raise InputError("a message's tool_calls are malformed; give each a name and arguments")
    reasoning = without_opening_tag(reasoning)  # The template writes its own.
    more: dict[str, Any] = dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else {}
    more |= {"tool_calls": list(map(_call, calls))} if calls else {}
    return {"role": role, "content": content} | given | more


def _malformed() -> InputError:
    return InputError("a message is malformed; give each a `role` and a text `content`")


def _kind(part: Any) -> str | None:
    """The key that holds a content part's text; None if the value is not a text part."""
    if not isinstance(part, Mapping) or not ("type" in part or len(part) == 1):
        return None
    keys = ("text", "thinking", "refusal")
    found = (key for key in keys if str(part.get("type", key)).split("_")[-1] == key)
    return next((key for key in found if isinstance(part.get(key), str)), None)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return [value]
    return list(value) if isinstance(value, list | tuple) else [value]


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The function of a tool or a call, whether or not it has OpenAI's wrapping."""
    function = tool.get("function")
    return function if isinstance(function, Mapping) else tool


def functions_of(tools: Any) -> list[Mapping[str, Any]]:
    """The functions in a message's `tools`, which data sets also store as JSON text."""
    listed = _listed(tools or [])
    if not all(isinstance(tool, Mapping) for tool in listed):
        raise InputError("a message's tools are malformed; give a list with an object for each")
    return list(map(function_of, listed))


def _is_calls(calls: Sequence[Any]) -> bool:
    return all(
        isinstance(c, Mapping) and isinstance(function_of(c).get("name"), str) for c in calls
    )


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    name, arguments = function["name"], function.get("arguments") or function.get("parameters")
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"an earlier call of {name} is not valid JSON ({error}); mend it"
        ) from error
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}
