"""Making room in a model for the weights that an adapter brings whole, and putting them in."""

from collections.abc import Mapping

from flax import nnx

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.serialized.swapping import serialized_embeddings
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.lora.adapt import task_head
from jaxmodels.modeling.base import M, Model
from jaxmodels.modeling.config import Config
from jaxmodels.sharding.parameters import (
    Role,
    find_nodes,
    map_nodes,
    named_params,
    paths_with_role,
)
from jaxmodels.sharding.tensors import EncodedWeight, Tensor, fill, named_parts, to_tensors


def with_config(model: M, config: Config) -> M:
    """`model` with another vocabulary, or an untied head. What that changes is left abstract."""
    if config == model.config:
        return model
    if serialized_embeddings(model):
        raise JaxModelsError(
            "This adapter replaces the embedding or the head. Leave out serialize."
        )
    stacks, params = find_nodes(model, BlockStack), named_params(model)
    result = map_nodes(lambda path, _: stacks[path], _empty(model, config), BlockStack)
    result.side_files = model.side_files

    def keep(path: str, new: nnx.Param) -> nnx.Param:
        old = params.get(path, new)
        return old if old.declaration.axes == new.declaration.axes else new

    return map_nodes(keep, result, nnx.Variable)


def with_tensors(model: M, tensors: Mapping[str, Tensor], base: Model) -> M:
    """`model` with `tensors` in place of its own. It came from `base` by `with_config`."""
    if not tensors:
        return model
    (embedding, head), old = vocabulary_paths(model), to_tensors(base)
    if head and head not in old:  # newly untied, so it starts as the matrix that both were
        old[head] = old[embedding]
        tensors = {head: old[head], **tensors}
    needed: dict[str, Tensor] = {}
    plain = named_params(_empty(model, model.config))
    for path, param in named_params(model).items():
        parts = named_parts(path, param)
        if parts.keys() & tensors:
            needed |= {name: tensors.get(name) or old[name] for name in parts}
            if isinstance(param.get_value(), EncodedWeight) and path not in (embedding, head):
                raise JaxModelsError(f"This adapter replaces {path}, which is quantized here.")
        for name in parts.keys() & old.keys():
            if (needed.get(name) or old[name]).shape != parts[name].file_shape:
                raise JaxModelsError(f"This adapter changes the vocabulary, but lacks {name}.")
    # They train, so they aren't quantized.
    fresh = {path: plain[path] for path in (embedding, head) if path in needed}
    model = map_nodes(lambda path, param: fresh.get(path, param), model, nnx.Variable)
    if base.is_abstract:
        return model
    # A small head keeps the precision that it was trained in.
    head_paths = task_head(model)
    return fill(model, needed, lambda path: path not in head_paths)


def vocabulary_paths(model: Model) -> tuple[str, str]:
    """Those of the embedding matrix and of an untied head. Each is empty if there is none."""
    names = model.checkpoint_names.to_write(model.config)
    paths = {names.plain(names.in_file(p)): p for p in paths_with_role(model, Role.EMBEDDING)}
    return paths.get(names.embedding, ""), paths.get(names.head, "")


def _empty(model: M, config: Config) -> M:
    return type(model)(config, rngs=None, mesh=model.mesh, rules=model.rules, dtype=model.dtype)
