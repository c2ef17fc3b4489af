"""Each form of attention over pages, against NumPy on the rows' own keys."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pallas_tpu

from jaxmodels.kernels import paged
from jaxmodels.kernels.attention import KeyValues, Scoring, TokenSlots, dense_attention
from jaxmodels.kernels.pallas_paged import gpu_paged_attention, tpu_paged_attention
from tests.common import assert_close


def case(seq=1, head_dim=16, page_size=8, int8=False, layer=None, seed=0, **scoring):
    """A form's arguments, which queries are real, and what they should get."""
    rng, (rows, kv_heads, heads, width) = np.random.default_rng(seed), (3, 2, 3, 8)
    scoring, pages = Scoring(0.3, **scoring), rng.permutation(rows * width).reshape(rows, width)
    shape = 2, 1, 2, kv_heads, pages.size * page_size, head_dim
    pool = KeyValues(*rng.normal(size=shape).astype(np.float32))
    held = [x[0, layer or 0] for x in pool]
    pool = KeyValues(*(x[:, 0] for x in pool)) if layer is None else pool
    if int8:
        pool = KeyValues(*map(paged.Int8Heads.of, pool))
        step = [np.abs(x).max(axis=-1, keepdims=True) / 127 for x in held]
        held = [np.round(x / size) * size for x, size in zip(held, step, strict=True)]
    starts = np.array([0, rng.integers(width * page_size - seq), width * page_size - seq])
    slots = (starts[:, None] + np.arange(seq)).astype(np.int32)
    is_real = np.arange(seq) < np.array([[seq], [-(-seq // 2)], [seq]])
    q = rng.normal(size=(rows, seq, kv_heads, heads, head_dim)).astype(np.float32)

    expected = np.zeros_like(q)
    for (row, column), last in np.ndenumerate(slots):
        seen = np.arange(last + 1)[-(scoring.window or 0) :]
        keys, values = (
            x[:, pages[row, seen // page_size] * page_size + seen % page_size] for x in held
        )
        scores = q[row, column] @ keys.swapaxes(1, 2) * scoring.scale
        weights = np.exp(
            scoring.softcap * np.tanh(scores / scoring.softcap) if scoring.softcap else scores
        )
        expected[row, column] = weights / weights.sum(axis=-1, keepdims=True) @ values
    table = paged.PageTable(pages[:, None].astype(np.int32), page_size)
    cached = paged.PagedLayer(pool, None if layer is None else np.int32([layer]), table)
    return (scoring, q, None, cached, TokenSlots(is_real, slots)), is_real, expected


def assert_attends(form, atol=1e-5, **options):
    args, is_real, expected = case(**options)
    found = jax.jit(form, static_argnums=0)(*args)
    assert_close(np.asarray(found)[is_real], expected[is_real], atol)


@pytest.mark.parametrize(
    "form",
    [
        partial(paged.blockwise_paged_attention, 24),
        partial(paged.gathered_paged_attention, dense_attention),
    ],
    ids=["blockwise", "gathered"],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seq": 11, "window": 5},
        {"seq": 3, "softcap": 2.0, "layer": 1},
        {"int8": True, "window": 20},
    ],
    ids=str,
)
def test_xlas_forms(form, options):
    assert_attends(form, **options)


def test_pages_that_are_not_filled_are_not_read():
    (scoring, q, _, cached, tokens), _, _ = case(window=9)
    tokens = tokens._replace(slots=np.full_like(tokens.slots, 30))
    is_seen = np.isin(np.arange(24 * 8) // 8, cached.table.pages[:, 0, 2:4])[:, None]
    poisoned = cached._replace(pool=KeyValues(*(np.where(is_seen, x, np.nan) for x in cached.pool)))
    attend = jax.jit(partial(paged.blockwise_paged_attention, 8, scoring))
    assert np.isfinite(attend(q, None, poisoned, tokens)).all()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "int8": True}], ids=str)
def test_the_gpus_kernel_when_interpreted(options):
    assert_attends(partial(gpu_paged_attention, interpret=True), page_size=16, **options)


@pytest.mark.slow
def test_the_tpus_kernel_when_interpreted():
    with pallas_tpu.force_tpu_interpret_mode():  # it rounds keys and values to bfloat16
        assert_attends(tpu_paged_attention, atol=2**-4, head_dim=128, softcap=2.0)
