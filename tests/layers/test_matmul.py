import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmodels as jm
from jaxmodels.kernels.matmul import matmul
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import DeviceType, Layout
from jaxmodels.sharding.parameters import Builder
from tests.common import assert_close, mesh, token_ids
from tests.marks import sweep
from tests.references import tiny


@pytest.mark.parametrize(
    ("dtype", "width", "tp", "dp"),
    sweep(
        ["bfloat16", "float16"],
        [(64, 1, 1), (7, 1, 1), (96, 2, 2), (36, 3, 1)],
        slow=[
            ("bfloat16", 64, 1, 1),
            ("float16", 7, 1, 1),
            ("float16", 96, 2, 2),
            ("bfloat16", 36, 3, 1),
        ],
    ),
)
def test_one_sixteen_bit_row_gives_the_exact_product_and_its_gradient(dtype, width, tp, dp):
    layout = Layout.resolve(mesh(tp, dp), jm.Rules(), 8, 1)
    make = Builder(layout, jnp.dtype(dtype), nnx.Rngs(0), stddev=1)
    weight = make.normal([Axis("embed", 5)], [Axis("mlp", width)])
    x = jax.random.normal(jax.random.key(1), (dp, 1, width), dtype)
    rows, matrix = np.float64(x), np.float64(weight[...])

    def product(x):
        return matmul(x, weight, layout, jnp.float32)

    assert_close(jax.jit(product)(x), rows @ matrix.T, atol=1e-5)
    gradient = jax.jit(jax.grad(lambda x: product(x)[..., 2].sum()))(x)
    assert_close(gradient, np.broadcast_to(matrix[2], x.shape), atol=0)


@pytest.mark.parametrize(("rows", "tp", "dp"), [(1, 1, 1), (1, 3, 2), (5, 2, 2)])
@pytest.mark.parametrize("names", [("embed", "mlp"), ("mlp", "embed")])
def test_a_few_float32_rows_give_the_product_and_gather_nothing(rows, tp, dp, names):
    layout = Layout.resolve(mesh(tp, dp), jm.Rules(), 6, 1)
    make = Builder(layout, jnp.dtype("float32"), nnx.Rngs(0), stddev=1)
    weight = make.normal([Axis(names[0], 36)], [Axis(names[1], 24)])
    x = np.random.default_rng(0).normal(size=(rows * dp, 1, 24))

    def product(x, weight):
        return matmul(layout.constrain(x, "batch", None, names[1]), weight, layout, jnp.float32)

    assert_close(jax.jit(product)(x, weight), x @ np.float64(weight[...]).T, atol=1e-5)
    jm.analyze(product, x, weight).assert_collectives(all_reduce=tp > 1 and names[1] == "mlp")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_decode_step_makes_no_copy_of_a_weight(dtype):
    config = jm.LlamaConfig(
        vocab_size=1024, hidden_size=512, intermediate_size=1024, num_hidden_layers=2
    )
    model = jm.LlamaForCausalLM(config, rngs=None, dtype=dtype)
    step = jax.jit(lambda model, ids: model(ids).logits).lower(model, token_ids(1, 1))
    smallest_weight_in_float32 = 512 * 512 * 4
    assert step.compile().memory_analysis().temp_size_in_bytes < 1.5 * smallest_weight_in_float32


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_plain_products_at_a_stated_precision(platform, monkeypatch):
    monkeypatch.setattr(Layout, "device_type", DeviceType("gpu" if platform == "cuda" else "tpu"))
    jax.clear_caches()

    def dots(dtype):
        model = jm.load(tiny(num_hidden_layers=1), dtype=dtype)
        state = jax.eval_shape(jm.prefill, model, token_ids(1, 3), model.new_cache(1, 8))
        traced = jax.jit(jm.decode_step).trace(model, state)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "bitcast_convert" not in text
        return re.findall(r"dot_general.*", text)

    exact = dots("float32")
    assert len(exact) == 9  # sines, cosines, qkv, scores, values, output, gate and up, down, head
    assert all("precision = [HIGHEST, HIGHEST]" in dot for dot in exact)
    assert sum(dot.endswith("bf16>") for dot in dots("bfloat16")) == 4
    jax.clear_caches()


def test_a_gpu_casts_int8_codes_straight_into_its_products(monkeypatch):
    monkeypatch.setattr(Layout, "device_type", DeviceType("gpu"))
    jax.clear_caches()
    model = jm.load(tiny(num_hidden_layers=1), dtype="bfloat16", quantize="int8")
    traced = jax.jit(lambda model: model(token_ids(1, 1)).logits).trace(model)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    jax.clear_caches()
    cast_then_used = r"(%\d+) = stablehlo.convert .*xi8>\) -> .*xbf16>\n.*dot_general %\w+, \1,"
    assert len(re.findall(cast_then_used, text)) == 5  # qkv, output, gate and up, down, head
