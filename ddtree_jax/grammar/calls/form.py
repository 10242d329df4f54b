"""The interface of a tool call format, and a base class that most formats share."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from ddtree_jax.grammar.alternatives import Signature
from ddtree_jax.grammar.calls.notation import JSON, Notation, expect, read_json
from ddtree_jax.grammar.calls.rules import ANY_TEXT, Rules, quoted, without
from ddtree_jax.grammar.calls.values import Values
from ddtree_jax.grammar.keywords import Schema
from ddtree_jax.text.reasoning import before

Functions = Mapping[str, Signature]
"""The tools that may be called, by name."""

_NEWLINES = r"/\n{1,2}/?"


class Call(TypedDict):
    name: str
    arguments: dict[str, Any]


def read_call(
    head: str, answer: str, start: int, read: Callable[[str, int], tuple[Any, int]] = read_json
) -> tuple[Call, int]:
    """Parses the regex `head`, whose first group is the tool's name, and then the arguments."""
    found = expect(head, answer, start)
    arguments, end = read(answer, found.end())
    return Call(name=found[1], arguments=arguments), end


class Openings(NamedTuple):
    """How to tell tool calls from an answer that follows another constraint (`otherwise`).

    Attributes:
        texts: Calls start with one of these, after any white space. The other kind of answer never
            does.
        header: Text that the model writes before the other kind of answer, and that is not part of
            it.
    """

    texts: tuple[str, ...]
    header: str = ""


class CallFormat:
    """One model family's syntax for tool calls. It writes their Lark grammar, and parses them."""

    stop: str | None = None
    """The token that ends a turn of tool calls, if it is not the usual stop token."""

    notation: Notation = JSON

    def arguments(self, rules: Rules, schema: Schema, signature: Signature, what: str) -> str:
        """The Lark expression for one tool's arguments.

        Args:
            schema: The schema to enforce, from `schema.prepared`.
            signature: The argument types, from the schema as the client gave it.
        """
        return Values(rules, self.notation, schema, what).arguments()

    def start(self, rules: Rules, tools: Mapping[str, str], mode: str, parallel: bool) -> str:
        """The Lark expression for a whole answer.

        Args:
            tools: The expression for each tool's arguments, by its name.
            mode: `auto`, `required` or `none`.
        """
        raise NotImplementedError

    def parse(self, answer: str, functions: Functions) -> list[Call]:
        """The complete calls in an answer that follows the grammar."""
        raise NotImplementedError

    def content(self, answer: str, final: bool) -> str:
        """The text before the calls. Unless `final`, text that may begin a call is held back."""
        raise NotImplementedError

    def openings(self, names: Sequence[str]) -> Openings:
        """The texts with which a call of one of these tools can start."""
        raise NotImplementedError


class Marked(CallFormat):
    """A format in which each call lies between two marker strings, after optional free text."""

    section = ("", "")
    """The opening and closing markers around all the calls together."""
    marks = ("", "")
    """The opening and closing markers around each call."""
    other_triggers: tuple[str, ...] = ()
    """Further spellings of `trigger` that the model may write."""
    between = ""
    gap = ""
    """White space that the model may write before the first call, even when it writes no text."""
    takes_text = True
    """Whether an answer may have text before its calls."""
    is_spaced = False
    """Whether to allow up to two newlines around calls, because the templates differ there."""

    def body(self, rules: Rules, name: str, arguments: str) -> str:
        """The Lark expression for the text between one call's markers."""
        raise NotImplementedError

    def read(self, answer: str, start: int, functions: Functions) -> tuple[Call, int]:
        """Parses a call's body, and returns it and its end. Raises ValueError if cut off."""
        raise NotImplementedError

    @property
    def trigger(self) -> str:
        """The marker that ends the free text and starts the calls."""
        return (self.section[0] or self.marks[0]).partition("\n")[0]

    @property
    def _triggers(self) -> tuple[str, ...]:
        return self.trigger, *self.other_triggers

    def start(self, rules: Rules, tools: Mapping[str, str], mode: str, parallel: bool) -> str:
        untriggered = " & ".join(map(without, self._triggers))
        text = rules.terminal(f"/(?s:.+)/ & {untriggered}")
        if mode == "none":
            return f"{text}?"
        bodies = " | ".join(self.body(rules, *tool) for tool in tools.items())
        call = rules.rule(f"({bodies}) {rules.literal(self.marks[1])}")
        first = rules.literal((self.section[0] + self.marks[0]).removeprefix(self.trigger))
        gap, mark, last = f"{quoted(self.gap)}?", self.between + self.marks[0], self.section[1]
        following, ending = rules.literal(mark), rules.literal(last)
        if self.is_spaced:
            gap = ending = _NEWLINES
            following = f"{_NEWLINES} {rules.literal(self.marks[0])}"
        others = f"({following} {call})*" * parallel
        calls = rules.rule(f"{first} {call} {others} {ending}")
        lead = f"{ANY_TEXT} & {untriggered}" if mode == "auto" and self.takes_text else gap
        calls = " | ".join(f"{rules.until(lead, each)} {calls}" for each in self._triggers)
        return calls if mode == "required" else f"{text}? | {calls}"

    def parse(self, answer: str, functions: Functions) -> list[Call]:
        calls = []
        # An answer that `max_new_tokens` cut off may end in an incomplete call.
        with contextlib.suppress(ValueError, RecursionError):
            position = len(self.content(answer, final=True))
            while (start := answer.find(self.marks[0], position)) >= 0:
                call, position = self.read(answer, start + len(self.marks[0]), functions)
                calls.append(call)
        return calls

    def content(self, answer: str, final: bool) -> str:
        return min((before(each, answer, final) for each in self._triggers), key=len)

    def openings(self, names: Sequence[str]) -> Openings:
        return Openings(self._triggers)
