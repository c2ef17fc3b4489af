"""`jm.train_step`: the one update, for every model and every objective.

`train_step` checks its arguments on the host. `compiled_step` is the program: it sums the gradients
of the microbatches, and applies the optimizer if all is finite.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.exactness import exact_activations
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.checks import require_not_donated
from jaxmodels.modeling.tasks import Batch
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import named_params, with_zero_padding
from jaxmodels.training.microbatches import Microbatches
from jaxmodels.training.objectives.base import LossSums, Objective, as_divisor
from jaxmodels.training.optimizer import on_stored_arrays
from jaxmodels.training.state import TrainState, changing_part, pin_shardings
from jaxmodels.training.trainable import Weights, join_trainable

T = TypeVar("T")
Metrics = dict[str, jax.Array]


def train_step(
    state: TrainState, batch: Batch, *, accumulate: int = 1
) -> tuple[TrainState, dict[str, jax.Array]]:
    """Make one update. It is compiled, and it consumes `state`: go on with the one it returns.

    Args:
        state: From `jm.TrainState.create`, or from the last step.
        batch: What the model's class takes in transformers, such as `input_ids`,
            `attention_mask` and `labels`. A label of -100 is ignored. A language model's labels
            line up with its `input_ids`, and are shifted here. With a `loss` of your own, it has
            `input_ids` and whatever else that takes.
        accumulate: Take the batch in this many parts, to save memory. Each is a microbatch, which
            has its own dropout and balances its own experts' load. A `loss` is given one at a time.

    Returns:
        The next state, and the batch's `loss` (a mean over its labels), `grad_norm` (before any
        clipping) and `finite`. If that is false, no update was made. A `loss` may add its own.
    """
    if not isinstance(state, TrainState):
        raise JaxModelsError(f"Expected a jm.TrainState, not a {type(state).__name__}.")
    require_int("accumulate", accumulate, 1)
    is_traced = isinstance(state.step, jax.core.Tracer)
    if not is_traced and state.step.is_deleted():
        raise JaxModelsError("A step has consumed this state. Go on with the one that it returned.")
    require_not_donated("The frozen weights", jax.tree.leaves(state.frozen))
    require_not_donated("The weights that the loss uses", jax.tree.leaves(state.objective))
    batch = state.objective.check_batch(state.frozen, batch)

    # The caller's ambient mesh might clash with the model's.
    with nullcontext() if is_traced else jax.set_mesh(None), exact_activations():
        layout = state.frozen.layout
        batch = {name: _off_explicit_axes(array, layout) for name, array in batch.items()}
        next_state, metrics = compiled_step(*step_arguments(state, batch, accumulate))
    return next_state.replace(frozen=state.frozen, objective=state.objective), metrics


class StepArguments(NamedTuple):
    """The arguments of `compiled_step`.

    `state` is donated, so it has only what a step changes. The frozen weights and the objective
    go beside it, since they may share arrays with models that the caller still uses.
    """

    state: TrainState
    frozen: Model
    batch: Batch
    accumulate: int
    objective: Objective


def step_arguments(state: TrainState, batch: Batch, accumulate: int) -> StepArguments:
    return StepArguments(changing_part(state), state.frozen, batch, accumulate, state.objective)


@partial(jax.jit, donate_argnums=0, static_argnums=3)
def compiled_step(
    state: TrainState, frozen: Model, batch: Batch, accumulate: int, objective: Objective
) -> tuple[TrainState, Metrics]:
    """Returns `state` after the update, or as it was if the loss or a gradient isn't finite."""
    step_key = jax.random.fold_in(jax.random.key(state.seed), state.step)
    batch_loss = _BatchLoss(objective, frozen, batch, jax.random.split(step_key, accumulate))
    grads, sums = batch_loss.gradients(state.trainable)
    grads = pin_shardings(frozen, _with_zero_padding(frozen, grads))
    metrics = sums.means()

    def update(state: TrainState) -> TrainState:
        optimizer = on_stored_arrays(state.optimizer, state.trainable, frozen)
        # Optimizers that search along a line, such as L-BFGS, take these. Others ignore them.
        for_line_searches = {"value": metrics["loss"], "grad": grads, "value_fn": batch_loss.value}
        updates, opt_state = optimizer.update(
            grads, state.opt_state, state.trainable, **for_line_searches
        )
        trainable = _with_zero_padding(frozen, optax.apply_updates(state.trainable, updates))
        return state.replace(trainable=trainable, opt_state=opt_state, step=state.step + 1)

    grad_norm = optax.tree.norm(grads)
    finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(grad_norm)
    state = platform_of(frozen.layout).update_if(finite, update, state)
    return pin_shardings(frozen, (state, metrics | {"grad_norm": grad_norm, "finite": finite}))


