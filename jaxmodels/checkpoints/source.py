"""Opening a checkpoint: its configs now, its weights when they are wanted."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxmodels.checkpoints.folder import MAGMA_HINT, Folder, refusal
from jaxmodels.checkpoints.peft import Adapter
from jaxmodels.checkpoints.weights import Weights, folder_weights, live_weights
from jaxmodels.errors import JaxModelsError
from jaxmodels.models.base import DTYPES, GENERATION_CONFIG, Model
from jaxmodels.models.bert.config import BertConfig
from jaxmodels.models.config import Config, FrozenJson
from jaxmodels.models.gptj.config import GPTJConfig
from jaxmodels.models.packing import PLAIN, Packing
from jaxmodels.models.registry import is_users_own, model_class

# The sentence-transformers modules that have no weights of their own.
EMBEDDING_MODULES = ("Transformer", "Pooling", "Normalize")
# These describe a file and not a model. `save` writes its own.
_ABOUT_THE_FILE = ("architectures", "dtype", "torch_dtype", "transformers_version")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    model_class: type[Model]
    config: Config
    side_files: FrozenJson
    dtype: str | None  # as the config states it
    weights: Callable[[], Weights]  # downloads them, if need be
    strict: bool = False  # whether a tensor that the model doesn't use is an error
    lora: Adapter | None = None  # to be added once the weights are loaded

    def with_adapters(self, adapters: Mapping[str, Any]) -> "Checkpoint":
        if not isinstance(self.config, GPTJConfig):
            raise JaxModelsError(
                f"Only GPT-J and MAGMA take adapters. Train {self.name} with LoRA."
            )
        return replace(self, config=self.config.with_adapters(adapters))

    def with_labels(self, labels: Any, *, new_head: bool) -> "Checkpoint":
        """With `new_head`, a stored classifier is left out."""
        if not isinstance(old := self.config, BertConfig):
            raise JaxModelsError(f"Only BERT has labels, and {self.name} is a {old.model_type}.")
        config = replace(old, labels=labels)
        if not new_head:
            return replace(self, config=config)

        def weights() -> Weights:
            found = self.weights()
            kept = {n: t for n, t in found.tensors.items() if not n.startswith("classifier.")}
            return replace(found, tensors=kept)

        kind = "regression" if len(config.labels) == 1 else None
        return replace(self, config=replace(config, problem_type=kind), weights=weights)

    def outline(self, packing: Packing = PLAIN, **placement: Any) -> Any:
        """The model without its weights."""
        model = self.model_class(self.config, rngs=None, **placement)
        model.side_files = self.side_files
        return packing.of(model)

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
        if not folder.is_adapter:
            return _open_folder(folder, read)
        base, adapter = folder.base(), Adapter.open(folder)
        if architecture is None and adapter.class_ending:
            read = partial(read, architecture=adapter.class_ending)
        opened = replace(_open_folder(base, read), lora=adapter)
        if not (head := adapter.classifier):
            return opened
        opened = opened.with_labels(head["labels"], new_head=True)
        return replace(opened, config=replace(opened.config, **head))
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
    generation = getattr(source, "generation_config", None)
    files = generation and {GENERATION_CONFIG: content(json.loads(generation.to_json_string()))}
    try:
        cls, config = read(entries)
    except JaxModelsError as error:
        raise refusal(name, error.problems) from None
    return Checkpoint(name, cls, config, FrozenJson(files), None, lambda: live_weights(source))


def _open_folder(folder: Folder, read: Callable[[Any], Any]) -> Checkpoint:
    problems: list[str] = []
    files, config = {}, None
    with _collecting(problems):
        if "config.json" not in folder.files:
            hint = f". {MAGMA_HINT}" * any(name.endswith("_states.pt") for name in folder.files)
            raise JaxModelsError(f"config.json is missing{hint}")
        entries = folder.json("config.json")
        cls, config = read(entries)
    with _collecting(problems):
        if GENERATION_CONFIG in folder.files:
            files[GENERATION_CONFIG] = content(folder.json(GENERATION_CONFIG))
    with _collecting(problems):
        files |= _sentence_transformers_files(folder)

    def weights() -> Weights:
        with _collecting(problems):
            found = folder_weights(folder)
            return Weights(found.tensors, problems + found.problems, found.lost)
        raise refusal(folder.name, problems)

    on_disk = folder.root is not None
    if config is None and (on_disk or "config.json" not in folder.files):
        raise refusal(folder.name, weights().problems)
    if config is None or (problems and not on_disk):  # before a long download, not after it
        raise refusal(folder.name, problems)
    return Checkpoint(folder.name, cls, config, FrozenJson(files), stated_dtype(entries), weights)


def stated_dtype(entries: Mapping[str, Any]) -> str | None:
    stated = entries.get("dtype") or entries.get("torch_dtype")
    return stated if stated in DTYPES else None


def _sentence_transformers_files(folder: Folder) -> dict[str, Any]:
    """The files that say how to turn hidden states into an embedding."""
    if "modules.json" not in folder.files:
        return {}
    modules = folder.json("modules.json", list)
    if not all(isinstance(m, dict) and {"path", "type"} <= m.keys() for m in modules):
        raise JaxModelsError('modules.json must list objects with a "path" and a "type"')
    names = {f"{module['path']}/config.json" for module in modules}
    names |= {"sentence_bert_config.json", "config_sentence_transformers.json"}
    return {"modules.json": modules} | {name: folder.json(name) for name in names & folder.files}


def read_config(
    entries: dict[str, Any],
    architecture: Any = None,
    given: Config | None = None,
    check: bool = True,
) -> tuple[type[Model], Config]:
    problems: list[str] = []
    if architecture:
        entries = entries | {"architectures": [getattr(architecture, "__name__", architecture)]}
    if quantization := entries.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        problems.append(f"it is quantized ({method or 'unknown method'}): use the original model")
    with _collecting(problems):
        cls = architecture if is_users_own(architecture) else model_class(entries)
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
