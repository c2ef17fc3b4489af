"""Activations whose sequence is split: by `cp` everywhere, and by `tp` between sublayers.

The second is sequence parallelism (Korthikanti et al., 2022). A sequence that doesn't divide, such
as a decode step's, stays whole.
"""

import math
from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from jaxmodels.sharding.layout import Layout, Name


def sequence_name(layout: Layout, length: int, *, residual: bool = False) -> Name:
    """What splits a sequence of this length, within a sublayer or in the residual stream."""
    name = layout.if_even("residual", length) if residual else None
    if name is None:
        name = layout.if_even("sequence", length)
    return name if layout.shards(name) > 1 else None


def sequence_multiple(layout: Layout) -> int:
    """A length that every split divides. Attention cuts each shard of `cp` in two."""
    cp = layout.shards("sequence")
    return math.lcm(layout.shards("residual"), 2 * cp if cp > 1 else 1)


def residual_axes(layout: Layout, length: int) -> tuple[str, ...]:
    """The mesh axes that split a sequence of this length only in the residual stream."""
    if sequence_name(layout, length, residual=True) != "residual":
        return ()
    return layout.mesh_axes("residual")[len(layout.mesh_axes("sequence")) :]


def constrain_stream(layout: Layout, x: Float[Array, "batch seq embed"]) -> jax.Array:
    """Pin `x` to the sharding of the residual stream."""
    return layout.constrain(x, "batch", sequence_name(layout, x.shape[1], residual=True))


def sum_into_stream(
    layout: Layout, partial_sums: Float[Array, "shards batch seq embed"], spread: tuple[str, ...]
) -> Float[Array, "batch seq embed"]:
    """Add up the terms on the mesh axes `spread`: by an all-reduce, or else a reduce-scatter."""
    batch, seq = partial_sums.shape[1:3]
    if not spread or spread != residual_axes(layout, seq):
        # Not Array.sum, which would widen 16-bit terms before they are sent.
        return constrain_stream(layout, jax.lax.reduce_sum(partial_sums, (0,)))

    def scatter(term: jax.Array) -> jax.Array:
        return jax.lax.psum_scatter(term[0], spread, scatter_dimension=1, tiled=True)

    rows = layout.if_even("batch", batch)
    inputs, output = [("mlp", rows, "sequence")], (rows, "residual")
    return layout.on_each_device(scatter, inputs, output, check_vma=True)(partial_sums)


def to_rows(layout: Layout, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Flatten the leading axes `shape`, in an order that leaves each token on its device."""
    trailing = x.shape[len(shape) :]
    if grid := _token_grid(layout, shape):
        x = x.reshape(*grid, *trailing).swapaxes(1, 2)
    return x.reshape(math.prod(shape), *trailing)


def from_rows(layout: Layout, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `to_rows`, for one value in each row."""
    if grid := _token_grid(layout, shape):
        x = x.reshape(grid.replicas, grid.shards, grid.rows, grid.tokens).swapaxes(1, 2)
    return x.reshape(shape)


class _TokenGrid(NamedTuple):
    """(batch, seq), with each axis as its devices and what one of them has."""

    replicas: int
    rows: int
    shards: int
    tokens: int


def _token_grid(layout: Layout, shape: tuple[int, ...]) -> _TokenGrid | None:
    """None unless `shape` is (batch, seq) and its sequence is split."""
    if len(shape) != 2 or not sequence_name(layout, shape[1]):
        return None
    batch, seq = shape
    replicas, shards = layout.shards(layout.if_even("batch", batch)), layout.shards("sequence")
    return _TokenGrid(replicas, batch // replicas, shards, seq // shards)
