"""Training embedders, against sentence-transformers."""

import copy

import optax
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import jaxmodels as jm
from tests.common import BERT_SIZES, assert_close, byte_tokenizer, mesh
from tests.marks import exhaustive, slow
from tests.references import build, randomized

PAIRS = [
    {"anchor": anchor, "positive": f"All about {anchor}, at some length"[: 14 + 5 * number]}
    for number, anchor in enumerate(["cats", "a river", "tea", "the moon", "ink"])
]
TRIPLETS = [row | {"negative": row["positive"][::-1], "negative_2": "No"} for row in PAIRS]


def checkpoint(family, folder):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "<pad>"
    if family == "bert":
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(**BERT_SIZES | {"vocab_size": 259}, **rates)
        randomized(transformers.BertModel(config)).save_pretrained(folder)
    else:
        build(family, vocab_size=259, num_hidden_layers=1).save_pretrained(folder)
    # With a chat template, sentence-transformers would put a plain folder's texts into chats.
    untemplated = copy.deepcopy(tokenizer)
    untemplated.chat_template = None
    untemplated.save_pretrained(folder)
    return tokenizer


def their_loss(model, rows):
    columns = [model.preprocess([row[key] for row in rows]) for key in rows[0]]
    return MultipleNegativesRankingLoss(model)(columns, None)


@pytest.mark.parametrize(
    ("family", "rows", "accumulate", "sizes"),
    [
        slow("bert", TRIPLETS, 3, {"tp": 2, "dp": 2}),
        slow("llama", PAIRS, 1, {}),
        exhaustive("llama", TRIPLETS, 2, {"fsdp": 2, "cp": 2}),
    ],
    ids=["encoder", "decoder", "decoder in parts"],
)
def test_a_step_is_theirs_and_the_result_opens_there(family, rows, accumulate, sizes, tmp_path):
    tokenizer = checkpoint(family, base := tmp_path / "base")
    trained, (record,) = jm.finetune(
        base,
        tokenizer,
        rows,
        load=lambda name, **options: jm.load(name, mesh=mesh(**sizes), **options),
        optimizer=optax.sgd(0.01),
        accumulate=accumulate,
        output=tmp_path / "run",
    )
    reference = SentenceTransformer(str(base), device="cpu")
    loss = their_loss(reference, rows)
    loss.backward()
    torch.optim.SGD(reference.parameters(), 0.01).step()
    assert_close(record["loss"], loss, 1e-5)

    opened = SentenceTransformer(str(tmp_path / "run"), device="cpu")
    torch.testing.assert_close(opened.state_dict(), reference.state_dict(), rtol=0, atol=1e-6)
    texts = [row["positive"] for row in rows]
    assert_close(opened.encode(texts), reference.encode(texts), 1e-5)
    assert_close(jm.embed(trained, tokenizer, texts, progress=False), reference.encode(texts))


@pytest.mark.exhaustive
def test_an_adapter_opens_there_and_only_some_rows_need_negatives(tmp_path):
    tokenizer = checkpoint("bert", base := tmp_path / "base")
    rows = [*PAIRS[:3], PAIRS[3] | {"negatives": ["One", "Another"]}]
    options = {"train": "lora", "learning_rate": 0.05, "steps": 2, "output": tmp_path / "run"}
    trained, records = jm.finetune(base, tokenizer, rows, **options)

    reference = SentenceTransformer(str(base), device="cpu")
    documents = [row["positive"] for row in rows] + ["One", "Another"]
    anchors = reference.encode([row["anchor"] for row in rows])
    logits = 20 * reference.similarity(anchors, reference.encode(documents))
    assert_close(records[0]["loss"], torch.nn.functional.cross_entropy(logits, torch.arange(4)))
    opened = SentenceTransformer(str(tmp_path / "run"), device="cpu")
    assert_close(jm.embed(trained, tokenizer, documents, progress=False), opened.encode(documents))


def test_pairs_are_previewed_and_never_packed(tmp_path):
    tokenizer = checkpoint("llama", tmp_path)
    previews = jm.preview_rows(tmp_path, tokenizer, TRIPLETS, count=1)
    assert [preview.title.partition(",")[0] for preview in previews] == [
        *("anchor", "positive", "negative", "negative")
    ]
    assert previews[3].text == "<s>No"
    (table := tmp_path / "a.csv").write_text(
        'anchor,positive,negatives\na,b,"[""c"", ""d""]"\ne,f,'
    )
    assert [each.text[3:] for each in jm.preview_rows(tmp_path, tokenizer, table)] == [*"abcdef"]
    with pytest.raises(jm.JaxModelsError, match="one vector for each row"):
        jm.finetune(tmp_path, tokenizer, PAIRS, packing=True)
