"""The event loop's side of the worker: how much has been accepted, and where its results go."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from jaxmodels.inference.completion import Update
from jaxmodels.inference.grammar import SchemaError
from jaxmodels.serving.errors import ApiError, schema_field
from jaxmodels.serving.worker import Command, Results, Worker


class Disconnected(Exception):
    """The client has gone."""


class Exchange:
    """It holds at most `capacity` choices or embedding requests, running and waiting together."""

    def __init__(self, worker: Worker, capacity: int) -> None:
        self.worker, self.capacity, self.accepted = worker, capacity, 0
        self.failure: BaseException | None = None  # of the worker, which has then stopped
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

    async def results(self, works: list[Any], gone: Awaitable) -> AsyncGenerator[tuple[int, Any]]:
        """Each with the index of its work. What is unfinished when this is closed is cancelled."""
        inbox: asyncio.Queue = asyncio.Queue()
        tickets = dict(enumerate(next(self._tickets) for _ in works))
        for (index, ticket), work in zip(tickets.items(), works, strict=True):
            self._routes[ticket] = inbox, index
            self.worker.send(Command(ticket, work))
        watcher = asyncio.ensure_future(gone)
        watcher.add_done_callback(lambda _: inbox.put_nowait((0, Disconnected())))
        try:
            while tickets:
                index, result = (0, self.failure) if self.failure else await inbox.get()
                if isinstance(result, Disconnected):
                    raise result
                if isinstance(result, SchemaError):
                    raise ApiError(str(result), schema_field(works[index].options.tool_choice))
                if isinstance(result, BaseException):
                    raise ApiError(str(result), status=500)
                if not isinstance(result, Update) or result.is_last:
                    del self._routes[tickets.pop(index)]
                yield index, result
        finally:
            watcher.cancel()
            for ticket in tickets.values():
                del self._routes[ticket]
                self.worker.send(Command(ticket, None))

    def deliver(self, results: Results) -> None:
        for ticket, result in results:
            if route := self._routes.get(ticket):
                route[0].put_nowait((route[1], result))

    def fail(self, error: BaseException) -> None:
        self.failure = error
        self.deliver([(ticket, error) for ticket in self._routes])
