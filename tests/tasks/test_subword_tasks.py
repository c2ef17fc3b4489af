"""Tasks and fine-tuning with tokenizers that mark spaces, and with models that lack token types."""

import string

import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

import jaxmodels as jm
from jaxmodels.tasks.answering import _whole_words
from tests.common import assert_close, mesh
from tests.examples import tokenized
from tests.marks import exhaustive, slow
from tests.models.test_bert_relatives import build
from tests.references import run_on_text, word_tokenizer

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
LETTERS = string.ascii_lowercase[:8]


def wrapped(backend):
    backend.add_special_tokens([*SPECIALS, AddedToken("<mask>", lstrip=True)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, mask_token="<mask>", pad_token="<pad>", model_max_length=512
    )


def byte_level(add_prefix_space=False):
    """A letter after a space is one token, and another than the letter alone."""
    tokens = [*SPECIALS, *"ĠĊ.,?", *LETTERS, *(f"Ġ{each}" for each in LETTERS)]
    merges = [("Ġ", each) for each in LETTERS]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), True, False)
    return wrapped(backend)


def sentencepiece():
    """Its offsets include the space before a word. It gives a pair's second text type 1."""
    tokens = [*SPECIALS, *"▁.,?東京都", *LETTERS, *(f"▁{each}" for each in LETTERS)]
    backend = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], unk_id=3))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    return wrapped(backend)


def without_types():
    tokenizer = word_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return tokenizer


TOKENIZERS = {
    "Roberta": byte_level,
    "XLMRoberta": sentencepiece,
    "DistilBert": without_types,
    "MPNet": without_types,
}


def pair_of(family, head, **options):
    tokenizer = TOKENIZERS[family]()
    options |= {"type_vocab_size": 1, "vocab_size": len(tokenizer), "num_hidden_layers": 1}
    return build(family, head, **options), tokenizer


@pytest.mark.parametrize("family", ["Roberta", "XLMRoberta"])
def test_a_mask_spans_no_space_and_its_candidates_are_plain_text(family):
    reference, tokenizer = pair_of(family, "ForMaskedLM")
    text = "ab  <mask> c."
    ((mask,),) = jm.fill_mask(jm.load(reference), tokenizer, text, top_k=len(tokenizer))
    assert (mask.start, mask.end) == (4, 10)
    pipeline = transformers.pipeline("fill-mask", reference, tokenizer=tokenizer)
    for ours, theirs in zip(mask.candidates, pipeline(text, top_k=len(tokenizer)), strict=True):
        assert ours.token_id == theirs["token"]
        assert ours.score == pytest.approx(theirs["score"], abs=1e-5)
        assert ours.token == theirs["token_str"].strip() or ours.token in "ĠĊ▁"


@pytest.mark.parametrize(
    "family", ["DistilBert", "XLMRoberta", exhaustive("Roberta"), exhaustive("MPNet")]
)
def test_pairs_are_classified_without_token_types_and_cut_to_the_usable_length(family):
    reference, tokenizer = pair_of(family, "ForSequenceClassification")
    pairs, limit = [("ab c", "d e"), ("a b", "c d " * 50)], 64 if family == "DistilBert" else 62
    model = jm.load(reference, mesh=mesh(2))
    with pytest.raises(jm.JaxModelsError, match=f"the model takes {limit}"):
        jm.classify(model, tokenizer, pairs)
    with pytest.warns(UserWarning, match=f"cut to {limit} tokens: number 2"):
        results = jm.classify(model, tokenizer, pairs, max_length=limit)
    for pair, result in zip(pairs, results, strict=True):
        expected = run_on_text(reference, tokenizer, *pair, max_length=limit).logits[0]
        assert_close(result.logits, expected)


@pytest.mark.parametrize("family", ["Roberta", "XLMRoberta"])
def test_entities_span_no_blanks(family):
    reference, tokenizer = pair_of(family, "ForTokenClassification", id2label={0: "B-X"})
    (found,) = jm.classify(jm.load(reference), tokenizer, " ab  cd e")
    assert [(e.text, e.start, e.end) for e in found] == [("ab", 1, 3), ("cd", 5, 7), ("e", 8, 9)]


