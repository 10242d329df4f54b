"""What a load test measures: servers under an outside load generator, and a bare `Engine`."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import ddtree_jax as dd
from ddtree_jax.errors import InputError

MODEL = "model"
Conversation = list[dict[str, str]]

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Timing(NamedTuple):
    """One request's times and sizes. `first_token` and `last_token` are seconds after `start`."""

    start: float
    first_token: float
    last_token: float
    prompt_tokens: int
    tokens: int


class _Process:
    def __init__(self, command: Sequence[Any], stack: contextlib.ExitStack, **pipes: Any) -> None:
        self._command = list(map(str, command))
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pipes = pipes or {"stdout": self._log}
        self.running = stack.enter_context(
            subprocess.Popen(self._command, stderr=self._log, **pipes)
        )
        stack.callback(self.running.kill)

    def failure(self, what: str) -> SystemExit:
        self._log.seek(0)
        log = self._log.read()[-3000:].decode(errors="replace")
        return SystemExit(f"{log}\n{shlex.join(self._command)} {what}")


class Generator:
    """The load generator: EvalScope's `perf`, run in the environment of `python`."""

    def __init__(self, python: Path, stack: contextlib.ExitStack) -> None:
        command = [python, Path(__file__).with_name("generator.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = _Process(command, stack, **pipes)

    def __call__(
        self, address: str, conversations: Sequence[Conversation], users: int, limit: int
    ) -> list[Timing]:
        arguments = {
            "conversations": conversations,
            "url": f"{address}/v1/chat/completions",
            "model": MODEL,
            "parallel": users,
            "max_tokens": limit,
            "temperature": 0,
            "stream": True,
            "extra_args": {"ignore_eos": True},
            "no_test_connection": True,
        }
        pipes: tuple[IO[str], IO[str]] = (self._process.running.stdin, self._process.running.stdout)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(arguments), file=pipes[0], flush=True)
        rows = json.loads(pipes[1].readline() or "[]")
        if [(row[0], row[-1]) for row in rows] != [(1, limit)] * len(conversations):
            raise self._process.failure(f"did not get {limit} tokens for every request")
        # EvalScope gives 0 for the first token of an answer that has no text.
        return [
            Timing(start, first or last, last, *sizes) for _, start, first, last, *sizes in rows
        ]


class Server:
    """A server process on localhost. It is idle while the others are measured."""

    def __init__(
        self, command: Sequence[Any], generator: Generator, stack: contextlib.ExitStack
    ) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._address, self._generator = f"http://127.0.0.1:{port}", generator
        self._process = _Process([*command, "--host", "127.0.0.1", "--port", port], stack)
        while not self._get("/health")[0]:
            if self._process.running.poll() is not None:
                raise self._process.failure("stopped")
            time.sleep(0.1)

    @property
    def compile_seconds(self) -> float:
        found = re.search(r"^ddtree:compile_seconds\S* (\S+)", self._get("/metrics")[1], re.M)
        return float(found[1]) if found else 0.0

    def __call__(
        self, conversations: Sequence[Conversation], limit: int, users: int
    ) -> list[Timing]:
        try:
            return self._generator(self._address, conversations, users, limit)
        finally:
            if (code := self._process.running.poll()) is not None:
                raise self._process.failure(
                    f"ended with {code}; if memory ran out, the same command goes on"
                )

    def answer(self, conversation: Conversation, limit: int) -> dict[str, str]:
        """Sends one untimed chat request, and returns the assistant's message."""
        asked = {"messages": conversation, "max_tokens": limit, "temperature": 0}
        request = urllib.request.Request(
            f"{self._address}/v1/chat/completions",
            json.dumps(asked | {"ignore_eos": True}).encode(),
            {"Content-Type": "application/json"},
        )
        with _OPENER.open(request) as response:
            content = json.load(response)["choices"][0]["message"]["content"]
        return {"role": "assistant", "content": content}

    def _get(self, path: str) -> tuple[bool, str]:
        try:
            with _OPENER.open(self._address + path) as response:
                return True, response.read().decode()
        except OSError:
            return False, ""


class Direct:
    """Simulates the same users on an `Engine` in this process, with its default step length."""

    def __init__(self, engine: dd.Engine) -> None:
        self._engine = engine

    @property
    def compile_seconds(self) -> float:
        return self._engine.compile_seconds

    def __call__(
        self, conversations: Sequence[Conversation], limit: int, users: int
    ) -> list[Timing]:
        return list(self._timings(list(conversations), limit, users))

    def _timings(self, waiting: list[Conversation], limit: int, users: int) -> Iterator[Timing]:
        starts: dict[int, float] = {}
        firsts: dict[int, float] = {}
        while waiting or self._engine.unfinished:
            while waiting and self._engine.unfinished < users:
                now, messages = time.perf_counter(), waiting.pop(0)
                request = dd.Request(messages, max_new_tokens=limit, ignore_eos=True)
                starts[self._engine.submit(request)] = now
            for update in self._engine.step():
                start = starts[update.ticket]
                waited = time.perf_counter() - start
                first = firsts.setdefault(update.ticket, waited)
                if reply := update.reply:
                    if reply.error:
                        raise InputError(reply.error)
                    yield Timing(start, first, waited, len(reply.prompt_ids), len(reply.token_ids))
