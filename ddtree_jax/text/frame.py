"""The text that a chat template writes around a turn, found by rendering probe conversations."""

import os.path
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ddtree_jax.text.conversation import Message

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_QUESTION, _ANSWER = "QUESTIONXQ", "ANSWERXQ"


class Frame(NamedTuple):
    """The pieces of text that a chat template writes around a question and an answer.

    Attributes:
        openings: The tags before a conversation's first question.
        after_question: What ends a user's turn.
        before_answer: `after_question`, followed by the header that every answer has.
        after_answer: The tag that ends an answer; empty if there is none.
        between: What follows an earlier answer, up to the next question.
        invitations: The generation prompts that follow `after_question`, with thinking off and on.
    """

    openings: tuple[str, ...]
    after_question: str
    before_answer: str
    after_answer: str
    between: str
    invitations: tuple[str, str]

    @classmethod
    def of(cls, render: Callable[[Sequence[Message], bool, bool], str]) -> "Frame":
        """Finds a template's frame by rendering probe conversations.

        `render` takes the messages, whether to think, and whether they are answered.
        """
        question = {"role": "user", "content": _QUESTION}
        exchange = [question, {"role": "assistant", "content": _ANSWER}]
        start, _, closing = render([question], False, True).partition(_QUESTION)
        prompts = (render([question], thinks, False) for thinks in (False, True))
        plain, thinking = (prompt.partition(_QUESTION)[2] for prompt in prompts)
        earlier = render([*exchange, question], False, False).partition(_QUESTION)[2]
        end = _TAG.match(render(exchange, False, True).partition(_ANSWER)[2].lstrip())
        return cls(
            tuple(_TAG.findall(start)),
            closing,
            os.path.commonprefix([plain, thinking, earlier]),  # noqa: RUF071
            end[0] if end else "",
            earlier.partition(_ANSWER)[2].partition(_QUESTION)[0],
            (plain.removeprefix(closing), thinking.removeprefix(closing)),
        )

    @property
    def _user(self) -> str:
        """The user's header, if only the next header ends a turn, as in DeepSeek and GLM."""
        is_open = not self.after_question and self.openings and _TAG.match(self.before_answer)
        return self.openings[-1] if is_open else ""

    @property
    def headers(self) -> tuple[str, ...]:
        """How a prompt ends when the answer is yet to begin."""
        return tuple(self.after_question + invitation for invitation in self.invitations)

    def has_framed(self, text: str) -> bool:
        """Whether the text has been through the template already."""
        sign = self.after_question.strip() or self._user
        starts = self.before_answer and text.lstrip().startswith(self.openings)
        return bool(starts and sign and sign in text)

    def answers(self, text: str, stops: Sequence[str] = ()) -> list[tuple[int, int]]:
        """The span of each answer in templated text, with its end tag or one of `stops`."""
        ends = [re.escape(tag) for tag in (self.after_answer or self._user, *stops) if tag]
        # gpt-oss ends an earlier answer with the tag that also ends its reasoning.
        if tag := _TAG.match(self.between):
            ends.append(f"{re.escape(tag[0])}(?={re.escape(self.between[tag.end() :])})")
        end = "|".join([*ends, r"\Z"])
        pattern = f"(?<={re.escape(self.before_answer)}).*?(?:{end})"
        return [found.span() for found in re.finditer(pattern, text, re.DOTALL) if found[0]]

    def question(self, text: str, thinking: bool) -> str:
        """Makes a prompt of templated text: drops a final answer, and adds a generation prompt."""
        start, end = [(0, 0), *self.answers(text)][-1]
        is_whole = self.after_answer and text[start:end].endswith(self.after_answer)
        if is_whole and not text[end:].strip():
            text = text[: start - len(self.before_answer)] + self.after_question
        if self._user:
            is_invited = self.before_answer in text.rpartition(self._user)[2]
            return text if is_invited else text + self.invitations[thinking]
        if text.rstrip().endswith(closing := self.after_question.rstrip()):
            text = text.rstrip().removesuffix(closing) + self.after_question
            return text + self.invitations[thinking]
        return text
