"""Adding LoRA to a model, and merging it in. Modules go by their names in transformers."""

from collections.abc import Collection, Sequence
from typing import Any

from jaxmodels.errors import JaxModelsError, is_number, require_int, require_seed, unknown
from jaxmodels.layers.dropout import require_rate
from jaxmodels.layers.experts import NO_DROPOUT_IN_EXPERTS
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.stack.base import block_projections
from jaxmodels.lora.layer import DoraLinear, LoraLinear
from jaxmodels.modeling.base import M, Model, require_model, require_weights
from jaxmodels.quantization.quantize import require_unquantized
from jaxmodels.sharding.parameters import Role, find_nodes, map_nodes, named_params, paths_with_role
from jaxmodels.sharding.tensors import fill, initial_tensors, named_parts, to_tensors

USUAL_RANK = 8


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
            default, every linear layer in the blocks.
        dropout: The rate for the input of the product, in training.
        seed: For the random half of each product.
    """
    require_model(model)
    require_seed(seed)
    adapted = with_lora(model, find_targets(model, targets), rank, alpha, dropout)
    if dropout and any("expert" in layer.weight.axes for layer in lora_layers(adapted)):
        raise JaxModelsError(f"{NO_DROPOUT_IN_EXPERTS} Or target only attention's projections.")
    if model.is_abstract:
        return adapted
    new = [name for name in to_tensors(adapted) if is_lora(name)]
    return fill(adapted, initial_tensors(adapted, new, seed))


def merge_lora(model: M) -> M:
    """A copy of `model` with its LoRA products added into the ordinary weights."""
    require_weights(model)
    require_lora(model)
    require_unquantized(model, "merged", "Save its LoRA weights, and load them without quantize.")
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
    require_int("rank", rank, 1, limit=16384)
    require_rate("LoRA's dropout", dropout)
    if not is_number(scale := 2 * rank if alpha is None else alpha, 1e-30):
        raise JaxModelsError(f"alpha must be a positive number, not {alpha!r}.")
    if lora_layers(model):
        raise JaxModelsError("This model already has LoRA weights. Train those, or merge them.")

    in_files = linear_modules(model)

    def adapt(path: str, layer: Linear) -> Linear:
        own = {name: name.rpartition(".")[2] for name in _modules_in(path, layer)}
        parts = {part for name, part in own.items() if name in modules}
        if any(part in parts and name not in modules for name, part in own.items()):
            raise JaxModelsError(
                "With scan_layers or pp, LoRA goes on every layer or on none. Load the model "
                "without those. It also goes on all of a layer's experts or on none."
            )
        if not parts:
            return layer
        if dora and "expert" in layer.weight.axes:
            raise JaxModelsError("DoRA can't go on experts, here as in peft. Use plain LoRA.")
        if type(layer).__call__ is not Linear.__call__:
            raise JaxModelsError(
                f"{path} is a {type(layer).__name__}, whose own call LoRA would replace. "
                "Hold a plain jm.Linear inside it, or leave it out of the targets."
            )
        sharing = {}
        for name in (name for name in own if name in modules):
            siblings = [other for other in in_files if in_files[other] == in_files[name]]
            if not own.keys() >= {*siblings}:
                raise JaxModelsError(
                    f"LoRA on {in_files[name]} needs its projections in one fused jm.Linear. If "
                    "those are attention's, load the model with rules=jm.Rules(heads=None)."
                )
            sharing[own[name]] = own[siblings[0]]
        return (DoraLinear if dora else LoraLinear)(layer, sharing, rank, scale, dropout)

    return map_nodes(adapt, model, Linear)


def with_lora_like(other: Model, model: M) -> M:
    """A copy of `model` with abstract LoRA weights wherever `other` has some."""
    for layer in lora_layers(other)[:1]:
        settings = layer.rank, layer.alpha, layer.dropout.rate
        model = with_lora(model, lora_modules(other), *settings, dora=isinstance(layer, DoraLinear))
        if other.modules_to_save:
            model.modules_to_save = other.modules_to_save
    return model


def linear_modules(model: Model) -> dict[str, str]:
    """Each projection by our name, as if none were fused, with its name in files."""
    names = model.checkpoint_names.to_write(model.config)
    return {
        module: names.in_file(f"{module}.weight").removesuffix(".weight")
        for path, layer in find_nodes(model, Linear).items()
        for module in _modules_in(path, layer)
    }


def find_targets(model: Model, targets: Sequence[str] | None) -> list[str]:
    head = task_head(model)  # peft ignores LoRA on what it saves whole
    modules = {m: name for m, name in linear_modules(model).items() if f"{m}.weight" not in head}
    if targets is None:
        usual, layers = block_projections(model), find_nodes(model, Linear).items()
        return [
            m for path, each in layers if f"{path}.weight" in usual for m in _modules_in(path, each)
        ]
    chosen = []
    for target in [targets] if isinstance(targets, str) else list(targets) or [""]:
        if not (found := [m for m, name in modules.items() if f".{name}".endswith(f".{target}")]):
            endings = dict.fromkeys(name.rpartition(".")[2] for name in modules.values())
            raise JaxModelsError(unknown("The LoRA target", target, endings))
        chosen += found
    return chosen


def lora_layers(model: Any) -> list[LoraLinear]:
    return list(find_nodes(model, LoraLinear).values())


def require_lora(model: Model) -> LoraLinear:
    """One of its LoRA layers, which all have the same rank and alpha."""
    if not (layers := lora_layers(model)):
        raise JaxModelsError("This model has no LoRA weights. jm.add_lora gives it some.")
    return layers[0]


def lora_modules(model: Model) -> list[str]:
    return [name.removesuffix(".lora_B") for name in to_tensors(model) if name.endswith(".lora_B")]


def is_lora(path: str) -> bool:
    return path.endswith((".lora_A", ".lora_B", ".lora_magnitude_vector"))


def task_head(model: Model) -> list[str]:
    """The paths that LoRA trains and saves whole, since a base model doesn't have them."""
    has_head = paths_with_role(model, Role.TASK_HEAD)
    return paths_with_role(model, Role.TASK_HEAD, Role.POOLER) if has_head else []


def trained_whole(model: Model) -> list[str]:
    """The parameters that train beside LoRA and are saved with it."""
    params = named_params(model).items()
    saved = [p for p, each in params if named_parts(p, each).keys() & {*model.modules_to_save}]
    return [*task_head(model), *saved]


def _modules_in(path: str, layer: Linear) -> list[str]:
    return [name.removesuffix(".weight") for name in named_parts(f"{path}.weight", layer.weight)]
