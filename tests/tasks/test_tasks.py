import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.modeling.pooling import PoolingHead
from jaxmodels.tasks import batching, texts
from jaxmodels.tasks.answering import _best_span
from jaxmodels.tasks.classification import entities
from jaxmodels.text.windows import Window
from tests.common import assert_close, byte_tokenizer, mesh, seeded_llama
from tests.marks import exhaustive
from tests.references import build, build_bert, run_on_text, word_tokenizer, words
from tests.text.templates import closing_with_eos

TEXTS = [words(count, seed=count) for count in (9, 1, 20, 4, 0, 13, 2)]
POOL = {
    "mean": lambda h: h.mean(0),
    "cls": lambda h: h[0],
    "max": lambda h: h.max(0),
    "lasttoken": lambda h: h[-1],
    "mean_sqrt_len_tokens": lambda h: h.sum(0) / len(h) ** 0.5,
    "weightedmean": lambda h: np.average(h, 0, np.arange(1, len(h) + 1)),
}


def hidden(reference, text, **options):
    return run_on_text(reference, word_tokenizer(), text, **options).last_hidden_state[0].numpy()


@pytest.mark.slow
def test_embeddings_come_in_input_order_across_batches_and_chunks(monkeypatch):
    monkeypatch.setattr(texts.Texts.chunks, "__defaults__", (4,))
    reference = build_bert()
    model = jm.load(reference, mesh=mesh(2, 2))
    vectors = jm.embed(model, word_tokenizer(), iter(TEXTS), pooling="weightedmean", batch_size=3)
    assert_close(vectors, np.stack([POOL["weightedmean"](hidden(reference, t)) for t in TEXTS]))


def test_each_pooling_reads_only_the_real_tokens():
    states = np.random.default_rng(0).standard_normal((3, 5, 4), np.float32)
    lengths = [5, 2, 1]
    mask = np.arange(5) < np.array(lengths)[:, None]
    vectors = jax.jit(PoolingHead.__call__)(PoolingHead(tuple(POOL)), states, mask)
    for vector, row, length in zip(vectors, states, lengths, strict=True):
        assert_close(vector, np.concatenate([pool(row[:length]) for pool in POOL.values()]), 1e-6)


def sentence_transformer(folder, pooling, *more):
    build_bert().save_pretrained(folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", **{f"2_{kind}": kind for kind in more}}
    (folder / "1_Pooling").mkdir()
    for name, contents in {
        "modules.json": [{"path": path, "type": f"models.{kind}"} for path, kind in kinds.items()],
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 24},
        "config_sentence_transformers.json": {"prompts": {"q": "g "}, "default_prompt_name": "q"},
    }.items():
        (folder / name).write_text(json.dumps(contents))
    return jm.load(folder)


@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
        {"pooling_mode": ["cls", "max"]},
    ],
)
def test_sentence_transformers_files_decide_and_survive_saving(tmp_path, pooling):
    jm.save(sentence_transformer(tmp_path / "in", pooling, "Normalize"), tmp_path / "out")
    with pytest.warns(UserWarning, match="2 of 7 texts were cut to 24 tokens: number 3, 6$"):
        vectors = jm.embed(jm.load(tmp_path / "out"), word_tokenizer(), TEXTS)
    states = [hidden(build_bert(), f"g {text}", max_length=24) for text in TEXTS]
    joined = np.stack([np.concatenate([h[0], h.max(0)]) for h in states])
    assert_close(vectors, joined / np.linalg.norm(joined, axis=1, keepdims=True))


