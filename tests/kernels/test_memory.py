"""The dtypes and sizes that are chosen for a device hold what the model computes."""

from argparse import Namespace
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.cli.loading import choose_dtype
from jaxmodels.engine import budget
from jaxmodels.kernels.native.compiling import SETTING
from jaxmodels.sharding.layout import DeviceType, Layout
from jaxmodels.sharding.tensors import fill, to_tensors
from tests.common import seeded_llama

PROMPT = [5, 17, 42, 8, 99, 3]


def with_scaled_values(model, factor):
    """The same function, since a power of two changes no mantissa."""
    tensors = to_tensors(model)
    for name, by in [("v_proj", factor), ("o_proj", 1 / factor)]:
        path = f"model.layers.0.self_attn.{name}.weight"
        tensors[path] = replace(tensors[path], read=(np.float32(tensors[path].read()) * by).copy)
    scaled = fill(model, tensors)
    assert (scaled.state_dict()[path] * factor == model.state_dict()[path]).all()
    return scaled


def engines_result(model, **options):
    engine, updates = jm.Engine(model, batch_size=1, cache_tokens=64, **options), []
    engine.add(PROMPT, max_new_tokens=4, temperature=0, logprobs=True)
    while engine.is_busy:
        updates += engine.step()
    return updates[-1].completion


@pytest.mark.slow
@pytest.mark.parametrize(
    ("native", "cache_dtype"),
    [
        pytest.param("1", None, marks=pytest.mark.wheel),
        ("0", None),
        pytest.param("1", "int8", marks=pytest.mark.exhaustive),
    ],
)
def test_bfloat16_values_beyond_float16s_range_survive_the_pages(monkeypatch, native, cache_dtype):
    monkeypatch.setenv(SETTING, native)
    jax.clear_caches()
    model = seeded_llama(dtype="bfloat16", num_hidden_layers=1)
    expected = engines_result(model, cache_dtype=cache_dtype)
    for factor in (2.0**20, 2.0**-30):
        found = engines_result(with_scaled_values(model, factor), cache_dtype=cache_dtype)
        assert (found.token_ids, found.logprobs) == (expected.token_ids, expected.logprobs)
    jax.clear_caches()


@pytest.mark.wheel
def test_bfloat16_values_beyond_float16s_range_survive_a_cache():
    model = seeded_llama(dtype="bfloat16", num_hidden_layers=1)
    logits = jax.jit(lambda model, cache: model(jnp.array([PROMPT]), cache=cache).logits)
    expected = logits(model, model.new_cache(1, 8))
    for factor in (2.0**20, 2.0**-30):
        found = logits(with_scaled_values(model, factor), model.new_cache(1, 8))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("cls", "stored", "chosen"),
    [
        (jm.LlamaForCausalLM, "float16", "float16"),
        (jm.LlamaForCausalLM, "bfloat16", "float32"),
        (jm.LlamaForCausalLM, "float32", "float32"),
        (jm.Gemma2ForCausalLM, "float16", "float32"),
    ],
)
def test_an_old_gpu_runs_in_float16_only_what_was_trained_so(monkeypatch, cls, stored, chosen):
    monkeypatch.setattr(Layout, "device_type", DeviceType("gpu", "Tesla T4", "7.5"))
    model = cls(cls.config_class(num_hidden_layers=1), rngs=None, dtype=stored)
    assert choose_dtype(Namespace(dtype=None, dp=1, cp=1), model) == chosen


@pytest.mark.parametrize(
    ("stats", "pages"),
    [(None, 8), ({"bytes_limit": 0}, 8), ({"bytes_limit": 2**30, "bytes_in_use": 1}, 4 * 8)],
)
def test_a_gpu_that_does_not_tell_its_memory_gets_pages_for_one_context(monkeypatch, stats, pages):
    model = seeded_llama(max_position_embeddings=8 * 64)
    monkeypatch.setattr(Layout, "device_type", DeviceType("gpu", "H100", "9.0"))
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=lambda: stats)])
    assert budget.choose_pages([model], None, 4, int8=False) == pages
