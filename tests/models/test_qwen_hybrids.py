"""Qwen3-Next and Qwen3.5 for text, beyond what the contract test does for every family."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from jaxmodels.models.qwen3_5.moe import Qwen3_5MoeTextConfig
from jaxmodels.models.qwen3_5.text import Qwen3_5TextConfig
from jaxmodels.models.qwen3_next import Qwen3NextConfig
from jaxmodels.planning.sources import model_spec
from jaxmodels.quantization.quantize import schemes_of
from tests.checkpoints.test_block_fp8 import assert_same_files, write_fp8
from tests.common import SIZES, assert_close, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, randomized, run

DELTA = {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "layer_types": ["linear_attention", "full_attention"],
}
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 12,
}
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
IDS = token_ids(2, 150)


def remembering(model):
    """As some trained heads do. With the usual random weights, all forget within a chunk."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight -= torch.linspace(0, 6, len(weight))
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        slow(
            "qwen3_next",
            EXPERTS
            | {"num_hidden_layers": 3, "layer_types": None, "full_attention_interval": 3}
            | {"mlp_only_layers": [0, 1], "norm_topk_prob": False, "attention_bias": True}
            | {"linear_num_value_heads": 9, "linear_conv_kernel_dim": 3, "hidden_act": "relu"}
            | {"partial_rotary_factor": 0.5, "tie_word_embeddings": True},
        ),
        exhaustive("qwen3_next", EXPERTS | {"decoder_sparse_step": 2}),
        exhaustive("qwen3_5_text", {"linear_num_value_heads": 3}),
        exhaustive(
            "qwen3_5_text",
            {
                "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
                | {"original_max_position_embeddings": 128, "partial_rotary_factor": 0.75}
                | {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
            },
        ),
        exhaustive("qwen3_5_moe_text", EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    ],
)
def test_its_options_are_transformers_over_several_chunks(family, options, tmp_path):
    reference = remembering(build(family, **DELTA | options))
    expected = run(reference, IDS).logits
    model = jm.load(reference)
    assert_close(model(IDS).logits, expected)
    jm.save(model, tmp_path)
    assert_close(run(type(reference).from_pretrained(tmp_path), IDS).logits, expected, atol=1e-5)


@pytest.mark.exhaustive
def test_bfloat16_is_as_close_to_float32_as_transformers_is():
    reference = remembering(build("qwen3_5_text", **DELTA))
    expected = run(reference, IDS).logits.numpy()
    model = jm.load(reference, dtype="bfloat16")
    prefilled = model(IDS[:, :-1], cache=model.new_cache(2, 150))
    ours = np.hstack([prefilled.logits, model(IDS[:, -1:], cache=prefilled.cache).logits])
    theirs = run(reference.bfloat16(), IDS).logits.float().numpy()
    assert np.abs(ours - expected).mean() < 1.2 * np.abs(theirs - expected).mean()


def published(family, folder):
    """A folder with an image encoder, joined experts, and weights for multi-token prediction."""
    text = SIZES | DELTA | (EXPERTS if "moe" in family else {})
    tower = TOWER | {"out_hidden_size": SIZES["hidden_size"], "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
    reference = remembering(
        randomized(transformers.AutoModelForImageTextToText.from_config(config))
    )
    reference.save_pretrained(folder)
    extra = {"mtp.fc.weight": torch.randn(4, 8), "mtp.layers.0.mlp.gate.weight": torch.randn(3, 4)}
    save_file(reference.state_dict() | extra, folder / "model.safetensors", {"format": "pt"})
    return reference, extra


@pytest.mark.parametrize("family", [exhaustive("qwen3_5"), slow("qwen3_5_moe")])
def test_a_published_folder_opens_for_text_and_is_saved_whole(family, tmp_path):
    reference, extra = published(family, tmp_path / "in")
    model = jm.load(tmp_path / "in", architecture="ForCausalLM")
    assert type(model).__name__.endswith("ForCausalLM")
    assert_close(model(IDS[:, :20]).logits, run(reference, IDS[:, :20]).logits)

    jm.save(model, tmp_path / "out")
    again = type(reference).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again.state_dict(), reference.state_dict(), rtol=0, atol=0)
    stored = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close({name: stored[name] for name in extra}, extra, rtol=0, atol=0)


