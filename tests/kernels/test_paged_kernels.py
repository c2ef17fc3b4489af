"""Each kernel for attention over pages, against NumPy on the rows' own keys."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pallas_tpu

from jaxmodels.kernels.attention import KeyValues, Pattern, Scoring, paged, tpu_paged
from jaxmodels.kernels.attention.interface import Problem
from jaxmodels.kernels.attention.plain import dense_attention
from jaxmodels.kernels.attention.split_decode import split_decode_attention
from jaxmodels.kernels.loops import Count, padded_loop, with_enough_room
from jaxmodels.kernels.paged import Int8Heads
from tests.common import assert_close
from tests.kernels.paged_cases import assert_attends, case

KERNELS = {
    "blockwise": partial(paged.blockwise_paged_attention, 24),
    "padded blockwise": partial(paged.blockwise_paged_attention, 16, loop=padded_loop),
    "gathered": partial(paged.gathered_paged_attention, dense_attention),
}
SPLIT_DECODE = partial(split_decode_attention, 8)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("blockwise", {"value_dim": 6}),
        ("blockwise", {"seq": 11, "window": 5, "dtype": "bfloat16 bits"}),
        ("padded blockwise", {"seq": 3, "softcap": 2.0, "layer": 1, "chunk": 19}),
        ("gathered", {"seq": 3, "dtype": "int8", "layer": 1}),
        ("gathered", {"seq": 11, "window": 5}),
        ("gathered", {"seq": 3, "window": 5, "span": 30}),
        ("padded blockwise", {"seq": 3, "window": 5, "span": 30}),
        ("padded blockwise", {"value_dim": 6, "is_latent": True}),
    ],
    ids=str,
)
def test_xlas_kernels(kernel, options):
    assert_attends(KERNELS[kernel], **options)


def test_eight_bit_heads_round_to_the_nearest_127th_of_their_largest():
    codes, scales = jax.jit(Int8Heads.of)(np.float32([[-254, 3.2, 100.9], [0, 0, 0]]))
    assert codes.tolist() == [[-127, 2, 50], [0, 0, 0]]
    assert_close(scales, [[2], [0]], 1e-6)


def test_pages_that_are_not_filled_are_not_read():
    given = case(window=9)
    is_seen = np.isin(np.arange(24 * 8) // 8, given.cached.table.pages[:, 0, 2:4])[:, None]
    pool = KeyValues(*(np.where(is_seen, x, np.nan) for x in given.cached.pool))
    tokens = given.tokens._replace(slots=np.full_like(given.tokens.slots, 30))
    poisoned = given._replace(cached=given.cached._replace(pool=pool), tokens=tokens)
    assert np.isfinite(poisoned.run(partial(paged.blockwise_paged_attention, 8)).values).all()


@pytest.mark.wheel
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (24, {"softcap": 2.0, "dtype": "int8", "layer": 1}),
        (8, {"window": 20, "seed": 1, "value_dim": 6}),
        (256, {"window": 64, "head_dim": 24, "log_sum_exp": False}),
    ],
    ids=str,
)
def test_the_gpus_decode(size, options):
    assert_attends(partial(split_decode_attention, size), **options)


def test_the_gpus_decode_sums_float16_products_beyond_its_range():
    """Every score is 0.3 * 16 * 300 * 300, so each row gets the mean of its equal values."""
    given = case(dtype="float16")
    pool = KeyValues(*(np.full_like(given.cached.pool.keys, n) for n in (300, 60_000)))
    q = np.full(given.q.shape, 300, np.float16)
    large = given._replace(q=q, cached=given.cached._replace(pool=pool))
    assert (large.run(SPLIT_DECODE).values == 60_000).all()


def test_the_gpus_decode_keeps_a_nan_to_the_row_that_sees_it():
    given = case()
    seen = given.cached.table.locate(np.minimum(np.arange(64), given.tokens.slots))
    is_kept = np.isin(np.arange(given.cached.pool.length), seen[:2])[:, None]
    pool = KeyValues(*(np.where(is_kept, x, np.nan) for x in given.cached.pool))
    values = np.asarray(
        given._replace(cached=given.cached._replace(pool=pool)).run(SPLIT_DECODE)[0]
    )
    assert_close(values[:2], given.values[:2], 1e-5)
    assert np.isnan(values[2]).all()


def test_work_gets_the_smallest_size_that_holds_it_and_under_vmap_the_largest_of_those():
    def size_for(needed):
        return with_enough_room(Count(needed, 2, 512), jax.numpy.int32)

    assert [jax.jit(size_for)(n) for n in (0, 2, 3, 128, 129, 512)] == [2, 2, 8, 128, 512, 512]
    assert jax.vmap(size_for)(np.array([1, 9])).tolist() == [32, 32]


@pytest.mark.slow
def test_the_tpus_kernel_when_interpreted_on_more_rows_than_scalar_memory_holds(monkeypatch):
    monkeypatch.setattr(tpu_paged, "MOST_TABLE_ENTRIES", 16)  # two of the three rows
    with pallas_tpu.force_tpu_interpret_mode():  # it rounds keys and values to bfloat16
        options = {"head_dim": 128, "softcap": 2.0, "log_sum_exp": False}
        assert_attends(tpu_paged.tpu_paged_attention, atol=2**-4, **options)


@pytest.mark.parametrize(
    ("pattern", "log_sum_exp", "serves"),
    [
        (Pattern(), False, True),
        (Pattern(window=64), False, True),
        (Pattern(window=63), False, False),
        (Pattern(chunk=63), False, False),
        (Pattern(), True, False),
    ],
)
def test_the_tpus_kernel_serves_whole_rows_without_sinks(pattern, log_sum_exp, serves):
    sizes = {"rows": 3, "queries": 1, "key_dim": 128, "value_dim": 128, "cache_length": 192}
    scoring, dtype = Scoring(1.0, returns_log_sum_exp=log_sum_exp), jax.numpy.dtype("bfloat16")
    problem = Problem(**sizes, dtype=dtype, scoring=scoring, pattern=pattern, is_band=True)
    assert tpu_paged.can_attend(problem, case(head_dim=128).cached) is serves
