"""Adding LoRA to a model, and merging it in.

Users name targets as transformers does. A *module* here is one projection as if none were fused or
stacked, such as `model.layers.0.self_attn.q_proj`. One `Linear` may hold several.
"""

from collections.abc import Collection, Mapping, Sequence

from flax import nnx

from jaxmodels.errors import JaxModelsError, is_number, require_int, require_seed, unknown
from jaxmodels.layers.dropout import require_rate
from jaxmodels.layers.experts import NO_DROPOUT_IN_EXPERTS
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.stack.base import block_projections
from jaxmodels.lora.layer import DoraLinear, LoraLinear
from jaxmodels.modeling.base import M, Model, names_in_files, require_model, require_weights
from jaxmodels.quantization.quantize import require_unquantized
from jaxmodels.sharding.parameters import (
    Part,
    Role,
    find_nodes,
    map_nodes,
    named_params,
    paths_with_role,
)
from jaxmodels.sharding.tensors import fill, initial_tensors, named_parts, to_tensors

USUAL_RANK = 8
_LARGEST_RANK = 16384


def add_lora(
    model: M,
    *,
    rank: int = USUAL_RANK,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
    dropout: float = 0.0,
    seed: int = 0,
) -> M:
    """A copy of `model` with new LoRA weights, which change nothing until they are trained.

    The copy shares the other weights. `jm.TrainState.create(..., train="lora")` freezes those.

    Args:
        model: From `jm.load`. An abstract one gets abstract LoRA weights.
        rank: The width of the low-rank product.
        alpha: The product is scaled by `alpha / rank`. By default, twice the rank.
        targets: The ends of modules' names in transformers, such as ["q_proj", "v_proj"]. By
            default, every linear layer in the blocks that peft allows it on.
        dropout: The rate for the input of the product, in training.
        seed: For the random half of each product.
    """
    require_model(model)
    require_seed(seed)
    modules = _default_targets(model) if targets is None else _named_targets(model, targets)
    adapted = with_lora(model, modules, rank, alpha, dropout)
    if dropout and any(map(is_in_experts, lora_layers(adapted))):
        raise JaxModelsError(f"{NO_DROPOUT_IN_EXPERTS} Or target only attention's projections.")
    if model.is_abstract:
        return adapted
    new_paths = [path for path in to_tensors(adapted) if is_lora(path)]
    return fill(adapted, initial_tensors(adapted, new_paths, seed))


def merge_lora(model: M) -> M:
    """A copy of `model` with its LoRA products added into the ordinary weights."""
    require_weights(model)
    require_lora(model)
    require_unquantized(
        model,
        "merged",
        "Save its LoRA weights with jm.save_lora, and merge that folder with jm.export.",
    )
    merged = map_nodes(lambda _, layer: layer.merged(), model, LoraLinear)
    if merged.modules_to_save:
        del merged.modules_to_save
    return merged


def without_lora(model: M) -> M:
    """The base model, which shares its arrays with `model`."""
    return map_nodes(lambda _, layer: layer.base(), model, LoraLinear)


def with_lora(
    model: M,
    modules: Collection[str],
    rank: int,
    alpha: float | None,
    dropout: float,
    *,
    dora: bool = False,
) -> M:
    """A copy with abstract LoRA weights on `modules`, which are keys of `linear_modules`."""
    require_int("rank", rank, 1, limit=_LARGEST_RANK)
    require_rate("LoRA's dropout", dropout)
    settled_alpha = 2 * rank if alpha is None else alpha
    if not is_number(settled_alpha, 1e-30):
        raise JaxModelsError(f"alpha must be a positive number, not {alpha!r}.")
    if lora_layers(model):
        raise JaxModelsError("This model already has LoRA weights. Train those, or merge them.")
    targeted = set(modules)
    siblings = _siblings(linear_modules(model))
    layer_class = DoraLinear if dora else LoraLinear

    def adapt(path: str, layer: Linear) -> Linear:
        held = list(modules_in(path, layer))
        chosen = [module for module in held if module in targeted]
        if not chosen:
            return layer
        _require_whole_stacks(held, chosen)
        _require_adaptable(path, layer, dora)
        projections = _whose_a_each_uses(held, chosen, siblings)
        return layer_class(layer, projections, rank, settled_alpha, dropout)

    return map_nodes(adapt, model, Linear)


def _siblings(file_names: Mapping[str, str]) -> dict[str, tuple[str, list[str]]]:
    """For each module, its name in files and all the modules that are one matrix with it there."""
    by_file_name: dict[str, list[str]] = {}
    for module, name in file_names.items():
        by_file_name.setdefault(name, []).append(module)
    return {module: (name, by_file_name[name]) for module, name in file_names.items()}


