"""DeepSeek-V3's attention against transformers. test_families.py has what all decoders do."""

import json

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.sharding.memory import device_bytes
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.engine.common import answers, finish
from tests.marks import exhaustive, slow
from tests.references import build, randomized, run, with_weights_of

LATENT, ROTARY = 14, 8
SIZES = {
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "kv_lora_rank": LATENT,
    "q_lora_rank": 22,
    "qk_rope_head_dim": ROTARY,
    "qk_nope_head_dim": 10,
    "v_head_dim": 12,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
IDS = token_ids(2, 20)


def dense(**options):
    """Its one layer has no experts."""
    return build("deepseek_v3", **SIZES | options)


def through_a_cache(model, ids=IDS):
    cache, logits = model.new_cache(*ids.shape), []
    for half in np.hsplit(ids, 2):
        output = model(half, cache=cache)
        cache = output.cache
        logits.append(output.logits)
    return np.hstack(logits)


def assert_follows(reference, prompt, completion, atol=1e-4):
    logits = run(reference, [prompt + completion.token_ids[:-1]]).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1)[range(len(logits)), completion.token_ids]
    assert_close(completion.logprobs, expected, atol)


@pytest.mark.parametrize(
    "options",
    [
        slow({"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        slow({"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}),
        exhaustive({"rope_parameters": YARN, "attention_bias": True, "rms_norm_eps": 0.1}),
    ],
    ids=str,
)
def test_options_give_transformers_logits_expanded_and_folded(options):
    model, expected = jm.load(reference := dense(**options)), run(reference, IDS).logits
    assert_close(model(IDS).logits, expected)
    assert_close(through_a_cache(model), expected)


def test_a_device_caches_one_latent_and_one_rotary_key_for_each_token():
    model = jm.load(dense(), mesh=mesh(4), abstract=True)
    assert device_bytes(model.new_cache(3, 32).layers) == 3 * 32 * (LATENT + ROTARY) * 4
    plan = jm.plan("deepseek-v3", tp=8, batch_size=2, sequence_length=4096)
    assert plan.cache == 2 * 4096 * 61 * (512 + 64) * 2


def adapted(folder, **options):
    config = peft.LoraConfig(r=3, target_modules=["kv_b_proj", "q_b_proj", "kv_a_proj_with_mqa"])
    vars(config).update(options)
    reference = peft.get_peft_model(dense(), config)
    generator = torch.Generator().manual_seed(config.r)
    for name, weight in reference.named_parameters():
        if "lora_B" in name or "magnitude" in name:
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    reference.save_pretrained(folder)
    return reference.eval()


@pytest.mark.parametrize(
    ("options", "sizes"),
    [exhaustive({}, {"tp": 4, "dp": 2}), exhaustive({"use_dora": True}, {"tp": 2, "fsdp": 3})],
)
def test_lora_is_folded_too(options, sizes, tmp_path):
    reference = adapted(tmp_path, **options)
    model = jm.load_lora(jm.load(dense(), mesh=mesh(**sizes)), tmp_path)
    assert_close(through_a_cache(model), run(reference, IDS).logits)


@pytest.mark.slow
def test_requests_with_different_adapters_share_a_step_on_quantized_weights(tmp_path):
    model = jm.load(dense(), mesh=mesh(4), quantize="int8")
    references = {None: with_weights_of(model, dense())}
    for name, rank in [("a", 2), ("b", 3)]:
        adapted(tmp_path / name, r=rank)
        base = with_weights_of(model, dense())
        references[name] = peft.PeftModel.from_pretrained(base, tmp_path / name)
    folders = {name: tmp_path / name for name in "ab"}
    engine = jm.Engine(model, batch_size=3, cache_tokens=256, adapters=folders)
    prompt = IDS[0].tolist()
    options = {"max_new_tokens": 4, "logprobs": True, "eos_token_id": []}
    ids = {name: engine.add(prompt, adapter=name, **options) for name in references}
    updates = finish(engine)
    for name, reference in references.items():
        assert_follows(reference, prompt, updates[ids[name]].completion)


@pytest.mark.exhaustive
def test_four_bit_weights_are_folded_under_fsdp():
    model = jm.load(dense(), mesh=mesh(2, fsdp=3), quantize="int4")
    assert_close(through_a_cache(model), run(with_weights_of(model, dense()), IDS).logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [("float32", "int8"), ("bfloat16", None), ("float16", None)]
)
def test_narrow_pages_hold_the_latent(dtype, cache_dtype):
    model = jm.add_lora(jm.load(reference := dense(), dtype=dtype))  # which changes nothing yet
    engine = jm.Engine(model, cache_tokens=64, cache_dtype=cache_dtype)
    prompt = IDS[0].tolist()
    (completion,) = answers(engine, [prompt], max_new_tokens=4, logprobs=True, eos_token_id=[])
    assert_follows(reference, prompt, completion, atol=0.1)


@pytest.mark.exhaustive
def test_a_cache_gives_each_heads_weights_and_the_whole_passes_gradient():
    reference = dense()
    reference.set_attn_implementation("eager")
    model = jm.load(reference, mesh=mesh(4))
    (weights,) = model(IDS, cache=model.new_cache(2, 20), output_attentions=True).attentions
    assert_close(weights, run(reference, IDS, output_attentions=True).attentions[0])

    gradient = jax.jit(jax.grad(lambda model, cache: model(IDS, cache=cache).logits.mean(0).sum()))
    ours = gradient(model, model.new_cache(2, 20)).state_dict()
    reference(torch.tensor(IDS)).logits.mean(0).sum().backward()
    for name, weight in reference.named_parameters():
        assert_close(ours[name], weight.grad, atol=1e-5 * weight.grad.abs().max().item())


@pytest.mark.exhaustive
def test_a_long_prompt_is_folded_under_context_parallelism():
    """Each device has enough queries for a fused kernel."""
    model, ids = jm.load(reference := dense(), mesh=mesh(2, cp=2)), token_ids(1, 512)
    assert_close(through_a_cache(model, ids), run(reference, ids).logits)


@pytest.mark.slow
def test_kimi_k2_loads_as_it_is_published_and_saves_as_transformers_knows_it(tmp_path):
    yarn = YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    experts = {"first_k_dense_replace": 0, "n_routed_experts": 8, "moe_intermediate_size": 12}
    experts |= {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    config = dense(rope_parameters=yarn | {"rope_theta": 50000.0}, **experts).config
    (reference := randomized(transformers.DeepseekV3ForCausalLM(config))).save_pretrained(tmp_path)
    edit_json(
        tmp_path / "config.json",
        drop=["rope_parameters", "head_dim", "qk_head_dim", "rope_interleave"],
        model_type="kimi_k2",
        auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        rope_theta=50000.0,
        rope_scaling={"type": yarn.pop("rope_type")} | yarn,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_layer_freq=1,
        num_nextn_predict_layers=0,
    )
    model, expected = jm.load(tmp_path), run(reference, IDS).logits
    assert_close(model(IDS).logits, expected)
    assert jm.verify(model, tmp_path, input_ids=IDS[0].tolist(), max_new_tokens=2).passed
    (tmp_path / "tiktoken.model").write_text("IQ== 0\n")
    with pytest.raises(jm.JaxModelsError, match=r"has only a tiktoken\.model"):
        jm.load_tokenizer(tmp_path)

    jm.save(model, out := tmp_path / "out")
    entries = json.loads((out / "config.json").read_text())
    assert entries["model_type"] == "deepseek_v3"
    assert "auto_map" not in entries
    again = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_close(run(again, IDS).logits.numpy(), expected)
