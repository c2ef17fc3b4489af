"""`jm.load`: from a hub name, a folder or a transformers model to weights on a mesh.

It builds the model abstractly first, so that all that can fail without the weights does so before
their download. Then it matches the files' tensors to that model, and fills it.
"""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmodels.checkpoints.matching import Match, head_differs_from_embedding, match
from jaxmodels.checkpoints.memory_check import require_memory
from jaxmodels.checkpoints.quantized.reading import storable
from jaxmodels.checkpoints.source import Checkpoint, Source, open_checkpoint
from jaxmodels.errors import JaxModelsError, Json, require_seed, unknown
from jaxmodels.layers.experts import require_runnable_experts
from jaxmodels.layers.serialized.swapping import in_pieces
from jaxmodels.modeling.abstract import build_abstract
from jaxmodels.modeling.base import DTYPES, Model, float_dtype, main_dtype
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.frozen_json import frozen
from jaxmodels.modeling.side_files import TOWERS
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.progress import progress_bar
from jaxmodels.quantization.quantize import quantized_tensors, schemes_in, schemes_of
from jaxmodels.sharding.axes import Rules, check_rules
from jaxmodels.sharding.parameters import named_params
from jaxmodels.sharding.tensors import Tensor, fill, initial_tensors, named_parts

LoadedModel = Any  # a `Model`, of a class that only its config.json tells


def load(
    source: Source,
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "auto",
    revision: str | None = None,
    architecture: str | type[Model] | None = None,
    config: Config | None = None,
    check_config: bool = True,
    quantize: str | None = None,
    serialize: int | None = None,
    scan_layers: bool = False,
    adapters: Mapping[str, Json] | None = None,
    labels: Sequence[str] | None = None,
    fresh: str | None = None,
    seed: int = 0,
    rules: Rules | None = None,
    progress: bool = True,
    abstract: bool = False,
) -> LoadedModel:
    """Load a model, reading each device's slice of the weights straight from the files.

    Args:
        source: A name on the Hugging Face Hub, a folder, or a transformers model. For a LoRA
            adapter, its base model is loaded too.
        mesh: Where the weights go. By default, on one device.
        dtype: "float32", "bfloat16", "float16", or "auto" for the checkpoint's own.
        revision: A branch, tag or commit on the hub.
        architecture: A class, or its name, to use in place of the config's `architectures`. It
            may be a class of your own, whose modules have the checkpoint's names.
        config: One of our configs, to use in place of the checkpoint's.
        check_config: Whether to refuse tensors that the config has no place for, other than
            heads, and a GPT-Neo checkpoint that fails `jm.check_finetuneanon_config`.
        quantize: "int8", "int4" or "w4a16" stores the large weights in 8 or 4 bits. `dtype` is
            then what the model computes in. A checkpoint that is already quantized needs none.
        serialize: Keep the embedding matrix and the head in this many pieces on each device.
        scan_layers: Run the layers with `lax.scan`. Compiling then takes no longer for a deep
            model than for a shallow one, but decoding may be slower.
        adapters: For a family with bottleneck adapters, the config's `adapter_config`.
        labels: The classes of its classifier, if it has one.
        fresh: Create the "adapters" or the "head" that the checkpoint lacks, ready to be trained.
            A classifier for other `labels` is replaced.
        seed: For the weights that `fresh` creates.
        rules: Which named axis goes on which mesh axis, if those aren't called "tp" and "dp".
        progress: Whether to show a progress bar on standard error.
        abstract: Read the configs and check the options, but fetch no weights. The model then has
            only shapes, in the dtype that the config states or else float32.

    Returns:
        A model of the class that the config's `architectures` names.

    Raises:
        JaxModelsError: Listing every problem, if the checkpoint is broken or unsupported,
            or saying what to change if it doesn't fit.
    """
    chosen = chosen_dtype(dtype)
    storage = WeightStorage(quantize, serialize, scan_layers)
    check_rules(mesh, Rules() if rules is None else rules)
    require_seed(seed)

    checkpoint = open_checkpoint(source, revision, architecture, config, check_config)
    if adapters is not None:
        checkpoint = checkpoint.with_adapters(adapters)
    if labels is not None:
        has_other_labels = frozen(labels) != checkpoint.config.labels
        new_head = fresh == "head" and (has_other_labels or checkpoint.has_another_classifier)
        checkpoint = checkpoint.with_labels(labels, new_head=new_head)

    # Without the weights, the dtype is known only if the caller or the config states it.
    known_dtype = checkpoint.dtype if chosen is None else chosen.name
    model = checkpoint.abstract_model(storage, mesh, rules, known_dtype or "float32")
    _require_can_create(model, fresh)
    if checkpoint.lora is not None:
        model = checkpoint.lora.attach(model)
    require_runnable_experts(model)
    if abstract:
        return model
    require_memory(checkpoint, storage, mesh, rules, known_dtype or "bfloat16")  # at the least

    supplied = () if checkpoint.lora is None or fresh else checkpoint.lora.head_paths(model)
    checkpoint, tensors, fresh_paths = read_checkpoint(checkpoint, chosen, fresh, supplied)
    model_dtype = str(checkpoint.dtype)
    require_memory(checkpoint, storage, mesh, rules, model_dtype)
    model = checkpoint.abstract_model(storage, mesh, rules, model_dtype)
    tensors = in_pieces(model, tensors) | initial_tensors(model, fresh_paths, seed)
    if storage.quantize:
        unquantized = checkpoint.unquantized_abstract_model(dtype=model_dtype)
        tensors = quantized_tensors(unquantized, tensors, schemes_of(model))
    model = _filled(model, tensors, progress)
    return model if checkpoint.lora is None else checkpoint.lora.attach(model)


