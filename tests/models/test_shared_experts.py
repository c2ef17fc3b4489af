"""DeepSeek-V3, GLM-4.5, Qwen2-MoE and Llama 4, beyond what test_families.py has of all decoders."""

from dataclasses import replace

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from jaxmodels.models.deepseek_v3 import DeepseekV3Config
from jaxmodels.models.llama4 import Llama4TextConfig
from jaxmodels.planning.sources import model_spec
from jaxmodels.sharding.tensors import fill, to_tensors
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, randomized, run

GROUPED = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 0}
OPTIONS = {
    "glm4_moe": GROUPED | {"moe_intermediate_size": 12},
    "qwen2_moe": {
        "num_experts": 5,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 14,
    },
    "llama4_text": {"num_local_experts": 5, "intermediate_size_mlp": 22, "attention_chunk_size": 4},
}
SCOUTS_ROPE = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 64,
}
DENSE_LLAMA = {"moe_layers": [], "interleave_moe_layer_step": 0, "num_local_experts": 0}
IDS = token_ids(2, 11)


def mixture(family="glm4_moe", **options):
    small = {"num_hidden_layers": 1, "intermediate_size": 20, "num_experts_per_tok": 2}
    return build(family, **small | OPTIONS[family] | options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        slow("glm4_moe", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
        exhaustive("glm4_moe", {"partial_rotary_factor": 0.25, "n_shared_experts": 2}),
        exhaustive(
            "glm4_moe", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0}}
        ),
        slow("glm4_moe", {"partial_rotary_factor": None}),
        exhaustive("qwen2_moe", {"qkv_bias": False, "norm_topk_prob": True}),
        exhaustive("qwen2_moe", {"num_hidden_layers": 2, "decoder_sparse_step": 2}),
        slow("llama4_text", {"rope_parameters": SCOUTS_ROPE, "num_experts_per_tok": 1}),
        exhaustive("llama4_text", {"use_qk_norm": False, "attention_chunk_size": None}),
        slow("llama4_text", DENSE_LLAMA | {"attention_bias": True}),
        exhaustive(
            "llama4_text",
            {"no_rope_layers": [0], "attn_temperature_tuning": False, "floor_scale": 2},
        ),
    ],
    ids=str,
)
def test_options_give_transformers_logits_before_and_after_saving(family, options, tmp_path):
    model = jm.load(reference := mixture(family, **options))
    expected = run(reference, IDS).logits
    assert_close(model(IDS).logits, expected)
    jm.save(model, tmp_path)
    assert_close(run(type(reference).from_pretrained(tmp_path), IDS).logits.numpy(), expected)


def test_an_older_qwen2_moe_has_its_window_in_the_layers_that_transformers_gives_it():
    entries = {"use_sliding_window": True, "max_window_layers": 3, "num_hidden_layers": 6}
    config = model_spec("qwen2-57b-a14b", None).config.from_dict(entries)
    assert list(config.layer_types) == transformers.Qwen2MoeConfig(**entries).layer_types


def with_correction(model, change):
    model = jax.tree.map(lambda array: array, model)
    bias = model.model.layers[0].mlp.gate.e_score_correction_bias
    bias.set_value(change(bias[...]))
    return model


@pytest.mark.slow
def test_verify_and_expert_load_go_by_the_corrected_choice():
    model = jm.load(reference := mixture())
    chosen = []
    router = reference.model.layers[0].mlp.gate
    with router.register_forward_hook(lambda *args: chosen.append(args[2][2])):
        (logits,) = run(reference, IDS[:1], output_router_logits=True).router_logits
    assert (chosen[0].sort().values != logits.topk(2).indices.sort().values).any()
    counts = chosen[0].flatten().bincount(minlength=9).tolist()
    assert jm.expert_load(model, IDS[:1]).counts.tolist() == [counts]

    result = jm.verify(model, reference, IDS[0], max_new_tokens=2)
    assert result.passed, result
    assert result.checks["routing"].detail == "all 11 choices agree"
    # The logits are then as they were, and so this could pass for a tie.
    result = jm.verify(
        with_correction(model, jax.numpy.negative), reference, IDS[0], max_new_tokens=2
    )
    assert (result.first_divergence, result.checks["routing"].passed) == ("layers.0", False)


@pytest.mark.exhaustive
def test_verify_follows_a_tie_that_the_correction_makes():
    """Two experts have the same bias and almost the same row, and ours has them swapped."""
    reference = mixture(num_experts_per_tok=1)
    router = reference.model.layers[0].mlp.gate
    router.weight.data[1] = router.weight.data[0] * (1 + 2e-5)
    router.e_score_correction_bias[:2] = 0
    model = jm.load(reference)
    weight = model.model.layers[0].mlp.gate.layer.weight
    weight.set_value(weight[...][np.array([1, 0, *range(2, 9)])])
    result = jm.verify(model, reference, IDS[0], max_new_tokens=2)
    assert result.passed, result
    assert "near ties" in result.checks["routing"].detail


