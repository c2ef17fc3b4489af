"""Opening a checkpoint: its configs now, and its weights when they are wanted.

`open_checkpoint` turns whatever `jm.load` was given into a `Checkpoint`. A reader of another file
format builds a `Checkpoint` itself, and passes that to `jm.load`.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

from jax.typing import DTypeLike

from jaxmodels.checkpoints.embedding_files import MODULES
from jaxmodels.checkpoints.folder import Folder, collecting, refusal
from jaxmodels.checkpoints.peft import Adapter, classifier_tensors
from jaxmodels.checkpoints.quantized.reading import (
    no_schemes,
    quantization_method,
    quantized_weights,
    refuse_modelopt,
    stated_schemes,
)
from jaxmodels.checkpoints.side_files import content, read_processor_files, read_side_files
from jaxmodels.checkpoints.towers import set_towers_aside
from jaxmodels.checkpoints.weights import TransformersModel, Weights, folder_weights, live_weights
from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.locations.paths import Location
from jaxmodels.modeling.abstract import build_abstract
from jaxmodels.modeling.base import DTYPES, GENERATION_CONFIG, Model
from jaxmodels.modeling.composite import TEXT_CONFIG
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import (
    classes_for,
    composite_of,
    file_hint,
    is_users_class,
    model_class,
    registered,
)
from jaxmodels.modeling.rope_formats import PARTIAL_FACTOR
from jaxmodels.modeling.side_files import SideFile
from jaxmodels.modeling.storage import PLAIN, WeightStorage
from jaxmodels.modeling.tasks import SequenceClassification
from jaxmodels.quantization.quantize import Schemes
from jaxmodels.sharding.axes import AnyMesh, Rules

Architecture = str | type[Model]  # a class, or its name in a config's `architectures`


@dataclass(frozen=True)
class Checkpoint:
    name: str
    model_class: type[Model]
    config: Config
    side_files: Mapping[str, SideFile]
    dtype: str | None  # as the config states it
    weights: Callable[[], Weights]  # downloads them, if need be
    # Which unused tensors are an error. "inner" is all but those of heads that the model lacks.
    refuses_unused: Literal["all", "inner", "none"] = "inner"
    lora: Adapter | None = None  # to be added once the weights are loaded
    has_another_classifier: bool = False  # one for another task than `model_class`'s
    # sentence-transformers saves the bare model, under a config that may still name a head.
    bare_class: type[Model] | None = None
    schemes: Callable[[Model], Schemes] = no_schemes  # of the weights that it stores quantized

    @property
    def names(self) -> CheckpointNames:
        return _names(self.model_class, self.config)

    def with_adapters(self, adapters: Mapping[str, Json]) -> "Checkpoint":
        """With bottleneck adapters, for a family whose config has an `adapter_config`."""
        if not hasattr(self.config, "adapter_config"):
            raise JaxModelsError(
                f"A {self.config.model_type} model takes no adapters. Train it with LoRA."
            )
        changes: JsonObject = {"adapter_config": adapters}
        config = replace(self.config, **changes)
        self.model_class.checkpoint_names.check_config(config, self.config.to_dict())
        return replace(self, config=config)

    def with_labels(self, labels: Sequence[str], *, new_head: bool) -> "Checkpoint":
        """With `new_head`, a stored classifier is left out."""
        if self.config.is_causal and not isinstance(self.model_class.task, SequenceClassification):
            raise JaxModelsError(
                f"A {self.model_class.__name__} has no labels. For a classifier, load "
                f'{self.name} with architecture="ForSequenceClassification".'
            )
        config = self.config.with_labels(labels, self.config.problem_type)
        if not new_head:
            return replace(self, config=config)
        config = config.with_labels(labels, "regression" if len(labels) == 1 else None)
        stored_head = classifier_tensors(self.model_class, config)
        return replace(self, config=config)._without_tensors(stored_head)

    def with_lora(self, adapter: Adapter) -> "Checkpoint":
        """An adapter's classifier stands in for the base's, which may be for other labels."""
        head = classifier_tensors(self.model_class, self.config)
        labels = adapter.labels(head)
        if labels is None:
            return replace(self, lora=adapter)
        config = adapter.with_its_padding(self.config.with_labels(*labels))
        relabelled = replace(self, lora=adapter, config=config)
        return relabelled._without_tensors(head.keys() & adapter.tensors)

    def _without_tensors(self, names: Collection[str]) -> "Checkpoint":
        def remaining_weights() -> Weights:
            weights = self.weights().unwrapped(self.names)
            kept = {name: tensor for name, tensor in weights.tensors.items() if name not in names}
            return replace(weights, tensors=kept)

        return replace(self, weights=remaining_weights)

    def abstract_model(
        self,
        storage: WeightStorage = PLAIN,
        mesh: AnyMesh | None = None,
        rules: Rules | None = None,
        dtype: DTypeLike = "float32",
    ) -> Model:
        """The model without its weights, which are quantized if the files or `storage` say so."""
        model = self.unquantized_abstract_model(mesh, rules, dtype)
        return storage.of(model, self.schemes(model))

    def unquantized_abstract_model(
        self, mesh: AnyMesh | None = None, rules: Rules | None = None, dtype: DTypeLike = "float32"
    ) -> Model:
        """The model without its weights, as if none were quantized."""
        model = build_abstract(self.model_class, self.config, mesh, rules, dtype)
        model.side_files = self.side_files
        return model

    def refusal(self, problems: list[str], advice: str = "") -> JaxModelsError:
        return refusal(self.name, problems, advice)


Source = Location | TransformersModel | Checkpoint


@dataclass(frozen=True)
class _Overrides:
    """The arguments of `jm.load` that change how a config.json is read."""

    architecture: Architecture | None
    config: Config | None
    check_config: bool
    peft_type: str | None = None

    def read(self, entries: JsonObject) -> tuple[type[Model], Config]:
        return read_config(
            entries, self.architecture, self.config, self.check_config, self.peft_type
        )


def open_checkpoint(
    source: Source,
    revision: str | None = None,
    architecture: Architecture | None = None,
    config: Config | None = None,
    check_config: bool = True,
) -> Checkpoint:
    overrides = _Overrides(architecture, config, check_config)
    if isinstance(source, Checkpoint):
        checkpoint = source
    elif isinstance(source, str | os.PathLike):
        checkpoint = _open_location(source, revision, overrides)
    else:
        checkpoint = _open_in_memory(source, revision, overrides)
    return checkpoint if check_config else replace(checkpoint, refuses_unused="none")


def _open_location(location: Location, revision: str | None, overrides: _Overrides) -> Checkpoint:
    folder = Folder.find(location, revision)
    if folder.is_adapter:
        checkpoint = _open_adapter(folder, overrides)
    else:
        checkpoint = _open_folder(folder, overrides)

    has_head = checkpoint.model_class.task is not None
    if has_head and MODULES in checkpoint.side_files and not overrides.architecture:
        family = registered().get(checkpoint.config.model_type, {}).values()
        bare_class = next((cls for cls in family if cls.task is None), None)
        return replace(checkpoint, bare_class=bare_class)
    return checkpoint


def _open_in_memory(
    model: TransformersModel, revision: str | None, overrides: _Overrides
) -> Checkpoint:
    if isinstance(model, Model) or not (hasattr(model, "config") and hasattr(model, "state_dict")):
        raise JaxModelsError(
            f"Expected a hub name, a folder or a transformers model, not a {type(model).__name__}."
            + (" To move a loaded model, use jm.reshard." if isinstance(model, Model) else "")
        )
    if revision is not None:
        raise JaxModelsError("Only hub models have a revision, and this one is already in memory.")
    name = _transformers_class(type(model)).__name__
    entries = json.loads(model.config.to_json_string()) | {"architectures": [name]}
    for part in (entries, entries.get("text_config") or {}):
        # A config that was made with a null factor turns whole heads, but its JSON doesn't say so.
        rope = part.get("rope_parameters") or {}
        if "rope_type" in rope and PARTIAL_FACTOR not in rope:
            part.setdefault(PARTIAL_FACTOR, None)
    if entries.get("quantization_config"):
        raise refusal(name, ["it is quantized in memory: pass its folder or hub name instead"])
    try:
        cls, config = overrides.read(entries)
    except JaxModelsError as error:
        raise refusal(name, error.problems) from None

    side_files = {}
    generation_config = getattr(model, "generation_config", None)
    if generation_config is not None:
        side_files[GENERATION_CONFIG] = content(json.loads(generation_config.to_json_string()))

    def read_weights() -> Weights:
        return set_towers_aside(live_weights(model), _names(cls, config), config, entries)

    return Checkpoint(name, cls, config, side_files, None, read_weights)


def _transformers_class(cls: type) -> type:
    """Of a user's subclass, only the weights are read, so it counts as its base class."""
    for base in cls.__mro__:
        if base.__module__.startswith("transformers.models."):
            return base
    return cls


