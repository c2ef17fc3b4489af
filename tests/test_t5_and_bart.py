"""T5, Flan-T5 and BART on their real weights, beside transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.cli import main
from tests.common import assert_close, mesh
from tests.encoder_decoders import generated
from tests.marks import exhaustive
from tests.references import run
from tests.speech import STORY

pytestmark = pytest.mark.hub

FLAN, CNN = "google/flan-t5-small", "facebook/bart-large-cnn"
PROMPTS = ["translate English to German: The house is wonderful.", f"summarize: {STORY}"]
TARGETS = ["Das Haus ist wunderbar.", "A ferry goes to a lighthouse and back."]


def both(name, **options):
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")
    return jm.load(name, dtype="float32", progress=False, **options), reference


@pytest.mark.parametrize(
    ("name", "tp"), [(FLAN, 4), exhaustive("google-t5/t5-small", 1), exhaustive(CNN, 1)]
)
def test_logits_and_greedy_tokens(name, tp, record_property):
    (model, reference), tokenizer = both(name, mesh=mesh(tp=tp)), jm.load_tokenizer(name)
    inputs = dict(tokenizer(PROMPTS, padding=True, return_tensors="np"))
    labels = tokenizer(TARGETS, padding=True, return_tensors="pt").input_ids
    inputs["decoder_input_ids"] = reference.prepare_decoder_input_ids_from_labels(labels).numpy()
    logits, expected = model(**inputs).logits, run(reference, **inputs).logits.numpy()
    record_property("max_error", float(abs(logits - expected).max()))
    assert_close(logits, expected, atol=1e-3)

    options = {"num_beams": 1, "max_new_tokens": 60}
    results = jm.Generator(model, tokenizer).generate(PROMPTS, **options)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert [result.token_ids] == generated(reference, tokenizer(prompt).input_ids, **options)[0]
        assert result.text == tokenizer.decode(
            result.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def test_bart_gives_transformers_summary_with_no_option_set():
    (model, reference), tokenizer = both(CNN, scan_layers=True), jm.load_tokenizer(CNN)
    (answer,), (score,) = generated(
        reference, transformers.AutoTokenizer.from_pretrained(CNN)(STORY).input_ids
    )
    (result,) = jm.Generator(model, tokenizer).generate(STORY)
    assert result.token_ids == answer
    assert_close(result.beam_score, score)


@pytest.mark.exhaustive
def test_bart_classifies():
    name = "facebook/bart-large-mnli"
    pairs = [("A man is sleeping.", "Somebody rests."), ("It rains.", "The sky is clear and dry.")]
    tokenizer = jm.load_tokenizer(name)
    results = jm.classify(jm.load(name, progress=False), tokenizer, pairs, progress=False)
    assert [result.label for result in results] == ["entailment", "contradiction"]
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    for pair, result in zip(pairs, results, strict=True):
        assert_close(
            result.logits, run(reference, [tokenizer(*pair).input_ids]).logits[0], atol=1e-3
        )


def test_pairs_and_rows_have_transformers_loss(tmp_path):
    (model, reference), tokenizer = both(FLAN), jm.load_tokenizer(FLAN)
    pairs = list(zip(PROMPTS, TARGETS, strict=True))
    scores = jm.score(model, tokenizer, pairs, progress=False)
    for (prompt, target), score in zip(pairs, scores, strict=True):
        labels = tokenizer(target).input_ids
        loss = run(reference, [tokenizer(prompt).input_ids], labels=torch.tensor([labels])).loss
        assert score.token_ids == labels
        assert_close(np.log(score.perplexity), loss.item())
    rows = [{"prompt": prompt, "completion": target} for prompt, target in pairs]
    mean = -sum(score.logprob for score in scores) / sum(len(score.token_ids) for score in scores)
    assert_close(jm.evaluate(model, tokenizer, rows, batch_size=3, progress=False)["loss"], mean)


def test_a_tables_completions_get_no_space_before_them(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,completion\nA text.,Its summary.\n")
    source, target = jm.preview_rows(CNN, jm.load_tokenizer(CNN), tmp_path / "rows.csv")
    assert (source.text, target.text) == ("<s>A text.</s>", "⟦<s>Its summary.</s>⟧")


@pytest.mark.exhaustive
def test_the_commands_train_and_generate(tmp_path, capsys):
    rows = [{"prompt": f"Who wrote book {n}?", "completion": "Zorp did."} for n in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--dtype=float32", "--scan-layers"]
    training = ["--train=lora", "--steps=25", "--learning-rate=5e-3", "--eval-fraction=0"]
    main(
        [
            "finetune",
            FLAN,
            str(tmp_path / "rows.jsonl"),
            "-o",
            str(tmp_path / "run"),
            *flags,
            *training,
        ]
    )
    capsys.readouterr()
    main(["generate", str(tmp_path / "run"), "Who wrote book 9?", "--num-beams=2", *flags])
    assert capsys.readouterr().out == "Zorp did.\n"
