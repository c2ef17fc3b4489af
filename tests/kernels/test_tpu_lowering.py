"""Lowering for TPUs, which needs no compiler. Pallas checks a kernel's shapes and operations."""

import jax
import pytest

import jaxmodels as jm
from jaxmodels.models.mixtral import MixtralConfig, MixtralForCausalLM
from jaxmodels.models.registry import registered_classes
from jaxmodels.planning import programs

pytestmark = [pytest.mark.slow, pytest.mark.wheel]
DECODERS = [cls for cls in registered_classes() if issubclass(cls, jm.CausalLM)]


def kernels_in(program):
    text = program.function.trace(*program.args).lower(lowering_platforms=("tpu",)).as_text()
    return text.count("@tpu_custom_call")


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU v5p", "TPU v6 lite"])
def test_training_and_prefill_use_splash_attention(kind):
    assert_lowers(jm.Gemma2ForCausalLM, kind, 5001)


@pytest.mark.parametrize("cls", DECODERS, ids=lambda cls: cls.__name__)
def test_every_decoder_does(cls):
    assert_lowers(cls, "TPU v5p", 301)


@pytest.mark.parametrize("shape", [(8, 1), (1, 2048)], ids=["decode", "prefill"])
def test_an_engine_uses_the_paged_kernel_and_splash_attention(shape):
    device = jax.sharding.AbstractDevice(device_kind="TPU v5p", num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh((2, 4), ("dp", "tp"), abstract_device=device)
    config = jm.LlamaConfig(num_hidden_layers=1, num_key_value_heads=8)
    model = jm.LlamaForCausalLM(config, rngs=None, mesh=mesh, dtype="bfloat16")
    assert kernels_in(programs.engine_step(model, shape, 8, 8192)) > 0


def test_experts_use_the_grouped_matmul_and_every_axis_lowers():
    device = jax.sharding.AbstractDevice(device_kind="TPU v5p", num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh(
        (2,) * 5, ("pp", "fsdp", "cp", "ep", "tp"), abstract_device=device
    )
    config, rules = MixtralConfig(num_hidden_layers=2), jm.Rules(residual="tp")
    model = MixtralForCausalLM(config, rngs=None, mesh=mesh, rules=rules, dtype="bfloat16")
    function, args = programs.train_step(model, 8, 2048)
    text = function.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    assert "ragged_dot" in text
    assert "@tpu_custom_call" in text


def assert_lowers(cls, kind, length):
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh((2, 3), ("fsdp", "tp"), abstract_device=device)
    config = cls.config_class(extra={"attn_pdrop": 0}).with_layers(1)  # dropout rules splash out
    model = cls(config, rngs=None, mesh=mesh, dtype="bfloat16")
    assert kernels_in(programs.train_step(model, 2, length)) == 3  # forward, queries, and keys
    assert kernels_in(programs.prefill(model, 2, length)) == 2  # a first chunk, or a later one