def _filled(model: Model, tensors: Mapping[str, Tensor], progress: bool) -> Model:
    total_bytes = sum(tensor.nbytes for tensor in tensors.values())
    with progress_bar("Loading weights", total_bytes, progress) as bar:
        return fill(model, tensors, advance=bar.update)


def chosen_dtype(dtype: DTypeLike) -> np.dtype | None:
    """The caller's `dtype`, checked, or None for "auto"."""
    if isinstance(dtype, str) and dtype == "auto":
        return None
    return float_dtype(dtype)


def _require_can_create(model: Model, fresh: str | None) -> None:
    if fresh is None:
        return
    patterns = model.checkpoint_names.fresh
    if fresh not in tuple(patterns):
        raise JaxModelsError(unknown("For this model, fresh", fresh, [*patterns, "None"]))
    if not any(re.search(patterns[fresh], path) for path in named_params(model)):
        raise JaxModelsError(f'fresh="{fresh}" has nothing to create: this model has no {fresh}.')


class CheckpointTensors(NamedTuple):
    checkpoint: Checkpoint  # as its weights show it to be
    tensors: dict[str, Tensor]  # under the model's paths
    fresh_paths: list[str]  # what the files lack, for the caller to create


def read_checkpoint(
    checkpoint: Checkpoint, chosen: np.dtype | None, fresh: str | None, supplied: Collection[str]
) -> CheckpointTensors:
    """Find the model's tensors in the files. Their values are read later, as they are needed.

    The returned checkpoint has the model's `dtype`, and each tensor the one that will hold it.

    Args:
        checkpoint: Its weights are downloaded now, if need be.
        chosen: The dtype that the caller asked for, if any.
        fresh: The kind of weights that the files may lack.
        supplied: The paths of a head that an adapter brings, so that the files may lack it too.
    """
    try:
        checkpoint, tensors, fresh_paths = _matched(checkpoint, "head" if supplied else fresh)
    except JaxModelsError:
        if checkpoint.bare_class is None or fresh or supplied:
            raise
        bare = replace(checkpoint, model_class=checkpoint.bare_class)
        checkpoint, tensors, fresh_paths = _matched(bare, fresh=None)
    if supplied:
        _require_supplied(checkpoint, fresh_paths, supplied)

    stored_dtype, quantized = _stored_dtype(checkpoint, tensors), schemes_in(tensors)
    if chosen is None:
        chosen = _automatic_cast(checkpoint, stored_dtype, is_quantized=bool(quantized))
    model_dtype = stored_dtype if chosen is None else chosen
    model = checkpoint.unquantized_abstract_model(dtype=model_dtype)
    to_cast: Collection[str] = tensors
    if chosen is None:  # beside codes, only a tensor in float32 keeps its own dtype
        narrow = {name for name, tensor in tensors.items() if tensor.dtype != np.float32}
        to_cast = {*quantized, *narrow} if quantized else ()
    tensors = _cast(model, storable(model, tensors), to_cast)

    schemes = schemes_in(tensors)
    checkpoint = replace(checkpoint, dtype=model_dtype.name, schemes=lambda _: schemes)
    return CheckpointTensors(checkpoint, tensors, fresh_paths)


