"""Gemma 4's tool calls: `call:NAME`, followed by the arguments in Gemma's own notation."""

from ddtree_jax.grammar.calls.form import Call, Functions, Marked, read_call
from ddtree_jax.grammar.calls.notation import GemmaNotation
from ddtree_jax.grammar.calls.rules import Rules


class Gemma(Marked):
    marks, stop = ("<|tool_call>", "<tool_call|>"), "<|tool_response>"
    notation = GemmaNotation()

    def body(self, rules: Rules, name: str, arguments: str) -> str:
        return f"{rules.literal(f'call:{name}')} {arguments}"

    def read(self, answer: str, start: int, functions: Functions) -> tuple[Call, int]:
        return read_call(r"call:([\w.-]+)(?=\{)", answer, start, self.notation.read)
