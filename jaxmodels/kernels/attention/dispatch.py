"""`attend`, the one call by which every layer attends.

It turns the tokens and the pattern into a mask, asks the mesh's platform for a kernel that supports
that mask, and runs the kernel on each device. There are five paths, and the first that applies is
taken:

    _attend_explicitly   a 4-D mask, a bias, dropout or returned weights, which need every score
    _attend_to_pages     an engine's paged cache
    _attend_in_shards    context parallelism, where `cp` splits each row's tokens
    _attend_to_stack     the cache of a scan, which holds all its layers in one array
    attend_to_rows       everything else
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention.context_parallel import context_parallel_attention
from jaxmodels.kernels.attention.explicit import ScoreOptions, explicit_attention
from jaxmodels.kernels.attention.interface import (
    FEW_QUERIES,
    HEAD_AXES,
    KV_AXES,
    STACKED_KV_AXES,
    Attended,
    Heads,
    KeyValues,
    Problem,
    Scoring,
    StackedLayer,
    VisibleKeys,
    unstacked,
)
from jaxmodels.kernels.attention.masks import MASKED, Mask, Pattern
from jaxmodels.kernels.attention.paged import PagedLayer
from jaxmodels.kernels.attention.plain import blockwise_attention, dense_attention
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.paged import PageTable
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.tokens import sequence_name

Stored = KeyValues | StackedLayer
_NO_OPTIONS = ScoreOptions()


def attend(
    layout: Layout,
    q: Heads,
    visible: VisibleKeys,
    scoring: Scoring,
    pattern: Pattern,
    options: ScoreOptions = _NO_OPTIONS,
) -> Attended:
    """Each query's weighted sum of the values that it sees, in memory linear in the length."""
    mask = _mask_of(visible, pattern)
    scoring = replace(scoring, is_latent=visible.is_latent)
    stored = visible.new if visible.cached is None else visible.cached
    if not options.is_empty:
        _check_options(options, visible, stored.length)
        attended = _attend_explicitly(layout, options, scoring, q, unstacked(stored), mask)
    elif visible.table is not None:
        bias = options.distance_bias
        attended = _attend_to_pages(layout, scoring, q, stored, mask, visible.table, bias)
    elif visible.source is None and _is_context_parallel(layout, q.shape[1]):
        attended = _attend_in_shards(layout, scoring, q, unstacked(stored), mask)
    elif isinstance(stored, StackedLayer):
        attended = _attend_to_stack(layout, scoring, q, stored, mask)
    else:
        attended = attend_to_rows(layout, scoring, q, stored, mask)
    # Under a caller's mask, or in a plain encoder, a padded query sees keys too.
    if options.mask is not None or mask.is_only_padding:
        return attended
    return _zero_where_nothing_is_seen(attended, mask)


def _mask_of(visible: VisibleKeys, pattern: Pattern) -> Mask:
    if visible.source is not None:
        if pattern.window or pattern.chunk or visible.source.documents is not None:
            raise JaxModelsError(
                "Cross-attention sees the whole of its source, so it takes no window, no chunk "
                "and no packed source."
            )
        mask = Mask.across(visible.tokens, visible.source)
        return mask if visible.cached is None else mask._replace(key_slots=None)
    if visible.cached is not None:
        return Mask.over_cache(visible.tokens, pattern)
    return Mask.among(visible.tokens, pattern)


def _check_options(options: ScoreOptions, visible: VisibleKeys, length: int) -> None:
    if visible.table is not None:
        raise JaxModelsError(
            "Attention over an engine's pages takes no bias, 4-D mask or dropout, and returns no "
            "weights. Call the model with a cache from new_cache() instead."
        )
    for name, bias in [("mask", options.mask), ("bias", options.bias)]:
        if bias is not None and bias.shape[-1] not in (1, length):
            raise JaxModelsError(
                f"Attention has {length} keys, but its {name} is for {bias.shape[-1]}. With a "
                "cache, each slot of the cache is a key."
            )


