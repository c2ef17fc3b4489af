"""What a run tells its user: messages on standard error, records of metrics, and memory advice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import jax

from jaxmodels.errors import JaxModelsError
from jaxmodels.progress import say_beside_bars

Record = dict[str, float]  # the metrics of one step or one evaluation, with its "step"


@dataclass(frozen=True)
class Reporter:
    """The arguments `progress` and `callback` of `jm.finetune`."""

    progress: bool
    callback: Callable[[Record], object] | None = None

    def __post_init__(self) -> None:
        if self.callback is not None and not callable(self.callback):
            raise JaxModelsError(
                f"callback must be a function of one record, not {self.callback!r:.60}."
            )

    def say(self, message: str) -> None:
        if self.progress:
            with suppress(OSError):  # after a hangup there is no terminal, but a state to save
                say_beside_bars(message)

    def report(self, record: Record) -> None:
        if self.callback is not None and jax.process_index() == 0:
            self.callback(dict(record))


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn running out of memory, on the host or on a device, into advice."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        text = str(error).lower()
        if isinstance(error, MemoryError) or "resource_exhausted" in text or "of memory" in text:
            raise JaxModelsError(
                f"Out of memory. {advice}. `jaxmodels plan` shows what fits."
            ) from error
        raise
