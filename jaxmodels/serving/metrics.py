"""What the server tells Prometheus."""

import time
from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jaxmodels.engine.engine import Engine, is_compiling

_NAMESPACE = "jaxmodels"
_BUCKET_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60)
# The fields of `Engine.load`.
_ENGINE_GAUGES = {
    "running": "Sequences in the batch",
    "waiting": "Sequences that wait for a place or for pages",
    "pages": "Pages in the cache",
    "free_pages": "Pages that no sequence is using",
    "preemptions": "Times that a sequence has lost its pages",
}


class Metrics:
    def __init__(self, engine: Engine | None) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests, by how they ended", "route", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in prompts that were answered")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that were in the cache")
        self.new_tokens = self._counter("generated_tokens", "Tokens generated")
        self.first_token = self._histogram("time_to_first_token_seconds", "From a request's start")
        self.between_tokens = self._histogram("time_between_tokens_seconds", "Within one choice")
        if engine is not None:
            for name, meaning in _ENGINE_GAUGES.items():
                self._watch(name, meaning, partial(_load, engine, name))
            meaning = "Whether the smaller steps are still being compiled"
            self._watch("compiling", meaning, partial(is_compiling, engine))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace=_NAMESPACE, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            name, meaning, namespace=_NAMESPACE, registry=self.registry, buckets=_BUCKET_SECONDS
        )

    def _watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace=_NAMESPACE, registry=self.registry).set_function(read)


def _load(engine: Engine, field: str) -> int:
    return int(getattr(engine.load, field))


class TokenTimer:
    """Times the tokens of one HTTP request. Make it when the request arrives."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._arrival = time.perf_counter()
        self._last_update: dict[int, float] = {}  # by the choice's index

    def record(self, choice: int, num_tokens: int) -> None:
        now = time.perf_counter()
        if choice in self._last_update:
            self._metrics.between_tokens.observe(now - self._last_update[choice])
        else:
            self._metrics.first_token.observe(now - self._arrival)
        self._metrics.new_tokens.inc(num_tokens)
        self._last_update[choice] = now
