"""Finding the weights in a folder or a live transformers model."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.folder import WEIGHT_FILES, Folder, refuse_lfs_pointer
from jaxmodels.checkpoints.safetensors_file import read_safetensors
from jaxmodels.checkpoints.torch_file import read_torch
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.sharding.tensors import Tensor


class TransformersModel(Protocol):
    config: Any

    def state_dict(self) -> Any: ...


@dataclass
class Weights:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    # Names that a problem above already accounts for, so that they aren't called missing too.
    lost: set[str] = field(default_factory=set)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.lost, ()) | {name: t.shape for name, t in self.tensors.items()}

    def unwrapped(self, names: CheckpointNames) -> "Weights":
        """Without what a training wrapper put before every name, such as `module.`."""
        embedding = f".{names.embedding}"
        if any(names.plain(name) == names.embedding for name in self.shapes):
            return self
        for name in (name for name in self.shapes if name.endswith(embedding)):
            wrapper = name.removesuffix(names.embedding).removesuffix(names.prefix)
            if all(each.startswith(wrapper) for each in self.shapes):
                tensors = {n.removeprefix(wrapper): t for n, t in self.tensors.items()}
                return Weights(tensors, self.problems, {n.removeprefix(wrapper) for n in self.lost})
        return self


def folder_weights(folder: Folder) -> Weights:
    """The first set of files that `folder` has. Raises if nothing at all can be read."""
    file = next((name for name in WEIGHT_FILES if name in folder.files), None)
    if file is None:
        raise folder.missing(_why_no_weights(folder))
    if not file.endswith(".json"):
        return Weights(_read(folder, file))

    index = folder.json(file).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(v, str) for v in index.values()):
        raise JaxModelsError(f"{file} needs a weight_map from tensor names to file names")
    weights = Weights()
    for shard in sorted(set(index.values())):
        names = [name for name, home in index.items() if home == shard]
        try:
            tensors = _read(folder, shard)
        except JaxModelsError as error:
            weights.problems += [line for line in error.problems if line not in weights.problems]
            weights.lost.update(names)
            continue
        # Only what the index assigns to this shard: folders often hold stale copies.
        weights.tensors |= {name: tensors[name] for name in names if name in tensors}
        absent = [name for name in names if name not in tensors]
        weights.problems += [f"{name} isn't in {shard}, where {file} puts it" for name in absent]
        weights.lost.update(absent)
    return weights


def _read(folder: Folder, file: str) -> dict[str, Tensor]:
    # Judged by the name, not the resolved path: the hub's cache is made of links that lead out.
    if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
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


def live_weights(model: Any) -> Weights:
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


def _numpy(tensor: Any) -> np.ndarray:
    # torch hands over no bfloat16, but float32 holds every such value exactly.
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy(force=True)
