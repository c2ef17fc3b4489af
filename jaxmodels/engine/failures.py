"""Finding the request that made a shared step fail, so that it alone ends."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from jaxmodels.engine.sequence import Sequence
from jaxmodels.errors import JaxModelsError

_FIRST_TRIAL_TOKENS = 2  # one from a prefill, and one from a decode step


class NotFinite(JaxModelsError):
    """A request's activations or logits hold a NaN or an infinity."""

    def __init__(self) -> None:
        super().__init__(
            "The model's activations aren't finite. If it runs in float16 they have probably "
            "overflowed: load it in bfloat16 or float32. Otherwise, check its weights for NaN."
        )


@contextmanager
def on_error(handle: Callable[[Exception], None]) -> Iterator[None]:
    """Pass any error in the block to `handle`. Only Ctrl-C and an exit get through."""
    try:
        yield
    except Exception as error:
        handle(error)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as panic:  # Rust libraries, such as tokenizers, raise no Exception
        handle(RuntimeError(f"{type(panic).__name__}: {panic}"))


class Suspects:
    """The sequences that shared a step which failed.

    Any of them may be the cause, since a NaN spreads through a shared prefix and an exception
    names no row. So each in turn is tried alone, on an empty cache. One that fails there is at
    fault, and one that gains a few tokens is cleared.

    Perhaps none is at fault, as when only the whole batch is too much for the memory. Then they
    fail together again, so each trial of a sequence is twice as long as its last.
    """

    def __init__(self) -> None:
        self._lengths_to_reach: dict[Sequence, int] = {}  # in the order of their trials
        self._times_suspected: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    @property
    def on_trial(self) -> Sequence | None:
        return next(iter(self._lengths_to_reach), None)

    def add(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence in self._lengths_to_reach:
                continue
            times = self._times_suspected.get(sequence, 0)
            self._times_suspected[sequence] = times + 1
            self._lengths_to_reach[sequence] = len(sequence.tokens) + _FIRST_TRIAL_TOKENS * 2**times

    def end_trial(self, is_unfinished: Callable[[Sequence], bool]) -> bool:
        """If the one on trial is cleared or over, go on to the next. Returns whether it was."""
        tried = self.on_trial
        if tried is None:
            return False
        if is_unfinished(tried) and len(tried.rows[0].tokens) < self._lengths_to_reach[tried]:
            return False
        self._lengths_to_reach = {
            sequence: length
            for sequence, length in self._lengths_to_reach.items()
            if sequence is not tried and is_unfinished(sequence)
        }
        return True
