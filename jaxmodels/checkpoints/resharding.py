"""`jm.reshard`: moving a model to another mesh."""

from jaxmodels.layers.serialized.swapping import in_pieces, plain_layers, serialized_embeddings
from jaxmodels.layers.stack import BlockStack
from jaxmodels.lora.adapt import lora_layers, lora_modules, with_lora
from jaxmodels.models.base import M, require_weights
from jaxmodels.models.storage import WeightStorage
from jaxmodels.quantization.quantize import require_unquantized
from jaxmodels.sharding.axes import AnyMesh, Rules
from jaxmodels.sharding.parameters import find_nodes
from jaxmodels.sharding.tensors import fill, to_tensors


def reshard(model: M, mesh: AnyMesh | None, *, rules: Rules | None = None) -> M:
    """A copy of `model` on another mesh, padded anew. With no mesh, it is on one device.

    Weights pass through the host one at a time. `rules` defaults to the model's own if the new
    mesh has the same axis names, and to the standard ones otherwise.
    """
    require_weights(model)
    require_unquantized(model, "resharded", "Load it again, on the new mesh.")
    names = [getattr(each, "axis_names", None) for each in (mesh, model.mesh)]
    if rules is None and names[0] == names[1]:
        rules = model.rules
    empty = type(model)(model.config, rngs=None, mesh=mesh, rules=rules, dtype=model.dtype)
    empty.side_files = model.side_files
    factor = next((table.cut.factor for table in serialized_embeddings(model).values()), None)
    is_scanned = any(stack.runs for stack in find_nodes(model, BlockStack).values())
    empty = WeightStorage(serialize=factor, scan_layers=is_scanned).of(empty)
    if lora := lora_layers(model):
        empty = with_lora(empty, lora_modules(model), lora[0].rank, lora[0].alpha)
    return fill(empty, in_pieces(empty, to_tensors(plain_layers(model))))
