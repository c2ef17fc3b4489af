"""Which blocks splash attention skips, against what JAX finds by evaluating the whole mask."""

import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention

from jaxmodels.kernels import splash
from jaxmodels.kernels.attention import Scoring

pytestmark = pytest.mark.wheel


@pytest.mark.parametrize("window", [None, 1, 128, 129, 130, 256, 300, 5000])
@pytest.mark.parametrize("length", [128, 768])
def test_the_tables_are_jaxs(monkeypatch, length, window):
    monkeypatch.setattr(splash, "_LARGEST_BLOCK", 128)
    form, scoring = splash.SplashAttention(), Scoring(1.0, window=window)
    mask = splash_attention.LocalMask((length, length), ((window or length) - 1, 0), 0)
    theirs = form._kernel(scoring, splash_attention.MultiHeadMask([mask] * 3))
    ours = form._causal_kernel(scoring, length)
    for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
        for found, expected in zip(getattr(ours, name), getattr(theirs, name), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_the_host_evaluates_no_more_of_the_mask_for_a_longer_row(monkeypatch):
    evaluate, entries = splash_attention.CausalMask.__getitem__, []

    def counting(mask, index):
        entries.append((block := evaluate(mask, index)).size)
        return block

    monkeypatch.setattr(splash_attention.CausalMask, "__getitem__", counting)
    splash.SplashAttention()._causal_kernel(Scoring(1.0), 131_072)
    assert sum(entries) <= 6 * 512**2  # one block, twice for each of the three kernels
