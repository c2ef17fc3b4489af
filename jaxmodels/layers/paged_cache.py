"""The engine's cache: a pool of pages on each data-parallel copy, which all its rows share.

Its arrays are those of an ordinary cache with one long row for each copy.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from jaxmodels.kernels.attention import KeyValues, StackedLayer, TokenSlots
from jaxmodels.kernels.paged import BFLOAT16_BITS, Int8Heads, PageTable
from jaxmodels.layers.cache import Cache, CacheSpec, LayerCache, cache_axes, write
from jaxmodels.sharding.layout import Layout, pad_to

NO_WINDOW = 0


@dataclass(frozen=True)
class PoolSpec:
    layout: Layout
    layers: tuple[CacheSpec, ...]
    dtype: np.dtype  # of the keys and values, which may be int8 or BFLOAT16_BITS
    page_size: int
    pages: tuple[tuple[int, int], ...]  # each window, NO_WINDOW first, with its pages on a copy
    table_width: int  # the pages of the longest sequence

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(window for window, _ in self.pages)

    def slots(self, window: int | None) -> int:
        return dict(self.pages)[window or NO_WINDOW] * self.page_size

    def abstract(self) -> "Pool":
        layout, copies = self.layout, self.layout.shards("batch")

        def array(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(*_axes(len(shape))))

        def heads(spec: CacheSpec) -> Any:
            shape = replace(spec, window=None).shape(layout, copies, self.slots(spec.window))
            if self.dtype != jnp.int8:
                return array(shape, self.dtype)
            return Int8Heads(array(shape, jnp.int8), array((*shape[:-1], 1), jnp.float32))  # type: ignore[arg-type]

        layers = tuple(KeyValues(heads(spec), heads(spec)) for spec in self.layers)
        return Pool(layers, array((copies, self.slots(NO_WINDOW)), jnp.int32), self)  # type: ignore[arg-type]


class Pool(struct.PyTreeNode):
    layers: tuple[KeyValues, ...]
    ids: Int[Array, "copies slots"]  # of the tokens, in the pages of NO_WINDOW, for penalties
    spec: PoolSpec = struct.field(pytree_node=False)

    def holding(self, layers: tuple[KeyValues, ...], ids: jax.Array) -> "Pool":
        """With the shardings that a new one has, so that nothing is compiled again."""
        constrain = self.spec.layout.constrain
        return jax.tree.map(lambda x: constrain(x, *_axes(x.ndim)), Pool(layers, ids, self.spec))


@partial(jax.jit, static_argnums=0, keep_unused=True)
def new_pool(spec: PoolSpec, smaller: list[jax.Array], beside: jax.Array) -> list[jax.Array]:
    """The leaves of a pool of zeros, or of one with the pages of a `smaller` one, if there is any.

    With no mesh, they are placed like `beside`.
    """
    shapes, structure = jax.tree.flatten(spec.abstract())
    grown = [pad_to(x, to.shape) for x, to in zip(smaller, shapes, strict=False)]
    pool = jax.tree.unflatten(structure, grown or [jnp.zeros(x.shape, x.dtype) for x in shapes])
    return jax.tree.leaves(pool.holding(pool.layers, pool.ids))


class PagedCache(Cache):
    """The pool, as one step's rows see it. Row `i` begins after `lengths[i]` of its tokens.

    A request may have several rows in a step. The later see the earlier, since a layer writes all
    their keys before it reads any.
    """

    tables: dict[int, PageTable]  # by window, since a sliding layer gives its old pages back
    rotary_lengths: Int[Array, " batch"]  # of the text that each row is a chunk of
    adapter_ranks: jax.Array | None  # (batch, 1, rank): those of a LoRA that each row uses


def write_pages(
    layout: Layout, cache: LayerCache, new: KeyValues, tokens: TokenSlots, table: PageTable
) -> LayerCache:
    """Put each new token in its page. Padding is dropped."""
    copies = layout.shards("batch")
    pool = cache.stack if isinstance(cache, StackedLayer) else cache

    def in_one_row(heads: jax.Array) -> jax.Array | Int8Heads:
        row = (
            heads.swapaxes(1, 2).reshape(copies, -1, heads.shape[1], heads.shape[3]).swapaxes(1, 2)
        )
        if isinstance(pool.keys, Int8Heads):
            return Int8Heads.of(row)
        if pool.keys.dtype == BFLOAT16_BITS:
            return row.astype(jnp.bfloat16).view(BFLOAT16_BITS)
        return row

    places = (x.reshape(copies, -1) for x in (tokens.token_mask, table.locate(tokens.slots)))
    return write(layout, cache, KeyValues(*map(in_one_row, new)), TokenSlots(*places))  # type: ignore[arg-type]


def _axes(ndim: int) -> tuple:
    return ("batch",) if ndim == 2 else cache_axes(ndim)
