"""An objective is one class: the run and the step need no edit for a new one."""

import jax.numpy as jnp
import optax
import pytest

import jaxmodels as jm
from jaxmodels.data.causal import CausalExamples
from jaxmodels.training.objectives import selection
from jaxmodels.training.objectives.base import LossSums, Objective
from tests.common import byte_tokenizer, mesh, seeded_llama


class SecondId(Objective):
    """Its loss is a row's second id, and it counts the filler rows that it is told of."""

    @classmethod
    def takes(cls, model, row_format):
        return row_format == "text"

    def example_maker(self, *arguments):
        return CausalExamples(*arguments)

    def sums(self, model, batch, row_mask, key):
        ids = batch["input_ids"][:, 1]
        sums = LossSums.weighted(1.0 * ids, jnp.ones(len(ids)), {}, row_mask)
        return sums._replace(metrics={"filler_per_row": (~row_mask).sum()})


def test_a_new_objective_is_selected_by_its_rows_and_told_which_rows_are_filler(monkeypatch):
    monkeypatch.setattr(selection, "OBJECTIVES", (SecondId, *selection.OBJECTIVES))
    model = seeded_llama(mesh(dp=4), vocab_size=259, num_hidden_layers=1)
    tokenizer = byte_tokenizer()
    rows = [{"text": text} for text in "abd"]
    # The epoch's only batch is filled up to 5 rows, and then to 8 for the mesh.
    options = {"batch_size": 5, "accumulate": 2, "optimizer": optax.sgd(0.0)}
    _, (before, step, _) = jm.finetune(model, tokenizer, rows, eval_rows=rows, **options)
    mean_id = sum(tokenizer.encode("abd")[1:]) / 3
    assert [before["eval_loss"], step["loss"]] == pytest.approx([mean_id] * 2)
    assert [before["eval_filler_per_row"], step["filler_per_row"]] == pytest.approx([5 / 3] * 2)
