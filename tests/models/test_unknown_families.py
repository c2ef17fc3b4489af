"""An architecture that we lack is refused by name, with where to start on it."""

import json
from pathlib import Path

import pytest
import transformers

import jaxmodels as jm


@pytest.mark.parametrize(
    ("model_type", "nearest"),
    [
        ("gemma3n_text", "gemma3_text"),
        ("qwen2_vl", "qwen2"),
        ("deberta", "deberta-v2"),
        ("electra", "bert"),
        ("stablelm", "gpt_neox"),
        ("lfm2_moe", "lfm2"),
    ],
)
def test_the_refusal_names_the_nearest_family_and_the_page(model_type, nearest, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(jm.JaxModelsError) as error:
        jm.load(tmp_path, abstract=True)
    assert f"model_type {model_type!r} isn't supported" in str(error.value)
    assert f"The nearest family is {nearest}," in str(error.value)
    assert "docs/own-model.md" in str(error.value)
    assert (Path(__file__).parents[2] / "docs" / "own-model.md").is_file()


@pytest.mark.parametrize("model_type", [None, 3, ["llama"], ""])
def test_a_model_type_that_is_no_name_is_refused(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(jm.JaxModelsError, match="isn't supported; choose from"):
        jm.load(tmp_path, abstract=True)
