"""Building a model again: on another mesh, or with another vocabulary."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from jaxmodels.errors import require_int
from jaxmodels.layers.experts import require_runnable_experts
from jaxmodels.layers.serialized.swapping import in_pieces, plain_layers, serialized_embeddings
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.lora.adapt import with_lora_like
from jaxmodels.modeling.base import M, Model, require_weights
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.quantization.quantize import require_unquantized, schemes_in
from jaxmodels.sharding.axes import AnyMesh, Rules
from jaxmodels.sharding.parameters import find_nodes, named_params
from jaxmodels.sharding.tensors import Tensor, fill, to_tensors


def reshard(model: M, mesh: AnyMesh | None, *, rules: Rules | None = None) -> M:
    """A copy of `model` on another mesh, padded anew. With no mesh, it is on one device.

    Weights pass through the host one at a time. `rules` defaults to the model's own if the new
    mesh has the same axis names, and to the standard ones otherwise.
    """
    require_weights(model)
    if rules is None and _axis_names(mesh) == _axis_names(model.mesh):
        rules = model.rules
    return _rebuilt(model, model.config, mesh, rules, to_tensors(plain_layers(model)))


def resize_token_embeddings(model: M, size: int) -> M:
    """A copy of `model` with `size` tokens in its embedding matrix and its output head.

    A new token gets the mean of the old ones' rows, so it starts no likelier than they are.
    """
    require_weights(model)
    require_int("size", size, 1)
    require_unquantized(model, "resized", "Resize it and save it first, and then quantize that.")
    config = model.config.with_vocab_size(size)
    tensors = to_tensors(plain_layers(model))
    for path, param in named_params(type(model)(config, rngs=None)).items():
        rows = param.declaration.axes[0]
        if rows.name == "vocab":
            old = tensors[path]
            read = partial(_resized, old, model.config.vocab_size, rows.size)
            tensors[path] = replace(old, shape=(rows.size, *old.shape[1:]), read=cache(read))
    return _rebuilt(model, config, model.mesh, model.rules, tensors)


def _axis_names(mesh: AnyMesh | None) -> tuple[str, ...] | None:
    return None if mesh is None else mesh.axis_names


def _resized(tensor: Tensor, old_vocab_size: int, rows: int) -> np.ndarray:
    old = tensor.read()[:old_vocab_size]
    mean = old.mean(axis=0, dtype=np.float32).astype(old.dtype)
    new = np.broadcast_to(mean, (max(rows - old_vocab_size, 0), *old.shape[1:]))
    return np.concatenate([old[:rows], new])


def _rebuilt(
    model: M, config: Config, mesh: AnyMesh | None, rules: Rules | None, tensors: dict[str, Tensor]
) -> M:
    """A model that is stored and adapted as `model` is, with these tensors."""
    abstract = type(model)(config, rngs=None, mesh=mesh, rules=rules, dtype=model.dtype)
    abstract.side_files = model.side_files
    abstract = _storage_of(model).of(abstract, schemes_in(tensors))
    abstract = with_lora_like(model, abstract)
    require_runnable_experts(abstract)
    return fill(abstract, in_pieces(abstract, tensors))


def _storage_of(model: Model) -> WeightStorage:
    """Without `quantize`, since the tensors themselves say how they are quantized."""
    factors = [table.cut.factor for table in serialized_embeddings(model).values()]
    is_scanned = any(stack.is_scanned for stack in find_nodes(model, BlockStack).values())
    return WeightStorage(serialize=factors[0] if factors else None, scan_layers=is_scanned)
