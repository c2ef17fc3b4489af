"""The options for how a model keeps its weights: quantized, serialized or stacked for a scan."""

from dataclasses import dataclass

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.layers.serialized.swapping import serialize_embeddings
from jaxmodels.layers.stack.base import BlockStack, block_projections
from jaxmodels.layers.stack.scan import scanned
from jaxmodels.modeling.base import M, Model
from jaxmodels.quantization.quantize import (
    Schemes,
    has_mixed_widths,
    kind_of,
    quantized,
    schemes_for,
)
from jaxmodels.sharding.parameters import Role, map_nodes, paths_with_role
from jaxmodels.sharding.tensors import to_tensors

_NOT_SERIALIZED = "A quantized embedding can't be serialized."


@dataclass(frozen=True)
class WeightStorage:
    """The arguments of `jm.load` that have these names."""

    quantize: str | None = None
    serialize: int | None = None
    scan_layers: bool = False

    def __post_init__(self) -> None:
        if self.serialize is not None:
            require_int("serialize", self.serialize, 1)
            if self.quantize is not None:
                raise JaxModelsError(f"{_NOT_SERIALIZED} Choose one of the two.")
        if not isinstance(self.scan_layers, bool):
            raise JaxModelsError(f"scan_layers must be True or False, not {self.scan_layers!r}.")

    def schemes(self, model: Model, stored: Schemes) -> Schemes:
        """How each tensor of the abstract `model` is to be quantized.

        `stored` says how the checkpoint's tensors are quantized already, if any are.
        """
        if self.quantize is None:
            return stored
        if has_mixed_widths(stored) and kind_of(stored) == self.quantize:
            return stored
        head = model.head.table.weight if hasattr(model, "head") else None
        wanted = schemes_for(model, self.quantize, block_projections(model), head)
        # Only the tensors that `model` has: when it is being sized, it has just its first layers.
        paths = to_tensors(model).keys() & stored
        conflicting = {stored[path].type for path in paths if stored[path] != wanted.get(path)}
        if conflicting:
            raise JaxModelsError(
                f"These weights are already quantized, to {' and '.join(sorted(conflicting))}, and "
                "rounding them again would add to the error. Leave out quantize."
            )
        return wanted

    def of(self, model: M, stored: Schemes | None = None) -> M:
        """The abstract `model`, stored this way."""
        schemes = self.schemes(model, stored or {})
        model = quantized(model, schemes, model.layout)
        if self.serialize is not None:
            if schemes.keys() & paths_with_role(model, Role.EMBEDDING):
                raise JaxModelsError(f"{_NOT_SERIALIZED} Leave out serialize.")
            model = serialize_embeddings(model, self.serialize)
        if self.scan_layers:
            model = map_nodes(lambda _, stack: scanned(stack), model, BlockStack)
        return model


PLAIN = WeightStorage()
