"""Checking a batch, and cutting it into the microbatches whose gradients are accumulated."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.models.bert import heads
from jaxmodels.models.checks import as_array, check_encoder_inputs, check_inputs
from jaxmodels.models.magma.inputs import check_marked_ids
from jaxmodels.sharding.layout import Layout
from jaxmodels.training.objectives import Batch, objective_of


def check_batch(model: Any, batch: Batch) -> dict[str, Any]:
    """The batch as arrays. Shapes are always checked, and values where they are on the host."""
    objective = objective_of(model)
    needed, names = ["input_ids", *objective.labels], list(batch) if hasattr(batch, "keys") else []
    problems = [f"{name} is missing" for name in needed if name not in names]
    known = [*needed, *objective.inputs]
    if problems := problems + [unknown("the key", n, known) for n in names if n not in known]:
        raise JaxModelsError(f"This isn't a batch for a {type(model).__name__}:", problems)

    given = batch["input_ids"], batch.get("attention_mask"), batch.get("position_ids")
    if model.config.is_causal:
        inputs = check_inputs(model.config, *given)
    else:
        types = batch.get("token_type_ids")
        inputs = check_encoder_inputs(model.config, *given, None, types, None)
    arrays = {"input_ids": inputs.tokens}
    arrays |= {n: getattr(inputs, n) for n in names if n in objective.inputs and hasattr(inputs, n)}
    if "pixel_values" in names:
        _, arrays["pixel_values"] = check_marked_ids(
            model.config, given[0], batch["pixel_values"], None
        )
    for name in objective.labels:
        arrays[name] = _check_labels(model, name, batch[name], *inputs.tokens.shape)
    return {name: array for name, array in arrays.items() if array is not None}


def _check_labels(model: Any, name: str, labels: Any, rows: int, seq: int) -> Any:
    classes = len(getattr(model.config, "labels", ()))
    if name != "labels":
        shape, count = [rows], 2 if name == "next_sentence_label" else seq
    elif isinstance(model, heads.BertForSequenceClassification):
        shape, count = [rows], classes
        if classes == 1 or np.ndim(labels) == 2:  # regression, or several labels for each row
            wanted = shape if np.ndim(labels) == 1 else [rows, classes]
            return as_array(name, labels, *wanted).astype(np.float32)
    else:
        tags = isinstance(model, heads.BertForTokenClassification)
        shape, count = [rows, seq], classes if tags else model.config.vocab_size
    labels = as_array(name, labels, *shape, whole=True)
    if (
        isinstance(labels, np.ndarray)
        and ((labels >= count) | (labels < 0) & (labels != IGNORED)).any()
    ):
        raise JaxModelsError(f"{name} must be from 0 to {count - 1}, or {IGNORED} to be ignored.")
    return labels


def nothing_for(name: str, dtype: Any) -> float:
    """What pads this entry of a batch."""
    if "label" in name or name.endswith("_positions"):
        return np.nan if jnp.issubdtype(dtype, jnp.floating) else IGNORED
    return 0


def microbatches(
    batch: Mapping[str, jax.Array], layout: Layout, count: int
) -> dict[str, jax.Array]:
    """With a first axis of `count`, and rows of nothing added so that each divides over dp."""
    rows = len(batch["input_ids"])
    extra = -rows % (count * layout.shards("batch"))

    def cut(name: str, x: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, (rows, *x.shape[1:]))
        x = jnp.concatenate(
            [x, jnp.full((extra, *x.shape[1:]), nothing_for(name, x.dtype), x.dtype)]
        )
        # Dealt out like cards, so that rows stay on the devices that they came on.
        return layout.constrain(x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), None, "batch")

    return {name: cut(name, x) for name, x in batch.items()}
