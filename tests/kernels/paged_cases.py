"""Random pools of pages, and the attention that NumPy computes from each row's own keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.kernels.attention import KeyValues, Pattern, Scoring, TokenSlots
from jaxmodels.kernels.attention.masks import Mask
from jaxmodels.kernels.attention.paged import PagedLayer
from jaxmodels.kernels.paged import BFLOAT16_BITS, Int8Heads, PageTable
from tests.common import assert_close

ROWS, KV_HEADS, HEADS, PAGES_IN_A_ROW = 3, 2, 3, 8


class Case(NamedTuple):
    scoring: Scoring
    pattern: Pattern
    q: np.ndarray
    cached: PagedLayer
    tokens: TokenSlots
    values: np.ndarray  # what the real queries should get
    log_sum_exp: np.ndarray

    def run(self, kernel):
        def attend(q, cached, tokens):
            return kernel(self.scoring, q, cached, Mask.over_cache(tokens, self.pattern))

        return jax.jit(attend)(self.q, self.cached, self.tokens)


def stored_as(dtype, heads):
    """What a pool holds for float32 `heads`, and the numbers that this stands for."""
    if dtype == "int8":
        step = np.abs(heads).max(axis=-1, keepdims=True) / 127
        codes = np.round(heads / step)  # not by `Int8Heads.of`, which may break a tie otherwise
        return Int8Heads(np.int8(codes), step), codes * step
    if dtype == "bfloat16 bits":
        rounded = heads.astype(jnp.bfloat16)
        return rounded.view(BFLOAT16_BITS), np.float32(rounded)
    return heads.astype(dtype), np.float32(heads.astype(dtype))


def case(
    seq=1,
    head_dim=16,
    value_dim=None,
    page_size=8,
    dtype="float32",
    layer=None,
    seed=0,
    softcap=None,
    log_sum_exp=True,
    is_latent=False,
    query_heads=HEADS,
    span=None,  # each run of this many slots sees itself both ways, even past the last query
    **pattern,
):
    rng, length = np.random.default_rng(seed), PAGES_IN_A_ROW * page_size
    # A latent's score is a sum over its values too, and is scaled to spread as widely as a key's.
    terms = head_dim + (value_dim or head_dim) * is_latent
    scale = 0.3 * (head_dim / terms) ** 0.5
    scoring, pattern = Scoring(float(scale), softcap, log_sum_exp, is_latent), Pattern(**pattern)
    pages = np.int32(rng.permutation(ROWS * PAGES_IN_A_ROW).reshape(ROWS, -1))
    layers = () if layer is None else (2,)
    pool, held = [], []
    for channels in (head_dim, value_dim or head_dim):
        heads = np.float32(rng.normal(size=(1, *layers, KV_HEADS, ROWS * length, channels)))
        stored, numbers = stored_as(dtype, heads)
        pool.append(stored)
        held.append(numbers[0] if layer is None else numbers[0, layer])
    starts = np.array([0, rng.integers(length - seq), length - seq])
    slots = np.int32(starts[:, None] + np.arange(seq))
    is_real = np.arange(seq) < np.array([[seq], [-(-seq // 2)], [seq]])
    ahead = None if span is None else np.minimum(span - 1 - slots % span, length - 1 - slots)
    if is_latent:
        held[0] = np.concatenate(held, axis=-1)
    q = np.float32(rng.normal(size=(ROWS, seq, KV_HEADS, query_heads, held[0].shape[-1])))

    expected = np.zeros((*q.shape[:-1], value_dim or head_dim))
    totals = np.zeros(q.shape[:-1])
    for (row, column), last in np.ndenumerate(slots):
        count = last % pattern.chunk + 1 if pattern.chunk else pattern.window or length
        seen = np.arange(max(last + 1 - count, 0), last + 1 + (ahead[row, column] if span else 0))
        in_pool = pages[row, seen // page_size] * page_size + seen % page_size
        keys, values = (x[:, in_pool] for x in held)
        scores = q[row, column] @ keys.swapaxes(1, 2) * scoring.scale
        weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
        totals[row, column] = weights.sum(axis=-1)
        expected[row, column] = weights / weights.sum(axis=-1, keepdims=True) @ values
    layer = None if layer is None else np.int32([layer])
    cached = PagedLayer(KeyValues(*pool), layer, PageTable(pages[:, None], page_size))
    tokens = TokenSlots(is_real, slots, ahead=ahead)
    return Case(scoring, pattern, q, cached, tokens, expected, np.log(totals))


def assert_attends(kernel, atol=1e-5, **options):
    expected = case(**options)
    attended, is_real = expected.run(kernel), expected.tokens.token_mask
    assert_close(np.asarray(attended.values)[is_real], expected.values[is_real], atol)
    if expected.scoring.returns_log_sum_exp:
        assert_close(np.asarray(attended.log_sum_exp)[is_real], expected.log_sum_exp[is_real], atol)
