"""LFM2 against transformers, beyond what the contract test does for every family."""

import numpy as np
import pytest

import jaxmodels as jm
from tests.common import assert_close, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import run, tiny

LAYER_TYPES = ("conv", "conv", "full_attention") * 2
IDS = token_ids(3, 70)


def reference():
    options = {"conv_bias": True, "block_multiple_of": 5, "num_hidden_layers": 6}
    return tiny("lfm2", layer_types=LAYER_TYPES, **options)


@pytest.mark.parametrize(
    ("sizes", "scan_layers"),
    [
        exhaustive({"tp": 5}, False),
        exhaustive({"dp": 2, "cp": 2, "tp": 2}, True),
        slow({"pp": 2, "dp": 2}, True),
        exhaustive({"pp": 3}, False),
    ],
    ids=str,
)
def test_a_cache_and_padding_change_no_logits(sizes, scan_layers):
    model = jm.load(reference(), mesh=mesh(**sizes), scan_layers=scan_layers)
    expected = run(reference(), IDS).logits.numpy()
    assert_close(model(IDS).logits, expected)
    is_real = np.random.default_rng(0).random((3, 64)) < 0.7
    lengths = is_real.sum(axis=1)
    padded = np.zeros((3, 64), int)
    for row in range(3):
        padded[row, is_real[row]] = IDS[row, : lengths[row]]
    output = model(padded, is_real, cache=model.new_cache(3, 80))
    step = model(IDS[range(3), lengths][:, None], cache=output.cache)
    for row in range(3):
        assert_close(output.logits[row][is_real[row]], expected[row, : lengths[row]])
        assert_close(step.logits[row, 0], expected[row, lengths[row]])
