"""Attention in plain XLA, for any platform. Each function is a `Kernel`, once it has its sizes."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxmodels.kernels.attention.interface import (
    QUERY_CHUNK,
    Attended,
    Heads,
    Kernel,
    KeyValues,
    Scoring,
    StackedLayer,
    unstacked,
)
from jaxmodels.kernels.attention.masks import KeyRanges, Mask
from jaxmodels.kernels.attention.softmax import OnlineSoftmax, as_bias, softmax_attention
from jaxmodels.kernels.loops import Count, Loop, exact_loop

PerQuery = TypeVar("PerQuery")  # a pytree of arrays that begin with (batch, seq)
Cached = KeyValues | StackedLayer
_TILE = 128  # tokens. Accelerators' kernels work on whole tiles


def dense_attention(scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
    """With the whole matrix of scores."""
    attended = softmax_attention(scoring, q, kv, as_bias(mask.dense(kv.length)))
    return attended._replace(weights=None)


def query_chunked_attention(
    size: int, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """`size` queries at a time, in memory that is linear in the length.

    The backward pass computes each chunk's scores again (Rabe and Staats, 2021).
    """

    @partial(jax.checkpoint, prevent_cse=False)
    def attend_chunk(queries: Heads, ranges: KeyRanges) -> Attended:
        return dense_attention(scoring, queries, kv, mask.for_queries(ranges))

    return map_query_chunks(attend_chunk, size, q, mask.ranges)


def triangular_attention(
    size: int, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """For a causal band: `size` queries at a time, with only the keys up to theirs.

    Each chunk has a shape of its own, and is compiled.
    """
    key_slots = mask.slots_of_keys(kv.length)

    def attend_chunk(start: int) -> Attended:
        end = start + size
        queries, ranges = jax.tree.map(lambda x: x[:, start:end], (q, mask.ranges))
        earlier_keys = jax.tree.map(lambda x: x[:, :, :end], kv)
        chunk_mask = mask.for_queries(ranges)._replace(key_slots=key_slots[:, :end])
        return dense_attention(scoring, queries, earlier_keys, chunk_mask)

    chunks = [attend_chunk(start) for start in range(0, q.shape[1], size)]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *chunks)


def skipping_attention(
    size: int, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """`size` queries by `size` keys at a time, skipping each such block in which none is seen."""
    size = min(size, kv.length)
    key_slots = mask.slots_of_keys(kv.length)

    @partial(jax.checkpoint, prevent_cse=False)
    def attend_chunk(queries: Heads, ranges: KeyRanges) -> Attended:
        def add_block(index: jax.Array, so_far: OnlineSoftmax) -> OnlineSoftmax:
            start = jnp.minimum(index * size, kv.length - size)  # the last may overlap another
            is_new = start + jnp.arange(size) >= index * size
            slots = jax.lax.dynamic_slice_in_dim(key_slots, start, size, axis=1)
            is_seen = ranges.contain(slots) & is_new
            block = kv.block(start, size)
            return jax.lax.cond(
                is_seen.any(),
                lambda so_far: so_far.add(scoring, queries, block, is_seen),
                lambda so_far: so_far,
                so_far,
            )

        empty = OnlineSoftmax.empty(queries, kv.values.shape[-1])
        return jax.lax.fori_loop(0, -(-kv.length // size), add_block, empty).result(
            scoring, q.dtype
        )

    return map_query_chunks(attend_chunk, size, q, mask.ranges)


def local_attention(
    kernel: Kernel, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """For a two-sided window: `kernel` on chunks of queries, each with only the keys near it.

    Each chunk becomes a row of the batch, so the work and the memory are linear in the length.
    """
    assert mask.pattern.window is not None
    reach = 2 * (mask.pattern.window - 1)  # from a query's first key to its last
    size = max(reach + -reach % _TILE, _TILE)
    if 2 * size >= kv.length:
        return kernel(scoring, q, kv, mask)

    batch, seq = q.shape[:2]
    queries, ranges = jax.tree.map(partial(_in_chunks, size), (q, mask.ranges))
    near_slots = ranges.earliest(axis=2)[..., None] + jnp.arange(2 * size)
    index_of_slot = jnp.argsort(mask.slots_of_keys(kv.length) < 0, axis=1)
    near_indices = jnp.take_along_axis(index_of_slot[:, None], near_slots, axis=2, mode="clip")

    def take_near(heads: jax.Array) -> jax.Array:
        take_from_row = partial(jnp.take, axis=1, mode="clip")
        return jax.vmap(take_from_row)(heads, near_indices).swapaxes(1, 2)

    chunks_mask = mask.for_queries(ranges)._replace(key_slots=near_slots)
    chunks = queries, jax.tree.map(take_near, kv), chunks_mask
    attended = kernel(scoring, *jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), chunks))
    return jax.tree.map(lambda x: x.reshape(batch, -1, *x.shape[2:])[:, :seq], attended)


def chunked_blockwise_attention(
    query_chunk: int,
    key_block: int,
    scoring: Scoring,
    q: Heads,
    cached: KeyValues,
    mask: Mask,
    loop: Loop = exact_loop,
) -> Attended:
    """`blockwise_attention` on a chunk of queries at a time, which can then skip more blocks."""

    def attend_chunk(queries: Heads, ranges: KeyRanges) -> Attended:
        chunk_mask = mask.for_queries(ranges)
        return blockwise_attention(loop, key_block, scoring, queries, cached, chunk_mask)

    return map_query_chunks(attend_chunk, query_chunk, q, mask.ranges)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def blockwise_attention(
    loop: Loop, size: int, scoring: Scoring, q: Heads, cached: Cached, mask: Mask
) -> Attended:
    """Over a cache, of which it reads only the blocks of `size` slots that some query sees."""
    capacity = cached.length
    last_block = jnp.minimum(mask.ranges.latest(), capacity - 1) // size
    first_block = jnp.minimum(mask.ranges.earliest() // size, last_block)

    def add_block(index: jax.Array, so_far: OnlineSoftmax) -> OnlineSoftmax:
        first_slot = (first_block + index) * size
        start = jnp.minimum(first_slot, capacity - size)  # the last block may overlap another
        slots = start + jnp.arange(size)
        is_seen = mask.ranges.contain(slots) & (slots >= first_slot)
        return so_far.add(scoring, q, cached.block(start, size), is_seen)

    blocks = Count(
        needed=last_block - first_block + 1,
        usual=-(-q.shape[1] // size),
        most=-(-capacity // size),
    )
    stored = cached.stack if isinstance(cached, StackedLayer) else cached
    empty = partial(OnlineSoftmax.empty, q, stored.values.shape[-1])
    return loop(blocks, add_block, empty).result(scoring, q.dtype)


@blockwise_attention.defjvp
def _blockwise_jvp(
    loop: Loop,
    size: int,
    scoring: Scoring,
    primals: tuple[Heads, Cached, Mask],
    tangents: tuple[Heads, Cached, Mask],
) -> tuple[Attended, Attended]:
    """A loop of unknown length can't be run backwards, so derivatives read the whole cache."""

    def attend(q: Heads, cached: Cached, mask: Mask) -> Attended:
        return query_chunked_attention(QUERY_CHUNK, scoring, q, unstacked(cached), mask)

    return jax.jvp(attend, primals, tangents)


def map_query_chunks(
    attend: Callable[[Heads, PerQuery], Attended], size: int, q: Heads, per_query: PerQuery
) -> Attended:
    """`attend(q, per_query)`, in a loop over chunks of `size` queries."""
    batch, seq = q.shape[:2]
    if seq <= size:
        return attend(q, per_query)
    chunks = jax.tree.map(lambda x: _in_chunks(size, x).swapaxes(0, 1), (q, per_query))
    attended = jax.lax.map(lambda chunk: attend(*chunk), chunks)

    def joined(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(batch, -1, *x.shape[3:])[:, :seq]

    return jax.tree.map(joined, attended)


def _in_chunks(size: int, x: jax.Array) -> jax.Array:
    """From (batch, seq, ...) to (batch, chunks, size, ...). Copies of the last query fill it up."""
    margins = [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, margins, "edge").reshape(len(x), -1, size, *x.shape[2:])
