"""From quantized weights to a checkpoint's tensors and its `quantization_config`."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.quantized.compressed_tensors import (
    DECODED_KEY,
    TYPES,
    VERSION,
    VERSION_KEY,
    CompressedTensors,
    Jaxmodels,
)
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor, pack
from jaxmodels.sharding.tensors import Tensor

_BY_INPUT = {"group_index": "weight_g_idx", "gains": "weight_gain", "input_scale": "input_scale"}


def quantized_files(
    tensors: Mapping[str, Tensor], names: CheckpointNames
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to write for these, which have their names in files, and the config for them."""
    coded = {
        n.removesuffix(".weight"): t for n, t in tensors.items() if isinstance(t, QuantizedTensor)
    }
    obstacle = next((why for each in coded.items() for why in _obstacles(*each, names)), None)
    if obstacle:
        warnings.warn(
            f"Only jaxmodels can read this folder, since compressed-tensors can't hold {obstacle}.",
            stacklevel=4,
        )
    decoded = [] if obstacle else [m for m, tensor in coded.items() if tensor.scheme.repeatable]
    files: dict[str, Tensor] = {}
    groups: dict[Scheme, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if (module := name.removesuffix(".weight")) not in coded or module in decoded:
            files[name] = tensor
            continue
        groups[coded[module].scheme].append(module)
        stored = _stored(coded[module], (Jaxmodels if obstacle else CompressedTensors).packed_name)
        files |= {f"{module}.{suffix}": each for suffix, each in stored.items()}

    matrices = [n.removesuffix(".weight") for n, t in tensors.items() if len(t.shape) == 2]
    plain = {*matrices, names.head.removesuffix(".weight")} - (coded.keys() - decoded)
    formats = {_format(scheme) for scheme in groups}
    return files, {
        "quant_method": "jaxmodels" if obstacle else "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{number}": _group(scheme) | {"targets": _targets(modules, matrices, names)}
            for number, (scheme, modules) in enumerate(groups.items())
        },
        "ignore": sorted(plain),
        VERSION_KEY: VERSION,
        DECODED_KEY: decoded,
    }


def _obstacles(module: str, tensor: QuantizedTensor, names: CheckpointNames) -> Iterator[str]:
    scheme, parts = tensor.scheme, module.split(".")
    if parts[-1] in names.transposed or {*parts} & {*names.stacked}:
        yield "this family's transposed or stacked layers"
    if scheme.gains:
        yield 'the gains of "int4" (quantize="w4a16" has none)'
    if scheme.type == "nf4":
        yield "NF4"
    if scheme.act_order:
        yield "act-order"
    if scheme.block_rows == 1 and tensor.shape[1] % (scheme.group_size or 1):
        yield f"{tensor.shape[1]} inputs in groups of {scheme.group_size}"


def _format(scheme: Scheme) -> str:
    """The one that vLLM expects for it."""
    if scheme.type == "fp8":
        return "float-quantized"
    return "int-quantized" if scheme.bits == 8 and scheme.activations else "pack-quantized"


def _group(scheme: Scheme) -> dict[str, Any]:
    def arguments(kind: str, group_size: int | None, otherwise: str) -> dict[str, Any]:
        entries = dict(zip(("type", "num_bits"), TYPES[kind], strict=True), symmetric=True)
        grouped = {"strategy": "group", "group_size": group_size}
        return entries | (grouped if group_size else {"strategy": otherwise})

    weights = arguments(scheme.type, scheme.group_size, "channel")
    if scheme.block_rows > 1:
        block = [scheme.block_rows, weights.pop("group_size")]
        weights |= {"strategy": "block", "block_structure": block}
    weights["symmetric"] = not scheme.zero_points
    weights |= {name: True for name in Jaxmodels.extra_arguments if getattr(scheme, name)}
    if scheme.act_order:
        weights["actorder"] = "group"
    inputs = None
    if rule := scheme.activations:
        inputs = arguments(rule.type, rule.group_size, "tensor" if rule.static else "token")
        inputs["dynamic"] = not rule.static
    return {"format": _format(scheme), "weights": weights, "input_activations": inputs}


def _targets(modules: list[str], matrices: Collection[str], names: CheckpointNames) -> list[str]:
    """Patterns for just these among `matrices`: one for all layers, where they are alike."""

    def pattern(module: str, number: str = r"\g<0>") -> str:
        own = re.sub(r"(?<=\.)\d+(?=\\\.)", number, re.escape(module.removeprefix(names.prefix)))
        return f"re:({re.escape(names.prefix)})?{own}$"

    any_layer = partial(pattern, number=r"\\d+")
    mixed = {any_layer(module) for module in {*matrices} - {*modules}}
    return [*dict.fromkeys(pattern(m) if any_layer(m) in mixed else any_layer(m) for m in modules)]


def _stored(tensor: QuantizedTensor, packed_name: str) -> dict[str, Tensor]:
    """The several tensors that hold it, by their suffixes."""
    (outputs, inputs), scheme = tensor.shape, tensor.scheme
    grid = -(-outputs // scheme.block_rows), scheme.groups(inputs)
    is_packed, pending = _format(scheme) == "pack-quantized", Arrays()

    def take(name: str) -> np.ndarray:
        """They are made together, and each is let go once it has been read."""
        if name not in pending:
            pending.update(tensor.by_output())
        return pending.pop(name)[:: 1 if name == "codes" else scheme.block_rows]

    def zero_words() -> np.ndarray:
        zeros = take("zeros").T
        return _words(pack(zeros) if scheme.bits == 4 else zeros, scheme.bits).T

    def words_for(count: int) -> int:
        return -(-count * scheme.bits // 32)

    stored: dict[str, tuple] = {"weight": (tensor.shape, scheme.code_dtype, partial(take, "codes"))}
    if is_packed:
        shape = outputs, words_for(inputs)
        stored = {
            packed_name: (shape, "int32", lambda: _words(take("codes"), scheme.bits)),
            "weight_shape": ((2,), "int64", partial(np.array, tensor.shape)),
        }
    stored["weight_scale"] = grid, scheme.scale_dtype, partial(take, "scales")
    if scheme.zero_points and is_packed and scheme.block_rows == 1:
        stored["weight_zero_point"] = (words_for(outputs), grid[1]), "int32", zero_words
    elif scheme.zero_points:
        stored["weight_zero_point"] = grid, "int8", partial(take, "zeros")
    for name, array in tensor.by_input().items():
        stored[_BY_INPUT[name]] = array.shape, array.dtype, array.copy
    return {n: Tensor(shape, jnp.dtype(dtype), read) for n, (shape, dtype, read) in stored.items()}


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Bytes of signed codes as int32 words, in which codes count up from the lowest level."""
    words = np.zeros((len(codes), codes.shape[1] + -codes.shape[1] % 4), np.uint8)
    np.bitwise_xor(
        codes.view(np.uint8), 0x88 if bits == 4 else 0x80, out=words[:, : codes.shape[1]]
    )
    return words.view(np.int32)
