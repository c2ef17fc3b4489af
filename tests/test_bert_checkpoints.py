"""Real BERT checkpoints, from the hub, against transformers."""

import pytest
import torch
import transformers

import jaxmodels as jm
from tests.common import assert_close, mesh
from tests.marks import exhaustive
from tests.references import run_on_text

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:.*doesn't use")]
BASE, NER = "google-bert/bert-base-uncased", "dslim/bert-base-NER"
MINILM, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SQUAD = "deepset/bert-base-cased-squad2"
HEADS = {
    BASE: ("BertForPreTraining", ["prediction_logits", "seq_relationship_logits"]),
    NER: ("BertForTokenClassification", ["logits"]),
    MINILM: ("BertModel", ["last_hidden_state", "pooler_output"]),
    RANKER: ("BertForSequenceClassification", ["logits"]),
}


def load(name):
    return jm.load(name, mesh=mesh(2)), jm.load_tokenizer(name)


@pytest.mark.parametrize(
    ("name", "tp"),
    [(MINILM, 8), (RANKER, 4), exhaustive(BASE, 5), exhaustive(NER, 2), exhaustive(MINILM, 1)],
)
def test_outputs_match(name, tp, record_property):
    architecture, fields = HEADS[name]
    texts = ["Where does Ada live?", "Hi"], ["Ada Lovelace lives in London.", "Bye"]
    reference = getattr(transformers, architecture).from_pretrained(name)
    expected = run_on_text(
        reference, transformers.AutoTokenizer.from_pretrained(name), *texts, padding=True
    )
    inputs = jm.load_tokenizer(name)(*texts, padding=True, return_tensors="np")
    output = jm.load(name, mesh=mesh(tp), architecture=architecture)(**inputs)
    for field in fields:
        ours = getattr(output, field)
        record_property("max_error", float(abs(ours - expected[field].numpy()).max()))
        assert_close(ours, expected[field], atol=1e-3)


def test_embeddings_follow_the_model_cards_recipe():
    texts = ["A short one.", "A rather longer sentence. " * 80]
    reference = transformers.AutoModel.from_pretrained(MINILM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    means = [run_on_text(reference, tokenizer, text, max_length=256)[0].mean(1) for text in texts]
    with pytest.warns(UserWarning, match="1 of 2 texts were cut to 256 tokens"):
        vectors = jm.embed(*load(MINILM), texts)
    assert_close(vectors, torch.nn.functional.normalize(torch.cat(means)))


def test_a_mask_is_filled():
    ((mask,),) = jm.fill_mask(*load(BASE), "The capital of France is [MASK].")
    assert mask.candidates[0].token == "paris"


def test_entities_have_character_spans():
    (found,) = jm.classify(*load(NER), "Zoë Kravitz flew to New York.")
    assert [(e.label, e.start, e.end) for e in found] == [("PER", 0, 11), ("LOC", 20, 28)]


@pytest.mark.exhaustive
def test_an_answer_is_found_deep_in_a_long_context_or_declined():
    filler = "The weather was mild and the market was busy that day. "
    built = "The lighthouse was built by Robert Stevenson in 1810. "
    context = filler * 38 + built + filler * 20  # only in the second of three windows
    pairs = [(q, context) for q in ("Who built the lighthouse?", "Who won the football match?")]
    found, declined = jm.answer(*load(SQUAD), pairs, allow_no_answer=True)
    assert found.text == context[found.start : found.end] == "Robert Stevenson"
    assert declined.text == ""
