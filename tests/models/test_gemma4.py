"""Gemma 4's text model. test_families.py has it with all its options on at once."""

import json

import jax
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from jaxmodels.models.gemma4.config import Gemma4TextConfig
from jaxmodels.models.gemma4.text import Gemma4ForCausalLM
from tests.checkpoints.quantized_files import fp8, write
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, randomized, run

IDS = token_ids(2, 12)
SLIDING, FULL = "sliding_attention", "full_attention"
PLAIN = {"global_head_dim": 16, "sliding_window": 5, "hidden_size_per_layer_input": 0}
SHARING = PLAIN | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
    "num_kv_shared_layers": 3,
}
OWN_INPUTS = PLAIN | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 101}
EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}

E2B = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
A4B = {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "use_bidirectional_attention": "vision",
}


def gemma4(**options):
    return build("gemma4_text", **options)


@pytest.mark.slow
def test_the_published_form_loads_and_keeps_the_weights_that_no_layer_reads(tmp_path):
    options = SHARING | {"num_hidden_layers": 2, "layer_types": [FULL] * 2, "attention_bias": True}
    reference = gemma4(**options | {"num_kv_shared_layers": 1, "tie_word_embeddings": False})
    reference.save_pretrained(tmp_path)
    # transformers passes over the global layers' KV heads unless `attention_k_eq_v` is set.
    published = {"global_head_dim": 16, "num_global_key_value_heads": 1}
    edit_json(tmp_path / "config.json", drop=["per_layer_config"], **published)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.1.self_attn.k_proj.weight"] = torch.ones(48, 72)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    model = jm.load(tmp_path)
    assert_close(model(IDS).logits, run(reference, IDS).logits)
    jm.save(model, tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    torch.testing.assert_close(saved, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("sizes", "scan_layers"),
    [
        slow({"pp": 2}, False),
        exhaustive({"pp": 2, "cp": 2, "tp": 2}, True),
        exhaustive({"pp": 6}, False),
    ],
)
def test_shared_keys_reach_the_later_stages_of_a_pipeline(sizes, scan_layers):
    reference, ids = gemma4(**SHARING), token_ids(2, 70)
    model = jm.load(reference, mesh=mesh(**sizes), scan_layers=scan_layers)
    expected = run(reference, ids).logits
    prefill = model(ids[:, :64], cache=model.new_cache(2, 70))  # in two spans of tokens
    assert len(prefill.cache.layers) <= 3
    assert_close(prefill.logits, expected[:, :64])
    assert_close(model(ids[:, 64:65], cache=prefill.cache).logits, expected[:, 64:65])


@pytest.mark.exhaustive
def test_experts_quantized_one_by_one_load_as_their_values(tmp_path):
    reference = gemma4(**PLAIN | EXPERTS, moe_intermediate_size=8)
    write(tmp_path, reference, fp8("channel"))
    tensors, experts = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if ".experts." in name]:
        module, _, projection = name.rpartition(".")
        for number, weight in enumerate(tensors.pop(name)):
            parts = ["down_proj"] if projection == "down_proj" else ["gate_proj", "up_proj"]
            for part, matrix in zip(parts, weight.chunk(len(parts)), strict=True):
                codes = (64 * matrix).to(torch.float8_e4m3fn)
                tensors[f"{module}.{number}.{part}.weight"] = codes
                tensors[f"{module}.{number}.{part}.weight_scale"] = torch.tensor(1 / 64)
                matrix.copy_(codes.float() / 64)
            experts.setdefault(name, []).append(weight)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    loaded = jm.load(tmp_path).state_dict()
    for name, weights in experts.items():
        assert_close(loaded[name], torch.stack(weights), atol=0)


def test_a_plan_knows_that_fp8_leaves_both_embedding_matrices_alone():
    entries = E2B | {"num_hidden_layers": 5, "num_kv_shared_layers": 0}
    entries["layer_types"] = entries["layer_types"][:5]
    in_fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    plan = jm.plan(Gemma4TextConfig.from_dict(entries | in_fp8), dtype="bfloat16")
    in_tables = 262144 * (1536 + 5 * 256)
    in_all = Gemma4ForCausalLM(Gemma4TextConfig.from_dict(entries), rngs=None).num_parameters()
    assert plan.weights == pytest.approx(2 * in_tables + (in_all - in_tables), rel=0.02)


@pytest.mark.slow
def test_an_adapter_may_have_lora_for_the_keys_that_no_layer_reads(tmp_path):
    options = SHARING | {"num_hidden_layers": 2, "layer_types": [FULL] * 2}
    reference = gemma4(**options | {"num_kv_shared_layers": 1})
    config = peft.LoraConfig(r=2, target_modules=["k_proj"], task_type="CAUSAL_LM")
    (adapted := randomized(peft.get_peft_model(reference, config))).save_pretrained(tmp_path)
    expected = run(adapted, IDS).logits
    model = jm.load(adapted.unload())
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    unread = {name.replace("layers.0", "layers.1"): x.clone() for name, x in tensors.items()}
    save_file(tensors | unread, file)
    assert_close(jm.load_lora(model, tmp_path)(IDS).logits, expected)


@pytest.mark.slow
def test_new_tokens_get_an_input_for_each_layer_and_embeddings_alone_are_refused():
    model = jm.resize_token_embeddings(jm.load(gemma4(**OWN_INPUTS)), 103)
    table = model.state_dict()["model.embed_tokens_per_layer.weight"]
    assert_close(table[101:], table[:101].mean(axis=0)[None].repeat(2, axis=0), atol=1e-6)
    with pytest.raises(jm.JaxModelsError, match="takes input_ids and not inputs_embeds"):
        model(inputs_embeds=table[None, :3].repeat(9, axis=2))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all' isn't"),
        ({"num_kv_shared_layers": 25}, "must leave a layer of each type"),
        ({"num_kv_shared_layers": 31}, "must leave a layer of each type"),
        ({"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        ({"vocab_size_per_layer_input": 9}, "must be at least vocab_size"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling isn't read"),
        ({"per_layer_config": {"05": {"head_dim": 64}}}, "alike for all the full_attention"),
        ({"per_layer_config": {"0": {"intermediate_size": 64}}}, "may set only head_dim"),
        ({"per_layer_config": [1]}, "must map layers' numbers to objects"),
    ],
)
def test_what_it_cannot_follow_is_refused(entries, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        Gemma4TextConfig.from_dict(entries)


@pytest.mark.parametrize(
    ("entries", "cached_channels"),
    [
        # In a sliding layer, an engine keeps a window and a chunk.
        slow(E2B, 12 * 256 * (512 + 2048) + 3 * 512 * 8192, id="E2B"),
        exhaustive(A4B, 25 * 8 * 256 * (1024 + 2048) + 5 * 2 * 512 * 8192, id="26B-A4B"),
    ],
)
def test_the_real_sizes_are_planned_and_traced(entries, cached_channels):
    config = Gemma4TextConfig.from_dict(entries)
    theirs = transformers.Gemma4TextConfig(**json.loads(json.dumps(entries)))
    assert Gemma4TextConfig.from_dict(theirs.to_dict()).rotary == config.rotary
    with torch.device("meta"):
        count = transformers.Gemma4ForCausalLM(theirs).num_parameters()
    model = Gemma4ForCausalLM(config, rngs=None)
    assert model.num_parameters() == count

    plan = jm.plan(config, dtype="bfloat16", batch_size=1, sequence_length=8192)
    assert plan.cache == 2 * 2 * cached_channels
    logits = jax.eval_shape(lambda model: model(IDS).logits, model)
    assert logits.shape == (*IDS.shape, 262144)