def _open_adapter(folder: Folder, overrides: _Overrides) -> Checkpoint:
    base_folder = folder.base()
    adapter = Adapter.open(folder)
    if base_folder.is_adapter and Adapter.open(base_folder).tensors.keys() - adapter.tensors.keys():
        problem = (
            f"its base, {base_folder.name}, holds another adapter, of which it replaces only a part"
        )
        raise refusal(folder.name, [problem], "Merge that one first, with `jaxmodels export`.")
    base = _open_folder(base_folder, replace(overrides, peft_type=adapter.task_type))
    side_files = adapter.side_files_over(base.side_files, base.model_class)
    return replace(base, side_files=side_files).with_lora(adapter)


def _open_folder(folder: Folder, overrides: _Overrides) -> Checkpoint:
    """One error lists all that is wrong with the folder.

    On a disk that includes the weights, so problems with side files wait until those are read.
    Elsewhere, reading them is a long download, and the error comes first.
    """
    try:
        entries = _config_entries(folder)
        cls, config = overrides.read(entries)
    except JaxModelsError as error:
        raise _refusal_without_config(folder, error.problems) from None
    except OSError as error:
        raise _refusal_without_config(folder, [str(error)]) from None

    problems: list[str] = []
    side_files = read_side_files(folder, cls, problems)
    if config.composite is not None:
        side_files |= read_processor_files(folder, problems)
    if problems and not folder.is_on_disk:
        raise refusal(folder.name, problems)

    def read_weights() -> Weights:
        with collecting(problems):
            names = _names(cls, config)
            weights = set_towers_aside(folder_weights(folder), names, config, entries)
            method = quantization_method(entries)
            if method is not None:
                weights = replace(quantized_weights(method, weights, names), towers=weights.towers)
            return replace(weights, problems=problems + weights.problems)
        raise refusal(folder.name, problems)

    return Checkpoint(
        folder.name,
        cls,
        config,
        side_files,
        stated_dtype(entries),
        read_weights,
        has_another_classifier=_has_another_classifier(entries, config.model_type, cls),
        schemes=stated_schemes(entries),
    )


