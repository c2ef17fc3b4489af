"""softmax(q k * scale + mask) v, in the forms that run on any platform."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmodels.kernels.dot import precision_for, zeros_after
from jaxmodels.kernels.loops import Count, Loop, exact_loop
from jaxmodels.pytrees import tuple_pytree

if TYPE_CHECKING:
    from jaxmodels.kernels.paged import PageTable

Heads = Float[Array, "batch seq kv_heads heads head_dim"]
HEAD_AXES = ("batch", None, "kv_heads", "heads")
SPLIT_HEAD_AXES = ("batch", "sequence", *HEAD_AXES[2:])  # where `cp` splits the tokens
KV_AXES = ("batch", "kv_heads", None, "head_dim")
STACKED_KV_AXES = ("batch", "layer", *KV_AXES[1:])

# Finite, so that a query with nothing to look at gives an average and not NaN.
MASKED = -1e30
QUERY_CHUNK = 512  # queries that attend at once, where their scores are written out
MASK_CHUNK = 2048  # queries whose mask is written out at once, for a fused kernel
FEW_QUERIES = 31  # in each row. With no more, as in a decode step, reading the cache takes the time


@dataclass(frozen=True)
class Scoring:
    """How a query scores the keys."""

    scale: float
    softcap: float | None = None
    window: int | None = None  # a query sees itself and the `window - 1` tokens before it


@tuple_pytree()
class KeyValues(NamedTuple):
    keys: Float[Array, "batch kv_heads length head_dim"]
    values: Float[Array, "batch kv_heads length head_dim"]

    @property
    def length(self) -> int:
        return self.keys.shape[-2]

    def block(self, start: jax.Array, size: int) -> "KeyValues":
        return KeyValues(*(jax.lax.dynamic_slice_in_dim(x, start, size, 2) for x in self))


@tuple_pytree()
class StackedLayer(NamedTuple):
    """One layer of a scan's cache, read and written where it lies. Taking it out would copy it."""

    stack: KeyValues  # with an axis of layers after `batch`
    layer: Int[Array, ""]

    @property
    def length(self) -> int:
        return self.stack.length

    def block(self, start: jax.Array | int, size: int) -> KeyValues:
        def take(x: jax.Array) -> jax.Array:
            rows, _, kv_heads, _, head_dim = x.shape
            corner, shape = (0, self.layer, 0, start, 0), (rows, 1, kv_heads, size, head_dim)
            return jax.lax.dynamic_slice(x, corner, shape)[:, 0]

        return KeyValues(*map(take, self.stack))


def unstacked(cached: KeyValues | StackedLayer) -> KeyValues:
    return cached.block(0, cached.length) if isinstance(cached, StackedLayer) else cached


@tuple_pytree()
class TokenSlots(NamedTuple):
    """Where a call's tokens stand, which is all that causal attention needs for a mask."""

    token_mask: Bool[Array, "batch seq"]  # false for padding
    slots: Int[Array, "batch seq"]  # how many real tokens come before each, cached ones included
    documents: Int[Array, "batch seq"] | None = None  # in a packed row, which each token is part of

    def causal_mask(self, keys: jax.Array, window: int | None) -> Bool[Array, "batch seq keys"]:
        """Whether each token sees each of the slots `keys`."""
        query, key = self.slots[:, :, None], keys[..., None, :]
        return key <= query if window is None else (key <= query) & (key > query - window)

    def sees(self, keys: "TokenSlots", window: int | None) -> Bool[Array, "batch seq keys"]:
        """Whether each token sees each of those of the same call."""
        mask = self.causal_mask(keys.slots, window) & keys.token_mask[:, None]
        if self.documents is None or keys.documents is None:
            return mask
        return mask & (self.documents[:, :, None] == keys.documents[:, None])


@tuple_pytree(static=1)
class VisibleKeys(NamedTuple):
    """All that a call's tokens can attend to, as their layer's `TokenState` returns it."""

    new: KeyValues  # of those tokens themselves
    tokens: TokenSlots  # with a cache, numbered as its slots are
    cached: KeyValues | StackedLayer | None = None  # it already holds `new`
    table: "PageTable | None" = None  # if `cached` is a pool of pages
    window: int | None = None  # of the layer that stored them


@tuple_pytree()
class Attended(NamedTuple):
    """What attention gives each query. The last two are None unless they were asked for."""

    values: Heads
    log_sum_exp: Float[Array, "batch seq kv_heads heads"] | None = None
    weights: Float[Array, "batch seq kv_heads heads keys"] | None = None

    def scaled(self, factor: Float[Array, "batch seq kv_heads heads"]) -> "Attended":
        """As if each of a query's weights had been multiplied by its `factor`."""
        values = (self.values * factor[..., None]).astype(self.values.dtype)
        weights = None if self.weights is None else self.weights * factor[..., None]
        return self._replace(values=values, weights=weights)


def explicit_attention(
    scoring: Scoring, q: Heads, kv: KeyValues, bias: jax.Array, dropout: Callable
) -> Attended:
    scores = _scores(scoring, q, kv.keys) + bias
    weights = dropout(softmax(scores))
    values = _product(weights.astype(q.dtype), kv.values, 2).astype(q.dtype)
    results = values, jax.nn.logsumexp(scores, axis=-1), weights
    return Attended(*(jnp.moveaxis(x, 3, 1) for x in results))


