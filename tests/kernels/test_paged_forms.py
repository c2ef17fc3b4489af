"""Each form of attention over pages, against NumPy on the rows' own keys."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pallas_tpu

from jaxmodels.kernels import paged, tpu_paged
from jaxmodels.kernels.attention import KeyValues, Scoring, dense_attention
from jaxmodels.kernels.loops import Count, padded_loop, with_enough_room
from jaxmodels.kernels.split_decode import split_decode_attention
from tests.common import assert_close
from tests.kernels.paged_cases import assert_attends, case


@pytest.mark.parametrize(
    "form",
    [
        partial(paged.blockwise_paged_attention, 24),
        partial(paged.blockwise_paged_attention, 16, loop=padded_loop),
        partial(paged.gathered_paged_attention, dense_attention),
    ],
    ids=["blockwise", "padded blockwise", "gathered"],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seq": 11, "window": 5, "dtype": "bfloat16 bits"},
        {"seq": 3, "softcap": 2.0, "layer": 1},
        {"dtype": "int8", "window": 20},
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


@pytest.mark.wheel
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (8, {}),
        (24, {"softcap": 2.0, "dtype": "int8", "layer": 1}),
        (8, {"window": 20, "seed": 1}),
        (256, {"window": 64, "head_dim": 24}),
    ],
    ids=str,
)
def test_the_gpus_decode(size, options):
    assert_attends(partial(split_decode_attention, size), **options)


def test_the_gpus_decode_sums_float16_products_beyond_its_range():
    """Every score is 0.3 * 16 * 300 * 300, so each row gets the mean of its equal values."""
    (scoring, q, _, cached, tokens), _, _ = case(dtype="float16")
    pool = KeyValues(np.full_like(cached.pool.keys, 300), np.full_like(cached.pool.keys, 60_000))
    q = np.full(q.shape, 300, np.float16)
    found = split_decode_attention(8, scoring, q, None, cached._replace(pool=pool), tokens)
    assert (found == 60_000).all()


def test_the_gpus_decode_keeps_a_nan_to_the_row_that_sees_it():
    (scoring, q, _, cached, tokens), _, expected = case()
    seen = cached.table.locate(np.minimum(np.arange(64), tokens.slots))
    is_kept = np.isin(np.arange(cached.pool.length), seen[:2])[:, None]
    pool = KeyValues(*(np.where(is_kept, x, np.nan) for x in cached.pool))
    found = split_decode_attention(8, scoring, q, None, cached._replace(pool=pool), tokens)
    assert_close(found[:2], expected[:2], 1e-5)
    assert np.isnan(found[2]).all()


def test_work_gets_the_smallest_size_that_holds_it_and_under_vmap_the_largest_of_those():
    def size_for(needed):
        return with_enough_room(Count(needed, 2, 512), jax.numpy.int32)

    assert [jax.jit(size_for)(n) for n in (0, 2, 3, 128, 129, 512)] == [2, 2, 8, 128, 512, 512]
    assert jax.vmap(size_for)(np.array([1, 9])).tolist() == [32, 32]


@pytest.mark.slow
def test_the_tpus_kernel_when_interpreted_on_more_rows_than_scalar_memory_holds(monkeypatch):
    monkeypatch.setattr(tpu_paged, "MOST_TABLE_ENTRIES", 16)  # two of the three rows
    with pallas_tpu.force_tpu_interpret_mode():  # it rounds keys and values to bfloat16
        assert_attends(tpu_paged.tpu_paged_attention, atol=2**-4, head_dim=128, softcap=2.0)


@pytest.mark.parametrize(("window", "serves"), [(None, True), (64, True), (63, False)])
def test_the_tpus_kernel_takes_a_window_that_hides_nothing(window, serves):
    (_, q, _, cached, _), _, _ = case(head_dim=128)
    q = q.astype(jax.numpy.bfloat16)
    assert tpu_paged.can_attend(Scoring(1.0, window=window), q, cached) is serves
