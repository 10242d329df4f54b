"""Call formats whose arguments are one JSON object: Hermes, Llama 3, Kimi and DeepSeek."""

# ruff: noqa: RUF001  (DeepSeek's marks have full-width bars)

import contextlib
import re
import string
from collections.abc import Mapping, Sequence

from ddtree_jax.grammar.calls.form import Call, CallFormat, Functions, Marked, Openings, read_call
from ddtree_jax.grammar.calls.notation import expect
from ddtree_jax.grammar.calls.rules import ANY_TEXT, Rules, quoted


class Described(Marked):
    """A call format that is a name followed by JSON arguments.

    It is simple enough to describe in the prompt, for a model whose template has no tools.
    """

    parts = ("", "", "")
    """The text before the name, between the name and the arguments, and after the arguments."""

    def body(self, rules: Rules, name: str, arguments: str) -> str:
        before, between, after = self.parts
        return f"{rules.literal(before + name + between)} {arguments} {rules.literal(after)}"

    def read(self, answer: str, start: int, functions: Functions) -> tuple[Call, int]:
        before, between, after = map(re.escape, self.parts)
        call, end = read_call(f"{before}(.+?){between}", answer, start)
        return call, expect(after, answer, end).end()

    def written(self, *calls: tuple[str, str]) -> str:
        """Writes calls in this format, each from a tool's name and its arguments as JSON text."""
        (opening, closing), (before, between, after) = self.marks, self.parts
        each = (f"{opening}{before}{name}{between}{text}{after}{closing}" for name, text in calls)
        return self.section[0] + self.between.join(each) + self.section[1]

    @property
    def example(self) -> str:
        return self.written(("NAME", "{...}"))


class Hermes(Described):
    """The Hermes format, which Qwen2.5 and Qwen3 also use."""

    marks, between = ("<tool_call>\n", "\n</tool_call>"), "\n"
    parts = ('{"name": "', '", "arguments": ', "}")

    @property
    def example(self) -> str:
        return super().example.replace('"NAME"', "NAME")


class DeepSeek(Described):
    """DeepSeek's format since V3.1."""

    section = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    marks = ("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>")
    parts = ("", "<｜tool▁sep｜>", "")


class FencedDeepSeek(DeepSeek):
    """The format of DeepSeek-V3 and R1, with the arguments in a Markdown code fence."""

    parts, between = ("function<｜tool▁sep｜>", "\n```json\n", "\n```"), "\n"


class Kimi(Marked):
    """Kimi's format, which names a call by its tool and its number in the conversation."""

    section = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
    marks = ("<|tool_call_begin|>", "<|tool_call_end|>")
    _ARGUMENTS = "<|tool_call_argument_begin|>"

    def body(self, rules: Rules, name: str, arguments: str) -> str:
        head, mark = map(rules.literal, (f"functions.{name}:", self._ARGUMENTS))
        return f"{head} /[0-9]{{1,6}}/ {mark} {arguments}"

    def read(self, answer: str, start: int, functions: Functions) -> tuple[Call, int]:
        return read_call(rf"functions\.(.+?):\d+{re.escape(self._ARGUMENTS)}", answer, start)


class Llama(CallFormat):
    """Llama 3's format, in which a single JSON call is the whole answer."""

    _TAG = "<|python_tag|>"  # The model may write this before a call.

    def start(self, rules: Rules, tools: Mapping[str, str], mode: str, parallel: bool) -> str:
        calls = " | ".join(
            rules.literal(f'{{"name": "{name}", "parameters": ') + f' {arguments} "}}"'
            for name, arguments in tools.items()
        )
        opening = rf'/[ \t-\r]*/ ("{{" | {quoted(self._TAG)}) {ANY_TEXT}'
        text, tag = rules.terminal(f"/(?s:.+)/ & ~({opening})"), rules.special(self._TAG)
        calls = f"{tag}? ({calls})" if tag else calls
        return {"auto": f"{text}? | {calls}", "required": calls, "none": f"{text}?"}[mode]

    def parse(self, answer: str, functions: Functions) -> list[Call]:
        answer = answer.lstrip(string.whitespace).removeprefix(self._TAG)
        with contextlib.suppress(ValueError, RecursionError):
            call, end = read_call(r'\{"name": "([\w.-]+)", "parameters": ', answer, 0)
            expect("}", answer, end)
            return [call]
        return []

    def content(self, answer: str, final: bool) -> str:
        begun = answer.lstrip(string.whitespace)
        may_call = not final and self._TAG.startswith(begun)
        return "" if may_call or begun.startswith(("{", self._TAG)) else answer

    def openings(self, names: Sequence[str]) -> Openings:
        return Openings((self._TAG, *(f'{{"name": "{name}", "parameters":' for name in names)))
