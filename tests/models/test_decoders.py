"""GPT-NeoX, Phi-3, Granite, OLMo 2, SmolLM3 and Ministral, beyond test_families.py."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.modeling.registry import model_class
from tests.common import SIZES, assert_close, byte_tokenizer, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, greedy, run

FAMILIES = ["gpt_neox", "phi3", "granite", "olmo2", "smollm3", "ministral", "ministral3"]
IDS = token_ids(2, 12)
FULL, SLIDING = "full_attention", "sliding_attention"
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 4.0, 8.0]}
ORIGINAL = "original_max_position_embeddings"
LONGROPE = {"rope_scaling": {"type": "longrope"} | FACTORS, ORIGINAL: 8}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 3, "rope_theta": 50.0}
MULTIPLIERS = {"embedding_multiplier": 12, "attention_multiplier": 0.015625}
MULTIPLIERS |= {"residual_multiplier": 0.22, "logits_scaling": 8}


def small(family, **options):
    return build(family, pad_token_id=0, **options)


def read(entries):
    return model_class(entries).config_class.from_dict(entries)


# Each is written over a config.json from which the rotary settings and layer types were dropped.
FORMS = {
    "neox-20b": ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50, "hidden_act": "gelu_fast"}),
    "neox-sequential": ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0}),
    "neox-both-spellings": (
        "gpt_neox",
        {"rotary_emb_base": 50, "rope_theta": 9, "rotary_pct": 0.5, "partial_rotary_factor": 1.0},
    ),
    "neox-scaled": ("gpt_neox", {"rotary_pct": 0.75, "rope_scaling": YARN}),
    "neox-version-5": (
        "gpt_neox",
        {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}, "rotary_pct": 1},
    ),
    "phi-3-window": ("phi3", {"sliding_window": 3, "rope_scaling": None, "attention_bias": True}),
    "phi-3-su": ("phi3", LONGROPE | {"rope_scaling": {"type": "su"} | FACTORS}),
    "phi-3-yarn": ("phi3", LONGROPE | {"rope_scaling": {"type": "yarn"} | FACTORS}),
    "phi-3-short": ("phi3", LONGROPE | {ORIGINAL: 12}),
    "phi-3-version-5": (
        "phi3",
        {"rope_parameters": {"rope_type": "longrope", ORIGINAL: 64} | FACTORS, ORIGINAL: 8},
    ),
    "phi-4-mini": (
        "phi3",
        {"partial_rotary_factor": 0.75, ORIGINAL: 8, "sliding_window": 262144}
        | {"rope_scaling": {"type": "longrope"} | {k: v[:3] for k, v in FACTORS.items()}},
    ),
    "granite-3": ("granite", MULTIPLIERS | {"rope_theta": 1e7, "sliding_window": 2}),
    "olmo-2": ("olmo2", {"rope_theta": 500000, "rope_scaling": None, "mlp_bias": True}),
    "smollm3-listed": ("smollm3", {"no_rope_layers": [0, 1, 1], "sliding_window": 3}),
    "smollm3-window": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 3},
    ),
    "smollm3-layer-types": ("smollm3", {"layer_types": [SLIDING, FULL], "sliding_window": 3}),
    "ministral": ("ministral", {"sliding_window": 3, "architectures": ["MistralForCausalLM"]}),
    "ministral-as-mistral": ("mistral", {"sliding_window": 3, "layer_types": [FULL, SLIDING]}),
    "ministral-3": (
        "ministral3",
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}, "sliding_window": 5},
    ),
    "ministral-3-defaults": ("ministral3", {"rope_theta": 50}),
}
USUAL_FORMS = ["neox-20b", "neox-sequential", "phi-3-su", "phi-4-mini", "smollm3-window"]
USUAL_FORMS += ["ministral-3"]


@pytest.mark.parametrize("form", [(slow if f in USUAL_FORMS else exhaustive)(f) for f in FORMS])
def test_a_config_means_what_it_means_to_transformers_before_and_after_saving(form, tmp_path):
    family, changes = FORMS[form]
    small(family).save_pretrained(tmp_path)
    drop = ["rope_parameters", "layer_types", "no_rope_layers", "partial_rotary_factor"]
    edit_json(tmp_path / "config.json", drop, **changes)

    def theirs():
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        return run(reference, IDS, use_cache=False).logits

    expected, model = theirs(), jm.load(tmp_path)
    assert_close(model(IDS).logits, expected)
    jm.save(model, tmp_path)
    assert_close(theirs(), expected.numpy(), atol=0)
    assert jm.load(tmp_path, abstract=True).config == model.config


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_transformers_defaults(family):
    ours, theirs = read({"model_type": family}), transformers.AutoConfig.for_model(family)
    stated = read(json.loads(theirs.to_json_string(use_diff=False)))
    for name in {*vars(ours)} - {"extra", "rope_parameters", "layer_types"}:
        assert getattr(ours, name) == getattr(stated, name), name
    assert ours.rotary == stated.rotary


@pytest.mark.parametrize(
    ("family", "entries", "message"),
    [
        ("gpt_neox", {"rotary_pct": 0.1}, "even number of a head's 96 channels"),
        ("gpt_neox", {"rotary_pct": "all"}, "rotary_pct"),
        ("gpt_neox", {"head_dim": 64}, "head_dim must be"),
        ("gpt_neox", {"use_parallel_residual": "no"}, "true or false"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "'linear'"),
        ("phi3", {"rope_scaling": "su"}, "must be a dict"),
        ("phi3", LONGROPE | {"partial_rotary_factor": 0.5}, "must list 24"),
        ("granite", {"logits_scaling": 0}, "logits_scaling must be a positive number"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "only with"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "for every layer"),
        ("smollm3", {"no_rope_layer_interval": 0}, "no_rope_layer_interval must"),
        ("ministral3", {"rope_parameters": {"rope_theta": 1e6}}, "llama_4_scaling_beta"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(family, entries, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        read({"model_type": family} | entries)


def test_phi_3_is_saved_in_the_one_form_that_transformers_4_takes():
    entries = read({"model_type": "phi3", **SIZES, "pad_token_id": 0} | LONGROPE).to_dict()
    assert LONGROPE.items() <= entries.items()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        slow("gpt_neox", {"tie_word_embeddings": True, "attention_bias": False}),
        exhaustive("phi3", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
        exhaustive("granite", {"attention_bias": True, "mlp_bias": True} | MULTIPLIERS),
        exhaustive("smollm3", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_a_model_in_memory_matches_with_its_biases_and_ties(family, options):
    model = jm.load(reference := small(family, **options), mesh=mesh(4))
    assert_close(model(IDS).logits, run(reference, IDS).logits)


def test_granite_also_scales_embeddings_that_are_given():
    reference = small("granite", **MULTIPLIERS)
    embeds = np.random.default_rng(0).standard_normal((1, 5, 72), np.float32)
    expected = run(reference, inputs_embeds=embeds).logits
    assert_close(jm.load(reference)(inputs_embeds=embeds).logits, expected)


# With 3 KV heads of 3 queries each, 8 devices pad and split both, and 2 pad only the KV heads.
@pytest.mark.parametrize("tp", [slow(8), exhaustive(2), exhaustive(6)])
def test_olmo_2s_norms_over_all_heads_ignore_padding_and_give_it_no_gradient(tp):
    reference = small("olmo2", attention_bias=True)
    (logits := reference(torch.tensor(IDS)).logits).square().mean().backward()
    model = jm.load(reference, mesh=mesh(tp))

    def loss(model):
        return ((logits := model(IDS).logits) ** 2).mean(), logits

    gradient, ours = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert_close(ours, logits)
    named = gradient.state_dict()
    for name, weight in reference.named_parameters():
        assert_close(named[name], weight.grad, atol=1e-5)
    stored = sum(np.count_nonzero(leaf) for leaf in jax.tree.leaves(gradient))
    assert stored == sum(map(np.count_nonzero, named.values()))


@pytest.mark.parametrize(
    ("family", "options", "tp"),
    [
        slow("olmo2", {}, 8),
        exhaustive("gpt_neox", {}, 2),
        exhaustive("gpt_neox", {"use_parallel_residual": False}, 2),
        exhaustive("mistral", {"sliding_window": 3, "layer_types": [FULL, SLIDING]}, 2),
    ],
)
def test_it_verifies_within_its_own_budget_of_all_reduces(family, options, tp, tmp_path):
    small(family, **options).save_pretrained(tmp_path)
    result = jm.verify(jm.load(tmp_path, mesh=mesh(tp)), tmp_path, IDS[0], max_new_tokens=1)
    assert result.passed, result


@pytest.mark.parametrize(
    ("family", "rate", "drops"),
    [
        slow("gpt_neox", "hidden_dropout", True),
        slow("phi3", "resid_pdrop", True),
        exhaustive("gpt_neox", "attention_dropout", True),
        exhaustive("phi3", "attention_dropout", True),
        exhaustive("phi3", "embd_pdrop", False),
    ],
)
def test_a_dropout_rate_has_an_effect_if_it_has_one_in_transformers(family, rate, drops):
    model = jm.load(reference := small(family, num_hidden_layers=1, **{rate: 0.5}))
    plain = run(reference, IDS).logits
    theirs, ours = run(reference.train(), IDS), model(IDS, dropout_key=jax.random.key(0))
    assert [not np.allclose(x.logits, plain, atol=1e-4) for x in (theirs, ours)] == [drops] * 2


def long_phi_3(**options):
    return small("phi3", **LONGROPE | {ORIGINAL: 16, "rope_theta": 20.0} | options)


@pytest.mark.slow
def test_a_cache_that_phi_3_outgrows_is_refused_or_under_jit_gives_nan():
    model = jm.load(long_phi_3())
    mask = np.array([[1] * 16, [1] * 15 + [0]])
    cache = model(token_ids(2, 16), mask, cache=model.new_cache(2, 32)).cache
    with pytest.raises(jm.JaxModelsError, match="Past 16 tokens"):
        model([[5], [5]], cache=cache)
    logits = jax.jit(lambda model, cache: model([[5], [5]], cache=cache).logits)(model, cache)
    assert np.isnan(logits).any(axis=(1, 2)).tolist() == [True, False]


def assert_follows(reference, prompt, result):
    """Each token as from one pass over all before it, which no cache can make stale."""
    for count, token in enumerate(result.token_ids):
        logits = run(reference, [prompt + result.token_ids[:count]], use_cache=False).logits[0, -1]
        assert_close(result.logprobs[count], logits.log_softmax(-1)[token])


@pytest.mark.parametrize(
    ("config", "loading", "options"),
    [
        slow({}, {}, {}),
        exhaustive({"sliding_window": 6}, {"mesh": (2, 2), "scan_layers": True}, {}),
        exhaustive({}, {}, {"prompt_lookup_num_tokens": 3}),
    ],
)
def test_phi_3_computes_a_rows_cache_again_as_it_outgrows_the_original_length(
    config, loading, options
):
    reference = long_phi_3(**config)
    model = jm.load(reference, **loading | {"mesh": mesh(*loading.get("mesh", ()))})
    # They cross at different steps, at the first, never, and before they begin.
    prompts = [(token_ids(4, seed=n).tolist() * 5)[:n] for n in (13, 10, 16, 3, 17)]
    generator = jm.Generator(model, batch_size=2)
    results = generator.generate(prompts, max_new_tokens=9, logprobs=True, **options)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == greedy(reference, prompt, 9)
        assert_follows(reference, prompt, result)


@pytest.mark.exhaustive
def test_a_phi_3_chat_that_crosses_the_original_length_leaves_no_stale_cache():
    reference, tokenizer = long_phi_3(vocab_size=259, **{ORIGINAL: 24}), byte_tokenizer()
    generator = jm.Generator(jm.load(reference), tokenizer)
    messages = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for count in (2, 8, 2):
        result = generator.chat(messages, max_new_tokens=count, logprobs=True, eos_token_id=[])
        assert_follows(reference, prompt, result)
    assert len(prompt) + 2 < 24 < len(prompt) + 7
