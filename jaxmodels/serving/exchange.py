"""The event loop's side of the worker: how much has been accepted, and where its results go."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from jaxmodels.engine.completion import Update
from jaxmodels.engine.requests import Request
from jaxmodels.serving.errors import ApiError, generation_failure, server_fault
from jaxmodels.serving.worker import Command, Results, Worker


class Exchange:
    """It holds at most `capacity` choices or requests to encode, running and waiting together."""

    def __init__(self, worker: Worker, capacity: int) -> None:
        self.worker, self.capacity, self.accepted = worker, capacity, 0
        self.failure: Exception | None = None  # of the worker, which has then stopped
        self._tickets = count()
        self._routes: dict[int, tuple[asyncio.Queue, int]] = {}  # with an index in the request

    @contextmanager
    def place_for(self, size: int, param: str) -> Iterator[None]:
        if size > self.capacity:
            message = f"It asks for {size:,} choices, and the server holds {self.capacity:,}."
            raise ApiError(message, param)
        if self.accepted + size > self.capacity:
            raise ApiError(
                "The queue is full. Try again soon.", status=429, code="rate_limit_exceeded"
            )
        self.accepted += size
        try:
            yield
        finally:
            self.accepted -= size

    async def results(self, works: list[Any]) -> AsyncGenerator[tuple[int, Any]]:
        """Each with the index of its work. What is unfinished when this is closed is cancelled."""
        inbox: asyncio.Queue = asyncio.Queue()
        tickets = dict(enumerate(next(self._tickets) for _ in works))
        for (index, ticket), work in zip(tickets.items(), works, strict=True):
            self._routes[ticket] = inbox, index
            self.worker.send(Command(ticket, work))
        try:
            while tickets:
                index, result = (0, self.failure) if self.failure else await inbox.get()
                if isinstance(result, Exception):
                    is_own = isinstance(work := works[index], Request) and not self.failure
                    raise (
                        generation_failure(result, work.options) if is_own else server_fault(result)
                    )
                if not isinstance(result, Update) or result.is_last:
                    del self._routes[tickets.pop(index)]
                yield index, result
        finally:
            for ticket in tickets.values():
                del self._routes[ticket]
                self.worker.send(Command(ticket, None))

    def deliver(self, results: Results) -> None:
        for ticket, result in results:
            if route := self._routes.get(ticket):
                route[0].put_nowait((route[1], result))

    def fail(self, error: Exception) -> None:
        self.failure = error
        self.deliver([(ticket, error) for ticket in self._routes])
