"""Work whose amount is known only on the device, such as reading the filled part of a cache.

A CPU or a TPU runs a loop of any length by itself. A GPU can't: after each turn, the host has to
read the condition back. So there the work is compiled for a few fixed sizes, and one branch takes
the smallest that is enough.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Int

T = TypeVar("T")
Step = Callable[[jax.Array, T], T]  # from an index and a state to the next state
_MOST_SIZES = 5  # each is compiled, in every layer


class Count(NamedTuple):
    """How many pieces of work there are, with what is known of that before the program runs."""

    needed: Int[Array, ""]
    usual: int  # compiling for fewer wouldn't pay
    most: int

    @property
    def sizes(self) -> list[int]:
        """From `usual` to `most`, doubling, or in longer strides if that would give too many."""
        ratio = self.most / self.usual
        doublings = math.floor(math.log2(ratio) + 0.5)
        strides = min(doublings, _MOST_SIZES - 1)
        smaller = [round(self.usual * ratio ** (stride / strides)) for stride in range(strides)]
        return [*smaller, self.most]


class Loop(Protocol):
    """Applies `step(index, state)` for each piece. A step past the last must change nothing.

    `start()` makes the first state. If that were made outside a branch, the branch would copy it.
    """

    def __call__(self, count: Count, step: Step[T], start: Callable[[], T]) -> T: ...


def exact_loop(count: Count, step: Step[T], start: Callable[[], T]) -> T:
    """A `Loop` that takes as many turns as are needed."""
    return jax.lax.fori_loop(0, count.needed, step, start())


def padded_loop(count: Count, step: Step[T], start: Callable[[], T]) -> T:
    """A `Loop` whose length the compiler knows."""
    return with_enough_room(count, lambda turns: jax.lax.fori_loop(0, turns, step, start()))


def with_enough_room(count: Count, compute: Callable[[int], T]) -> T:
    """`compute(size)`, for the smallest of `count.sizes` that is at least what is needed."""
    too_small = (_largest_under_vmap(count.needed) > jnp.array(count.sizes)).sum()
    return jax.lax.switch(too_small, [partial(compute, size) for size in count.sizes])


@custom_vmap
def _largest_under_vmap(needed: jax.Array) -> jax.Array:
    """A pipeline maps over its stages, and a `switch` with a mapped index runs every branch."""
    return needed


@_largest_under_vmap.def_vmap
def _largest_of_all(size: int, is_mapped: list[bool], needed: jax.Array) -> tuple[jax.Array, bool]:
    return _largest_under_vmap(needed.max()), False
