"""Pairs the results of tools with their calls, since many templates go by position alone."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.text.conversation import Message, joined

CallId = Callable[[dict[str, Any], int], str]
"""Gives the id that a template needs, from a call and its number in the conversation."""


@dataclasses.dataclass
class _Turn:
    """A message, and the result of each of its calls that has one so far."""

    message: Message
    results: dict[int, Message] = dataclasses.field(default_factory=dict)

    @property
    def calls(self) -> Sequence[dict[str, Any]]:
        return list(self.message.get("tool_calls", ()))


def paired(messages: Sequence[Message], call_id: CallId, one_call: bool) -> list[Message]:
    """The conversation with each message's results right after it, in the order of its calls.

    Args:
        one_call: Gives each call a message of its own, for a template that writes only one.
    """
    turns: list[_Turn] = []
    for message in messages:
        if message["role"] == "tool" and (found := _call_of(message, turns)):
            turn, index = found
            if earlier := turn.results.get(index):
                message = {**earlier, "content": f"{earlier['content']}\n{message['content']}"}
            turn.results[index] = message
        elif turns and not turns[-1].results and _are_parallel(turns[-1].message, message):
            turns[-1].message = joined(turns[-1].message, message)
        else:
            turns.append(_Turn(message))
    numbers = itertools.count()
    ordered: list[Message] = []
    for turn in turns:
        _check_no_gap(turn)
        calls = [call | {"id": call_id(call, next(numbers))} for call in _distinct(turn.calls)]
        results = [{**x, "tool_call_id": calls[n]["id"]} for n, x in sorted(turn.results.items())]
        if not calls:
            ordered.append(turn.message)
        elif not one_call:
            ordered += [{**turn.message, "tool_calls": calls}, *results]
        else:
            silent = {**turn.message, "content": ""}
            silent = {key: silent[key] for key in silent.keys() & {"role", "content", "weight"}}
            for index, call in enumerate(calls):
                ordered.append({**(silent if index else turn.message), "tool_calls": [call]})
                ordered += results[index : index + 1]
    return ordered


def _are_parallel(*messages: Message) -> bool:
    """Whether they all make calls without ids, as in data that give each call a message."""
    return all("tool_calls" in x and "id" not in x["tool_calls"][0] for x in messages)


def _distinct(calls: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
    """The calls, without their ids if any two share one: a template may look a name up by id."""
    if len({str(call.get("id")) for call in calls}) == len(calls):
        return calls
    return [{key: value for key, value in call.items() if key != "id"} for call in calls]


def _call_of(result: Message, turns: Sequence[_Turn]) -> tuple[_Turn, int] | None:
    """The turn and the call that a result answers; None if no call comes before it."""
    given = result.get("tool_call_id")
    # Some clients number their calls afresh in each turn, so the latest turn comes first.
    for turn in reversed(turns) if given else ():
        if named := [n for n, call in enumerate(turn.calls) if call.get("id") == given]:
            return turn, next((n for n in named if n not in turn.results), named[-1])
    if not turns or not (calls := (turn := turns[-1]).calls):
        return None
    if given and all("id" in call for call in calls):
        raise InputError(
            f"a tool's result has the tool_call_id {given!r}, and no earlier call has that id; "
            "give it the id of its call"
        )
    waiting = [n for n in range(len(calls)) if n not in turn.results]
    same_name = [n for n in waiting if calls[n]["function"]["name"] == result.get("name")]
    return turn, [*same_name, *waiting, len(calls) - 1][0]


def _check_no_gap(turn: _Turn) -> None:
    """Refuses a missing result before a given one, which would be paired with the wrong call."""
    for index, call in enumerate(turn.calls[: max(turn.results, default=0)]):
        if index not in turn.results:
            raise InputError(
                f"the call of {call['function']['name']} has no result, and a later call in the "
                "same message has one; give a result for each call"
            )
