"""The text of an answer while its tokens arrive."""

from collections.abc import Callable, Sequence

from ddtree_jax.text.reasoning import Reasoning
from ddtree_jax.text.tokenizer import Tokenizer

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_MOST_TOKENS_IN_A_CHARACTER = 4


class Transcript:
    """Decodes an answer incrementally. Text that `take` has returned is never revised.

    Args:
        prompt_ids: The prompt's tokens, if the answer continues the prompt's text.
        outside_calls: Returns the part of an answer that certainly precedes its tool calls. Stop
            strings then apply only to that part.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_strings: Sequence[str],
        reasoning: Reasoning | None = None,
        prompt_ids: Sequence[int] = (),
        outside_calls: Callable[[str], str] | None = None,
    ) -> None:
        self.text = ""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._reasoning = reasoning
        self._outside_calls = outside_calls
        self._given = 0
        # A token's text can depend on the one before, so the last settled ones are decoded again.
        self._settled = _last_whole_characters(tokenizer, prompt_ids)
        self._open: list[int] = []
        self._settled_length = 0
        self._ends = [0]  # the settled text's length after each number of tokens

    def add(self, token: int, may_stop: bool = True) -> None:
        self._open.append(token)
        known = len(self._tokenizer.decode(self._settled))
        piece = self._tokenizer.decode(self._settled + self._open)[known:]
        self.text = self.text[: self._settled_length] + piece
        if may_stop and self._stop_strings and (start := self._start_of_stop()) is not None:
            self.text, self.stopped = self.text[:start], True
        elif piece and not piece.endswith(_PART_OF_A_CHARACTER):
            self._settled, self._open, self._settled_length = self._open, [], len(self.text)
        self._ends.append(self._settled_length)

    def _start_of_stop(self) -> int | None:
        """The position of the first stop string that the newest token completed or confirmed."""
        answer, end, searched = self._answer_start(), len(self.text), self._settled_length
        if self._outside_calls:
            end, searched = answer + len(self._outside_calls(self.text[answer:])), 0
        found = (
            self.text.find(stop, max(answer, searched + 1 - len(stop)), end)
            for stop in self._stop_strings
        )
        return min((start for start in found if start >= 0), default=None)

    def _answer_start(self) -> int:
        start = self._reasoning.split(self.text)[1] if self._reasoning else 0
        return len(self.text) if start is None else start

    def parts(self) -> tuple[str | None, str]:
        """The reasoning, and the answer, which is the end of the text."""
        reasoning = self._reasoning.split(self.text)[0] if self._reasoning else None
        return reasoning, self.text[self._answer_start() :]

    def between(self, first: int, end: int) -> str:
        """The text of tokens `first` up to `end`. A split character belongs to its last token."""
        start, stop = (self._ends[n] if n < len(self._ends) - 1 else None for n in (first, end))
        return "" if start is None else self.text[start:stop]

    def take(self, final: bool) -> str:
        """New text. Unless `final`, a partial character, stop string or header is held back."""
        end = len(self.text)
        if not final:
            settled = self.text[: self._settled_length]
            held = [
                length
                for stop in self._stop_strings
                for length in range(1, len(stop))
                if settled.endswith(stop[:length])
            ]
            end = len(settled) - max(held, default=0)
            if self._outside_calls:
                # A whole stop string waits here if the text around it may yet prove to be a call.
                found = (settled.find(stop, self._answer_start()) for stop in self._stop_strings)
                end = min([end, *(start for start in found if start >= 0)])
            if self._reasoning and self._reasoning.split(self.text)[1] is None:
                end = min(end, self._reasoning.decided(settled))
        piece, self._given = self.text[self._given : end], max(end, self._given)
        return piece


def _last_whole_characters(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """The fewest tokens at the end that decode to whole characters; none if it ends inside one."""
    for count in range(1, _MOST_TOKENS_IN_A_CHARACTER + 1):
        if _PART_OF_A_CHARACTER not in tokenizer.decode(ids[-count:]):
            return list(ids[-count:])
    return []
