"""Which blocks splash attention skips, against what JAX finds by evaluating the whole mask."""

import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention

from jaxmodels.kernels.attention import Pattern, Scoring, splash

pytestmark = pytest.mark.wheel


@pytest.mark.parametrize("window", [None, 1, 128, 129, 130, 256, 300, 5000])
@pytest.mark.parametrize(("length", "is_causal"), [(128, True), (768, True), (768, False)])
def test_the_tables_are_jaxs(monkeypatch, length, is_causal, window):
    monkeypatch.setattr(splash, "_LARGEST_BLOCK", 128)
    attention, scoring = splash.SplashAttention(), Scoring(1.0)
    reach = (window or length) - 1
    mask = splash_attention.LocalMask((length, length), (reach, 0 if is_causal else reach), 0)
    evaluated = attention.kernel(scoring, splash_attention.MultiHeadMask([mask] * 3))
    derived = attention.band_kernel(scoring, Pattern(is_causal, window), length)
    for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
        for actual, expected in zip(getattr(derived, name), getattr(evaluated, name), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_the_host_evaluates_no_more_of_the_mask_for_a_longer_row(monkeypatch):
    evaluate, entries = splash_attention.CausalMask.__getitem__, []

    def counting(mask, index):
        entries.append((block := evaluate(mask, index)).size)
        return block

    monkeypatch.setattr(splash_attention.CausalMask, "__getitem__", counting)
    splash.SplashAttention().band_kernel(Scoring(1.0), Pattern(), 131_072)
    assert sum(entries) <= 6 * 512**2  # one block, twice for each of the three kernels
