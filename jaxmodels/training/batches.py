"""Checking a batch, and cutting it into the microbatches whose gradients are accumulated."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.tasks import Batch, task_of
from jaxmodels.sharding.layout import Layout, pad_to

Microbatches = dict[str, jax.Array]  # of one shape, along a first axis


def check_batch(model: Any, batch: Batch) -> dict[str, Any]:
    """The batch as arrays. Shapes are always checked, and values where they are on the host."""
    task = task_of(model)
    needed, names = ["input_ids", *task.labels], list(batch) if hasattr(batch, "keys") else []
    problems = [f"{name} is missing" for name in needed if name not in names]
    known = [*needed, *model.input_names]
    if problems := problems + [unknown("the key", n, known) for n in names if n not in known]:
        raise JaxModelsError(f"This isn't a batch for a {type(model).__name__}:", problems)

    arrays = model.check_batch(batch)
    for name in task.labels:
        arrays[name] = task.check_labels(model, name, batch[name], *arrays["input_ids"].shape)
    is_plain = arrays.get("attention_mask") is None and arrays.get("position_ids") is None
    if is_plain and model.config.load_balancing_weight:  # to tell its rows from any that are added
        arrays["attention_mask"] = np.ones(arrays["input_ids"].shape, bool)
    return {name: array for name, array in arrays.items() if array is not None}


def padding_value(name: str, dtype: Any) -> float:
    """What pads this entry of a batch."""
    if "label" in name or name.endswith("_positions"):
        return np.nan if jnp.issubdtype(dtype, jnp.floating) else IGNORED
    return 0


def microbatches(batch: Mapping[str, jax.Array], layout: Layout, count: int) -> Microbatches:
    """`count` of them, with rows of nothing added so that each divides over dp."""
    rows = len(batch["input_ids"])
    extra = -rows % (count * layout.shards("batch"))

    def cut(name: str, x: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, (rows, *x.shape[1:]))
        x = jnp.concatenate(
            [x, jnp.full((extra, *x.shape[1:]), padding_value(name, x.dtype), x.dtype)]
        )
        return layout.constrain(_dealt(x, count), None, "batch")

    return {name: cut(name, x) for name, x in batch.items()}


def unfilled_microbatches(
    batch: Mapping[str, jax.Array], layout: Layout, count: int
) -> list[Microbatches]:
    """Up to `count` of them with no row added: any that have one row more, and then the rest."""
    rows = len(batch["input_ids"])
    size, longer = divmod(rows, count)

    def cut(x: jax.Array, which: slice, length: int) -> jax.Array:
        whole = pad_to(jnp.broadcast_to(x, (rows, *x.shape[1:])), [rows + -rows % count])
        return layout.constrain(_dealt(whole, count)[which, :length], None, "batch")

    groups = [(slice(0, longer), size + 1), (slice(longer, count), size)]
    return [
        {name: cut(x, which, length) for name, x in batch.items()}
        for which, length in groups
        if length and which.start < which.stop
    ]


def _dealt(x: jax.Array, count: int) -> jax.Array:
    """Rows are dealt out like cards, so that they stay on the devices that they came on."""
    return x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)
