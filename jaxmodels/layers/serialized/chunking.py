"""Cutting an axis into pieces, without moving anything between devices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmodels.errors import JaxModelsError, require_int

Carry = TypeVar("Carry")
Result = TypeVar("Result")


class Span(NamedTuple):
    """Where a piece lies within each device's shard of the axis."""

    start: int
    length: int


class Step(NamedTuple):
    """What one step of `Chunking.scan` works on."""

    start: jax.Array
    # Every step takes as many indices as the longest piece has. Past the end of a shorter piece
    # they belong to the next one, and this is false.
    in_piece: jax.Array
    pieces: list[jax.Array]  # one of each array


@dataclass(frozen=True)
class Chunking:
    """An axis of true length `size` in `factor` pieces, whose lengths differ by at most one.

    Where the axis is split over `shards` devices, each cuts its own shard, and a piece has one
    part from each. So a piece is split like the whole, and has its padding at its end too.
    """

    size: int
    shards: int
    factor: int

    def __post_init__(self) -> None:
        require_int("factor", self.factor, 1)
        if self.factor > self.shard_size:
            where = f" on each of {self.shards} devices" if self.shards > 1 else ""
            raise JaxModelsError(
                f"factor is {self.factor}, but the axis to cut has a length of "
                f"{self.shard_size}{where}."
            )

    @property
    def shard_size(self) -> int:
        return math.ceil(self.size / self.shards)

    @property
    def longest(self) -> int:
        """The length of the longest piece, within a shard."""
        return math.ceil(self.shard_size / self.factor)

    @property
    def spans(self) -> list[Span]:
        edges = [index * self.shard_size // self.factor for index in range(self.factor + 1)]
        return [Span(start, end - start) for start, end in pairwise(edges)]

    def members(self, start: int, length: int) -> np.ndarray:
        """The indices that a piece holds, padding included."""
        shard_starts = self.shard_size * np.arange(self.shards)
        return (shard_starts[:, None] + start + np.arange(length)).ravel()

    def true_members(self, span: Span) -> np.ndarray:
        """The same, without padding."""
        members = self.members(*span)
        return members[members < self.size]

    def take(self, x: jax.Array, axis: int, start: ArrayLike, length: int) -> jax.Array:
        piece = jax.lax.dynamic_slice_in_dim(self._by_shard(x, axis), start, length, axis + 1)
        return jax.lax.collapse(piece, axis, axis + 2)

    def put(self, x: jax.Array, piece: jax.Array, axis: int, start: ArrayLike) -> jax.Array:
        whole, update = self._by_shard(x, axis), self._by_shard(piece, axis)
        return jax.lax.dynamic_update_slice_in_dim(whole, update, start, axis + 1).reshape(x.shape)

    def join(self, pieces: Sequence[jax.Array], axis: int) -> jax.Array:
        whole = jnp.concatenate([self._by_shard(piece, axis) for piece in pieces], axis + 1)
        return jax.lax.collapse(whole, axis, axis + 2)

    def scan(
        self,
        function: Callable[[Carry, Step], tuple[Carry, Result]],
        carry: Carry,
        arrays: Sequence[jax.Array],
        axes: Sequence[int],
    ) -> tuple[Carry, Result]:
        """`jax.lax.scan` over the pieces of `arrays`, each of which is cut along one of `axes`.

        The backward pass runs each step again, and so keeps nothing from it.
        """
        starts, lengths = np.array(self.spans, np.int32).T
        in_pieces = np.tile(np.arange(self.longest) < lengths[:, None], self.shards)

        # The whole arrays are carried only so that their gradients are, and can grow in place.
        @partial(jax.checkpoint, prevent_cse=False)
        def body(
            state: tuple[Carry, list[jax.Array]], inputs: tuple[jax.Array, jax.Array]
        ) -> tuple[tuple[Carry, list[jax.Array]], Result]:
            carry, wholes = state
            start, in_piece = inputs
            pieces, new_wholes = [], []
            for array, whole, axis in zip(arrays, wholes, axes, strict=True):
                piece = self.take(jax.lax.stop_gradient(array), axis, start, self.longest)
                whole, piece = _collect_gradient(self, axis, whole, piece, start)
                new_wholes.append(whole)
                pieces.append(piece)
            carry, result = function(carry, Step(start, in_piece, pieces))
            return (carry, new_wholes), result

        (carry, _), results = jax.lax.scan(body, (carry, list(arrays)), (starts, in_pieces))
        return carry, results

    def _by_shard(self, x: jax.Array, axis: int) -> jax.Array:
        """`x` with two axes in place of `axis`: which shard, and where within it."""
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        return x.reshape(*before, self.shards, length // self.shards, *after)


WholeAndPiece = tuple[jax.Array, jax.Array]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _collect_gradient(
    cut: Chunking, axis: int, whole: jax.Array, piece: jax.Array, start: jax.Array
) -> WholeAndPiece:
    """Changes nothing, but adds the gradient of `piece` to that of `whole` in place.

    The gradient of a plain slice is as large as the whole, and each step would make one.
    """
    return whole, piece


def _forward(
    cut: Chunking, axis: int, whole: jax.Array, piece: jax.Array, start: jax.Array
) -> tuple[WholeAndPiece, jax.Array]:
    return (whole, piece), start


def _backward(
    cut: Chunking, axis: int, start: jax.Array, gradients: WholeAndPiece
) -> tuple[jax.Array, None, None]:
    whole, piece = gradients
    total = cut.take(whole, axis, start, cut.longest) + piece
    return cut.put(whole, total, axis, start), None, None


_collect_gradient.defvjp(_forward, _backward)