def biased_attention(
    scoring: Scoring, q: Heads, kv: KeyValues, bias: jax.Array, dropout: Callable = lambda x: x
) -> Heads:
    """With any `bias` that broadcasts to (batch, kv_heads, heads, seq, keys)."""
    weights = dropout(softmax(_scores(scoring, q, kv.keys) + bias))
    return jnp.moveaxis(_product(weights.astype(q.dtype), kv.values, 2), 3, 1).astype(q.dtype)


def dense_attention(
    scoring: Scoring, q: Heads, new: KeyValues, cached: KeyValues | None, tokens: TokenSlots
) -> Heads:
    """Causal attention with the whole matrix of scores. This is the reference form."""
    return biased_attention(
        scoring, q, cached or new, _bias(_visible(tokens, tokens, cached, scoring))
    )


def query_chunked_attention(
    size: int,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: KeyValues | None,
    tokens: TokenSlots,
) -> Heads:
    """`size` queries at a time, in memory that is linear in the length.

    The backward pass computes each chunk's scores again (Rabe and Staats, 2021).
    """

    @partial(jax.checkpoint, prevent_cse=False)
    def attend(queries: Heads, own: TokenSlots) -> Heads:
        bias = _bias(_visible(own, tokens, cached, scoring))
        return biased_attention(scoring, queries, cached or new, bias)

    return map_query_chunks(attend, size, q, tokens)


def triangular_attention(
    size: int, scoring: Scoring, q: Heads, new: KeyValues, cached: None, tokens: TokenSlots
) -> Heads:
    """`size` queries at a time, with only the keys up to their own. Each chunk is compiled."""

    def attend(start: int) -> Heads:
        own, earlier = slice(start, start + size), slice(start + size)
        queries, keys = (jax.tree.map(lambda x, s=s: x[:, s], tokens) for s in (own, earlier))
        kv = KeyValues(*(x[:, :, earlier] for x in new))
        return biased_attention(scoring, q[:, own], kv, _bias(queries.sees(keys, scoring.window)))

    return jnp.concatenate([attend(start) for start in range(0, q.shape[1], size)], axis=1)


