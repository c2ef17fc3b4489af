"""From a `quantization_config` and a checkpoint's tensors to quantized weights.

`quantization_method` checks the config before anything is downloaded, and `stated_schemes` sizes a
model from it. Loading then calls `quantized_weights` on the files' tensors, and `storable` once
they have the model's names.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from jaxmodels.checkpoints.folder import Folder
from jaxmodels.checkpoints.matching import fold_layers
from jaxmodels.checkpoints.quantized.bitsandbytes import BitsAndBytes
from jaxmodels.checkpoints.quantized.compressed_tensors import CompressedTensors, Jaxmodels
from jaxmodels.checkpoints.quantized.fp8 import Fp8
from jaxmodels.checkpoints.quantized.gptq import Awq, Gptq
from jaxmodels.checkpoints.quantized.method import Kind, Method, StoredModule
from jaxmodels.checkpoints.quantized.mxfp4 import Mxfp4
from jaxmodels.checkpoints.quantized.settings import Settings
from jaxmodels.checkpoints.weights import Weights
from jaxmodels.errors import JaxModelsError, Json, JsonObject, unknown
from jaxmodels.layers.stack.base import block_projections
from jaxmodels.modeling.base import Model, names_in_files
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.quantization.quantize import Schemes, schemes_in
from jaxmodels.quantization.tensor import QuantizedTensor, can_fuse
from jaxmodels.sharding.parameters import Role, named_params
from jaxmodels.sharding.tensors import Tensor, named_parts, parts_by_module

CONFIG_KEYS = ("quantization_config", "compression_config")  # the second in older files
MODELOPT_FILE = "hf_quant_config.json"
_METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "jaxmodels": Jaxmodels,
    "mxfp4": Mxfp4,
}


def quantization_method(entries: Mapping[str, Json]) -> Method | None:
    """That of a config.json, if it has one. It raises for a variant that we can't read."""
    config = _quantization_config(entries)
    if config is None:
        return None
    if not isinstance(config, dict):
        raise JaxModelsError("quantization_config must be a JSON object")
    name = str(config.get("quant_method", _implied_method(config))).lower()
    if name not in _METHODS:
        raise JaxModelsError(unknown("quant_method", name, _METHODS, guess=False))
    settings = Settings(config)
    method = _METHODS[name](settings)
    if settings.problems:
        problems = [f"quantization_config ({name}): {problem}" for problem in settings.problems]
        raise JaxModelsError("The quantization can't be read:", list(dict.fromkeys(problems)))
    return method


def _quantization_config(entries: Mapping[str, Json]) -> Json:
    return next((entries[key] for key in CONFIG_KEYS if entries.get(key)), None)


def _implied_method(config: JsonObject) -> str | None:
    """For a config without a `quant_method`."""
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in config else None


def refuse_modelopt(folder: Folder, entries: Mapping[str, Json]) -> None:
    """NVIDIA's ModelOpt describes its weights in a file of its own, and often not in the config."""
    if MODELOPT_FILE not in folder.files or _quantization_config(entries):
        return
    stated = folder.json(MODELOPT_FILE).get("quantization")
    if isinstance(stated, dict) and stated.get("quant_algo"):
        raise JaxModelsError(
            f"{MODELOPT_FILE} says that ModelOpt quantized it to {stated['quant_algo']}, which "
            f"isn't supported; choose a checkpoint in {', '.join(_METHODS)}"
        )


def stated_schemes(entries: Mapping[str, Json]) -> Callable[[Model], Schemes]:
    """What a config.json says of an abstract model's weights, for sizing it without them."""
    method = quantization_method(entries)
    return no_schemes if method is None else partial(_expected_schemes, method)


def no_schemes(model: Model) -> Schemes:
    return {}


def _expected_schemes(method: Method, model: Model) -> Schemes:
    names = names_in_files(model, is_quantized=True)
    projections = block_projections(model)
    schemes = {}
    for param_path, param in named_params(model).items():
        if param_path not in projections and param.declaration.role is not Role.EMBEDDING:
            continue
        for path in named_parts(param_path, param):
            module = names.in_file(path).removesuffix(".weight")
            kind = _kind(module, names)
            if kind == "projection" and param_path not in projections:  # a second table
                kind = "embedding"
            if scheme := method.expected(module, kind):
                schemes[path] = scheme
    return schemes


def quantized_weights(method: Method, weights: Weights, names: CheckpointNames) -> Weights:
    """With one tensor in place of the several that hold each quantized weight."""
    tensors = dict(weights.tensors)
    for name in method.modules(weights.tensors):
        _unstack(name, tensors, names)
    lost = set(weights.lost)
    problems = []
    for name in method.modules(list(tensors)):
        module = StoredModule(name, _kind(name, names), tensors, method.separator)
        try:
            tensors.update(method.read(module))
        except JaxModelsError as error:
            problems += error.problems
            lost.add(module.weight_name)
            module.discard_weight()
    return Weights(tensors, weights.problems + fold_layers(problems), lost)


def _unstack(module: str, tensors: dict[str, Tensor], names: CheckpointNames) -> None:
    """If `module` has the codes and scales of all a layer's experts, give each expert its own."""
    experts, _, projection = module.rpartition(".")
    codes = tensors.get(f"{module}.weight")
    if codes is None or len(codes.shape) != 3 or experts.rpartition(".")[2] not in names.stacked:
        return

    def read(stack: Tensor, number: int) -> np.ndarray:
        return stack.read()[number]

    for name in [name for name in tensors if name.startswith(f"{module}.")]:
        if tensors[name].shape[:1] == codes.shape[:1]:
            stack, suffix = tensors.pop(name), name.removeprefix(module)
            for number in range(codes.shape[0]):
                one = Tensor(stack.shape[1:], stack.dtype, partial(read, stack, number))
                tensors[f"{experts}.{number}.{projection}{suffix}"] = one


def storable(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors`, with those decoded that the abstract `model` doesn't hold as codes.

    Those are the small layers, which may train, and parts of a fused layer that don't agree.
    """
    result = dict(tensors)
    mixed_paths = []
    for path, param in named_params(model).items():
        parts = {name: tensors[name] for name in named_parts(path, param) if name in tensors}
        schemes = set(schemes_in(parts).values())
        if not schemes:
            continue
        rounds_inputs = any(scheme.activations for scheme in schemes)
        if len(schemes) == 1 and _modules_can_fuse(parts, parts_by_module(path, param)):
            if rounds_inputs or param.declaration.role in (Role.PROJECTION, Role.EMBEDDING):
                continue
        elif rounds_inputs:
            raise JaxModelsError(
                f"{', '.join(parts)} are one product here, so they must round their inputs "
                "alike, and they don't."
            )
        else:
            mixed_paths.append(path)
        for name, tensor in parts.items():
            if isinstance(tensor, QuantizedTensor):
                result[name] = tensor.decoded()
    if mixed_paths:
        warnings.warn(
            f"The parts of {', '.join(fold_layers(mixed_paths))} are quantized in different ways, "
            "so they are kept decoded, which takes more memory.",
            stacklevel=4,
        )
    return result


def _modules_can_fuse(tensors: Mapping[str, Tensor], modules: Sequence[Sequence[str]]) -> bool:
    """Whether the parts of each module, which `modules` names, make one quantized matrix."""
    return all(can_fuse([tensors[name] for name in names if name in tensors]) for names in modules)


def _kind(module: str, names: CheckpointNames) -> Kind:
    kinds: dict[str, Kind] = {names.embedding: "embedding", names.head: "head"}
    return kinds.get(names.plain(f"{module}.weight"), "projection")
