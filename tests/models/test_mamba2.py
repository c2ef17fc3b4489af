"""Granite 4 and Nemotron-H against transformers, beyond what the contract test does."""

import json
import math
from functools import cache

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from jaxmodels.models.granite_hybrid import GraniteMoeHybridConfig
from jaxmodels.models.nemotron_h import NemotronHConfig
from jaxmodels.planning.sources import model_spec
from jaxmodels.planning.workload import abstract_mesh
from jaxmodels.quantization.quantize import schemes_of
from tests.checkpoints.quantized_files import fp8
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, randomized, read_by_transformers, run

IDS = token_ids(2, 150)
GRANITE = {
    "family": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 12,
    "mamba_d_state": 6,
    "shared_intermediate_size": 28,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "position_embedding_type": "nope",
}
NEMOTRON = {
    "family": "nemotron_h",
    "hybrid_override_pattern": "M-*",
    "mamba_num_heads": 12,
    "mamba_head_dim": 5,
    "n_groups": 3,
    "ssm_state_size": 4,
}
EXPERTS = {
    "hybrid_override_pattern": "ME",
    "n_routed_experts": 6,
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 28,
}
VARIANTS = {
    "dense granite": GRANITE,
    "granite's options": GRANITE
    | {"mamba_n_groups": 2, "mamba_d_conv": 2, "mamba_proj_bias": True, "mamba_conv_bias": False}
    | {"position_embedding_type": "rope", "attention_bias": True, "hidden_act": "gelu"}
    | {"time_step_limit": [0.01, 0.03], "tie_word_embeddings": True},
    "granite without mamba": GRANITE
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "dense nemotron": NEMOTRON,
    "nemotron's experts": NEMOTRON | EXPERTS,
    "square experts": NEMOTRON | EXPERTS | {"moe_latent_size": 20},
    "nemotron's options": NEMOTRON
    | EXPERTS
    | {"moe_latent_size": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
    | {"norm_topk_prob": False, "mlp_bias": True, "mlp_hidden_act": "silu", "use_bias": True}
    | {"use_conv_bias": False, "conv_kernel": 3, "mamba_hidden_act": "relu"}
    | {"time_step_limit": [0.02, math.inf], "layer_norm_epsilon": 1e-3},
}


def with_long_memory(variant):
    """Its steps are as small as trained ones, so that a state lasts for several chunks."""
    model = build(**VARIANTS[variant])
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight.data -= 4
    return model


reference_of = cache(with_long_memory)


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        slow("granite's options", {"cp": 2, "tp": 4}),
        slow("nemotron's options", {"tp": 2}),
        exhaustive("nemotron's options", {"fsdp": 2, "ep": 2, "cp": 2}),
        exhaustive("dense granite", {"tp": 5}),
        exhaustive("granite without mamba", {}),
        exhaustive("dense nemotron", {"tp": 8}),
        exhaustive("dense nemotron", {"cp": 4, "pp": 2}),
    ],
    ids=str,
)
def test_each_option_computes_and_saves_as_in_transformers(variant, sizes, tmp_path):
    reference = reference_of(variant)
    reference.save_pretrained(tmp_path / "theirs")
    model = jm.load(tmp_path / "theirs", mesh=mesh(**sizes))
    expected = run(reference, IDS, use_cache=False).logits
    assert_close(model(IDS).logits, expected)

    jm.save(model, tmp_path / "ours")
    theirs, ours = (load_file(tmp_path / name / "model.safetensors") for name in ("theirs", "ours"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    again = type(reference).from_pretrained(tmp_path / "ours")
    assert_close(run(again, IDS, use_cache=False).logits, expected, atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("sizes", [{}, {"cp": 2, "tp": 4}], ids=str)
def test_a_long_memory_passes_through_a_cache_and_over_padding(sizes):
    reference = reference_of("dense granite")
    model = jm.load(reference, mesh=mesh(**sizes))
    is_real = np.random.default_rng(0).random(IDS.shape) < 0.8
    cache, logits = model.new_cache(2, 150), []
    for span in (slice(74), slice(74, 75), slice(75, 149), slice(149, None)):
        output = model(IDS[:, span], is_real[:, span], cache=cache)
        cache = output.cache
        logits.append(output.logits)
    for row, real in enumerate(is_real):
        expected = run(reference, IDS[row, real][None]).logits[0]
        assert_close(np.hstack(logits)[row, real], expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["dense granite", "dense nemotron"])
def test_bfloat16_is_as_near_to_float32_as_transformers_is(variant):
    exact = run(reference_of(variant), IDS).logits.numpy()
    theirs = run(with_long_memory(variant).bfloat16(), IDS).logits.float().numpy()
    ours = jm.load(reference_of(variant), dtype="bfloat16")(IDS).logits
    assert np.abs(ours - exact).mean() < 1.2 * np.abs(theirs - exact).mean()


@pytest.mark.slow
def test_granites_experts_load_from_one_stack_of_fp8_codes_and_scales(tmp_path):
    reference = build(**GRANITE | {"num_local_experts": 3, "num_experts_per_tok": 2})
    reference.save_pretrained(tmp_path)
    packer, config = fp8("channel")
    rng, stored = np.random.default_rng(0), load_file(tmp_path / "model.safetensors")
    decoded = dict(stored)
    for name in [name for name in stored if "block_sparse_moe" in name and stored[name].ndim == 3]:
        experts, values = zip(*(packer(rng, (*x.shape,)) for x in stored[name]), strict=True)
        codes = np.float32([expert["weight"] for expert in experts])
        scales = np.stack([expert["weight_scale"] for expert in experts])
        stored[name] = torch.tensor(codes).to(torch.float8_e4m3fn)
        stored[f"{name}_scale"] = torch.tensor(scales)
        decoded[name] = torch.tensor(np.stack(values))
    assert "model.layers.0.block_sparse_moe.input_linear.weight_scale" in stored
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    edit_json(tmp_path / "config.json", quantization_config=config)

    model = jm.load(tmp_path)
    assert any(".experts." in name for name in schemes_of(model))
    reference = type(reference).from_pretrained(None, config=reference.config, state_dict=decoded)
    weights = read_by_transformers(model, reference).state_dict()
    torch.testing.assert_close(weights, reference.state_dict())


@pytest.mark.slow
def test_a_published_nemotron_keeps_its_pattern_and_its_multi_token_prediction(tmp_path):
    reference_of("dense nemotron").save_pretrained(tmp_path / "published")
    edit_json(
        tmp_path / "published" / "config.json",
        drop=["layers_block_type"],
        hybrid_override_pattern="M-*",
        time_step_limit=[0.0, math.inf],
    )
    tensors = load_file(file := tmp_path / "published" / "model.safetensors")
    assert "backbone.layers.0.mixer.in_proj.weight" in tensors
    save_file(tensors := tensors | {"mtp.layers.0.eh_proj.weight": torch.rand(3, 6)}, file)

    jm.save(jm.load(tmp_path / "published"), tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, rtol=0, atol=0)
    text = (tmp_path / "config.json").read_text()
    assert json.loads(text)["hybrid_override_pattern"] == "M-*"
    assert "Infinity" not in text  # which isn't JSON


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["dense granite", "dense nemotron"])
def test_a_quantized_one_saves_for_transformers_and_for_us(variant, tmp_path):
    model = jm.load(reference_of(variant), mesh=mesh(2), quantize="int8")
    jm.save(model, tmp_path)
    ids = IDS[:, :9]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(model(ids).logits, run(theirs, ids).logits)
    assert_close(jm.load(tmp_path)(ids).logits, run(theirs, ids).logits)


@pytest.mark.parametrize(
    ("variant", "parameters"),
    [
        exhaustive("nemotron's experts", ["up_proj", "down_proj"]),
        slow("square experts", ["up_proj", "down_proj"]),
        exhaustive("square experts", ["up_proj"]),
        exhaustive("square experts", ["down_proj"]),
    ],
    ids=str,
)
def test_lora_on_experts_that_have_no_gate_is_pefts(variant, parameters, tmp_path):
    targets = [f"experts.{name}" for name in parameters]
    config = peft.LoraConfig(r=2, target_modules=["in_proj"], target_parameters=targets)
    theirs = peft.get_peft_model(with_long_memory(variant), config)
    randomized(torch.nn.ParameterList(p for p in theirs.parameters() if p.requires_grad))
    theirs.save_pretrained(tmp_path / "theirs")
    ids = IDS[:, :9]
    expected = run(theirs, ids, use_cache=False).logits

    adapted = jm.load_lora(jm.load(reference_of(variant)), tmp_path / "theirs")
    assert_close(adapted(ids).logits, expected)
    jm.save_lora(adapted, tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(with_long_memory(variant), tmp_path / "ours")
    assert_close(run(again, ids, use_cache=False).logits, expected)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_peft_opens_nemotrons_default_lora(tmp_path):
    jm.save_lora(jm.add_lora(jm.load(reference_of("nemotron's experts"))), tmp_path)
    opened = peft.PeftModel.from_pretrained(with_long_memory("nemotron's experts"), tmp_path)
    stored = load_file(tmp_path / "adapter_model.safetensors")
    torch.testing.assert_close(peft.get_peft_model_state_dict(opened), stored, rtol=0, atol=0)
    assert sum(".experts." in name for name in stored) == 4


@pytest.mark.parametrize(
    ("name", "parameters", "tp"),
    [
        slow("granite-4.0-h-small", 32_207_337_984, 4),
        slow("nemotron-3-nano-30b-a3b", 31_577_937_344, 2),
    ],
)
def test_a_flagship_has_its_published_size_and_is_planned_and_traced(name, parameters, tp):
    spec = model_spec(name, None)
    model = spec.model_class(
        spec.config, rngs=None, mesh=abstract_mesh({"tp": tp}), dtype="bfloat16"
    )
    assert model.num_parameters() == parameters
    plan = jm.plan(name, tp=tp, batch_size=1, sequence_length=8192)
    assert plan.weights == pytest.approx(2 * parameters / tp, rel=0.01)
    ids = jax.ShapeDtypeStruct((1, 8192), "int32")
    logits = jax.eval_shape(lambda model, ids: model(ids).logits, model, ids)
    assert logits.shape == (1, 8192, spec.config.vocab_size)


@pytest.mark.parametrize("cls", [GraniteMoeHybridConfig, NemotronHConfig])
def test_the_defaults_are_transformers(cls):
    theirs = transformers.AutoConfig.for_model(cls.model_type).to_json_string(use_diff=False)
    read, default = cls.from_dict(json.loads(theirs)).to_dict(), cls().to_dict()
    assert {key: read[key] for key in default} == default


@pytest.mark.parametrize(
    ("cls", "entries", "message"),
    [
        (GraniteMoeHybridConfig, {"mamba_n_groups": 3}, "multiple of mamba_n_groups"),
        (GraniteMoeHybridConfig, {"mamba_d_head": 3}, "must be mamba_expand times hidden_size"),
        (GraniteMoeHybridConfig, {"mamba_d_conv": 1}, "mamba_d_conv must be .* at least 2"),
        (GraniteMoeHybridConfig, {"num_experts_per_tok": 0}, "must be from 1 to 8"),
        (GraniteMoeHybridConfig, {"position_embedding_type": "alibi"}, "alibi"),
        (GraniteMoeHybridConfig, {"time_step_limit": [2, 1]}, "the smaller first"),
        (NemotronHConfig, {"hybrid_override_pattern": "M?"}, "hybrid_override_pattern must"),
        (NemotronHConfig, {"layers_block_type": ["conv"]}, "layers_block_type"),
        (NemotronHConfig, {"tie_word_embeddings": True}, "tie_word_embeddings isn't supported"),
        (NemotronHConfig, {"n_group": 3}, "equal groups"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(cls, entries, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        cls.from_dict(entries)
