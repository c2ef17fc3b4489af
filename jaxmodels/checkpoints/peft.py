"""LoRA weights in PEFT's format: adapter_config.json and adapter_model.safetensors."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels.checkpoints.embedding_files import MODULES, embedding_files, split_side_files
from jaxmodels.checkpoints.folder import Folder, refusal
from jaxmodels.checkpoints.matching import fold_layers
from jaxmodels.checkpoints.peft_experts import PARAMETERS, packed, unpacked, with_joined_experts
from jaxmodels.checkpoints.saving import require_savable
from jaxmodels.checkpoints.side_files import read_side_files
from jaxmodels.checkpoints.weights import read_weights
from jaxmodels.checkpoints.writing import write_folder
from jaxmodels.errors import JaxModelsError, is_int, is_number
from jaxmodels.layers.experts import Experts
from jaxmodels.locations.paths import Location, resolve
from jaxmodels.lora import adapt as lora
from jaxmodels.lora.layer import DoraLinear
from jaxmodels.lora.merging import merged_tensor
from jaxmodels.lora.replacing import vocabulary_paths, with_config, with_tensors
from jaxmodels.modeling.base import GENERATION_CONFIG, M, Model, require_weights
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.file_layout import FileTensor, file_layout
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.tasks import SequenceClassification, TokenClassification
from jaxmodels.sharding.parameters import Role, find_nodes, named_params, paths_with_role
from jaxmodels.sharding.tensors import Tensor, fill, to_tensors

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_LABELS = "labels.json"  # PEFT keeps a classifier's weights, but not its classes' names
_PREFIX = "base_model.model."
_WRAPPED = re.compile(r"\.(modules_to_save|original_module)\.")
# Options under which the same tensors mean something else, or that add tensors with no place here.
_UNSUPPORTED = (
    *("use_qalora", "use_bdlora", "lora_bias", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config"),
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of `init_lora_weights`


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
    tokenizer: Any = None,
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
    layer, modules = lora.require_lora(model), lora.lora_modules(model)
    require_savable(model)
    targets = [*dict.fromkeys(n for m, n in lora.linear_modules(model).items() if m in modules)]
    endings = sorted({name.rpartition(".")[2] for name in targets})
    matched = {n for n in lora.linear_modules(model).values() if n.rpartition(".")[2] in endings}
    head, layout, names = lora.task_head(model), _layout(model), _names(model)
    whole = [n for n, t in layout.items() if t.members.keys() & {*head, *model.modules_to_save}]
    files, shards = split_side_files(embedding_files(model.side_files))
    # Training may have taught it another end token than its base has.
    own_files = GENERATION_CONFIG, *model.side_file_names
    files |= {name: model.side_files[name] for name in own_files if name in model.side_files}
    if classifier_tensors(type(model), model.config):
        files[_LABELS] = {name: getattr(model.config, name) for name in ("labels", "problem_type")}
    # PEFT wraps a classifier as one module, whatever layers it has.
    saved = {names.plain(names.in_file(path)).partition(".")[0] for path in head}
    saved |= {names.in_file(path).rpartition(".")[0] for path in model.modules_to_save}
    files[CONFIG] = {
        "peft_type": "LORA",
        "task_type": getattr(type(model).task, "peft_type", None),
        "base_model_name_or_path": _lasting_name(base_model) if base_model else None,
        "revision": revision,
        "r": layer.rank,
        "lora_alpha": layer.alpha,
        "lora_dropout": layer.dropout.rate,
        "use_dora": isinstance(layer, DoraLinear),
        "target_modules": endings if matched == set(targets) else with_joined_experts(targets),
        "modules_to_save": sorted(saved) or None,
        "fan_in_fan_out": all(end in model.checkpoint_names.transposed for end in endings),
        "inference_mode": True,
    }
    own = to_tensors(model)
    tensors = {n: t.join(own) for n, t in layout.items() if n in whole or _is_lora(t)}
    if model.checkpoint_names.stacked and find_nodes(model, Experts):
        tensors, files[CONFIG]["target_parameters"] = packed(tensors)
        wrapped = [name for name in targets if f"{name}.lora_A.weight" in tensors]
        files[CONFIG]["target_modules"] = wrapped
    embedding = next((name for name in whole if names.plain(name) == names.embedding), None)
    if embedding and model.config.tie_word_embeddings and hasattr(model, "head"):
        files[CONFIG]["ensure_weight_tying"] = True
        tensors[names.head] = tensors[embedding]
    shards[_WEIGHTS[0]] = {_PREFIX + name: tensor for name, tensor in tensors.items()}
    outdated = _LABELS, MODULES, *own_files
    write_folder(model.mesh, folder, files, shards, outdated, tokenizer, False)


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
    params, head = named_params(model), paths_with_role(model, Role.TASK_HEAD)
    return {_names(model).in_file(path): params[path].axes[0] == "label" for path in head}


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]  # without PEFT's prefix
    parameters: Mapping[str, str] | None = None  # for experts once unpacked, their names in PEFT

    @classmethod
    def open(cls, folder: Folder) -> "Adapter":
        file = next((name for name in _WEIGHTS if name in folder.files), None)
        if CONFIG not in folder.files or file is None:
            raise JaxModelsError(
                f"{folder.name} isn't a PEFT adapter, with {CONFIG} and {_WEIGHTS[0]}."
            )
        if problems := _config_problems(config := folder.json(CONFIG)):
            raise refusal(folder.name, problems, "Merge it with peft, and load the result.")
        tensors = {_plain_name(n): t for n, t in read_weights(folder.path(file), file).items()}
        # After a resize, PEFT also writes a wrapped embedding's two copies, which it never reads.
        copies = {n for n in tensors if _WRAPPED.search(n) and _WRAPPED.sub(".", n) in tensors}
        return cls(folder, config, {n: t for n, t in tensors.items() if n not in copies})

    @property
    def task_type(self) -> Any:
        return self.config.get("task_type")

    def head_paths(self, model: Model) -> set[str]:
        """The parts of the model's task head that this adapter brings."""
        names = _names(model)
        own = {*map(names.plain, self.tensors)}
        return {path for path in lora.task_head(model) if names.plain(names.in_file(path)) in own}

    def labels(self, classifier: Mapping[str, bool]) -> tuple[Any, Any] | None:
        """Its classifier's classes and problem type, if it has that of `classifier_tensors`."""
        shapes = [t.shape for name, t in self.tensors.items() if classifier.get(name) and t.shape]
        if not shapes:
            return None
        stated = self.folder.json(_LABELS) if _LABELS in self.folder.files else {}
        numbered = [f"LABEL_{index}" for index in range(shapes[0][0])]
        return stated.get("labels", numbered), stated.get("problem_type")

    def side_files_over(self, base: Mapping[str, Any], cls: type[Model]) -> dict[str, Any]:
        """Its own files win: training may have taught it another end token, or another pooling."""
        problems: list[str] = []
        own = read_side_files(self.folder, cls, problems)
        if problems:
            raise refusal(self.folder.name, problems)
        outdated = [*embedding_files(base)] if MODULES in own else []
        if own.keys() & {*cls.side_file_names}:  # they are read together
            outdated += cls.side_file_names
        return {name: file for name, file in base.items() if name not in outdated} | own

    def attach(self, model: M) -> M:
        """A copy of `model` with these weights and files. An abstract one is only checked."""
        adapted, found = self._place(model)
        adapted.side_files = self.side_files_over(model.side_files, type(model))
        whole = {path: tensor for path, tensor in found.items() if not lora.is_lora(path)}
        if saved := sorted(whole.keys() - {*lora.task_head(adapted)}):
            adapted.modules_to_save = tuple(saved)
        adapted = with_tensors(adapted, whole, model)
        if model.is_abstract:
            return adapted
        return fill(adapted, {path: found[path] for path in found.keys() - whole}, lora.is_lora)

    def merged(self, outline: M, tensors: Mapping[str, Tensor]) -> tuple[M, dict[str, Tensor]]:
        """A plain abstract model and its tensors, with this merged in as each is read."""
        adapted, found = self._place(outline)
        embedding, head = vocabulary_paths(adapted)
        result = dict(tensors) | (
            {head: tensors[embedding]} if head and head not in tensors else {}
        )
        result |= {path: tensor for path, tensor in found.items() if not lora.is_lora(path)}
        layer, names = lora.require_lora(adapted), lora.linear_modules(adapted)
        downs = {names[m]: found[f"{m}.lora_A"] for m in names if f"{m}.lora_A" in found}
        for module in lora.lora_modules(adapted):
            result[f"{module}.weight"] = merged_tensor(
                result[f"{module}.weight"],
                downs[names[module]],
                found[f"{module}.lora_B"],
                found.get(f"{module}.lora_magnitude_vector"),
                layer.alpha / layer.rank,
                outline.dtype,
            )
        return with_config(outline, adapted.config), result

    def _place(self, model: M) -> tuple[M, dict[str, Tensor]]:
        """The model with room for these tensors, and the tensors under its paths."""
        names = _names(model)
        if self.config.get("target_parameters") and self.parameters is None:
            tensors, parameters = unpacked(model, names, self.tensors)
            return replace(self, tensors=tensors, parameters=parameters)._place(model)
        left = {names.plain(name): tensor for name, tensor in self.tensors.items()}
        model = with_config(model, self._config_for(model, names, left))
        if model.config.tie_word_embeddings and names.embedding in left:
            left.pop(names.head, None)  # the same matrix, a second time
        modules = lora.linear_modules(model).items()
        targets = {p: name for p, name in modules if names.plain(f"{name}.lora_A.weight") in left}
        rank = max(map(self._rank, targets.values()), default=1)
        alpha = self._scale(self.config["lora_alpha"], self.config["r"]) * rank
        if rank == self.config["r"] and not self.config.get("use_rslora"):
            alpha = self.config["lora_alpha"]  # without a rounding error
        dropout, dora = self.config.get("lora_dropout") or 0.0, bool(self.config.get("use_dora"))
        adapted = lora.with_lora(model, targets, rank, alpha, dropout, dora=dora)

        found: dict[str, Tensor] = {}
        problems = [] if targets else ["no layer matches"]
        for name, wanted in _layout(adapted).items():
            if (tensor := left.pop(names.plain(name), None)) is None:
                problems += [f"{name} is missing"] if _is_lora(wanted) else []
            elif tensor.shape != (shape := self._stored_shape(name, wanted.shape)):
                problems.append(f"{name} has shape {tensor.shape}, not {shape}")
            else:
                found |= wanted.split(self._at_common_rank(name, tensor, wanted.shape))
        if problems := problems + [f"{name} has no place in this model" for name in left]:
            advice = (
                "Check the base model. LoRA on embeddings or the head must be merged with peft."
            )
            raise refusal(self.folder.name, fold_layers(problems), advice)
        return adapted, found

    def _config_for(
        self, model: Model, names: CheckpointNames, own: Mapping[str, Tensor]
    ) -> Config:
        """An adapter's own embedding matrix or head may have more tokens, or no longer be tied."""
        config = model.config
        matrices = [name for name in (names.embedding, names.head) if name in own]
        shape = own[names.embedding].shape if names.embedding in own else ()
        if shape and shape[0] != config.vocab_size:
            config = config.with_vocab_size(shape[0])
        copies = [f".{str(module).rpartition('.')[2]}.weight" for module in self._modules_to_save]
        is_copied = any(f".{name}".endswith(tuple(copies)) for name in matrices)
        if is_copied and hasattr(model, "head") and not self.config.get("ensure_weight_tying"):
            config = replace(config, tie_word_embeddings=False)
        return config

    @property
    def _modules_to_save(self) -> list[Any]:
        return self.config.get("modules_to_save") or []

    def _rank(self, module: str) -> int:
        return self._by_pattern("rank_pattern", module, self.config["r"])

    def _scale(self, alpha: float, rank: int) -> float:
        return alpha / (rank**0.5 if self.config.get("use_rslora") else rank)

    def _by_pattern(self, key: str, module: str, default: Any) -> Any:
        patterns = (self.config.get(key) or {}).items()
        module = (self.parameters or {}).get(module, module)
        return next((v for end, v in patterns if re.match(rf"(.*\.)?({end})$", module)), default)

    def _stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        module, _, factor = name.partition(".lora_")
        if factor == "A.weight":
            return self._rank(module), shape[1]
        return (shape[0], self._rank(module)) if factor == "B.weight" else shape

    def _at_common_rank(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Fused and scanned layers need one rank and one scale. Zeros and B make that so."""
        module, _, factor = name.partition(".lora_")
        alpha, gain = self.config["lora_alpha"], 1.0
        if factor == "B.weight":
            own = self._scale(self._by_pattern("alpha_pattern", module, alpha), self._rank(module))
            gain = own / self._scale(alpha, self.config["r"])
        if tensor.shape == shape and gain == 1:
            return tensor
        return Tensor(shape, np.dtype("float32"), partial(_padded, tensor, shape, gain))


def _config_problems(config: Mapping[str, Any]) -> list[str]:
    if (kind := config.get("peft_type")) != "LORA":
        return [f"peft_type is {kind!r}, and only LORA is supported"]
    problems = [f"{name} isn't supported" for name in _UNSUPPORTED if config.get(name)]
    if not all(str(name).endswith(PARAMETERS) for name in config.get("target_parameters") or ()):
        problems.append("target_parameters isn't supported, except for experts and their routers")
    if (bias := config.get("bias", "none")) != "none":
        problems.append(f"bias={bias!r} isn't supported")
    if (start := config.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
        problems.append(f"init_lora_weights={start!r} also changed the base model's weights")
    if not isinstance(config.get("modules_to_save") or [], list):
        problems.append("modules_to_save must be a list of names")
    for key, patterns, is_valid in [
        ("r", "rank_pattern", partial(is_int, minimum=1)),
        ("lora_alpha", "alpha_pattern", partial(is_number, minimum=1e-30)),
    ]:
        try:
            values = [v for end, v in (config.get(patterns) or {}).items() if re.compile(end)]
        except (AttributeError, re.error):
            problems.append(f"{patterns} must map regular expressions to numbers")
            continue
        if not all(map(is_valid, [config.get(key), *values])):
            problems.append(f"{key} and the values of {patterns} must be positive numbers")
    return problems


def _padded(tensor: Tensor, shape: tuple[int, ...], gain: float) -> np.ndarray:
    margins = [(0, new - old) for new, old in zip(shape, tensor.shape, strict=True)]
    return np.pad(tensor.read().astype(np.float32) * np.float32(gain), margins)


def _plain_name(name: str) -> str:
    """Some versions of PEFT write DoRA's vector as the weight of a module."""
    return re.sub(r"(\.lora_magnitude_vector)\.weight$", r"\1", name.removeprefix(_PREFIX))


def _names(model: Model) -> CheckpointNames:
    """PEFT names its tensors after the modules, however a checkpoint stacks those."""
    return replace(model.checkpoint_names.to_write(model.config), stacked=())


def _layout(model: Model) -> dict[str, FileTensor]:
    """All the tensors that an adapter could have."""
    return {
        f"{name}.weight" if name.endswith((".lora_A", ".lora_B")) else name: tensor
        for name, tensor in file_layout(model, _names(model)).items()
    }


def _is_lora(tensor: FileTensor) -> bool:
    return any(map(lora.is_lora, tensor.members))
