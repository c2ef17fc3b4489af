"""`jm.load`: from a hub name, a folder or a transformers model to weights on a mesh."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmodels.checkpoints.matching import head_differs_from_embedding, match
from jaxmodels.checkpoints.memory_check import require_memory
from jaxmodels.checkpoints.quantized.reading import storable
from jaxmodels.checkpoints.source import Checkpoint, open_checkpoint
from jaxmodels.errors import JaxModelsError, require_seed, unknown
from jaxmodels.layers.experts import require_runnable_experts
from jaxmodels.layers.serialized.swapping import in_pieces
from jaxmodels.modeling.abstract import outline_of
from jaxmodels.modeling.base import DTYPES, Model, float_dtype, main_dtype
from jaxmodels.modeling.config import Config, frozen
from jaxmodels.modeling.storage import PLAIN, WeightStorage
from jaxmodels.progress import progress_bar
from jaxmodels.quantization.quantize import quantized_tensors, schemes_in, schemes_of
from jaxmodels.sharding.axes import Rules, check_rules
from jaxmodels.sharding.parameters import named_params
from jaxmodels.sharding.tensors import Tensor, fill, initial_tensors, named_parts


def load(
    source: Any,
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
    adapters: Mapping[str, Any] | None = None,
    labels: Sequence[str] | None = None,
    fresh: str | None = None,
    seed: int = 0,
    rules: Rules | None = None,
    progress: bool = True,
    abstract: bool = False,
) -> Any:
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
            model than for a shallow one, but decoding is slower.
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
    checkpoint = open_checkpoint(source, revision, architecture, config, check_config)
    if adapters is not None:
        checkpoint = checkpoint.with_adapters(adapters)
    if labels is not None:
        differ = frozen(labels) != checkpoint.config.labels
        differ |= checkpoint.has_another_classifier
        checkpoint = checkpoint.with_labels(labels, new_head=differ and fresh == "head")
    return load_checkpoint(
        checkpoint,
        mesh=mesh,
        dtype=dtype,
        storage=WeightStorage(quantize, serialize, scan_layers),
        fresh=fresh,
        seed=seed,
        rules=rules,
        progress=progress,
        abstract=abstract,
    )


def load_checkpoint(
    checkpoint: Checkpoint,
    *,
    mesh: Mesh | None,
    dtype: DTypeLike,
    storage: WeightStorage = PLAIN,
    fresh: str | None = None,
    seed: int = 0,
    rules: Rules | None = None,
    progress: bool = True,
    abstract: bool = False,
) -> Any:
    chosen = chosen_dtype(dtype)
    check_rules(mesh, Rules() if rules is None else rules)
    require_seed(seed)
    # All that can fail without the weights comes before their download.
    stated = checkpoint.dtype or "float32"
    outline = checkpoint.abstract_model(
        storage, mesh=mesh, rules=rules, dtype=stated if chosen is None else chosen
    )
    names = outline.checkpoint_names
    if fresh not in (None, *names.fresh):
        raise JaxModelsError(unknown("For this model, fresh", fresh, [*names.fresh, "None"]))
    if fresh and not any(re.search(names.fresh[fresh], path) for path in named_params(outline)):
        raise JaxModelsError(f'fresh="{fresh}" has nothing to create: this model has no {fresh}.')
    supplied: set[str] = set()  # by an adapter, so that the base may lack them
    if checkpoint.lora is not None:
        outline = checkpoint.lora.attach(outline)
        supplied = set() if fresh else checkpoint.lora.head_paths(outline)
    require_runnable_experts(outline)
    if abstract:
        return outline
    # Where only the files know their dtype, they are at least as large as in this one.
    smallest = chosen if chosen is not None else checkpoint.dtype or "bfloat16"
    require_memory(checkpoint, storage, mesh, rules, smallest)
    checkpoint, tensors, new_paths = read_checkpoint(checkpoint, chosen, fresh, supplied)
    placement: dict[str, Any] = {"mesh": mesh, "rules": rules, "dtype": checkpoint.dtype}
    require_memory(checkpoint, storage, **placement)
    model = checkpoint.abstract_model(storage, **placement)
    tensors = in_pieces(model, tensors) | initial_tensors(model, new_paths, seed)
    if storage.quantize:
        alone = checkpoint.plain_outline(dtype=checkpoint.dtype)
        tensors = quantized_tensors(alone, tensors, schemes_of(model))
    with progress_bar("Loading weights", sum(t.nbytes for t in tensors.values()), progress) as bar:
        model = fill(model, tensors, advance=bar.update)
    return model if checkpoint.lora is None else checkpoint.lora.attach(model)


def read_checkpoint(
    checkpoint: Checkpoint, chosen: np.dtype | None, fresh: str | None, supplied: Collection[str]
) -> tuple[Checkpoint, dict[str, Tensor], list[str]]:
    """The checkpoint as its weights show it to be, those under the model's paths, and fresh paths.

    Its `dtype` is now the model's, and each tensor has the dtype that the model will hold it in.
    """
    try:
        config, tensors, new_paths = _matched(checkpoint, "head" if supplied else fresh)
    except JaxModelsError:
        if checkpoint.bare_class is None or fresh or supplied:
            raise
        checkpoint = replace(checkpoint, model_class=checkpoint.bare_class)
        config, tensors, new_paths = _matched(checkpoint, None)
    if supplied and (untrained := [path for path in new_paths if path not in supplied]):
        raise checkpoint.refusal(
            [f"neither the adapter nor its base has {path}" for path in untrained],
            "The adapter was trained with values that are lost. To train new ones, load with "
            'fresh="head".',
        )
    names, coded = checkpoint.model_class.checkpoint_names, schemes_in(tensors)
    stored = main_dtype(names, {n: t for n, t in tensors.items() if n not in coded} or tensors)
    if chosen is None and coded:
        chosen = float_dtype(checkpoint.dtype or (stored if stored.name in DTYPES else "float32"))
    elif chosen is None and checkpoint.dtype not in (None, stored.name):
        chosen = float_dtype(str(checkpoint.dtype))  # the config decides, as in transformers
        if chosen != np.float32:
            _warn(f"{checkpoint.name} stores {stored} weights, but its config asks for {chosen}.")
    elif chosen is None and stored.name not in DTYPES:
        chosen = float_dtype("float32")

    checkpoint = replace(
        checkpoint, config=config, dtype=(stored if chosen is None else chosen).name
    )
    model = checkpoint.plain_outline(dtype=checkpoint.dtype)
    tensors = storable(model, tensors)
    for path, param in named_params(model).items():
        if chosen is not None or names.has_own_dtype(path):
            parts = tensors.keys() & named_parts(path, param)
            tensors |= {name: tensors[name].astype(param.dtype) for name in parts}
    schemes = schemes_in(tensors)
    return replace(checkpoint, schemes=lambda model: schemes), tensors, new_paths


def chosen_dtype(dtype: DTypeLike) -> np.dtype | None:
    """None stands for "auto"."""
    return None if isinstance(dtype, str) and dtype == "auto" else float_dtype(dtype)


def _matched(
    checkpoint: Checkpoint, fresh: str | None
) -> tuple[Config, dict[str, Tensor], list[str]]:
    """The config that describes the tensors, those under the model's names, and the fresh ones."""
    name, names = checkpoint.name, checkpoint.model_class.checkpoint_names
    weights = checkpoint.weights()
    weights = weights.unwrapped(names.to_read(weights.shapes))
    names = names.to_read(weights.shapes)
    try:
        config = names.config_for(checkpoint.config.for_tensors(weights.shapes), weights.shapes)
    except JaxModelsError as error:
        raise checkpoint.refusal(weights.problems + error.problems) from None
    if config.tie_word_embeddings and head_differs_from_embedding(names, weights):
        _warn(f"{name} ties its head to its embedding matrix, but they differ, so both are kept.")
        config = replace(config, tie_word_embeddings=False)
    found = match(outline_of(checkpoint.model_class, config), weights, names, fresh)
    unused = found.unused + found.other_heads
    refused = {"all": unused, "inner": found.unused, "none": []}[checkpoint.refuses_unused]
    if problems := weights.problems + found.problems:
        raise checkpoint.refusal(problems + [f"{n} isn't used" for n in unused], found.advice)
    if refused:
        raise checkpoint.refusal(
            [f"{tensor} isn't used" for tensor in refused],
            "The results could differ without them, so check the config and the architecture. "
            "To leave them out all the same, load with check_config=False.",
        )
    if unused:
        _warn(f"{name} holds tensors that the model doesn't use: {', '.join(unused)}")
    return config, found.tensors, found.absent.get(fresh or "", [])


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
