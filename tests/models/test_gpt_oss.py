"""gpt-oss against transformers, plain and in MXFP4. test_families.py has what all decoders do."""

import json

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import jaxmodels as jm
from jaxmodels.kernels.native.build import native_kernels
from jaxmodels.layers.context import Context
from jaxmodels.models.gpt_oss import GptOssForCausalLM
from jaxmodels.quantization.quantize import schemes_of
from jaxmodels.sharding.memory import device_bytes
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, greedy, run

# Groups of 32 divide the widths, but not their shards. The window and the clamp are felt.
OPTIONS = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 4,
    "swiglu_limit": 1.0,
    "swiglu_alpha": 1.3,
    "max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000.0,
        "factor": 8.0,
        "truncate": False,
        "original_max_position_embeddings": 8,
    },
    "pad_token_id": 0,
}
IDS = token_ids(3, 10)
MASK = np.int32(np.arange(10) < np.array([[10], [4], [7]]))
PROJECTIONS = ("experts.gate_up_proj", "experts.down_proj")


def gpt_oss(**options):
    reference = build("gpt_oss", **OPTIONS | options)
    for layer in reference.model.layers:
        layer.self_attn.sinks.data *= 10  # so that some take most of a softmax
    return reference


def write_mxfp4(folder, reference):
    """Save it with random MXFP4 experts, and give it the weights that transformers decodes."""
    reference.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    rng = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith(PROJECTIONS)]:
        experts, inputs, outputs = tensors.pop(name).shape
        scales = rng.integers(120, 125, (experts, outputs, inputs // 32), np.uint8)
        blocks = rng.integers(0, 256, (*scales.shape, 16), np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        reference.get_parameter(name).data = decoded.float()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    edit_json(folder / "config.json", quantization_config=config)
    return reference


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    return folder, write_mxfp4(folder, gpt_oss())


def assert_same_weights(model, reference, atol):
    weights = {name: torch.tensor(x) for name, x in model.state_dict().items()}
    torch.testing.assert_close(weights, dict(reference.state_dict()), rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("sizes", "scan_layers"),
    [
        slow({"ep": 2, "tp": 4}, False),
        exhaustive({"tp": 3, "fsdp": 2}, True),
        exhaustive({"ep": 2, "pp": 2, "tp": 2}, False),
        exhaustive({"ep": 3, "cp": 2}, False),
        exhaustive({"tp": 7}, False),
    ],
    ids=str,
)
def test_a_training_step_is_transformers_with_its_load_balancing_loss(sizes, scan_layers):
    reference = gpt_oss(output_router_logits=True, router_aux_loss_coef=0.5)
    model = jm.load(reference, mesh=mesh(**sizes), scan_layers=scan_layers)
    batch = {"input_ids": IDS, "attention_mask": MASK, "labels": np.where(MASK, IDS, -100)}
    loss = reference(**{name: torch.tensor(x) for name, x in batch.items()}).loss
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()

    state, metrics = jm.train_step(jm.TrainState.create(model, optax.sgd(1.0)), batch)
    assert_close(metrics["loss"], loss)
    assert_same_weights(state.model, reference, atol=1e-4)
    # The padding of sinks, biases and experts got no gradient: it is what resharding makes it.
    resharded = jm.reshard(jm.reshard(state.model, None), model.mesh)
    for trained, zeroed in zip(*map(jax.tree.leaves, (state.model, resharded)), strict=True):
        np.testing.assert_array_equal(trained, zeroed)


@pytest.mark.parametrize(
    ("sizes", "scan_layers"),
    [
        slow({"tp": 3, "fsdp": 2}, False),  # a cut inside a group
        exhaustive({"ep": 3}, False),
        exhaustive({}, True),
        exhaustive({"tp": 7}, False),  # and inside a byte
        exhaustive({"ep": 2, "pp": 2, "tp": 2}, False),
    ],
    ids=str,
)
def test_mxfp4_computes_what_transformers_dequantized_model_does(mxfp4, sizes, scan_layers):
    folder, reference = mxfp4
    model = jm.load(folder, mesh=mesh(**sizes), scan_layers=scan_layers)
    assert_same_weights(model, reference, atol=0)
    assert_close(model(IDS).logits, run(reference, IDS).logits)


@pytest.mark.parametrize("sizes", [slow({}), exhaustive({"ep": 2, "tp": 3})], ids=str)
def test_mxfp4_generates_transformers_tokens(mxfp4, sizes):
    folder, reference = mxfp4
    generator = jm.Generator(jm.load(folder, mesh=mesh(**sizes)))
    (result,) = generator.generate([IDS[0].tolist()], max_new_tokens=8)
    assert result.token_ids == greedy(reference, IDS[0], 8)


@pytest.mark.slow
def test_mxfp4_is_saved_byte_for_byte_from_any_mesh_and_transformers_reads_it(mxfp4, tmp_path):
    folder, reference = mxfp4
    model = jm.reshard(jm.load(folder, mesh=mesh(tp=7)), mesh(ep=2, tp=2, fsdp=2))
    jm.save(model, tmp_path / "saved")
    jm.export(folder, tmp_path / "exported")
    original = load_file(folder / "model.safetensors")
    for name in ("saved", "exported"):
        np.testing.assert_equal(load_file(tmp_path / name / "model.safetensors"), original)
    config = transformers.Mxfp4Config(dequantize=True)
    again = type(reference).from_pretrained(tmp_path / "saved", quantization_config=config)
    torch.testing.assert_close(again.float().state_dict(), reference.state_dict(), rtol=0, atol=0)
    abstract = jm.load(tmp_path / "saved", abstract=True)
    assert schemes_of(abstract) == schemes_of(model)


def test_mxfp4_takes_four_and_a_quarter_bits_and_plans_know_it(mxfp4):
    model = jm.load(mxfp4[0])
    expert = model.model.layers[0].mlp.experts.each
    matrices = [expert.gate_up_proj.weight, expert.down_proj.weight]
    assert 8 * device_bytes(matrices) == 4.25 * 5 * 3 * 64 * 160
    assert jm.plan(mxfp4[0], dtype="float32").weights == device_bytes(model)


@pytest.mark.skipif(
    not native_kernels("quantized_matmul"), reason="The native kernels aren't built."
)
def test_a_cpu_multiplies_by_the_codes_of_all_experts_in_its_native_kernel(mxfp4):
    mlp = jm.load(mxfp4[0], abstract=True).model.layers[0].mlp
    context = Context.unpadded(1, 1, is_causal=True)
    program = jax.jit(lambda mlp, x: mlp(x, context)).lower(mlp, np.ones((1, 1, 64), "f")).as_text()
    assert program.count("custom_call @jaxmodels_quantized_matmul") == 2
    assert "stablehlo.while" not in program


@pytest.mark.slow
def test_lora_goes_both_ways_with_peft_and_trains_on_mxfp4(mxfp4, tmp_path):
    """As in OpenAI's recipe, only some layers' experts are adapted."""
    folder, _ = mxfp4

    def dequantized():
        return write_mxfp4(tmp_path / "base", gpt_oss())

    parameters = [*(f"0.mlp.{name}" for name in PROJECTIONS), "1.mlp.experts.gate_up_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["v_proj"], target_parameters=[*parameters, "router.weight"]
    )
    theirs = peft.get_peft_model(dequantized(), config)
    for name, weight in theirs.named_parameters():
        if "lora_B" in name:
            weight.data = 0.1 * torch.randn(weight.shape, generator=torch.manual_seed(0))
    theirs.save_pretrained(tmp_path / "theirs")
    edit_json(tmp_path / "theirs" / "adapter_config.json", base_model_name_or_path=str(folder))
    model = jm.load(tmp_path / "theirs", mesh=mesh(ep=2, tp=2))

    loss = theirs(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
    loss.backward()
    torch.optim.SGD([x for x in theirs.parameters() if x.requires_grad], lr=0.1).step()
    state = jm.TrainState.create(model, optax.sgd(0.1), train="lora")
    state, metrics = jm.train_step(state, {"input_ids": IDS, "labels": IDS})
    assert_close(metrics["loss"], loss)

    logits = run(theirs, IDS).logits
    jm.save_lora(state.model, tmp_path / "ours", base_model=folder)
    read_by_peft = peft.PeftModel.from_pretrained(dequantized(), tmp_path / "ours")
    assert_close(run(read_by_peft, IDS).logits.numpy(), logits)
    jm.export(tmp_path / "ours", tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(run(merged, IDS).logits.numpy(), logits)


def test_lora_on_experts_alone_is_read_by_peft(tmp_path):
    model = jm.add_lora(jm.load(gpt_oss()), rank=2, targets=["down_proj"])
    jm.save_lora(model, tmp_path)
    theirs = peft.PeftModel.from_pretrained(gpt_oss(), tmp_path)
    experts = theirs.base_model.model.model.layers[1].mlp.experts
    ours = model.state_dict()["model.layers.1.mlp.experts.down_proj.lora_A"]
    assert_close(ours.reshape(5 * 2, 160), experts.lora_A.default.weight, atol=0)


def test_broken_mxfp4_tensors_are_named(mxfp4, tmp_path):
    tensors = load_file(mxfp4[0] / "model.safetensors")
    experts = "model.layers.1.mlp.experts"
    del tensors[f"{experts}.down_proj_blocks"]
    tensors[f"{experts}.gate_up_proj_scales"] = np.ones((5, 320, 1), np.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((mxfp4[0] / "config.json").read_text())
    with pytest.raises(jm.JaxModelsError) as caught:
        jm.load(tmp_path)
    assert sorted(caught.value.problems) == [
        f"{experts}.down_proj_blocks is missing",
        f"{experts}.gate_up_proj_scales has shape (5, 320, 1), but quantization_config implies "
        "(5, 320, 2)",
    ]


@pytest.mark.parametrize(
    ("name", "billions", "gibibytes"),
    [slow("gpt-oss-20b", 20.91, 12.8), exhaustive("openai/gpt-oss-120b", 116.83, 60.8)],
)
def test_the_published_models_have_their_model_cards_sizes(name, billions, gibibytes):
    (preset,) = (p for p in GptOssForCausalLM.presets if name.endswith(p.name))
    model = GptOssForCausalLM(preset.config, rngs=None)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.005)
    assert jm.plan(name).weights / 2**30 == pytest.approx(gibibytes, abs=0.05)


@pytest.mark.slow
def test_a_pass_over_real_sized_mxfp4_experts_never_decodes_them_all(tmp_path):
    config = GptOssForCausalLM.presets[0].config.with_layers(1).with_vocab_size(256)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    model = jm.load(tmp_path, mesh=mesh(tp=4), dtype="bfloat16", abstract=True)  # it cuts groups
    expert = model.model.layers[0].mlp.experts.each
    weights = 32 * 3 * 2880 * 2880 / 4  # on a device
    codes = device_bytes([expert.gate_up_proj.weight, expert.down_proj.weight])
    assert 8 * codes / weights < 4.3
    assert jm.analyze(model, token_ids(1, 300)).memory.temporary < codes