def skipping_attention(
    size: int, scoring: Scoring, q: Heads, kv: KeyValues, queries: TokenSlots, keys: TokenSlots
) -> Heads:
    """For some of a row's queries, over all its keys, skipping blocks of `size` that none sees."""
    size = min(size, kv.length)

    @partial(jax.checkpoint, prevent_cse=False)
    def attend(q: Heads, own: TokenSlots) -> Heads:
        def add_block(index: jax.Array, sums: tuple) -> tuple:
            start = jnp.minimum(index * size, kv.length - size)  # so the last may overlap another
            some = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 1), keys)
            mask = own.sees(some, scoring.window) & (start + jnp.arange(size) >= index * size)
            add = partial(_add_keys, scoring, q, kv.block(start, size), mask)
            return jax.lax.cond((mask & own.token_mask[..., None]).any(), add, lambda x: x, sums)

        sums = jax.lax.fori_loop(0, -(-kv.length // size), add_block, _no_keys(q))
        return _attended(sums, q.dtype)

    return map_query_chunks(attend, size, q, queries)


def attention_with_dropout(
    drop: Callable,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: KeyValues | None,
    tokens: TokenSlots,
) -> Heads:
    """The same, with `drop(weights, first query)`. Every platform draws the same values."""

    @partial(jax.checkpoint, prevent_cse=False)
    def attend(queries: Heads, where: tuple[TokenSlots, jax.Array]) -> Heads:
        own, first = where[0], where[1][0, 0]
        bias = _bias(_visible(own, tokens, cached, scoring))
        return biased_attention(scoring, queries, cached or new, bias, lambda x: drop(x, first))

    return map_query_chunks(attend, QUERY_CHUNK, q, (tokens, jnp.indices(q.shape[:2])[1]))


def map_query_chunks(attend: Callable, size: int, q: jax.Array, tokens: Any) -> jax.Array:
    """`attend(q, tokens)`, on `size` queries at a time."""
    batch, seq = q.shape[:2]
    if seq <= size:
        return attend(q, tokens)

    def chunks(x: jax.Array) -> jax.Array:
        # Copies of the last query, since one that saw nothing could give a kernel's gradient NaN.
        padded = jnp.pad(x, [(0, 0), (0, -seq % size), *[(0, 0)] * (x.ndim - 2)], "edge")
        return padded.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    attended = jax.lax.map(lambda chunk: attend(*chunk), jax.tree.map(chunks, (q, tokens)))
    return attended.swapaxes(0, 1).reshape(batch, -1, *q.shape[2:])[:, :seq]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def blockwise_attention(
    loop: Loop,
    size: int,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: KeyValues | StackedLayer,
    tokens: TokenSlots,
) -> Heads:
    """Read only the blocks of the cache that some token sees, with an online softmax."""
    capacity, window = cached.length, scoring.window
    last = jnp.minimum(tokens.slots.max(where=tokens.token_mask, initial=0), capacity - 1)
    earliest_query = tokens.slots.min(where=tokens.token_mask, initial=last)
    first_block = 0 if window is None else jnp.maximum(earliest_query - window + 1, 0) // size

    def block(index: jax.Array) -> tuple[KeyValues, jax.Array]:
        wanted = (first_block + index) * size
        start = jnp.minimum(wanted, capacity - size)  # so the last may overlap another
        slots = start + jnp.arange(size)
        return cached.block(start, size), tokens.causal_mask(slots, window) & (slots >= wanted)

    blocks = Count(last // size - first_block + 1, -(-q.shape[1] // size), -(-capacity // size))
    return online_softmax_attention(scoring, q, block, blocks, loop)


@blockwise_attention.defjvp
def _blockwise_jvp(
    loop: Loop, size: int, scoring: Scoring, primals: tuple, tangents: tuple
) -> tuple:
    """A loop of unknown length can't be run backwards."""

    def plain(q: Heads, new: KeyValues, cached: KeyValues, tokens: TokenSlots) -> Heads:
        return query_chunked_attention(QUERY_CHUNK, scoring, q, new, unstacked(cached), tokens)

    return jax.jvp(plain, primals, tangents)


def chunked_blockwise_attention(
    queries: int,
    keys: int,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: KeyValues,
    tokens: TokenSlots,
    loop: Loop = exact_loop,
) -> Heads:
    """So many queries at a time, which then skip the blocks after them and before their window."""

    def attend(some: Heads, own: TokenSlots) -> Heads:
        return blockwise_attention(loop, keys, scoring, some, new, cached, own)

    return map_query_chunks(attend, queries, q, tokens)


def online_softmax_attention(
    scoring: Scoring, q: Heads, block: Callable, count: Count, loop: Loop
) -> Heads:
    """Over `block(0)`, `block(1)` and so on, each of which is some keys and who sees them."""

    def add_block(index: jax.Array, sums: tuple) -> tuple:
        keys, mask = block(index)
        return _add_keys(scoring, q, keys, mask, sums)

    return _attended(loop(count, add_block, partial(_no_keys, q)), q.dtype)


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    """Squash `x` smoothly into the range from -cap to cap."""
    return x if cap is None else cap * jnp.tanh(x / cap)


@jax.custom_jvp
def softmax(scores: jax.Array) -> jax.Array:
    """Over the last axis. On some JAX versions, `jax.nn.softmax` saves two of this size."""
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@softmax.defjvp
def _softmax_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    weights, (dx,) = softmax(*primals), tangents
    return weights, weights * (dx - (weights * dx).sum(axis=-1, keepdims=True))


def _no_keys(q: Heads) -> tuple:
    """An online softmax's start: the top score, the total weight and the weighted values."""
    zeros = zeros_after(jax.lax.stop_gradient(q), jnp.moveaxis(q, 1, 3).shape, jnp.float32)
    return zeros[..., :1] + MASKED, zeros[..., :1], zeros


def _add_keys(scoring: Scoring, q: Heads, block: KeyValues, mask: jax.Array, sums: tuple) -> tuple:
    scores = _scores(scoring, q, block.keys) + _bias(mask)
    top, total, weighted = sums
    new_top = jax.lax.stop_gradient(jnp.maximum(top, scores.max(axis=-1, keepdims=True)))
    weights, rescale = jnp.exp(scores - new_top), jnp.exp(top - new_top)
    total = total * rescale + weights.sum(axis=-1, keepdims=True)
    return new_top, total, weighted * rescale + _product(weights.astype(q.dtype), block.values, 2)


def _attended(sums: tuple, dtype: Any) -> Heads:
    _, total, weighted = sums  # the top score weighs 1, so only with no keys is the total less
    return jnp.moveaxis(weighted / jnp.where(total == 0, 1, total), 3, 1).astype(dtype)


def _visible(
    queries: TokenSlots, tokens: TokenSlots, cached: KeyValues | None, scoring: Scoring
) -> Bool[Array, "batch seq keys"]:
    if cached is None:
        return queries.sees(tokens, scoring.window)
    return queries.causal_mask(jnp.arange(cached.length), scoring.window)


def _bias(visible: Bool[Array, "batch seq keys"]) -> jax.Array:
    return jnp.where(visible, 0, MASKED)[:, None, None]


def _scores(
    scoring: Scoring, q: Heads, keys: jax.Array
) -> Float[Array, "batch kv_heads heads seq keys"]:
    return soft_cap(_product(jnp.moveaxis(q, 1, 3), keys, 3) * scoring.scale, scoring.softcap)


def _product(a: jax.Array, b: jax.Array, summed: int) -> jax.Array:
    """In float32. Not einsum, which may swap its operands and so transpose the cache."""
    dims = ((a.ndim - 1,), (summed,)), ((0, 1), (0, 1))
    a, b = (x.astype(jnp.result_type(a, b)) for x in (a, b))
    return jax.lax.dot_general(a, b, dims, precision_for(a.dtype), jnp.float32)
