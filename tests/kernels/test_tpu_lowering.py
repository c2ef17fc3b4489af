"""Lowering for TPUs, which needs no compiler. Pallas checks a kernel's shapes and operations."""

import re

import jax
import pytest

import jaxmodels as jm
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.registry import registered_classes
from jaxmodels.models.gpt_oss import GptOssForCausalLM
from jaxmodels.models.mixtral import MixtralConfig, MixtralForCausalLM
from jaxmodels.models.modernbert import ModernBertConfig, ModernBertForMaskedLM
from jaxmodels.planning import programs
from tests.marks import exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::DeprecationWarning")]
DECODERS = [
    cls
    for cls in registered_classes()
    if issubclass(cls, jm.CausalLM) and not issubclass(cls, EncoderDecoder)
]


def kernels_in(program):
    text = program.function.trace(*program.args).lower(lowering_platforms=("tpu",)).as_text()
    return re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', text)


@pytest.mark.wheel
@pytest.mark.parametrize("kind", ["TPU v5p", exhaustive("TPU v5 lite"), exhaustive("TPU v6 lite")])
def test_training_and_prefill_use_splash_attention(kind):
    assert_lowers(jm.Gemma2ForCausalLM, kind, 5001)


@pytest.mark.wheel
def test_sinks_keep_splash_attention():
    assert_lowers(GptOssForCausalLM, "TPU v5p", 301)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cls", DECODERS, ids=lambda cls: cls.__name__)
def test_every_decoder_uses_splash_attention(cls):
    assert_lowers(cls, "TPU v5p", 301, layers=2)


@pytest.mark.wheel
def test_an_encoder_trains_on_splash_attention():
    config = ModernBertConfig(num_hidden_layers=2)  # a global layer, and a local one
    names = kernels_in(programs.train_step(on_a_tpu(ModernBertForMaskedLM, config), 2, 8192))
    assert sorted(name.split("_")[2] for name in names) == ["dkv", "dkv", "dq", "dq", "fwd", "fwd"]


def on_a_tpu(cls, config):
    device = jax.sharding.AbstractDevice(device_kind="TPU v5p", num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh((2, 4), ("dp", "tp"), abstract_device=device)
    return cls(config, rngs=None, mesh=mesh, dtype="bfloat16")


@pytest.mark.wheel
@pytest.mark.parametrize(
    ("shape", "kernel"), [((8, 1), "paged"), ((1, 2048), "splash")], ids=["decode", "prefill"]
)
def test_an_engine_uses_the_kernels_with_a_window_as_long_as_its_context(shape, kernel):
    model = on_a_tpu(MixtralForCausalLM, MixtralConfig(num_hidden_layers=1, sliding_window=4096))
    names = kernels_in(programs.engine_step(model, shape, 8, 4096))
    assert {name.split("_")[0] for name in names} == {kernel}


@pytest.mark.wheel
def test_no_call_of_the_paged_kernel_has_a_table_beyond_half_of_scalar_memory():
    model = on_a_tpu(jm.LlamaForCausalLM, jm.LlamaConfig(num_hidden_layers=1))
    function, args = programs.engine_step(model, (300, 1), 8, 131_072)
    text = function.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    tables = re.findall(r"@tpu_custom_call.* : \(tensor<\d+xi32>, tensor<(\d+)xi32>", text)
    assert set(map(int, tables)) == {128 * 1024, 44 * 1024}


@pytest.mark.wheel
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


def assert_lowers(cls, kind, length, layers=1):
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh((2, 3), ("fsdp", "tp"), abstract_device=device)
    config = cls.config_class(extra={"attn_pdrop": 0}).with_layers(layers)  # dropout rules it out
    model = cls(config, rngs=None, mesh=mesh, dtype="bfloat16")
    training, prefill = (
        kernels_in(f(model, 2, length)) for f in (programs.train_step, programs.prefill)
    )
    assert {name.split("_")[2] for name in training} == {"dkv", "dq", "fwd"}
    assert len(prefill) in (2, 2 * layers)  # for a first chunk, and for a later one
    assert all(name.startswith("splash_mha") for name in training + prefill)
