"""Progress on standard error: a bar in a terminal or a notebook, or else a line now and then.

Wrap countable work in `progress_bar`, and other work that may compile in `showing_compilation`.
Both use the hub's tqdm, so they match its downloads and obey HF_HUB_DISABLE_PROGRESS_BARS.
"""

import io
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax.monitoring
from huggingface_hub.utils import are_progress_bars_disabled, tqdm

QUIET_SECONDS = 2.0  # work that ends sooner gets no line, and no notice that it compiles
SECONDS_BETWEEN_LINES = 30.0
_TICK_SECONDS = 0.5
_COMPILER_EVENTS = "/jax/core/compile/"  # tracing, lowering and compiling


class ProgressLines(tqdm):
    """For logs and pipes, where a bar that redraws itself would be one endless line."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._next_line_at = time.monotonic() + options.pop("delay", QUIET_SECONDS)
        self._has_printed = False
        # A width of 0 leaves out the bar. tqdm's own output only moves the cursor.
        options |= {"file": io.StringIO(), "ncols": 0, "disable": bool(options.get("disable"))}
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and time.monotonic() >= self._next_line_at:
            print(self, file=sys.stderr, flush=True)
            self._next_line_at = time.monotonic() + SECONDS_BETWEEN_LINES
            self._has_printed = True
        return False

    def close(self) -> None:
        if self._has_printed:
            self._next_line_at = 0  # so that the log says how the work ended
        super().close()


def bar_class() -> type[tqdm]:
    """A bar if standard error is a terminal or a notebook, and otherwise lines."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return tqdm if is_notebook or sys.stderr.isatty() else ProgressLines


@contextmanager
def progress_bar(
    description: str, total: int | None, enabled: bool, unit: str = "B", done: int = 0
) -> Iterator[tqdm]:
    """Count a block's work with the bar's `update`. What the block compiles shows too."""
    bar = bar_class()(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        disable=not enabled,
    )
    with bar, showing_compilation() if enabled else nullcontext():
        yield bar


def say_beside_bars(message: str) -> None:
    """Print a line on standard error without breaking a bar that is showing."""
    tqdm.write(message, file=sys.stderr)


@contextmanager
def showing_compilation(enabled: bool = True) -> Iterator[None]:
    """While the block waits for JAX's compiler, say so, with a clock that keeps running."""
    _listen_to_compiler()
    notice = _CompilationNotice() if enabled else None
    token = _current_notice.set(notice)
    try:
        yield
    finally:
        _current_notice.reset(token)
        if notice is not None:
            notice.close()


class _CompilationNotice:
    """The compiler blocks its caller, so a thread draws this. It runs only during compilation."""

    def __init__(self) -> None:
        self._open_phases = 0  # a count, since traces nest
        self._last_phase_end = 0.0
        self._is_closed = threading.Event()
        self._thread: threading.Thread | None = None

    def phase_began(self) -> None:
        self._open_phases += 1
        is_drawing = self._thread is not None and self._thread.is_alive()
        if not is_drawing and not are_progress_bars_disabled():
            self._thread = threading.Thread(target=self._draw, daemon=True)
            self._thread.start()

    def phase_ended(self) -> None:
        self._last_phase_end = time.monotonic()
        self._open_phases -= 1

    def close(self) -> None:
        """Take the notice off the screen, before the caller prints a result."""
        self._is_closed.set()
        if self._thread is not None:
            self._thread.join()

    def _draw(self) -> None:
        text = "Compiling [{elapsed}]"
        with bar_class()(bar_format=text, delay=QUIET_SECONDS, leave=False, miniters=0) as clock:
            while not self._is_closed.wait(_TICK_SECONDS) and self._is_compiling():
                clock.update(0)

    def _is_compiling(self) -> bool:
        """A short pause between two programs doesn't count."""
        return self._open_phases > 0 or time.monotonic() - self._last_phase_end < _TICK_SECONDS


_current_notice: ContextVar[_CompilationNotice | None] = ContextVar("notice", default=None)


@cache  # once in a process
def _listen_to_compiler() -> None:
    """JAX reports the start of a phase as a scalar, and its end as a duration."""

    def began(event: str, value: float, **details: str | int) -> None:
        notice = _current_notice.get()
        if notice is not None and event.startswith(_COMPILER_EVENTS):
            notice.phase_began()

    def ended(event: str, duration_secs: float, **details: str | int) -> None:
        notice = _current_notice.get()
        if notice is not None and event.startswith(_COMPILER_EVENTS):
            notice.phase_ended()

    jax.monitoring.register_scalar_listener(began)
    jax.monitoring.register_event_duration_secs_listener(ended)
