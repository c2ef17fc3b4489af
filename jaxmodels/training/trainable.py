"""The one split of a model into what trains and what doesn't."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
from flax import nnx

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.lora.adapt import is_lora, lora_layers, require_lora, trained_whole
from jaxmodels.modeling.base import M, Model
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.parameters import Role, map_nodes, named_params, paths_with_role, with_value
from jaxmodels.sharding.tensors import numbered

Choice = str | Callable[[str], bool] | None
KINDS = ("all", "lora", "adapters")


def split_trainable(model: M, train: Choice = None) -> tuple[dict[str, jax.Array], M]:
    """The arrays to train, by their paths, and the frozen rest of the model.

    Args:
        model: Any of ours.
        train: "all"; "lora", with a task head and an adapter's `modules_to_save`; "adapters",
            with the image encoder if there is one; or a function that accepts paths. By default,
            LoRA or adapters if the model has them, and otherwise all. Statistics never train.
    """
    if not isinstance(model, Model):
        raise JaxModelsError(f"Expected a model from jm.load, not a {type(model).__name__}.")
    accepts = train if callable(train) else _choice(model, train or usual_kind(model))
    params = named_params(model).items()
    is_chosen = partial(_accepts_stack, train) if callable(train) else lambda n, _: accepts(n)
    chosen = {n: p.get_value() for n, p in params if isinstance(p, nnx.Param) and is_chosen(n, p)}
    if any(isinstance(value, Quantized) for value in chosen.values()):
        raise JaxModelsError("Quantized weights can't be trained. Train LoRA on top: jm.add_lora.")
    if not chosen:
        raise JaxModelsError("Nothing would be trained: `train` accepts none of the model's paths.")
    return chosen, join_trainable(dict.fromkeys(chosen), model)


def join_trainable(trainable: Mapping[str, jax.Array | None], frozen: M) -> M:
    """The model that `jm.split_trainable` took apart, with these arrays."""
    return map_nodes(
        lambda path, param: with_value(param, trainable.get(path, param.get_value())),
        frozen,
        nnx.Variable,
    )


def usual_kind(model: Model) -> str:
    if lora_layers(model):
        return "lora"
    return "adapters" if paths_with_role(model, Role.ADAPTER) else "all"


def _accepts_stack(accepts: Callable[[str], bool], path: str, param: nnx.Param) -> bool:
    """Layers that are stacked in one array train together, or not at all."""
    stacks = param.declaration.stacks
    if not stacks or stacks[0].axes[0].name == "expert":
        return accepts(path)
    answers = {layer: bool(accepts(numbered(path, [layer]))) for layer in stacks[0].places}
    if len({*answers.values()}) > 1:
        raise JaxModelsError(
            f"`train` accepts only some of the layers {[*answers]}, which scan_layers or pp has "
            f"stacked in {path}. Choose all of them or none, or load the model without those."
        )
    # A mesh mustn't change what trains, so a pipeline goes by the paths that one device has.
    return any(answers.values()) if "stage" in param.axes else accepts(path)


def _choice(model: Model, kind: str) -> Callable[[str], bool]:
    if kind == "all":
        return lambda path: True
    if kind == "lora":
        require_lora(model)
        whole = trained_whole(model)
        return lambda path: is_lora(path) or path in whole
    if kind != "adapters":
        raise JaxModelsError(unknown("train", kind, KINDS))
    paths = set(paths_with_role(model, Role.ADAPTER, Role.IMAGE_ENCODER, Role.IMAGE_PROJECTOR))
    if not paths:
        raise JaxModelsError(
            "This model has no adapters. A family that takes them gets some from jm.load(..., "
            'adapters={"mlp": {}}, fresh="adapters") or from --adapter. Others take LoRA.'
        )
    return paths.__contains__
