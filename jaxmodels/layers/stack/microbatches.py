"""How a pipeline cuts a batch into the microbatches that follow one another through its stages.

`microbatches_for` chooses between `RowGroups` and `TokenSpans`, which have the same methods.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmodels.kernels.attention import FEW_QUERIES
from jaxmodels.layers.context import Context
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.tokens import sequence_multiple

_MICROBATCHES_PER_STAGE = 4  # stages then idle for under a fifth of the time


def microbatch_count(rows_per_device: int, stages: int) -> int:
    """Into how many groups of rows a batch is cut."""
    size = -(-rows_per_device // (_MICROBATCHES_PER_STAGE * stages))
    return -(-rows_per_device // size)


def chunk_count(seq: int, stages: int, multiple: int = 1) -> int:
    """Into how many spans of tokens a prefill is cut. `multiple` divides their length."""
    shortest_span = FEW_QUERIES + 1  # attention treats anything shorter as a decode step
    most = min(_MICROBATCHES_PER_STAGE * stages, seq // shortest_span)
    even_counts = [count for count in range(2, most + 1) if seq % (count * multiple) == 0]
    return max(even_counts, default=1)


def microbatches_for(layout: Layout, context: Context, *, has_cache: bool) -> "Microbatches":
    """Groups of rows where that is possible, and otherwise spans of tokens.

    A plain cache has a row for each row of the batch, so grouping rows would cut it up too.
    """
    batch, seq = context.tokens.slots.shape
    stages, rows_per_device = layout.shards("stage"), batch // layout.shards("batch")
    if has_cache and context.tokens.ahead is not None:
        return TokenSpans(batch, count=1)  # no later microbatch would have written its keys yet
    rows_share_a_pool = context.page_tables is not None and rows_per_device > 1
    if not has_cache or rows_share_a_pool:
        return RowGroups(layout, batch, microbatch_count(rows_per_device, stages))
    source = None if context.source is None else context.source.hidden
    if any(array is not None for array in (context.mask, context.bias, source)):  # can't be cut
        return TokenSpans(batch, count=1)
    return TokenSpans(batch, chunk_count(seq, stages, sequence_multiple(layout)))


@dataclass(frozen=True)
class RowGroups:
    """Microbatches of whole rows, each of which stays on the devices that it came on."""

    layout: Layout
    batch: int
    count: int

    def cut(self, array: jax.Array) -> jax.Array:
        """From (batch, ...) to (count, rows, ...).

        Each data-parallel replica gives every microbatch an equal number of its rows. If those
        don't divide evenly, it repeats its last row as filler.
        """
        is_shared_by_all_rows = array.shape[:1] != (self.batch,)
        if self.count == 1 or is_shared_by_all_rows:
            return jnp.broadcast_to(array, (self.count, *array.shape))
        replicas, rest = self.layout.shards("batch"), array.shape[1:]
        filler = -(self.batch // replicas) % self.count
        margins = [(0, 0), (0, filler), *[(0, 0)] * len(rest)]
        filled = jnp.pad(array.reshape(replicas, -1, *rest), margins, "edge")
        groups = filled.reshape(replicas, self.count, -1, *rest).swapaxes(0, 1)
        return groups.reshape(self.count, -1, *rest)

    def join(self, groups: jax.Array) -> jax.Array:
        """The inverse of `cut`."""
        replicas, rest = self.layout.shards("batch"), groups.shape[2:]
        by_replica = groups.reshape(self.count, replicas, -1, *rest).swapaxes(0, 1)
        filled = by_replica.reshape(replicas, -1, *rest)
        return filled[:, : self.batch // replicas].reshape(self.batch, *rest)

    def row_numbers(self) -> Int[Array, "count rows"]:
        """Where each row of each microbatch is in the whole batch."""
        return self.cut(jnp.arange(self.batch))

    def is_real_row(self) -> Bool[Array, "count rows"]:
        """False for the copies that fill the last microbatch."""
        replicas = self.layout.shards("batch")
        rows_per_device = self.batch // replicas
        size = -(-rows_per_device // self.count)
        is_real = jnp.arange(self.count * size).reshape(self.count, size) < rows_per_device
        return jnp.tile(is_real, (1, replicas))


@dataclass(frozen=True)
class TokenSpans:
    """Microbatches that each have the next few tokens of every row."""

    batch: int
    count: int

    def cut(self, array: jax.Array) -> jax.Array:
        """From (batch, seq, ...) to (count, batch, seq // count, ...)."""
        if self.count == 1 or array.shape[1] == 1:  # the second has one value for a whole row
            return jnp.broadcast_to(array, (self.count, *array.shape))
        return array.reshape(len(array), self.count, -1, *array.shape[2:]).swapaxes(0, 1)

    def join(self, spans: jax.Array) -> jax.Array:
        """The inverse of `cut`."""
        return jax.lax.collapse(spans.swapaxes(0, 1), 1, 3)

    def row_numbers(self) -> Int[Array, "count rows"]:
        return jnp.tile(jnp.arange(self.batch), (self.count, 1))

    def is_real_row(self) -> Bool[Array, "count rows"]:
        return jnp.ones((self.count, self.batch), bool)


Microbatches = RowGroups | TokenSpans
