"""Opening a checkpoint: its configs now, its weights when they are wanted."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxmodels.checkpoints.embedding_files import MODULES, embedding_files, read_embedding_files
from jaxmodels.checkpoints.folder import Folder, refusal
from jaxmodels.checkpoints.peft import Adapter, classifier_tensors
from jaxmodels.checkpoints.quantized.reading import (
    CONFIG_KEYS,
    no_schemes,
    quantization_method,
    quantized_weights,
    stated_schemes,
)
from jaxmodels.checkpoints.weights import Weights, folder_weights, live_weights
from jaxmodels.errors import JaxModelsError
from jaxmodels.models.base import DTYPES, GENERATION_CONFIG, Model
from jaxmodels.models.config import Config
from jaxmodels.models.outlines import outline_of
from jaxmodels.models.registry import file_hint, is_built_in, model_class, registered
from jaxmodels.models.storage import PLAIN, WeightStorage
from jaxmodels.models.tasks import NextToken, SequenceClassification
from jaxmodels.quantization.quantize import Schemes

# These describe a file and not a model. `save` writes its own.
_ABOUT_THE_FILE = ("architectures", "dtype", "torch_dtype", "transformers_version", *CONFIG_KEYS)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    model_class: type[Model]
    config: Config
    side_files: Mapping[str, Any]
    dtype: str | None  # as the config states it
    weights: Callable[[], Weights]  # downloads them, if need be
    strict: bool = False  # whether a tensor that the model doesn't use is an error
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
    problems: list[str] = []
    # Its own files win: training may have taught it another end token, or another pooling.
    own = _side_files(folder, opened.model_class, problems)
    if problems:
        raise refusal(folder.name, problems)
    outdated = [*embedding_files(opened.side_files)] if MODULES in own else []
    if own.keys() & {*opened.model_class.side_file_names}:  # they are read together
        outdated += opened.model_class.side_file_names
    kept = {name: each for name, each in opened.side_files.items() if name not in outdated}
    return replace(opened, side_files=kept | own).with_lora(adapter)


def _open_folder(folder: Folder, read: Callable[[Any], Any]) -> Checkpoint:
    problems: list[str] = []
    config = None
    with _collecting(problems):
        if "config.json" not in folder.files:
            hints = {hint for name in folder.files if (hint := file_hint(name))}
            raise JaxModelsError(". ".join(["config.json is missing", *sorted(hints)]))
        entries = folder.json("config.json")
        cls, config = read(entries)
    files = _side_files(folder, None if config is None else cls, problems)

    def weights() -> Weights:
        with _collecting(problems):
            found = folder_weights(folder)
            if config is not None and (method := quantization_method(entries)):
                found = quantized_weights(method, found, cls.checkpoint_names)
            return Weights(found.tensors, problems + found.problems, found.lost)
        raise refusal(folder.name, problems)

    on_disk = folder.root is not None
    if config is None and (on_disk or "config.json" not in folder.files):
        raise refusal(folder.name, weights().problems)
    if config is None or (problems and not on_disk):  # before a long download, not after it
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


def _side_files(folder: Folder, cls: type[Model] | None, problems: list[str]) -> dict[str, Any]:
    files = {}
    with _collecting(problems):
        generates = cls is not None and isinstance(cls.task, NextToken)
        if GENERATION_CONFIG in folder.files or (generates and folder.has(GENERATION_CONFIG)):
            files[GENERATION_CONFIG] = content(folder.json(GENERATION_CONFIG))
    for name in cls.side_file_names if cls else ():
        with _collecting(problems):
            if folder.has(name):
                files[name] = folder.json(name)
    with _collecting(problems):
        files |= read_embedding_files(folder)
    return files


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
    with _collecting(problems):
        quantization_method(entries)
    with _collecting(problems):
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


def content(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Without what varies between copies of one model, such as `_name_or_path`."""
    return {k: v for k, v in entries.items() if k not in _ABOUT_THE_FILE and not k.startswith("_")}


@contextmanager
def _collecting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except JaxModelsError as error:
        problems += error.problems
    except OSError as error:
        problems.append(str(error))
