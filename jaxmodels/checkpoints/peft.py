"""LoRA adapters in peft's format: adapter_config.json and adapter_model.safetensors.

`save_lora` writes one. `Adapter.open` reads one, which can then be attached to a model, or merged
into a checkpoint's tensors as they are read.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmodels.checkpoints.embedding_files import MODULES, embedding_files, split_side_files
from jaxmodels.checkpoints.folder import Folder, refusal
from jaxmodels.checkpoints.matching import fold_layers
from jaxmodels.checkpoints.peft_config import Scaling, config_problems
from jaxmodels.checkpoints.peft_experts import pack_experts, unpack_experts, with_joined_experts
from jaxmodels.checkpoints.saving import require_savable
from jaxmodels.checkpoints.side_files import read_side_files
from jaxmodels.checkpoints.weights import read_weights
from jaxmodels.checkpoints.writing import write_folder
from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.locations.paths import Location, resolve
from jaxmodels.lora import adapt as lora
from jaxmodels.lora.layer import DoraLinear
from jaxmodels.lora.merging import merged_tensor
from jaxmodels.lora.replacing import vocabulary_paths, with_config, with_tensors
from jaxmodels.modeling.base import GENERATION_CONFIG, C, M, Model, names_in_files, require_weights
from jaxmodels.modeling.classifier import DecoderClassifier
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.file_layout import FileTensor, file_layout
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.tasks import SequenceClassification, TokenClassification
from jaxmodels.sharding.parameters import Role, named_params, paths_with_role
from jaxmodels.sharding.tensors import Tensor, fill, to_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_LABELS = "labels.json"  # peft keeps a classifier's weights, but not its classes' names
_PREFIX = "base_model.model."
_WRAPPED = re.compile(r"\.(modules_to_save|original_module)\.")


def load_lora(model: M, source: Location, *, revision: str | None = None) -> M:
    """A copy of `model` with the LoRA weights that PEFT or `jm.save_lora` wrote to `source`."""
    require_weights(model)
    return Adapter.open(Folder.find(source, revision)).attach(model)


def save_lora(
    model: Model,
    folder: Location,
    *,
    base_model: Location | None = None,
    revision: str | None = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
) -> None:
    """Write a model's LoRA weights, and whatever trains whole beside them, as PEFT does.

    Args:
        model: With weights from `jm.add_lora` or `jm.load_lora`.
        folder: Created if need be. If saving fails, it stays as it was.
        base_model: The hub name or folder of the model that these weights change. With it,
            `jm.load(folder)` and PEFT's `Auto` classes load both together.
        revision: Of the base model on the hub, if it isn't the newest.
        tokenizer: Saved beside the weights, if given.
    """
    require_weights(model)
    layer = lora.require_lora(model)
    require_savable(model)
    tensors, tensor_entries = _tensors_to_save(model)
    config = {
        "peft_type": "LORA",
        "task_type": getattr(type(model).task, "peft_type", None),
        "base_model_name_or_path": _lasting_name(base_model) if base_model else None,
        "revision": revision,
        "r": layer.rank,
        "lora_alpha": layer.alpha,
        "lora_dropout": layer.dropout.rate,
        "use_dora": isinstance(layer, DoraLinear),
        "modules_to_save": _modules_to_save(model) or None,
        "inference_mode": True,
        **tensor_entries,
    }

    files, shards = split_side_files(embedding_files(model.side_files))
    files[CONFIG] = config
    shards[_WEIGHTS[0]] = {_PREFIX + name: tensor for name, tensor in tensors.items()}
    # Training may have taught it another end token than its base has.
    side_files = (GENERATION_CONFIG, *model.side_file_names)
    files |= {name: model.side_files[name] for name in side_files if name in model.side_files}
    if classifier_tensors(type(model), model.config):
        files[_LABELS] = {"labels": model.config.labels, "problem_type": model.config.problem_type}
        if isinstance(model, DecoderClassifier):  # which scores its last token that isn't padding
            files[_LABELS]["pad_token_id"] = model.config.pad_token_id
    outdated = (_LABELS, MODULES, *side_files)
    write_folder(model.mesh, folder, files, shards, outdated, tokenizer, False)


def _tensors_to_save(model: Model) -> tuple[dict[str, Tensor], JsonObject]:
    """An adapter's tensors, and the entries of its config by which peft finds their places."""
    names = _names(model)
    trained_whole = {*lora.task_head(model), *model.modules_to_save}
    model_tensors = to_tensors(model)
    tensors = {
        name: tensor.join(model_tensors)
        for name, tensor in _layout(model).items()
        if _is_lora(tensor) or tensor.members.keys() & trained_whole
    }

    targets = _modules_with_lora(model, tensors)
    tensors, target_parameters = pack_experts(model, tensors)
    entries: JsonObject = {}
    if target_parameters:
        # A packed router may keep its name, but to peft it is a parameter and not a module.
        unpacked = _modules_with_lora(model, tensors)
        targets = [name for name in unpacked if f"{name}.weight" not in target_parameters]
        entries |= {"target_modules": targets, "target_parameters": target_parameters}
    else:
        entries["target_modules"] = _shortest_targets(model, targets)
    is_transposed = [lora.last_name(name) in names.transposed for name in targets]
    entries["fan_in_fan_out"] = bool(targets) and all(is_transposed)

    embedding = next((name for name in tensors if names.plain(name) == names.embedding), None)
    if embedding and model.config.tie_word_embeddings and hasattr(model, "head"):
        entries["ensure_weight_tying"] = True
        tensors[names.head] = tensors[embedding]
    return tensors, entries


