"""FP8 weights in E4M3, with a scale for the whole, for each output or for each block.

Those in blocks, as the largest models are published, are also written in this format.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from jaxmodels.checkpoints.quantized.method import (
    FLOATS,
    Kind,
    Method,
    ShapePattern,
    StoredModule,
    for_each_output,
    is_listed,
)
from jaxmodels.checkpoints.quantized.settings import Settings
from jaxmodels.errors import JsonObject
from jaxmodels.quantization.scheme import Activations, Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor
from jaxmodels.sharding.tensors import Tensor

_MXFP8_BLOCK = (1, 32)
_TRANSFORMERS_DEFAULT_BLOCK = (128, 128)


class Fp8(Method):
    markers = ("weight_scale_inv", "weight_scale")  # both multiply, whatever the first suggests

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require("fmt", "e4m3")
        settings.refuse("kv_cache_scheme")
        activations = settings.choice("activation_scheme", "dynamic", "static", default="dynamic")
        self.is_static = activations == "static"
        has_block = settings.get("weight_block_size") is not None
        self.stated_block = settings.block("weight_block_size") if has_block else None
        scale_format = settings.choice("scale_fmt", "float", "ue8m0", default="float")
        self.power_of_two = scale_format == "ue8m0"
        if self.power_of_two and (self.is_static or not has_block):
            settings.note("scale_fmt='ue8m0' is supported only for blocks with dynamic activations")
        if self.stated_block == _MXFP8_BLOCK:
            settings.note("MXFP8, whose scales are powers of two in bytes, isn't supported")
        self.skipped = settings.names("modules_to_not_convert") + settings.names("ignored_layers")

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        is_quantized = kind == "projection" and not is_listed(module, self.skipped)
        return self._scheme(self.stated_block) if is_quantized else None

    def read(self, module: StoredModule) -> dict[str, Tensor]:
        codes = module.take("weight", ("float8_e4m3fn",), (None, None))
        outputs, inputs = codes.shape
        suffix = next(filter(module.has, self.markers))
        block = self.stated_block
        if suffix == "weight_scale_inv" and "weight_block_size" not in self.settings.entries:
            block = _TRANSFORMERS_DEFAULT_BLOCK
        scheme = self._scheme(block)

        shapes: list[ShapePattern] = [(outputs, 1), (outputs,), (), (1,), (1, 1)]
        if block is not None:
            shapes = [(-(-outputs // block[0]), scheme.groups(inputs))]
        scales = module.take(suffix, FLOATS, *shapes)

        by_input = {}
        if module.kind == "embedding":
            scheme = replace(scheme, activations=None)
        elif self.is_static:
            name = "activation_scale" if module.has("activation_scale") else "input_scale"
            by_input["input_scale"] = module.take_input_scale(name)

        def by_output() -> Arrays:
            output_scales = for_each_output(scales.read(), outputs, scheme).astype(np.float32)
            return {"codes": codes.read(), "scales": output_scales}

        weight = QuantizedTensor.of(codes.shape, scheme, by_output, by_input.copy)
        return {module.weight_name: weight}

    def _scheme(self, block: tuple[int, int] | None) -> Scheme:
        block_rows, group_size = block or (1, None)
        input_group = None if self.is_static else group_size
        activations = Activations("fp8", input_group, self.is_static, self.power_of_two)
        return Scheme("fp8", group_size, activations=activations, block_rows=block_rows)


def is_in_blocks(scheme: Scheme) -> bool:
    """Whether `block_fp8_files` can hold it."""
    rounding = scheme.activations
    if scheme.type != "fp8" or scheme.block_rows == 1 or scheme.zero_points or rounding is None:
        return False
    return (rounding.type, rounding.group_size, rounding.static) == (
        "fp8",
        scheme.group_size,
        False,
    )


def block_fp8_files(
    tensors: Mapping[str, Tensor], scheme: Scheme, head: str
) -> tuple[dict[str, Tensor], JsonObject]:
    """The tensors to write for these, of which the quantized ones have `scheme`, and the config."""

    def read(weight: QuantizedTensor, name: str, row_step: int) -> np.ndarray:
        return weight.by_output()[name][::row_step]

    files: dict[str, Tensor] = {}
    plain = {head} - tensors.keys()  # a tied one
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedTensor):
            outputs, inputs = tensor.shape
            grid = -(-outputs // scheme.block_rows), scheme.groups(inputs)
            read_scales = partial(read, tensor, "scales", scheme.block_rows)
            files[name] = Tensor(tensor.shape, scheme.code_dtype, partial(read, tensor, "codes", 1))
            files[f"{name}_scale_inv"] = Tensor(grid, np.dtype("float32"), read_scales)
            continue
        files[name] = tensor
        if len(tensor.shape) == 2:
            plain.add(name)

    config: JsonObject = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [scheme.block_rows, scheme.group_size],
        "modules_to_not_convert": sorted(name.removesuffix(".weight") for name in plain),
    }
    if scheme.activations is not None and scheme.activations.power_of_two:
        config["scale_fmt"] = "ue8m0"
    return files, config
