"""sentence-transformers' files, which say how a model's hidden states become an embedding."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from jaxmodels.checkpoints.folder import Folder
from jaxmodels.checkpoints.weights import read_weights
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.side_files import SideWeights
from jaxmodels.sharding.tensors import Tensor

MODULES = "modules.json"
TEXT_SETTINGS = "sentence_bert_config.json"
SETTINGS = "config_sentence_transformers.json"
WEIGHTS = "model.safetensors"  # in a module's own subfolder
KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")
# Among a model's side files, in place of a `MODULES` that may exist: why it couldn't be looked for.
_DOUBT = "modules.json?"


def read_embedding_files(folder: Folder, *, has_head: bool) -> dict[str, Any]:
    if has_head and folder.is_unsure_of(MODULES):  # its own task needs none of them
        return {_DOUBT: folder.doubt_about(MODULES)}
    if not folder.has(MODULES):
        return {}
    modules = folder.json(MODULES, list)
    if not all(isinstance(m, dict) and {"path", "type"} <= m.keys() for m in modules):
        raise JaxModelsError(f'{MODULES} must list objects with a "path" and a "type"')
    files = {MODULES: modules}
    files |= {name: folder.json(name) for name in (TEXT_SETTINGS, SETTINGS) if folder.has(name)}
    for module in (module for module in modules if module["path"]):
        path = str(module["path"])
        if PureWindowsPath(path).anchor or ".." in PureWindowsPath(path).parts:
            raise JaxModelsError(f"{MODULES} names {path}, which is outside the folder")
        if not str(module["type"]).endswith(KNOWN_MODULES):  # kept only so that a save has them
            inside = (name for name in folder.files if name.startswith(f"{path}/"))
            files |= {name: folder.path(name).read_bytes() for name in inside}
            continue
        if (settings := f"{path}/config.json") in folder.files:
            files[settings] = folder.json(settings)
        stored = (f"{path}/{name}" for name in (WEIGHTS, "pytorch_model.bin"))
        if file := next((name for name in stored if name in folder.files), None):
            tensors = read_weights(folder.path(file), file)
            files[f"{path}/{WEIGHTS}"] = SideWeights({n: t.read() for n, t in tensors.items()})
    return files


def require_known_recipe(files: Mapping[str, Any]) -> None:
    """Refuse to embed with a model whose sentence-transformers files may have been missed."""
    if _DOUBT in files and MODULES not in files:
        raise JaxModelsError(files[_DOUBT])


def embedding_files(files: Mapping[str, Any]) -> dict[str, Any]:
    """Those among a model's side files."""
    names = (MODULES, TEXT_SETTINGS, SETTINGS)
    return {name: files[name] for name in files if name in names or "/" in name}


def split_side_files(files: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict]]:
    """Those to write as JSON or as they are, and those to write as safetensors."""
    shards = {
        file: {name: Tensor(x.shape, x.dtype, x.copy) for name, x in weights.arrays.items()}
        for file, weights in files.items()
        if isinstance(weights, SideWeights)
    }
    return {name: files[name] for name in files if name not in (*shards, _DOUBT)}, shards