def _names(cls: type[Model], config: Config) -> CheckpointNames:
    return cls.checkpoint_names.within(config.composite)


def _config_entries(folder: Folder) -> JsonObject:
    if "config.json" not in folder.files:
        hints = {hint for hint in map(file_hint, folder.files) if hint is not None}
        raise JaxModelsError(". ".join(["config.json is missing", *sorted(hints)]))
    entries = folder.json("config.json")
    refuse_modelopt(folder, entries)
    return entries


def _refusal_without_config(folder: Folder, config_problems: list[str]) -> JaxModelsError:
    """It adds what can be found wrong with the other files, though the model is unknown."""
    problems = list(config_problems)
    read_side_files(folder, None, problems)
    if folder.is_on_disk:
        with collecting(problems):
            problems += folder_weights(folder).problems
    return refusal(folder.name, problems)


def _has_another_classifier(entries: JsonObject, model_type: str, cls: type[Model]) -> bool:
    """Whether the files hold a head for another task than that of `cls`."""
    for name, stored_class in registered().get(model_type, {}).items():
        if entries.get("architectures") == [name] and stored_class.task is not None:
            return type(stored_class.task) is not type(cls.task)
    return False


def stated_dtype(entries: Mapping[str, Json]) -> str | None:
    stated = entries.get("dtype") or entries.get("torch_dtype")
    if stated is None and isinstance(entries.get(TEXT_CONFIG), Mapping):
        return stated_dtype(entries[TEXT_CONFIG])
    return stated if stated in DTYPES else None


