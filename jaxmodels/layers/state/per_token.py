"""State that grows with the text: keys and values for each token.

A layer hands its `TokenState` the new tokens' keys and values, and gets back all that those tokens
may attend to. It needn't know which kind of cache is in use:

- A plain cache keeps the token with `n` before it in slot `n`.
- A ring has only a window of slots, and keeps that token in slot `n % window`.
- An engine's pool keeps it where the row's page table says.
"""

from functools import partial

import jax
import jax.numpy as jnp

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import (
    KV_AXES,
    STACKED_KV_AXES,
    KeyValues,
    StackedLayer,
    TokenSlots,
    VisibleKeys,
    unstacked,
)
from jaxmodels.kernels.paged import BFLOAT16_BITS, Int8Heads, PageTable
from jaxmodels.layers.context import Context
from jaxmodels.layers.intermediates import SharedKeys
from jaxmodels.layers.state.base import BlockCache, State
from jaxmodels.layers.state.paged import NO_WINDOW
from jaxmodels.layers.state.specs import SourceStateSpec, TokenStateSpec
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Builder

Stored = KeyValues | StackedLayer  # one layer's keys and values, where a cache has them


class TokenState(State):
    """Keys and values for every token, or with a `window`, for at least the last that many.

    With a `shared_as` name, the `SharedTokenState` of that name in any later block reads them too.
    """

    def __init__(
        self,
        make: Builder,
        *,
        kv_heads: int,
        key_dim: int,
        value_dim: int,
        window: int | None = None,
        shared_as: str | None = None,
    ) -> None:
        self.layout = make.layout
        self.kv_heads = kv_heads
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.window = window
        self.shared_as = shared_as

    def spec(self) -> TokenStateSpec:
        return TokenStateSpec(
            kv_heads=self.kv_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            window=self.window,
        )

    def update(
        self, new: KeyValues, context: Context, cache: BlockCache | None
    ) -> tuple[VisibleKeys, BlockCache | None]:
        """Store the `new` tokens. Returns what they can attend to, and the updated cache."""
        if context.relayed_keys and self.shared_as in context.relayed_keys:
            relayed, is_from_earlier_stage = context.relayed_keys[self.shared_as]
            new = jax.tree.map(partial(jnp.where, is_from_earlier_stage), relayed, new)
        if cache is None:
            return VisibleKeys(new, context.tokens), None
        return self._store(new, context, cache)

    def shared(self, visible: VisibleKeys) -> SharedKeys | None:
        """With a `shared_as` name, a variable that offers `visible` to later blocks.

        The layer assigns it to any attribute of its own, where the stack finds it.
        """
        if self.shared_as is None:
            return None
        return SharedKeys({self.shared_as: visible._replace(window=self.window)})

    def _stored_in(self, cache: BlockCache) -> Stored:
        entry = cache.entries[self.path]
        assert isinstance(entry, KeyValues)
        return entry if cache.scan_index is None else StackedLayer(entry, cache.scan_index)

    def _store(
        self, new: KeyValues, context: Context, cache: BlockCache
    ) -> tuple[VisibleKeys, BlockCache]:
        layout, tokens = self.layout, context.tokens
        if layout.shards("sequence") > 1:  # a cache is whole on every device of `cp`
            new = _constrained(layout, new)
        stored = self._stored_in(cache)

        # A caller's mask, and attention weights, have a column for each slot, so they need token
        # `n` in slot `n`. A ring is then written as a plain cache, and must not have wrapped yet.
        needs_order = context.mask is not None or context.output_attentions
        if context.page_tables is not None:
            table = context.page_tables[self.window or NO_WINDOW]
            stored = _write_pages(layout, stored, new, tokens, table)
            visible = VisibleKeys(new, tokens, stored, table)
        elif stored.length == self.window and not needs_order:
            stored, visible = _write_ring(layout, stored, new, tokens)
        else:
            stored = _write(layout, stored, new, tokens)
            visible = VisibleKeys(new, tokens, stored)
        return visible, cache.with_entry(self.path, _all_layers(stored))


class SourceState(TokenState):
    """The keys and values of `context.source`. A cache is given them once, and then only read."""

    def spec(self) -> SourceStateSpec:
        return SourceStateSpec(
            kv_heads=self.kv_heads, key_dim=self.key_dim, value_dim=self.value_dim
        )

    def update(
        self, new: KeyValues, context: Context, cache: BlockCache | None
    ) -> tuple[VisibleKeys, BlockCache | None]:
        assert context.source is not None
        layout, source = self.layout, context.source.tokens
        new = _constrained(layout, new)
        visible = VisibleKeys(new, context.tokens, source=source)
        if cache is None:
            return visible, None
        if context.source_table is None:
            stored = _write(layout, self._stored_in(cache), new, source)
            return visible, cache.with_entry(self.path, _all_layers(stored))
        stored = _write_pages(layout, self._stored_in(cache), new, source, context.source_table)
        return self.read(context, cache, stored)

    def read(
        self, context: Context, cache: BlockCache | None, stored: Stored | None = None
    ) -> tuple[VisibleKeys, BlockCache]:
        """What an earlier pass has left in `cache`, or what this one has `stored` there."""
        assert context.source is not None
        assert cache is not None
        stored = self._stored_in(cache) if stored is None else stored
        visible = VisibleKeys(
            stored.block(0, 0), context.tokens, stored, context.source_table, context.source.tokens
        )
        return visible, cache.with_entry(self.path, _all_layers(stored))


