"""Whether a CPU may round the inputs of a quantized model's products to 8 bits."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

import jax

from jaxmodels.kernels.native.compiling import is_switched_on

P = ParamSpec("P")
T = TypeVar("T")

ROUNDING_SETTING = "JAXMODELS_ROUND_ACTIVATIONS"
_is_exact = jax.make_user_context(False)  # which `jit` caches by


def exact_activations() -> AbstractContextManager[object]:
    """Within this `with` block, a quantized model on a CPU doesn't round its activations.

    That is slower, but two passes over the same tokens then agree as closely as a float model's.
    It holds for the calling thread. Training, `jm.evaluate` and `jm.verify` always have it.
    """
    return _is_exact(True)


def may_round_activations() -> bool:
    return not _is_exact.value and is_switched_on(ROUNDING_SETTING)


def as_exact_as_here(function: Callable[P, T]) -> Callable[P, T]:
    """For another thread to call, which would know nothing of this one's `exact_activations`."""
    is_exact = _is_exact.value

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with _is_exact(is_exact):
            return function(*args, **kwargs)

    return call
