"""The one split of a model into what trains and what doesn't."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from flax import nnx

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.lora.adapt import is_lora, lora_layers, require_lora, trained_whole
from jaxmodels.modeling.base import M, Model, require_model
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.parameters import (
    Role,
    copied,
    map_nodes,
    named_params,
    paths_with_role,
    with_value,
)
from jaxmodels.sharding.tensors import numbered

Weights = dict[str, jax.Array]  # by their paths in a model, and as they are on the devices
Selection = str | Callable[[str], bool] | None
KINDS = ("all", "lora", "adapters")


def split_trainable(model: M, train: Selection = None) -> tuple[dict[str, jax.Array], M]:
    """The arrays to train, by their paths, and the frozen rest of the model.

    Args:
        model: Any of ours.
        train: "all"; "lora", with a task head and an adapter's `modules_to_save`; "adapters",
            with the image encoder if there is one; or a function that accepts paths. By default,
            LoRA or adapters if the model has them, and otherwise all. Statistics never train.
    """
    require_model(model)
    params = {path: p for path, p in named_params(model).items() if isinstance(p, nnx.Param)}
    if callable(train):
        paths = {path for path, param in params.items() if _is_accepted(train, path, param)}
    else:
        paths = _paths_of_kind(model, train or default_kind(model))
    trainable = {path: param.get_value() for path, param in params.items() if path in paths}

    if any(isinstance(value, Quantized) for value in trainable.values()):
        raise JaxModelsError(
            "Quantized weights can't be trained. Train LoRA on top: jm.add_lora, or --train lora."
        )
    if not trainable:
        raise JaxModelsError("Nothing would be trained: `train` accepts none of the model's paths.")
    return trainable, join_trainable(dict.fromkeys(trainable), model)


def join_trainable(trainable: Mapping[str, jax.Array | None], frozen: M) -> M:
    """The model that `jm.split_trainable` took apart, with these arrays."""

    def fill(path: str, param: nnx.Variable) -> nnx.Variable:
        return with_value(param, trainable.get(path, param.get_value()))

    return map_nodes(fill, frozen, nnx.Variable)


def for_training(model: M, dtype: np.dtype, *, rematerialize: bool) -> M:
    """A view of the same weights that computes in `dtype`, whatever they are stored in.

    Both are switches on the modules that have them, and are set as Flax's `train()` sets its own.
    """
    view = copied(model)
    view.set_attributes(_stores_dtype, dtype=dtype, raise_if_not_found=False)
    view.set_attributes(rematerialize=rematerialize, raise_if_not_found=False)
    return view


def default_kind(model: Model) -> str:
    """Which of `KINDS` trains if the user doesn't say."""
    if lora_layers(model):
        return "lora"
    return "adapters" if paths_with_role(model, Role.ADAPTER) else "all"


def _stores_dtype(path: object, module: nnx.Module) -> bool:
    """Rather than deriving it in a property."""
    return "dtype" in vars(module)


def _paths_of_kind(model: Model, kind: str) -> set[str]:
    if kind == "all":
        return set(named_params(model))
    if kind == "lora":
        require_lora(model)
        return {*filter(is_lora, named_params(model)), *trained_whole(model)}
    if kind != "adapters":
        raise JaxModelsError(unknown("train", kind, KINDS))
    paths = paths_with_role(model, Role.ADAPTER, Role.IMAGE_ENCODER, Role.IMAGE_PROJECTOR)
    if not paths:
        raise JaxModelsError(
            "This model has no adapters. A family that takes them gets some from jm.load(..., "
            'adapters={"mlp": {}}, fresh="adapters") or from --adapter. Others take LoRA.'
        )
    return set(paths)


def _is_accepted(accepts: Callable[[str], bool], path: str, param: nnx.Param) -> bool:
    """Ask a user's function. Layers that are stacked in one array train together, or not at all."""
    stacks = param.declaration.stacks
    if not stacks or stacks[0].axes[0].name == "expert":
        return accepts(path)
    layers = list(stacks[0].places)
    answers = {bool(accepts(numbered(path, [layer]))) for layer in layers}
    if len(answers) > 1:
        raise JaxModelsError(
            f"`train` accepts only some of the layers {layers}, which scan_layers or pp has "
            f"stacked in {path}. Choose all of them or none, or load the model without those."
        )
    # A mesh mustn't change what trains, so a pipeline goes by the paths that one device has.
    return any(answers) if "stage" in param.axes else accepts(path)
