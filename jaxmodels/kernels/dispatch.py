"""Choosing a platform's forms by the devices of the mesh, and running them on it."""

from functools import partial
from typing import Any

import jax

from jaxmodels.kernels.attention import (
    FEW_QUERIES,
    HEAD_AXES,
    KV_AXES,
    STACKED_KV_AXES,
    Heads,
    KeyValues,
    Scoring,
    StackedLayer,
    TokenSlots,
    blockwise_attention,
    dense_attention,
    unstacked,
)
from jaxmodels.kernels.context import context_parallel_attention
from jaxmodels.kernels.cpu import Cpu
from jaxmodels.kernels.gpu import Gpu
from jaxmodels.kernels.paged import PagedLayer, PageTable
from jaxmodels.kernels.reference import Platform
from jaxmodels.kernels.tpu import Tpu
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.tokens import sequence_name

_PLATFORMS = {"cpu": Cpu, "gpu": Gpu, "tpu": Tpu}


def platform_of(layout: Layout) -> Platform:
    """The mesh's own, so that compiling for an absent device gets that device's forms."""
    device = layout.device_type
    return _PLATFORMS.get(device.platform, Platform)(device)


def causal_attention(
    layout: Layout,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: KeyValues | StackedLayer | None,
    tokens: TokenSlots,
) -> Heads:
    """Each token sees those before it. `cached` already holds the `new` keys and values."""
    platform, rows = platform_of(layout), -(-len(q) // layout.shards("batch"))
    if (shares := layout.shards("sequence")) > 1 and q.shape[1] % (2 * shares) == 0:
        share = jax.ShapeDtypeStruct((rows, q.shape[1] // shares, *q.shape[2:]), q.dtype)
        split = platform.attention_of_some_queries(share, scoring)  # type: ignore[arg-type]
        cached = cached and unstacked(cached)
        return context_parallel_attention(layout, split, scoring, q, new, cached, tokens)
    axes: list[tuple] = [HEAD_AXES, KV_AXES, KV_AXES, ("batch",)]
    if isinstance(cached, StackedLayer):
        size, (stack, layer) = platform.key_block(q.shape[1], rows), cached
        if q.shape[1] <= FEW_QUERIES and cached.length > size:  # no other form reads it in place

            def attend(
                q: Heads, new: KeyValues, stack: KeyValues, tokens: TokenSlots, layer: jax.Array
            ) -> Heads:
                own = StackedLayer(stack, layer[0])
                return blockwise_attention(platform.loop, size, scoring, q, new, own, tokens)

            axes[2] = STACKED_KV_AXES
            return layout.on_each_device(attend, [*axes, (None,)], HEAD_AXES)(
                q, new, stack, tokens, layer[None]
            )
        cached = unstacked(cached)

    form = platform.causal_attention(q, rows, 0 if cached is None else cached.length, scoring)
    if form is None:
        return dense_attention(scoring, q, new, cached, tokens)
    return layout.on_each_device(partial(form, scoring), axes, HEAD_AXES)(q, new, cached, tokens)


def paged_attention(
    layout: Layout,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: KeyValues | StackedLayer,
    tokens: TokenSlots,
    table: PageTable,
) -> Heads:
    """The same over a pool of pages. Under `cp`, each device has the pool and some queries."""
    platform, split = platform_of(layout), sequence_name(layout, q.shape[1])
    is_stacked = isinstance(cached, StackedLayer)
    pool, layer = (cached.stack, cached.layer[None]) if is_stacked else (cached, None)  # type: ignore[union-attr]

    def attend(q: Heads, new: KeyValues, tokens: TokenSlots, *own: Any) -> Heads:
        paged = PagedLayer(*own)
        return platform.paged_attention(q, paged, scoring)(scoring, q, new, paged, tokens)

    queries = "batch", split, *HEAD_AXES[2:]
    axes = [queries, (*KV_AXES[:2], split), ("batch", split)]
    axes += [STACKED_KV_AXES if is_stacked else KV_AXES, (None,), ("batch",)]
    return layout.on_each_device(attend, axes, queries)(q, new, tokens, pool, layer, table)
