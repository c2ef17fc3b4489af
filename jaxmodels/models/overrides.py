"""Refusing a subclass whose call computes something other than the parts that it is made of.

Generation and the serialized loss never hold all the logits, so they can't go through a model's
call. They would silently miss what an override adds.
"""

from functools import cache
from typing import Any

import jax
import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.head import Head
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
    """An override that traces to the same program, such as one that only logs, doesn't count."""
    cls: Any = type(model)
    if (without := _without_overrides(cls)) is None:
        return False
    plain = copied(model)
    object.__setattr__(plain, "__class__", without)
    try:
        return _program(model) != _program(plain)
    except TypeError:  # it takes other arguments
        return True


def is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "jaxmodels"


@cache
def _without_overrides(cls: type) -> type | None:
    base = next(filter(is_ours, cls.__mro__))
    methods = {name: getattr(base, name) for name in _COMPOSERS if hasattr(base, name)}
    if all(getattr(cls, name) is method for name, method in methods.items()):
        return None
    return type(cls)(cls.__name__, (cls,), methods)


def _program(model: Any) -> str:
    return str(jax.make_jaxpr(lambda model, ids: model(ids))(model, np.zeros((1, 2), np.int32)))
