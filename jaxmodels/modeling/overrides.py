"""Refusing a subclass whose call computes something other than the parts that it is made of.

Generation and the serialized loss never hold all the logits, so they can't go through a model's
call. They would silently miss what an override adds.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.head import Head
from jaxmodels.modeling.outputs import Output
from jaxmodels.sharding.parameters import copied

_COMPOSERS = ("__call__", "forward")  # the methods that only put the parts together


def require_no_override(model: Any) -> None:
    name = type(model).__name__
    if type(model.head) is not Head or not hasattr(model.head.table, "attend"):
        raise JaxModelsError(
            f"{name}'s head isn't one that generation and the loss can take apart. Make lm_head a "
            "jm.Embedding, and return super().head.replace(scale=..., softcap=...) from `head`."
        )
    if overrides_its_call(model):
        raise JaxModelsError(
            f"{name} overrides its call, and generation, training and scoring would miss the "
            "change. To scale or cap logits, return super().head.replace(scale=..., softcap=...) "
            "from the property `head`. Put other changes in the decoder or its blocks."
        )


def overrides_its_call(model: Any) -> bool:
    """An override that leaves the logits alone, to log or to add an output, doesn't count."""
    cls: Any = type(model)
    if (without := _without_overrides(cls)) is None:
        return False
    plain = copied(model)
    object.__setattr__(plain, "__class__", without)
    ids, agreements = np.zeros((1, 2), np.int32), []
    mask, positions = {"attention_mask": np.array([[0, 1]])}, {"position_ids": ids}
    for arguments in ({}, mask, mask | positions):
        with suppress(Exception):  # it may need other arguments, or values that aren't traced
            agreements.append(_program(model, ids, arguments) == _program(plain, ids, arguments))
    return not (agreements and all(agreements))


def is_ours(definition: Callable) -> bool:
    """Whether a class or a function is defined in this package."""
    return str(definition.__module__).partition(".")[0] == "jaxmodels"


@cache
def _without_overrides(cls: type) -> type | None:
    base = next(filter(is_ours, cls.__mro__))
    methods = {name: getattr(base, name) for name in _COMPOSERS if hasattr(base, name)}
    if all(getattr(cls, name) is method for name, method in methods.items()):
        return None
    return type(cls)(cls.__name__, (cls,), methods)


def _program(model: Any, ids: np.ndarray, arguments: dict[str, np.ndarray]) -> str:
    """The code that computes its logits, without whatever else the call returns."""

    def logits(model: Any) -> jax.Array:
        results = jax.tree.leaves(model(ids, **arguments), is_leaf=lambda x: isinstance(x, Output))
        if not (outputs := [each for each in results if isinstance(each, Output)]):
            return results[0]
        found = outputs[0].logits, outputs[0].prediction_logits, outputs[0].last_hidden_state
        return next(each for each in found if each is not None)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model)
    # Using every weight keeps each in its place among the arguments, while dead code is dropped.
    traced = jax.jit(lambda m: (logits(m), [-x for x in jax.tree.leaves(m)])).trace(shapes)
    return traced.lower(lowering_platforms=("cpu",)).as_text()
