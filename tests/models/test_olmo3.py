"""Olmo 3's rotary settings and real sizes. test_families.py has the rest."""

import jax
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.models.olmo3 import Olmo3Config, Olmo3ForCausalLM
from tests.common import assert_close, edit_json, token_ids
from tests.references import build, run

IDS = token_ids(2, 12)
YARN = {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2, "beta_fast": 32}


@pytest.mark.slow
def test_the_published_scaling_is_only_for_the_global_layers(tmp_path):
    build("olmo3", num_hidden_layers=4, sliding_window=5).save_pretrained(tmp_path)
    scaling = YARN | {"original_max_position_embeddings": 64}
    dropped = ["rope_parameters", "layer_types"]
    edit_json(tmp_path / "config.json", drop=dropped, rope_theta=500000, rope_scaling=scaling)
    expected = run(transformers.Olmo3ForCausalLM.from_pretrained(tmp_path), IDS).logits
    model = jm.load(tmp_path)
    assert_close(model(IDS).logits, expected)

    jm.save(model, tmp_path)
    assert_close(run(transformers.Olmo3ForCausalLM.from_pretrained(tmp_path), IDS).logits, expected)
    assert jm.load(tmp_path, abstract=True).config.rotary == model.config.rotary


def test_a_base_that_may_not_be_for_every_layer_is_refused_and_never_written():
    with pytest.raises(jm.JaxModelsError, match="may or may not be for the sliding layers"):
        Olmo3Config.from_dict({"rope_theta": 8e6})
    config = Olmo3Config(rope_parameters={"full_attention": {"rope_theta": 8e6}})
    assert config.to_dict()["rope_theta"] == 8e6
    assert Olmo3Config.from_dict(config.to_dict()).rotary == config.rotary


@pytest.mark.slow
def test_the_7b_model_is_planned_and_traced():
    model = Olmo3ForCausalLM(Olmo3Config(vocab_size=100278), rngs=None)
    with torch.device("meta"):
        reference = transformers.Olmo3ForCausalLM(transformers.Olmo3Config(vocab_size=100278))
    assert model.num_parameters() == reference.num_parameters() == 7_298_011_136
    assert jm.plan(model.config, dtype="bfloat16").weights == 2 * 7_298_011_136
    assert jax.eval_shape(lambda model: model(IDS).logits, model).shape == (*IDS.shape, 100278)
