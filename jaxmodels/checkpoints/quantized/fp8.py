"""FP8 weights in E4M3, with a scale for the whole, for each output or for each block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmodels.checkpoints.quantized.method import (
    FLOATS,
    Kind,
    Method,
    StoredModule,
    for_each_output,
    is_listed,
)
from jaxmodels.quantization.scheme import Activations, Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor

_MXFP8_BLOCK = 1, 32


class Fp8(Method):
    markers = ("weight_scale_inv", "weight_scale")  # both multiply, whatever the first suggests

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.setting("fmt", "e4m3", "e4m3")
        self.setting("scale_fmt", "float", "float")
        self.refuse("kv_cache_scheme")
        self.is_static = (
            self.setting("activation_scheme", "dynamic", "dynamic", "static") == "static"
        )
        stated = config.get("weight_block_size")
        self.stated_block = None if stated is None else self.block("weight_block_size", stated)
        if self.stated_block == _MXFP8_BLOCK:
            self.problems.append("MXFP8, whose scales are powers of two in bytes, isn't supported")
        self.skipped = self.names("modules_to_not_convert") + self.names("ignored_layers")

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        is_quantized = kind == "projection" and not is_listed(module, self.skipped)
        return self._scheme(self.stated_block) if is_quantized else None

    def read(self, module: StoredModule) -> QuantizedTensor:
        codes = module.take("weight", ("float8_e4m3fn",), (None, None))
        (outputs, inputs), block = codes.shape, self.stated_block
        suffix = next(filter(module.has, self.markers))
        if suffix == "weight_scale_inv" and "weight_block_size" not in self.config:
            block = 128, 128  # transformers' default
        scheme, shapes = self._scheme(block), [(outputs, 1), (outputs,), (), (1,), (1, 1)]
        if block is not None:
            shapes = [(-(-outputs // block[0]), scheme.groups(inputs))]
        scales, shared = module.take(suffix, FLOATS, *shapes), {}
        if module.kind == "embedding":
            scheme = replace(scheme, activations=None)
        elif self.is_static:
            name = "activation_scale" if module.has("activation_scale") else "input_scale"
            shared["input_scale"] = module.input_scale(name)

        def by_output() -> Arrays:
            each = for_each_output(scales.read(), outputs, scheme).astype(np.float32)
            return {"codes": codes.read(), "scales": each}

        return QuantizedTensor.of(codes.shape, scheme, by_output, shared.copy)

    def _scheme(self, block: tuple[int, int] | None) -> Scheme:
        rows, group = block or (1, None)
        inputs = Activations("fp8", None if self.is_static else group, self.is_static)
        return Scheme("fp8", group, activations=inputs, block_rows=rows)
