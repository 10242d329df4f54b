"""The host's record of one request in flight."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from ddtree_jax.decode.logprobs import Scored
from ddtree_jax.decode.round import impossible
from ddtree_jax.decode.sampling import Sampling, Stages
from ddtree_jax.decode.state import Sequences, Status
from ddtree_jax.engine.batches import sampling_of
from ddtree_jax.engine.guided import Steering, roots_only, row_of
from ddtree_jax.engine.pages import PageTables
from ddtree_jax.engine.reply import FinishReason, LogProbs, Reply, Update
from ddtree_jax.engine.request import Job
from ddtree_jax.engine.trace import Round
from ddtree_jax.grammar import Tools
from ddtree_jax.grammar.calls.form import Call
from ddtree_jax.text.tokenizer import Tokenizer
from ddtree_jax.text.transcript import Transcript
from ddtree_jax.tree import Tree
from ddtree_jax.tree.rules import RULES

_NOT_FINITE = "the target's logits are not finite; check its weights, or use --dtype float32"


class InFlight:
    """Follows one request from step to step, and applies what only the host can: stop strings.

    Attributes:
        tokens: The prompt, and the answer as far as the devices have taken it.
        length: How many of those tokens its pages hold.
        is_prefilled: Whether its pages hold all the tokens but the last, so that it can decode.
        rounds, budgets: For each round, the tokens that it committed and the drafts it verified.
        checkpoints: The lengths, in rising order, at which its prefill stops so that the prefix
            cache can keep the text so far.
    """

    def __init__(
        self,
        ticket: int,
        job: Job,
        tokenizer: Tokenizer | None,
        shape: str,
        now: float,
        steering: Steering | None = None,
        lossy: bool = False,
    ) -> None:
        self.ticket = ticket
        self.job = job
        self.steering = steering
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.token_ids: list[int] = []
        self.rounds: list[int] = []
        self.cached_tokens = 0
        self.tokens, self.length = np.array(job.prompt_ids, np.int32), 0
        self.pages = PageTables(0, {})
        self.is_prefilled = False
        self.checkpoints: list[int] = []
        self._refused = False
        self._logprobs: list[LogProbs] | None = None if job.request.logprobs is None else []
        self._prompt_logprobs: list[LogProbs | None] | None = None
        self._predicted: list[float] = []
        self.budgets: list[int] = []
        self._trace: list[Round] = []
        self._tokenizer, self._shape, self.lossy = tokenizer, shape, lossy
        self._transcript = tokenizer and _transcript(tokenizer, job)
        self._reported = self._given = 0
        self._submitted = self._first_token = self._last_token = now

    @functools.cached_property
    def sampling(self) -> Sampling:
        """Its settings, as a batch of one row."""
        return sampling_of([self.job]).replace(stages=Stages())

    @property
    def status(self) -> Status:
        return Status.RUNNING if self.is_prefilled else Status.PREFILLING

    @property
    def wants_prompt_logprobs(self) -> bool:
        return self.job.request.prompt_logprobs is not None and self._prompt_logprobs is None

    @property
    def to_next_stop(self) -> int:
        """How many tokens its prefill can read before a checkpoint or its end."""
        return min([*self.checkpoints[:1], len(self.tokens)]) - self.length

    def passed_checkpoint(self) -> bool:
        """Whether its prefill has reached a checkpoint since the last call."""
        earlier = self.checkpoints
        self.checkpoints = [n for n in earlier if n > self.length]
        return earlier != self.checkpoints

    def follow(self, sequences: Sequences, row: int, now: float) -> None:
        """Reads a call's results from `row`, whose tokens begin at the length before the call."""
        start, status = self.length, int(sequences.status[row])
        self.length = int(sequences.length[row])
        if status == Status.PREFILLING:
            return
        if not self.token_ids:
            self._first_token = now
        self._last_token, self.is_prefilled = now, True
        new = sequences.tokens[row, len(self.tokens) - start : self.length + 1 - start]
        self.tokens = np.concatenate([self.tokens, new])
        if self.steering:
            self.steering.commit(new.tolist())
        for count, token in enumerate(new.tolist(), 1):
            self.token_ids.append(token)
            is_stop_token = status == Status.STOP and count == len(new)
            if self._transcript and not is_stop_token:
                self._transcript.add(token, len(self.token_ids) > self.job.request.min_tokens)
                if self._transcript.stopped:
                    status = Status.STOP
                    break

        # A stop string may have cut the row's last rounds short. A prefill that follows a
        # preemption has no rounds, and its token counts as a plain step.
        unexplained, done = len(self.token_ids) - 1 - sum(self.rounds), sequences.round_count[row]
        records = (sequences.rounds, sequences.predicted, sequences.verified)
        rounds = zip(*(each[row, :done].tolist() for each in records), strict=True)
        for taken, predicted, verified in rounds if done else [(1, 1.0, 0)]:
            if unexplained > 0:
                self.rounds.append(min(taken, unexplained))
                self._predicted.append(predicted)
                self.budgets.append(verified)
                unexplained -= self.rounds[-1]

        if status == Status.NOT_FINITE:
            self.fail((self.steering and self.steering.guide.after().error) or _NOT_FINITE)
        elif status >= Status.IMPOSSIBLE:
            self.fail(impossible(self._shape, RULES[status - Status.IMPOSSIBLE]))
        elif status != Status.RUNNING:
            self.finish_reason = "stop" if status == Status.STOP else "length"

    def score(self, read: Callable[[int, int], Scored]) -> None:
        """Fetches the new log-probabilities. `read` gives those of a span of positions."""
        request, start = self.job.request, len(self.job.prompt_ids)
        if self.wants_prompt_logprobs:
            self._prompt_logprobs = [None, *_listed(read(1, start), request.prompt_logprobs or 0)]
        if self._logprobs is not None:
            new = read(start + len(self._logprobs), start + len(self.token_ids))
            self._logprobs += _listed(new, request.logprobs or 0)

    def trace(self, tree: Tree, path: np.ndarray) -> None:
        """Keeps the tree of the round that `follow` has just seen, if that committed anything."""
        if len(self._trace) < len(self.rounds) and self.finish_reason != "error":
            count, bonus = self.rounds[-1], self.token_ids[-1]
            position = len(self.token_ids) - count
            accepted = path[:count].tolist()
            self._trace.append(Round.of(tree, accepted, position, bonus, self._tokenizer))

    def trace_plain_step(self) -> None:
        """Keeps a tree of just the root, for the token of a prefill that followed a preemption."""
        if len(self._trace) < len(self.rounds):
            self.trace(row_of(roots_only(self.tokens[-2:-1]), 0), np.zeros(1, np.int32))

    def fail(self, error: str, refused: bool = False) -> None:
        self.finish_reason, self.error, self._refused = "error", error, refused

    def update(self, attention: str, features: np.ndarray | None = None) -> Update:
        """What is new since the last update."""
        scores = (
            None if self._logprobs is None else self._logprobs[self._reported :],
            None if self._reported else self._prompt_logprobs,
        )
        new, self._reported = self.token_ids[self._reported :], len(self.token_ids)
        text = self._transcript.take(self.finish_reason is not None) if self._transcript else ""
        reasoning, answer = self._transcript.parts() if self._transcript else (None, None)
        self._given += len(text)
        # The answer is the end of the text, some of which may be held back still.
        start = (
            len(self._transcript.text) - len(answer) if self._transcript and answer else self._given
        )
        piece = text[max(0, len(text) - self._given + start) :]
        if self.finish_reason is None:
            return Update(self.ticket, new, text, None, piece, *scores)
        cached = len(self.job.prompt_ids) + len(self.token_ids) - 1
        reply = Reply(
            token_ids=self.token_ids,
            text=self._transcript.text if self._transcript else None,
            finish_reason=self.finish_reason,
            error=self.error,
            rounds=self.rounds,
            predicted=self._predicted,
            budgets=self.budgets,
            shape=self._shape,
            lossy=self.lossy,
            attention=attention,
            first_token_seconds=self._first_token - self._submitted,
            decode_seconds=self._last_token - self._first_token,
            prompt_ids=list(self.job.prompt_ids),
            features=None if features is None else features[:cached].copy(),
            pieces=self._pieces(),
            trace=self._trace,
            reasoning=reasoning,
            answer=answer,
            tool_calls=self._tool_calls(answer),
            logprobs=self._logprobs,
            prompt_logprobs=self._prompt_logprobs,
            cached_tokens=self.cached_tokens,
            refused=self._refused,
        )
        return Update(self.ticket, new, text, reply, piece, *scores)

    def _tool_calls(self, answer: str | None) -> list[Call]:
        if not (isinstance(self.job.constraint, Tools) and self.steering and answer):
            return []
        return self.job.constraint.calls(answer, self.steering.guide.vocabulary.template)

    def _pieces(self) -> list[str]:
        spans = itertools.pairwise([0, *itertools.accumulate([1, *self.rounds])])
        if self._transcript:
            return [self._transcript.between(*span) for span in spans]
        return ["".join(f"{token} " for token in self.token_ids[slice(*span)]) for span in spans]


def _transcript(tokenizer: Tokenizer, job: Job) -> Transcript:
    outside_calls, stops = None, job.stop_strings
    if isinstance(job.constraint, Tools):
        template = tokenizer.template_source
        outside_calls = functools.partial(job.constraint.content, template=template, final=False)
        if job.constraint.otherwise is not None:
            stops = ()  # Calls and a constrained answer leave no free text that one could end.
    prompt_ids = job.prompt_ids if job.continues_text else ()
    return Transcript(tokenizer, stops, job.reasoning, prompt_ids, outside_calls)


def _listed(scored: Scored, count: int) -> list[LogProbs]:
    listed = []
    for ids, values in zip(scored.ids.tolist(), scored.log_probs.tolist(), strict=True):
        best = zip(ids[1 : count + 1], values[1:], strict=False)
        listed.append(LogProbs(ids[0], values[0], {n: x for n, x in best if x > -np.inf}))
    return listed