def _matched(checkpoint: Checkpoint, fresh: str | None) -> CheckpointTensors:
    """It raises unless the files have what the model needs, and little else."""
    family_names = checkpoint.model_class.checkpoint_names
    weights = checkpoint.weights()
    composite = checkpoint.config.composite
    weights = weights.unwrapped(family_names.to_read(weights.shapes).within(composite))
    names = family_names.to_read(weights.shapes).within(composite)
    try:
        config = family_names.config_for(checkpoint.config, weights.shapes)
    except JaxModelsError as error:
        raise checkpoint.refusal(weights.problems + error.problems) from None
    if config.tie_word_embeddings and head_differs_from_embedding(names, weights):
        _warn(
            f"{checkpoint.name} ties its head to its embedding matrix, but they differ, so both "
            "are kept."
        )
        config = replace(config, tie_word_embeddings=False)

    matched = match(build_abstract(checkpoint.model_class, config), weights, names, fresh)
    problems = weights.problems + matched.problems
    if problems:
        unused = _not_used(matched.unused + matched.other_heads)
        raise checkpoint.refusal(problems + unused, matched.advice)
    _refuse_or_warn_of_unused(checkpoint, matched)
    fresh_paths = [] if fresh is None else matched.absent.get(fresh, [])
    if weights.towers is not None:
        side_files = {**checkpoint.side_files, TOWERS: weights.towers}
        checkpoint = replace(checkpoint, side_files=side_files)
    return CheckpointTensors(replace(checkpoint, config=config), matched.tensors, fresh_paths)


def _refuse_or_warn_of_unused(checkpoint: Checkpoint, matched: Match) -> None:
    unused = matched.unused + matched.other_heads
    refused = {"all": unused, "inner": matched.unused, "none": []}[checkpoint.refuses_unused]
    if refused:
        raise checkpoint.refusal(
            _not_used(refused),
            "The results could differ without them, so check the config and the architecture. "
            "To leave them out all the same, load with check_config=False.",
        )
    if unused:
        _warn(f"{checkpoint.name} holds tensors that the model doesn't use: {', '.join(unused)}")


def _not_used(names: list[str]) -> list[str]:
    return [f"{name} isn't used" for name in names]


def _require_supplied(
    checkpoint: Checkpoint, absent_paths: list[str], supplied: Collection[str]
) -> None:
    lost = [path for path in absent_paths if path not in supplied]
    if lost:
        raise checkpoint.refusal(
            [f"neither the adapter nor its base has {path}" for path in lost],
            "The adapter was trained with values that are lost. To train new ones, load with "
            'fresh="head".',
        )


def _stored_dtype(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> np.dtype:
    """That of most of the weights, among those that aren't quantized if there are any."""
    quantized = schemes_in(tensors)
    unquantized = {path: tensor for path, tensor in tensors.items() if path not in quantized}
    return main_dtype(checkpoint.model_class.checkpoint_names, unquantized or tensors)


def _automatic_cast(
    checkpoint: Checkpoint, stored: np.dtype, is_quantized: bool
) -> np.dtype | None:
    """What dtype="auto" casts the weights to. With None, each keeps the dtype that it has."""
    stated = checkpoint.dtype
    if stated is None and stored.name not in DTYPES:
        return float_dtype("float32")
    if stated is None or stated == stored.name:
        return None
    # The config decides, as in transformers. Only float32 is sure to lose nothing.
    if stated != "float32" and not is_quantized:
        _warn(f"{checkpoint.name} stores {stored} weights, but its config asks for {stated}.")
    return float_dtype(stated)


def _cast(model: Model, tensors: Mapping[str, Tensor], paths: Collection[str]) -> dict[str, Tensor]:
    """Those at `paths`, and any with a dtype of their own, get the dtype that `model` declares."""
    result = dict(tensors)
    for path, param in named_params(model).items():
        parts = tensors.keys() & named_parts(path, param)
        if any(name in paths for name in parts) or model.checkpoint_names.has_own_dtype(path):
            for name in parts:
                result[name] = tensors[name].astype(param.dtype)
    return result


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
