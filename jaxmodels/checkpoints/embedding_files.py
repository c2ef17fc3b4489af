"""sentence-transformers' files, which say how a model's hidden states become an embedding."""

from collections.abc import Mapping

from jaxmodels.checkpoints.folder import Folder, is_outside
from jaxmodels.checkpoints.weights import read_weights
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.modeling.side_files import TOWERS, SideFile, SideWeights
from jaxmodels.sharding.tensors import Tensor

MODULES = "modules.json"
TEXT_SETTINGS = "sentence_bert_config.json"
SETTINGS = "config_sentence_transformers.json"
WEIGHTS = "model.safetensors"  # in a module's own subfolder
KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")
# Among a model's side files, in place of a `MODULES` that may exist: why it couldn't be looked for.
_DOUBT = "modules.json?"


def read_embedding_files(folder: Folder, *, has_head: bool) -> dict[str, SideFile]:
    if has_head and folder.is_unsure_of(MODULES):  # its own task needs none of them
        return {_DOUBT: folder.doubt_about(MODULES)}
    if not folder.has(MODULES):
        return {}
    modules = folder.json(MODULES, list)
    if not all(_is_module(module) for module in modules):
        raise JaxModelsError(f'{MODULES} must list objects with a "path" and a "type"')
    files = {MODULES: modules}
    files |= {name: folder.json(name) for name in (TEXT_SETTINGS, SETTINGS) if folder.has(name)}
    for module in modules:
        if module["path"]:  # the transformer itself has none
            files |= _module_files(folder, str(module["path"]), str(module["type"]))
    return files


def _is_module(entry: Json) -> bool:
    return isinstance(entry, dict) and "path" in entry and "type" in entry


def _module_files(folder: Folder, path: str, module_type: str) -> dict[str, SideFile]:
    if is_outside(path):
        raise JaxModelsError(f"{MODULES} names {path}, which is outside the folder")
    if not module_type.endswith(KNOWN_MODULES):  # kept only so that a save has them
        names = [name for name in folder.files if name.startswith(f"{path}/")]
        return {name: folder.path(name).read_bytes() for name in names}

    files = {}
    config_file = f"{path}/config.json"
    if config_file in folder.files:
        files[config_file] = folder.json(config_file)
    weights_file = folder.first_of([f"{path}/{WEIGHTS}", f"{path}/pytorch_model.bin"])
    if weights_file is not None:
        tensors = read_weights(folder.path(weights_file), weights_file)
        arrays = {name: tensor.read() for name, tensor in tensors.items()}
        files[f"{path}/{WEIGHTS}"] = SideWeights(arrays)
    return files


def require_known_recipe(files: Mapping[str, SideFile]) -> None:
    """Refuse to embed with a model whose sentence-transformers files may have been missed."""
    if _DOUBT in files and MODULES not in files:
        raise JaxModelsError(files[_DOUBT])


def embedding_files(files: Mapping[str, SideFile]) -> dict[str, SideFile]:
    """Those among a model's side files."""
    names = (MODULES, TEXT_SETTINGS, SETTINGS)
    return {name: files[name] for name in files if name in names or "/" in name}


def split_side_files(
    files: Mapping[str, SideFile],
) -> tuple[dict[str, SideFile], dict[str, dict[str, Tensor]]]:
    """Those to write as JSON or as they are, and those to write as safetensors."""
    small_files, shards = {}, {}
    for file, contents in files.items():
        if isinstance(contents, SideWeights):
            arrays = contents.arrays.items()
            shards[file] = {name: Tensor(x.shape, x.dtype, x.copy) for name, x in arrays}
        elif file not in (_DOUBT, TOWERS):
            small_files[file] = contents
    return small_files, shards
