"""What a step minimizes: the head's own loss or a user's, as sums that microbatches add up."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.dropout import Key
from jaxmodels.modeling.tasks import Batch, task_of
from jaxmodels.sharding.hosts import to_host
from jaxmodels.training.batches import (
    Microbatches,
    check_batch,
    microbatches,
    unfilled_microbatches,
)
from jaxmodels.training.losses import default_reference, dpo_loss
from jaxmodels.training.trainable import join_trainable

_RESERVED = ("loss", "grad_norm", "finite", "step")
_IS_REAL = "is a real row"  # an entry of a microbatch that no loss function sees


class Sums(NamedTuple):
    """Each term of the loss is divided by its own weight, and the metrics by all the weights."""

    terms: jax.Array
    weights: jax.Array
    metrics: dict[str, jax.Array]

    def means(self) -> dict[str, jax.Array]:
        means = {name: x / nonzero(self.weights.sum()) for name, x in self.metrics.items()}
        return {"loss": (self.terms / nonzero(self.weights)).sum()} | means


class HeadLoss(struct.PyTreeNode):
    """The loss that transformers computes for the model's class."""

    def check(self, model: Any, batch: Batch) -> dict[str, Any]:
        return check_batch(model, batch)

    def parts(self, model: Any, batch: Batch, count: int) -> list[Microbatches]:
        return [microbatches(batch, model.layout, count)]

    def known_weights(self, model: Any, batch: Batch) -> jax.Array | None:
        """Those of a whole batch, if they can be told before it is run."""
        return task_of(model).counts(batch)

    def sums(self, model: Any, part: Batch, key: Key) -> Sums:
        terms = task_of(model).terms(model, part, key)
        correct = [term.correct for term in terms if term.correct is not None]
        metrics = {"accuracy": jnp.array(correct).sum()} if len(correct) == len(terms) else {}
        return Sums(jnp.stack([term.loss for term in terms]), task_of(model).counts(part), metrics)


class OwnLoss(HeadLoss):
    """A user's function. Models and arrays that `partial` binds to it aren't compiled in."""

    function: Callable = struct.field(pytree_node=False)
    # The leaves of those bound arguments. Each is None in one of the two.
    structure: Any = struct.field(pytree_node=False)
    settings: tuple = struct.field(pytree_node=False)
    arrays: tuple
    # The trainable arrays as training began, where the model without LoRA isn't that model.
    start: dict[str, jax.Array] | None = None

    def check(self, model: Any, batch: Batch) -> dict[str, Any]:
        if not (hasattr(batch, "keys") and "input_ids" in batch):
            raise JaxModelsError("A batch must be a dict with input_ids, whatever else it has.")
        given = {n: x if isinstance(x, jax.Array) else np.asarray(x) for n, x in batch.items()}
        inputs = {n: x for n, x in model.check_batch(given).items() if x is not None}
        rows = len(inputs["input_ids"])
        for name, x in given.items():
            if name not in inputs and (x.shape[:1] != (rows,) or x.dtype.kind in "OSU"):
                raise JaxModelsError(f"{name} must be numbers, with a first axis of {rows} rows.")
        batch = given | inputs
        return _without_blank_rows(batch) if may_compare_rows(self.function) else batch

    def parts(self, model: Any, batch: Batch, count: int) -> list[Microbatches]:
        batch = {**batch, _IS_REAL: _real_rows(batch)}
        if may_compare_rows(self.function):
            return unfilled_microbatches(batch, model.layout, count)
        return super().parts(model, batch, count)

    def known_weights(self, model: Any, batch: Batch) -> None:
        return None

    def sums(self, model: Any, part: Batch, key: Key) -> Sums:
        pairs, batch = zip(self.settings, self.arrays, strict=True), dict(part)
        args, keywords = self.structure.unflatten([s if x is None else x for s, x in pairs])
        is_real = batch.pop(_IS_REAL)
        with default_reference(None if self.start is None else join_trainable(self.start, model)):
            result = self.function(*args, model, batch, key, **keywords)
        losses, weights, metrics = _unpacked(result, len(is_real))
        weights = jax.lax.stop_gradient(weights.astype(jnp.float32))
        weights *= is_real.reshape(-1, *[1] * (weights.ndim - 1))

        def total(x: jax.Array) -> jax.Array:
            return jnp.where(weights != 0, x * weights, 0).sum()

        return Sums(total(losses)[None], weights.sum()[None], jax.tree.map(total, metrics))


