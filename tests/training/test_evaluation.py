"""`jm.evaluate` and its command, against transformers."""

import json

import pytest
import torch

import jaxmodels as jm
from jaxmodels.cli import main
from tests.common import byte_tokenizer
from tests.marks import exhaustive
from tests.references import build_bert, tiny, word_tokenizer

TOKENIZER, SMALL = byte_tokenizer(), {"vocab_size": 259, "num_hidden_layers": 1}


@pytest.mark.slow
@pytest.mark.parametrize("flags", [exhaustive([]), ["--packing", "--tp=2"]])
def test_the_loss_is_a_mean_over_the_learned_tokens_of_all_rows(tmp_path, capsys, flags):
    reference, answers = tiny(**SMALL), ["a", "longer one", "last"]
    reference.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    rows = [{"prompt": "Q:", "completion": answer} for answer in answers]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    options = ["--batch-size=2", "--dtype=float32", "--json", *flags]
    main(["evaluate", str(tmp_path), str(data), *options])

    total = 0
    for answer in answers:
        ids = torch.tensor([[*TOKENIZER.encode(f"Q:{answer}"), 2]])
        labels = torch.where(torch.arange(ids.numel()) < 3, -100, ids)
        total += reference(ids, labels=labels).loss.detach() * (len(answer) + 1)
    loss = total / 18
    expected = {"loss": loss.item(), "perplexity": loss.exp().item()}
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-5)


def test_a_classifier_gets_its_accuracy():
    reference, tokenizer = build_bert("BertForSequenceClassification").eval(), word_tokenizer()
    texts = ["a b", "c", "d e f"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    labels = reference(**inputs).logits.argmax(dim=1)
    labels[0] = labels[0] == 0  # a wrong one
    rows = [{"text": t, "label": n} for t, n in zip(texts, labels.tolist(), strict=True)]
    expected = {"loss": reference(**inputs, labels=labels).loss.item(), "accuracy": 2 / 3}
    assert jm.evaluate(jm.load(reference), tokenizer, rows) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], "the model before training"),
        ({"train": []}, "Expected a path, or a list of dicts"),
        ("missing.jsonl", "no file missing.jsonl"),
    ],
)
def test_what_cannot_be_measured_is_refused(rows, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.evaluate(jm.load(tiny(**SMALL)), TOKENIZER, rows)
