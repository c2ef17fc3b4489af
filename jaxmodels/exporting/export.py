"""`jm.export`: from one checkpoint to another, a tensor at a time."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from jax.typing import DTypeLike

from jaxmodels.checkpoints.folder import Folder
from jaxmodels.checkpoints.loading import chosen_dtype, load, read_checkpoint
from jaxmodels.checkpoints.peft import Adapter
from jaxmodels.checkpoints.saving import write_model
from jaxmodels.checkpoints.source import Checkpoint, open_checkpoint
from jaxmodels.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from jaxmodels.display import parse_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.exporting.calibration import calibrated_tensors, require_room_for_a_block
from jaxmodels.exporting.samples import Samples, of_texts, written_by
from jaxmodels.locations.paths import Location, require_writable, resolve
from jaxmodels.lora.adapt import task_head
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.quantization.quantize import quantized_tensors, schemes_in
from jaxmodels.quantization.tensor import QuantizedTensor
from jaxmodels.sharding.tensors import Tensor, initial_tensors

Calibration = Iterable[str] | bool | None


def export(
    source: Location,
    folder: Location,
    *,
    dtype: DTypeLike = "auto",
    quantize: str | None = None,
    calibration: Calibration = None,
    revision: str | None = None,
    max_shard_size: int | str = "5GB",
    progress: bool = True,
) -> None:
    """Write what `jm.load`, `jm.merge_lora` and `jm.save` would, a tensor at a time.

    A language model's four-bit weights are calibrated, which makes them more accurate than those of
    `jm.load`. The tokenizer's files are copied too. If exporting fails, the folder stays as it was.

    Args:
        source: A name on the Hugging Face Hub, or a folder. A LoRA adapter is merged into its base.
            If that is quantized, the result no longer is, unless `quantize` says so.
        folder: Created if need be. A model already in it is replaced.
        dtype: "float32", "bfloat16", "float16", or "auto" for the checkpoint's own.
        quantize: "int8", "int4" or "w4a16", as in `jm.load`. It comes after any merging.
        calibration: Texts to calibrate on, of which the first 65,536 tokens count. By default the
            model writes its own, for which it is loaded in four bits. With False, weights are only
            rounded, as by `jm.load`.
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
    is_calibrated = _is_calibrated(checkpoint, quantize, calibration)
    samples = None
    if is_calibrated and not isinstance(calibration, bool | None):
        tokenizer = load_tokenizer(source, revision=revision)
        samples = of_texts(checkpoint.unquantized_abstract_model(), tokenizer, calibration)
    has_quantized_base = bool(checkpoint.schemes(checkpoint.unquantized_abstract_model()))

    checkpoint, tensors, new_paths = read_checkpoint(
        checkpoint, wanted_dtype, None, head_from_adapter
    )
    model = checkpoint.unquantized_abstract_model(dtype=str(checkpoint.dtype))
    # Only the weights tell whether an embedder's folder has the head that its config names.
    if is_calibrated and _is_calibrated(checkpoint, quantize, calibration) and samples is None:
        rounding = None if has_quantized_base else quantize
        writer = partial(load, source, revision=revision, dtype=dtype, quantize=rounding)
        samples = _written_by(partial(writer, progress=progress), progress)
    tensors |= initial_tensors(model, new_paths, seed=0)
    if adapter:
        model, tensors = _merged(adapter, model, tensors)
    schemes = storage.schemes(model, schemes_in(tensors))
    tokenizer_files = _tokenizer_folder(source, revision)
    with nullcontext("") if samples is None else _scratch_folder(folder) as scratch:
        if samples is None:
            tensors = quantized_tensors(model, tensors, schemes)
        else:
            assert isinstance(model, CausalLM)
            tensors = calibrated_tensors(model, tensors, schemes, samples, Path(scratch), progress)
        write_model(model, tensors, folder, tokenizer_files, shard_size, progress)


def _is_calibrated(checkpoint: Checkpoint, quantize: str | None, calibration: Calibration) -> bool:
    """It raises if calibration was asked for, or is the default, and can't be done."""
    if calibration is False:
        return False
    model = checkpoint.unquantized_abstract_model()
    if quantize not in ("int4", "w4a16"):
        obstacle = "only int4 and w4a16 are calibrated"
    elif not isinstance(model, CausalLM):
        obstacle = f"a {type(model).__name__} isn't a language model"
    elif isinstance(model, EncoderDecoder):
        obstacle = "an encoder-decoder's weights are only rounded"
    elif checkpoint.schemes(model) and checkpoint.lora is None:
        obstacle = "these weights are quantized already"
    else:
        require_room_for_a_block(model)
        return True
    if calibration is not None:
        raise JaxModelsError(f"Leave out calibration, since {obstacle}.")
    return False


def _written_by(load_model: Callable[[], CausalLM], progress: bool) -> Samples:
    try:
        return written_by(load_model(), progress)
    except JaxModelsError as error:
        raise JaxModelsError(
            f"The model couldn't write its own calibration text: {str(error).splitlines()[0]}",
            advice="Give it some with --calibration, or pass --no-calibration.",
            python_advice="Those are calibration=texts and calibration=False.",
        ) from error


def _scratch_folder(folder: Location) -> tempfile.TemporaryDirectory[str]:
    """On the disk that the result goes to, since the usual place may be in memory."""
    path = resolve(folder)
    on_disk = [path, *path.parents] if isinstance(path, Path) else []
    nearest = next((each for each in on_disk if each.is_dir()), None)
    return tempfile.TemporaryDirectory(prefix=".jaxmodels-calibration-", dir=nearest)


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
