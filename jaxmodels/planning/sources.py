"""What a plan is about: a checkpoint's config, or one of those that are built in."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxmodels.checkpoints.folder import parse_json
from jaxmodels.checkpoints.quantized.reading import no_schemes, stated_schemes
from jaxmodels.checkpoints.source import open_checkpoint, read_config, stated_dtype
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import has_scheme, resolve
from jaxmodels.modeling.base import Model, Preset
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.registry import model_class, registered_classes
from jaxmodels.quantization.quantize import Schemes, quantization_of, schemes_of


class ModelSpec(NamedTuple):
    name: str
    model_class: type[Model]
    config: Config
    dtype: str | None  # the checkpoint's own, if its config says
    schemes: Callable[[Model], Schemes] = no_schemes  # of the weights that it stores quantized


def model_spec(source: Any, revision: str | None) -> ModelSpec:
    if (known := _without_the_hub(source)) is not None:
        if revision is not None:
            raise JaxModelsError(
                f"Only hub models have a revision, and {known.name} isn't read there."
            )
        return known
    try:
        found = open_checkpoint(source, revision)
    except JaxModelsError as error:
        if not isinstance(source, str) or has_scheme(source) or Path(source).exists():
            raise
        names = ", ".join(preset.name for _, preset in presets())
        raise JaxModelsError(f"{error}\nThese are built in: {names}.") from None
    dtype = found.dtype or str(getattr(source, "dtype", "")).removeprefix("torch.") or None
    return ModelSpec(found.name, found.model_class, found.config, dtype, found.schemes)


def _without_the_hub(source: Any) -> ModelSpec | None:
    if isinstance(source, Model):
        spec = ModelSpec(type(source).__name__, type(source), source.config, source.dtype.name)
        is_ours = quantization_of(source)  # and so a default that `quantize` may replace
        return spec if is_ours else spec._replace(schemes=lambda _: schemes_of(source))
    if isinstance(source, Config):
        cls = model_class({"model_type": source.model_type})
        return ModelSpec(type(source).__name__, cls, source, None)
    if not isinstance(source, str | os.PathLike):
        return None
    if (path := resolve(source)).suffix.lower() == ".json" and path.is_file():
        entries = parse_json(str(path), path.read_bytes())
        return ModelSpec(
            str(source), *read_config(entries), stated_dtype(entries), stated_schemes(entries)
        )
    for cls, preset in presets():
        name = str(source).lower()
        if (
            name == preset.name or (name and re.fullmatch(preset.aliases, name))
        ) and not path.exists():
            return ModelSpec(preset.name, cls, preset.config, preset.dtype)
    return None


def presets() -> list[tuple[type[Model], Preset]]:
    return [
        (cls, preset) for cls in registered_classes() for preset in vars(cls).get("presets", ())
    ]
