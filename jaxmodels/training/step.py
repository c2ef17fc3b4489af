"""`jm.train_step`: the one update, for every model."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.checks import require_not_donated
from jaxmodels.modeling.tasks import Batch
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import named_params, with_zero_padding
from jaxmodels.training.objective import HEAD_LOSS, HeadLoss, OwnLoss, Sums, nonzero
from jaxmodels.training.optimizer import on_stored_arrays
from jaxmodels.training.state import TrainState, changing, pin_shardings
from jaxmodels.training.trainable import join_trainable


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
    require_not_donated("The weights that the loss uses", jax.tree.leaves(state.loss))
    batch = state.loss.check(state.frozen, batch)
    with nullcontext() if is_traced else jax.set_mesh(None):  # it might clash with the model's
        batch = {name: _off_explicit_axes(x, state.frozen.layout) for name, x in batch.items()}
        # What doesn't change goes in apart, since it is shared with the caller's models.
        next_state, metrics = _step(changing(state), state.frozen, batch, accumulate, state.loss)
    return next_state.replace(frozen=state.frozen, loss=state.loss), metrics


def _off_explicit_axes(x: Any, layout: Layout) -> Any:
    explicit = isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes
    return jax.device_put(x, layout.fitting(x.shape, "batch")) if explicit else x


def _zero_padding(frozen: Model, arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """No file has the padding, so it mustn't learn, nor count in a norm."""
    params = named_params(frozen)
    return {
        path: with_zero_padding(array, params[path].declaration, frozen.layout)
        for path, array in arrays.items()
    }


@partial(jax.jit, donate_argnums=0, static_argnums=3)
def _step(
    state: TrainState, frozen: Any, batch: Batch, accumulate: int, goal: HeadLoss = HEAD_LOSS
) -> tuple[TrainState, dict]:
    keys = jax.random.split(jax.random.fold_in(jax.random.key(state.seed), state.step), accumulate)
    groups, known = goal.parts(frozen, batch, accumulate), goal.known_weights(frozen, batch)

    def part_of_loss(trainable: dict, part: Batch, key: jax.Array) -> tuple[jax.Array, Sums]:
        sums = goal.sums(join_trainable(trainable, frozen), part, key)
        return (sums.terms if known is None else sums.terms / nonzero(known)).sum(), sums

    def total(function: Any, trainable: dict) -> Any:
        first = {name: x[0] for name, x in groups[0].items()}
        if accumulate == 1:
            return function(trainable, first, keys[0])

        def add(sums: Any, part_and_key: tuple[Batch, jax.Array]) -> tuple[Any, None]:
            more = function(trainable, *part_and_key)
            return pin_shardings(frozen, optax.tree.add(sums, more)), None

        sums, done = optax.tree.zeros_like(jax.eval_shape(function, trainable, first, keys[0])), 0
        for group in groups:
            count = len(group["input_ids"])
            sums, _ = jax.lax.scan(add, sums, (group, keys[done : done + count]))
            done += count
        return sums

    def loss_at(trainable: dict) -> jax.Array:
        return total(part_of_loss, trainable)[1].means()["loss"]

    grads, sums = total(jax.grad(part_of_loss, has_aux=True), state.trainable)
    if known is None:
        grads = optax.tree.scale(1 / nonzero(sums.weights.sum()), grads)
    grads, metrics = pin_shardings(frozen, _zero_padding(frozen, grads)), sums.means()
    loss = metrics["loss"]
    for_line_searches = {"value": loss, "grad": grads, "value_fn": loss_at}

    def update(state: TrainState) -> TrainState:
        updates, opt_state = on_stored_arrays(state.optimizer, state.trainable, frozen).update(
            grads, state.opt_state, state.trainable, **for_line_searches
        )
        trainable = _zero_padding(frozen, optax.apply_updates(state.trainable, updates))
        return state.replace(trainable=trainable, opt_state=opt_state, step=state.step + 1)

    norm = optax.tree.norm(grads)
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    kept = platform_of(frozen.layout).update_if(finite, update, state)
    own = metrics if isinstance(goal, OwnLoss) else {"loss": loss}
    return pin_shardings(frozen, (kept, own | {"grad_norm": norm, "finite": finite}))
