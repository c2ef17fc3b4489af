"""One use of each dependency, without torch, for the oldest and newest versions that we admit."""

import numpy as np
import pytest
from PIL import Image

import jaxmodels as jm
from jaxmodels.sharding.parameters import named_params
from tests.common import SMOL, assert_close, byte_tokenizer, mesh, seeded

pytestmark = pytest.mark.wheel
SIZES = {"vocab_size": 260, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]


def test_a_run_learns_a_chat_resumes_on_another_mesh_and_is_saved(tmp_path):
    config = jm.Gemma3TextConfig(
        **SIZES,
        num_key_value_heads=1,
        head_dim=8,
        intermediate_size=32,
        sliding_window=4,
        eos_token_id=2,
    )
    options = {"output": tmp_path, "batch_size": 1, "learning_rate": 0.03, "rematerialize": True}
    for steps, tp in [(1, 1), (60, 2)]:
        model = seeded(jm.Gemma3ForCausalLM, config, mesh(tp))
        _, metrics = jm.finetune(
            model, byte_tokenizer(), [{"messages": HELLO}], steps=steps, **options
        )
    assert [record["step"] for record in metrics] == list(range(1, 61))
    model, tokenizer = (
        jm.load(tmp_path, quantize="int8", scan_layers=True),
        jm.load_tokenizer(tmp_path),
    )
    assert jm.Generator(model, tokenizer).chat(HELLO[:1], max_new_tokens=8).text == "Yes"


def test_an_image_encoder_trains_at_a_rate_of_its_own(tmp_path):
    config = jm.MagmaConfig(
        **SIZES, rotary_dim=4, encoder_layers=(1, 1, 1, 1), encoder_width=2, image_size=32
    )
    model = seeded(jm.Magma, config)
    for name, statistic in named_params(model).items():
        if name.endswith("running_var"):
            statistic[...] = abs(statistic[...]) + 1
    Image.new("RGBA", (40, 50), "red").save(tmp_path / "red.png")
    rows, rates = (
        [{"image": tmp_path / "red.png", "caption": "Red"}],
        {"learning_rate": 1e-2, "encoder_learning_rate": 1e-4},
    )
    trained, _ = jm.finetune(
        model, byte_tokenizer(), rows, steps=1, batch_size=1, train="all", **rates
    )
    before, after = model.state_dict(), trained.state_dict()
    # Adam's first step moves a weight by its rate.
    for name, rate in [
        ("image_prefix.proj.bias", 1e-2),
        ("image_prefix.enc.layer4.0.bn3.bias", 1e-4),
    ]:
        assert_close(np.abs(after[name] - before[name]).max(), rate, atol=rate / 100)


def test_a_plan_is_drawn(tmp_path):
    jm.plot_plan(jm.plan("llama-2-7b", devices=2)).savefig(tmp_path / "plan.png")
    assert Image.open(tmp_path / "plan.png").size[0] == 900


@pytest.mark.hub
def test_a_tokenizer_comes_from_the_hub_with_its_rule_for_digits():
    assert jm.load_tokenizer(SMOL).encode("Steps:\n\n1. Go")[2] == 1116  # both newlines
    with pytest.raises(jm.JaxModelsError, match="neither a folder nor a model"):
        jm.load("not a/model/name")
