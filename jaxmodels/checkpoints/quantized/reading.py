"""From a `quantization_config` and a checkpoint's tensors to quantized weights."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from jaxmodels.checkpoints.folder import Folder
from jaxmodels.checkpoints.matching import fold_layers
from jaxmodels.checkpoints.quantized.bitsandbytes import BitsAndBytes
from jaxmodels.checkpoints.quantized.compressed_tensors import CompressedTensors, Jaxmodels
from jaxmodels.checkpoints.quantized.fp8 import Fp8
from jaxmodels.checkpoints.quantized.gptq import Awq, Gptq
from jaxmodels.checkpoints.quantized.method import Kind, Method, StoredModule
from jaxmodels.checkpoints.weights import Weights
from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.layers.stack.base import block_projections
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.quantization.quantize import Schemes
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
}


def quantization_method(entries: Mapping[str, Any]) -> Method | None:
    """That of a config.json, if it has one. It raises for a variant that we can't read."""
    if (config := next(filter(None, map(entries.get, CONFIG_KEYS)), None)) is None:
        return None
    if not isinstance(config, dict):
        raise JaxModelsError("quantization_config must be a JSON object")
    is_old = config.get("load_in_4bit") or config.get("load_in_8bit")  # from before it had names
    implied = "bitsandbytes" if is_old else "modelopt" if "quant_algo" in config else None
    name = str(config.get("quant_method", implied)).lower()
    if name not in _METHODS:
        raise JaxModelsError(unknown("quant_method", name, _METHODS, guess=False))
    method = _METHODS[name](config)
    if problems := [f"quantization_config ({name}): {p}" for p in dict.fromkeys(method.problems)]:
        raise JaxModelsError("The quantization can't be read:", problems)
    return method


def refuse_modelopt(folder: Folder, entries: Mapping[str, Any]) -> None:
    """NVIDIA's ModelOpt describes its weights in a file of its own, and often not in the config."""
    if MODELOPT_FILE not in folder.files or any(map(entries.get, CONFIG_KEYS)):
        return
    stated = folder.json(MODELOPT_FILE).get("quantization")
    if isinstance(stated, dict) and (algorithm := stated.get("quant_algo")):
        raise JaxModelsError(
            f"{MODELOPT_FILE} says that ModelOpt quantized it to {algorithm}, which isn't "
            f"supported; choose a checkpoint in {', '.join(_METHODS)}"
        )


def stated_schemes(entries: Mapping[str, Any]) -> Callable[[Model], Schemes]:
    """What a config.json says of an abstract model's weights, for sizing it without them."""
    method = quantization_method(entries)
    return no_schemes if method is None else partial(_expected_schemes, method)


def no_schemes(model: Model) -> Schemes:
    return {}


def _expected_schemes(method: Method, model: Model) -> Schemes:
    names, projections = model.checkpoint_names.to_write(model.config), block_projections(model)
    schemes = {}
    for path, param in named_params(model).items():
        if path in projections or param.declaration.role is Role.EMBEDDING:
            for own in named_parts(path, param):
                module = names.in_file(own).removesuffix(".weight")
                schemes[own] = method.expected(module, _kind(module, names))
    return {path: scheme for path, scheme in schemes.items() if scheme is not None}


def quantized_weights(method: Method, weights: Weights, names: CheckpointNames) -> Weights:
    """With one tensor in place of the several that hold each quantized weight."""
    left, lost, problems = dict(weights.tensors), set(weights.lost), []
    for module in method.modules(weights.tensors):
        try:
            left[f"{module}.weight"] = method.read(StoredModule(module, _kind(module, names), left))
        except JaxModelsError as error:
            problems += error.problems
            lost.add(f"{module}.weight")
            own = (n for n in weights.tensors if n.startswith(f"{module}.") and n[-5:] != ".bias")
            for name in own:
                left.pop(name, None)
    return Weights(left, weights.problems + fold_layers(problems), lost)


def storable(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors`, with those decoded that the abstract `model` doesn't hold as codes.

    Those are the small layers, which may train, and parts of a fused layer that don't agree.
    """
    result, unequal = dict(tensors), []
    for path, param in named_params(model).items():
        parts = {name: tensors[name] for name in named_parts(path, param) if name in tensors}
        coded = {name: t for name, t in parts.items() if isinstance(t, QuantizedTensor)}
        rounds_inputs = any(tensor.scheme.activations for tensor in coded.values())
        modules = (
            [parts[n] for n in names if n in parts] for names in parts_by_module(path, param)
        )
        schemes = {tensor.scheme for tensor in coded.values()}
        if coded and not (len(schemes) == 1 and all(map(can_fuse, modules))):
            if rounds_inputs:
                raise JaxModelsError(
                    f"{', '.join(parts)} are one product here, so they must round their inputs "
                    "alike, and they don't."
                )
            unequal.append(path)
        elif rounds_inputs or param.declaration.role in (Role.PROJECTION, Role.EMBEDDING):
            continue
        result |= {name: tensor.decoded() for name, tensor in coded.items()}
    if unequal:
        warnings.warn(
            f"The parts of {', '.join(fold_layers(unequal))} are quantized in different ways, so "
            "they are kept decoded, which takes more memory.",
            stacklevel=4,
        )
    return result


def _kind(module: str, names: CheckpointNames) -> Kind:
    kinds: dict[str, Kind] = {names.embedding: "embedding", names.head: "head"}
    return kinds.get(names.plain(f"{module}.weight"), "projection")
