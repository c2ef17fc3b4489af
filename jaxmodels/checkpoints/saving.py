"""`jm.save`: from weights on any mesh to a folder that transformers opens."""

import warnings
from collections.abc import Mapping
from typing import Any

from jaxmodels.checkpoints.embedding_files import split_side_files
from jaxmodels.checkpoints.matching import match
from jaxmodels.checkpoints.quantized.reading import CONFIG_KEYS, MODELOPT_FILE
from jaxmodels.checkpoints.quantized.writing import quantized_files
from jaxmodels.checkpoints.stopping import stopping_at
from jaxmodels.checkpoints.weights import Weights
from jaxmodels.checkpoints.writing import write_folder
from jaxmodels.display import parse_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.serialized.swapping import plain_layers
from jaxmodels.locations.paths import Location
from jaxmodels.lora.adapt import lora_layers, without_lora
from jaxmodels.modeling.abstract import outline_of
from jaxmodels.modeling.base import (
    GENERATION_CONFIG,
    Model,
    file_tensors,
    main_dtype,
    require_weights,
)
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.file_layout import file_layout
from jaxmodels.modeling.registry import architecture
from jaxmodels.quantization.quantize import schemes_in
from jaxmodels.sharding.parameters import find_nodes
from jaxmodels.sharding.tensors import Tensor, to_tensors

MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-#####-of-#####.safetensors".replace("#", "[0-9]"),
    "generation_config.json",
    "modules.json",
    MODELOPT_FILE,
)


def save(
    model: Model,
    folder: Location,
    *,
    tokenizer: Any = None,
    max_shard_size: int | str = "5GB",
    progress: bool = True,
) -> None:
    """Write `model` as a Hugging Face folder, at true shapes whatever its mesh.

    A model already in the folder is replaced, and other files are left alone. If saving fails,
    the folder stays as it was. A quantized model stays quantized, in compressed-tensors' format
    where that can hold it. One tensor at a time is in host memory.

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
    limit, plain = parse_size("max_shard_size", max_shard_size), plain_layers(model)
    write_model(plain, to_tensors(plain), folder, tokenizer, limit, progress)


def require_savable(model: Model) -> None:
    """Refuse a model that its own config wouldn't load. An abstract one can be checked too."""
    names = model.checkpoint_names.to_write(model.config)
    weights = Weights(file_tensors(without_lora(model)))
    outline = outline_of(type(model), model.config)
    found = match(outline, weights, names, fresh=None)
    problems = found.problems + [f"{name} has no place" for name in found.unused]
    if problems := problems or _misplaced_attentions(model, outline):
        raise JaxModelsError(
            "This model's weights no longer match its config, so it wouldn't load as it is:",
            problems,
            "Number its layers from 0 without gaps, and give it a config that describes them: "
            "model.config = dataclasses.replace(model.config, ...).",
        )


def _misplaced_attentions(model: Model, outline: Model) -> list[str]:
    """No file has these settings, so a moved block would load with those of its new place."""
    configured = find_nodes(outline, Attention)
    return [
        f"{path} has {name}={actual}, and by the config {expected}"
        for path, attention in find_nodes(model, Attention).items()
        if path in configured
        for name in ("window", "rotary", "scale")
        if (actual := getattr(attention, name)) != (expected := getattr(configured[path], name))
    ]


def write_model(
    model: Model,
    ours: Mapping[str, Tensor],
    folder: Location,
    tokenizer: Any,
    shard_size: int,
    progress: bool,
) -> None:
    """`model` may be abstract, since `ours` has its tensors, by their paths."""
    names = model.checkpoint_names.to_write(model.config)
    coded = {names.plain(names.in_file(path)) for path in schemes_in(ours)}
    tensors: dict[str, Tensor] = {
        name: each.join_codes(ours) if names.plain(name) in coded else each.join(ours)
        for name, each in file_layout(model, names, coded).items()
    }
    if not model.config.tie_word_embeddings:
        twins = model.checkpoint_names.twins
        tensors |= {twin: tensors[name] for name, twin in twins.items() if name in tensors}
    dtype = main_dtype(model.checkpoint_names, tensors).name  # a user may have cast the weights
    config = {key: value for key, value in model.config.to_dict().items() if key not in CONFIG_KEYS}
    config |= {"architectures": [architecture(model)], "dtype": dtype, "torch_dtype": dtype}
    if coded:
        tensors, config["quantization_config"] = quantized_files(tensors, names)
    shards = _shards(tensors, shard_size)
    if reason := names.why_not_portable(model.config):
        warnings.warn(
            f"{reason}, so it refuses this folder, which only jm.load opens.", stacklevel=3
        )
    files, side_shards = split_side_files(model.side_files)
    files["config.json"] = config
    # We stop at the tokenizer's EOS. transformers does only if a config names it.
    eos = getattr(tokenizer, "eos_token_id", None)
    if isinstance(model, CausalLM) and eos is not None and eos < model.config.vocab_size:
        generation_config = stopping_at(model, {eos})
        if generation_config != model.generation_config:
            files[GENERATION_CONFIG] = generation_config
    if len(shards) > 1:
        files["model.safetensors.index.json"] = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {name: file for file, shard in shards.items() for name in shard},
        }
    outdated = *MODEL_FILES, *model.side_file_names
    write_folder(model.mesh, folder, files, shards | side_shards, outdated, tokenizer, progress)


def _shards(tensors: Mapping[str, Tensor], limit: int) -> dict[str, dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = []
    room = -1
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = limit
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": s for i, s in enumerate(shards, 1)}
