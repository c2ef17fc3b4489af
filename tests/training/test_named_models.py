"""A model that is given by its name gets the head, LoRA and dtype that its run needs."""

import json

import pytest
import torch

import jaxmodels as jm
from jaxmodels.training.run import Run
from tests.common import byte_tokenizer
from tests.references import build, build_bert, word_tokenizer

TEXTS = [{"text": "Hello"}]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    build(vocab_size=259, num_hidden_layers=1).to(torch.float16).save_pretrained(folder)
    return folder


@pytest.fixture
def without_steps(monkeypatch):
    """These tests are about the model that a run starts from, so they compile no step."""
    monkeypatch.setattr(Run, "train", lambda run, state: state)


@pytest.mark.filterwarnings("ignore:.*doesn't use")
def test_an_encoder_gets_a_head_for_the_labels_in_rows_that_are_read_once(tmp_path):
    build_bert("BertForMaskedLM", num_hidden_layers=1).save_pretrained(tmp_path)
    rows = ({"text": "a b", "label": label} for label in ["late", "early", "late"])
    previews = jm.preview_rows(tmp_path, word_tokenizer(), rows, count=2)
    assert previews == [
        ("Row 1", "4 tokens, labelled late", "[CLS] a b [SEP]"),
        ("Row 2", "4 tokens, labelled early", "[CLS] a b [SEP]"),
    ]


def test_float16_trains_in_float32_and_an_adapter_keeps_its_base_when_it_trains_on(
    llama, tmp_path, without_steps
):
    options = {"train": "lora", "lora": {"rank": 3}, "output": tmp_path / "first"}
    trained, _ = jm.finetune(llama, byte_tokenizer(), TEXTS, **options)
    assert trained.dtype == "float32"
    jm.finetune(tmp_path / "first", byte_tokenizer(), TEXTS, output=tmp_path / "second")
    config = json.loads((tmp_path / "second" / "adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (3, str(llama))
    with pytest.raises(jm.JaxModelsError, match="is a LoRA adapter already"):
        jm.finetune(tmp_path / "first", byte_tokenizer(), TEXTS, lora={"rank": 4})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": {"rank": 2}}, 'rank needs train="lora"'),
        ({"train": "lora", "lora": {"r": 2}}, "The LoRA option 'r' isn't supported"),
        ({"train": "lora", "adapters": {"mlp": {}}}, "would leave untrained"),
        ({"dtype": "float16"}, "dtype must be float32 or bfloat16"),
    ],
)
def test_options_that_do_not_fit_a_name_are_refused(llama, options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.finetune(llama, byte_tokenizer(), TEXTS, **options)


def test_options_for_a_name_are_not_ignored_beside_a_model(llama):
    with pytest.raises(jm.JaxModelsError, match="lora applies to a model that is given by its"):
        jm.finetune(jm.load(llama), byte_tokenizer(), TEXTS, lora={"rank": 2})
