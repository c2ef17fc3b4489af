"""Dropout, and how a model's random key reaches each layer that draws from it.

No call passes a key down. `with_dropout_key` makes a copy of a model in which each `Keyed` module
holds its own, and everywhere else dropout is off. The draws are the same on every mesh, and however
a batch is cut into microbatches.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import JaxModelsError, is_number
from jaxmodels.sharding.layout import pad_to
from jaxmodels.sharding.parameters import copied, map_nodes

Key = jax.Array | None
T = TypeVar("T")


class Sampler(Protocol):
    """One of `jax.random`'s distributions."""

    def __call__(self, key: jax.Array, *, shape: Sequence[int]) -> jax.Array: ...


class Keyed:
    """A module that takes a random key of its own."""

    key: Key
    rows: jax.Array | None  # in a pipeline's microbatch, where its rows are in the whole batch

    def key_name(self, path: str) -> str:
        """What its key is derived from, which must be the same on every mesh."""
        return path


class Dropout(Keyed, nnx.Module):
    """Zeroes each value with probability `rate`, in training or when a call has a `dropout_key`.

    Make one for each use. Called twice in a pass, it drops the same values.
    """

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.key = nnx.data(None)
        self.rows = nnx.data(None)

    @property
    def is_on(self) -> bool:
        """Whether it has a key, and a rate above zero."""
        return self.key is not None and self.rate != 0

    def __call__(self, x: jax.Array) -> jax.Array:
        """Padding must be at the end of the first two axes, or the mesh changes the draws."""
        return dropout(x, self.rate, self.key, rows=self.rows)


def with_dropout_key(module: T, key: Key, rows: jax.Array | None = None) -> T:
    """A copy of `module` in which each dropout has its own key. With None, `module` itself."""
    if key is None:
        return module

    def with_key(path: str, keyed: Keyed) -> Keyed:
        keyed = copied(keyed)
        keyed.key = nnx.data(named_key(key, keyed.key_name(path)))
        keyed.rows = nnx.data(rows)
        return keyed

    return map_nodes(with_key, module, Keyed)


def named_key(key: jax.Array, name: str) -> jax.Array:
    """A key that depends on `key` and `name`, and is the same in every process."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def dropout(
    x: jax.Array,
    rate: float,
    key: Key,
    shape: Sequence[int] | None = None,
    rows: jax.Array | None = None,
) -> jax.Array:
    """Zero each value with probability `rate`. `shape` is that of `x` without its padding."""
    if key is None or rate == 0:
        return x
    require_rate("A dropout rate", rate)
    is_kept = draws(partial(jax.random.bernoulli, p=1 - rate), key, shape or x.shape, rows)

    # Checkpointed, so that the backward pass keeps the mask and not also a tensor of zeros.
    @partial(jax.checkpoint, prevent_cse=False)
    def drop(is_kept: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(is_kept, x / (1 - rate), 0)

    return drop(pad_to(is_kept, x.shape), x)


def draws(
    sample: Sampler, key: jax.Array, shape: Sequence[int], rows: jax.Array | None
) -> jax.Array:
    """With a key for each token of each row, so that no way of cutting a batch changes them.

    `rows` has the number of each row in the whole batch, if these are only some of them.
    """
    keyed_axes = min(2, len(shape) - 1)

    def draw_from(axis: int, key: jax.Array, numbers: jax.Array | None = None) -> jax.Array:
        if axis >= keyed_axes:
            return sample(key, shape=shape[axis:])
        if numbers is None:
            numbers = jnp.arange(shape[axis])
        return jax.vmap(lambda n: draw_from(axis + 1, jax.random.fold_in(key, n)))(numbers)

    if rows is None:
        return draw_from(0, key)
    if len(shape) >= 2 and len(rows) == shape[0]:
        return draw_from(0, key, rows)
    # The first axis isn't one of rows, so all that we can do is give each microbatch its own draws.
    return draw_from(0, jax.random.fold_in(key, rows[0]))


def require_rate(name: str, rate: object) -> None:
    """Refuse a `rate` that isn't a probability below 1."""
    if not (is_number(rate, 0, 1) and rate != 1):
        raise JaxModelsError(f"{name} must be from 0 to below 1, not {rate!r}.")