def _modules_with_lora(model: Model, tensors: Mapping[str, Tensor]) -> list[str]:
    """By their names in files, the model's linear modules for which `tensors` have an A."""
    file_names = dict.fromkeys(lora.linear_modules(model).values())
    return [name for name in file_names if f"{name}.lora_A.weight" in tensors]


def _shortest_targets(model: Model, targets: list[str]) -> list[str]:
    """The ends of the targets' names if those match nothing else, and otherwise the whole names."""
    if any("language_model." in name for name in targets):
        # Towers that we don't run have like endings, and transformers respells older files' names.
        respelt = [re.sub(r"^language_model\.model\.", "model.language_model.", x) for x in targets]
        return with_joined_experts(list(dict.fromkeys(targets + respelt)))
    endings = {lora.last_name(name) for name in targets}
    file_names = lora.linear_modules(model).values()
    matched = {name for name in file_names if lora.last_name(name) in endings}
    return sorted(endings) if matched == set(targets) else with_joined_experts(targets)


def _modules_to_save(model: Model) -> list[str]:
    names = _names(model)
    # peft wraps a classifier as one module, whatever layers it has.
    heads = {names.plain(names.in_file(path)).partition(".")[0] for path in lora.task_head(model)}
    others = {names.in_file(path).rpartition(".")[0] for path in model.modules_to_save}
    return sorted(heads | others)


def _lasting_name(base_model: Location) -> str:
    """One that holds in any working directory."""
    path = resolve(base_model)
    if not isinstance(path, Path):
        return str(path)
    return str(path.resolve()) if path.is_dir() else os.fspath(base_model)


def classifier_tensors(cls: type[Model], config: Config) -> dict[str, bool]:
    """The names in files of a classifier's tensors, and whether each has a row for each label."""
    if not isinstance(cls.task, SequenceClassification | TokenClassification):
        return {}
    model = cls(config.with_layers(1), rngs=None)
    params = named_params(model)
    head = paths_with_role(model, Role.TASK_HEAD)
    return {_names(model).in_file(path): params[path].axes[0] == "label" for path in head}


class Labels(NamedTuple):
    names: list[str]
    problem_type: str | None


