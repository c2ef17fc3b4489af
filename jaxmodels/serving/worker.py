"""The one thread that uses the devices.

`Worker.run` loops: take the commands that have arrived, step the engine, encode one batch, and
deliver the results. Each piece of work has a ticket, by which its results are routed back. Over
several hosts, the first broadcasts its commands, so that all of them run the same programs.
"""

import pickle
import queue
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxmodels.engine.adapters import OfferedAdapter
from jaxmodels.engine.completion import Update
from jaxmodels.engine.engine import Engine, submit
from jaxmodels.engine.failures import on_error
from jaxmodels.engine.requests import Request
from jaxmodels.serving.encoder_route import EncoderRoute, Tokenized
from jaxmodels.sharding.hosts import from_first_host

_HEARTBEAT_SECONDS = 1.0  # other hosts wait in a collective, which would time out
_STEPS_PER_BROADCAST = 4  # a broadcast waits for the devices, which then fall idle


@dataclass(frozen=True)
class Generate:
    ticket: int
    request: Request


@dataclass(frozen=True)
class Encode:
    ticket: int
    rows: list[Tokenized]


@dataclass(frozen=True)
class ChangeAdapter:
    ticket: int
    name: str
    adapter: OfferedAdapter | None  # None to remove it


@dataclass(frozen=True)
class Cancel:
    ticket: int


@dataclass(frozen=True)
class Stop:
    pass


Work = Generate | Encode | ChangeAdapter
Command = Work | Cancel | Stop


class Result(NamedTuple):
    ticket: int
    value: Update | list[np.ndarray] | Exception | None  # of `Generate`, of `Encode`, or of any


Deliver = Callable[[list[Result]], None]


class Worker:
    """`engine` is None for a model that doesn't generate, which is never sent `Generate`."""

    def __init__(self, engine: Engine | None, encoder: EncoderRoute | None, hosts: int) -> None:
        self._is_only_host = hosts == 1
        self._generation = None if engine is None else _Generation(engine, self._is_only_host)
        self._encoder = encoder
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._to_encode: deque[Encode] = deque()

    def send(self, command: Command) -> None:
        """Any thread of the first host may call this."""
        self._commands.put(command)

    def run(self, deliver: Deliver, *, is_first_host: bool = True) -> None:
        """Work until `Stop` is sent."""
        steps_per_round = 1 if self._is_only_host else _STEPS_PER_BROADCAST
        while True:
            for command in self._next_commands(is_first_host):
                if isinstance(command, Stop):
                    return
                self._obey(command, deliver)
            for _ in range(steps_per_round):
                results = [] if self._generation is None else self._generation.step()
                results += self._encode_one_batch()
                if results:
                    deliver(results)

    def _next_commands(self, is_first_host: bool) -> list[Command]:
        if not is_first_host:
            broadcast = from_first_host(b"")
            return pickle.loads(broadcast) if broadcast else []
        commands = self._drain_queue()
        if not self._is_only_host:
            from_first_host(pickle.dumps(commands) if commands else b"")
        return commands

    def _drain_queue(self) -> list[Command]:
        """With no work in hand, this waits for a command, or until the next heartbeat."""
        is_generating = self._generation is not None and self._generation.is_busy
        is_idle = not is_generating and not self._to_encode
        commands = []
        with suppress(queue.Empty):
            commands.append(self._commands.get(block=is_idle, timeout=_HEARTBEAT_SECONDS))
            while True:
                commands.append(self._commands.get_nowait())
        return commands

    def _obey(self, command: Work | Cancel, deliver: Deliver) -> None:
        match command:
            case Generate(ticket, request):
                assert self._generation is not None
                with on_error(lambda error: deliver([Result(ticket, error)])):
                    self._generation.add(ticket, request)
            case ChangeAdapter(ticket, name, adapter):
                assert self._generation is not None
                with on_error(lambda error: deliver([Result(ticket, error)])):
                    self._generation.change_adapter(name, adapter)
                    deliver([Result(ticket, None)])
            case Encode():
                self._to_encode.append(command)
            case Cancel(ticket):
                self._to_encode = deque(job for job in self._to_encode if job.ticket != ticket)
                if self._generation is not None:
                    self._generation.cancel(ticket)

    def _encode_one_batch(self) -> list[Result]:
        if not self._to_encode:
            return []
        job = self._to_encode.popleft()
        results: list[Result] = []
        with on_error(lambda error: results.append(Result(job.ticket, error))):
            assert self._encoder is not None
            results.append(Result(job.ticket, self._encoder.compute(job.rows)))
        return results


class _Generation:
    """The engine, with its requests known by their tickets."""

    def __init__(self, engine: Engine, is_only_host: bool) -> None:
        self._engine = engine
        self._is_only_host = is_only_host
        self._tickets: dict[int, int] = {}  # by the engine's id for the request

    @property
    def is_busy(self) -> bool:
        return bool(self._tickets)

    def add(self, ticket: int, request: Request) -> None:
        self._tickets[submit(self._engine, request)] = ticket

    def change_adapter(self, name: str, adapter: OfferedAdapter | None) -> None:
        if adapter is None:
            self._engine.remove_adapter(name)
            self._engine.compile()
            return
        self._engine.add_adapter(name, adapter)
        try:
            self._engine.compile()
        except Exception:  # as when it doesn't fit. Every other request would compute it too
            self.change_adapter(name, None)
            raise

    def cancel(self, ticket: int) -> None:
        for request_id in [id for id in self._tickets if self._tickets[id] == ticket]:
            self._engine.cancel(request_id)
            del self._tickets[request_id]

    def step(self) -> list[Result]:
        results: list[Result] = []
        with on_error(lambda error: results.extend(self._abandon_all(error))):
            for update in self._engine.step():
                results.append(Result(self._tickets[update.id], update.error or update))
                if update.is_last:
                    del self._tickets[update.id]
        return results

    def _abandon_all(self, error: Exception) -> list[Result]:
        """The engine ends a request that is at fault by itself, so this is the engine's fault."""
        if not self._is_only_host:  # the others may have gone on, and would never be in step again
            raise error
        abandoned = self._tickets
        self._tickets = {}
        for request_id in abandoned:
            self._engine.cancel(request_id)
        # This runs every program, so it raises, and stops the server, if the devices are lost.
        self._engine.compile()
        failure = RuntimeError("A step of the engine failed.")
        failure.__cause__ = error
        return [Result(ticket, failure) for ticket in abandoned.values()]
