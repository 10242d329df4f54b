"""Helpers that write Lark grammars, in which a marker may be plain text or a special token."""

import json
import re
from collections.abc import Collection

from ddtree_jax.grammar.vocabulary import Vocabulary

ANY_TEXT = "/(?s:.*)/"

_MARK = re.compile(
    r"<[^<>]+>|\[[A-Z_]+\]|\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"
)


def quoted(text: str) -> str:
    """A Lark literal that matches plain text, even if that text spells a special token."""
    return json.dumps(text)


def but(terminal: str, texts: Collection[str]) -> str:
    """A terminal that matches what `terminal` does, except these texts."""
    return f"{terminal} & ~({' | '.join(map(quoted, texts))})" if texts else terminal


def without(text: str) -> str:
    """A terminal that matches any text that does not contain `text`, for use with `&`."""
    return f"~({ANY_TEXT} {quoted(text)} {ANY_TEXT})"


def preceded(expression: str, lark: str) -> str:
    """Puts `expression` before a whole grammar, whose names and `%ignore` stay local to it."""
    return f"start: {expression} %lark {{\n{lark}\n}}" if expression else lark


class Rules:
    """Builds a Lark grammar. Its methods return expressions for use in later rules."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary
        self._lines: list[str] = []
        self._names = 0
        self._shared: dict[str, str] = {}

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def name(self) -> str:
        """A fresh rule name, which can be used before its rule is defined."""
        self._names += 1
        return f"part_{self._names}"

    def rule(self, expression: str, name: str | None = None, options: str = "") -> str:
        name = name or self.name()
        self._lines.append(f"{name}{options}: {expression}")
        return name

    def shared(self, expression: str) -> str:
        """A rule that is defined once, however often it is asked for."""
        if expression not in self._shared:
            self._shared[expression] = self.rule(expression)
        return self._shared[expression]

    def terminal(self, expression: str) -> str:
        return self.rule(expression, self.name().upper())

    def special(self, mark: str) -> str | None:
        """The Lark expression for the special token `mark`, or None if it is plain text.

        A string literal never matches a special token, which must be named by its id.
        """
        words = self._vocabulary
        tokens = words.spell(mark.encode()) if words else []
        if words and len(tokens) == 1 and words.native.is_special_token(tokens[0]):
            return f"<[{tokens[0]}]>"
        return None

    def literal(self, text: str) -> str:
        before, special, after = self._partition(text)
        start = quoted(before) if before else ""
        return f"{start} {special} {self.literal(after)}".strip() if special else start

    def closing(self, text: str) -> str:
        """Like `literal`, for use after a terminal that may reach a point with no continuation.

        llguidance panics if only a special token can follow there, so the token's text is allowed
        too.
        """
        before, special, after = self._partition(text)
        if before or not special:
            return self.literal(text)
        return f"({special} | {quoted(text.removesuffix(after))}) {self.literal(after)}"

    def until(self, terminal: str, ending: str, may_run_out: bool = False) -> str:
        """The expression for text that matches `terminal`, followed by `ending`.

        The lexer cannot backtrack, so the plain text of the ending must be part of the same lexeme.
        """
        before, special, _ = self._partition(ending)
        lexeme = f"({terminal}) {quoted(before) if before else ''}"
        if not special:
            return self.rule(lexeme, options="[lazy]")
        rest = self.closing if may_run_out and not before else self.literal
        return f"{self.terminal(lexeme)} {rest(ending.removeprefix(before))}"

    def _partition(self, text: str) -> tuple[str, str | None, str]:
        """Splits a text at its first special token, as `str.partition` would."""
        for start in range(len(text)):
            if (mark := _MARK.match(text, start)) and (special := self.special(mark[0])):
                return text[:start], special, text[mark.end() :]
        return text, None, ""
