"""What a plan is about: a model, a config, a checkpoint's config, or a preset."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from jaxmodels.checkpoints.folder import parse_json
from jaxmodels.checkpoints.quantized.reading import no_schemes, stated_schemes
from jaxmodels.checkpoints.source import open_checkpoint, read_config, stated_dtype
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import has_scheme, resolve
from jaxmodels.modeling.base import Model, Preset
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.registry import default_class, registered_classes
from jaxmodels.quantization.quantize import Schemes, quantization_of, schemes_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PlanSource: TypeAlias = "str | os.PathLike[str] | Config | Model | PreTrainedModel"


class ModelSpec(NamedTuple):
    """All that it takes to build a model abstractly."""

    name: str
    model_class: type[Model]
    config: Config
    dtype: str | None  # the checkpoint's own, if its config says
    schemes: Callable[[Model], Schemes] = no_schemes  # of the weights that it stores quantized


def model_spec(source: PlanSource, revision: str | None) -> ModelSpec:
    spec = _without_a_checkpoint(source)
    if spec is None:
        return _of_checkpoint(source, revision)
    if revision is not None:
        raise JaxModelsError(f"Only hub models have a revision, and {spec.name} isn't read there.")
    return spec


def presets() -> list[tuple[type[Model], Preset]]:
    return [
        (cls, preset) for cls in registered_classes() for preset in vars(cls).get("presets", ())
    ]


def _without_a_checkpoint(source: PlanSource) -> ModelSpec | None:
    if isinstance(source, Model):
        return _of_model(source)
    if isinstance(source, Config):
        cls = default_class(source)
        return ModelSpec(type(source).__name__, cls, source, None, stated_schemes(source.to_dict()))
    if not isinstance(source, str | os.PathLike):
        return None
    path = resolve(source)
    if path.suffix.lower() == ".json" and path.is_file():
        entries = parse_json(str(path), path.read_bytes())
        cls, config = read_config(entries)
        return ModelSpec(str(source), cls, config, stated_dtype(entries), stated_schemes(entries))
    preset = _of_preset(str(source).lower())
    if preset is not None and path.exists():  # a folder of that name comes first
        return None
    return preset


def _of_model(model: Model) -> ModelSpec:
    spec = ModelSpec(type(model).__name__, type(model), model.config, model.dtype.name)
    if quantization_of(model):  # one of our formats is only a default, which `quantize` may replace
        return spec
    return spec._replace(schemes=lambda _: schemes_of(model))


def _of_preset(name: str) -> ModelSpec | None:
    for cls, preset in presets():
        if name == preset.name or (name and re.fullmatch(preset.aliases, name)):
            schemes = stated_schemes(preset.config.to_dict())
            return ModelSpec(preset.name, cls, preset.config, preset.dtype, schemes)
    return None


def _of_checkpoint(source: PlanSource, revision: str | None) -> ModelSpec:
    assert not isinstance(source, Config | Model)
    try:
        checkpoint = open_checkpoint(source, revision)
    except JaxModelsError as error:
        if not isinstance(source, str) or has_scheme(source) or Path(source).exists():
            raise
        names = ", ".join(preset.name for _, preset in presets())
        raise JaxModelsError(f"{error}\nThese are built in: {names}.") from None
    dtype = checkpoint.dtype
    if dtype is None and hasattr(source, "dtype"):  # a transformers model
        dtype = str(source.dtype).removeprefix("torch.")
    return ModelSpec(
        checkpoint.name, checkpoint.model_class, checkpoint.config, dtype, checkpoint.schemes
    )