HEAD_LOSS = HeadLoss()


def objective(loss: Callable | None) -> HeadLoss:
    if loss is None:
        return HEAD_LOSS
    if not callable(loss):
        raise JaxModelsError(f"loss must be a function of (model, batch, key), not {loss!r:.60}.")
    bound = loss if isinstance(loss, partial) else partial(loss)
    leaves, structure = jax.tree.flatten((bound.args, bound.keywords))
    arrays = tuple(x if isinstance(x, jax.Array | np.ndarray) else None for x in leaves)
    settings = tuple(s if x is None else None for s, x in zip(leaves, arrays, strict=True))
    return OwnLoss(bound.func, structure, settings, arrays)


def may_compare_rows(loss: Callable | None) -> bool:
    """A user's loss may, as one with in-batch negatives does. So it must never see a filler row."""
    function = loss.func if isinstance(loss, partial) else loss
    return function is not None and function is not dpo_loss


def mean_metrics(
    model: Any, batches: Iterable[Batch], accumulate: int, loss: Callable | HeadLoss | None = None
) -> dict[str, float]:
    """The loss over all the batches, without dropout, with the accuracy or the loss's metrics."""
    goal = loss if isinstance(loss, HeadLoss) else objective(loss)
    sums = [jax.device_get(_batch_sums(model, goal, batch, accumulate)) for batch in batches]
    total = jax.tree.map(lambda *each: np.sum(each, axis=0, dtype=float), *sums)
    return {name: float(value) for name, value in total.means().items()}


def nonzero(weights: Any) -> Any:
    return weights + (weights == 0)


@partial(jax.jit, static_argnums=3)
def _batch_sums(model: Any, goal: HeadLoss, batch: Batch, accumulate: int) -> Sums:
    sums = [
        jax.lax.map(lambda part: goal.sums(model, part, None), group)
        for group in goal.parts(model, batch, accumulate)
    ]
    return jax.tree.map(lambda *x: model.layout.constrain(jnp.concatenate(x).sum(axis=0)), *sums)


def _real_rows(batch: Batch) -> jax.Array | np.ndarray:
    """A blank row has no token in its mask, or if packed no position."""
    shape, marks = batch["input_ids"].shape, batch.get("attention_mask", batch.get("position_ids"))
    if marks is None or marks.ndim != 2 or shape[1] == 1:
        return np.ones(shape[0], bool)
    return marks.any(axis=1) & np.ones(shape[0], bool)


def _without_blank_rows(batch: dict[str, Any]) -> dict[str, Any]:
    """Within a user's jit the shapes are fixed, and such rows only get no weight."""
    if any(isinstance(x, jax.core.Tracer) for x in batch.values()):
        return batch
    marks = {name: batch[name] for name in batch.keys() & {"attention_mask", "position_ids"}}
    is_real = _real_rows(batch | to_host(marks))
    if is_real.all() or not is_real.any():
        return batch
    return {
        name: np.broadcast_to(x, (len(is_real), *x.shape[1:]))[is_real]
        for name, x in to_host(batch).items()
    }


def _unpacked(result: Any, rows: int) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    if isinstance(result, tuple) and len(result) in (2, 3):
        losses, weights = result[:2]
        metrics: Any = result[2] if len(result) == 3 else {}
        shapes = {jnp.shape(x) for x in jax.tree.leaves((losses, weights, metrics))}
        if isinstance(metrics, dict) and len(shapes) == 1 and shapes.pop()[:1] == (rows,):
            if taken := [name for name in metrics if name in _RESERVED]:
                raise JaxModelsError(f"A loss's metric can't be called {taken[0]!r}.")
            return losses, jnp.asarray(weights), metrics
    raise JaxModelsError(
        "A loss must return (losses, weights), or those and a dict of metrics: arrays of one "
        "shape, with a value for each row or each token. Leave the mean to the step, which takes "
        "it over all devices and microbatches."
    )
