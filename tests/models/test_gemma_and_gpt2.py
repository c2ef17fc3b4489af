"""What the contract in test_families.py doesn't reach: options, and configs as published."""

import json

import pytest
import transformers

import jaxmodels as jm
from tests.common import assert_close, mesh, token_ids
from tests.references import build, greedy, randomized, run

IDS = token_ids(2, 12)
SMALL = {"hidden_size": 48, "num_attention_heads": 6, "max_position_embeddings": 40}


def gpt2(**options):
    sizes = SMALL | {
        "num_hidden_layers": 3,
        "vocab_size": 101,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    return randomized(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | options)))


@pytest.mark.parametrize(
    "options",
    [
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False, "tie_word_embeddings": False},
    ],
)
def test_gpt2s_options_match(options):
    model = jm.load(reference := gpt2(**options), mesh=mesh(2), scan_layers=True)
    assert_close(model(IDS).logits, run(reference, IDS).logits)


@pytest.mark.slow
def test_gpt2_has_no_positions_past_its_last():
    model = jm.load(reference := gpt2())
    with pytest.raises(jm.JaxModelsError, match="at most 40 tokens, not 41"):
        model(token_ids(1, 41))
    with pytest.raises(jm.JaxModelsError, match="position_ids must be between 0 and 39"):
        model([[5]], position_ids=[[40]])
    # The first row runs on past the end, and the third then takes its slot.
    prompts = [token_ids(n).tolist() for n in (39, 20, 15)]
    results = jm.Generator(model, batch_size=2).generate(prompts)
    assert [r.token_ids for r in results] == [greedy(reference, p, 40 - len(p)) for p in prompts]


def test_gemma_3s_rotary_settings_are_read_in_transformers_4s_form(tmp_path):
    old = {"rope_theta": 500.0, "rope_local_base_freq": 30.0, "sliding_window_pattern": 2}
    old |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window": 5}
    (reference := build("gemma3_text", **old)).save_pretrained(tmp_path)
    entries = json.loads((tmp_path / "config.json").read_text()) | old
    del entries["rope_parameters"], entries["layer_types"]
    (tmp_path / "config.json").write_text(json.dumps(entries | {"hidden_act": "relu"}))
    model = jm.load(tmp_path)
    assert_close(model(IDS).logits, run(reference, IDS).logits)
    assert old.items() <= model.config.to_dict().items()
    again = transformers.Gemma3TextConfig.from_dict(model.config.to_dict())
    assert again.rope_parameters == reference.config.rope_parameters


@pytest.mark.parametrize(
    ("cls", "entries", "message"),
    [
        (jm.GPT2Config, {"add_cross_attention": True}, "only as a decoder"),
        (jm.GPT2Config, {"n_head": 7}, "must be a multiple of num_attention_heads"),
        (jm.Gemma2Config, {"final_logit_softcapping": 0}, "must be a positive number"),
        (jm.Gemma3TextConfig, {"use_bidirectional_attention": True}, "the config of a decoder"),
        (jm.Gemma3TextConfig, {"attn_logit_softcapping": 50}, "must be null"),
        (jm.Gemma3TextConfig, {"sliding_window_pattern": 0}, "sliding_window_pattern must"),
        (jm.Gemma3TextConfig, {"rope_parameters": {"rope_theta": 1e4}}, "a dict for each of"),
        (jm.Gemma3TextConfig, {"rope_scaling": "linear"}, "must be a dict"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(cls, entries, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        cls.from_dict(entries)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Gemma2ForCausalLM", "Gemma3ForCausalLM"])
def test_the_defaults_are_transformers_own(name):
    cls = getattr(jm, name)
    theirs = getattr(transformers, cls.config_class.__name__)()
    ours = cls.config_class.from_dict(theirs.to_dict())
    assert vars(ours) | {"extra": None} == vars(cls.config_class()) | {"extra": None}
