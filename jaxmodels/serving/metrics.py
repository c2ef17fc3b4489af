"""What the server tells Prometheus."""

from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jaxmodels.engine.engine import Engine

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60)
_LOAD = {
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
        own: dict[str, Any] = {"namespace": "jaxmodels", "registry": self.registry}
        counter: Callable[..., Counter] = partial(Counter, **own)
        histogram: Callable[..., Histogram] = partial(Histogram, buckets=_SECONDS, **own)
        self.requests = counter("requests", "Requests, by how they ended", ["route", "status"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that were answered")
        self.cached_tokens = counter("cached_tokens", "Those of them that were in the cache")
        self.new_tokens = counter("generated_tokens", "Tokens generated")
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival")
        self.between_tokens = histogram("time_between_tokens_seconds", "Within one choice")
        for name, meaning in _LOAD.items() if engine else ():
            Gauge(name, meaning, **own).set_function(partial(_load, engine, name))


def _load(engine: Any, name: str) -> int:
    return getattr(engine.load, name)
