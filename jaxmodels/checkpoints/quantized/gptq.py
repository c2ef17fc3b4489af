"""GPTQ and AWQ. Both store (inputs, outputs) in int32 words, and a scale and zero per group."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmodels.checkpoints.quantized.method import (
    FLOATS,
    Kind,
    Method,
    StoredModule,
    is_listed,
    signed_codes,
    unpacked_words,
)
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor, pack
from jaxmodels.sharding.hosts import transposed
from jaxmodels.sharding.tensors import Tensor

_AWQ_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # of the eight in a word, from its lowest bits up
# AWQ scales a layer's inputs down in the layer before. Where an activation is in between, it
# stores the divisors as `act.scales`. These are the layers that follow such an activation.
_AFTER_SCALED_ACTIVATION = (".fc_out", ".dense_4h_to_h")


class Gptq(Method):
    """A word holds neighbouring inputs."""

    markers = ("qweight",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        key = "checkpoint_format" if config.get("checkpoint_format") else "format"
        # It takes one from each zero, a word at a time, so a zero of 0 borrows from the next.
        self.is_first_version = self.setting(key, "gptq", "gptq", "gptq_v2") == "gptq"
        self.setting("pack_dtype", "int32", "int32")
        self.refuse("is_marlin_format", "rotation", "adapter")
        overrides = config.get("dynamic") or {}
        if not isinstance(overrides, dict) or not all(key.startswith("-:") for key in overrides):
            self.problems.append("dynamic isn't supported, except to leave modules out")
        self.scheme = Scheme(
            f"int{self.setting('bits', None, 4, 8)}",
            self.group_size(128),
            "float16",
            zero_points=not config.get("sym", True),
            act_order=bool(config.get("desc_act")),
        )

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        is_quantized = kind == "projection" or (kind == "head" and self.config.get("lm_head"))
        return self.scheme if is_quantized else None

    def read(self, module: StoredModule) -> QuantizedTensor:
        bits, each = self.scheme.bits, 32 // self.scheme.bits
        words = module.take("qweight", ("int32",), (None, None))
        inputs, outputs = words.shape[0] * each, words.shape[1]
        groups = self.scheme.groups(inputs)
        scales = module.take("scales", FLOATS, (groups, outputs))
        packed_zeros = module.take("qzeros", ("int32",), (groups, -(-outputs // each)))
        index = in_order = np.arange(inputs, dtype=np.int32) // self.scheme.group(inputs)
        if module.has("g_idx") or self.scheme.act_order:
            index = module.group_index("g_idx", inputs, self.scheme)

        offset = np.int32(self.is_first_version * (0x11111111 if bits == 4 else 0x01010101))

        def zeros() -> np.ndarray:
            stored = unpacked_words(packed_zeros.read() + offset, bits)[:, :outputs]
            return (stored - 2 ** (bits - 1)).astype(np.int8).T

        scheme = replace(
            self.scheme,
            scale_dtype=scales.dtype.name,
            zero_points=self.scheme.zero_points or bool(zeros().any()),
            act_order=not np.array_equal(index, in_order),
        )

        def by_output() -> Arrays:
            codes = signed_codes(transposed(words.read()), bits)
            arrays = {"codes": codes, "scales": transposed(scales.read())}
            return arrays | ({"zeros": zeros()} if scheme.zero_points else {})

        shared = {"group_index": index} if scheme.act_order else {}
        return QuantizedTensor.of((outputs, inputs), scheme, by_output, shared.copy)


class Awq(Method):
    """In its GEMM version, a word holds neighbouring outputs."""

    markers = ("qweight",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.setting("version" if config.get("version") else "format", "gemm", "gemm")
        self.setting("bits", 4, 4)
        self.setting("zero_point", True, True)
        if config.get("backend") == "llm-awq":
            self.problems.append("backend='llm-awq' isn't supported")
        self.scheme = Scheme("int4", self.group_size(128), "float16", zero_points=True)
        self.skipped = self.names("modules_to_not_convert")

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        is_plain = is_listed(module, self.skipped) or module.endswith(_AFTER_SCALED_ACTIVATION)
        return self.scheme if kind == "projection" and not is_plain else None

    def read(self, module: StoredModule) -> Tensor:
        weight = self._codes(module)
        if not (module.name.endswith(_AFTER_SCALED_ACTIVATION) and module.parent.has("act.scales")):
            return weight
        # A group shares one scale, so a divisor for each input can go only into decoded weights.
        divisors = module.parent.take("act.scales", FLOATS, (weight.shape[1],))
        return Tensor(
            weight.shape, divisors.dtype, lambda: weight.read() / divisors.read().astype("float32")
        )

    def _codes(self, module: StoredModule) -> QuantizedTensor:
        words = module.take("qweight", ("int32",), (None, None))
        inputs, outputs = words.shape[0], words.shape[1] * 8
        groups = self.scheme.groups(inputs)
        scales = module.take("scales", FLOATS, (groups, outputs))
        zeros = module.take("qzeros", ("int32",), (groups, outputs // 8))

        def by_output() -> Arrays:
            rows = transposed(words.read())
            codes = np.empty((outputs, self.scheme.bytes_for(inputs)), np.int8)
            own_zeros = np.empty((outputs, groups), np.int8)
            for place, output in enumerate(_AWQ_OUTPUTS):
                codes[output::8] = pack((rows >> 4 * place).astype(np.uint8) ^ 8)
                own_zeros[output::8] = ((zeros.read().T >> 4 * place) & 15) - 8
            return {"codes": codes, "scales": transposed(scales.read()), "zeros": own_zeros}

        scheme = replace(self.scheme, scale_dtype=scales.dtype.name)
        return QuantizedTensor.of((outputs, inputs), scheme, by_output)
