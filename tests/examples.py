"""Rows as training tokenizes them, for tests of labels and batches. No weights are needed."""

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.dataset import Batching, Dataset
from jaxmodels.data.rows import Rows
from jaxmodels.data.token_file import encode_rows
from jaxmodels.training.datasets import select_objective
from jaxmodels.training.settings import Settings


def tokenized(model, tokenizer, rows, max_length=None):
    """The `TokenFile` of some dicts or paths. Its item n lists the examples of row n."""
    rows = Rows.of(rows)
    objective = select_objective(model, rows, Settings(), RunRules())
    return encode_rows(objective.example_maker(model, tokenizer, max_length), rows)


def dataset(model, tokenizer, rows, batch_size, max_length=None, **batching):
    tokens = tokenized(model, tokenizer, rows, max_length)
    return Dataset(tokens, model, tokenizer, Batching(batch_size, **batching))
