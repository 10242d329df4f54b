"""An answer: as it grows on the host, and when it is done."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ddtree_jax.engine.trace import Round
from ddtree_jax.grammar.calls.form import Call
from ddtree_jax.grammar.reasoning import Reasoning
from ddtree_jax.plots.drawing import rounds_html
from ddtree_jax.targets.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "cancelled", "error"]


class LogProbs(NamedTuple):
    """Of one token, under the target itself: before any bias, penalty, temperature or filter.

    Attributes:
        top: The best tokens at its place, by id, best first. Under a grammar, only legal ones.
    """

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclasses.dataclass(frozen=True)
class Reply:
    """The answer to one request. In a notebook it shows its text, coloured by round.

    Attributes:
        token_ids: New tokens only, ending with the stop token if there is one.
        text: Without the stop token or stop string. None if the target has no tokenizer.
        error: Why the request failed, if `finish_reason` is `error`.
        rounds: Tokens committed in each round. The first token is the prefill's, and in none.
        predicted: For each round, the length that the drafter expected of its whole tree.
        budgets: For each round, the draft nodes that it was allowed.
        shape, attention: What was really used.
        lossy: Whether an accept threshold was on, so that the tokens may not be the target's.
        first_token_seconds: From submission to the first token, without compilation.
        decode_seconds: From the first token to the last, without compilation.
        features: `[tokens - 1, layers, hidden]`, of prompt and answer, if the engine keeps any.
        pieces: The text of the first token, and then of each round.
        trace: Each round's tree, if the engine traces.
        reasoning, answer: The text before and after the marker that ends reasoning. With no
            reasoning, None and the whole text. The headers of channels are in neither.
        tool_calls: The `name` and `arguments` of each call, if the constraint is `Tools`.
        logprobs, prompt_logprobs: For each token, if asked for. The prompt's first has None.
        cached_tokens: How many of the prompt's tokens an earlier request had read already.
        refused: Whether the error is the request's own fault, and was found before any decoding.
    """

    token_ids: list[int]
    text: str | None
    finish_reason: FinishReason
    error: str | None
    rounds: list[int]
    predicted: list[float]
    budgets: list[int]
    shape: str
    attention: str
    lossy: bool
    first_token_seconds: float
    decode_seconds: float
    prompt_ids: list[int] = dataclasses.field(repr=False)
    features: np.ndarray | None = dataclasses.field(repr=False, compare=False)
    pieces: list[str] = dataclasses.field(repr=False)
    trace: list[Round] = dataclasses.field(repr=False)
    reasoning: str | None = dataclasses.field(repr=False, default=None)
    answer: str | None = dataclasses.field(repr=False, default=None)
    tool_calls: list[Call] = dataclasses.field(repr=False, default_factory=list)
    logprobs: list[LogProbs] | None = dataclasses.field(repr=False, default=None)
    prompt_logprobs: list[LogProbs | None] | None = dataclasses.field(repr=False, default=None)
    cached_tokens: int = dataclasses.field(repr=False, default=0)
    refused: bool = dataclasses.field(repr=False, default=False)

    @property
    def acceptance_length(self) -> float:
        """Tokens for each round, or tau; 1 if there was no round."""
        return acceptance_length([self])

    @property
    def tokens_per_second(self) -> float:
        return sum(self.rounds) / self.decode_seconds if self.rounds else 0.0

    def _repr_html_(self) -> str | None:
        return None if self.error else rounds_html(self.pieces, self.rounds)


def acceptance_length(replies: Sequence[Reply]) -> float:
    """All tokens over all rounds."""
    rounds = [count for reply in replies for count in reply.rounds]
    return sum(rounds) / len(rounds) if rounds else 1.0


@dataclasses.dataclass(frozen=True)
class Update:
    """What one step of the engine added to one answer.

    Attributes:
        ticket: What `Engine.submit` returned for the request.
        text: The pieces of one answer join up to its `Reply.text`.
        reply: Set in the request's last update.
        answer: The part of `text` that follows the reasoning, if there is any, and its marker.
        logprobs, prompt_logprobs: As in `Reply`: of these tokens, and with the first of them.
    """

    ticket: int
    token_ids: list[int]
    text: str
    reply: Reply | None
    answer: str = ""
    logprobs: list[LogProbs] | None = None
    prompt_logprobs: list[LogProbs | None] | None = None


class Transcript:
    """The text of an answer, a token at a time. It never takes back what it has given out."""

    def __init__(
        self, tokenizer: Tokenizer, stop_strings: Sequence[str], reasoning: Reasoning | None = None
    ) -> None:
        self.text = ""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._reasoning = reasoning
        self._given = 0
        # A token's text can depend on the one before, so the last settled ones are decoded again.
        self._settled: list[int] = []
        self._open: list[int] = []
        self._settled_length = 0
        self._ends = [0]  # of the settled text, after each count of tokens

    def add(self, token: int, may_stop: bool = True) -> None:
        self._open.append(token)
        known = len(self._tokenizer.decode(self._settled))
        piece = self._tokenizer.decode(self._settled + self._open)[known:]
        searched = self._settled_length
        self.text = self.text[:searched] + piece
        answer = self._answer_start() if self._stop_strings else 0
        stops = self._stop_strings if may_stop else ()
        found = [self.text.find(x, max(answer, searched + 1 - len(x))) for x in stops]
        if starts := [start for start in found if start >= 0]:
            self.text, self.stopped = self.text[: min(starts)], True
        elif not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            self._settled, self._open, self._settled_length = self._open, [], len(self.text)
        self._ends.append(self._settled_length)

    def _answer_start(self) -> int:
        start = self._reasoning.split(self.text)[1] if self._reasoning else 0
        return len(self.text) if start is None else start

    def parts(self) -> tuple[str | None, str]:
        """The reasoning, and the answer, which is the end of the text."""
        reasoning = self._reasoning.split(self.text)[0] if self._reasoning else None
        return reasoning, self.text[self._answer_start() :]

    def between(self, first: int, end: int) -> str:
        """The text of the tokens from `first` up to `end`. A split character goes to its last."""
        start, stop = (self._ends[n] if n < len(self._ends) - 1 else None for n in (first, end))
        return "" if start is None else self.text[start:stop]

    def take(self, final: bool) -> str:
        """The text since the last call, less a part of a character, a stop string or a header."""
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
            if self._reasoning and self._reasoning.split(self.text)[1] is None:
                end = min(end, self._reasoning.decided(settled))
        piece, self._given = self.text[self._given : end], max(end, self._given)
        return piece
