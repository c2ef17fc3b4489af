"""A run's data: its objective, and its rows tokenized and split for training and evaluation."""

from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.dataset import Batching, Dataset, hold_out
from jaxmodels.data.examples import default_window
from jaxmodels.data.row_formats import NamedRow
from jaxmodels.data.rows import Rows
from jaxmodels.data.token_file import encode_rows
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.base import Model
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.selection import objective_for_rows
from jaxmodels.training.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HELD_OUT_FRACTION = 0.05
_MOST_ROWS_HELD_OUT = 500


class Datasets(NamedTuple):
    training: Dataset
    held_out: Dataset  # which may be empty


def select_objective(model: Model, rows: Rows, settings: Settings, rules: RunRules) -> Objective:
    """By the first rows. Any later row of another kind is refused when it is tokenized."""
    return objective_for_rows(
        model, rows.usual_format(), settings.loss, settings.objective_options, rules
    )


def make_datasets(
    objective: Objective,
    model: Model,
    tokenizer: "PreTrainedTokenizerBase",
    rows: Rows,
    eval_rows: Rows | None,
    settings: Settings,
    rules: RunRules,
    now: datetime,
) -> Datasets:
    """Without `eval_rows`, some of `rows` are held out. `now` is for chat templates' dates."""
    if eval_rows is not None and settings.eval_fraction is not None:
        raise JaxModelsError("Give data to evaluate on, or eval_fraction, not both.")
    max_length = settings.max_length
    if max_length is None and rules.cuts_long_rows:
        max_length = default_window(model)
    maker = objective.example_maker(model, tokenizer, max_length, now)

    row_count = 0  # of `rows`, which may have no length

    def all_rows() -> Iterator[NamedRow]:
        nonlocal row_count
        for row in rows:
            row_count += 1
            yield row
        yield from eval_rows or ()

    tokens = encode_rows(maker, all_rows())  # together, so that one error names the bad rows
    is_held_out = np.ones(len(tokens), bool)
    fraction = 0 if eval_rows is not None else _eval_fraction(settings, row_count)
    is_held_out[:row_count] = hold_out(row_count, fraction, settings.seed)
    if is_held_out.all():
        raise JaxModelsError("There are no rows left to train on.")

    requested = Batching(settings.batch_size, settings.seed, settings.packing)
    batching = objective.batching(model, tokens, requested)
    return Datasets(
        training=Dataset(tokens, model, tokenizer, batching, included=~is_held_out),
        held_out=Dataset(tokens, model, tokenizer, batching, included=is_held_out),
    )


def _eval_fraction(settings: Settings, row_count: int) -> float:
    if settings.eval_fraction is not None:
        return settings.eval_fraction
    return min(_HELD_OUT_FRACTION, _MOST_ROWS_HELD_OUT / max(row_count, 1))
