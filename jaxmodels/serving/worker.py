"""The one thread that uses the devices. Over several hosts, the first tells the others its work."""

import pickle
import queue
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from jaxmodels.engine.engine import Engine, submit
from jaxmodels.engine.failures import on_error
from jaxmodels.engine.requests import Request
from jaxmodels.serving.encoding import EncoderRoute
from jaxmodels.sharding.hosts import from_first_host

_HEARTBEAT = 1.0  # seconds. Other hosts wait in a collective, which would time out
_STEPS_PER_EXCHANGE = 4  # an exchange between hosts waits for the devices, which then fall idle


class Command(NamedTuple):
    ticket: int
    work: Any  # a `Request`, some rows to encode, or None to cancel


STOP = Command(-1, None)
Results = list[tuple[int, Any]]  # tickets, each with an `Update`, the rows' outputs, or an error


class Worker:
    def __init__(self, engine: Engine | None, encoder: EncoderRoute, hosts: int) -> None:
        self.engine, self._encoder, self._is_alone = engine, encoder, hosts == 1
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._tickets: dict[int, int] = {}  # by the engine's ids
        self._to_encode: deque[Command] = deque()

    def send(self, command: Command) -> None:
        """From any thread of the first host."""
        self._commands.put(command)

    def run(self, deliver: Callable[[Results], Any], *, is_first: bool = True) -> None:
        """Until STOP is sent."""
        while True:
            commands = self._received() if is_first else []
            if not self._is_alone:
                sent = from_first_host(pickle.dumps(commands) if commands else b"")
                commands = commands if is_first or not sent else pickle.loads(sent)
            for command in commands:
                if command == STOP:
                    return
                self._obey(command, deliver)
            for _ in range(1 if self._is_alone else _STEPS_PER_EXCHANGE):
                if results := self._generate() + self._encode():
                    deliver(results)

    def _received(self) -> list[Command]:
        is_idle, commands = not (self._tickets or self._to_encode), []
        with suppress(queue.Empty):
            commands.append(self._commands.get(is_idle, _HEARTBEAT))
            while True:
                commands.append(self._commands.get_nowait())
        return commands

    def _obey(self, command: Command, deliver: Callable[[Results], Any]) -> None:
        if isinstance(command.work, Request):
            assert self.engine is not None
            with on_error(lambda error: deliver([(command.ticket, error)])):
                self._tickets[submit(self.engine, command.work)] = command.ticket
        elif command.work is not None:
            self._to_encode.append(command)
        else:
            self._to_encode = deque(
                each for each in self._to_encode if each.ticket != command.ticket
            )
            for id in [id for id, ticket in self._tickets.items() if ticket == command.ticket]:
                assert self.engine is not None
                self.engine.cancel(id)
                del self._tickets[id]

    def _generate(self) -> Results:
        if self.engine is None:
            return []
        results: Results = []
        with on_error(lambda error: results.extend(self._abandon_all(error))):
            for update in self.engine.step():
                results.append((self._tickets[update.id], update.error or update))
                if update.is_last:
                    del self._tickets[update.id]
        return results

    def _abandon_all(self, error: Exception) -> Results:
        """The engine ends a request that is at fault by itself, so this is the engine's fault."""
        assert self.engine is not None
        if not self._is_alone:  # the other hosts may have gone on, and would never be in step again
            raise error
        tickets, self._tickets = self._tickets, {}
        for id in tickets:
            self.engine.cancel(id)
        # This runs every program, so it raises, and stops the server, if the devices are lost.
        self.engine.compile()
        failure = RuntimeError("A step of the engine failed.")
        failure.__cause__ = error
        return [(ticket, failure) for ticket in tickets.values()]

    def _encode(self) -> Results:
        if not self._to_encode:
            return []
        ticket, rows = self._to_encode.popleft()
        results: Results = []
        with on_error(lambda error: results.append((ticket, error))):  # such as a lack of memory
            results.append((ticket, self._encoder.compute(rows)))
        return results
