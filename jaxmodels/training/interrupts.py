"""Putting off an interrupt until the state can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_HANGUP = getattr(signal, "SIGHUP", None)  # Windows has none


@contextmanager
def deferring_interrupts(*, enabled: bool) -> Iterator[list[int]]:
    """Collect Ctrl-C, a scheduler's SIGTERM and a closed terminal's SIGHUP in a list.

    A second signal stops at once, unless it is SIGHUP: both the shell and the kernel send that.
    """
    received: list[int] = []

    def collect(number: int, frame: FrameType | None) -> None:
        if received and number != _HANGUP:
            raise KeyboardInterrupt
        received.append(number)

    previous_handlers = {}
    if enabled and threading.current_thread() is threading.main_thread():  # no other may set one
        previous_handlers = {number: signal.signal(number, collect) for number in _signals()}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _signals() -> list[int]:
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    # Under nohup a hangup is ignored, and it must stay so.
    if _HANGUP is not None and signal.getsignal(_HANGUP) != signal.SIG_IGN:
        numbers.append(_HANGUP)
    return numbers
