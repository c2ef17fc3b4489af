"""Running native code on a client's input, in a process that can fail or be killed alone.

A `Sandbox` starts one small process, without JAX, which builds a service object and then waits.
`Sandbox.fork` gives a child of that process within milliseconds, and `Process.call` runs a method
of the service there. The kernel holds a child to its CPU time and memory.

Each child has two sockets to the server. Calls and their answers go over its channel. Nothing is
sent on its lifeline: when the server closes that, or dies, the sandbox kills the child.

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


class _Call(NamedTuple):
    method: Callable[..., object]
    arguments: tuple[object, ...]
    cpu_seconds: float  # that it may take


class _Answer(NamedTuple):
    result: object
    refusal: JaxModelsError | None
    cpu_seconds: float  # that it took


class Process(Generic[Service]):
    """One child of a sandbox. One thread at a time may `call`, and any may `kill`."""

    def __init__(self, channel: Connection, lifeline: socket.socket, cpu_seconds: float) -> None:
        self._channel = channel
        self._lifeline = lifeline
        self._in_call = threading.Lock()
        self.cpu_seconds = cpu_seconds  # left. CPU time, so a busy machine doesn't use it up

    def call(self, method: Callable[..., Result], *arguments: object) -> Result:
        """`method(service, *arguments)`, which may raise a JaxModelsError."""
        if self.cpu_seconds <= 0:
            raise OverBudget
        with self._in_call:
            try:
                self._channel.send(_Call(method, arguments, self.cpu_seconds))
                answer = self._channel.recv()
            except (EOFError, OSError):
                self._channel.close()
                raise OverBudget from None
        self.cpu_seconds -= answer.cpu_seconds
        if answer.refusal is not None:
            raise answer.refusal
        return answer.result

    def kill(self) -> None:
        """End the process, even in the middle of a call."""
        self._lifeline.close()
        if self._in_call.acquire(blocking=False):  # otherwise that call closes the channel
            self._channel.close()
            self._in_call.release()


class Sandbox(Generic[Service]):
    """`build` is pickled, and makes the service. A child may allocate `memory_bytes` more."""

    def __init__(self, build: Callable[[], Service], memory_bytes: int) -> None:
        self._setup = pickle.dumps((build, memory_bytes))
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
        """End it and all its children. They also end if this process does, however that happens."""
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
    """The sandbox's main function. It returns when the server closes the control socket."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all at once
    build, memory_bytes = pickle.load(sys.stdin.buffer)
    service = build()
    control = socket.socket(fileno=control_descriptor)
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    children: dict[int, int] = {}  # process ids, by lifeline

    def start_child(channel: int, lifeline: int) -> None:
        process_id = os.fork()
        if process_id == 0:
            _answer_calls(service, Connection(channel), memory_bytes)
        os.close(channel)
        children[lifeline] = process_id
        selector.register(lifeline, selectors.EVENT_READ)

    def kill_child(lifeline: int) -> None:
        process_id = children.pop(lifeline)
        os.kill(process_id, signal.SIGKILL)
        os.waitpid(process_id, 0)
        selector.unregister(lifeline)
        os.close(lifeline)

    try:
        while True:
            for ready, _ in selector.select():
                if ready.fileobj is not control:  # a lifeline, which is ready only once closed
                    kill_child(ready.fd)
                    continue
                message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
                if not message:
                    return
                start_child(*descriptors)
    finally:
        for lifeline in list(children):
            kill_child(lifeline)


def _answer_calls(service: object, channel: Connection, memory_bytes: int) -> NoReturn:
    """A child's main loop."""
    try:
        _limit_memory(memory_bytes)
        while True:
            channel.send(_answer(service, channel.recv()))
    except (EOFError, ConnectionError, MemoryError):
        pass  # the server has let go of it, or reads the silence as OverBudget
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _answer(service: object, call: _Call) -> _Answer:
    result = None
    refusal = None
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, call.cpu_seconds)  # its signal ends the process
    try:
        result = call.method(service, *call.arguments)
    except JaxModelsError as error:
        refusal = error
    signal.setitimer(signal.ITIMER_PROF, 0)
    return _Answer(result, refusal, time.process_time() - start)


def _limit_memory(extra_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts when it runs out
    if not _SIZE_IN_PAGES.exists():
        return
    pages_in_use = int(_SIZE_IN_PAGES.read_text().split()[0])
    limit = pages_in_use * resource.getpagesize() + extra_bytes
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or limit < inherited:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
