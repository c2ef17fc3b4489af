"""From quantized weights to a checkpoint's tensors and its `quantization_config`.

MXFP4 and FP8 in blocks are written as they are published. All else goes into compressed-tensors'
format, or where that can't hold it, into our extension of that format.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmodels.checkpoints.quantized.compressed_tensors import (
    DECODED_KEY,
    TYPES,
    VERSION,
    VERSION_KEY,
    CompressedTensors,
    Jaxmodels,
)
from jaxmodels.checkpoints.quantized.fp8 import block_fp8_files, is_in_blocks
from jaxmodels.checkpoints.quantized.method import sign_bits
from jaxmodels.checkpoints.quantized.mxfp4 import mxfp4_files
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.quantization.scheme import MXFP4, Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor, pack
from jaxmodels.sharding.tensors import Tensor

_BY_INPUT_SUFFIXES = {
    "group_index": "weight_g_idx",
    "gains": "weight_gain",
    "input_scale": "input_scale",
}


def quantized_files(
    tensors: Mapping[str, Tensor], names: CheckpointNames
) -> tuple[dict[str, Tensor], JsonObject]:
    """The tensors to write for these, which have their names in files, and the config for them."""
    weights = {
        name.removesuffix(".weight"): tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, QuantizedTensor)
    }
    if any(weight.scheme == MXFP4 for weight in weights.values()):
        return mxfp4_files(tensors)
    first, *others = schemes = {weight.scheme for weight in weights.values()}
    if not others and is_in_blocks(first):
        return block_fp8_files(tensors, first, names.head)
    if any(scheme.activations and scheme.activations.power_of_two for scheme in schemes):
        raise JaxModelsError(
            "A folder whose FP8 scales are powers of two can hold no other quantized weights."
        )

    obstacle = next(_obstacles(weights, names), None)
    if obstacle:
        warnings.warn(
            f"Only jaxmodels can read this folder, since compressed-tensors can't hold {obstacle}.",
            stacklevel=4,
        )
        method: type[CompressedTensors] = Jaxmodels
        decoded = []
    else:
        method = CompressedTensors
        decoded = [module for module, weight in weights.items() if weight.scheme.repeatable]
    encoded = {module: weight for module, weight in weights.items() if module not in decoded}

    files: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if module in encoded:
            stored = _stored(encoded[module], method.packed_name)
            files |= {f"{module}.{suffix}": array for suffix, array in stored.items()}
        else:
            files[name] = tensor

    matrices = [name.removesuffix(".weight") for name in tensors if len(tensors[name].shape) == 2]
    config = {
        "quant_method": "jaxmodels" if obstacle else "compressed-tensors",
        "quantization_status": "compressed",
        **_describe_modules(encoded, matrices, names),
        VERSION_KEY: VERSION,
        DECODED_KEY: decoded,
    }
    return files, config


def _obstacles(weights: Mapping[str, QuantizedTensor], names: CheckpointNames) -> Iterator[str]:
    """What compressed-tensors can't hold."""
    for module, weight in weights.items():
        scheme = weight.scheme
        inputs = weight.shape[1]
        path = module.split(".")
        if path[-1] in names.transposed or set(path) & set(names.stacked):
            yield "this family's transposed or stacked layers"
        if scheme.gains:
            yield 'the gains of "int4" (quantize="w4a16" has none)'
        if scheme.type == "nf4":
            yield "NF4"
        if scheme.act_order:
            yield "act-order"
        if scheme.block_rows == 1 and inputs % (scheme.group_size or 1):
            yield f"{inputs} inputs in groups of {scheme.group_size}"


def _describe_modules(
    encoded: Mapping[str, QuantizedTensor], matrices: Collection[str], names: CheckpointNames
) -> JsonObject:
    """The entries of the config that say which of `matrices` are quantized, and how."""
    by_scheme: dict[Scheme, list[str]] = defaultdict(list)
    for module, weight in encoded.items():
        by_scheme[weight.scheme].append(module)
    formats = {_format(scheme) for scheme in by_scheme}
    groups = [
        _config_group(scheme) | {"targets": _targets(modules, matrices, names)}
        for scheme, modules in by_scheme.items()
    ]
    return {
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": sorted({*matrices, names.head.removesuffix(".weight")} - encoded.keys()),
    }


def _format(scheme: Scheme) -> str:
    """The one that vLLM expects for it."""
    if scheme.type == "fp8":
        return "float-quantized"
    return "int-quantized" if scheme.bits == 8 and scheme.activations else "pack-quantized"


