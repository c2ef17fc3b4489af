"""Attention over an engine's pool of pages, in plain XLA. `kernels.paged` says how it is stored."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.attention.interface import Attended, Heads, Kernel, KeyValues, Scoring
from jaxmodels.kernels.attention.masks import KeyRanges, Mask
from jaxmodels.kernels.attention.softmax import OnlineSoftmax
from jaxmodels.kernels.loops import Count, Loop, exact_loop, with_enough_room
from jaxmodels.kernels.paged import BFLOAT16_BITS, Int8Heads, PageTable
from jaxmodels.pytrees import tuple_pytree


@tuple_pytree()
class PagedLayer(NamedTuple):
    """What one device's rows attend to in one layer."""

    pool: KeyValues  # (1, kv_heads, slots, channels), or with an axis of layers after the first
    layer: Int[Array, " 1"] | None  # which of those
    table: PageTable
    # Added to a causal score, by how far back its key is. The last is for all that are farther.
    distance_bias: Float[Array, "kv_heads heads distances"] | None = None

    @property
    def is_int8(self) -> bool:
        return isinstance(self.pool.keys, Int8Heads)

    def in_pages(self, x: jax.Array) -> Float[Array, "layers kv_heads pages page_size channels"]:
        """A view of one of the pool's arrays."""
        *_, kv_heads, slots, channels = x.shape
        page_size = self.table.page_size
        return x.reshape(-1, kv_heads, slots // page_size, page_size, channels)

    def gather(self, pages: Int[Array, "batch count"], dtype: DTypeLike) -> KeyValues:
        """An ordinary cache that holds these pages. An int8 pool's are decoded to `dtype`."""
        layer = 0 if self.layer is None else self.layer[0]

        def take(x: jax.Array) -> jax.Array:
            heads = jnp.arange(x.shape[-3])[:, None]
            taken = self.in_pages(x).at[layer, heads, pages[:, None]].get(mode="promise_in_bounds")
            return jax.lax.collapse(taken, 2, 4)

        def read(stored: jax.Array | Int8Heads) -> jax.Array:
            if isinstance(stored, Int8Heads):
                return (take(stored.codes) * take(stored.scales)).astype(dtype)
            if stored.dtype == BFLOAT16_BITS:
                return take(stored).view(jnp.bfloat16)
            return take(stored)

        return KeyValues(read(self.pool.keys), read(self.pool.values))


PagedKernel = Callable[[Scoring, Heads, PagedLayer, Mask], Attended]


class VisiblePages(NamedTuple):
    """The run of entries in each row's page table that its queries see."""

    first: Int[Array, " batch"]
    counts: Int[Array, " batch"]  # a row of padding sees one
    most: int  # that any row could see, wherever it stands

    @classmethod
    def of(cls, mask: Mask, table: PageTable) -> "VisiblePages":
        first = mask.ranges.earliest(axis=1) // table.page_size
        last = mask.ranges.latest(axis=1) // table.page_size
        most = table.width
        reach = mask.pattern.window or mask.pattern.chunk
        if reach is not None and mask.is_band:
            seq = mask.ranges.first.shape[1]
            most = min(most, -(-(reach + seq) // table.page_size) + 1)
        return cls(first, last - first + 1, most)


def blockwise_paged_attention(
    size: int, scoring: Scoring, q: Heads, cached: PagedLayer, mask: Mask, loop: Loop = exact_loop
) -> Attended:
    """About `size` slots of each row at a time, from the first that it sees to the last."""
    page_size = cached.table.page_size
    visible = VisiblePages.of(mask, cached.table)
    block_pages = min(max(size // page_size, 1), visible.most)

    def add_block(index: jax.Array, so_far: OnlineSoftmax) -> OnlineSoftmax:
        start = visible.first + index * block_pages
        pages = cached.table.pages_at(jnp.arange(len(q)), start, block_pages)
        slots = start[:, None] * page_size + jnp.arange(block_pages * page_size)
        bias = None
        if cached.distance_bias is not None:
            distances = mask.ranges.last[..., None] - slots[:, None]
            bias = jnp.moveaxis(cached.distance_bias.take(distances.clip(0), 2, mode="clip"), 2, 0)
        block = cached.gather(pages, q.dtype)
        return so_far.add(scoring, q, block, mask.ranges.contain(slots), bias)

    blocks = Count(
        needed=-(-visible.counts.max() // block_pages),
        usual=1,
        most=-(-visible.most // block_pages),
    )
    empty = partial(OnlineSoftmax.empty, q, cached.pool.values.shape[-1])
    return loop(blocks, add_block, empty).result(scoring, q.dtype)


def gathered_paged_attention(
    kernel: Kernel, scoring: Scoring, q: Heads, cached: PagedLayer, mask: Mask
) -> Attended:
    """By a `kernel` for an ordinary cache, into which the visible pages are copied.

    That pays for a long chunk of a prompt. The copy has one of a few sizes, each compiled.
    """
    page_size = cached.table.page_size
    visible = VisiblePages.of(mask, cached.table)
    skipped_slots = jnp.where(mask.ranges.is_empty, 0, visible.first[:, None] * page_size)
    ranges = KeyRanges(mask.ranges.first - skipped_slots, mask.ranges.last - skipped_slots)

    def attend(page_count: int) -> Attended:
        pages = cached.table.pages_at(jnp.arange(len(q)), visible.first, page_count)
        return kernel(scoring, q, cached.gather(pages, q.dtype), mask._replace(ranges=ranges))

    page_counts = Count(visible.counts.max(), usual=-(-q.shape[1] // page_size), most=visible.most)
    return with_enough_room(page_counts, attend)
