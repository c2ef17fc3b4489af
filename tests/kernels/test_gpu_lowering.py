"""Lowering for GPUs, which needs neither a device nor CUDA. It fails if JAX drops what we call."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.extend.core import jaxprs_in_params

import jaxmodels as jm
from jaxmodels.kernels import hopper
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.models.gpt_oss import GptOssConfig, GptOssForCausalLM
from jaxmodels.models.mixtral import MixtralConfig, MixtralForCausalLM
from jaxmodels.models.modernbert import ModernBertConfig, ModernBertForMaskedLM
from jaxmodels.planning import programs
from jaxmodels.sharding.layout import DeviceType, Layout
from tests.common import SIZES, assert_close, mesh, seeded, token_ids
from tests.marks import exhaustive

pytestmark = [
    pytest.mark.slow,
    pytest.mark.wheel,
    pytest.mark.filterwarnings("error::DeprecationWarning"),
]
KERNELS = ("pallas_call", "core_map", "mpmd_map")
UNMASKED, MASKED = "fmhaSoftmax", "fmhaScaleBiasSoftmax"  # cuDNN's, by whether a mask is given


@pytest.fixture(autouse=True)
def _pose_as_an_h100(monkeypatch):
    monkeypatch.setattr(Layout, "device_type", DeviceType("gpu", "NVIDIA H100", "9.0"))
    # JAX reads the version from its CUDA plugin, and needs the plugin for nothing else here.
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    jax.clear_caches()  # a trace for the CPU has the same key


def llama(**sizes):
    config = jm.LlamaConfig(num_hidden_layers=1, num_key_value_heads=8)
    return jm.LlamaForCausalLM(config, rngs=None, mesh=mesh(**sizes), dtype="bfloat16")


def gemma(**sizes):
    """It has windows, and a soft cap, which rules cuDNN out."""
    config = jm.Gemma2Config(num_hidden_layers=2)
    model = jm.Gemma2ForCausalLM(config, rngs=None, mesh=mesh(**sizes), dtype="bfloat16")
    return WeightStorage(None, scan_layers=True).of(model)


def mixtral(quantize=None, **sizes):
    config = MixtralConfig(num_hidden_layers=1)
    model = MixtralForCausalLM(config, rngs=None, mesh=mesh(**sizes), dtype="bfloat16")
    return WeightStorage(quantize).of(model)


def primitives(jaxpr):
    """Without those inside a Pallas kernel, whose loops run on the device."""
    outer = [equation for equation in jaxpr.eqns if equation.primitive.name not in KERNELS]
    inner = (each for equation in outer for each in jaxprs_in_params(equation.params))
    return {equation.primitive.name for equation in outer}.union(*map(primitives, inner))


def lowered(program):
    """Its text for a GPU. No loop in it has a length that depends on the data."""
    traced = program.function.trace(*program.args)
    assert "while" not in primitives(traced.jaxpr.jaxpr)  # those of a known length are scans
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def kernels_in(text):
    return set(re.findall(r"custom_call @__cudnn\$(\w+)", text))


def test_training_uses_cudnn_with_no_mask():
    text = lowered(programs.train_step(llama(tp=4, dp=2), 2, 301))
    assert kernels_in(text) == {UNMASKED, f"{UNMASKED}Backward"}


def test_the_gradient_of_a_packed_rows_mask_is_absent_or_for_half_as_many_queries():
    function, (state, frozen, batch, *rest) = programs.train_step(llama(), 1, 4096)
    batch = batch | {"position_ids": batch["input_ids"]}
    text = lowered(programs.Program(function, (state, frozen, batch, *rest)))
    (results,) = re.findall(rf"{MASKED}Backward.*-> (.*)", text)
    expected = ["1024"] if jax.__version_info__ < (0, 11) else []
    assert re.findall(r"<1x1x(\d+)x4096xbf16>", results) == expected


@pytest.mark.parametrize("sizes", [{"tp": 2}, exhaustive({"cp": 2})], ids=str)
def test_an_encoder_trains_on_cudnn_with_only_the_keys_near_its_window(sizes):
    config = ModernBertConfig(num_hidden_layers=2)  # a global layer, and a local one
    model = ModernBertForMaskedLM(config, rngs=None, mesh=mesh(**sizes), dtype="bfloat16")
    text = lowered(programs.train_step(model, 1, 8192))
    assert f"{MASKED}Backward" in kernels_in(text)
    assert (f"{UNMASKED}Backward" in kernels_in(text)) == ("cp" not in sizes)
    assert "x1x128x256xbf16>" in text  # a chunk's mask
    assert "8192x8192" not in text


def test_sinks_keep_cudnn_and_the_segmented_decode():
    config = GptOssConfig(num_hidden_layers=1)
    model = GptOssForCausalLM(config, rngs=None, mesh=mesh(tp=2), dtype="bfloat16")
    text = lowered(programs.train_step(model, 1, 512))
    assert kernels_in(text) == {UNMASKED, f"{UNMASKED}Backward"}
    assert "@split_decode_attention" in lowered(programs.engine_step(model, (8, 1), 8, 1024))


def test_prefill_and_a_decode_step_use_cudnn():
    model = llama(tp=4, dp=2)
    assert kernels_in(lowered(programs.prefill(model, 2, 301))) == {UNMASKED, MASKED}
    assert kernels_in(lowered(programs.chunked_prefill(model, 2, 4096))) == {UNMASKED, MASKED}
    assert kernels_in(lowered(programs.decode_step(model, 2, 4096))) == {UNMASKED}


@pytest.mark.parametrize("model", [llama, gemma])
def test_an_engine_decodes_in_segments(model):
    text = lowered(programs.engine_step(model(tp=4, dp=2), (8, 1), 8, 8192))
    assert "@split_decode_attention" in text
    assert model is gemma or "stablehlo.while" not in text  # Gemma's loop is over its layers


def test_attention_without_cudnn_has_loops_of_known_lengths():
    model = gemma()
    assert "stablehlo.while" in lowered(programs.engine_step(model, (16, 128), 16, 8192))
    assert "stablehlo.while" in lowered(programs.prefill(model, 1, 4096))


def test_experts_have_loops_of_known_lengths_or_none():
    assert "stablehlo.while" in lowered(programs.train_step(mixtral(ep=4, tp=2), 4, 512))
    assert "stablehlo.while" in lowered(programs.engine_step(mixtral("int8"), (8, 1), 8, 512))
    assert "stablehlo.while" not in lowered(programs.engine_step(mixtral(), (64, 1), 64, 512))


def test_experts_take_hoppers_grouped_kernel_but_not_for_a_gradient():
    assert "mosaic_gpu" in lowered(programs.engine_step(mixtral(tp=2), (16, 1), 16, 512))
    assert "mosaic_gpu" not in lowered(programs.train_step(mixtral(tp=2), 4, 512))


def test_importing_hoppers_kernel_leaves_a_handler_of_sigterm_in_place():
    program = (
        "import signal; from jaxmodels.kernels import hopper;"
        "signal.signal(signal.SIGTERM, lambda *_: print('saved'));"
        "hopper._jax_module(); signal.raise_signal(signal.SIGTERM)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, "SIGTERM" in result.stderr) == (0, "saved\n", False)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="it needs Mosaic GPU's interpreter")
def test_hoppers_grouped_kernel_gives_each_row_its_experts_product():
    from jax.pallas.mosaic_gpu import force_gpu_interpret_mode

    rng, loads = np.random.default_rng(0), np.int32([3, 0, 70])
    rows, matrices = (rng.integers(-1, 2, shape) for shape in [(80, 128), (3, 192, 128)])
    with force_gpu_interpret_mode():
        found = jax.jit(hopper.grouped_matmul)(*(jnp.bfloat16(x) for x in (rows, matrices)), loads)
    expected = np.einsum("ri,roi->ro", rows[:73], matrices.repeat(loads, axis=0))
    np.testing.assert_array_equal(found[:73], expected)


@pytest.mark.parametrize("sizes", [{}, exhaustive({"pp": 2, "ep": 2, "tp": 2})], ids=str)
def test_an_engine_on_the_gpus_kernels_gives_a_forward_passs_log_probabilities(monkeypatch, sizes):
    """They are plain XLA in float32, so a CPU can run them."""
    options = SIZES | {"max_position_embeddings": 2048, "num_experts": 4, "sliding_window": 700}
    config = MixtralConfig(**options).with_layers(sizes.get("pp", 1))
    model = seeded(MixtralForCausalLM, config, mesh(**sizes))
    prompts = [token_ids(length, seed=length).tolist() for length in (3, 1100, 70)]
    generator = jm.Generator(model, batch_size=3)
    results = generator.generate(prompts, max_new_tokens=3, temperature=0, logprobs=True)

    monkeypatch.undo()
    jax.clear_caches()
    ids = np.zeros((3, 1103), np.int32)
    for row, prompt, result in zip(ids, prompts, results, strict=True):
        row[: len(prompt) + 3] = prompt + result.token_ids
    model = seeded(MixtralForCausalLM, config)
    best = jax.jit(lambda model: jax.nn.log_softmax(model(ids).logits).max(axis=-1))(model)
    for row, prompt, result in zip(np.asarray(best), prompts, results, strict=True):
        assert_close(result.logprobs, row[len(prompt) - 1 :][:3])
