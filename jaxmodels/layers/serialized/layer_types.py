"""One view of the layers that can be serialized: ours and Flax's, linear and embedding.

An embedding counts as a linear layer too, since that is how it serves as an output head.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.serialized.chunking import Chunking
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import copied, with_value

EMBEDDINGS = (Embedding, nnx.Embed)
LINEARS = (Linear, nnx.Linear, *EMBEDDINGS)

# One of `LINEARS`. They have no base class, and name their parameters differently, so only the
# functions in this module look inside one.
Layer = Any
Value = jax.Array | jax.ShapeDtypeStruct  # of a parameter, in an abstract model too


class ParamDim(NamedTuple):
    name: str  # of the parameter within its layer
    dim: int


def require_type(layer: Layer, kinds: tuple[type, ...]) -> None:
    if hasattr(layer, "lora_A"):
        raise JaxModelsError("This layer has LoRA weights. Merge them first, with jm.merge_lora.")
    if not isinstance(layer, kinds):
        wanted = "nnx.Embed or embedding" if kinds == EMBEDDINGS else "nnx.Linear or linear layer"
        raise JaxModelsError(f"Expected an {wanted} of a model, not a {type(layer).__name__}.")


def _is_flax(layer: Layer) -> bool:
    return isinstance(layer, nnx.Linear | nnx.Embed)


def layout_of(layer: Layer) -> Layout:
    return getattr(layer, "layout", Layout())


def output_dims(layer: Layer) -> dict[str, int]:
    """For each parameter, the weight first, the dimension that runs over outputs (or rows)."""
    if isinstance(layer, nnx.Embed):
        return {"embedding": 0}
    dims = {"kernel": 1} if isinstance(layer, nnx.Linear) else {"weight": 0}
    if getattr(layer, "bias", None) is not None:
        dims["bias"] = 0
    return dims


def weight_outputs(layer: Layer) -> ParamDim:
    """The weight, and its dimension that runs over outputs."""
    return ParamDim(*next(iter(output_dims(layer).items())))


def weight_inputs(layer: Layer) -> ParamDim:
    """The weight, and its first dimension that runs over inputs."""
    name, output_dim = weight_outputs(layer)
    if _is_flax(layer):
        return ParamDim(name, 1 - output_dim)
    output_axes = layer.weight.declaration.groups[0]
    return ParamDim(name, len(output_axes))


def input_shape(layer: Layer) -> tuple[int, ...]:
    """What the shape of an input ends in. It has no padding of FSDP's."""
    name, dim = weight_inputs(layer)
    weight = getattr(layer, name)
    if _is_flax(layer):
        return (weight.shape[dim],)
    stored = zip(weight.declaration.axes[dim:], weight.shape[dim:], strict=True)
    return tuple(axis.size if axis.name == "embed" else size for axis, size in stored)


def cut_along(layer: Layer, along: ParamDim, factor: int) -> Chunking:
    weight = getattr(layer, along.name)
    if _is_flax(layer):
        return Chunking(weight.shape[along.dim], 1, factor)
    axis = weight.declaration.axes[along.dim]
    return Chunking(axis.size, layer.layout.shards(axis.name), factor)


def with_arrays(layer: Layer, arrays: Mapping[str, Value]) -> Layer:
    """A copy of `layer` with these values for some of its parameters."""
    copy = copied(layer)
    for name, array in arrays.items():
        setattr(copy, name, with_value(getattr(copy, name), array))
    return copy


def resized(layer: Layer, arrays: Mapping[str, Value], outputs: int) -> Layer:
    """The same, for values that have another number of true `outputs`."""
    copy = with_arrays(layer, arrays)
    if isinstance(copy, nnx.Embed):
        copy.num_embeddings = outputs
    elif isinstance(copy, nnx.Linear):
        copy.out_features = outputs
    else:
        for name in arrays:
            param = getattr(copy, name)
            (first, *other_axes), *other_groups = param.declaration.groups
            groups = ((replace(first, size=outputs), *other_axes), *other_groups)
            param.set_metadata(declaration=replace(param.declaration, groups=groups))
    return copy


def as_sequences(layer: Layer, x: ArrayLike) -> tuple[jax.Array, tuple[int, ...]]:
    """`x` as (batch, seq, *inputs), and the leading shape that it came in."""
    x = jnp.asarray(x)
    inputs = input_shape(layer)
    if x.shape[x.ndim - len(inputs) :] != inputs:
        raise JaxModelsError(f"This layer takes inputs that end in {inputs}, not {x.shape}.")
    leading = x.shape[: x.ndim - len(inputs)]
    batch = max(1, leading[0]) if leading else 1
    return x.reshape(batch, -1, *inputs), leading


def project(layer: Layer, x: jax.Array) -> jax.Array:
    return layer.attend(x) if isinstance(layer, EMBEDDINGS) else layer(x)


def wide_product(layer: Layer, x: jax.Array) -> jax.Array:
    """`project` without the bias, and without rounding the result below float32."""
    if isinstance(layer, Embedding):
        return layer.attend(x)
    if isinstance(layer, nnx.Embed):
        x, table = layer.promote_dtype((x, layer.embedding[...]), dtype=layer.dtype)
        return jnp.dot(x, table.T, preferred_element_type=jnp.float32)
    bare = copied(layer)
    bare.bias = None
    if isinstance(layer, Linear):
        return bare(x, jnp.float32)
    bare.use_bias = False
    bare.preferred_element_type = jnp.promote_types(x.dtype, jnp.float32)
    return bare(x)
