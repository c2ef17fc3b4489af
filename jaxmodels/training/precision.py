"""The copy of a model that training computes with."""

from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.base import float_dtype
from jaxmodels.sharding.parameters import copied


def configured(model: Any, dtype: DTypeLike | None, rematerialize: bool) -> Any:
    wanted = model.dtype if dtype is None else float_dtype(dtype)
    refuse_float16(wanted.name, getattr(model.config, "vision_dtype", None))
    copy = copied(model)
    for _, node in nnx.iter_graph(copy):
        for name, value in [("rematerialize", rematerialize), ("dtype", wanted)]:
            if isinstance(node, nnx.Module) and name in vars(node):
                setattr(node, name, value)
    return copy


def refuse_float16(*dtypes: str | None) -> None:
    if "float16" in dtypes:
        raise JaxModelsError("In float16, small gradients vanish. Train in bfloat16 or float32.")
