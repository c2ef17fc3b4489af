"""Each platform's forms, run on the CPU, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxmodels as jm
from jaxmodels.kernels.attention import (
    KeyValues,
    Scoring,
    TokenSlots,
    blockwise_attention,
    dense_attention,
    query_chunked_attention,
)
from jaxmodels.kernels.cpu import Cpu
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.gpu import Gpu, cudnn_attention
from jaxmodels.kernels.reference import Platform
from jaxmodels.kernels.tpu import Tpu
from jaxmodels.sharding.layout import DeviceType, Layout
from tests.common import assert_close
from tests.references import tiny

RNG = np.random.default_rng(0)
PLATFORMS = [
    Platform(DeviceType("other")),
    Cpu(DeviceType("cpu")),
]  # the others inherit these forms
every_platform = pytest.mark.parametrize("platform", PLATFORMS, ids=lambda p: p.device.platform)


@pytest.mark.parametrize(("name", "cls"), [("tpu", Tpu), ("gpu", Gpu), ("metal", Platform)])
def test_the_meshs_devices_choose_the_forms_even_if_they_are_absent(name, cls):
    device = jax.sharding.AbstractDevice(device_kind="x", num_cores=1, platform=name)
    mesh = jax.sharding.AbstractMesh((2,), ("tp",), abstract_device=device)
    assert type(platform_of(Layout.resolve(mesh, jm.Rules(), 1, 2))) is cls
    assert {
        platform_of(Layout()),
        platform_of(Layout.resolve(jm.make_mesh(), jm.Rules(), 1, 2)),
    } == {Cpu(DeviceType("cpu", "cpu"))}


@every_platform
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("count", [1, 3, 70])
def test_a_matmul_is_the_exact_product(platform, dtype, count):
    rows, matrix = (jnp.asarray(RNG.normal(size=(n, 24)), dtype) for n in (count, 10))
    product = platform.matmul(count, rows.dtype, jnp.float32, (1, 1))
    assert_close(jax.jit(product)(rows, matrix), np.float64(rows) @ np.float64(matrix).T, atol=1e-5)


@every_platform
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_quantized_matmul_is_the_product_with_the_rounded_weight(platform, quantize, count):
    model = jm.load(tiny(num_hidden_layers=1), quantize=quantize)
    weight, rows = (
        model.model.layers[0].mlp.down_proj.weight.get_value(),
        np.float32(RNG.normal(size=(count, 50))),
    )
    expected = rows @ model.state_dict()["model.layers.0.mlp.down_proj.weight"].T
    assert_close(jax.jit(platform.quantized_matmul)(rows, weight), expected, atol=1e-5)


@pytest.fixture
def xla_for_cudnn(monkeypatch):
    """XLA stands in for cuDNN, behind the same arguments."""
    fused = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, implementation, **k: fused(*a, **k)
    )
    monkeypatch.setattr(Gpu, "prefill_chunk", 3)


def attention_in_numpy(scoring, q, keys, values, slots):
    scores = np.einsum("bsghd,bgkd->bsghk", q, keys) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * np.tanh(scores / scoring.softcap)
    back = slots[:, :, None, None, None] - np.arange(keys.shape[2])
    weights = np.exp(scores) * ((back >= 0) & (back < (scoring.window or np.inf)))
    return np.einsum("bsghk,bgkd->bsghd", weights / weights.sum(-1, keepdims=True), values)


@pytest.mark.parametrize("cached_tokens", [(0, 0), (7, 2)])
@pytest.mark.parametrize(
    ("form", "scoring"),
    [
        (dense_attention, Scoring(0.7, 1.5, 4)),
        (partial(blockwise_attention, 4), Scoring(0.7, 1.5, 4)),
        (partial(blockwise_attention, 4), Scoring(0.3)),
        (cudnn_attention, Scoring(0.7, window=4)),
    ],
)
@pytest.mark.usefixtures("xla_for_cudnn")
def test_attention_follows_its_scale_cap_and_window(form, scoring, cached_tokens):
    q, (keys, values) = RNG.normal(size=(2, 5, 2, 3, 8)), RNG.normal(size=(2, 2, 2, 14, 8))
    slots = np.array(cached_tokens)[:, None] + np.arange(5)
    new = KeyValues(*(np.take_along_axis(x, slots[:, None, :, None], 2) for x in (keys, values)))
    tokens = TokenSlots(np.ones((2, 5), bool), slots)
    found = jax.jit(partial(form, scoring))(q, new, KeyValues(keys, values), tokens)
    assert_close(found, attention_in_numpy(scoring, q, keys, values, slots), atol=1e-5)


@pytest.mark.parametrize(
    ("form", "scoring"),
    [(partial(query_chunked_attention, 4), Scoring(0.7, 1.5, 3)), (cudnn_attention, Scoring(0.7))],
)
@pytest.mark.usefixtures("xla_for_cudnn")
def test_an_odd_padded_row_gets_torchs_values_and_gradients(form, scoring):
    q, keys, values, weights = (
        RNG.normal(size=shape)
        for shape in [(1, 11, 2, 3, 8), *[(1, 2, 11, 8)] * 2, (1, 11, 2, 3, 8)]
    )
    real = np.array([0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1], bool)
    tokens = TokenSlots(real[None], (np.cumsum(real) - real)[None])

    def loss(q, keys, values):
        return (form(scoring, q, KeyValues(keys, values), None, tokens) * weights)[:, real].sum()

    ours, gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(q, keys, values)
    theirs = [torch.tensor(x, requires_grad=True) for x in (q, keys, values)]
    scores = (
        torch.einsum("bsghd,bgkd->bghsk", theirs[0][:, real], theirs[1][:, :, real]) * scoring.scale
    )
    scores = scoring.softcap * torch.tanh(scores / scoring.softcap) if scoring.softcap else scores
    seen = torch.ones(8, 8, dtype=bool).tril().triu(1 - (scoring.window or 8))
    attended = torch.einsum(
        "bghsk,bgkd->bsghd", scores.masked_fill(~seen, -np.inf).softmax(-1), theirs[2][:, :, real]
    )
    (expected := (attended * torch.tensor(weights[:, real])).sum()).backward()
    assert_close(ours, expected)
    for gradient, given in zip(gradients, theirs, strict=True):
        assert_close(gradient, given.grad)


@every_platform
def test_an_update_is_made_only_if_its_condition_holds(platform):
    update_if = jax.jit(
        lambda flag, x: platform.update_if(flag, lambda x: {"a": 1 / x["a"]}, {"a": x})
    )
    assert [float(update_if(*each)["a"]) for each in [(True, 4.0), (False, 0.0)]] == [0.25, 0]


def test_soft_capped_scores_never_go_to_cudnn():
    gpu, q = (
        Gpu(DeviceType("gpu", "H100", "9.0")),
        jax.ShapeDtypeStruct((1, 64, 1, 1, 64), "bfloat16"),
    )
    assert gpu.causal_attention(q, 1, 0, Scoring(1)) is cudnn_attention
    assert gpu.causal_attention(q, 1, 0, Scoring(1, softcap=50)) is None
