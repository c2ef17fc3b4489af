"""Running native code on a stranger's input, in a process that can fail or be killed alone.

A `Sandbox` starts one small process, without JAX, which builds a service object and then waits.
`Sandbox.fork` gives a copy of that process within milliseconds, and `Process.call` runs a method
of the service there. The kernel holds a copy to its CPU time and memory.

This bounds what the work may cost. It doesn't restrict what it may read or write.
"""

import os
import pickle
import resource
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, NamedTuple, NoReturn, TypeVar

from jaxmodels.errors import JaxModelsError

Service = TypeVar("Service")
Result = TypeVar("Result")

_SIZE_IN_PAGES = Path("/proc/self/statm")  # only Linux has it, or enforces a limit on memory


class OverBudget(Exception):
    """The process has ended: it ran out of time, memory or stack, or it was killed."""


class _Answer(NamedTuple):
    result: object
    refusal: JaxModelsError | None
    cpu_seconds: float


class Process(Generic[Service]):
    """One copy of a sandbox. One thread at a time may `call`, and any may `kill`."""

    def __init__(self, channel: Connection, lifeline: socket.socket, cpu_seconds: float) -> None:
        self._channel, self._lifeline = channel, lifeline
        self._in_call = threading.Lock()
        self.cpu_seconds = cpu_seconds  # that it has left. Unlike a clock's, load doesn't use them

    def call(self, method: Callable[..., Result], *arguments: object) -> Result:
        """`method(service, *arguments)`, which may raise a JaxModelsError."""
        if self.cpu_seconds <= 0:
            raise OverBudget
        with self._in_call:
            try:
                self._channel.send((method, arguments, self.cpu_seconds))
                answer = self._channel.recv()
            except (EOFError, OSError):
                self._channel.close()
                raise OverBudget from None
        self.cpu_seconds -= answer.cpu_seconds
        if answer.refusal is not None:
            raise answer.refusal
        return answer.result

    def kill(self) -> None:
        """Even in the middle of a call."""
        self._lifeline.close()
        if self._in_call.acquire(blocking=False):  # otherwise that call closes the channel
            self._channel.close()
            self._in_call.release()


class Sandbox(Generic[Service]):
    """`build` is pickled, and makes the service. A copy may allocate `memory` more bytes."""

    def __init__(self, build: Callable[[], Service], memory: int) -> None:
        self._setup = pickle.dumps((build, memory))
        self._start()

    def fork(self, cpu_seconds: float) -> Process[Service]:
        if self._parent.poll() is not None:  # as when the system was short of memory
            self.close()
            self._start()
        channel, far_channel = socket.socketpair()
        lifeline, far_lifeline = socket.socketpair()
        with far_channel, far_lifeline:
            socket.send_fds(self._control, [b"f"], [far_channel.fileno(), far_lifeline.fileno()])
        return Process(Connection(channel.detach()), lifeline, cpu_seconds)

    def close(self) -> None:
        """End it and all its copies. They also end if this process does, however that happens."""
        self._control.close()
        self._parent.wait()

    def _start(self) -> None:
        self._control, far_control = socket.socketpair()
        program = f"import {__name__} as sandbox; sandbox._fork_on_demand({far_control.fileno()})"
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OPENBLAS_NUM_THREADS": "1",  # a process with threads can't fork safely
        }
        with far_control:
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_control.fileno()],
                env=os.environ | variables,
                start_new_session=True,  # after Ctrl-C, accepted requests still need it
            )
        assert self._parent.stdin is not None
        with self._parent.stdin as stdin:
            stdin.write(self._setup)


def _fork_on_demand(control_descriptor: int) -> None:
    """The sandbox's own process. It kills a copy when the server closes that copy's lifeline."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all at once
    build, memory = pickle.load(sys.stdin.buffer)
    service = build()
    control = socket.socket(fileno=control_descriptor)
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    copies: dict[int, int] = {}  # process ids, by lifeline

    def end(lifeline: int) -> None:
        process_id = copies.pop(lifeline)
        os.kill(process_id, signal.SIGKILL)
        os.waitpid(process_id, 0)
        selector.unregister(lifeline)
        os.close(lifeline)

    try:
        while True:
            for key, _ in selector.select():
                if key.fileobj is not control:
                    end(key.fd)
                    continue
                message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
                if not message:
                    return
                channel, lifeline = descriptors
                if (process_id := os.fork()) == 0:
                    _answer_calls(service, Connection(channel), memory)
                os.close(channel)
                copies[lifeline] = process_id
                selector.register(lifeline, selectors.EVENT_READ)
    finally:
        for lifeline in list(copies):
            end(lifeline)


def _answer_calls(service: object, channel: Connection, memory: int) -> NoReturn:
    """A copy's whole life."""
    try:
        _limit_memory(memory)
        while True:
            method, arguments, cpu_seconds = channel.recv()
            start = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends a process
            try:
                result, refusal = method(service, *arguments), None
            except JaxModelsError as error:
                result, refusal = None, error
            signal.setitimer(signal.ITIMER_PROF, 0)
            channel.send(_Answer(result, refusal, time.process_time() - start))
    except (EOFError, ConnectionError, MemoryError):
        pass  # the server has let go of it, or reads the silence as OverBudget
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _limit_memory(extra_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts when it runs out
    if not _SIZE_IN_PAGES.exists():
        return
    limit = int(_SIZE_IN_PAGES.read_text().split()[0]) * resource.getpagesize() + extra_bytes
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or limit < inherited:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
