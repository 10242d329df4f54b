"""Rewrites a conversation so that a given chat template can render all of its messages."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from ddtree_jax.text.abilities import Abilities
from ddtree_jax.text.control_tokens import new_mark
from ddtree_jax.text.conversation import REASONING_KEYS, SYSTEM_ROLES, Message, is_answer, joined

GOES_ON = new_mark()
"""Marks a message whose turn continues. After rendering it is removed, with the `stray_end`."""


class CallSpelling(Protocol):
    """How calls are written as text, for a template that knows nothing of tools."""

    between: str

    @property
    def example(self) -> str:
        """A call, with placeholders for its name and arguments."""

    def written(self, *calls: tuple[str, str]) -> str:
        """The text of some calls, each given as its name and its arguments in JSON."""


def one_answer_a_turn(messages: Sequence[Message], abilities: Abilities) -> list[Message]:
    """Splits and joins answers, so that each is one turn of the model's in the rendered text."""
    fitted: list[Message] = []
    for message in messages:
        follows_text = fitted and is_answer(fitted[-1]) and "tool_calls" not in fitted[-1]
        if abilities.stray_end and follows_text and is_answer(message):
            fitted[-1] = joined(fitted[-1], message)
        elif not abilities.stray_end and _misplaces_text(message, abilities):
            fitted += _split(message, abilities)
        else:
            fitted.append(message)
    return fitted


def rewritten(
    messages: Sequence[Message],
    functions: Sequence[Mapping[str, Any]],
    abilities: Abilities,
    spelling: CallSpelling,
) -> tuple[Sequence[Message], list[dict[str, Any]]]:
    """The messages and the tools to give the template. Results must be paired already."""
    if functions and not abilities.tools:
        messages, functions = _with_tools_in_words(messages, functions, spelling), ()
    messages = [new for old in messages for new in _with_calls_fitted(old, abilities, spelling)]
    if not abilities.results:
        messages = [_result_as_question(x) if x["role"] == "tool" else x for x in messages]
    if not abilities.later_system or not abilities.system:
        messages = _with_one_system_message(messages, abilities.system)
    if not abilities.repeated_roles:
        runs = itertools.groupby(messages, lambda x: (x["role"], _stands_alone(x) and id(x)))
        messages = [_merged(list(run)) for _, run in runs]
    # The defaults come last and replace nothing, since a template may write the keys in order.
    described = [{**function, **abilities.tool_defaults, **function} for function in functions]
    return messages, [{"type": "function", "function": function} for function in described]


def _with_tools_in_words(
    messages: Sequence[Message], functions: Sequence[Mapping[str, Any]], spelling: CallSpelling
) -> list[Message]:
    listing = "\n".join(map(_as_json, functions))
    notice = f"You can call these tools:\n{listing}\nWrite each call as:\n{spelling.example}"
    start = 1 if messages[0]["role"] in SYSTEM_ROLES else 0
    return [_merged([*messages[:start], {"role": "system", "content": notice}]), *messages[start:]]


def _with_calls_fitted(
    message: Message, abilities: Abilities, spelling: CallSpelling
) -> Iterator[Message]:
    """The message, or the two that it must become for its calls and its text to be written."""
    text, reasoning = message["content"], message.get(REASONING_KEYS[0])
    if not (calls := message.get("tool_calls")):
        yield message
    elif not abilities.calls:
        functions = (call["function"] for call in calls)
        written = spelling.written(*((x["name"], _as_json(x["arguments"])) for x in functions))
        content = f"{text}{spelling.between}{written}" if text else written
        yield {**_without(message, "tool_calls"), "content": content}
    elif text and reasoning and not abilities.text_with_reasoning:
        yield {**message, "content": "", **dict.fromkeys(REASONING_KEYS, f"{reasoning}\n\n{text}")}
    elif _misplaces_text(message, abilities):
        yield from _split({**message, "content": text + GOES_ON * bool(text.strip())}, abilities)
    else:
        yield message


def _misplaces_text(message: Message, abilities: Abilities) -> bool:
    """Whether the template would write the message's text after its calls, or not at all."""
    has_both = "tool_calls" in message and bool(message["content"])
    return has_both and abilities.calls and not abilities.text_before_calls


def _split(message: Message, abilities: Abilities) -> Iterator[Message]:
    """A message for the text, unless it is blank, and one for the calls."""
    first, second = _without(message, "tool_calls"), {**message, "content": ""}
    if not message["content"].strip():
        yield second
    elif abilities.reasoning_alone:
        yield from (first, _without(second, *REASONING_KEYS))
    else:
        yield from (_without(first, *REASONING_KEYS), second)


def _result_as_question(result: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _with_one_system_message(messages: Sequence[Message], has_role: bool) -> list[Message]:
    """Merges the system messages at the start; without `has_role`, into the first user turn."""
    system = [message for message in messages if message["role"] in SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    if not system or has_role:
        return [_merged(system), *others] if system else others
    start = 1 if others and others[0]["role"] == "user" else 0
    return [{**_merged(system + others[:start]), "role": "user"}, *others[start:]]


def _stands_alone(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _merged(messages: Sequence[Message]) -> Message:
    texts = [message["content"] for message in messages]
    return {**messages[0], "content": "\n\n".join(filter(None, texts))}


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
