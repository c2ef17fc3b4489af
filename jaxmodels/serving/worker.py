"""The one thread that uses the devices. Over several hosts, the first tells the others its work."""

import pickle
import queue
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from jaxmodels.inference.engine import Engine, submit
from jaxmodels.inference.requests import Request
from jaxmodels.serving.embeddings import Embeddings
from jaxmodels.sharding.hosts import from_first_host

_HEARTBEAT = 1.0  # seconds. Other hosts wait in a collective, which would time out
_STEPS_PER_EXCHANGE = 4  # an exchange between hosts waits for the devices, which then fall idle


class Command(NamedTuple):
    ticket: int
    work: Any  # a `Request`, some rows to embed, or None to cancel


STOP = Command(-1, None)
Results = list[tuple[int, Any]]  # tickets, each with an `Update`, some vectors, or an error


class Worker:
    def __init__(self, engine: Engine | None, embeddings: Embeddings, hosts: int) -> None:
        self.engine, self._embeddings, self._is_alone = engine, embeddings, hosts == 1
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._tickets: dict[int, int] = {}  # by the engine's ids
        self._to_embed: deque[Command] = deque()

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
                self._obey(command)
            for _ in range(1 if self._is_alone else _STEPS_PER_EXCHANGE):
                if results := self._generate() + self._embed():
                    deliver(results)

    def _received(self) -> list[Command]:
        is_idle, commands = not (self._tickets or self._to_embed), []
        with suppress(queue.Empty):
            commands.append(self._commands.get(is_idle, _HEARTBEAT))
            while True:
                commands.append(self._commands.get_nowait())
        return commands

    def _obey(self, command: Command) -> None:
        if isinstance(command.work, Request):
            assert self.engine is not None
            self._tickets[submit(self.engine, command.work)] = command.ticket
        elif command.work is not None:
            self._to_embed.append(command)
        else:
            self._to_embed = deque(each for each in self._to_embed if each.ticket != command.ticket)
            for id in [id for id, ticket in self._tickets.items() if ticket == command.ticket]:
                assert self.engine is not None
                self.engine.cancel(id)
                del self._tickets[id]

    def _generate(self) -> Results:
        results: Results = []
        for update in self.engine.step() if self.engine else ():
            results.append((self._tickets[update.id], update.error or update))
            if update.is_last:
                del self._tickets[update.id]
        return results

    def _embed(self) -> Results:
        if not self._to_embed:
            return []
        ticket, rows = self._to_embed.popleft()
        try:
            return [(ticket, self._embeddings.compute(rows))]
        except Exception as error:  # such as a lack of memory, which needn't stop the server
            return [(ticket, error)]
