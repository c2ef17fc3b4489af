"""Sandboxed processes, whose services here are plain numbers and ranges."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil
import pytest

from jaxmodels.errors import JaxModelsError, require_seed
from jaxmodels.serving.sandbox import OverBudget, Sandbox

MEMORY = 64 * 2**20


@pytest.fixture
def endless():
    """`sum` of its service never returns to the interpreter, like a native library's loop."""
    with closing(Sandbox(partial(range, 10**15), MEMORY)) as sandbox:
        yield sandbox


def call_once(sandbox, method, cpu_seconds=10):
    process = sandbox.fork(cpu_seconds)
    try:
        return process.call(method)
    finally:
        process.kill()


def test_a_copy_that_runs_out_of_time_ends_alone(endless):
    with pytest.raises(OverBudget):
        call_once(endless, sum, cpu_seconds=0.05)
    assert call_once(endless, len) == 10**15


def test_a_refusal_comes_back_as_it_was_raised(endless):
    with pytest.raises(JaxModelsError, match="seed must be a whole number"):
        call_once(endless, require_seed)


def test_killing_a_copy_ends_its_call(endless):
    process = endless.fork(cpu_seconds=3600)
    process.call(len)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(process.call, sum)
        process.kill()
        assert isinstance(call.exception(timeout=60), OverBudget)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_copy_cannot_take_more_than_its_memory():
    with closing(Sandbox(partial(int, 2 * MEMORY), MEMORY)) as sandbox, pytest.raises(OverBudget):
        call_once(sandbox, bytearray)


def test_a_sandbox_that_was_killed_starts_again(endless):
    call_once(endless, len)
    psutil.Process(endless._parent.pid).kill()
    endless._parent.wait()
    assert call_once(endless, len) == 10**15
