"""`ddtree serve`."""

import dataclasses
import gc
import importlib.util
import os
import signal
from typing import TYPE_CHECKING, Annotated, Literal

from tyro.conf import OmitArgPrefixes, arg

from ddtree_jax.cli import console
from ddtree_jax.cli.console import Count, Text, say, start_jax
from ddtree_jax.cli.pair import Pair
from ddtree_jax.cli.speculation import Speculation
from ddtree_jax.engine import heap
from ddtree_jax.errors import InputError
from ddtree_jax.serve.settings import Settings

if TYPE_CHECKING:
    from ddtree_jax.serve.app import Service

_KEY_VARIABLE = "DDTREE_API_KEY"


@dataclasses.dataclass(frozen=True)
class Serve:
    """Answer OpenAI's clients over HTTP.

    Attributes:
        host: The address to listen on.
        port: 0 takes any free one.
        api_key: Clients must send it. If left out, $DDTREE_API_KEY, which other users cannot see.
        allow_no_key: Listen beyond the loopback, or under another name, although there is no key.
        served_model_name: What clients call the model; --target if left out.
        batch_size: The most answers that are decoded together.
        max_queue: The most answers that wait beyond those. A request past it gets status 429.
        max_body_bytes: A larger request gets status 413.
        default_max_tokens: For a chat request that names no limit. Caches are sized for it.
        prefix_cache_bytes: The memory for reusing the starts of prompts; 0 reuses none.
        system: A system message, for chats that have none.
        thinking: Turn the chat template's thinking on, unless a request says otherwise.
        reasoning_end: The marker between reasoning and answer, if not the chat template's own.
        warm_up: Compile the programs of one answer before the first request, or those of every
            batch size too. Any other is compiled at its first use, while all answers wait.
    """

    host: Annotated[str, arg(metavar="ADDRESS")] = "127.0.0.1"
    port: int = 8000
    api_key: Annotated[str | None, arg(metavar="KEY")] = None
    allow_no_key: bool = False
    served_model_name: Annotated[str | None, arg(metavar="NAME")] = None
    batch_size: int = Settings.batch_size
    max_queue: int = Settings.max_queue
    max_body_bytes: int = Settings.max_body_bytes
    default_max_tokens: int = Settings.default_max_tokens
    prefix_cache_bytes: Count = None
    system: Text = None
    thinking: bool = False
    reasoning_end: Text = None
    warm_up: Literal["none", "single", "batches"] = "single"
    models: OmitArgPrefixes[Pair] = dataclasses.field(default_factory=Pair)
    speculation: OmitArgPrefixes[Speculation] = dataclasses.field(default_factory=Speculation)

    def run(self) -> int:
        if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
            raise InputError("the server needs an extra; pip install 'ddtree-jax[serve]'")
        if os.environ.get("DDTREE_COORDINATOR"):
            raise InputError("the server runs in one process; unset DDTREE_COORDINATOR")
        key = os.environ.get(_KEY_VARIABLE) if self.api_key is None else self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise InputError("the API key is empty, or has a space or more than ASCII; mend it")
        from ddtree_jax.serve import listening

        may_be_public = key is not None or self.allow_no_key
        with listening.bind(self.host, self.port, may_be_public) as listener:
            if console.alone:
                heap.keep_freed_memory()
            start_jax()
            from ddtree_jax.serve.app import create_app

            settings = self._settings(key)
            app = create_app(self._service(settings), only_as_localhost=not may_be_public)
            ready = f"Ready at {listening.address_of(listener)}/v1 as {settings.served_model_name}"
            if console.alone:
                gc.collect()
                gc.freeze()
                gc.set_threshold(10_000)  # From here on there is garbage, and no end.
                # uvicorn raises it again once the answers in flight are out.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            listening.Server(app, lambda: say(ready)).run([listener])
        return 0

    def _settings(self, key: str | None) -> Settings:
        from ddtree_jax.engine.request import Request, check_settings
        from ddtree_jax.engine.scheduler import check_batch_size
        from ddtree_jax.targets.loading import DEFAULT_TARGET

        check_batch_size(self.batch_size)
        check_settings(Request("", reasoning_end=self.reasoning_end))
        flags = {field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)}
        flags["served_model_name"] = self.served_model_name or self.models.target or DEFAULT_TARGET
        flags["api_key"] = key
        return Settings(**flags)

    def _service(self, settings: Settings) -> "Service":
        from ddtree_jax.serve.app import Service
        from ddtree_jax.serve.warm_up import warm_up

        target, new_engine = self.speculation.load(
            self.models, batch_size=self.batch_size, prefix_cache_bytes=self.prefix_cache_bytes
        )
        engine = new_engine()
        service = Service(target, engine, new_engine, settings)
        if self.warm_up != "none":
            most = self.batch_size if self.warm_up == "batches" else 1
            row_counts = [min(1 << power, most) for power in range((most - 1).bit_length() + 1)]
            warm_up(engine, target, self.default_max_tokens, row_counts)
        return service