def _attend_explicitly(
    layout: Layout, options: ScoreOptions, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    if layout.shards("sequence") > 1:  # every device's queries need all the keys
        kv = jax.tree.map(lambda x: layout.constrain(x, *KV_AXES), kv)
    return explicit_attention(options, scoring, q, kv, mask)


def attend_to_rows(
    layout: Layout, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """The usual path: each device has whole rows, and runs the platform's kernel on them."""
    problem = _problem(scoring, q, kv, mask, rows=_rows_per_device(layout, q))
    kernel = platform_of(layout).attention_kernel(problem)
    if kernel is dense_attention:  # the only one that XLA's partitioner splits well by itself
        return kernel(scoring, q, kv, mask)
    axes = [HEAD_AXES, KV_AXES, ("batch",)]
    return layout.on_each_device(partial(kernel, scoring), axes, HEAD_AXES)(q, kv, mask)


def _attend_to_stack(
    layout: Layout, scoring: Scoring, q: Heads, cached: StackedLayer, mask: Mask
) -> Attended:
    """A decode step reads a scan's cache in place. For more queries, a copy of the layer pays."""
    platform = platform_of(layout)
    block = platform.key_block(q.shape[1], _rows_per_device(layout, q))
    if q.shape[1] > FEW_QUERIES or cached.length <= block:
        return attend_to_rows(layout, scoring, q, unstacked(cached), mask)

    def attend_locally(q: Heads, stack: KeyValues, layer: jax.Array, mask: Mask) -> Attended:
        cached = StackedLayer(stack, layer[0])
        return blockwise_attention(platform.loop, block, scoring, q, cached, mask)

    axes = [HEAD_AXES, STACKED_KV_AXES, (None,), ("batch",)]
    sharded = layout.on_each_device(attend_locally, axes, HEAD_AXES)
    return sharded(q, cached.stack, cached.layer[None], mask)


def _attend_in_shards(
    layout: Layout, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """With a part of each row's queries on each device of `cp`."""
    whole_rows = _problem(scoring, q, kv, mask, rows=_rows_per_device(layout, q))
    queries = q.shape[1] // layout.shards("sequence")
    problem = replace(whole_rows, queries=queries, cache_length=0, is_band=False)
    kernel = platform_of(layout).context_parallel_kernel(problem)
    return context_parallel_attention(layout, kernel, scoring, q, kv, mask)


def _attend_to_pages(
    layout: Layout,
    scoring: Scoring,
    q: Heads,
    stored: Stored,
    mask: Mask,
    table: PageTable,
    distance_bias: jax.Array | None,
) -> Attended:
    """Under `cp`, each device has the whole pool and a part of each row's queries."""
    platform = platform_of(layout)

    def attend_locally(
        q: Heads,
        mask: Mask,
        pool: KeyValues,
        layer: jax.Array | None,
        table: PageTable,
        distance_bias: jax.Array | None,
    ) -> Attended:
        cached = PagedLayer(pool, layer, table, distance_bias)
        problem = _problem(scoring, q, pool, mask, rows=len(q))
        return platform.paged_attention_kernel(problem, cached)(scoring, q, cached, mask)

    sequence_axis = sequence_name(layout, q.shape[1])
    query_axes = ("batch", sequence_axis, "kv_heads", "heads")
    pool_axes = STACKED_KV_AXES if isinstance(stored, StackedLayer) else KV_AXES
    bias_axes = "kv_heads", "heads"
    axes = [query_axes, ("batch", sequence_axis), pool_axes, (None,), ("batch",), bias_axes]
    sharded = layout.on_each_device(attend_locally, axes, query_axes)
    if isinstance(stored, StackedLayer):
        return sharded(q, mask, stored.stack, stored.layer[None], table, distance_bias)
    return sharded(q, mask, stored, None, table, distance_bias)


def _zero_where_nothing_is_seen(attended: Attended, mask: Mask) -> Attended:
    """Zero the result of each query that sees no key, as padding does.

    Kernels leave different values there, and with left padding the last of them predicts the
    row's first real token.
    """
    is_empty = mask.ranges.is_empty[:, :, None, None]
    values, log_sum_exp, weights = attended
    return Attended(
        values=jnp.where(is_empty[..., None], 0, values),
        log_sum_exp=None if log_sum_exp is None else jnp.where(is_empty, MASKED, log_sum_exp),
        weights=None if weights is None else jnp.where(is_empty[..., None], 0, weights),
    )


def _problem(scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask, *, rows: int) -> Problem:
    return Problem(
        rows=rows,
        queries=q.shape[1],
        key_dim=q.shape[-1],
        value_dim=kv.values.shape[-1],
        dtype=q.dtype,
        cache_length=kv.length if mask.is_over_cache else 0,
        scoring=scoring,
        pattern=mask.pattern,
        is_band=mask.is_band,
    )


def _rows_per_device(layout: Layout, q: Heads) -> int:
    return -(-len(q) // layout.shards("batch"))


def _is_context_parallel(layout: Layout, seq: int) -> bool:
    """Whether a row divides into the two equal pieces that each device of `cp` takes.

    A decode step's row doesn't, and stays whole.
    """
    shards = layout.shards("sequence")
    return shards > 1 and seq % (2 * shards) == 0