@dataclass(frozen=True)
class Adapter:
    """An adapter's folder, whose config has been checked. No tensor has been read yet."""

    folder: Folder
    config: Mapping[str, Json]
    tensors: Mapping[str, Tensor]  # without peft's prefix

    @classmethod
    def open(cls, folder: Folder) -> "Adapter":
        file = next((name for name in _WEIGHTS if name in folder.files), None)
        if CONFIG not in folder.files or file is None:
            raise JaxModelsError(
                f"{folder.name} isn't a PEFT adapter, with {CONFIG} and {_WEIGHTS[0]}."
            )
        config = folder.json(CONFIG)
        if problems := list(config_problems(config)):
            raise refusal(folder.name, problems, "Merge it with peft, and load the result.")
        stored = read_weights(folder.path(file), file)
        tensors = {_plain_name(name): tensor for name, tensor in stored.items()}
        # After a resize, peft also writes a wrapped embedding's two copies, which it never reads.
        for name in list(tensors):
            if _WRAPPED.search(name) and _WRAPPED.sub(".", name) in tensors:
                del tensors[name]
        return cls(folder, config, tensors)

    @property
    def task_type(self) -> Json:
        return self.config.get("task_type")

    def head_paths(self, model: Model) -> set[str]:
        """The parts of the model's task head that this adapter brings."""
        names = _names(model)
        brought = set(map(names.plain, self.tensors))
        head = lora.task_head(model)
        return {path for path in head if names.plain(names.in_file(path)) in brought}

    def labels(self, classifier: Mapping[str, bool]) -> Labels | None:
        """Those of its classifier, if it has the one that `classifier_tensors` describes."""
        counts = [
            tensor.shape[0]
            for name, tensor in self.tensors.items()
            if classifier.get(name) and tensor.shape
        ]
        if not counts:
            return None
        stated = self.folder.json(_LABELS) if _LABELS in self.folder.files else {}
        numbered = [f"LABEL_{index}" for index in range(counts[0])]
        return Labels(stated.get("labels", numbered), stated.get("problem_type"))

    def with_its_padding(self, config: C) -> C:
        """With the `pad_token_id` that its classifier was trained with, if it tells that."""
        stated = self.folder.json(_LABELS) if _LABELS in self.folder.files else {}
        if stated.get("pad_token_id", config.pad_token_id) == config.pad_token_id:
            return config
        return replace(config, pad_token_id=stated["pad_token_id"])

    def side_files_over(self, base: Mapping[str, Json], cls: type[Model]) -> JsonObject:
        """Its own files win: training may have taught it another end token, or another pooling."""
        problems: list[str] = []
        files = read_side_files(self.folder, cls, problems)
        if problems:
            raise refusal(self.folder.name, problems)
        outdated = list(embedding_files(base)) if MODULES in files else []
        if files.keys() & set(cls.side_file_names):  # they are read together
            outdated += cls.side_file_names
        return {name: file for name, file in base.items() if name not in outdated} | files

    def attach(self, model: M) -> M:
        """A copy of `model` with these weights and files. An abstract one is only checked."""
        adapted, tensors = self._place(model)
        adapted.side_files = self.side_files_over(model.side_files, type(model))
        if isinstance(adapted, DecoderClassifier):
            adapted.config = self.with_its_padding(adapted.config)
        factors, whole = _split_lora(tensors)
        if saved := sorted(whole.keys() - set(lora.task_head(adapted))):
            adapted.modules_to_save = tuple(saved)
        adapted = with_tensors(adapted, whole, model)
        return adapted if model.is_abstract else fill(adapted, factors, lora.is_lora)

    def merged(self, model: M, base: Mapping[str, Tensor]) -> tuple[M, dict[str, Tensor]]:
        """A plain abstract `model` and its tensors, with this adapter merged in as each is read."""
        adapted, tensors = self._place(model)
        factors, whole = _split_lora(tensors)
        result = dict(base)
        embedding, head = vocabulary_paths(adapted)
        if head and head not in base:  # newly untied
            result[head] = base[embedding]
        result |= whole

        layer = lora.require_lora(adapted)
        file_names = lora.linear_modules(adapted)
        # Modules that are one matrix in files share the first one's A.
        a_by_file_name = {
            name: factors[f"{module}.lora_A"]
            for module, name in file_names.items()
            if f"{module}.lora_A" in factors
        }
        for module in lora.lora_modules(adapted):
            result[f"{module}.weight"] = merged_tensor(
                weight=result[f"{module}.weight"],
                a=a_by_file_name[file_names[module]],
                b=factors[f"{module}.lora_B"],
                lengths=factors.get(f"{module}.lora_magnitude_vector"),
                scale=layer.alpha / layer.rank,
                dtype=model.dtype,
            )
        return with_config(model, adapted.config), result

    def _place(self, model: M) -> tuple[M, dict[str, Tensor]]:
        """The model with room for this adapter's tensors, and those under the model's paths."""
        names = _names(model)
        tensors = self.tensors
        scaling = Scaling(self.config)
        if parameters := self.config.get("target_parameters"):
            tensors, peft_names = unpack_experts(model, names, tensors, parameters)
            scaling = Scaling(self.config, peft_names)
        stored = {names.plain(name): tensor for name, tensor in tensors.items()}

        model = with_config(model, self._config_for(model, names, stored))
        if model.config.tie_word_embeddings and names.embedding in stored:
            stored.pop(names.head, None)  # the same matrix, a second time
        targets = {
            module: name
            for module, name in lora.linear_modules(model).items()
            if names.plain(f"{name}.lora_A.weight") in stored
        }
        rank = max(map(scaling.rank, targets.values()), default=1)
        dropout = self.config.get("lora_dropout") or 0.0
        dora = bool(self.config.get("use_dora"))
        adapted = lora.with_lora(model, targets, rank, scaling.alpha_at(rank), dropout, dora=dora)

        placed, problems = _match(adapted, stored, scaling)
        if not targets:
            problems.insert(0, "no layer matches")
        if problems:
            raise refusal(
                self.folder.name,
                fold_layers(problems),
                "Check the base model. LoRA on embeddings or the head must be merged with peft.",
            )
        return adapted, placed

    def _config_for(
        self, model: Model, names: CheckpointNames, stored: Mapping[str, Tensor]
    ) -> Config:
        """An adapter's own embedding matrix or head may have more tokens, or no longer be tied."""
        config = model.config
        embedding = stored.get(names.embedding)
        if embedding and embedding.shape and embedding.shape[0] != config.vocab_size:
            config = config.with_vocab_size(embedding.shape[0])
        modules = self.config.get("modules_to_save") or []
        endings = tuple(f".{lora.last_name(str(module))}.weight" for module in modules)
        matrices = [name for name in (names.embedding, names.head) if name in stored]
        peft_copied_one = any(f".{name}".endswith(endings) for name in matrices)
        is_untied = peft_copied_one and not self.config.get("ensure_weight_tying")
        if is_untied and hasattr(model, "head"):
            config = replace(config, tie_word_embeddings=False)
        return config


