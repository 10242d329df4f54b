"""One HTTP request's answers on their way out: whole, or as server-sent events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ddtree_jax.engine.reply import Reply, Update
from ddtree_jax.serve.bodies import Body
from ddtree_jax.serve.choice import Choice, counts, encoded, usage
from ddtree_jax.serve.errors import ApiError, Json
from ddtree_jax.serve.jobs import refusal_of
from ddtree_jax.serve.worker import Order, Worker

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Exchange(Response):
    """The status is sent with the first token, so that the engine can still refuse a request."""

    def __init__(
        self, worker: Worker, order: Order, choices: Sequence[Choice], body: Body, model: str
    ) -> None:
        super().__init__()
        self._worker, self._order, self._choices, self._asked = worker, order, choices, body
        self._replies: dict[int, Reply] = {}
        kind = choices[0]
        self._head = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watching = asyncio.create_task(self._watch(receive))
        try:
            if self._asked.stream:
                await self._stream(send)
            else:
                whole = Response(encoded(await self._whole()), media_type="application/json")
                await whole(scope, receive, send)
        finally:
            watching.cancel()
            self._cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        if len(self._replies) < len(self._choices):
            self._worker.cancel(self._order)

    async def _updates(self) -> AsyncIterator[tuple[int, Update]]:
        while len(self._replies) < len(self._choices):
            index, update = await self._order.news.get()
            if update is None:
                raise ApiError(500, "the engine failed; the server's log has the cause")
            if reply := update.reply:
                if reply.error:
                    raise refusal_of(reply.error) if reply.refused else ApiError(500, reply.error)
                self._replies[index] = reply
            yield index, update

    async def _whole(self) -> Json:
        async for _ in self._updates():
            pass
        choices = [
            self._numbered(index, self._choices[index].whole(reply), reply.token_ids)
            for index, reply in sorted(self._replies.items())
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def _stream(self, send: Send) -> None:
        has_begun = False

        async def write(*events: bytes, more: bool = True) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                start = {"status": 200, "headers": _STREAM_HEADERS}
                await send({"type": "http.response.start", **start})
            content = b"".join(b"data: %b\n\n" % event for event in events)
            await send({"type": "http.response.body", "body": content, "more_body": more})

        options, written = self._asked.stream_options, 0
        read = sum(len(job.prompt_ids) for job in self._order.jobs[:: self._asked.n])
        last: list[Json] = []
        try:
            async for index, update in self._updates():
                choice = self._choices[index]
                written += len(update.token_ids) * choice.shows_tokens
                chunk = {"choices": [self._numbered(index, choice.chunk(update), update.token_ids)]}
                so_far = counts(read, written) if options.continuous_usage_stats else None
                await write(encoded(self._head | chunk | {"usage": so_far}))
            if options.include_usage:
                last = [self._head | {"choices": [], "usage": self._usage()}]
        except ApiError as error:
            if not has_begun:
                raise
            last = [error.body()]
        await write(*map(encoded, last), b"[DONE]", more=False)

    def _numbered(self, index: int, choice: Json, token_ids: list[int]) -> Json:
        shown = token_ids if self._choices[index].shows_tokens else []
        ids = {"token_ids": shown} if self._asked.return_token_ids else {}
        return {"index": index} | choice | ids

    def _usage(self) -> Json:
        replies = [reply for _, reply in sorted(self._replies.items())]
        return usage(replies, self._asked.n, self._choices[0].shows_tokens)