def _config_group(scheme: Scheme) -> JsonObject:
    weights = _arguments(scheme.type, scheme.group_size, ungrouped="channel")
    if scheme.block_rows > 1:
        block = [scheme.block_rows, weights.pop("group_size")]
        weights |= {"strategy": "block", "block_structure": block}
    weights["symmetric"] = not scheme.zero_points
    weights |= {name: True for name in Jaxmodels.extra_arguments if getattr(scheme, name)}
    if scheme.act_order:
        weights["actorder"] = "group"

    inputs = None
    if rounding := scheme.activations:
        ungrouped = "tensor" if rounding.static else "token"
        inputs = _arguments(rounding.type, rounding.group_size, ungrouped)
        inputs["dynamic"] = not rounding.static
    return {"format": _format(scheme), "weights": weights, "input_activations": inputs}


def _arguments(code_type: str, group_size: int | None, ungrouped: str) -> JsonObject:
    """compressed-tensors' `QuantizationArgs`. Without groups, the strategy is `ungrouped`."""
    number_type, bits = TYPES[code_type]
    arguments = {"type": number_type, "num_bits": bits, "symmetric": True}
    if group_size:
        return arguments | {"strategy": "group", "group_size": group_size}
    return arguments | {"strategy": ungrouped}


def _targets(modules: list[str], matrices: Collection[str], names: CheckpointNames) -> list[str]:
    """Patterns for just these among `matrices`: one for all layers, where they are alike."""

    def exactly(module: str) -> str:
        # transformers matches its own name for the module, and files may have another prefix.
        plain = names.plain(module)
        within = plain if module.endswith(plain) else module.removeprefix(names.prefix)
        prefixes = dict.fromkeys([names.prefix, module.removesuffix(within) or names.prefix])
        return f"re:({'|'.join(map(re.escape, prefixes))})?{re.escape(within)}$"

    def in_any_layer(module: str) -> str:
        return re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", exactly(module))

    too_wide = {in_any_layer(module) for module in set(matrices) - set(modules)}
    patterns = (
        exactly(module) if in_any_layer(module) in too_wide else in_any_layer(module)
        for module in modules
    )
    return list(dict.fromkeys(patterns))


def _stored(weight: QuantizedTensor, packed_name: str) -> dict[str, Tensor]:
    """The several tensors that hold it, by their suffixes."""
    outputs, inputs = weight.shape
    scheme = weight.scheme
    grid = (-(-outputs // scheme.block_rows), scheme.groups(inputs))
    is_packed = _format(scheme) == "pack-quantized"
    unread: Arrays = {}
    stored = {}

    def add(
        suffix: str, shape: tuple[int, ...], dtype: DTypeLike, read: Callable[[], np.ndarray]
    ) -> None:
        stored[suffix] = Tensor(shape, jnp.dtype(dtype), read)

    def take(name: str) -> np.ndarray:
        """The arrays are made together, and each is let go once it has been read."""
        if name not in unread:
            unread.update(weight.by_output())
        array = unread.pop(name)
        return array if name == "codes" else array[:: scheme.block_rows]

    def code_words() -> np.ndarray:
        return _words(take("codes"), scheme.bits)

    def zero_words() -> np.ndarray:
        zeros = take("zeros").T
        return _words(pack(zeros) if scheme.bits == 4 else zeros, scheme.bits).T

    def words_for(count: int) -> int:
        return -(-count * scheme.bits // 32)

    if is_packed:
        add(packed_name, (outputs, words_for(inputs)), "int32", code_words)
        add("weight_shape", (2,), "int64", partial(np.array, weight.shape))
    else:
        add("weight", weight.shape, scheme.code_dtype, partial(take, "codes"))
    add("weight_scale", grid, scheme.scale_dtype, partial(take, "scales"))
    if scheme.zero_points and is_packed and scheme.block_rows == 1:
        add("weight_zero_point", (words_for(outputs), grid[1]), "int32", zero_words)
    elif scheme.zero_points:
        add("weight_zero_point", grid, "int8", partial(take, "zeros"))
    for name, array in weight.by_input().items():
        add(_BY_INPUT_SUFFIXES[name], array.shape, array.dtype, array.copy)
    return stored


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Bytes of signed codes as int32 words, in which codes count up from the lowest level."""
    rows, width = codes.shape
    padded = np.zeros((rows, width + -width % 4), np.uint8)
    np.bitwise_xor(codes.view(np.uint8), sign_bits(bits), out=padded[:, :width])
    return padded.view(np.int32)
