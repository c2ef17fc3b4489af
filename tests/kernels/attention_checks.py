"""What every attention kernel must compute, by torch in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxmodels.kernels.attention import KeyValues, TokenSlots
from jaxmodels.kernels.attention.masks import Mask
from tests.kernels.masks_by_hand import padded_rows, who_sees_whom

KV_HEADS, GROUP = 2, 3
SINK = 1.5  # the score of a key with no value, which joins the softmax if the log-sum-exp is asked


def attention_in_torch(scoring, q, keys, values, sees):
    scores = torch.einsum("bsghd,bgkd->bghsk", q, keys) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores = scores.masked_fill(~torch.tensor(sees)[:, None, None], -1e30)
    sink = torch.full_like(scores[..., :1], SINK if scoring.returns_log_sum_exp else -1e31)
    weights = torch.cat([scores, sink], dim=-1).softmax(-1)[..., :-1]
    return torch.einsum("bghsk,bgkd->bsghd", weights, values)


def attention_by(kernel, scoring, q, kv, mask):
    attended = kernel(scoring, q, kv, mask)
    if scoring.returns_log_sum_exp:
        attended = attended.scaled(jax.nn.sigmoid(attended.log_sum_exp - SINK))
    return attended.values


def draw(dtype, head_dim, seq, keys, seed=0, value_dim=None):
    rng = np.random.default_rng(seed)
    shapes = [
        (2, seq, KV_HEADS, GROUP, head_dim),
        (2, KV_HEADS, keys, head_dim),
        (2, KV_HEADS, keys, value_dim or head_dim),
    ]
    return tuple(rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes)


def wide(arrays):
    return tuple(torch.tensor(np.float64(x)) for x in arrays)


def assert_near(actual, expected):
    """Within a few roundings of its dtype, as a whole and in its worst entry."""
    limit = max(2 * float(jnp.finfo(actual.dtype).eps), 1e-5)
    actual, expected = np.float64(actual), expected.detach().numpy()
    assert np.linalg.norm(actual - expected) <= limit * np.linalg.norm(expected)
    assert np.abs(actual - expected).max() <= 4 * limit * np.abs(expected).max()


def without_cache(kernel, scoring, pattern, tokens):
    """The kernel's function of q, k and v, and torch's. Both give zeros at padding."""
    is_real = tokens.token_mask[:, :, None, None, None]
    sees = who_sees_whom(tokens, pattern)

    def in_jax(q, keys, values):
        mask = Mask.among(tokens, pattern)
        return attention_by(kernel, scoring, q, KeyValues(keys, values), mask) * is_real

    return in_jax, lambda *qkv: attention_in_torch(scoring, *qkv, sees) * torch.tensor(is_real)


def check_values_and_gradients(
    kernel, scoring, pattern, seq, *, dtype="float32", head_dim=8, value_dim=None, **rows
):
    in_jax, in_torch = without_cache(kernel, scoring, pattern, padded_rows(seq, **rows))
    qkv = draw(dtype, head_dim, seq, seq, value_dim=value_dim)
    gradient, *_ = draw(dtype, value_dim or head_dim, seq, seq, seed=1)

    @jax.jit
    def value_and_gradients(qkv, gradient):
        return in_jax(*qkv), *jax.vjp(in_jax, *qkv)[1](gradient)

    value, gradients = torch.autograd.functional.vjp(in_torch, wide(qkv), wide([gradient])[0])
    for pair in zip(value_and_gradients(qkv, gradient), (value, *gradients), strict=True):
        assert_near(*pair)


def check_with_cache(
    kernel,
    scoring,
    pattern,
    seq,
    cached_counts,
    *,
    dtype="float32",
    head_dim=8,
    value_dim=None,
    span=0,
):
    """For each pair of counts of cached tokens. The first row's new ones start with padding.

    The last `span` new tokens see each other both ways.
    """
    ahead = np.int32(np.arange(seq)[::-1] * (np.arange(seq) >= seq - span))[None].repeat(2, axis=0)
    capacity = np.max(cached_counts) + seq + 3
    is_real = np.arange(seq) >= np.array([[seq // 4], [0]])
    qkv = draw(dtype, head_dim, seq, capacity, value_dim=value_dim)

    @jax.jit
    def attend(q, keys, values, tokens):
        mask = Mask.over_cache(tokens, pattern)
        return attention_by(kernel, scoring, q, KeyValues(keys, values), mask)

    for counts in cached_counts:
        slots = np.int32(np.array(counts)[:, None] + is_real.cumsum(axis=1) - is_real)
        actual = np.asarray(attend(*qkv, TokenSlots(is_real, slots, ahead=ahead if span else None)))
        query, key = slots[..., None], np.arange(capacity)
        chunk = pattern.chunk or capacity
        sees = (key <= query + ahead[..., None]) & (query - key < (pattern.window or capacity))
        sees &= key // chunk == query // chunk
        expected = attention_in_torch(scoring, *wide(qkv), sees)
        assert_near(actual[is_real], expected[is_real])


def check_transformations(kernel, scoring, pattern, seq, *, dtype="float32", head_dim=8):
    in_jax, in_torch = without_cache(kernel, scoring, pattern, padded_rows(seq))
    qkv, tangents = (draw(dtype, head_dim, seq, seq, seed) for seed in (0, 1))
    pushed = torch.autograd.functional.jvp(in_torch, wide(qkv), wide(tangents))[1]
    assert_near(jax.jit(partial(jax.jvp, in_jax))(qkv, tangents)[1], pushed)

    (q, *kv), (tangent, *_) = qkv, tangents
    queries = np.stack([q, tangent])  # and the keys and values aren't mapped

    def loss(q):
        return jnp.square(in_jax(q, *kv).astype(jnp.float32)).sum()

    def torch_loss(q):
        return in_torch(q, *wide(kv)).square().sum()

    values = torch.stack([in_torch(q, *wide(kv)) for q in wide(queries)])
    assert_near(jax.jit(jax.vmap(lambda q: in_jax(q, *kv)))(queries), values)
    gradients = torch.stack([torch.func.grad(torch_loss)(q) for q in wide(queries)])
    assert_near(jax.jit(jax.vmap(jax.grad(loss)))(queries), gradients)
    assert_near(jax.jit(jax.grad(lambda x: jax.vmap(loss)(x).sum()))(queries), gradients)
    second = torch.autograd.functional.hvp(torch_loss, *wide([q, tangent]))[1]
    assert_near(jax.jit(partial(jax.jvp, jax.grad(loss)))((q,), (tangent,))[1], second)