def test_the_correction_bias_is_float32_in_any_model_and_never_trains():
    model = jm.load(reference := mixture(), dtype="bfloat16")
    name = "model.layers.0.mlp.gate.e_score_correction_bias"
    assert_close(model.state_dict()[name], reference.state_dict()[name], atol=0)
    trainable, _ = jm.split_trainable(model, "all")
    assert name not in trainable
    assert "model.layers.0.mlp.gate.layer.weight" in trainable


@pytest.mark.exhaustive
def test_training_adds_qwen2_moes_load_balancing_loss():
    reference = mixture("qwen2_moe", output_router_logits=True, router_aux_loss_coef=0.5)
    model = jm.load(reference, mesh=mesh(2, ep=2))
    state = jm.TrainState.create(model, optax.sgd(0.1), rematerialize=True)
    _, metrics = jm.train_step(state, {"input_ids": IDS, "labels": IDS})
    assert_close(metrics["loss"], run(reference, IDS, labels=IDS).loss)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", OPTIONS)
def test_peft_reads_lora_on_the_routed_the_shared_and_the_dense_feed_forwards(family, tmp_path):
    dense_first = {"first_k_dense_replace": 1, "mlp_only_layers": [0], "moe_layers": [1]}
    reference = mixture(family, num_hidden_layers=2, **dense_first)
    model, rng = jm.add_lora(jm.load(reference), rank=2), np.random.default_rng(0)
    trained = {
        name: replace(tensor, read=rng.normal(0, 0.1, tensor.shape).copy)
        for name, tensor in to_tensors(model).items()
        if name.endswith("lora_B")
    }
    jm.save_lora(model := fill(model, trained), tmp_path)
    logits = model(IDS).logits
    assert_close(jm.load_lora(jm.load(reference), tmp_path)(IDS).logits, np.asarray(logits))
    assert_close(logits, run(peft.PeftModel.from_pretrained(reference, tmp_path), IDS).logits)


def test_the_layer_for_multi_token_prediction_is_saved_though_it_is_not_run(tmp_path):
    mixture(num_hidden_layers=2).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    stored = load_file(tmp_path / "model.safetensors")
    stored["model.layers.1.eh_proj.weight"] = torch.ones(72, 144)
    save_file(stored, tmp_path / "model.safetensors")
    model = jm.load(tmp_path)
    assert len(model.model.layers) == 1
    jm.save(model, tmp_path / "out")
    saved = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(saved, stored, rtol=0, atol=0)


@pytest.mark.slow
def test_llama4_loads_for_text_and_saves_its_image_encoder(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "vision_output_dim": 8}
    vision |= {"projector_input_dim": 8, "projector_output_dim": 8}
    text = mixture("llama4_text").config.to_dict()
    config = transformers.Llama4Config(text_config=text, vision_config=vision)
    reference = randomized(transformers.Llama4ForConditionalGeneration(config))
    reference.save_pretrained(tmp_path)
    model = jm.load(tmp_path)
    assert_close(model(IDS).logits, run(reference, IDS).logits)

    jm.save(model, out := tmp_path / "out")
    saved, stored = (load_file(folder / "model.safetensors") for folder in (out, tmp_path))
    torch.testing.assert_close(saved, stored, rtol=0, atol=0)
    again = transformers.AutoModelForImageTextToText.from_pretrained(out)
    assert_close(run(again, IDS).logits.numpy(), run(reference, IDS).logits)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        slow("deepseek-v3", 671),
        exhaustive("kimi-k2", 1026),
        exhaustive("glm-4.5", 353),  # 355 counts the layer for multi-token prediction
        slow("glm-4.5-air", 107),
        slow("qwen2-57b-a14b", 57),
        slow("llama-4-scout", 108),  # 109 counts the image encoder
        exhaustive("llama-4-maverick", 401),
    ],
)
def test_a_flagship_is_planned_and_traced_at_its_real_size(name, billions):
    spec = model_spec(name, None)
    config = transformers.AutoConfig.for_model(**spec.config.to_dict())
    with torch.device("meta"):
        expected = getattr(transformers, spec.model_class.__name__)(config).num_parameters()
    model = spec.model_class(spec.config, rngs=None, dtype="bfloat16")
    assert model.num_parameters() == expected
    assert round(expected / 1e9) == billions

    bytes_each = 1 if "quantization_config" in spec.config.extra else 2
    assert jm.plan(name).weights == pytest.approx(bytes_each * expected, rel=0.04)
    output = jax.eval_shape(
        lambda model, ids: model(ids, cache=model.new_cache(1, 4096)).logits,
        model,
        jax.ShapeDtypeStruct((1, 16), "int32"),
    )
    assert output.shape == (1, 16, spec.config.vocab_size)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (DeepseekV3Config, {"n_group": 7}, "must cut the 256 experts into equal groups"),
        (DeepseekV3Config, {"topk_group": 9}, "topk_group must be from 1 to n_group"),
        (DeepseekV3Config, {"n_group": 128, "topk_group": 2}, "more than the 4 experts"),
        (DeepseekV3Config, {"num_key_value_heads": 8}, "must be num_attention_heads"),
        (DeepseekV3Config, {"extra": {"scoring_func": "softmax"}}, "scoring_func='softmax'"),
        (Llama4TextConfig, {"rope_parameters": {"rope_type": "yarn"}}, "use_qk_norm"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(config, changes, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        replace(config(), **changes)
