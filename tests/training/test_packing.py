"""Packed rows hold whole examples, and train as the examples do apart."""

import jax
import numpy as np
import optax
import pytest
import torch

import jaxmodels as jm
from jaxmodels.data.packing import best_fit_decreasing
from tests.common import assert_close, mesh
from tests.examples import dataset
from tests.marks import exhaustive
from tests.references import build
from tests.training.test_data import BYTES, LLAMA, WORDS, bert


def test_each_example_goes_to_the_fullest_row_that_has_room():
    lengths = np.array([2, 6, 3, 7, 4, 10, 1])
    order, starts = best_fit_decreasing(lengths, 10)
    rows = [sorted(row) for row in np.split(lengths[order], starts[1:-1])]
    assert rows == [[10], [3, 7], [4, 6], [1, 2]]


def test_an_epoch_has_every_example_once_and_whole_in_rows_that_are_nearly_full():
    rows = [{"input_ids": [n] * (2 + n * 7 % 40)} for n in range(1, 301)]
    data, found = dataset(LLAMA, BYTES, rows, 4, max_length=64, packing=True), []
    for batch in map(data.batch, range(data.steps_per_epoch)):
        ids, labels, positions = (batch[k].ravel() for k in ("input_ids", "labels", "position_ids"))
        assert batch["input_ids"].shape == (4, 64)
        assert (labels == np.where(positions == 0, -100, ids)).all()
        found += [each.tolist() for each in np.split(ids, np.flatnonzero(positions == 0))]
    assert sorted(each for each in found if any(each)) == [row["input_ids"] for row in rows]
    tokens = sum(len(row["input_ids"]) for row in rows)
    assert (
        sum(map(data.count_tokens, range(data.steps_per_epoch)))
        == tokens
        > 0.97 * 64 * data.row_count
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "repeats", "sizes", "rematerialize"),  # a CPU has its own attention from 128 tokens
    [
        ("lfm2", 1, {}, False),  # whose convolutions must start anew with each example
        ("llama", 10, {"cp": 2}, True),
        exhaustive("llama", 5, {"pp": 2, "fsdp": 2}, True),
        exhaustive("llama", 1, {}, False),
        exhaustive("llama", 5, {"tp": 3, "dp": 2}, False),
    ],
    ids=str,
)
def test_the_loss_and_gradients_are_those_of_transformers_on_each_example_alone(
    family, repeats, sizes, rematerialize
):
    texts = [text * repeats for text in ["a", "Hello", "A longer text than that", "Four"]]
    layers = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
    reference = build(family, vocab_size=259, **layers)
    model = jm.load(reference, mesh=mesh(**sizes) if sizes else None)
    options = {"steps": 1, "optimizer": optax.sgd(1.0), "batch_size": 2, "max_length": 32 * repeats}
    options |= {"rematerialize": rematerialize}
    rows = [{"text": text} for text in texts]
    trained, (record,) = jm.finetune(model, BYTES, rows, packing=True, **options)

    each = [torch.tensor([[*BYTES.encode(text), 2]]) for text in texts]
    loss = sum(reference(ids, labels=ids).loss * (ids.numel() - 1) for ids in each)
    (loss := loss / sum(ids.numel() - 1 for ids in each)).backward()
    assert_close(record["loss"], loss)
    moved = jax.tree.map(np.subtract, model.state_dict(), trained.state_dict())
    for name, weight in reference.named_parameters():
        assert_close(moved[name], weight.grad)


def test_packing_is_refused_where_it_cannot_serve():
    with pytest.raises(jm.JaxModelsError, match="would let them attend to each other"):
        dataset(bert("MaskedLM"), WORDS, [{"text": "a"}], 1, packing=True)
    with pytest.raises(jm.JaxModelsError, match="needs a row for each answer"):
        dataset(LLAMA, BYTES, [{"prompt": "a", "chosen": "b", "rejected": "c"}], 1, packing=True)
