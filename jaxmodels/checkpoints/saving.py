"""`jm.save`: from weights on any mesh to a folder that transformers opens."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxmodels.checkpoints.embedding_files import split_side_files
from jaxmodels.checkpoints.generation_config import stopping_at
from jaxmodels.checkpoints.matching import match
from jaxmodels.checkpoints.quantized.reading import CONFIG_KEYS, MODELOPT_FILE
from jaxmodels.checkpoints.quantized.writing import quantized_files
from jaxmodels.checkpoints.tokenizer import SavableTokenizer
from jaxmodels.checkpoints.towers import tower_tensors
from jaxmodels.checkpoints.weights import Weights
from jaxmodels.checkpoints.writing import write_folder
from jaxmodels.display import parse_size
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.serialized.swapping import plain_layers
from jaxmodels.layers.user_code import is_ours
from jaxmodels.locations.paths import Location
from jaxmodels.lora.adapt import lora_layers, without_lora
from jaxmodels.modeling.abstract import build_abstract
from jaxmodels.modeling.base import (
    GENERATION_CONFIG,
    Model,
    file_tensors,
    main_dtype,
    names_in_files,
    require_weights,
)
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.file_layout import file_layout
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import architecture
from jaxmodels.quantization.quantize import schemes_in
from jaxmodels.sharding.parameters import find_nodes
from jaxmodels.sharding.tensors import Tensor, to_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INDEX = "model.safetensors.index.json"
_FIVE_DIGITS = "[0-9]" * 5
# Patterns for the files of an earlier model, which a save removes.
MODEL_FILES = (
    "model.safetensors",
    _INDEX,
    f"model-{_FIVE_DIGITS}-of-{_FIVE_DIGITS}.safetensors",
    "generation_config.json",
    "modules.json",
    MODELOPT_FILE,
)


def save(
    model: Model,
    folder: Location,
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    max_shard_size: int | str = "5GB",
    progress: bool = True,
) -> None:
    """Write `model` as a Hugging Face folder, at true shapes whatever its mesh.

    A model already in the folder is replaced, and other files are left alone. If saving fails,
    the folder stays as it was. A quantized model stays quantized, in compressed-tensors' format
    where that can hold it. The parts of its checkpoint that it doesn't run are written too. One
    tensor at a time is in host memory.

    Args:
        model: A model with weights.
        folder: A path, or an address such as "gs://bucket/model". Created if need be.
        tokenizer: Saved beside the model, if given. Its EOS joins those of the generation config.
        max_shard_size: In bytes, or like "500MB" or "2GiB".
        progress: Whether to show a progress bar on standard error.
    """
    require_weights(model)
    if lora_layers(model):
        raise JaxModelsError(
            "This model has LoRA weights. Save those alone with jm.save_lora, or all in one with "
            "jm.save(jm.merge_lora(model), ...)."
        )
    require_savable(model)
    shard_size = parse_size("max_shard_size", max_shard_size)
    model = plain_layers(model)
    write_model(model, to_tensors(model), folder, tokenizer, shard_size, progress)


def require_savable(model: Model) -> None:
    """Refuse a model that its own config wouldn't load. An abstract one can be checked too."""
    names = model.checkpoint_names.to_write(model.config)
    weights = Weights(file_tensors(without_lora(model)))
    as_configured = build_abstract(type(model), model.config)
    matched = match(as_configured, weights, names, fresh=None)
    problems = matched.problems + [f"{name} has no place" for name in matched.unused]
    if not problems:
        problems = _misplaced_attentions(model, as_configured)
    if problems:
        raise JaxModelsError(
            "This model's weights no longer match its config, so it wouldn't load as it is:",
            problems,
            "Number its layers from 0 without gaps, and give it a config that describes them: "
            "model.config = dataclasses.replace(model.config, ...).",
        )


