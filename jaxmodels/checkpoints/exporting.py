"""`jm.export`: from one checkpoint to another, a tensor at a time."""

import os
from collections.abc import Mapping

from jax.typing import DTypeLike

from jaxmodels.checkpoints.folder import Folder
from jaxmodels.checkpoints.loading import chosen_dtype, read_checkpoint
from jaxmodels.checkpoints.peft import Adapter
from jaxmodels.checkpoints.saving import write_model
from jaxmodels.checkpoints.source import Checkpoint, open_checkpoint
from jaxmodels.checkpoints.tokenizer import has_tokenizer
from jaxmodels.display import parse_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import Location, require_writable, resolve
from jaxmodels.lora.adapt import task_head
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.quantization.quantize import quantized_tensors, schemes_in
from jaxmodels.quantization.tensor import QuantizedTensor
from jaxmodels.sharding.tensors import Tensor, initial_tensors


def export(
    source: Location,
    folder: Location,
    *,
    dtype: DTypeLike = "auto",
    quantize: str | None = None,
    revision: str | None = None,
    max_shard_size: int | str = "5GB",
    progress: bool = True,
) -> None:
    """Write what `jm.load`, `jm.merge_lora` and `jm.save` would, without ever holding the model.

    The tokenizer's files are copied too. If exporting fails, the folder stays as it was.

    Args:
        source: A name on the Hugging Face Hub, or a folder. A LoRA adapter is merged into its base.
            If that is quantized, the result no longer is, unless `quantize` says so.
        folder: Created if need be. A model already in it is replaced.
        dtype: "float32", "bfloat16", "float16", or "auto" for the checkpoint's own.
        quantize: "int8", "int4" or "w4a16", as in `jm.load`. It comes after any merging.
        revision: A branch, tag or commit on the hub.
        max_shard_size: In bytes, or like "500MB" or "2GiB".
        progress: Whether to show a progress bar on standard error.
    """
    if not isinstance(source, str | os.PathLike):
        raise JaxModelsError(
            "jm.export takes a hub name or a folder. To write a model, use jm.save."
        )
    if resolve(folder).is_file():
        raise JaxModelsError(f"{folder} is a file. Export to a folder.")
    wanted_dtype = chosen_dtype(dtype)
    storage = WeightStorage(quantize)
    shard_size = parse_size("max_shard_size", max_shard_size)
    require_writable(resolve(folder))
    checkpoint = open_checkpoint(source, revision)
    adapter = checkpoint.lora
    head_from_adapter = _check_before_download(checkpoint, storage, source)

    checkpoint, tensors, new_paths = read_checkpoint(
        checkpoint, wanted_dtype, None, head_from_adapter
    )
    model = checkpoint.unquantized_abstract_model(dtype=str(checkpoint.dtype))
    tensors |= initial_tensors(model, new_paths, seed=0)
    if adapter:
        model, tensors = _merged(adapter, model, tensors)
    tensors = quantized_tensors(model, tensors, storage.schemes(model, schemes_in(tensors)))
    write_model(model, tensors, folder, _tokenizer_folder(source, revision), shard_size, progress)


def _check_before_download(
    checkpoint: Checkpoint, storage: WeightStorage, source: Location
) -> set[str]:
    """Raise for all that can fail without the weights. Return the paths of an adapter's head."""
    model = checkpoint.unquantized_abstract_model()
    stored_schemes = checkpoint.schemes(model)
    adapter = checkpoint.lora
    if adapter is None:
        storage.schemes(model, stored_schemes)
        return set()
    storage.schemes(model, {})  # merging decodes the base
    head_paths = adapter.head_paths(adapter.attach(model))
    if any(scheme.activations for scheme in stored_schemes.values()):
        raise JaxModelsError(
            f"The base of {source} quantizes its activations, which a merged model wouldn't do. "
            "Export the adapter on the original base, or use it unmerged."
        )
    return head_paths


def _merged(
    adapter: Adapter, model: Model, tensors: Mapping[str, Tensor]
) -> tuple[Model, dict[str, Tensor]]:
    base = {
        path: tensor.decoded() if isinstance(tensor, QuantizedTensor) else tensor
        for path, tensor in tensors.items()
    }
    model, merged = adapter.merged(model, base)
    # What an adapter brings whole takes the model's dtype, but a small head keeps its precision.
    head = task_head(model)
    for path, tensor in merged.items():
        if tensor is not base.get(path) and path not in head:
            merged[path] = tensor.astype(model.dtype)
    return model, merged


def _tokenizer_folder(source: Location, revision: str | None) -> Folder:
    folder = Folder.find(source, revision)
    return folder.base() if folder.is_adapter and not has_tokenizer(source, revision) else folder
