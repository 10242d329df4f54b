"""The call formats of Granite 3 and Mistral, which are mostly one JSON list after a marker."""

from ddtree_jax.grammar.calls.as_json import Described
from ddtree_jax.grammar.calls.form import Call, Functions, Marked, read_call
from ddtree_jax.grammar.calls.rules import Rules

_CALL_ID = "/[a-zA-Z0-9]{9}/"  # Mistral's models may make one up. It is dropped.


class _Listed(Described):
    """A marker, and then a list of objects with a name and arguments."""

    marks, between = ("{", "}"), ", "
    parts = ('"name": "', '", "arguments": ', "")

    @property
    def trigger(self) -> str:
        return self.section[0].removesuffix("[").rstrip()


class Granite(_Listed):
    """Granite 3's format. Its template asks for the special token, and 3.1 writes other text."""

    section, other_triggers = ("<|tool_call|>[", "]"), ("<tool_call>",)


class MistralList(_Listed):
    """The format of Mistral 7B v0.3 and Nemo, which differ by a space."""

    takes_text = False  # Their templates could not write such an answer in the next prompt.

    def __init__(self, space: str) -> None:
        self.section = (f"[TOOL_CALLS]{space}[", "]")

    def body(self, rules: Rules, name: str, arguments: str) -> str:
        before, after = map(rules.literal, (', "id": "', '"'))
        return f"{super().body(rules, name, arguments)} ({before} {_CALL_ID} {after})?"


class Mistral(Marked):
    """Mistral's format since Small 3.2, with a marker before each call."""

    marks = ("[TOOL_CALLS]", "")

    def body(self, rules: Rules, name: str, arguments: str) -> str:
        name, before_id, before_arguments = map(rules.literal, (name, "[CALL_ID]", "[ARGS]"))
        return f"{name} ({before_id} {_CALL_ID})? {before_arguments} {arguments}"

    def read(self, answer: str, start: int, functions: Functions) -> tuple[Call, int]:
        return read_call(r"(.+?)(?:\[CALL_ID\]\w+)?\[ARGS\]", answer, start)
