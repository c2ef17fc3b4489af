"""Progress is a bar in a terminal and lines elsewhere, and it shows while programs compile."""

import io
import sys
import threading

import jax
import pytest

from jaxmodels import progress

pytestmark = pytest.mark.wheel  # the notice depends on the names of JAX's events


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.says_compiling = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "Compiling" in text:
            self.says_compiling.set()
        return super().write(text)


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.setattr(
        sys.modules[progress.tqdm.__module__], "HF_HUB_DISABLE_PROGRESS_BARS", False
    )

    def install(is_terminal, quiet_seconds=0.001):
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
        monkeypatch.setattr(sys, "stderr", Screen(is_terminal))
        return sys.stderr

    return install


def count_to_a_hundred(enabled=True):
    with progress.progress_bar("Counting", 100, enabled, " sheep") as bar:
        for _ in range(100):
            bar.update()
            bar.refresh()


def test_a_log_gets_a_line_now_and_then_and_one_at_the_end(screen):
    log = screen(is_terminal=False, quiet_seconds=0)
    count_to_a_hundred()
    first, last = log.getvalue().splitlines()
    assert first.startswith("Counting:   0% 0/100")
    assert last.startswith("Counting: 100% 100/100")
    assert "\r" not in log.getvalue()


@pytest.mark.parametrize(("quiet_seconds", "enabled"), [(3600, True), (0, False)])
def test_a_log_gets_nothing_of_short_or_silenced_work(screen, quiet_seconds, enabled):
    log = screen(is_terminal=False, quiet_seconds=quiet_seconds)
    count_to_a_hundred(enabled)
    assert log.getvalue() == ""


def test_a_terminal_gets_a_bar(screen):
    terminal = screen(is_terminal=True)
    count_to_a_hundred()
    assert "\rCounting: 100%|" in terminal.getvalue()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_notice_shows_while_the_compiler_is_still_at_work(screen, is_terminal):
    shown, threads = screen(is_terminal), threading.active_count()

    def slow_to_trace(x):
        assert shown.says_compiling.wait(60)
        return x

    with progress.showing_compilation():
        jax.jit(slow_to_trace).lower(1.0)
    assert threading.active_count() <= threads + 1  # tqdm keeps one of its own
    assert shown.getvalue().endswith("\r" if is_terminal else "]\n")
