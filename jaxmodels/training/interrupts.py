"""Putting off an interrupt until the state can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferring_interrupts(enabled: bool) -> Iterator[list[int]]:
    """Collect Ctrl-C and a scheduler's SIGTERM in a list. A second one stops at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    can = enabled and threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if can
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