def _whose_a_each_uses(
    held: Collection[str], chosen: Sequence[str], siblings: Mapping[str, tuple[str, list[str]]]
) -> dict[str, str]:
    """To peft, projections that files store as one matrix are one layer, with one A."""
    held = set(held)
    owners = {}
    for module in chosen:
        file_name, fused = siblings[module]
        if not held.issuperset(fused):
            raise JaxModelsError(
                f"LoRA on {file_name} needs its projections in one fused jm.Linear. If "
                "those are attention's, load the model with rules=jm.Rules(heads=None)."
            )
        owners[last_name(module)] = last_name(fused[0])
    return owners


def _require_whole_stacks(held: Collection[str], chosen: Collection[str]) -> None:
    projections = {last_name(module) for module in chosen}
    if any(last_name(module) in projections for module in set(held) - set(chosen)):
        raise JaxModelsError(
            "With scan_layers or pp, LoRA goes on every layer or on none. Load the model "
            "without those. It also goes on all of a layer's experts or on none."
        )


def _require_adaptable(path: str, layer: Linear, dora: bool) -> None:
    if dora and is_in_experts(layer):
        raise JaxModelsError("DoRA can't go on experts, here as in peft. Use plain LoRA.")
    if type(layer).__call__ is not Linear.__call__:
        raise JaxModelsError(
            f"{path} is a {type(layer).__name__}, whose own call LoRA would replace. "
            "Hold a plain jm.Linear inside it, or leave it out of the targets."
        )


def with_lora_like(other: Model, model: M) -> M:
    """A copy of `model` with abstract LoRA weights wherever `other` has some."""
    layers = lora_layers(other)
    if not layers:
        return model
    layer = layers[0]
    dora = isinstance(layer, DoraLinear)
    modules = lora_modules(other)
    model = with_lora(model, modules, layer.rank, layer.alpha, layer.dropout.rate, dora=dora)
    if other.modules_to_save:
        model.modules_to_save = other.modules_to_save
    return model


def linear_modules(model: Model) -> dict[str, str]:
    """Each module by our name, with its name in files."""
    names = names_in_files(model)
    return {
        module: names.in_file(f"{module}.weight").removesuffix(".weight")
        for path, layer in find_nodes(model, Linear).items()
        for module in modules_in(path, layer)
    }


def modules_in(path: str, layer: Linear) -> dict[str, Part]:
    """The modules that the layer at this path holds, each with its part of the weight."""
    parts = named_parts(f"{path}.weight", layer.weight)
    return {name.removesuffix(".weight"): part for name, part in parts.items()}


def _default_targets(model: Model) -> list[str]:
    projections = block_projections(model)
    return [
        module
        for path, layer in find_nodes(model, Linear).items()
        if f"{path}.weight" in projections
        for module in modules_in(path, layer)
        if last_name(module) not in model.checkpoint_names.refused_by_peft
    ]


def _named_targets(model: Model, targets: Sequence[str]) -> list[str]:
    head = task_head(model)  # peft ignores LoRA on what it saves whole
    candidates = {
        module: name
        for module, name in linear_modules(model).items()
        if f"{module}.weight" not in head
    }
    endings = [targets] if isinstance(targets, str) else list(targets)
    modules = []
    for ending in endings or [""]:  # an empty list is refused, as an empty name is
        matches = [module for module, name in candidates.items() if _ends_in(name, ending)]
        if not matches:
            known = dict.fromkeys(map(last_name, candidates.values()))
            raise JaxModelsError(unknown("The LoRA target", ending, known))
        modules += matches
    return modules


def _ends_in(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def last_name(path: str) -> str:
    return path.rpartition(".")[2]


def lora_layers(model: nnx.Module) -> list[LoraLinear]:
    return list(find_nodes(model, LoraLinear).values())


def require_lora(model: Model) -> LoraLinear:
    """One of its LoRA layers, which all have the same rank and alpha."""
    layers = lora_layers(model)
    if not layers:
        raise JaxModelsError("This model has no LoRA weights. jm.add_lora gives it some.")
    return layers[0]


def lora_modules(model: Model) -> list[str]:
    """The modules that have LoRA."""
    return [path.removesuffix(".lora_B") for path in to_tensors(model) if path.endswith(".lora_B")]


def is_lora(path: str) -> bool:
    return path.endswith((".lora_A", ".lora_B", ".lora_magnitude_vector"))


def is_in_experts(layer: Linear) -> bool:
    return "expert" in layer.weight.axes


def task_head(model: Model) -> list[str]:
    """The paths that LoRA trains and saves whole, since a base model doesn't have them."""
    if not paths_with_role(model, Role.TASK_HEAD):
        return []
    return paths_with_role(model, Role.TASK_HEAD, Role.POOLER)


def trained_whole(model: Model) -> list[str]:
    """The parameters that train beside LoRA and are saved with it."""
    saved = [
        path
        for path, param in named_params(model).items()
        if not named_parts(path, param).keys().isdisjoint(model.modules_to_save)
    ]
    return [*task_head(model), *saved]
