"""Each form of attention over pages, against NumPy on the rows' own keys."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pallas_tpu

from jaxmodels.kernels import paged
from jaxmodels.kernels.attention import KeyValues, dense_attention
from jaxmodels.kernels.pallas_paged import gpu_paged_attention, tpu_paged_attention
from tests.kernels.paged_cases import assert_attends, case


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


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "dtype": "int8"}], ids=str)
def test_the_gpus_kernel_when_interpreted(options):
    assert_attends(partial(gpu_paged_attention, interpret=True), page_size=16, **options)


@pytest.mark.slow
def test_the_tpus_kernel_when_interpreted():
    with pallas_tpu.force_tpu_interpret_mode():  # it rounds keys and values to bfloat16
        assert_attends(tpu_paged_attention, atol=2**-4, head_dim=128, softcap=2.0)
