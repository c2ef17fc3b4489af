"""Which of a model's weights are quantized, and how.

Loading asks `schemes_for` what `quantize=` means for a model, makes room for the codes with
`quantized`, and rounds the checkpoint's tensors with `quantized_tensors`.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from flax import nnx

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.quantization.format import Quantized
from jaxmodels.quantization.rounding import INT4, INT8, rounded
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.tensor import QuantizedTensor
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Role, map_nodes, named_params, with_value
from jaxmodels.sharding.tensors import Tensor, named_parts, parts_by_module

M = TypeVar("M", bound=nnx.Module)
Schemes = Mapping[str, Scheme]  # by the paths of tensors, which no mesh changes


class _Recipe(NamedTuple):
    """What one value of `quantize` does."""

    projections: Scheme
    embedding: Scheme


# A head always has this, since its errors go straight into the logits.
INT8_TABLE = replace(INT8, repeatable=True)
KINDS = {
    "int8": _Recipe(projections=INT8, embedding=INT8_TABLE),
    "int4": _Recipe(projections=replace(INT4, gains=True), embedding=replace(INT4, gains=True)),
    "w4a16": _Recipe(projections=INT4, embedding=INT8_TABLE),
}


def schemes_for(
    model: nnx.Module, kind: object, projections: Collection[str], head: nnx.Param | None
) -> dict[str, Scheme]:
    """What `quantize=kind` makes of `projections`, the embedding matrices and the head's weight."""
    if not isinstance(kind, str) or kind not in KINDS:
        raise JaxModelsError(unknown("quantize", kind, KINDS))
    schemes: dict[str, Scheme] = {}
    for path, param in named_params(model).items():
        if path in projections:
            scheme = KINDS[kind].projections
        elif param.declaration.role is Role.EMBEDDING:
            scheme = INT8_TABLE if param is head else KINDS[kind].embedding
        else:
            continue
        schemes |= dict.fromkeys(named_parts(path, param), scheme)
    return schemes


def quantized(model: M, schemes: Schemes, layout: Layout) -> M:
    """The abstract `model`, ready to take codes in each parameter whose parts share a scheme."""

    def convert(path: str, param: nnx.Param) -> nnx.Param:
        scheme, *others = {schemes.get(name) for name in named_parts(path, param)}
        stacks_layers = param.declaration.stacks and param.axes[0] != "expert"
        if others and stacks_layers:
            raise JaxModelsError(
                f"{path} is quantized in different ways in different layers, so pp can't stack "
                "them. Load the model without pp."
            )
        if scheme is None or others:
            return param
        return with_value(param, Quantized.abstract(param, layout, scheme))

    return map_nodes(convert, model, nnx.Variable) if schemes else model


def quantized_tensors(
    model: nnx.Module, tensors: Mapping[str, Tensor], schemes: Schemes
) -> dict[str, Tensor]:
    """`tensors`, with the plain ones in `schemes` rounded as they are read.

    `model` is on no mesh, where all that any mesh fuses is fused. So no mesh changes a value.
    """
    result = dict(tensors)
    for path, param in named_params(model).items():
        for names in parts_by_module(path, param):
            if names[0] in schemes and not isinstance(tensors[names[0]], QuantizedTensor):
                fused = [tensors[name] for name in names]
                result |= zip(names, rounded(fused, schemes[names[0]], param.dtype), strict=True)
    return result


def schemes_in(tensors: Mapping[str, Tensor]) -> dict[str, Scheme]:
    """The scheme of each of these tensors that is quantized."""
    return {
        name: tensor.scheme
        for name, tensor in tensors.items()
        if isinstance(tensor, QuantizedTensor)
    }


def schemes_of(model: nnx.Module) -> dict[str, Scheme]:
    """The scheme of each of a model's tensors that is quantized."""
    schemes: dict[str, Scheme] = {}
    for path, param in named_params(model).items():
        value = param.get_value()
        if isinstance(value, Quantized):
            schemes |= dict.fromkeys(named_parts(path, param), value.scheme)
    return schemes


def quantization_of(model: nnx.Module) -> str | None:
    """The `quantize` that would make this model, if one would. Only ours round its embeddings."""
    schemes = schemes_of(model)
    return None if has_mixed_widths(schemes) else kind_of(schemes)


def kind_of(schemes: Schemes) -> str | None:
    """The `quantize` that these came from, at load or in an export."""
    found = set(schemes.values())
    # Four bits first, since an export may keep some of their projections in eight.
    return next((name for name in reversed(KINDS) if set(KINDS[name]) <= found), None)


def has_mixed_widths(schemes: Schemes) -> bool:
    """Whether an export has kept some projections of a four-bit model in eight."""
    return kind_of(schemes) not in (None, "int8") and INT8 in schemes.values()


def require_unquantized(model: nnx.Module, action: str, advice: str) -> None:
    if schemes_of(model):
        raise JaxModelsError(f"A quantized model can't be {action}. {advice}")
