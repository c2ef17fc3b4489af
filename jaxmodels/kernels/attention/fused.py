"""Making a `Kernel` for any mask, padding and cache out of an accelerator's fused attention.

cuDNN and splash each have two uses: with a built-in mask, of which they skip the hidden blocks, and
with a mask that is written out. A subclass of `FusedAttention` wraps those two. This module picks
between them, and adds the derivatives that such kernels lack.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxmodels.kernels.attention.interface import (
    MASK_CHUNK,
    QUERY_CHUNK,
    Attended,
    Heads,
    Kernel,
    KeyValues,
    Scoring,
)
from jaxmodels.kernels.attention.masks import NO_SLOT, KeyRanges, Mask
from jaxmodels.kernels.attention.plain import (
    local_attention,
    map_query_chunks,
    query_chunked_attention,
)
from jaxmodels.kernels.derivatives import with_own_gradient, with_plain_derivatives
from jaxmodels.kernels.dot import zeros_after
from jaxmodels.sharding.layout import pad_to

PerQuery = TypeVar("PerQuery")  # a pytree of arrays that begin with (batch, seq)
Inputs = tuple[Heads, KeyValues, Mask]
Gradients = tuple[Heads, KeyValues, None]

_plain_attention = partial(query_chunked_attention, QUERY_CHUNK)


@dataclass(frozen=True)
class FusedAttention(ABC):
    """A `Kernel`. Both abstract methods get keys and values of one width.

    They must return the log-sum-exp if it is asked for, but needn't differentiate it.
    """

    mask_chunk: ClassVar[int] = MASK_CHUNK

    @property
    def training_mask_chunk(self) -> int:
        """How many queries' mask is written out at once, where a backward pass may follow."""
        return self.mask_chunk

    @abstractmethod
    def banded(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        """With a built-in mask. `mask` is a band. Padding is last, but for a two-sided window."""

    @abstractmethod
    def masked(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        """With any `mask`, written out."""

    def __call__(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        if mask.is_over_cache:
            over_cache = partial(with_equal_widths, self._over_cache, scoring)
            plain = partial(_plain_attention, scoring)
            return with_plain_derivatives(over_cache, plain, q, kv, mask)
        kernel: Kernel = self._band if mask.is_band else self._irregular
        if scoring.returns_log_sum_exp:
            kernel = partial(_differentiating_log_sum_exp, kernel)
        return attend_with_own_gradient(kernel, scoring, q, kv, mask)

    def _band(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        """A built-in mask goes by index. With the padding moved last, that is the slot."""
        if mask.pattern.has_two_sided_window:  # which itself goes by index
            return self.banded(scoring, q, kv, mask)
        order = jnp.argsort(mask.slots_of_keys(kv.length) == NO_SLOT, axis=1)
        q, mask = jax.tree.map(lambda x: _reordered(x, order, 1), (q, mask))
        kv = jax.tree.map(lambda x: _reordered(x, order, 2), kv)
        return _in_original_order(self.banded(scoring, q, kv, mask), order)

    def _irregular(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        """For any other mask, such as that of a device's part of the queries."""

        def in_chunks(scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
            size = min(self.training_mask_chunk, q.shape[1])
            return _recomputing_chunks(self.masked, size, scoring, q, kv, mask)

        if mask.pattern.has_two_sided_window:
            return local_attention(in_chunks, scoring, q, kv, mask)
        return in_chunks(scoring, q, kv, mask)

    def _over_cache(self, scoring: Scoring, q: Heads, cached: KeyValues, mask: Mask) -> Attended:
        """A built-in mask starts at the first key, so it serves only a prompt's first chunk."""

        def attend_chunk(queries: Heads, ranges: KeyRanges) -> Attended:
            return self.masked(scoring, queries, cached, mask.for_queries(ranges))

        in_chunks = partial(map_query_chunks, attend_chunk, self.mask_chunk, q, mask.ranges)
        if not mask.is_band:
            return in_chunks()
        new_tokens = (~mask.ranges.is_empty).sum(axis=1)
        was_empty = (mask.ranges.last.max(axis=1) < new_tokens).all()
        built_in = partial(self._over_fresh_cache, scoring, q, cached, mask)
        return jax.lax.cond(was_empty, built_in, in_chunks)

    def _over_fresh_cache(
        self, scoring: Scoring, q: Heads, cached: KeyValues, mask: Mask
    ) -> Attended:
        """The cache holds only the queries' own keys, and has left their padding out."""
        seq = q.shape[1]
        order = jnp.argsort(mask.ranges.is_empty, axis=1)
        q, mask = jax.tree.map(lambda x: _reordered(x, order, 1), (q, mask))
        is_filled = ~mask.ranges.is_empty

        def filled_slots(heads: jax.Array) -> jax.Array:
            heads = pad_to(heads[:, :, :seq], [*heads.shape[:2], seq])
            return jnp.where(is_filled[:, None, :, None], heads, 0)  # the rest may hold anything

        kv = jax.tree.map(filled_slots, cached)
        mask = mask._replace(key_slots=jnp.where(is_filled, jnp.arange(seq), NO_SLOT))
        return _in_original_order(self.banded(scoring, q, kv, mask), order)


def attend_with_own_gradient(
    kernel: Kernel, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """For a kernel that has a backward pass but no other derivative, and takes only one width."""
    return with_own_gradient(
        lambda qkv, mask: with_equal_widths(kernel, scoring, qkv[0], qkv[1], mask),
        lambda qkv, mask: _plain_attention(scoring, qkv[0], qkv[1], mask),
        (q, kv),
        mask,
    )


def with_equal_widths(
    kernel: Kernel, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """Call `kernel` with the narrower of the keys and the values padded with zeros."""
    if scoring.is_latent:
        kv = kv._replace(keys=jnp.concatenate([kv.keys, kv.values], axis=-1))
        scoring = replace(scoring, is_latent=False)
    value_dim = kv.values.shape[-1]
    width = max(q.shape[-1], value_dim)
    q, kv = jax.tree.map(lambda x: pad_to(x, [*x.shape[:-1], width]), (q, kv))
    attended = kernel(scoring, q, kv, mask)
    return attended._replace(values=attended.values[..., :value_dim])


def padded_tokens(q: Heads, kv: KeyValues, mask: Mask, seq: int, length: int) -> Inputs:
    """Padded to `seq` queries and `length` keys, with tokens that neither see nor are seen."""

    def lengthen(x: jax.Array, size: int, fill: int) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, size - x.shape[1])], constant_values=fill)

    padded_mask = mask._replace(
        ranges=KeyRanges(lengthen(mask.ranges.first, seq, 0), lengthen(mask.ranges.last, seq, -1)),
        key_slots=lengthen(mask.slots_of_keys(kv.length), length, NO_SLOT),
        segments=None if mask.segments is None else lengthen(mask.segments, seq, 0),
    )
    padded_kv = jax.tree.map(lambda x: pad_to(x, [*x.shape[:2], length]), kv)
    return pad_to(q, [len(q), seq]), padded_kv, padded_mask


def written_out(mask: Mask, length: int) -> jax.Array:
    """A query that sees nothing is shown the first key, or a kernel's gradient could be NaN."""
    return jnp.where(mask.ranges.is_empty[..., None], jnp.arange(length) == 0, mask.dense(length))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiating_log_sum_exp(
    kernel: Kernel, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """`kernel`, with a gradient through the log-sum-exp. The scores must have no soft cap."""
    return kernel(scoring, q, kv, mask)


def _log_sum_exp_forward(
    kernel: Kernel, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> tuple[Attended, Inputs]:
    return kernel(scoring, q, kv, mask), (q, kv, mask)


def _log_sum_exp_backward(
    kernel: Kernel, scoring: Scoring, inputs: Inputs, gradient: Attended
) -> Gradients:
    """The derivative of the log-sum-exp by a score is that score's weight.

    So a query's gradient is its weighted sum of the keys, and a key's is its weighted sum of the
    queries. The kernel gives both, forwards and backwards, when the keys stand in for the values.
    """
    q, kv, mask = inputs
    values_only = replace(scoring, returns_log_sum_exp=False)

    def attend(q: Heads, keys: jax.Array, values: jax.Array) -> Heads:
        return kernel(values_only, q, KeyValues(keys, values), mask).values

    q_grad, keys_grad, values_grad = jax.vjp(attend, q, *kv)[1](gradient.values)

    assert gradient.log_sum_exp is not None
    factor = scoring.scale * gradient.log_sum_exp[..., None]
    weighted_keys, pull_back = jax.vjp(partial(attend, q, kv.keys), kv.keys)
    (weighted_queries,) = pull_back((factor * q).astype(q.dtype))
    q_grad += (factor * weighted_keys).astype(q.dtype)
    return q_grad, KeyValues(keys_grad + weighted_queries, values_grad), None


_differentiating_log_sum_exp.defvjp(_log_sum_exp_forward, _log_sum_exp_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _recomputing_chunks(
    kernel: Kernel, size: int, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """`kernel` on `size` queries at a time, which the backward pass computes again.

    With JAX's own loops, XLA would make the zeros that they start from for all layers at once.
    """

    def write_chunk(index: jax.Array, attended: Attended) -> Attended:
        start, (queries, ranges) = _chunk(index, size, (q, mask.ranges))
        chunk = kernel(scoring, queries, kv, mask.for_queries(ranges))
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
        return jax.tree.map(write, attended, chunk)

    zeros = Attended(zeros_after(q, q.shape, q.dtype))
    if scoring.returns_log_sum_exp:
        zeros = zeros._replace(log_sum_exp=zeros_after(q, q.shape[:-1], jnp.float32))
    return jax.lax.fori_loop(0, -(-q.shape[1] // size), write_chunk, zeros)


def _chunks_forward(
    kernel: Kernel, size: int, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> tuple[Attended, Inputs]:
    return _recomputing_chunks(kernel, size, scoring, q, kv, mask), (q, kv, mask)


def _chunks_backward(
    kernel: Kernel, size: int, scoring: Scoring, inputs: Inputs, gradient: Attended
) -> Gradients:
    q, kv, mask = inputs

    def add_chunk(index: jax.Array, totals: tuple[Heads, KeyValues]) -> tuple[Heads, KeyValues]:
        q_total, kv_total = totals
        per_query = q, mask.ranges, gradient.values, q_total
        start, (queries, ranges, values_grad, q_so_far) = _chunk(index, size, per_query)
        is_new = (start + jnp.arange(size) >= index * size)[:, None, None, None]

        def attend(queries: Heads, kv: KeyValues) -> Heads:
            return kernel(scoring, queries, kv, mask.for_queries(ranges)).values

        q_grad, kv_grad = jax.vjp(attend, queries, kv)[1](jnp.where(is_new, values_grad, 0))
        q_total = jax.lax.dynamic_update_slice_in_dim(q_total, q_so_far + q_grad, start, 1)
        return q_total, jax.tree.map(jnp.add, kv_total, kv_grad)

    q_zeros = zeros_after(gradient.values, q.shape, q.dtype)
    kv_zeros = jax.tree.map(lambda x: zeros_after(gradient.values, x.shape, jnp.float32), kv)
    q_total, kv_total = jax.lax.fori_loop(0, -(-q.shape[1] // size), add_chunk, (q_zeros, kv_zeros))
    return q_total, jax.tree.map(lambda total, x: total.astype(x.dtype), kv_total, kv), None


_recomputing_chunks.defvjp(_chunks_forward, _chunks_backward)


def _chunk(index: jax.Array, size: int, arrays: PerQuery) -> tuple[jax.Array, PerQuery]:
    """Where a chunk starts, and its part of each array. The last may overlap the one before."""
    seq = jax.tree.leaves(arrays)[0].shape[1]
    start = jnp.minimum(index * size, seq - size)
    return start, jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 1), arrays)


def _in_original_order(attended: Attended, order: Int[Array, "batch seq"]) -> Attended:
    inverse = jnp.argsort(order, axis=1)
    return jax.tree.map(lambda x: _reordered(x, inverse, 1), attended)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _reordered(x: jax.Array, order: Int[Array, "batch seq"], axis: int) -> jax.Array:
    """Its gradient is the inverse permutation. JAX's own would be a scatter into zeros."""
    return jax.vmap(partial(jnp.take, axis=axis - 1, mode="clip"))(x, order)


def _reordered_forward(x: jax.Array, order: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    return _reordered(x, order, axis), order


def _reordered_backward(axis: int, order: jax.Array, gradient: jax.Array) -> tuple[jax.Array, None]:
    return _reordered(gradient, jnp.argsort(order, axis=1), axis), None


_reordered.defvjp(_reordered_forward, _reordered_backward)
