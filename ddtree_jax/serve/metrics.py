"""Prometheus metrics, under vLLM's names so that its dashboards work."""

import dataclasses
import time

import prometheus_client as prometheus

from ddtree_jax.engine.reply import Reply, Update
from ddtree_jax.serve.drafts import Drafts

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]


@dataclasses.dataclass
class Clock:
    """When one sequence's request arrived, and when its first and latest tokens were generated."""

    arrival: float
    first: float | None = None
    latest: float = 0.0


class Metrics:
    """The server's metrics. A sequence is waiting until its first token, and running after it."""

    def __init__(self, model_name: str) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._model = model_name

        def gauge(name: str, meaning: str) -> prometheus.Gauge:
            made = prometheus.Gauge(name, meaning, ["model_name"], registry=registry)
            return made.labels(model_name)

        def counters(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, ["model_name", *labels], registry=registry)

        def counter(name: str, meaning: str) -> prometheus.Counter:
            return counters(name, meaning).labels(model_name)

        def seconds(name: str, meaning: str) -> prometheus.Histogram:
            made = prometheus.Histogram(
                name, meaning, ["model_name"], registry=registry, buckets=_SECONDS
            )
            return made.labels(model_name)

        self.compiling = gauge("ddtree:compile_seconds", "Compilation time, including the warm-up.")
        self._running = gauge("vllm:num_requests_running", "Sequences past their first token.")
        self._waiting = gauge("vllm:num_requests_waiting", "Sequences with no token yet.")
        self._prompt = counter("vllm:prompt_tokens", "Prompt tokens processed.")
        self._generated = counter("vllm:generation_tokens", "Tokens generated.")
        self._queries = counter(
            "vllm:prefix_cache_queries", "Tokens looked up in the prefix cache."
        )
        self._hits = counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.")
        self._ended = counters("vllm:request_success", "Finished sequences.", "finished_reason")
        self._rounds = counter(
            "vllm:spec_decode_num_drafts", "Speculative rounds, summed over sequences."
        )
        self._proposed = counter("vllm:spec_decode_num_draft_tokens", "Draft nodes verified.")
        self._accepted = counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self._by_depth = counters(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted at each depth.",
            "position",
        )
        self._first = seconds(
            "vllm:time_to_first_token_seconds", "Time from arrival to the first token."
        )
        self._gap = seconds(
            "vllm:inter_token_latency_seconds", "Time between a sequence's updates."
        )
        self._per_token = seconds(
            "vllm:request_time_per_output_token_seconds",
            "Mean time for each token after the first.",
        )
        self._whole = seconds(
            "vllm:e2e_request_latency_seconds", "Time from arrival to the last token."
        )

    def arrived(self, arrival: float) -> Clock:
        self._waiting.inc()
        return Clock(arrival)

    def observe(self, clock: Clock, update: Update) -> None:
        if update.token_ids:
            now = time.perf_counter()
            if clock.first is None:
                clock.first = now
                self._waiting.dec()
                self._running.inc()
                self._first.observe(now - clock.arrival)
            else:
                self._gap.observe(now - clock.latest)
            clock.latest = now
            self._generated.inc(len(update.token_ids))
        if update.reply:
            self.ended(clock, update.reply.finish_reason)
            self._count(clock, update.reply)

    def ended(self, clock: Clock, reason: str) -> None:
        (self._waiting if clock.first is None else self._running).dec()
        self._ended.labels(self._model, "abort" if reason == "cancelled" else reason).inc()

    def _count(self, clock: Clock, reply: Reply) -> None:
        if clock.first is None:
            return
        self._prompt.inc(len(reply.prompt_ids))
        self._queries.inc(len(reply.prompt_ids))
        self._hits.inc(reply.cached_tokens)
        self._whole.observe(clock.latest - clock.arrival)
        if later := len(reply.token_ids) - 1:
            self._per_token.observe((clock.latest - clock.first) / later)
        accepted, proposed = Drafts.of(reply)
        self._rounds.inc(len(proposed))
        self._proposed.inc(sum(proposed))
        self._accepted.inc(sum(accepted))
        for position in range(max(accepted, default=0)):
            self._by_depth.labels(self._model, position).inc(sum(n > position for n in accepted))
