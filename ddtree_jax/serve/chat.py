"""Formats the choices of a `/v1/chat/completions` response."""

import json
import uuid
from collections.abc import Sequence

from ddtree_jax.engine.reply import LogProbs, Reply, Update
from ddtree_jax.engine.request import Job
from ddtree_jax.grammar import Tools
from ddtree_jax.grammar.vocabulary import Vocabulary
from ddtree_jax.serve.bodies import ChatBody
from ddtree_jax.serve.choice import Choice, finite, token_text
from ddtree_jax.serve.errors import Json


class ChatMessage(Choice):
    """One assistant message. Text streams as it comes; tool calls come whole, in the last chunk."""

    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, job: Job, vocabulary: Vocabulary) -> None:
        self._body, self._vocabulary = body, vocabulary
        self._tools = job.constraint if isinstance(job.constraint, Tools) else None
        self._id = uuid.uuid4().hex[:20]  # the prefix of its tool calls' ids
        self._reasoning_format = job.reasoning
        self._text = self._answer = ""
        self._sent_lengths = {"reasoning": 0, "content": 0}

    def opening(self) -> Json:
        """A first chunk with only the role. OpenAI's client would count a token in it twice."""
        delta = {"role": "assistant", "content": ""}
        return {"delta": delta, "logprobs": None, "finish_reason": None}

    def whole(self, reply: Reply) -> Json:
        return {"message": self.shown(reply)} | self._logprobs_and_finish_reason(
            reply.logprobs, reply
        )

    def shown(self, reply: Reply) -> Json:
        content, calls = self._content(reply.answer or "", final=True), self._calls(reply)
        message = {"role": "assistant", "content": content or (None if calls else "")}
        more = self._reasoning_fields(reply.reasoning or "")
        more |= {"tool_calls": calls} if calls else {}
        return message | {"refusal": None} | more

    def chunk(self, update: Update) -> Json:
        delta: Json = {}
        final = update.reply is not None
        self._text += update.text
        self._answer += update.answer
        if self._reasoning_format:
            so_far = (
                update.reply.reasoning
                if update.reply
                else self._reasoning_format.settled(self._text)
            )
            delta |= self._reasoning_fields(self._take_unsent("reasoning", so_far or ""))
        if content := self._take_unsent("content", self._content(self._answer, final)):
            delta["content"] = content
        if update.reply and (calls := self._calls(update.reply)):
            delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
        return {"delta": delta} | self._logprobs_and_finish_reason(update.logprobs, update.reply)

    def _content(self, answer: str, final: bool) -> str:
        tools = self._tools
        return tools.content(answer, self._vocabulary.template, final) if tools else answer

    def _take_unsent(self, part: str, so_far: str) -> str:
        piece = so_far[self._sent_lengths[part] :]
        self._sent_lengths[part] += len(piece)
        return piece

    def _reasoning_fields(self, text: str) -> Json:
        """The reasoning under both vLLM's field name and DeepSeek's, which more clients know."""
        is_shown = text and self._body.include_reasoning
        return {"reasoning": text, "reasoning_content": text} if is_shown else {}

    def _logprobs_and_finish_reason(
        self, scores: Sequence[LogProbs] | None, reply: Reply | None
    ) -> Json:
        reason: str | None = reply.finish_reason if reply else None
        if reply and reply.tool_calls and reason == "stop":
            reason = "tool_calls"
        content = [
            self._token(score.token_id, score.logprob)
            | {"top_logprobs": [self._token(*alternative) for alternative in score.top.items()]}
            for score in scores or ()
        ]
        logprobs = {"content": content, "refusal": None} if self._body.logprobs else None
        return {"logprobs": logprobs, "finish_reason": reason}

    def _token(self, token: int, logprob: float) -> Json:
        piece = self._vocabulary.pieces.get(token, b"")
        return {"token": token_text(piece), "logprob": finite(logprob), "bytes": list(piece)}

    def _calls(self, reply: Reply) -> list[Json]:
        return [
            {
                "id": f"call_{self._id}{number:04x}",
                "type": "function",
                "function": {
                    "name": call["name"],
                    "arguments": json.dumps(call["arguments"], ensure_ascii=False),
                },
            }
            for number, call in enumerate(reply.tool_calls)
        ]