class SharedTokenState(State):
    """The keys and values that an earlier block's `TokenState` has shared under this `name`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def spec(self) -> None:
        return None

    def read(self, context: Context) -> VisibleKeys:
        """What this pass's tokens can attend to."""
        if context.shared_keys is None or self.name not in context.shared_keys:
            raise JaxModelsError(
                f"A layer reads the keys that are shared as {self.name!r}, but no earlier block "
                "shares any under that name."
            )
        return context.shared_keys[self.name]


def _write(layout: Layout, stored: Stored, new: KeyValues, tokens: TokenSlots) -> Stored:
    """Put each new token in its slot. Padding, and any whose slot is past the end, are dropped."""
    slots = jnp.where(tokens.token_mask, tokens.slots, stored.length)
    if isinstance(stored, StackedLayer):
        return _write_in_stack(layout, stored, new, slots)

    def write_head(head: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
        return head.at[slots].set(rows.astype(head.dtype), mode="drop")

    write_batch = jax.vmap(jax.vmap(write_head, in_axes=(0, 0, None)))
    written = jax.tree.map(lambda old, rows: write_batch(old, rows, slots), stored, new)
    return _constrained(layout, written)


def _write_in_stack(
    layout: Layout, stored: StackedLayer, new: KeyValues, slots: jax.Array
) -> StackedLayer:
    """`_write` under a scan, into one layer of the stacked entry, in place."""

    def write_row(
        stack: jax.Array, rows: jax.Array, slots: jax.Array, layer: jax.Array
    ) -> jax.Array:
        # Index the heads. With a `vmap` over them, the CPU backend would transpose the whole stack.
        heads = jnp.arange(len(rows))[:, None]
        return stack.at[layer[0], heads, slots].set(rows.astype(stack.dtype), mode="drop")

    write_batch = layout.on_each_device(
        jax.vmap(write_row, in_axes=(0, 0, 0, None)),
        [STACKED_KV_AXES, KV_AXES, ("batch",), (None,)],
        STACKED_KV_AXES,
    )

    def write_array(stack: jax.Array, rows: jax.Array) -> jax.Array:
        written = write_batch(stack, rows, slots, stored.layer[None])
        return layout.constrain(written, *STACKED_KV_AXES)

    return StackedLayer(jax.tree.map(write_array, stored.stack, new), stored.layer)


def _write_ring(
    layout: Layout, ring: Stored, new: KeyValues, tokens: TokenSlots
) -> tuple[Stored, VisibleKeys]:
    """Write to a ring. Returns it, and the visible keys, numbered as in a plain cache."""
    window, seq = ring.length, new.length
    new_lengths = (tokens.slots + tokens.token_mask)[:, -1:]
    is_kept = tokens.token_mask & (tokens.slots >= new_lengths - window)
    ring_slots = TokenSlots(is_kept, tokens.slots % window)
    if seq == 1:  # one token sees all that the ring holds, so the order of keys is no matter
        ring = _write(layout, ring, new, ring_slots)
        as_last = tokens._replace(slots=jnp.minimum(tokens.slots, window - 1))
        return ring, VisibleKeys(new, as_last, ring)

    # The first of several tokens needs keys that the last overwrites. So they attend to a copy of
    # the old ring, unrolled from its oldest token, with the new tokens written after it.
    oldest = jnp.maximum(tokens.slots[:, :1] - window, 0)
    order = ((oldest + jnp.arange(window + seq)) % window)[:, None, :, None]
    # Without the barriers, a GPU's compiler unrolls or copies every layer's ring at the start.
    order, new = jax.lax.optimization_barrier((order, new))
    unrolled = jax.tree.map(lambda x: jnp.take_along_axis(x, order, axis=2), unstacked(ring))
    ring, unrolled = jax.lax.optimization_barrier((ring, unrolled))
    shifted = tokens._replace(slots=tokens.slots - oldest)
    visible = VisibleKeys(new, shifted, _write(layout, unrolled, new, shifted))
    return _write(layout, ring, new, ring_slots), visible


def _write_pages(
    layout: Layout, stored: Stored, new: KeyValues, tokens: TokenSlots, table: PageTable
) -> Stored:
    """A pool is a plain cache with one long row for each replica, so join each replica's rows."""
    replicas = layout.shards("batch")
    pool_keys = _all_layers(stored).keys

    def as_in_pool(heads: jax.Array) -> jax.Array | Int8Heads:
        """From (batch, kv_heads, seq, channels) to the pool's rows, and the pool's dtype."""
        _, kv_heads, _, channels = heads.shape
        joined = heads.swapaxes(1, 2).reshape(replicas, -1, kv_heads, channels).swapaxes(1, 2)
        if isinstance(pool_keys, Int8Heads):
            return Int8Heads.of(joined)
        if pool_keys.dtype == BFLOAT16_BITS:
            return joined.astype(jnp.bfloat16).view(BFLOAT16_BITS)
        return joined

    token_mask = tokens.token_mask.reshape(replicas, -1)
    pool_slots = table.locate(tokens.slots).reshape(replicas, -1)
    return _write(layout, stored, jax.tree.map(as_in_pool, new), TokenSlots(token_mask, pool_slots))


def _all_layers(stored: Stored) -> KeyValues:
    return stored.stack if isinstance(stored, StackedLayer) else stored


def _constrained(layout: Layout, key_values: KeyValues) -> KeyValues:
    return jax.tree.map(lambda array: layout.constrain(array, *KV_AXES), key_values)
