"""Attention over a paged cache (Kwon et al., 2023), in the forms that run on any platform.

A device has one pool of slots for all its rows, and a row's table says which pages of the pool hold
its tokens. Each form takes `(scoring, q, new, cached, tokens)`, and `cached` already holds `new`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Int8

from jaxmodels.kernels.attention import (
    Heads,
    KeyValues,
    Scoring,
    TokenSlots,
    online_softmax_attention,
)
from jaxmodels.kernels.loops import Count, Loop, exact_loop, with_enough_room
from jaxmodels.pytrees import tuple_pytree

BFLOAT16_BITS = jnp.dtype("uint16")  # a pool of this dtype holds the bits of bfloat16 numbers


@tuple_pytree()
class Int8Heads(NamedTuple):
    """Keys or values in eight bits, with a scale for each head of each token."""

    codes: Int8[Array, "... head_dim"]
    scales: Float[Array, "... 1"]

    @classmethod
    def of(cls, heads: jax.Array) -> "Int8Heads":
        scales = jnp.abs(heads).max(axis=-1, keepdims=True).astype(jnp.float32) / 127
        return cls(jnp.round(heads / jnp.where(scales == 0, 1, scales)).astype(jnp.int8), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


@tuple_pytree(static=1)
class PageTable(NamedTuple):
    """Each row's pages, in order. Entries that it doesn't need name some other page of its own."""

    pages: Int[Array, "batch 1 width"]  # all of a row's tokens share them
    page_size: int

    @property
    def width(self) -> int:
        return self.pages.shape[-1]

    def locate(self, slots: Int[Array, "batch seq"]) -> Int[Array, "batch seq"]:
        """Where in the pool a row's token with so many before it lies."""
        pages = jnp.take_along_axis(self.pages[:, 0], slots // self.page_size, 1, mode="clip")
        return pages * self.page_size + slots % self.page_size

    def pages_at(
        self, rows: Int[Array, " runs"], first: Int[Array, " runs"], count: int
    ) -> Int[Array, "runs count"]:
        """`count` pages of each of `rows`, from its `first` on. A row's last entry repeats."""
        columns = first[:, None] + jnp.arange(count)
        return jnp.asarray(self.pages).at[rows[:, None], 0, columns].get(mode="clip")


@tuple_pytree()
class PagedLayer(NamedTuple):
    """What one device's rows attend to in one layer."""

    pool: KeyValues  # (1, kv_heads, slots, head_dim), or with an axis of layers after the first
    layer: Int[Array, " 1"] | None  # which of those
    table: PageTable

    @property
    def is_int8(self) -> bool:
        return isinstance(self.pool.keys, Int8Heads)

    def in_pages(self, x: jax.Array) -> Float[Array, "layers kv_heads pages page_size head_dim"]:
        return x.reshape(-1, x.shape[-3], x.shape[-2] // self.table.page_size, *self._page(x))

    def gather(self, pages: Int[Array, "batch count"], dtype: DTypeLike) -> KeyValues:
        """An ordinary cache that holds these pages. An int8 pool's are decoded to `dtype`."""
        layer = 0 if self.layer is None else self.layer[0]

        def take(x: jax.Array) -> jax.Array:
            heads = jnp.arange(x.shape[-3])[:, None]
            found = self.in_pages(x).at[layer, heads, pages[:, None]].get(mode="promise_in_bounds")
            found = jax.lax.collapse(found, 2, 4)
            return found.view(jnp.bfloat16) if x.dtype == BFLOAT16_BITS else found

        found: Any = jax.tree.map(take, self.pool)
        if self.is_int8:
            return KeyValues(*((codes * scales).astype(dtype) for codes, scales in found))
        return found

    def _page(self, x: jax.Array) -> tuple[int, int]:
        return self.table.page_size, x.shape[-1]


def blockwise_paged_attention(
    size: int,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: PagedLayer,
    tokens: TokenSlots,
    loop: Loop = exact_loop,
) -> Heads:
    """About `size` slots of each row at a time, from the start of its window to its last token."""
    page_size, widest = cached.table.page_size, most_visible_pages(scoring, q, cached.table)
    block_pages = min(max(size // page_size, 1), widest)
    first, needed = visible_pages(scoring, tokens, page_size)

    def block(index: jax.Array) -> tuple[KeyValues, jax.Array]:
        start = first + index * block_pages
        pages = cached.table.pages_at(jnp.arange(len(q)), start, block_pages)
        slots = start[:, None] * page_size + jnp.arange(block_pages * page_size)
        return cached.gather(pages, q.dtype), tokens.causal_mask(slots, scoring.window)

    blocks = Count(-(-needed.max() // block_pages), 1, -(-widest // block_pages))
    return online_softmax_attention(scoring, q, block, blocks, loop)


def gathered_paged_attention(
    form: Callable,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: PagedLayer,
    tokens: TokenSlots,
) -> Heads:
    """By a `form` for an ordinary cache, into which the filled pages are copied.

    That pays for a long chunk of a prompt. The copy has one of a few sizes, each compiled.
    """
    page_size, widest = cached.table.page_size, most_visible_pages(scoring, q, cached.table)
    first, needed = visible_pages(scoring, tokens, page_size)
    shifted = tokens._replace(slots=tokens.slots - first[:, None] * page_size)

    def attend(count: int) -> Heads:
        pages = cached.table.pages_at(jnp.arange(len(q)), first, count)
        return form(scoring, q, new, cached.gather(pages, q.dtype), shifted)

    return with_enough_room(Count(needed.max(), -(-q.shape[1] // page_size), widest), attend)


def visible_pages(
    scoring: Scoring, tokens: TokenSlots, page_size: int
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """The first page that each row sees, and how many it sees. A row of padding sees one."""
    last = tokens.slots.max(axis=1, where=tokens.token_mask, initial=0)
    first = jnp.zeros_like(last)
    if scoring.window is not None:
        first = (tokens.slots[:, 0] - scoring.window + 1).clip(0, last) // page_size
    return first, last // page_size - first + 1


def most_visible_pages(scoring: Scoring, q: Heads, table: PageTable) -> int:
    """The most that a row of these queries could see, wherever it stands."""
    if scoring.window is None:
        return table.width
    return min(table.width, -(-(scoring.window + q.shape[1]) // table.page_size) + 1)
