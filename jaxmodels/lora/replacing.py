"""The weights that an adapter brings whole, such as a classifier or a larger embedding matrix.

`with_config` makes room for them in a model, and `with_tensors` puts them in.
"""

from collections.abc import Mapping
from typing import NamedTuple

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


class VocabularyPaths(NamedTuple):
    """Where a model has matrices with a row for each token. A path is empty if there is none."""

    embedding: str
    head: str  # if it isn't tied


def vocabulary_paths(model: Model) -> VocabularyPaths:
    names = model.checkpoint_names.to_write(model.config)
    paths = {
        names.plain(names.in_file(path)): path for path in paths_with_role(model, Role.EMBEDDING)
    }
    return VocabularyPaths(paths.get(names.embedding, ""), paths.get(names.head, ""))


def with_config(model: M, config: Config) -> M:
    """`model` with another vocabulary, or an untied head. What that changes is left abstract."""
    if config == model.config:
        return model
    if serialized_embeddings(model):
        raise JaxModelsError(
            "This adapter replaces the embedding or the head. Leave out serialize."
        )
    stacks = find_nodes(model, BlockStack)
    old_params = named_params(model)
    result = map_nodes(lambda path, _: stacks[path], _abstract_like(model, config), BlockStack)
    result.side_files = model.side_files

    def keep_if_it_fits(path: str, new: nnx.Param) -> nnx.Param:
        old = old_params.get(path, new)
        return old if old.declaration.axes == new.declaration.axes else new

    return map_nodes(keep_if_it_fits, result, nnx.Variable)


def with_tensors(model: M, tensors: Mapping[str, Tensor], base: Model) -> M:
    """`model` with `tensors` in place of its own. It came from `base` by `with_config`."""
    if not tensors:
        return model
    vocabulary = vocabulary_paths(model)
    old_tensors = to_tensors(base)
    if vocabulary.head and vocabulary.head not in old_tensors:
        # The head is newly untied, so it starts as the matrix that both were.
        tensors = {vocabulary.head: old_tensors[vocabulary.embedding], **tensors}
    available = old_tensors | dict(tensors)

    to_load: dict[str, Tensor] = {}
    for path, param in named_params(model).items():
        parts = named_parts(path, param)
        if parts.keys() & tensors:
            if isinstance(param.get_value(), EncodedWeight) and path not in vocabulary:
                raise JaxModelsError(f"This adapter replaces {path}, which is quantized here.")
            to_load |= {name: available[name] for name in parts}  # a parameter is loaded whole
        for name in parts.keys() & available:
            if available[name].shape != parts[name].file_shape:
                raise JaxModelsError(
                    f"This adapter changes the vocabulary, but lacks {name}. Load it onto the "
                    "base that it was trained on, saved after the tokens were added."
                )

    # A replaced embedding matrix or head trains, so it is no longer quantized.
    plain_params = named_params(_abstract_like(model, model.config))
    unquantized = {path: plain_params[path] for path in vocabulary if path in to_load}
    model = map_nodes(lambda path, param: unquantized.get(path, param), model, nnx.Variable)
    if base.is_abstract:
        return model
    # A small head keeps the precision that it was trained in.
    head_paths = task_head(model)
    return fill(model, to_load, lambda path: path not in head_paths)


def _abstract_like(model: M, config: Config) -> M:
    return type(model)(config, rngs=None, mesh=model.mesh, rules=model.rules, dtype=model.dtype)
