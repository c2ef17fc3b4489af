"""The forms that config.json takes, each beside transformers' reading of the same file."""

import json
from dataclasses import dataclass
from typing import Literal

import pytest
import transformers

import jaxmodels as jm
from jaxmodels.modeling.decoder_config import FULL, SLIDING
from jaxmodels.modeling.field_types import PerLayer, Positive, Rate, Size
from jaxmodels.modeling.rope_formats import RopeByLayerType, RopeFormat
from tests.common import SIZES, assert_close, edit_json, token_ids
from tests.marks import exhaustive, slow
from tests.references import run, tiny

LINEAR = {"rope_type": "linear", "factor": 2.0}
NO_ROPE = {"drop": ["rope_parameters"]}
ROPE_FORMS = [
    NO_ROPE,
    NO_ROPE | {"rope_theta": 50, "rope_scaling": None},
    NO_ROPE | {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2.0}},
    {"rope_parameters": {"rope_theta": 7.0}, "rope_scaling": LINEAR},
    {"rope_parameters": {"rope_theta": 7.0}, "rope_scaling": {}, "rope_theta": 50},
    {"rope_scaling": LINEAR | {"type": "dynamic", "rope_theta": 9.0}, "rope_theta": 50},
]


def rope_of(config):
    """transformers keeps the old key "type" beside the "rope_type" that it acts on."""
    return {key: value for key, value in config.rope_parameters.items() if key != "type"}


@pytest.mark.parametrize("changes", ROPE_FORMS)
def test_rotary_settings_are_read_and_written_as_transformers_reads_them(tmp_path, changes):
    tiny().config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    expected = rope_of(transformers.AutoConfig.from_pretrained(tmp_path))
    config = jm.load(tmp_path, abstract=True).config
    assert rope_of(config) == expected
    assert rope_of(transformers.LlamaConfig.from_dict(config.to_dict())) == expected


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        *(exhaustive({}, changes) for changes in ROPE_FORMS),
        # transformers takes the original length from the top level only as it builds the model.
        slow(
            {},
            {
                "rope_scaling": {"type": "yarn", "factor": 4.0},
                "original_max_position_embeddings": 8,
            },
        ),
        slow(
            {},
            {"drop": ["head_dim", "architectures", "rms_norm_eps"], "pad_token_id": -1}
            | {"sliding_window": 2},
        ),
        exhaustive({}, {"architectures": ["LLaMAForCausalLM"]}),
        exhaustive({"num_key_value_heads": 9}, {"drop": ["num_key_value_heads"]}),
        slow(
            {"num_key_value_heads": 9},
            {"num_key_value_heads": None, "architectures": ["LLaMAForCausalLM"]},
        ),
        exhaustive({"family": "mistral"}, {"sliding_window": None, "attention_bias": True}),
        slow(
            {"family": "mistral"},
            {"sliding_window": 2, "layer_types": [SLIDING, FULL], "attention_bias": True},
        ),
        slow({"family": "qwen2"}, {"drop": ["layer_types"], "sliding_window": 2}),
        slow(
            {"family": "qwen2"},
            {"drop": ["layer_types"], "sliding_window": 2}
            | {"use_sliding_window": True, "max_window_layers": 1},
        ),
        exhaustive({"family": "qwen3", "head_dim": 128}, {"drop": ["head_dim"]}),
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


@pytest.mark.parametrize("cls", [jm.LlamaConfig, jm.MistralConfig, jm.Qwen2Config, jm.Qwen3Config])
def test_absent_keys_take_transformers_defaults(cls):
    ours = cls.from_dict({"model_type": cls.model_type})
    theirs = transformers.AutoConfig.for_model(cls.model_type)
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
        ({"model_type": "qwen2"}, ["not 'qwen2'", "jm.Qwen2Config"]),
        ({"intermediate_size": None}, ["intermediate_size must be a positive whole number"]),
        ({"hidden_size": 4, "head_dim": None}, ["head_dim must be a positive whole number, not 0"]),
        (
            {"hidden_act": "mish", "rms_norm_eps": "small", "num_key_value_heads": 2},
            ["'mish'", "rms_norm_eps must be at least 0", "multiple of"],
        ),
        ({"pad_token_id": 101}, ["pad_token_id must be below"]),
    ],
)
def test_a_config_lists_all_that_is_wrong_with_it(options, messages):
    with pytest.raises(jm.JaxModelsError) as caught:
        jm.LlamaConfig(**SIZES | options)
    assert all(message in str(caught.value) for message in messages), caught.value


@dataclass(frozen=True, kw_only=True)
class HybridConfig(jm.DecoderConfig):
    model_type: str = "hybrid"
    hidden_size: int = 64  # restated only for its default
    layer_types: PerLayer[Literal["conv", "full_attention"]] | None = None
    kernel: Size = 3
    softcap: Positive | None = None
    drop_rate: Rate = 0.0
    notes: list = None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be a positive whole number, not 0"),
        ({"kernel": True}, "kernel must be a positive whole number, not True"),
        ({"kernel": 2**31}, "kernel is 2147483648, and the limit is"),
        ({"softcap": 0}, "softcap must be a positive number, or null, not 0"),
        ({"drop_rate": 1}, "drop_rate must be at least 0 and below 1"),
        ({"layer_types": ["conv", SLIDING]}, "each is conv or full_attention"),
        ({"layer_types": ["conv"]}, "for every layer: 2 of them, not 1"),
    ],
)
def test_a_fields_type_says_what_it_may_hold(options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        HybridConfig(num_hidden_layers=2, **options)


def test_fewer_layers_shorten_each_per_layer_field_and_no_other():
    config = HybridConfig(num_hidden_layers=2, layer_types=["conv", FULL], notes=[1, 2])
    shallow = config.with_layers(1)
    assert (shallow.layer_types, shallow.notes) == (("conv",), (1, 2))


def test_a_config_that_still_has_the_hooks_of_release_0_1_works():
    @dataclass(frozen=True, kw_only=True)
    class OldConfig(jm.DecoderConfig):
        parallel_sublayers = True
        model_type: str = "old"

        @property
        def sums_in_a_block(self):
            return 3

    config = OldConfig.from_dict(SIZES)
    assert OldConfig.from_dict(config.to_dict()) == config


def test_settings_that_differ_by_layer_type_survive_a_round_trip():
    @dataclass(frozen=True, kw_only=True)
    class TwoRopesConfig(jm.DecoderConfig):
        rope_format = RopeByLayerType(
            {
                FULL: RopeFormat(theta=5e4, theta_key="global"),
                SLIDING: RopeFormat(theta_key="local"),
            }
        )
        model_type: str = "two"

    both = TwoRopesConfig.from_dict({"local": 7, "rope_scaling": LINEAR})
    assert [(rotary.rope_theta, rotary.factor) for rotary in both.rotary] == [(5e4, 2), (7, 2)]
    one = TwoRopesConfig(rope_parameters={FULL: LINEAR})
    assert [rotary.factor for rotary in one.rotary] == [2, None]
    for config in (both, one):
        assert TwoRopesConfig.from_dict(config.to_dict()) == config


def test_a_family_that_is_scaled_by_default_can_be_saved_unscaled():
    @dataclass(frozen=True, kw_only=True)
    class ScaledConfig(jm.DecoderConfig):
        rope_format = RopeFormat(default_scaling=LINEAR)
        model_type: str = "scaled"

    assert ScaledConfig.from_dict({}).rotary.rope_type == "linear"
    unscaled = ScaledConfig(rope_parameters={"rope_type": "default"})
    assert ScaledConfig.from_dict(unscaled.to_dict()).rotary.rope_type == "default"
