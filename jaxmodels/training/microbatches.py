"""Splitting a batch into the microbatches whose gradients are accumulated.

A *filler* row is one that was added to make shapes divide, or that has no token. Each microbatch
comes with a row mask, which is false for those.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.data.padding import padding_value
from jaxmodels.modeling.tasks import Batch
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.layout import Layout, pad_to


class Microbatches(NamedTuple):
    """Microbatches of one shape, stacked along a first axis. A scan takes them one at a time."""

    batch: dict[str, jax.Array]
    row_mask: jax.Array


def split_with_filler(batch: Batch, layout: Layout, count: int) -> list[Microbatches]:
    """`count` of one shape, with filler rows added so that each divides over the devices."""
    rows = len(_main_input(batch))
    filler_rows = -rows % (count * layout.shards("batch"))

    def split(name: str, array: jax.Array) -> jax.Array:
        row_shape = array.shape[1:]
        filler = jnp.full((filler_rows, *row_shape), padding_value(name, array.dtype), array.dtype)
        filled = jnp.concatenate([jnp.broadcast_to(array, (rows, *row_shape)), filler])
        return layout.constrain(_dealt(filled, count), None, "batch")

    arrays = {name: split(name, array) for name, array in batch.items()}
    return [Microbatches(arrays, split("row_mask", jnp.asarray(_row_mask(batch))))]


def split_without_filler(batch: Batch, layout: Layout, count: int) -> list[Microbatches]:
    """Up to `count`, of up to two shapes: those that have one row more, and then the rest."""
    rows = len(_main_input(batch))
    size, longer_count = divmod(rows, count)

    def take(microbatches: slice, length: int) -> Microbatches:
        def split(array: jax.Array) -> jax.Array:
            array = jnp.broadcast_to(array, (rows, *array.shape[1:]))
            dealt = _dealt(pad_to(array, [rows + -rows % count]), count)
            return layout.constrain(dealt[microbatches, :length], None, "batch")

        return jax.tree.map(split, Microbatches(dict(batch), jnp.asarray(_row_mask(batch))))

    groups = []
    if longer_count:
        groups.append(take(slice(0, longer_count), size + 1))
    if size:
        groups.append(take(slice(longer_count, count), size))
    return groups


def without_blank_rows(batch: Batch) -> Batch:
    """Within a user's jit the shapes are fixed, so there such rows stay, and only get no weight."""
    if any(isinstance(array, jax.core.Tracer) for array in batch.values()):
        return batch
    marks = {name: batch[name] for name in batch.keys() & {"attention_mask", "position_ids"}}
    row_mask = _row_mask({**batch, **to_host(marks)})
    if row_mask.all() or not row_mask.any():
        return batch
    return {
        name: np.broadcast_to(array, (len(row_mask), *array.shape[1:]))[row_mask]
        for name, array in to_host(batch).items()
    }


def _main_input(batch: Batch) -> jax.Array:
    return batch["input_ids"] if "input_ids" in batch else batch["input_features"]


def _row_mask(batch: Batch) -> jax.Array | np.ndarray:
    """A blank row has no token in its attention mask, or if it is packed, no position above 0."""
    rows, length = _main_input(batch).shape[:2]
    all_rows = np.ones(rows, bool)
    marks = batch.get("attention_mask", batch.get("position_ids"))
    if marks is None or marks.ndim != 2 or length == 1:
        return all_rows
    return marks.any(axis=1) & all_rows  # one row of positions may stand for all


def _dealt(array: jax.Array, count: int) -> jax.Array:
    """Rows are dealt out like cards, so that they stay on the devices that they came on."""
    return array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)
