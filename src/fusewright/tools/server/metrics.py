"""What Prometheus reads. No label's value comes from a request, so their number is bounded."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fusewright.llm.generator import Generator

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]
_ENDS = ("stop", "length", "tool_calls", "dropped", "error")


class ServerMetrics:
    def __init__(self, generator: Generator) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.responses = self._counter("http_responses", "Responses begun.", "route", "status")
        self.replies = self._counter("replies", "Replies that have ended.", "finish_reason")
        for reason in _ENDS:
            self.replies.labels(reason)
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of the prompts taken on.")
        self.tokens = self._counter("generation_tokens", "Tokens of replies.")
        self.first_token = self._times("time_to_first_token", "From a request to a first token.")
        self.per_token = self._times("time_per_output_token", "A reply's mean, after its first.")
        self.duration = self._times("reply_duration", "From a request to a reply's last token.")
        for name, meaning, value in (
            ("replies_running", "Replies in the batch.", lambda: generator.load.running),
            ("replies_waiting", "Replies that wait for the batch.", lambda: generator.load.waiting),
            ("kv_cache_pages", "Pages of the KV cache.", lambda: generator.load.pages),
            ("kv_cache_pages_held", "Pages that replies hold.", lambda: generator.load.pages_held),
        ):
            Gauge(f"fusewright_{name}", meaning, registry=self.registry).set_function(value)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"fusewright_{name}", meaning, labels, registry=self.registry)

    def _times(self, name: str, meaning: str) -> Histogram:
        name = f"fusewright_{name}_seconds"
        return Histogram(name, meaning, registry=self.registry, buckets=_SECONDS)
