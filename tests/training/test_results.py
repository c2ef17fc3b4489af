"""What a run with the usual settings teaches: where to stop, and a reranker's scores."""

import numpy as np
import optax
import pytest
import tokenizers
import torch
import transformers
from flax import nnx

import jaxmodels as jm
from tests.common import assert_close, byte_tokenizer
from tests.references import build_bert, greedy, tiny, word_tokenizer

STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
PAIRS = [("ab", "cd e"), ("f", "gh"), ("a b", "c")]


@pytest.mark.slow
def test_a_new_model_stops_at_its_tokenizers_eos_and_not_at_the_configs(tmp_path):
    vocab = {"Go": 0, ":": 1, "sea": 2, "<end>": 3}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<end>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = jm.LlamaConfig(vocab_size=4, num_hidden_layers=1, **sizes)
    config = jm.LlamaConfig.from_dict(config.to_dict() | {"eos_token_id": vocab["sea"]})
    model, rows = jm.LlamaForCausalLM(config, rngs=nnx.Rngs(0)), [{"text": "Go: sea"}]
    jm.finetune(model, tokenizer, rows, steps=30, learning_rate=3e-2, output=tmp_path)
    assert greedy(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), [0, 1], 8) == [2, 3]
    (result,) = jm.Generator(jm.load(tmp_path), tokenizer).generate(["Go:"], max_new_tokens=8)
    assert (result.text.strip(), result.finish_reason) == ("sea", "eos")


def test_transformers_stops_at_the_eos_of_the_tokenizer_that_a_model_was_saved_with(tmp_path):
    reference, tokenizer = tiny(vocab_size=259), byte_tokenizer()
    answer = greedy(reference, [5, 6], 6)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(answer[2])
    jm.save(model := jm.load(reference), tmp_path, tokenizer=tokenizer)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert greedy(saved, [5, 6], 6) == answer[: answer.index(answer[2]) + 1]
    assert "eos_token_id" not in model.generation_config


def reranker(**options):
    return build_bert(
        "BertForSequenceClassification", num_labels=1, num_hidden_layers=1, **STILL, **options
    )


def labelled(labels):
    return [
        {"text": a, "text_pair": b, "label": n} for (a, b), n in zip(PAIRS, labels, strict=True)
    ]


@pytest.mark.slow
def test_a_reranker_learns_0_and_1_as_sentence_transformers_trains_it(tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    (tokenizer := word_tokenizer()).save_pretrained(tmp_path)
    reranker().save_pretrained(tmp_path)
    reference = CrossEncoder(str(tmp_path), device="cpu")
    texts = [list(column) for column in zip(*PAIRS, strict=True)]
    expected = BinaryCrossEntropyLoss(reference)(texts, torch.tensor([1.0, 0.0, 1.0]))
    expected.backward()

    model, rows = jm.load(tmp_path), labelled([1, "0", 1.0])
    trained, (step,) = jm.finetune(model, tokenizer, rows, optimizer=optax.sgd(1.0))
    assert_close(step["loss"], expected)
    assert_close(jm.evaluate(model, tokenizer, rows)["loss"], expected)
    weight = reference.model.classifier.weight
    assert_close(trained.state_dict()["classifier.weight"], weight - weight.grad)
    assert trained.config.problem_type is None


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        pytest.param([1, 0, 3], {}, marks=pytest.mark.slow),
        pytest.param([1, 0, 1], {"problem_type": "regression"}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_regression_keeps_transformers_squared_error(labels, options):
    reference, tokenizer = reranker(**options), word_tokenizer()
    trained, (step,) = jm.finetune(jm.load(reference), tokenizer, labelled(labels))
    inputs = tokenizer(PAIRS, padding=True, return_tensors="pt")
    assert_close(step["loss"], reference(**inputs, labels=torch.tensor(labels).float()).loss)
    assert trained.config.problem_type == reference.config.problem_type == "regression"


def test_a_step_refuses_whole_numbers_that_are_neither_0_nor_1():
    state = jm.TrainState.create(jm.load(reranker()), optax.sgd(1.0))
    with pytest.raises(jm.JaxModelsError, match="For a regression, pass them as floats"):
        jm.train_step(state, {"input_ids": np.ones((2, 3), int), "labels": [1, 4]})
