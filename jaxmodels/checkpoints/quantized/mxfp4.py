"""MXFP4 as transformers stores it, which is for experts alone, with a layer's all in one tensor.

A projection `x` is `x_blocks`, of (experts, outputs, groups, 16) bytes with two E2M1 codes in each,
and `x_scales`, with an exponent for each group. We hold the same bytes, a matrix for each expert.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from jaxmodels.checkpoints.quantized.method import Kind, Method, StoredModule
from jaxmodels.checkpoints.quantized.settings import Settings
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.quantization.scheme import MXFP4, Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor
from jaxmodels.sharding.tensors import Tensor

_GROUP = 32  # inputs
_GROUP_BYTES = 16
_ONE_EXPERTS_PROJECTION = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d+)\.(?P<name>\w+)")


class Mxfp4(Method):
    markers = ("blocks", "scales")
    separator = "_"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.skipped = settings.names("modules_to_not_convert")

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        is_skipped = any(fnmatchcase(f".{module}.", f"*.{name}.*") for name in self.skipped)
        return MXFP4 if _ONE_EXPERTS_PROJECTION.fullmatch(module) and not is_skipped else None

    def read(self, module: StoredModule) -> dict[str, Tensor]:
        blocks = module.take("blocks", ("uint8",), (None, None, None, _GROUP_BYTES))
        scales = module.take("scales", ("uint8",), blocks.shape[:-1])
        num_experts, outputs, groups = scales.shape

        def by_output(number: int) -> Arrays:
            codes = blocks.read()[number].reshape(outputs, -1).view(np.int8)
            return {"codes": codes, "scales": scales.read()[number]}

        experts, _, projection = module.name.rpartition(".")
        return {
            f"{experts}.{number}.{projection}.weight": QuantizedTensor.of(
                (outputs, groups * _GROUP), MXFP4, partial(by_output, number)
            )
            for number in range(num_experts)
        }


def mxfp4_files(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], JsonObject]:
    """The tensors to write for these, with each layer's experts stacked, and their config."""
    files: dict[str, Tensor] = {}
    stacks: dict[str, dict[int, QuantizedTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not isinstance(tensor, QuantizedTensor):
            files[name] = tensor
            continue
        place = _ONE_EXPERTS_PROJECTION.fullmatch(name.removesuffix(".weight"))
        if place is None or tensor.scheme != MXFP4:
            raise JaxModelsError(
                f"{name} is quantized, but a folder whose experts are in MXFP4 can hold no other "
                "quantized weights."
            )
        stacks[f"{place['experts']}.{place['name']}"][int(place["number"])] = tensor

    config = {"quant_method": "mxfp4", "modules_to_not_convert": _plain_modules(files)}
    for name, by_number in stacks.items():
        experts = [by_number[number] for number in sorted(by_number)]
        outputs, inputs = experts[0].shape
        shape = (len(experts), outputs, inputs // _GROUP)
        files[f"{name}_blocks"] = _stacked(experts, "codes", (*shape, _GROUP_BYTES))
        files[f"{name}_scales"] = _stacked(experts, "scales", shape)
    return files, config


def _plain_modules(tensors: Mapping[str, Tensor]) -> list[str]:
    """The modules that hold these matrices, and the experts of any layer that isn't quantized."""
    modules = set()
    for name, tensor in tensors.items():
        module = name.rpartition(".")[0]
        if len(tensor.shape) == 3:
            modules.add(module)
        elif len(tensor.shape) == 2 and name.endswith(".weight"):
            modules.add(re.sub(r"\.\d+\.", ".*.", module))
    return sorted(modules)


def _stacked(experts: Sequence[QuantizedTensor], array: str, shape: tuple[int, ...]) -> Tensor:
    def read() -> np.ndarray:
        stack = np.empty(shape, np.uint8)
        for number, expert in enumerate(experts):
            stack[number] = expert.by_output()[array].view(np.uint8).reshape(shape[1:])
        return stack

    return Tensor(shape, np.dtype("uint8"), read)
