"""`jm.rerank`, against sentence-transformers' CrossEncoder."""

import pytest
import torch
from sentence_transformers import CrossEncoder

import jaxmodels as jm
from tests.common import assert_close, edit_json
from tests.references import build_bert, word_tokenizer, words

QUERY, DOCUMENTS = words(2), [words(count, seed=count) for count in (1, 9, 4, 60, 2)]
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture
def folder(tmp_path):
    build_bert("BertForSequenceClassification", num_labels=1).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def rerank(folder, query=QUERY, documents=DOCUMENTS):
    return jm.rerank(jm.load(folder), jm.load_tokenizer(folder), query, documents)


def save_again(folder, **options):
    CrossEncoder(str(folder), device="cpu", **options).save(str(folder), create_model_card=False)


@pytest.mark.slow
@pytest.mark.parametrize("saved_in", [None, "own files", "config", "oldest config"])
def test_the_order_and_the_scores_are_those_of_a_cross_encoder(folder, saved_in):
    if saved_in == "own files":
        save_again(folder, activation_fn=torch.nn.Tanh(), max_length=32)
    elif saved_in == "config":
        edit_json(folder / "config.json", sentence_transformers={"activation_fn": IDENTITY})
    elif saved_in == "oldest config":
        edit_json(folder / "config.json", sbert_ce_default_activation_function=IDENTITY)
    expected = CrossEncoder(str(folder), device="cpu").rank(QUERY, DOCUMENTS)
    with pytest.warns(UserWarning, match="were cut"):
        ranked = rerank(folder)
    assert [document.index for document in ranked] == [hit["corpus_id"] for hit in expected]
    assert_close([document.score for document in ranked], [hit["score"] for hit in expected])


@pytest.mark.slow
def test_what_would_give_other_scores_is_refused(folder):
    assert rerank(folder, documents=[]) == []
    with pytest.raises(jm.JaxModelsError, match="must be a list of texts"):
        rerank(folder, documents="one text")
    save_again(folder, prompts={"query": "find "}, default_prompt_name="query")
    with pytest.raises(jm.JaxModelsError, match="ask for a default prompt"):
        rerank(folder)
    build_bert("BertForSequenceClassification", num_labels=3).save_pretrained(folder / "three")
    with pytest.raises(jm.JaxModelsError, match="one label, and this has 3"):
        jm.rerank(jm.load(folder / "three"), word_tokenizer(), QUERY, DOCUMENTS)
