"""Causal attention through a platform's fused kernel, for any padding, length and cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmodels.kernels.attention import (
    QUERY_CHUNK,
    Heads,
    KeyValues,
    Scoring,
    TokenSlots,
    map_query_chunks,
    query_chunked_attention,
    skipping_attention,
)
from jaxmodels.kernels.derivatives import with_own_gradient, with_plain_derivatives
from jaxmodels.kernels.dot import zeros_after

Documents = Int[Array, "batch seq"] | None


@dataclass(frozen=True)
class FusedAttention(ABC):
    """A form that is called like `dense_attention`, and is made of a kernel's two plainest uses."""

    masked_chunk: ClassVar[int] = 2048  # queries whose mask is spelt out at once

    @property
    def trained_chunk(self) -> int:
        """The same, where the kernel's own backward pass may follow."""
        return self.masked_chunk

    @abstractmethod
    def causal(self, scoring: Scoring, q: Heads, kv: KeyValues, documents: Documents) -> Heads:
        """Each token sees itself and those before it in its document. There is no padding."""

    @abstractmethod
    def masked(
        self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Bool[Array, "batch seq keys"]
    ) -> Heads:
        """Each token sees what `mask` says, which already takes the window into account."""

    def __call__(
        self,
        scoring: Scoring,
        q: Heads,
        new: KeyValues,
        cached: KeyValues | None,
        tokens: TokenSlots,
    ) -> Heads:
        plain = partial(query_chunked_attention, QUERY_CHUNK, scoring)
        if cached is not None:
            kernel = partial(self._with_cache, scoring)
            return with_plain_derivatives(kernel, plain, q, new, cached, tokens)
        return with_own_gradient(
            lambda qkv, tokens: self._without_cache(scoring, qkv[0], KeyValues(*qkv[1:]), tokens),
            lambda qkv, tokens: plain(qkv[0], KeyValues(*qkv[1:]), None, tokens),
            (q, *new),
            tokens,
        )

    def of_some_queries(
        self, scoring: Scoring, q: Heads, kv: KeyValues, queries: TokenSlots, keys: TokenSlots
    ) -> Heads:
        """A form that is called like `skipping_attention`."""

        def attend(some: Heads, kv: KeyValues, own: TokenSlots, keys: TokenSlots) -> Heads:
            # Padding sees the first key, since seeing none could give a gradient of NaN.
            visible, first = own.sees(keys, scoring.window), jnp.arange(kv.length) == 0
            return self.masked(
                scoring, some, kv, jnp.where(own.token_mask[..., None], visible, first)
            )

        def kernel(qkv: tuple, tokens: tuple) -> Heads:
            size = min(self.trained_chunk, qkv[0].shape[1])
            return _in_chunks(attend, size, qkv[0], KeyValues(*qkv[1:]), *tokens)

        def plain(qkv: tuple, tokens: tuple) -> Heads:
            return skipping_attention(QUERY_CHUNK, scoring, qkv[0], KeyValues(*qkv[1:]), *tokens)

        return with_own_gradient(kernel, plain, (q, *kv), (queries, keys))

    def _without_cache(
        self, scoring: Scoring, q: Heads, new: KeyValues, tokens: TokenSlots
    ) -> Heads:
        # With the padding moved last, causality hides it, and the kernel skips half of the work.
        order = jnp.argsort(~tokens.token_mask, axis=1)
        kv = KeyValues(*(_reordered(x, order, 2) for x in new))
        documents = None if tokens.documents is None else _reordered(tokens.documents, order, 1)
        attended = self.causal(scoring, _reordered(q, order, 1), kv, documents)
        return _reordered(attended, jnp.argsort(order, axis=1), 1)

    def _with_cache(
        self, scoring: Scoring, q: Heads, new: KeyValues, cached: KeyValues, tokens: TokenSlots
    ) -> Heads:
        # A kernel's causal mask starts at the first key, so a later chunk needs its mask spelt out.
        def attend(queries: Heads, own: TokenSlots) -> Heads:
            mask = own.causal_mask(jnp.arange(cached.length), scoring.window)
            return self.masked(scoring, queries, cached, mask)

        return jax.lax.cond(
            (tokens.slots[:, 0] == 0).all(),
            partial(self._without_cache, scoring, q, new, tokens),
            partial(map_query_chunks, attend, self.masked_chunk, q, tokens),
        )


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_chunks(
    attend: Callable, size: int, q: Heads, kv: KeyValues, queries: TokenSlots, keys: TokenSlots
) -> Heads:
    """`size` queries at a time, which the backward pass computes again.

    With JAX's own loops, XLA would make the zeros that they start from for all layers at once.
    """

    def write(index: jax.Array, attended: Heads) -> Heads:
        start, (some, own) = _chunk(index, size, (q, queries))
        return jax.lax.dynamic_update_slice_in_dim(attended, attend(some, kv, own, keys), start, 1)

    return jax.lax.fori_loop(0, -(-q.shape[1] // size), write, zeros_after(q, q.shape, q.dtype))


def _in_chunks_backward(attend: Callable, size: int, saved: tuple, gradient: Heads) -> tuple:
    q, kv, queries, keys = saved

    def add(index: jax.Array, totals: tuple) -> tuple:
        start, (some, own, given, before) = _chunk(index, size, (q, queries, gradient, totals[0]))
        is_new = (start + jnp.arange(size) >= index * size)[:, None, None, None]
        pull_back = jax.vjp(lambda some, kv: attend(some, kv, own, keys), some, kv)[1]
        of_some, of_kv = pull_back(jnp.where(is_new, given, 0))
        of_q = jax.lax.dynamic_update_slice_in_dim(totals[0], before + of_some, start, 1)
        return of_q, jax.tree.map(jnp.add, totals[1], of_kv)

    wide = jax.tree.map(lambda x: zeros_after(gradient, x.shape, jnp.float32), kv)
    zeros = zeros_after(gradient, q.shape, q.dtype), wide
    of_q, of_kv = jax.lax.fori_loop(0, -(-q.shape[1] // size), add, zeros)
    return of_q, jax.tree.map(lambda total, x: total.astype(x.dtype), of_kv, kv), None, None


_in_chunks.defvjp(
    lambda attend, size, *args: (_in_chunks(attend, size, *args), args), _in_chunks_backward
)


def _chunk(index: jax.Array, size: int, arrays: tuple) -> tuple[jax.Array, tuple]:
    """Where it starts, and those tokens of each array. The last may overlap the one before."""
    start = jnp.minimum(index * size, arrays[0].shape[1] - size)
    return start, jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 1), arrays)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _reordered(x: jax.Array, order: Int[Array, "batch seq"], axis: int) -> jax.Array:
    """Its gradient is the inverse permutation. JAX's own would be a scatter into zeros."""
    return jax.vmap(partial(jnp.take, axis=axis - 1, mode="clip"))(x, order)


_reordered.defvjp(
    lambda x, order, axis: (_reordered(x, order, axis), order),
    lambda axis, order, gradient: (_reordered(gradient, jnp.argsort(order, axis=1), axis), None),
)
