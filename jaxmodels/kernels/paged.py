"""Attention over a paged cache (Kwon et al., 2023), in the forms that run on any platform.

A device has one pool of slots for all its rows, and a row's table says which pages of the pool hold
its tokens. Each form takes `(scoring, q, new, cached, tokens)`, and `cached` already holds `new`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int8

from jaxmodels.kernels.attention import (
    Heads,
    KeyValues,
    Scoring,
    TokenSlots,
    online_softmax_attention,
)
from jaxmodels.pytrees import tuple_pytree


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

    def gather(self, first: Int[Array, " batch"], count: int, dtype: Any) -> KeyValues:
        """An ordinary cache of `count` pages of each row, from its `first` on."""
        columns = first[:, None] + jnp.arange(count)
        pages = jnp.take_along_axis(self.table.pages[:, 0], columns, 1, mode="clip")
        layer = 0 if self.layer is None else self.layer[0]

        def take(x: jax.Array) -> jax.Array:
            heads = jnp.arange(x.shape[-3])[:, None]
            found = self.in_pages(x).at[layer, heads, pages[:, None]].get(mode="promise_in_bounds")
            return jax.lax.collapse(found, 2, 4)

        found: Any = jax.tree.map(take, self.pool)
        if self.is_int8:
            return KeyValues(*((codes * scales).astype(dtype) for codes, scales in found))
        return found

    def _page(self, x: jax.Array) -> tuple[int, int]:
        return self.table.page_size, x.shape[-1]


def blockwise_paged_attention(
    size: int, scoring: Scoring, q: Heads, new: KeyValues, cached: PagedLayer, tokens: TokenSlots
) -> Heads:
    """About `size` slots of each row at a time, from the start of its window to its last token."""
    page_size = cached.table.page_size
    count = min(max(size // page_size, 1), cached.table.width)
    first, needed = _visible_pages(scoring, tokens, page_size)

    def block(index: jax.Array) -> tuple[KeyValues, jax.Array]:
        start = first + index * count
        slots = start[:, None] * page_size + jnp.arange(count * page_size)
        return cached.gather(start, count, q.dtype), tokens.causal_mask(slots, scoring.window)

    return online_softmax_attention(scoring, q, block, 0, -(-needed // count))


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
    page_size, widest = cached.table.page_size, cached.table.width
    first, needed = _visible_pages(scoring, tokens, page_size)
    if scoring.window is not None:
        widest = min(widest, -(-(scoring.window + q.shape[1]) // page_size) + 1)
    counts = [min(-(-q.shape[1] // page_size), widest)]
    while counts[-1] < widest:
        counts.append(min(4 * counts[-1], widest))
    shifted = tokens._replace(slots=tokens.slots - first[:, None] * page_size)

    def attend(count: int) -> Heads:
        return form(scoring, q, new, cached.gather(first, count, q.dtype), shifted)

    branches = [partial(attend, count) for count in counts]
    return jax.lax.switch((needed > jnp.array(counts)).sum(), branches)


def _visible_pages(
    scoring: Scoring, tokens: TokenSlots, page_size: int
) -> tuple[Int[Array, " batch"], Int[Array, ""]]:
    """The first page that each row sees, and the most pages that any does."""
    last = tokens.slots.max(axis=1, where=tokens.token_mask, initial=0)
    first = jnp.zeros_like(last)
    if scoring.window is not None:
        first = (tokens.slots[:, 0] - scoring.window + 1).clip(0, last) // page_size
    return first, (last // page_size - first).max() + 1