def _match(
    adapted: Model, stored: Mapping[str, Tensor], scaling: Scaling
) -> tuple[dict[str, Tensor], list[str]]:
    """`stored`, which has plain names, under the paths of `adapted`. Also what doesn't fit."""
    names = _names(adapted)
    unused = dict(stored)
    placed: dict[str, Tensor] = {}
    problems = []
    for name, wanted in _layout(adapted).items():
        tensor = unused.pop(names.plain(name), None)
        if tensor is None:
            if _is_lora(wanted):
                problems.append(f"{name} is missing")
            continue
        shape = _stored_shape(name, wanted.shape, scaling)
        if tensor.shape == shape:
            placed |= wanted.split(_at_common_rank(name, tensor, wanted.shape, scaling))
        else:
            problems.append(f"{name} has shape {tensor.shape}, not {shape}")
    strays = [name for name in unused if not names.is_never_read(name, adapted.config)]
    return placed, problems + [f"{name} has no place in this model" for name in strays]


def _stored_shape(name: str, shape: tuple[int, ...], scaling: Scaling) -> tuple[int, ...]:
    """That of a tensor in the adapter's file, where each module may have a rank of its own."""
    module, _, factor = name.partition(".lora_")
    if factor == "A.weight":
        return scaling.rank(module), shape[1]
    if factor == "B.weight":
        return shape[0], scaling.rank(module)
    return shape


def _at_common_rank(name: str, tensor: Tensor, shape: tuple[int, ...], scaling: Scaling) -> Tensor:
    """Fused and scanned layers need one rank and one scale. Zeros and a factor on B give that."""
    module, _, factor = name.partition(".lora_")
    gain = scaling.relative_scale(module) if factor == "B.weight" else 1.0
    if tensor.shape == shape and gain == 1:
        return tensor

    def read() -> np.ndarray:
        margins = [(0, new - old) for new, old in zip(shape, tensor.shape, strict=True)]
        return np.pad(tensor.read().astype(np.float32) * np.float32(gain), margins)

    return Tensor(shape, np.dtype("float32"), read)


def _split_lora(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """LoRA's own tensors, and those that replace the model's whole."""
    factors = {path: tensor for path, tensor in tensors.items() if lora.is_lora(path)}
    whole = {path: tensor for path, tensor in tensors.items() if path not in factors}
    return factors, whole


def _plain_name(name: str) -> str:
    """Some versions of peft write DoRA's vector as the weight of a module."""
    return re.sub(r"(\.lora_magnitude_vector)\.weight$", r"\1", name.removeprefix(_PREFIX))


def _names(model: Model) -> CheckpointNames:
    """peft names its tensors after the modules, however files stack or rename those."""
    return replace(names_in_files(model), stacked=(), final_renames={})


def _layout(model: Model) -> dict[str, FileTensor]:
    """All the tensors that an adapter could have."""
    return {
        f"{name}.weight" if name.endswith((".lora_A", ".lora_B")) else name: tensor
        for name, tensor in file_layout(model, _names(model)).items()
    }


def _is_lora(tensor: FileTensor) -> bool:
    return any(map(lora.is_lora, tensor.members))
