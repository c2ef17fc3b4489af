"""Opening a checkpoint: its configs now, its weights when they are wanted."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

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
from jaxmodels.checkpoints.side_files import content, read_side_files
from jaxmodels.checkpoints.weights import Weights, folder_weights, live_weights
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.abstract import outline_of
from jaxmodels.modeling.base import DTYPES, GENERATION_CONFIG, Model
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.registry import file_hint, is_built_in, model_class, registered
from jaxmodels.modeling.storage import PLAIN, WeightStorage
from jaxmodels.modeling.tasks import SequenceClassification
from jaxmodels.quantization.quantize import Schemes


@dataclass(frozen=True)
class Checkpoint:
    name: str
    model_class: type[Model]
    config: Config
    side_files: Mapping[str, Any]
    dtype: str | None  # as the config states it
    weights: Callable[[], Weights]  # downloads them, if need be
    # Which unused tensors are an error. "inner" is all but those of heads that the model lacks.
    refuses_unused: Literal["all", "inner", "none"] = "inner"
    lora: Adapter | None = None  # to be added once the weights are loaded
    has_another_classifier: bool = False  # whether its own is for another task than our class's
    # sentence-transformers saves the bare model, under a config that may still name a head.
    bare_class: type[Model] | None = None
    schemes: Callable[[Model], Schemes] = no_schemes  # of the weights that it stores quantized

    def with_adapters(self, adapters: Mapping[str, Any]) -> "Checkpoint":
        return replace(self, config=self.config.with_adapters(adapters))

    def with_labels(self, labels: Any, *, new_head: bool) -> "Checkpoint":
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
        return replace(self, config=config)._without(classifier_tensors(self.model_class, config))

    def with_lora(self, adapter: Adapter) -> "Checkpoint":
        """An adapter's classifier stands in for the base's, which may be for other labels."""
        opened, head = (
            replace(self, lora=adapter),
            classifier_tensors(self.model_class, self.config),
        )
        if (labels := adapter.labels(head)) is None:
            return opened
        opened = replace(opened, config=self.config.with_labels(*labels))
        return opened._without(head.keys() & adapter.tensors)

    def _without(self, names: Collection[str]) -> "Checkpoint":
        def weights() -> Weights:
            found = self.weights().unwrapped(self.model_class.checkpoint_names)
            kept = {n: t for n, t in found.tensors.items() if n not in names}
            return replace(found, tensors=kept)

        return replace(self, weights=weights)

    def outline(self, storage: WeightStorage = PLAIN, **placement: Any) -> Any:
        """The model without its weights."""
        model = self.plain_outline(**placement)
        return storage.of(model, self.schemes(model))

    def plain_outline(self, **placement: Any) -> Any:
        """The same, as if none were quantized."""
        model = outline_of(self.model_class, self.config, **placement)
        model.side_files = self.side_files
        return model

    def refusal(self, problems: list[str], advice: str = "") -> JaxModelsError:
        return refusal(self.name, problems, advice)


def open_checkpoint(
    source: Any,
    revision: str | None = None,
    architecture: str | type | None = None,
    config: Config | None = None,
    check_config: bool = True,
) -> Checkpoint:
    read = partial(read_config, architecture=architecture, given=config, check=check_config)
    opened = _open(source, revision, architecture, read)
    return opened if check_config else replace(opened, refuses_unused="none")


def _open(
    source: Any, revision: str | None, architecture: str | type | None, read: Callable[..., Any]
) -> Checkpoint:
    if isinstance(source, str | os.PathLike):
        folder = Folder.find(source, revision)
        opened = _open_adapter(folder, read) if folder.is_adapter else _open_folder(folder, read)
        if architecture or MODULES not in opened.side_files or opened.model_class.task is None:
            return opened
        classes = registered().get(opened.config.model_type, {}).values()
        return replace(opened, bare_class=next((cls for cls in classes if cls.task is None), None))
    if isinstance(source, Model) or not all(hasattr(source, a) for a in ("config", "state_dict")):
        raise JaxModelsError(
            f"Expected a hub name, a folder or a transformers model, not a {type(source).__name__}."
            + (" To move a loaded model, use jm.reshard." if isinstance(source, Model) else "")
        )
    if revision is not None:
        raise JaxModelsError("Only hub models have a revision, and this one is already in memory.")
    own = (c for c in type(source).__mro__ if c.__module__.startswith("transformers.models."))
    name = next(own, type(source)).__name__  # of a user's subclass, only the weights are read
    entries = json.loads(source.config.to_json_string()) | {"architectures": [name]}
    if entries.get("quantization_config"):
        raise refusal(name, ["it is quantized in memory: pass its folder or hub name instead"])
    generation = getattr(source, "generation_config", None)
    files = generation and {GENERATION_CONFIG: content(json.loads(generation.to_json_string()))}
    try:
        cls, config = read(entries)
    except JaxModelsError as error:
        raise refusal(name, error.problems) from None
    return Checkpoint(name, cls, config, files or {}, None, lambda: live_weights(source))


def _open_adapter(folder: Folder, read: Callable[..., Any]) -> Checkpoint:
    base, adapter = folder.base(), Adapter.open(folder)
    if base.is_adapter and not Adapter.open(base).tensors.keys() <= adapter.tensors.keys():
        problem = f"its base, {base.name}, holds another adapter, of which it replaces only a part"
        raise refusal(folder.name, [problem], "Merge that one first, with `jaxmodels export`.")
    opened = _open_folder(base, partial(read, peft_type=adapter.task_type))
    side_files = adapter.side_files_over(opened.side_files, opened.model_class)
    return replace(opened, side_files=side_files).with_lora(adapter)


def _open_folder(folder: Folder, read: Callable[[Any], Any]) -> Checkpoint:
    problems: list[str] = []
    config = None
    with collecting(problems):
        if "config.json" not in folder.files:
            hints = {hint for name in folder.files if (hint := file_hint(name))}
            raise JaxModelsError(". ".join(["config.json is missing", *sorted(hints)]))
        entries = folder.json("config.json")
        refuse_modelopt(folder, entries)
        cls, config = read(entries)
    files = read_side_files(folder, None if config is None else cls, problems)

    def weights() -> Weights:
        with collecting(problems):
            found = folder_weights(folder)
            if config is not None and (method := quantization_method(entries)):
                found = quantized_weights(method, found, cls.checkpoint_names)
            return Weights(found.tensors, problems + found.problems, found.lost)
        raise refusal(folder.name, problems)

    # On a disk the weights are checked too, for one full list. Elsewhere that is a long download.
    on_disk = folder.root is not None and not folder.is_on_hub
    if config is None and on_disk:
        raise refusal(folder.name, weights().problems)
    if config is None or (problems and not on_disk):
        raise refusal(folder.name, problems)
    checkpoint = Checkpoint(folder.name, cls, config, files, stated_dtype(entries), weights)
    own = [
        c
        for n, c in registered().get(config.model_type, {}).items()
        if [n] == entries.get("architectures")
    ]
    return replace(
        checkpoint,
        schemes=stated_schemes(entries),
        has_another_classifier=any(c.task and type(c.task) is not type(cls.task) for c in own),
    )


def stated_dtype(entries: Mapping[str, Any]) -> str | None:
    stated = entries.get("dtype") or entries.get("torch_dtype")
    return stated if stated in DTYPES else None


def read_config(
    entries: dict[str, Any],
    architecture: Any = None,
    given: Config | None = None,
    check: bool = True,
    peft_type: Any = None,
) -> tuple[type[Model], Config]:
    """Without an `architecture`, the class is the one that an adapter's `peft_type` needs."""
    problems: list[str] = []
    if architecture:
        entries = entries | {"architectures": [getattr(architecture, "__name__", architecture)]}
    with collecting(problems):
        quantization_method(entries)
    with collecting(problems):
        if not is_built_in(architecture):
            cls = architecture
        elif peft_type and not architecture:
            cls = _class_for_adapter(entries, peft_type)
        else:
            cls = model_class(entries)
        if given is None and cls.config_class is Config:
            raise JaxModelsError(f"{cls.__name__} has no config_class to read it, so pass config=")
        config = cls.config_class.from_dict(content(entries)) if given is None else given
        if not isinstance(config, Config) or cls.config_class not in (type(config), Config):
            raise JaxModelsError(f"config must be a {cls.config_class.__name__} for this model")
        if check:
            config.check_against(entries)
    if problems:
        raise JaxModelsError("The config isn't usable:", problems)
    return cls, config


def _class_for_adapter(entries: Mapping[str, Any], peft_type: Any) -> type[Model]:
    """The base's own class, unless the adapter was trained with another of its family's heads."""
    try:
        own = model_class(entries)
    except JaxModelsError:
        # One of transformers' heads that we lack is about to be replaced. A user's class isn't.
        own = model_class({**entries, "architectures": None})
        if not re.search(rf"'{entries['model_type']}For", str(entries["architectures"]), re.I):
            raise
    able = (own, *registered()[entries["model_type"]].values())
    return next((cls for cls in able if cls.task and cls.task.peft_type == peft_type), own)