def _misplaced_attentions(model: Model, as_configured: Model) -> list[str]:
    """No file has these settings, so a moved block would load with those of its new place."""
    configured = find_nodes(as_configured, Attention)
    problems = []
    for path, attention in find_nodes(model, Attention).items():
        if path not in configured:
            continue
        for name in ("window", "rotary", "scale"):
            actual, expected = getattr(attention, name), getattr(configured[path], name)
            if actual != expected:
                problems.append(f"{path} has {name}={actual}, and by the config {expected}")
    return problems


def write_model(
    model: Model,
    tensors: Mapping[str, Tensor],
    folder: Location,
    tokenizer: "SavableTokenizer | None",
    shard_size: int,
    progress: bool,
) -> None:
    """`model` may be abstract, since `tensors` has its weights, by their paths."""
    is_quantized = bool(schemes_in(tensors))
    names = names_in_files(model, is_quantized=is_quantized)
    reason = model.checkpoint_names.why_not_portable(model.config)
    if reason is not None:
        message = f"{reason}, so it refuses this folder, which only jm.load opens."
        warnings.warn(message, stacklevel=3)

    stored = _as_in_files(model, names, tensors)
    config = _config_entries(model, stored)
    stored |= tower_tensors(model, names, encoded=is_quantized)
    if is_quantized:
        stored, config["quantization_config"] = quantized_files(stored, names)
    shards = _shards(stored, shard_size)

    small_files, side_shards = split_side_files(model.side_files)
    small_files["config.json"] = config
    small_files |= _generation_config_file(model, getattr(tokenizer, "eos_token_id", None))
    if len(shards) > 1:
        small_files[_INDEX] = _index(shards)
    outdated = [*MODEL_FILES, *model.side_file_names]
    write_folder(
        model.mesh, folder, small_files, shards | side_shards, outdated, tokenizer, progress
    )


def _as_in_files(
    model: Model, names: CheckpointNames, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """`tensors` renamed, fused and stacked. Quantized ones stay encoded."""
    quantized = {names.plain(names.in_file(path)) for path in schemes_in(tensors)}
    stored: dict[str, Tensor] = {}
    for name, file_tensor in file_layout(model, names, quantized).items():
        if names.plain(name) in quantized:
            stored[name] = file_tensor.join_codes(tensors)
        else:
            stored[name] = file_tensor.join(tensors)
    if not model.config.tie_word_embeddings:
        stored |= {twin: stored[name] for name, twin in names.twins.items() if name in stored}
    return stored


def _config_entries(model: Model, stored: Mapping[str, Tensor]) -> JsonObject:
    entries = model.config.to_dict()
    entries = {key: value for key, value in entries.items() if key not in CONFIG_KEYS}
    if model.config.composite is not None:
        entries = model.config.composite.around(entries)
    if is_ours(type(model)):  # it names Python files that aren't saved. transformers has the class
        entries.pop("auto_map", None)
    dtype = main_dtype(model.checkpoint_names, stored).name  # a user may have cast the weights
    return entries | {"architectures": [architecture(model)], "dtype": dtype, "torch_dtype": dtype}


def _generation_config_file(model: Model, eos: int | None) -> JsonObject:
    """We stop at the tokenizer's EOS, but transformers does only if a config names it."""
    if not isinstance(model, CausalLM) or eos is None or eos >= model.config.vocab_size:
        return {}
    generation_config = stopping_at(model, {eos})
    if generation_config == model.generation_config:
        return {}
    return {GENERATION_CONFIG: generation_config}


def _shards(tensors: Mapping[str, Tensor], shard_size: int) -> dict[str, dict[str, Tensor]]:
    """The tensors of each file, by its name. One that is larger than a shard has its own."""
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = shard_size
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, start=1)
    }


def _index(shards: Mapping[str, Mapping[str, Tensor]]) -> JsonObject:
    total_size = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    return {"metadata": {"total_size": total_size}, "weight_map": weight_map}
