"""Which of a model's weights are quantized, and to how many bits."""

import re
from typing import Any

from flax import nnx

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.models.base import M
from jaxmodels.sharding.parameters import find_nodes, map_nodes, with_value
from jaxmodels.sharding.quantized import Quantized

_BITS = {"int8": 8, "int4": 4}


def quantized(model: M, kind: Any) -> M:
    """The abstract `model`, ready to take the blocks' projections and its tables as codes."""
    if kind not in list(_BITS):
        raise JaxModelsError(unknown("quantize", kind, _BITS))
    if model.rules.embed is not None:
        raise JaxModelsError("Quantized weights can't be fully sharded. Split them with tp.")
    head = model.head.table.weight if hasattr(model, "head") else None

    def convert(path: str, param: nnx.Param) -> nnx.Param:
        is_table = param.axes == ("vocab", "embed")
        if not (is_table or re.search(r"\blayers\..*_proj\.weight$", path)):
            return param
        bits = 8 if param is head else _BITS[kind]  # its errors go straight into the logits
        return with_value(param, Quantized.abstract(param, model.layout, bits))

    return map_nodes(convert, model, nnx.Variable)


def quantization_of(model: Any) -> str | None:
    bits = [value.bits for value in find_nodes(model, Quantized).values()]
    return f"int{min(bits)}" if bits else None


def require_unquantized(model: Any, action: str, advice: str) -> None:
    if quantization_of(model):
        raise JaxModelsError(f"A quantized model can't be {action}. {advice}")
