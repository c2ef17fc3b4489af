"""Cutting an axis into pieces, without moving anything between devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import JaxModelsError, require_int


@dataclass(frozen=True)
class Chunking:
    """An axis of true length `size` in `factor` pieces, whose lengths differ by at most one.

    Where the axis is split over `shards` devices, each cuts its own share, and a piece is one
    part from each. So a piece is split like the whole, and has its padding at its end too.
    """

    size: int
    shards: int
    factor: int

    def __post_init__(self) -> None:
        require_int("factor", self.factor, 1)
        if self.factor > self.share:
            where = f" on each of {self.shards} devices" if self.shards > 1 else ""
            raise JaxModelsError(
                f"factor is {self.factor}, but the axis to cut has a length of {self.share}{where}."
            )

    @property
    def share(self) -> int:
        return -(-self.size // self.shards)

    @property
    def longest(self) -> int:
        return -(-self.share // self.factor)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The start and the length of each piece, within a share."""
        edges = [index * self.share // self.factor for index in range(self.factor + 1)]
        return [(edges[i], edges[i + 1] - edges[i]) for i in range(self.factor)]

    def members(self, start: int, length: int) -> np.ndarray:
        """The indices that a piece holds, padding included."""
        return (self.share * np.arange(self.shards)[:, None] + start + np.arange(length)).ravel()

    def take(self, x: jax.Array, axis: int, start: Any, length: int) -> jax.Array:
        piece = jax.lax.dynamic_slice_in_dim(self._by_share(x, axis), start, length, axis + 1)
        return jax.lax.collapse(piece, axis, axis + 2)

    def put(self, x: jax.Array, piece: jax.Array, axis: int, start: Any) -> jax.Array:
        shares = self._by_share(x, axis), self._by_share(piece, axis)
        return jax.lax.dynamic_update_slice_in_dim(*shares, start, axis + 1).reshape(x.shape)

    def join(self, pieces: Sequence[jax.Array], axis: int) -> jax.Array:
        whole = jnp.concatenate([self._by_share(piece, axis) for piece in pieces], axis + 1)
        return jax.lax.collapse(whole, axis, axis + 2)

    def scan(
        self, step: Callable, carry: Any, arrays: Sequence[jax.Array], axes: Sequence[int]
    ) -> tuple[Any, Any]:
        """`jax.lax.scan` of `step(carry, start, own, *pieces)`, with a piece of each array.

        All pieces are `longest` long, so one may overlap the next: `own` is false there. The
        backward pass runs each step again, and so keeps nothing from it.
        """
        starts, lengths = np.array(self.spans, np.int32).T
        owns = np.tile(np.arange(self.longest) < lengths[:, None], self.shards)

        @partial(jax.checkpoint, prevent_cse=False)
        def body(state: tuple, each: tuple) -> tuple:
            (carry, wholes), (start, own) = state, each
            pieces, wholes = [], list(wholes)
            for i, (array, axis) in enumerate(zip(arrays, axes, strict=True)):
                piece = self.take(jax.lax.stop_gradient(array), axis, start, self.longest)
                wholes[i], piece = _collect_gradient(self, axis, wholes[i], piece, start)
                pieces.append(piece)
            carry, result = step(carry, start, own, *pieces)
            return (carry, wholes), result

        (carry, _), results = jax.lax.scan(body, (carry, list(arrays)), (starts, owns))
        return carry, results

    def _by_share(self, x: jax.Array, axis: int) -> jax.Array:
        shape = x.shape
        return x.reshape(*shape[:axis], self.shards, shape[axis] // self.shards, *shape[axis + 1 :])


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _collect_gradient(cut: Chunking, axis: int, whole: Any, piece: Any, start: Any) -> tuple:
    """Changes nothing, but adds the gradient of `piece` to that of `whole` in place.

    The gradient of a plain slice is as large as the whole, and each step would make one.
    """
    return whole, piece


def _add_in_place(cut: Chunking, axis: int, start: Any, gradients: tuple) -> tuple:
    whole, piece = gradients
    return (
        cut.put(whole, cut.take(whole, axis, start, cut.longest) + piece, axis, start),
        None,
        None,
    )


_collect_gradient.defvjp(
    lambda cut, axis, whole, piece, start: ((whole, piece), start), _add_in_place
)
