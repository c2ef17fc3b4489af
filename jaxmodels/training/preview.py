"""`jm.preview_rows`: the first rows as a model would be trained on them, without its weights."""

from itertools import islice
from typing import TYPE_CHECKING

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.preview import RowPreview, preview_example
from jaxmodels.data.rows import Rows, Source
from jaxmodels.data.token_file import encode_rows
from jaxmodels.errors import require_int
from jaxmodels.training.datasets import select_objective
from jaxmodels.training.model_source import (
    Loader,
    ModelOrName,
    NamedModel,
    is_name,
    refuse_options_for_names,
    source_of,
)
from jaxmodels.training.reporting import Reporter
from jaxmodels.training.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def preview_rows(
    model: ModelOrName,
    tokenizer: "PreTrainedTokenizerBase",
    rows: Source | Rows,
    *,
    count: int = 5,
    max_length: int | None = None,
    revision: str | None = None,
    load: Loader | None = None,
) -> list[RowPreview]:
    """Show how `jm.finetune` would tokenize the first rows, and which tokens it would learn.

    Args:
        model: As in `jm.finetune`. No weights are fetched.
        tokenizer: From `jm.load_tokenizer`.
        rows: Dicts or paths, as in `jm.finetune`.
        count: How many rows to show.
        max_length: Cut rows to this many tokens.
        revision: If `model` is a name, its revision on the hub.
        load: If `model` is a name, what loads it in place of `jm.load`.

    Returns:
        For each sequence, its `row`, a `title`, and its `text` with the learned tokens between ⟦
        and ⟧.
    """
    require_int("count", count, 1)
    settings = Settings.of({"max_length": max_length})
    rows = Rows.of(rows)
    if is_name(model):
        named = NamedModel.open(model, revision, load, Reporter(progress=False))
        model = named.with_head_for(rows, eval_rows=None, train=None).load
    else:
        refuse_options_for_names(revision=revision, load=load)
    abstract = source_of(model).abstract
    rows.prepare_for(abstract)

    objective = select_objective(abstract, rows, settings, RunRules())
    abstract = objective.prepared(abstract, tokenizer)
    first_rows = list(islice(rows, count))
    maker = objective.example_maker(abstract, tokenizer, max_length)
    tokens = encode_rows(maker, first_rows)
    previews: list[RowPreview] = []
    for index, (row_name, _) in enumerate(first_rows):
        for example in tokens[index]:
            previews += preview_example(row_name, example, abstract, tokenizer)
    return previews
