"""Random pools of pages, and the attention that NumPy computes from each row's own keys."""

import jax
import numpy as np

from jaxmodels.kernels import paged
from jaxmodels.kernels.attention import KeyValues, Scoring, TokenSlots
from tests.common import assert_close


def case(seq=1, head_dim=16, page_size=8, dtype="float32", layer=None, seed=0, **scoring):
    """A form's arguments, which queries are real, and what they should get."""
    rng, (rows, kv_heads, heads, width) = np.random.default_rng(seed), (3, 2, 3, 8)
    scoring, pages = Scoring(0.3, **scoring), rng.permutation(rows * width).reshape(rows, width)
    shape = 2, 1, 2, kv_heads, pages.size * page_size, head_dim
    pool = KeyValues(*rng.normal(size=shape).astype(np.float32))
    held = [x[0, layer or 0] for x in pool]
    pool = KeyValues(*(x[:, 0] for x in pool)) if layer is None else pool
    if dtype == "float16":
        pool, held = KeyValues(*map(np.float16, pool)), np.float32(np.float16(held))
    if dtype == "bfloat16 bits":
        pool = KeyValues(*(x.astype(jax.numpy.bfloat16).view(paged.BFLOAT16_BITS) for x in pool))
        held = np.float32(np.array(held, jax.numpy.bfloat16))
    if dtype == "int8":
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
