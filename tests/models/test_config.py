"""The forms that config.json takes, each beside transformers' reading of the same file."""

import json

import pytest
import transformers

import jaxmodels as jm
from tests.common import SIZES, assert_close, edit_json, token_ids
from tests.references import run, tiny

LINEAR = {"rope_type": "linear", "factor": 2.0}
NO_ROPE = {"drop": ["rope_parameters"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ({}, NO_ROPE),
        ({}, NO_ROPE | {"rope_theta": 50, "rope_scaling": None}),
        ({}, NO_ROPE | {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ({}, {"rope_parameters": {"rope_theta": 7.0}, "rope_scaling": LINEAR}),
        ({}, {"rope_parameters": {"rope_theta": 7.0}, "rope_scaling": {}, "rope_theta": 50}),
        ({}, {"rope_scaling": LINEAR | {"type": "dynamic", "rope_theta": 9.0}, "rope_theta": 50}),
        (
            {},
            {"rope_scaling": {"type": "yarn", "factor": 4.0}}
            | {"original_max_position_embeddings": 8},
        ),
        ({}, {"drop": ["head_dim", "architectures", "rms_norm_eps"], "pad_token_id": -1}),
        ({}, {"architectures": ["LLaMAForCausalLM"], "sliding_window": 2}),
        ({"num_key_value_heads": 9}, {"drop": ["num_key_value_heads"]}),
        ({"num_key_value_heads": 9}, {"num_key_value_heads": None}),
        ({"family": "mistral"}, {"sliding_window": None, "attention_bias": True}),
        (
            {"family": "mistral"},
            {"sliding_window": 2, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ({"family": "qwen2"}, {"drop": ["layer_types"], "sliding_window": 2}),
        (
            {"family": "qwen2"},
            {"drop": ["layer_types"], "sliding_window": 2}
            | {"use_sliding_window": True, "max_window_layers": 1},
        ),
        ({"family": "qwen3", "head_dim": 128}, {"drop": ["head_dim"]}),
    ],
)
def test_a_config_means_what_it_means_to_transformers_before_and_after_saving(
    tmp_path, model, changes
):
    tiny(**model).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    ids, load = token_ids(1, 12), transformers.AutoModelForCausalLM.from_pretrained
    expected = run(load(tmp_path), ids, use_cache=False).logits
    ours = jm.load(tmp_path)
    assert_close(ours(ids).logits, expected)
    jm.save(ours, tmp_path)
    assert_close(run(load(tmp_path), ids, use_cache=False).logits, expected, atol=0)
    assert jm.load(tmp_path).config == ours.config


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_absent_keys_take_transformers_defaults(family):
    ours = jm.LlamaConfig.from_dict({"model_type": family})
    theirs = transformers.AutoConfig.for_model(family)
    for name in {*vars(ours)} & {*vars(theirs)} - {"layer_types"}:
        assert getattr(ours, name) == getattr(theirs, name), name


def test_unknown_keys_survive_a_round_trip():
    config = jm.LlamaConfig.from_dict({"model_type": "llama", "my_notes": {"run": [1, 2]}})
    assert json.loads(json.dumps(config.to_dict()))["my_notes"] == {"run": [1, 2]}


@pytest.mark.parametrize(
    ("options", "messages"),
    [
        ({"hidden_size": "72", "hidden_act": "mish"}, ["hidden_size must be", "'mish'"]),
        ({"num_key_value_heads": 2, "head_dim": 7}, ["multiple of", "must be even"]),
        ({"rope_parameters": {"rope_type": "yarm"}}, ["did you mean 'yarn'"]),
        ({"rope_parameters": {"rope_type": "llama3"}}, ["needs factor", "needs low_freq_factor"]),
        ({"rope_parameters": {"rope_theta": -1}}, ["rope_theta must be a positive number"]),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, ["only with"]),
        ({"rope_parameters": {"type": "longrope", "long_factor": [1]}}, ["must list 4"]),
        ({"extra": {"is_causal": False}}, ["is_causal=False isn't supported"]),
        ({"sliding_window": 4}, ["'llama' has no option sliding_window"]),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, ["for every layer"]),
        ({"pad_token_id": 101}, ["pad_token_id must be below"]),
    ],
)
def test_a_config_lists_all_that_is_wrong_with_it(options, messages):
    with pytest.raises(jm.JaxModelsError) as caught:
        jm.LlamaConfig(**SIZES | options)
    assert all(message in str(caught.value) for message in messages), caught.value
