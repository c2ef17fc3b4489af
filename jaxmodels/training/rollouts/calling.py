"""Calling a user's rewards and tools, which may be async, and may raise."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable
from functools import cache, partial

from jaxmodels.kernels.exactness import as_exact_as_here


def outcomes(calls: Iterable[Callable[[], object]]) -> list[object]:
    """What each call returns, or the exception that it raises. Async ones run together."""
    results = [_outcome(call) for call in calls]
    waiting = {place: each for place, each in enumerate(results) if inspect.isawaitable(each)}
    if waiting:
        future = asyncio.run_coroutine_threadsafe(_gathered(waiting.values()), _event_loop())
        for place, result in zip(waiting, future.result(), strict=True):
            results[place] = result
    return results


def name_of(function: Callable[..., object]) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _outcome(call: Callable[[], object]) -> object:
    try:
        return call()
    except (Exception, SystemExit) as error:
        return _as_failure(error)


async def _awaited(awaitable: Awaitable[object]) -> object:
    try:
        return await awaitable
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return _as_failure(error)


def _as_failure(error: BaseException) -> Exception:
    """A tool that runs the model's code may meet `exit()`, which mustn't end the run."""
    return error if isinstance(error, Exception) else RuntimeError(f"It raised {error!r}")


async def _gathered(awaitables: Iterable[Awaitable[object]]) -> list[object]:
    return await asyncio.gather(*map(_awaited, awaitables))


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """On a thread, since a notebook's own is busy. It lasts, since a client keeps its first."""
    loop = asyncio.new_event_loop()
    run = as_exact_as_here(loop.run_forever)
    threading.Thread(target=run, name="jaxmodels rewards", daemon=True).start()
    return loop
