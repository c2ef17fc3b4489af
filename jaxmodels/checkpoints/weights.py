"""Finding the weights in a folder or a live transformers model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.folder import WEIGHT_FILES, Folder, is_outside, refuse_lfs_pointer
from jaxmodels.checkpoints.safetensors_file import read_safetensors
from jaxmodels.checkpoints.torch_file import read_torch
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.side_files import Towers
from jaxmodels.sharding.tensors import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class TorchTensor(Protocol):
    """The little that is used of a `torch.Tensor`, so that torch is never imported."""

    shape: Sequence[int]
    dtype: object
    is_meta: bool

    def float(self) -> "TorchTensor": ...

    def numpy(self, *, force: bool) -> np.ndarray: ...


class TransformersModel(Protocol):
    config: "PreTrainedConfig"

    def state_dict(self) -> Mapping[str, TorchTensor]: ...


@dataclass
class Weights:
    """A checkpoint's tensors under its own names, and what went wrong in finding them."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    # Names that a problem above already accounts for, so that they aren't called missing too.
    lost: set[str] = field(default_factory=set)
    towers: Towers | None = None  # set aside, since the model doesn't run them

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        return dict.fromkeys(self.lost, ()) | shapes

    def unwrapped(self, names: CheckpointNames) -> "Weights":
        """Without what a training wrapper put before every name, such as `module.`."""
        wrapper = _wrapper_prefix(list(self.shapes), names)
        tensors = {name.removeprefix(wrapper): tensor for name, tensor in self.tensors.items()}
        lost = {name.removeprefix(wrapper) for name in self.lost}
        return replace(self, tensors=tensors, lost=lost)


def _wrapper_prefix(stored: list[str], names: CheckpointNames) -> str:
    """It shows as whatever comes before the name that the embedding matrix should have."""
    if any(names.plain(name) == names.embedding for name in stored):
        return ""
    for name in (name for name in stored if name.endswith(f".{names.embedding}")):
        for wrapper in accumulate(f"{part}." for part in name.split(".")):
            is_embedding = names.plain(name.removeprefix(wrapper)) == names.embedding
            if is_embedding and all(other.startswith(wrapper) for other in stored):
                return wrapper
    return ""


def folder_weights(folder: Folder) -> Weights:
    """The first set of files that `folder` has. Raises if nothing at all can be read."""
    file = folder.first_of(WEIGHT_FILES)
    if file is None:
        raise folder.missing(_why_no_weights(folder))
    if file.endswith(".json"):
        return _sharded_weights(folder, file)
    return Weights(_read(folder, file))


def _sharded_weights(folder: Folder, index_file: str) -> Weights:
    weight_map = folder.json(index_file).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise JaxModelsError(f"{index_file} needs a weight_map from tensor names to file names")
    weights = Weights()
    for shard in sorted(set(weight_map.values())):
        # Only what the index assigns to this shard, since folders often hold stale copies.
        names = [name for name in weight_map if weight_map[name] == shard]
        try:
            tensors = _read(folder, shard)
        except JaxModelsError as error:
            weights.problems += [line for line in error.problems if line not in weights.problems]
            weights.lost.update(names)
            continue
        for name in names:
            if name in tensors:
                weights.tensors[name] = tensors[name]
            else:
                weights.problems.append(f"{name} isn't in {shard}, where {index_file} puts it")
                weights.lost.add(name)
    return weights


def _read(folder: Folder, file: str) -> dict[str, Tensor]:
    if is_outside(file):
        raise JaxModelsError(f"the index names {file}, which is outside the folder")
    if file.removeprefix("./") not in folder.files:
        raise folder.missing(f"{file} is missing")
    return read_weights(folder.path(file), file)


def read_weights(path: Path, file: str) -> dict[str, Tensor]:
    """The tensors at `path`, which the user knows as `file`."""
    with path.open("rb") as handle:
        start = handle.read(64)
    refuse_lfs_pointer(file, start)
    if start.startswith(b"GGUF"):
        raise JaxModelsError(f"{file} is a GGUF file: use the model's safetensors release")
    return read_safetensors(path) if file.endswith(".safetensors") else read_torch(path)


def _why_no_weights(folder: Folder) -> str:
    if any(name.endswith(".gguf") for name in folder.files):
        return "its weights are GGUF files: use the model's safetensors release"
    if any(name.endswith(".safetensors") and "-of-" in name for name in folder.files):
        return "model.safetensors.index.json, which lists the shards, is missing"
    return f"there are no weights: expected one of {', '.join(WEIGHT_FILES)}"


def live_weights(model: TransformersModel) -> Weights:
    """The weights of a transformers model, through its own methods, so torch isn't imported."""
    weights = Weights()
    for name, tensor in model.state_dict().items():
        if tensor.is_meta:
            weights.problems.append(f"{name} has no data: it is offloaded or on the meta device")
            weights.lost.add(name)
        else:
            dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
            weights.tensors[name] = Tensor(tuple(tensor.shape), dtype, partial(_numpy, tensor))
    return weights


def _numpy(tensor: TorchTensor) -> np.ndarray:
    # torch hands over no bfloat16, but float32 holds every such value exactly.
    if "bfloat16" in str(tensor.dtype):
        tensor = tensor.float()
    return tensor.numpy(force=True)
