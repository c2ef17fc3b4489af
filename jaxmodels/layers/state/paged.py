"""The engine's cache: a pool on each data-parallel replica, which all of its requests share.

Per-token state lies in pages. Its arrays are those of a plain cache with one long row for each
replica, and a request's page table says which parts of that row are its own. An encoder's keys
and values have pages and tables of their own. A recurrent state lies in slots, each of which holds
the state of every such layer after some token of some request.
"""

from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxmodels.kernels.paged import Int8Heads, PageTable
from jaxmodels.layers.context import StateSlots
from jaxmodels.layers.state.cache import Cache
from jaxmodels.layers.state.specs import (
    Entry,
    SequenceStateSpec,
    SourceStateSpec,
    StateSpec,
    TokenStateSpec,
    constrain_like,
)
from jaxmodels.sharding.layout import Layout, pad_to

NO_WINDOW = 0  # in place of a window, for the pages of layers that keep every token


@dataclass(frozen=True)
class PoolSpec:
    """The sizes of a pool. Layers with the same window share their page tables."""

    layout: Layout
    layers: tuple[StateSpec, ...]
    dtype: np.dtype  # of the keys and values, which may be int8 or BFLOAT16_BITS
    page_size: int
    pages: tuple[tuple[int, int], ...]  # (window, how many pages a replica has), NO_WINDOW first
    table_width: int  # the pages of the longest sequence
    state_slots: int = 0  # how many per-sequence states a replica has room for
    source_pages: int = 0  # a replica's, for the keys and values of an encoder's tokens
    source_table_width: int = 0  # the pages of the longest source

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(window for window, _ in self.pages)

    def slots(self, window: int | None) -> int:
        """How many tokens a replica has room for, in a layer with this window."""
        return dict(self.pages)[window or NO_WINDOW] * self.page_size

    def abstract(self) -> "Pool":
        """A pool that has only shapes and shardings."""
        shape = self.layout.shards("batch"), self.slots(NO_WINDOW)
        ids = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self.layout.sharding("batch"))
        return Pool(tuple(map(self._abstract_entry, self.layers)), cast(jax.Array, ids), self)

    def _abstract_entry(self, spec: StateSpec) -> Entry:
        if isinstance(spec, SequenceStateSpec):
            return spec.abstract_pool(self.layout, self.state_slots)
        assert isinstance(spec, TokenStateSpec)
        replicas = self.layout.shards("batch")
        is_source = isinstance(spec, SourceStateSpec)
        slots = self.source_pages * self.page_size if is_source else self.slots(spec.window)
        key_values = spec.abstract(self.layout, replicas, slots, self.dtype)
        if self.dtype != jnp.int8:
            return key_values

        def with_scales(codes: jax.ShapeDtypeStruct) -> Int8Heads:
            scales = codes.update(shape=(*codes.shape[:-1], 1), dtype=jnp.float32)
            return Int8Heads(cast(jax.Array, codes), cast(jax.Array, scales))

        return jax.tree.map(with_scales, key_values)


class Pool(struct.PyTreeNode):
    """The arrays that an engine keeps on its devices between steps."""

    layers: tuple[Entry, ...]
    # Each cached token's id, for repetition penalties. It is paged as a NO_WINDOW layer is.
    ids: Int[Array, "replicas slots"]
    spec: PoolSpec = struct.field(pytree_node=False)

    def holding(self, layers: tuple[Entry, ...], ids: jax.Array) -> "Pool":
        """This pool with new contents, sharded as ever, so that no step compiles again."""
        return constrain_like(Pool(layers, ids, self.spec), self.spec.abstract())


@partial(jax.jit, static_argnums=0, keep_unused=True)
def new_pool(spec: PoolSpec, smaller: list[jax.Array], beside: jax.Array) -> list[jax.Array]:
    """The leaves of a pool of zeros, or of one with the contents of a `smaller` one, if any.

    With no mesh, they are placed on the device of `beside`.
    """
    abstract = jax.tree.leaves(spec.abstract())
    if smaller:
        leaves = [pad_to(old, new.shape) for old, new in zip(smaller, abstract, strict=True)]
    else:
        leaves = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in abstract]
    return constrain_like(leaves, abstract)


class PagedCache(Cache):
    """The pool, as one step's rows see it. Row `i` begins after `lengths[i]` of its tokens.

    A request may have several rows in a step. Its later rows see its earlier ones, since a layer
    writes all the rows' keys before it reads any, and advances per-sequence state row by row.
    """

    tables: dict[int, PageTable]  # by window, since a sliding layer gives its old pages back
    rotary_lengths: Int[Array, " batch"]  # the length of the whole text that each row is a chunk of
    adapter_ranks: Bool[Array, "batch 1 rank"] | None  # which LoRA ranks each row uses
    state_slots: StateSlots | None = None  # for a model that has per-sequence state
    first_shifts: Int[Array, " batch"] | None = None  # the host keeps these, in place of `shifts`
    source_table: PageTable | None = None  # for an encoder-decoder

    @property
    def next_shift(self) -> Int[Array, " batch"] | None:
        return self.first_shifts