@pytest.mark.parametrize("family", ["Roberta", *map(exhaustive, list(TOKENIZERS)[1:])])
def test_an_answer_is_the_best_span_by_transformers_logits(family):
    reference, tokenizer = pair_of(family, "ForQuestionAnswering")
    question, context = "a b", "c d e f g h a b"
    output = run_on_text(reference, tokenizer, question, context)
    inside = np.equal(tokenizer(question, context).sequence_ids(), 1)
    sums = output.start_logits[0, inside, None] + output.end_logits[0, None, inside]
    first, last = divmod(int((sums - 1e9 * torch.ones(8, 8).tril(-1)).argmax()), 8)
    (found,) = jm.answer(jm.load(reference), tokenizer, [(question, context)])
    assert (found.start, found.end) == (2 * first, 2 * last + 1)


@pytest.mark.parametrize(
    ("make", "context", "at", "expected"),
    [
        (byte_level, "a bcd, e", 3, "bcd"),
        (sentencepiece, "a bcd, e", 2, "bcd"),
        (sentencepiece, "a ?bcd, e", 4, "bcd"),
        (sentencepiece, "a 東京都 e", 3, "京"),
    ],
)
def test_an_answer_widens_to_its_word_but_not_over_punctuation(make, context, at, expected):
    encoding = make().backend_tokenizer.encode("a", context)
    token = encoding.char_to_token(at, 1)
    assert context[slice(*_whole_words(context, encoding, token, token))] == expected


@pytest.mark.parametrize("make", [byte_level, lambda: byte_level(True), sentencepiece])
def test_tagged_words_get_the_tokens_that_they_have_in_a_text(make):
    model = jm.load(build("Roberta", "ForTokenClassification", num_labels=3), abstract=True)
    row, tokenizer = {"tokens": ["ab", "c", "de"], "tags": [1, 0, 2]}, make()
    (example,) = tokenized(model, tokenizer, [row], None)[0]
    assert example["input_ids"].tolist() == tokenizer.encode("ab c de")
    assert example["labels"].tolist() == [-100, 1, -100, 0, 2, -100, -100]


@pytest.mark.parametrize("family", TOKENIZERS)
def test_an_answer_to_train_on_is_marked_at_its_tokens(family):
    reference, tokenizer = pair_of(family, "ForQuestionAnswering")
    row = {"question": "a", "context": "b c de f g", "answer": "de f"}
    (example,) = tokenized(jm.load(reference, abstract=True), tokenizer, [row], 20)[0]
    ids = example["input_ids"][example["start_positions"] : example["end_positions"] + 1]
    assert tokenizer.decode(ids).strip() == "de f"
    assert not example["token_type_ids"].any()


ROWS = {
    "ForSequenceClassification": [
        {"text": "a b", "text_pair": "c", "label": 0},
        {"text": "d", "text_pair": "e f g", "label": 1},
    ],
    "ForTokenClassification": [{"tokens": ["ab", "c"], "tags": [1, 0]}] * 2,
    "ForQuestionAnswering": [{"question": "a", "context": "b c d", "answer": "c"}] * 2,
    "ForMaskedLM": [{"text": "a a a a"}] * 2,
}


@pytest.mark.filterwarnings("ignore:.*doesn't use")
@pytest.mark.parametrize(
    ("family", "head", "train"),
    [
        slow("DistilBert", "ForSequenceClassification", "all"),
        exhaustive("DistilBert", "ForSequenceClassification", "lora"),
        exhaustive("Roberta", "ForSequenceClassification", "lora"),
        *(exhaustive(family, head, "all") for family, head in zip(TOKENIZERS, ROWS, strict=True)),
    ],
)
def test_finetuning_learns_and_leaves_a_folder_that_loads(tmp_path, family, head, train):
    reference, tokenizer = pair_of(family, "Model")
    reference.save_pretrained(base := tmp_path / "base")
    model = jm.load(base, architecture=head, fresh="head")
    model = jm.add_lora(model) if train == "lora" else model
    options = {"steps": 25, "learning_rate": 5e-3, "batch_size": 2, "eval_rows": ROWS[head]}
    result = jm.finetune(
        model, tokenizer, ROWS[head], output=tmp_path / "out", base_model=base, **options
    )
    losses = [record["loss"] for record in result.metrics if "loss" in record]
    assert np.mean(losses[-5:]) < losses[0] / 2
    ids = [tokenizer.encode("a b c")]
    field = "start_logits" if "Question" in head else "logits"
    again = jm.load(tmp_path / "out")(ids)
    assert_close(getattr(again, field), getattr(result.model(ids), field))
