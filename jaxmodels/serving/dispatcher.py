"""The event loop's side of the worker: how much work is accepted, and where its results go.

A route reserves room with `reserving`, and then awaits `generate` or `encode`. If its task is
cancelled, as when the client leaves, the work that is unfinished is cancelled too.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from itertools import count

import numpy as np

from jaxmodels.engine.adapters import OfferedAdapter
from jaxmodels.engine.completion import Update
from jaxmodels.engine.requests import Request
from jaxmodels.serving.encoder_route import Tokenized
from jaxmodels.serving.errors import ApiError, generation_failure, server_fault
from jaxmodels.serving.worker import Cancel, ChangeAdapter, Encode, Generate, Result, Work, Worker


class Dispatcher:
    """It holds at most `capacity` choices or requests to encode, running and waiting together."""

    def __init__(self, worker: Worker, capacity: int) -> None:
        self.failure: Exception | None = None  # of the worker, which has then stopped
        self._worker = worker
        self._capacity = capacity
        self._reserved = 0
        self._new_tickets = count()
        self._inboxes: dict[int, asyncio.Queue[Result]] = {}  # by ticket, for unfinished work

    @contextmanager
    def reserving(self, size: int, param: str) -> Iterator[None]:
        """Hold room for `size` choices. `param` is to blame if that many could never fit."""
        if size > self._capacity:
            message = f"It asks for {size:,} choices, and the server holds {self._capacity:,}."
            raise ApiError(message, param)
        if self._reserved + size > self._capacity:
            raise ApiError(
                "The queue is full. Try again soon.", status=429, code="rate_limit_exceeded"
            )
        self._reserved += size
        try:
            yield
        finally:
            self._reserved -= size

    async def generate(self, requests: list[Request]) -> AsyncGenerator[tuple[int, Update]]:
        """Updates as they come, each with the index of its request."""
        commands = [Generate(next(self._new_tickets), request) for request in requests]
        indices = {command.ticket: index for index, command in enumerate(commands)}
        async with aclosing(self._results(commands)) as results:
            async for ticket, value in results:
                index = indices[ticket]
                if isinstance(value, Exception):
                    raise generation_failure(value, requests[index].options)
                assert isinstance(value, Update)
                yield index, value

    async def encode(self, batches: list[list[Tokenized]]) -> list[np.ndarray]:
        """The output for each row, in order."""
        commands = [Encode(next(self._new_tickets), rows) for rows in batches]
        outputs: dict[int, list[np.ndarray]] = {}
        async with aclosing(self._results(commands)) as results:
            async for ticket, value in results:
                if isinstance(value, Exception):
                    raise server_fault(value)
                assert isinstance(value, list)
                outputs[ticket] = value
        return [output for command in commands for output in outputs[command.ticket]]

    async def change_adapter(self, name: str, adapter: OfferedAdapter | None) -> None:
        """Add it, or for None, remove it. The engine's refusal is raised as it is."""
        command = ChangeAdapter(next(self._new_tickets), name, adapter)
        async with aclosing(self._results([command])) as results:
            async for _, value in results:
                if isinstance(value, Exception):
                    raise value

    def deliver(self, results: list[Result]) -> None:
        """Pass on the worker's results. Those of cancelled work are dropped."""
        for result in results:
            if result.ticket in self._inboxes:
                self._inboxes[result.ticket].put_nowait(result)

    def fail(self, error: Exception) -> None:
        """The worker has stopped with this error, so all work fails from now on."""
        self.failure = error
        self.deliver([Result(ticket, error) for ticket in self._inboxes])

    async def _results(self, commands: Sequence[Work]) -> AsyncGenerator[Result]:
        """Send the commands, and yield their results until every one has had its last."""
        inbox: asyncio.Queue[Result] = asyncio.Queue()
        unfinished = {command.ticket for command in commands}
        for command in commands:
            self._inboxes[command.ticket] = inbox
            self._worker.send(command)
        try:
            while unfinished:
                self._require_worker()
                result = await inbox.get()
                self._require_worker()  # `fail` may be what woke us
                if not isinstance(result.value, Update) or result.value.is_last:
                    unfinished.remove(result.ticket)
                    del self._inboxes[result.ticket]
                yield result
        finally:
            for ticket in unfinished:
                del self._inboxes[ticket]
                self._worker.send(Cancel(ticket))

    def _require_worker(self) -> None:
        if self.failure is not None:
            raise server_fault(self.failure)
