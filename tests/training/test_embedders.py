"""Training embedders, against sentence-transformers."""

import copy
from collections import Counter

import numpy as np
import optax
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import jaxmodels as jm
from jaxmodels.data.pair_batches import TextPacker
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
    if family in ("bert", "roberta", "mpnet"):
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        sizes = BERT_SIZES | {"vocab_size": 259}
        config = transformers.AutoConfig.for_model(family, **sizes, **rates)
        randomized(transformers.AutoModel.from_config(config)).save_pretrained(folder)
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
        exhaustive("roberta", TRIPLETS, 1, {}),
        exhaustive("mpnet", TRIPLETS, 2, {}),
    ],
    ids=["encoder", "decoder", "decoder in parts", "positions from 2", "a text in each row"],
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


def test_a_loss_of_ones_own_gets_a_row_for_each_pair_and_its_other_columns(tmp_path):
    tokenizer = checkpoint("bert", tmp_path)
    rows = [row | {"score": number} for number, row in enumerate(TRIPLETS)]

    def loss(model, batch, key):
        sizes = batch["attention_mask"].sum(1) + batch["document_attention_mask"][:, 0].sum(1)
        return batch["score"] * sizes, np.ones(len(sizes))

    sizes = [
        len(tokenizer.encode(row["anchor"]) + tokenizer.encode(row["positive"])) for row in rows
    ]
    found = jm.evaluate(tmp_path, tokenizer, rows, loss=loss, progress=False)
    assert found["loss"] == pytest.approx(np.mean(np.arange(5) * sizes))


@pytest.mark.parametrize("first_position", [None, 2])
def test_every_text_is_found_in_its_batch_and_most_batches_share_a_shape(first_position):
    rng = np.random.default_rng(0)
    lengths = [1 + rng.lognormal(2, 0.8, rng.integers(1, 4)).astype(int) for _ in range(800)]
    packer = TextPacker.fitted(lengths, 16, first_position)
    shapes = Counter()
    for first in range(0, 800, 16):
        texts = [[rng.integers(1, 99, n) for n in own] for own in lengths[first : first + 16]]
        batch = packer.batch(texts, 17, unpooled=0)
        shapes[batch["input_ids"].shape] += 1
        assert (batch["slots"] >= 0).sum(axis=1).tolist() == [*map(len, texts), 0]
        for own, slots in zip(texts, batch["slots"], strict=False):
            for text, slot in zip(own, slots, strict=False):
                place = row, _ = divmod(slot, batch["starts"].shape[1])
                span = row, slice(batch["starts"][place], batch["ends"][place])
                assert batch["input_ids"][span].tolist() == text.tolist()
                if first_position:
                    assert batch["position_ids"][span].tolist() == [*range(2, 2 + len(text))]
    assert max(shapes.values()) >= 40


def test_pairs_are_previewed_and_take_no_packing_option(tmp_path):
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
    with pytest.raises(jm.JaxModelsError, match="packed wherever they can be"):
        jm.finetune(tmp_path, tokenizer, PAIRS, packing=True)
