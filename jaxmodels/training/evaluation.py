"""`jm.evaluate`: a model's loss on rows, with its perplexity or its head's accuracy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxmodels.data.dataset import Dataset, encode_rows, has_binary_labels
from jaxmodels.data.rows import Rows, Source
from jaxmodels.errors import JaxModelsError
from jaxmodels.lora.adapt import lora_layers
from jaxmodels.modeling.base import Model, require_model, require_weights
from jaxmodels.modeling.tasks import predicts_next_token
from jaxmodels.progress import progress_bar
from jaxmodels.training.losses import dpo_loss
from jaxmodels.training.objective import may_compare_rows, mean_metrics
from jaxmodels.training.settings import Settings


def evaluate(
    model: Any,
    tokenizer: Any,
    rows: Source | Rows,
    *,
    batch_size: int = 8,
    max_length: int | None = None,
    packing: bool = False,
    loss: Callable | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """Measure `model` on the labels that `jm.finetune` would train it on, without dropout.

    Args:
        model: With the head that the rows need, or a function that loads one, as in `jm.finetune`.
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
    options = {"batch_size": batch_size, "max_length": max_length, "packing": packing, "loss": loss}
    settings, (outline, load) = Settings.of(options, "all"), outline_and_loader(model)
    tokens = encode_rows(outline, tokenizer, Rows.of(rows), settings.max_length)
    if not len(tokens):
        raise JaxModelsError("There are no rows to evaluate on.")
    if tokens.has_preferences and loss is None:
        if not lora_layers(outline):
            raise JaxModelsError(
                "Preferences are measured against the model before training. Evaluate a LoRA "
                "adapter, or pass loss=functools.partial(jm.dpo_loss, reference=that_model)."
            )
        loss = dpo_loss
    with jax.set_mesh(None), explaining_memory("Lower the batch size or the maximum length"):
        data = Dataset(
            tokens,
            outline,
            tokenizer,
            settings.batch_size,
            packing=settings.packing,
            filler=not may_compare_rows(loss),
            binary_labels=loss is None and has_binary_labels(outline, tokens),
        )
        found = mean_metrics(load(), _batches(data, progress), 1, loss)
    if loss is None and predicts_next_token(outline):
        with np.errstate(over="ignore"):
            found["perplexity"] = float(np.exp(found["loss"]))
    return found


def outline_and_loader(model: Any) -> tuple[Any, Callable[[], Any]]:
    """A model that rows can be checked against, and a function for the one with weights."""
    if callable(model) and not isinstance(model, Model):
        require_model(outline := model(abstract=True))
        return outline, lambda: model(abstract=False)
    require_weights(model)
    return model, lambda: model


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn running out of memory, on the host or on a device, into advice."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        text = str(error).lower()
        if isinstance(error, MemoryError) or "resource_exhausted" in text or "of memory" in text:
            raise JaxModelsError(
                f"Out of memory. {advice}. `jaxmodels plan` shows what fits."
            ) from error
        raise


def _batches(data: Dataset, progress: bool) -> Iterator[dict[str, np.ndarray]]:
    with progress_bar("Evaluating", data.steps_per_epoch, progress, " batches") as bar:
        for step in range(data.steps_per_epoch):
            yield data.batch(step)
            bar.update()
