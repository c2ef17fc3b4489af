"""Whether a subclass's own `__call__` changes the result.

Generation and the loss never hold all the logits, so they use a model's parts and not its call.
A subclass may wrap the call, to log or to add an output, but they would miss any other change.
"""

from collections.abc import Callable
from contextlib import suppress

import jax
import numpy as np

from jaxmodels.layers.user_code import is_ours
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.outputs import Output

_IDS = np.zeros((1, 2), np.int32)
_MASK = {"attention_mask": np.array([[0, 1]])}
_ARGUMENTS: list[dict[str, np.ndarray]] = [{}, _MASK, _MASK | {"position_ids": _IDS}]


def overrides_its_call(model: Model) -> bool:
    """Whether its call compiles to other logits than the call that it inherits from us."""
    call = type(model).__call__
    inherited = next(filter(is_ours, type(model).__mro__)).__call__
    if call is inherited:
        return False
    agreements = []
    for arguments in _ARGUMENTS:
        with suppress(Exception):  # it may need other arguments, or values that aren't traced
            programs = {_program(function, model, arguments) for function in (call, inherited)}
            agreements.append(len(programs) == 1)
    return not (agreements and all(agreements))


def _program(call: Callable[..., object], model: Model, arguments: dict[str, np.ndarray]) -> str:
    """The code that computes its logits, without whatever else the call returns."""

    def logits(model: Model) -> jax.Array:
        returned = call(model, _IDS, **arguments)
        results = jax.tree.leaves(returned, is_leaf=lambda node: isinstance(node, Output))
        output = next((result for result in results if isinstance(result, Output)), None)
        if output is None:
            return results[0]
        choices = output.logits, output.prediction_logits, output.last_hidden_state
        return next(array for array in choices if array is not None)

    def logits_and_weights(model: Model) -> tuple[jax.Array, list[jax.Array]]:
        # Using every weight keeps each in its place among the arguments, as dead code is dropped.
        return logits(model), [-weight for weight in jax.tree.leaves(model)]

    abstract = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), model)
    return jax.jit(logits_and_weights).trace(abstract).lower(lowering_platforms=("cpu",)).as_text()
