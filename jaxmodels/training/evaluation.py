"""A model's loss and accuracy on held-out batches."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.models.tasks import Batch, task_of
from jaxmodels.training.batches import microbatches
from jaxmodels.training.state import pin_shardings


def evaluate(model: Any, batches: Iterable[Batch], accumulate: int) -> dict[str, float]:
    """The loss over all labels without dropout, and the accuracy if the labels are classes."""
    sums = [jax.device_get(_sums(model, batch, accumulate)) for batch in batches]
    terms, counts = jax.tree.map(lambda *each: np.sum(each, axis=0, dtype=float), *sums)
    found = {"loss": float(np.sum([term.loss for term in terms] / np.maximum(counts, 1)))}
    if terms[0].correct is not None:
        found["accuracy"] = float(sum(term.correct for term in terms) / max(counts.sum(), 1))
    return found


@partial(jax.jit, static_argnums=2)
def _sums(model: Any, batch: Batch, accumulate: int) -> Any:
    parts = microbatches(batch, model.layout, accumulate)
    terms = jax.lax.map(lambda part: task_of(model).terms(model, part, None), parts)
    return pin_shardings(model, (jax.tree.map(jnp.sum, terms), task_of(model).counts(batch)))
