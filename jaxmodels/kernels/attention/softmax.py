"""The arithmetic that the XLA kernels share: over all the keys at once, or a block at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxmodels.kernels.attention.interface import Attended, Heads, KeyValues, Scoring
from jaxmodels.kernels.attention.masks import MASKED
from jaxmodels.kernels.dot import precision_for, zeros_after

Scores = Float[Array, "batch kv_heads heads seq keys"]
Bias = Float[Array, "#batch #kv_heads #heads #seq keys"]  # to add to the scores
IsSeen = Bool[Array, "batch seq keys"]


def softmax_attention(
    scoring: Scoring,
    q: Heads,
    kv: KeyValues,
    bias: Bias,
    dropout: Callable[[Scores], Scores] | None = None,
) -> Attended:
    """Over all the keys at once. The result has the weights."""
    scores = _scores(scoring, q, kv) + bias
    weights = softmax(scores)
    if dropout is not None:
        weights = dropout(weights)
    values = _weighted_values(weights.astype(q.dtype), kv.values)
    log_sum_exp = jax.nn.logsumexp(scores, axis=-1) if scoring.returns_log_sum_exp else None
    return _with_seq_first(Attended(values.astype(q.dtype), log_sum_exp, weights))


class OnlineSoftmax(NamedTuple):
    """Attention over the keys so far, to which more can be added (Milakov and Gimelshein, 2018)."""

    top: Float[Array, "batch kv_heads heads seq 1"]  # the highest score, which weighs 1
    total: Float[Array, "batch kv_heads heads seq 1"]  # of the weights
    weighted: Float[Array, "batch kv_heads heads seq value_dim"]  # the values' sum by those weights

    @classmethod
    def empty(cls, q: Heads, value_dim: int) -> "OnlineSoftmax":
        batch, seq, kv_heads, heads, _ = q.shape
        shape = (batch, kv_heads, heads, seq, value_dim)
        zeros = zeros_after(jax.lax.stop_gradient(q), shape, jnp.float32)
        return cls(zeros[..., :1] + MASKED, zeros[..., :1], zeros)

    def add(
        self,
        scoring: Scoring,
        q: Heads,
        block: KeyValues,
        is_seen: IsSeen,
        bias: Bias | None = None,
    ) -> "OnlineSoftmax":
        scores = _scores(scoring, q, block) + as_bias(is_seen)
        if bias is not None:
            scores += bias
        top = jax.lax.stop_gradient(jnp.maximum(self.top, scores.max(axis=-1, keepdims=True)))
        weights = jnp.exp(scores - top)
        shrink = jnp.exp(self.top - top)
        total = self.total * shrink + weights.sum(axis=-1, keepdims=True)
        weighted = self.weighted * shrink + _weighted_values(weights.astype(q.dtype), block.values)
        return OnlineSoftmax(top, total, weighted)

    def result(self, scoring: Scoring, dtype: DTypeLike) -> Attended:
        total = jnp.where(self.total == 0, 1, self.total)  # it is 0 only if no keys were added
        values = (self.weighted / total).astype(dtype)
        log_sum_exp = (self.top + jnp.log(total))[..., 0] if scoring.returns_log_sum_exp else None
        return _with_seq_first(Attended(values, log_sum_exp))


def as_bias(is_seen: IsSeen) -> Bias:
    """Adding a mask to the scores saves less for the backward pass than `where` does."""
    return jnp.where(is_seen, 0, MASKED)[:, None, None]


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    """Squash `x` smoothly into the range from -cap to cap."""
    return x if cap is None else cap * jnp.tanh(x / cap)


@jax.custom_jvp
def softmax(scores: Scores) -> Scores:
    """Over the last axis. On some JAX versions, `jax.nn.softmax` saves two arrays of this size."""
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@softmax.defjvp
def _softmax_jvp(primals: tuple[Scores], tangents: tuple[Scores]) -> tuple[Scores, Scores]:
    weights = softmax(*primals)
    (tangent,) = tangents
    return weights, weights * (tangent - (weights * tangent).sum(axis=-1, keepdims=True))


def _scores(scoring: Scoring, q: Heads, kv: KeyValues) -> Scores:
    q = jnp.moveaxis(q, 1, 3)
    if scoring.is_latent:  # in two products, since joining the keys and values would copy them
        for_keys, for_values = jnp.split(q, [kv.keys.shape[-1]], axis=-1)
        products = _product(for_keys, kv.keys, 3) + _product(for_values, kv.values, 3)
    else:
        products = _product(q, kv.keys, summed_axis=3)
    return soft_cap(products * scoring.scale, scoring.softcap)


def _weighted_values(weights: Scores, values: jax.Array) -> jax.Array:
    return _product(weights, values, summed_axis=2)


def _product(left: jax.Array, right: jax.Array, summed_axis: int) -> jax.Array:
    """In float32. Not einsum, which may swap its operands and so transpose the cache."""
    dtype = jnp.result_type(left, right)
    dims = ((left.ndim - 1,), (summed_axis,)), ((0, 1), (0, 1))
    return jax.lax.dot_general(
        left.astype(dtype), right.astype(dtype), dims, precision_for(dtype), jnp.float32
    )


def _with_seq_first(attended: Attended) -> Attended:
    return jax.tree.map(lambda x: jnp.moveaxis(x, 3, 1), attended)