@pytest.mark.exhaustive
def test_a_text_folder_may_keep_the_whole_models_names_and_float32_decays(tmp_path):
    (reference := build("qwen3_5_text", **DELTA).bfloat16()).save_pretrained(tmp_path / "in")
    stored = {
        name.replace("model.", "model.language_model."): x.float() + 1e-4 if "A_log" in name else x
        for name, x in reference.state_dict().items()
    }
    save_file(stored, tmp_path / "in" / "model.safetensors", {"format": "pt"})
    jm.save(model := jm.load(tmp_path / "in"), tmp_path / "out")
    assert model.dtype == "bfloat16"
    assert np.isfinite(model(IDS[:, :20]).logits).all()
    expected = {name.replace("language_model.", ""): x for name, x in stored.items()}
    saved = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)


def test_float32_decays_stay_exact_beside_fp8_and_bfloat16(tmp_path):
    write_fp8(tmp_path, build("qwen3_5_text", **DELTA).bfloat16(), (4, 4))
    stored = load_file(tmp_path / "model.safetensors")
    name = "model.layers.0.linear_attn.A_log"
    stored[name] = stored[name].float() + 1e-4  # which bfloat16 can't hold
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    model = jm.load(tmp_path, dtype="auto")
    assert model.dtype == "bfloat16"
    assert schemes_of(model)
    np.testing.assert_array_equal(model.state_dict()[name], stored[name].numpy(), strict=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_published_folder_in_fp8_is_saved_as_it_was(family, tmp_path):
    """test_block_fp8.py holds the text-only forms against transformers."""
    reference, _ = published(family, tmp_path / "plain")
    decoded = write_fp8(tmp_path / "in", reference, (4, 4))
    model = jm.load(tmp_path / "in", architecture="ForCausalLM", mesh=mesh(2))
    name = "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"
    weights = {path.replace("language_model.", ""): x for path, x in model.state_dict().items()}
    assert_close(weights[name.replace("language_model.", "")], decoded.state_dict()[name], 1e-7)
    jm.save(model, tmp_path / "out")
    assert_same_files(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "parameters", "delta_layers", "value_heads"),
    [
        slow("qwen3.5-27b", 26_895_998_464, 48, 48),
        exhaustive("qwen3.5-397b-a17b", 396_346_350_336, 45, 64),
        slow("qwen3-next-80b-a3b", 79_674_391_296, 36, 32),
    ],
)
def test_the_flagships_have_their_published_sizes(name, parameters, delta_layers, value_heads):
    spec = model_spec(name, None)
    model = spec.model_class(spec.config, rngs=None, dtype="bfloat16")
    assert model.num_parameters() == parameters
    assert jm.plan(name, tp=1).weights == 2 * parameters

    def prefill(model, ids):
        return model(ids, cache=model.new_cache(1, 4096))

    output = jax.eval_shape(prefill, model, jax.ShapeDtypeStruct((1, 4096), "int32"))
    assert output.logits.shape == (1, 4096, spec.config.vocab_size)
    states = [x for x in jax.tree.leaves(output.cache.layers) if x.shape[-2:] == (128, 128)]
    assert sum(x.size for x in states) == delta_layers * value_heads * 128 * 128
    assert {x.dtype.name for x in states} == {"float32"}


@pytest.mark.parametrize("cls", [Qwen3NextConfig, Qwen3_5TextConfig, Qwen3_5MoeTextConfig])
def test_the_defaults_are_transformers(cls):
    theirs = json.loads(transformers.AutoConfig.for_model(cls.model_type).to_json_string(False))
    ours = json.loads(json.dumps(cls().to_dict()))
    shared = ours.keys() & theirs.keys()
    assert ours.keys() - shared <= {"rope_theta", "rope_scaling", "partial_rotary_factor"}
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}
    assert dict(cls().rope_parameters) == theirs["rope_parameters"]


def test_a_null_partial_rotary_factor_turns_the_whole_head_as_in_transformers():
    entries = {"partial_rotary_factor": None}
    theirs = transformers.Qwen3_5TextConfig.from_dict(dict(entries))
    assert "partial_rotary_factor" not in theirs.rope_parameters
    assert Qwen3_5TextConfig.from_dict(entries).rotary.head_dim == theirs.head_dim


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"linear_num_value_heads": 24}, r"\(24\) must be a multiple of linear_num_key_heads"),
        ({"full_attention_interval": 0}, "full_attention_interval must be a positive"),
        ({"layer_types": ["sliding_attention"] * 32}, "layer_types must be"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim must be at least 2"),
        ({"attn_output_gate": False}, "attn_output_gate must be true"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type must be 'silu'"),
    ],
)
def test_a_config_that_cannot_run_is_refused(entries, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        Qwen3_5TextConfig.from_dict(entries)