def test_a_module_that_would_change_the_vectors_is_refused(tmp_path):
    model = sentence_transformer(tmp_path, {"pooling_mode": "mean"}, "LSTM")
    with pytest.raises(jm.JaxModelsError, match="LSTM module"):
        jm.embed(model, word_tokenizer(), TEXTS)
    (tmp_path / "1_Pooling" / "notes.txt").write_text("mine")
    jm.save(model, tmp_path)
    assert (tmp_path / "1_Pooling" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(("count", "most"), [(500, 7), (5000, 25)])
def test_every_length_up_to_512_needs_few_shapes(count, most):
    model = jm.BertModel(jm.BertConfig(num_hidden_layers=1), rngs=None)
    lengths = np.random.default_rng(0).integers(2, 513, count)
    rows, shapes = [SimpleNamespace(ids=[1] * n, type_ids=0) for n in lengths], set()

    def forward(model, batch):
        shapes.add(batch.input_ids.shape)
        return batch.attention_mask.sum(axis=1)

    assert batching.Batcher(model, 512, None).run(forward, rows, int) == lengths.tolist()
    assert len(shapes) <= most


def test_every_mask_gets_its_likeliest_tokens():
    reference, tokenizer = build_bert("BertForMaskedLM", vocab_size=57), word_tokenizer()
    given = ["ab [MASK] c", "[MASK] d [MASK] e [MASK]"]
    results = jm.fill_mask(jm.load(reference, mesh=mesh(4)), tokenizer, given, top_k=3)
    for text, masks in zip(given, results, strict=True):
        at_masks = np.equal(tokenizer.encode(text), tokenizer.mask_token_id)
        best = run_on_text(reference, tokenizer, text).logits[0, at_masks].softmax(-1).topk(3)
        assert {text[mask.start : mask.end] for mask in masks} == {"[MASK]"}
        assert [[c.token_id for c in mask.candidates] for mask in masks] == best.indices.tolist()
        assert_close([[c.score for c in mask.candidates] for mask in masks], best.values)


@pytest.mark.parametrize(
    "options",
    [
        {"num_labels": 3},
        {"num_labels": 1},
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        {"num_labels": 1, "problem_type": "regression"},
    ],
)
def test_texts_and_pairs_score_as_in_transformers_pipeline(options):
    reference, tokenizer = build_bert("BertForSequenceClassification", **options), word_tokenizer()
    pair = words(40), words(9)
    model = jm.load(reference, mesh=mesh(2))
    with pytest.raises(jm.JaxModelsError, match=r"Input 2 has .* set max_length to 64"):
        jm.classify(model, tokenizer, ["ab c", pair])
    with pytest.warns(UserWarning, match="cut to 64 tokens: number 2"):
        results = jm.classify(model, tokenizer, ["ab c", pair], max_length=64)
    pipeline = transformers.pipeline("text-classification", reference, tokenizer=tokenizer)
    given = ["ab c", {"text": pair[0], "text_pair": pair[1]}]
    for result, ranked in zip(results, pipeline(given, top_k=None, truncation=True), strict=True):
        assert result.label == ranked[0]["label"]
        assert result.scores == pytest.approx({r["label"]: r["score"] for r in ranked}, abs=1e-4)


@pytest.mark.slow
def test_scoring_adds_no_second_bos_and_follows_split_special_tokens():
    model, tokenizer = seeded_llama(vocab_size=259), byte_tokenizer()
    assert jm.score(model, tokenizer, "<s>ab")[0].token_ids == tokenizer.encode("ab")[1:]
    tokenizer.split_special_tokens = True
    assert len(jm.score(model, tokenizer, "a</s>")[0].token_ids) == len("a</s>")


@pytest.mark.slow
def test_scoring_leaves_out_a_post_processors_eos():
    model, plain = seeded_llama(vocab_size=259), byte_tokenizer()
    (score,) = jm.score(model, closing_with_eos(byte_tokenizer()), "ab")
    assert score.token_ids == plain.encode("ab")[1:]


def test_a_cross_encoder_is_refused_as_an_embedder_unless_a_pooling_is_chosen():
    for count, message in [(1, r"reranker.*jm\.rerank"), (3, "cross-encoder.*choose a pooling")]:
        reference = build_bert("BertForSequenceClassification", num_labels=count)
        model = jm.load(reference)
        with pytest.raises(jm.JaxModelsError, match=message):
            jm.embed(model, word_tokenizer(), "ab")
        with pytest.raises(jm.JaxModelsError, match=message):
            jm.pooling_head(model)
    vectors = jm.embed(model, word_tokenizer(), "ab", pooling="cls")
    assert_close(vectors[0], hidden(reference.bert, "ab")[0])


@pytest.mark.parametrize("task", [jm.embed, jm.classify])
def test_a_decoder_refuses_a_text_whose_last_token_it_could_not_read(task):
    model = jm.load(build(vocab_size=259), architecture="Model", abstract=True)
    if task is jm.classify:
        model = type(model).Classifier(model.config, rngs=None)
    with pytest.raises(jm.JaxModelsError, match="Input 5001 has 601 tokens, and the model takes"):
        task(model, byte_tokenizer(), ["a"] * 5000 + ["a" * 600])


def test_entities_equal_those_of_transformers_pipeline():
    labels = dict(enumerate(["O", "B-X", "I-X", "B-Y", "I-Y"]))
    reference, tokenizer = (
        build_bert("BertForTokenClassification", id2label=labels),
        word_tokenizer(),
    )
    given = [text for text in TEXTS if text]
    pipeline = transformers.pipeline(
        "ner", reference, tokenizer=tokenizer, aggregation_strategy="first"
    )
    found = [e for each in jm.classify(jm.load(reference), tokenizer, given) for e in each]
    expected = [e for each in pipeline(given) for e in each]
    assert len(expected) > 5
    spans = [(e["entity_group"], e["start"], e["end"]) for e in expected]
    assert [(e.label, e.start, e.end) for e in found] == spans
    assert_close([e.score for e in found], [e["score"] for e in expected])


def test_tags_that_end_an_entity_do():
    tags = ("O", "B-X", "E-X", "I-X", "S-X", "I-X", "O")
    encoding = word_tokenizer()("a b c d e").encodings[0]
    found = entities("a b c d e", encoding, tags, range(7), [1.0] * 7)
    assert [entity.text for entity in found] == ["a b", "c", "d", "e"]


@pytest.mark.parametrize("seed", [0, 3, *map(exhaustive, [1, 2, 4])])
def test_an_answer_is_the_best_span_of_any_window(seed):
    reference, tokenizer = build_bert("BertForQuestionAnswering"), word_tokenizer()
    letters = np.random.default_rng(seed).choice(list("abcdefgh"), 3 + 20 * seed).tolist()
    best = []
    # "[CLS] q r [SEP]" and "[SEP]" leave 19 of 24 tokens, and an overlap of 4 makes steps of 15.
    for start in range(0, max(1, len(letters) - 4), 15):
        piece = letters[start : start + 19]
        output = run_on_text(reference, tokenizer, "q r", " ".join(piece))
        logits = torch.cat([output.start_logits, output.end_logits])[
            :, [0, *range(4, 4 + len(piece))]
        ]
        (s, e), (p, q) = logits[:, 1:].tolist(), logits.softmax(-1)[:, 1:].tolist()
        spans = [(i, j) for i in range(len(piece)) for j in range(i, min(i + 3, len(piece)))]
        best += [(s[i] + e[j], start + i, start + j, p[i] * q[j]) for i, j in spans]
    _, first, last, score = max(best)
    options = {"max_length": 24, "overlap": 4, "max_answer_length": 3}
    (found,) = jm.answer(jm.load(reference), tokenizer, [("q r", " ".join(letters))], **options)
    assert (found.start, found.end) == (2 * first, 2 * last + 1)
    assert found.text == " ".join(letters[first : last + 1])
    assert found.score == pytest.approx(score, abs=1e-4)


def test_no_answer_wins_only_if_every_window_prefers_it():
    window = Window([0] * 3, [0] * 3, context=slice(1, 3), skipped=0)

    def best(*no_answer_logits, allow=True):
        logits = [(np.float32([logit, 1, 0]),) * 2 for logit in no_answer_logits]
        span = _best_span([window] * len(logits), logits, 2, allow)
        return span.first, pytest.approx(span.probability)

    e = np.e
    assert best(3, 2) == (-1, (e**2 / (e**2 + e + 1)) ** 2)
    assert best(0, 0) == (1, (e / (e + 2)) ** 2)
    assert best(3, 0)[0] == best(3, 2, allow=False)[0] == 1


@pytest.mark.parametrize(
    ("task", "name", "given", "options", "message"),
    [
        ("embed", "Model", ["a", None], {}, "Input 2 must be a text, not None"),
        ("embed", "Model", ["a"], {"pooling": "meen"}, "did you mean 'mean'"),
        ("embed", "Model", ["a"], {"max_length": 65}, "the model takes 64"),
        ("embed", "Model", ["a"], {"batch_size": 0}, "batch_size must be"),
        ("classify", "Model", ["a"], {}, "needs a model with a sequence classifier or"),
        ("classify", "ForTokenClassification", [("a", "b")], {}, "must be a text"),
        ("classify", "ForTokenClassification", [words(50)], {}, "set max_length to 64"),
        ("fill_mask", "ForMaskedLM", ["[MASK]", "a"], {}, r"Input 2 has no \[MASK\]"),
        ("fill_mask", "ForMaskedLM", [words(50) + "[MASK]"], {}, "set max_length to 64"),
        ("fill_mask", "ForMaskedLM", [words(50) + "[MASK]"], {"max_length": 64}, "its first 64"),
        ("answer", "ForQuestionAnswering", ("q", "c"), {}, "must be a pair"),
        ("answer", "ForQuestionAnswering", [("q", " ")], {}, "empty question or context"),
        ("answer", "ForQuestionAnswering", [(words(50), "c")], {}, "leaves 0 of a window's 64"),
    ],
)
def test_mistakes_are_named_without_running_the_model(task, name, given, options, message):
    model = getattr(jm, f"Bert{name}")(jm.BertConfig(max_position_embeddings=64), rngs=None)
    with pytest.raises(jm.JaxModelsError, match=message):
        getattr(jm, task)(model, word_tokenizer(), given, **options)