def read_config(
    entries: JsonObject,
    architecture: Architecture | None = None,
    given: Config | None = None,
    check: bool = True,
    peft_type: str | None = None,
) -> tuple[type[Model], Config]:
    """The class and the config for the contents of a config.json.

    Args:
        entries: Those contents.
        architecture: In place of the class that they name.
        given: In place of the config that they state.
        check: Whether to hold the config against them.
        peft_type: An adapter's task. Without an `architecture`, the class is one that suits it.
    """
    problems: list[str] = []
    with collecting(problems):
        quantization_method(entries)
    with collecting(problems):
        cls = _class_for(entries, architecture, peft_type)
        config = _config_for(cls, entries, given)
        if check:
            cls.checkpoint_names.check_config(config, entries)
    if problems:
        raise JaxModelsError("The config isn't usable:", problems)
    return cls, config


def _class_for(
    entries: JsonObject, architecture: Architecture | None, peft_type: str | None
) -> type[Model]:
    if isinstance(architecture, type) and is_users_class(architecture):
        return architecture
    if architecture:
        name = getattr(architecture, "__name__", architecture)
        return model_class(entries | {"architectures": [name]})
    if peft_type:
        return _class_for_adapter(entries, peft_type)
    return model_class(entries)


def _class_for_adapter(entries: JsonObject, peft_type: str) -> type[Model]:
    """The base's class, unless the adapter was trained with another of its family's heads."""
    try:
        base_class = model_class(entries)
    except JaxModelsError:
        # One of transformers' heads that we lack is about to be replaced. A user's class isn't.
        base_class = model_class(entries | {"architectures": None})
        if not re.search(rf"'{entries['model_type']}For", str(entries["architectures"]), re.I):
            raise
    for cls in (base_class, *classes_for(entries).values()):
        if cls.task is not None and cls.task.peft_type == peft_type:
            return cls
    return base_class


def _config_for(cls: type[Model], entries: JsonObject, given: Config | None) -> Config:
    """A text model takes only its own part of a composite's config, and remembers the rest."""
    composite = composite_of(entries)
    if composite is None or TEXT_CONFIG in {field.name for field in fields(cls.config_class)}:
        config = _own_config(cls, entries, given)  # one that is given may be another checkpoint's
        return config if config.composite is None else replace(config, composite=None)
    config = _own_config(cls, composite.text_entries(entries), given)
    return replace(config, composite=composite.with_entries(content(entries)))


def _own_config(cls: type[Model], entries: JsonObject, given: Config | None) -> Config:
    takes_any_config = cls.config_class is Config
    if given is None and takes_any_config:
        raise JaxModelsError(f"{cls.__name__} has no config_class to read it, so pass config=")
    if given is None:
        return cls.config_class.from_dict(content(entries))
    if type(given) is cls.config_class or (takes_any_config and isinstance(given, Config)):
        return given
    raise JaxModelsError(f"config must be a {cls.config_class.__name__} for this model")
