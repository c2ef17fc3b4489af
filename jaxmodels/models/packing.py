"""The ways to store a model's weights that leave what it computes the same, rounding aside."""

from dataclasses import dataclass

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.layers.serialized.swapping import serialize_tables
from jaxmodels.models.base import M
from jaxmodels.models.blocks import with_stacked_blocks
from jaxmodels.models.quantizing import quantized


@dataclass(frozen=True)
class Packing:
    """The arguments of `jm.load` that have these names."""

    quantize: str | None = None
    serialize: int | None = None
    scan_layers: bool = False

    def __post_init__(self) -> None:
        if self.serialize is not None:
            require_int("serialize", self.serialize, 1)
            if self.quantize is not None:
                raise JaxModelsError(
                    "A quantized table can't be serialized. Choose one of the two."
                )
        if not isinstance(self.scan_layers, bool):
            raise JaxModelsError(f"scan_layers must be True or False, not {self.scan_layers!r}.")

    def of(self, model: M) -> M:
        """The abstract `model`, packed this way."""
        if self.quantize is not None:
            model = quantized(model, self.quantize)
        if self.serialize is not None:
            model = serialize_tables(model, self.serialize)
        return with_stacked_blocks(model) if self.scan_layers else model


PLAIN = Packing()
