"""`jm.evaluate`: a model's loss on rows, with its perplexity or its head's accuracy."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints import loading
from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.dataset import Batching, Dataset
from jaxmodels.data.rows import Rows, Source
from jaxmodels.data.token_file import encode_rows
from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.exactness import exact_activations
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.tasks import Batch
from jaxmodels.progress import progress_bar
from jaxmodels.training.datasets import select_objective
from jaxmodels.training.microbatches import Microbatches
from jaxmodels.training.model_source import ModelOrName, is_name, source_of
from jaxmodels.training.objectives.base import LossSums, Objective
from jaxmodels.training.objectives.custom import LossFunction
from jaxmodels.training.reporting import explaining_memory
from jaxmodels.training.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def evaluate(
    model: ModelOrName,
    tokenizer: "PreTrainedTokenizerBase",
    rows: Source | Rows,
    *,
    batch_size: int = 8,
    max_length: int | None = None,
    packing: bool = False,
    loss: LossFunction | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """Measure `model` on the labels that `jm.finetune` would train it on, without dropout.

    Args:
        model: With the head that the rows need. Or its name, or a function that loads it.
        tokenizer: From `jm.load_tokenizer`.
        rows: Dicts or paths, as in `jm.finetune`.
        batch_size: How many rows run at once.
        max_length: Cut rows to this many tokens. By default none is cut.
        packing: Fill each row of `max_length` tokens with whole examples, which is faster.
        loss: In place of the head's own, as in `jm.TrainState.create`. Preferences get
            `jm.dpo_loss`, against the model without its adapter. To measure against any other,
            bind a `reference` to it.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The `loss`, a mean over all labels. With it come a language model's `perplexity`, a head's
        `accuracy`, or the metrics of your `loss`.
    """
    settings = Settings.of(
        {"batch_size": batch_size, "max_length": max_length, "packing": packing, "loss": loss}
    )
    rows = Rows.of(rows)
    if is_name(model):
        model = partial(loading.load, model, progress=progress)
    abstract, load = source_of(model)
    rows.prepare_for(abstract)

    objective = select_objective(abstract, rows, settings, RunRules())
    objective.require_measurable(abstract)
    abstract = objective.prepared(abstract, tokenizer)
    maker = objective.example_maker(abstract, tokenizer, settings.max_length)
    tokens = encode_rows(maker, rows)
    if not len(tokens):
        raise JaxModelsError("There are no rows to evaluate on.")
    requested = Batching(settings.batch_size, packing=settings.packing)
    data = Dataset(tokens, abstract, tokenizer, objective.batching(abstract, tokens, requested))

    with jax.set_mesh(None), explaining_memory("Lower the batch size or the maximum length"):
        loaded = objective.prepared(load(), tokenizer)
        means = mean_metrics(objective, loaded, _one_epoch(data, progress))
    return means | objective.derived_metrics(abstract, means)


def mean_metrics(
    objective: Objective, model: Model, batches: Iterable[Batch], accumulate: int = 1
) -> dict[str, float]:
    """The objective's loss and metrics over all the batches, without dropout."""
    with exact_activations():
        sums = [jax.device_get(_batch_sums(objective, model, each, accumulate)) for each in batches]
    total: LossSums = jax.tree.map(lambda *values: np.sum(values, axis=0, dtype=float), *sums)
    return {name: float(mean) for name, mean in total.means().items()}


@partial(jax.jit, static_argnums=3)
def _batch_sums(objective: Objective, model: Model, batch: Batch, accumulate: int) -> LossSums:
    def sums_of(microbatch: Microbatches) -> LossSums:
        return objective.sums(model, microbatch.batch, microbatch.row_mask, key=None)

    def total(*stacked: jax.Array) -> jax.Array:
        return model.layout.constrain(jnp.concatenate(stacked).sum(axis=0))

    groups = objective.microbatches(model, batch, accumulate)
    return jax.tree.map(total, *(jax.lax.map(sums_of, group) for group in groups))


def _one_epoch(data: Dataset, progress: bool) -> Iterator[Batch]:
    with progress_bar("Evaluating", data.steps_per_epoch, progress, " batches") as bar:
        for step in range(data.steps_per_epoch):
            yield data.batch(step)
            bar.update()
