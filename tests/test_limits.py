"""Input far past real use is refused at once, in one line."""

import json

import pytest

import jaxmodels as jm
from jaxmodels.engine.options import Options


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "mistral", "sliding_window": 2**31}, "sliding_window is 2147483648"),
        ({"model_type": "llama", "hidden_size": 10**400}, "hidden_size is 1000.*2,147,483,647"),
        ({"model_type": "llama", "rms_norm_eps": 10**400}, "rms_norm_eps must be"),
        ({"model_type": "gpt2", "n_layer": 10**6}, "the limit is 4,096"),
        ({"model_type": "gemma2", "num_hidden_layers": 10**12}, "the limit is 4,096"),
        (
            {"model_type": "qwen2", "num_hidden_layers": 10**12, "use_sliding_window": True},
            "the limit is 4,096",
        ),
        ({"model_type": "bert", "num_labels": 10**9}, "num_labels is 1000000000"),
    ],
)
def test_a_config_with_a_huge_number(entries, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(entries))
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load(tmp_path, abstract=True)


@pytest.mark.parametrize("depth", [101, 900, 5000])
def test_a_config_that_is_nested_too_deep(depth, tmp_path):
    value = "[" * depth + "]" * depth
    (tmp_path / "config.json").write_text(f'{{"model_type": "llama", "notes": {value}}}')
    with pytest.raises(jm.JaxModelsError, match="nested more than 100 deep"):
        jm.load(tmp_path, abstract=True)


def test_a_huge_argument():
    model = jm.LlamaForCausalLM(jm.LlamaConfig(num_hidden_layers=1), rngs=None)
    for mistake, limit in [
        (lambda: jm.emulate_devices(5000), "1,024"),
        (lambda: jm.add_lora(model, rank=10**7), "16,384"),
        (lambda: jm.plan("llama-3-8b", devices=1000000007), "131,072"),
        (lambda: jm.plan("llama-3-8b", hardware="h100x800000"), "131,072"),
        (lambda: Options.resolve({"prompt_lookup_num_tokens": 10**5}, {}), "1,024"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=f"the limit is {limit}"):
            mistake()


def test_dollar_signs_in_a_name_are_drawn_as_they_are(tmp_path):
    (path := tmp_path / r"$\foo$.json").write_text('{"model_type": "llama"}')
    plan = jm.plan(path)
    for plans in (plan, {path.stem: plan}):
        jm.plot_plan(plans).canvas.draw()  # which would fail on a formula with \foo in it
    assert r"\$\foo\$" in jm.plot_plan(plan).axes[0].get_title("left")
