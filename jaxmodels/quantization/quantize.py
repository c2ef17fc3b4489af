"""Which of a model's weights are quantized, and to how many bits."""

from collections.abc import Collection
from typing import Any, TypeVar

from flax import nnx

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Role, find_nodes, map_nodes, with_value

T = TypeVar("T")
_BITS = {"int8": 8, "int4": 4}


def quantized(
    model: T, kind: Any, layout: Layout, projections: Collection[str], head: nnx.Param | None
) -> T:
    """The abstract `model`, ready to take `projections` and its embedding matrices as codes.

    `head`, the weight of its output head, keeps 8 bits: its errors go straight into the logits.
    """
    if kind not in list(_BITS):
        raise JaxModelsError(unknown("quantize", kind, _BITS))

    def convert(path: str, param: nnx.Param) -> nnx.Param:
        if path not in projections and param.declaration.role is not Role.EMBEDDING:
            return param
        bits = 8 if param is head else _BITS[kind]
        return with_value(param, Quantized.abstract(param, layout, bits))

    return map_nodes(convert, model, nnx.Variable)


def quantization_of(model: Any) -> str | None:
    bits = [value.bits for value in find_nodes(model, Quantized).values()]
    return f"int{min(bits)}" if bits else None


def require_unquantized(model: Any, action: str, advice: str) -> None:
    if quantization_of(model):
        raise JaxModelsError(f"A quantized model can't be {action}. {advice}")
