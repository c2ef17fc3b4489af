"""Each platform's kernels, run on the CPU, against NumPy."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.kernels.cpu import Cpu
from jaxmodels.kernels.dequantizing import blockwise_dot, blockwise_transposed_dot
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.gpu import Gpu
from jaxmodels.kernels.platform import Platform
from jaxmodels.kernels.tpu import Tpu
from jaxmodels.sharding.layout import DeviceType, Layout
from tests.common import assert_close
from tests.references import tiny

RNG = np.random.default_rng(0)
PLATFORMS = [Platform(DeviceType("other")), Cpu(DeviceType("cpu")), Gpu(DeviceType("gpu"))]
every_platform = pytest.mark.parametrize("platform", PLATFORMS, ids=lambda p: p.device.platform)


@pytest.mark.parametrize(("name", "cls"), [("tpu", Tpu), ("gpu", Gpu), ("metal", Platform)])
def test_the_meshs_devices_choose_the_kernels_even_if_they_are_absent(name, cls):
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
    rows, matrix = (RNG.normal(size=(n, 24)).astype(jnp.dtype(dtype)) for n in (count, 10))
    product = platform.matmul(count, rows.dtype, jnp.float32, (1, 1))
    assert_close(jax.jit(product)(rows, matrix), np.float64(rows) @ np.float64(matrix).T, atol=1e-5)


@cache
def quantized_weight(quantize):
    """A weight of 50 inputs and 603 outputs, and the rounded matrix that it stands for."""
    model = jm.load(tiny(num_hidden_layers=1, hidden_size=603), quantize=quantize)
    weight = model.model.layers[0].mlp.down_proj.weight.get_value()
    return weight, model.state_dict()["model.layers.0.mlp.down_proj.weight"]


@every_platform
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_quantized_matmul_is_the_product_with_the_rounded_weight(platform, quantize, count):
    weight, matrix = quantized_weight(quantize)
    rows = np.float32(RNG.normal(size=(count, 50)))
    assert_close(jax.jit(platform.quantized_matmul)(rows, weight), rows @ matrix.T, atol=1e-5)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_blocks_that_overlap_give_the_product_and_its_gradient(quantize):
    weight, matrix = quantized_weight(quantize)
    rows, gradient = (np.float32(RNG.normal(size=(70, n))) for n in (50, 603))
    product = jax.jit(blockwise_dot, static_argnums=2)(rows, weight, jnp.float32)
    assert_close(product, rows @ matrix.T, atol=1e-5)
    assert_close(jax.jit(blockwise_transposed_dot)(gradient, weight), gradient @ matrix, atol=1e-5)


@every_platform
def test_an_update_is_made_only_if_its_condition_holds(platform):
    update_if = jax.jit(
        lambda flag, x: platform.update_if(flag, lambda x: {"a": 1 / x["a"]}, {"a": x})
    )
    assert [float(update_if(*args)["a"]) for args in [(True, 4.0), (False, 0.0)]] == [0.25, 0]