class _BatchLoss:
    """The mean loss of one batch, as a function of the trainable weights."""

    def __init__(self, objective: Objective, frozen: Model, batch: Batch, keys: jax.Array) -> None:
        """The batch is split into one microbatch for each of `keys`."""
        self.objective = objective
        self.frozen = frozen
        self.keys = keys
        # Each group stacks the microbatches of one shape. There are two if the split is uneven.
        self.groups = objective.microbatches(frozen, batch, len(keys))
        # What the summed loss is divided by, such as the count of labels, if that is known now.
        self.known_weights = objective.known_weights(frozen, batch)

    def value(self, trainable: Weights) -> jax.Array:
        # A line search differentiates this, which a loop that skips some wouldn't allow.
        of_microbatch = partial(self._of_microbatch, trainable)
        _, sums = self._sum_over_microbatches(of_microbatch, skip_blank=False)
        return sums.means()["loss"]

    def gradients(self, trainable: Weights) -> tuple[Weights, LossSums]:
        gradients_of = jax.grad(self._of_microbatch, has_aux=True)
        grads, sums = self._sum_over_microbatches(
            partial(gradients_of, trainable), skip_blank=self.objective.skips_blank_microbatches
        )
        if self.known_weights is None:  # so these are the gradients of a sum, and not yet a mean
            grads = optax.tree.scale(1 / as_divisor(sums.weights.sum()), grads)
        return grads, sums

    def _of_microbatch(
        self, trainable: Weights, microbatch: Microbatches, key: jax.Array
    ) -> tuple[jax.Array, LossSums]:
        """This microbatch's part of the batch's mean, or its plain sum without `known_weights`."""
        model = join_trainable(trainable, self.frozen)
        sums = self.objective.sums(model, microbatch.batch, microbatch.row_mask, key)
        if self.known_weights is None:
            return sums.losses.sum(), sums
        return (sums.losses / as_divisor(self.known_weights)).sum(), sums

    def _sum_over_microbatches(
        self, function: Callable[[Microbatches, jax.Array], T], *, skip_blank: bool
    ) -> T:
        """The sum of `function(microbatch, key)`, by one loop for each group."""
        first_microbatch = jax.tree.map(lambda stacked: stacked[0], self.groups[0])
        if sum(len(group.row_mask) for group in self.groups) == 1:
            return function(first_microbatch, self.keys[0])

        def add(total: T, microbatch_and_key: tuple[Microbatches, jax.Array]) -> tuple[T, None]:
            total = optax.tree.add(total, function(*microbatch_and_key))
            return pin_shardings(self.frozen, total), None

        total = optax.tree.zeros_like(jax.eval_shape(function, first_microbatch, self.keys[0]))
        start = 0
        for group in self.groups:
            end = start + len(group.row_mask)
            scan = _scan_until_blank if skip_blank else jax.lax.scan
            total, _ = scan(add, total, (group, self.keys[start:end]))
            start = end
        return total


def _scan_until_blank(
    step: Callable[[T, tuple[Microbatches, jax.Array]], tuple[T, None]],
    total: T,
    stacked: tuple[Microbatches, jax.Array],
) -> tuple[T, None]:
    """`jax.lax.scan` over microbatches and their keys, up to the last that has a real row."""
    has_rows = stacked[0].row_mask.any(axis=1)
    count = jnp.max(has_rows * jnp.arange(1, len(has_rows) + 1))

    def take(index: jax.Array, total: T) -> T:
        return step(total, jax.tree.map(lambda array: array[index], stacked))[0]

    return jax.lax.fori_loop(0, count, take, total), None


def _with_zero_padding(frozen: Model, weights: Weights) -> Weights:
    """Zero the padding that makes a weight divide among devices.

    A saved model doesn't have that padding, so it must not learn, nor count in a norm.
    """
    params = named_params(frozen)
    return {
        path: with_zero_padding(array, params[path].declaration, frozen.layout)
        for path, array in weights.items()
    }


def _off_explicit_axes(array: T, layout: Layout) -> T:
    """The step works with Auto axes, so an array that is sharded over Explicit ones is moved."""
    if isinstance(array, jax.Array) and jax.typeof(array).sharding.mesh.explicit_axes:
        return jax.device_put(array, layout.fitting(array.shape, "batch"))
    return array
