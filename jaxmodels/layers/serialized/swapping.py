"""Putting serialized layers into a model, and taking them out again."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
from flax import nnx

from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.serialized.linear import SerializedLinear
from jaxmodels.layers.serialized.split import SerializedEmbedding, Split
from jaxmodels.sharding.parameters import find_nodes, map_nodes
from jaxmodels.sharding.tensors import Tensor

M = TypeVar("M")


def serialize_embeddings(model: M, factor: int) -> M:
    """A copy of `model` whose vocabulary-sized embeddings are in `factor` pieces."""

    def swap(_: str, table: Embedding) -> Embedding | SerializedEmbedding:
        is_large = table.rows.name == "vocab"
        return SerializedEmbedding.from_model(table, factor) if is_large else table

    return map_nodes(swap, model, Embedding)


def plain_layers(model: M) -> M:
    """A copy of `model` with each serialized layer turned back into an ordinary one."""
    return map_nodes(lambda _, layer: layer.to_model(), model, (SerializedLinear, Split))


def serialized_embeddings(model: nnx.Module) -> dict[str, SerializedEmbedding]:
    return find_nodes(model, SerializedEmbedding)


def in_pieces(model: nnx.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The `tensors` of a plain model for the serialized `model`, so none is placed whole."""
    result = dict(tensors)
    for path, table in serialized_embeddings(model).items():
        whole = result.pop(f"{path}.weight")
        for number, span in enumerate(table.cut.spans):
            rows = table.cut.true_members(span)
            read = partial(_read_rows, whole, rows)
            piece = replace(whole, shape=(len(rows), whole.shape[1]), read=read)
            result[f"{path}.split_embeddings.{number}.weight"] = piece
    return result


def _read_rows(tensor: Tensor, rows: np.ndarray) -> np.ndarray:
    return tensor.read()[rows]
