"""GPTQ and AWQ. Both store (inputs, outputs) in int32 words, and a scale and zero per group."""

from dataclasses import replace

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
from jaxmodels.checkpoints.quantized.settings import Settings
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

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        self.is_first_version = settings.choice(key, "gptq", "gptq_v2", default="gptq") == "gptq"
        settings.require("pack_dtype", "int32")
        settings.refuse("is_marlin_format", "rotation", "adapter")
        overrides = settings.get("dynamic") or {}
        if not isinstance(overrides, dict) or not all(key.startswith("-:") for key in overrides):
            settings.note("dynamic isn't supported, except to leave modules out")
        bits = settings.choice("bits", 4, 8, default=None)
        self.scheme = Scheme(
            f"int{bits}",
            settings.group_size(128),
            "float16",
            zero_points=not settings.get("sym", True),
            act_order=bool(settings.get("desc_act")),
        )

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        is_quantized = kind == "projection" or (kind == "head" and self.settings.get("lm_head"))
        return self.scheme if is_quantized else None

    def read(self, module: StoredModule) -> dict[str, Tensor]:
        codes_per_word = 32 // self.scheme.bits
        words = module.take("qweight", ("int32",), (None, None))
        inputs = words.shape[0] * codes_per_word
        outputs = words.shape[1]
        groups = self.scheme.groups(inputs)
        scales = module.take("scales", FLOATS, (groups, outputs))
        zero_words = module.take("qzeros", ("int32",), (groups, -(-outputs // codes_per_word)))
        in_order = np.arange(inputs, dtype=np.int32) // self.scheme.group(inputs)
        group_index = in_order
        if module.has("g_idx") or self.scheme.act_order:
            group_index = module.take_group_index("g_idx", inputs, self.scheme)

        scheme = replace(
            self.scheme,
            scale_dtype=scales.dtype.name,
            zero_points=self.scheme.zero_points or bool(self._zeros(zero_words, outputs).any()),
            act_order=not np.array_equal(group_index, in_order),
        )

        def by_output() -> Arrays:
            codes = signed_codes(transposed(words.read()), scheme.bits)
            arrays = {"codes": codes, "scales": transposed(scales.read())}
            if scheme.zero_points:
                arrays["zeros"] = self._zeros(zero_words, outputs)
            return arrays

        by_input = {"group_index": group_index} if scheme.act_order else {}
        weight = QuantizedTensor.of((outputs, inputs), scheme, by_output, by_input.copy)
        return {module.weight_name: weight}

    def _zeros(self, stored: Tensor, outputs: int) -> np.ndarray:
        """The signed zero points, as (outputs, groups)."""
        bits = self.scheme.bits
        words = stored.read()
        if self.is_first_version:
            # It takes one from each zero, a word at a time, so a zero of 0 borrows from the next.
            words = words + np.int32(0x11111111 if bits == 4 else 0x01010101)
        unsigned = unpacked_words(words, bits)[:, :outputs]
        return (unsigned - 2 ** (bits - 1)).astype(np.int8).T


class Awq(Method):
    """In its GEMM version, a word holds neighbouring outputs."""

    markers = ("qweight",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require("version" if settings.get("version") else "format", "gemm")
        settings.require("bits", 4)
        settings.require("zero_point", True)
        if settings.get("backend") == "llm-awq":
            settings.note("backend='llm-awq' isn't supported")
        self.scheme = Scheme("int4", settings.group_size(128), "float16", zero_points=True)
        self.skipped = settings.names("modules_to_not_convert")

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        is_plain = is_listed(module, self.skipped) or module.endswith(_AFTER_SCALED_ACTIVATION)
        return self.scheme if kind == "projection" and not is_plain else None

    def read(self, module: StoredModule) -> dict[str, Tensor]:
        weight = self._take_weight(module)
        if not (module.name.endswith(_AFTER_SCALED_ACTIVATION) and module.parent.has("act.scales")):
            return {module.weight_name: weight}
        # A group shares one scale, so a divisor for each input can go only into decoded weights.
        divisors = module.parent.take("act.scales", FLOATS, (weight.shape[1],))

        def divided() -> np.ndarray:
            return weight.read() / divisors.read().astype(np.float32)

        return {module.weight_name: Tensor(weight.shape, divisors.dtype, divided)}

    def _take_weight(self, module: StoredModule) -> QuantizedTensor:
        words = module.take("qweight", ("int32",), (None, None))
        inputs = words.shape[0]
        outputs = words.shape[1] * 8
        groups = self.scheme.groups(inputs)
        scales = module.take("scales", FLOATS, (groups, outputs))
        zero_words = module.take("qzeros", ("int32",), (groups, outputs // 8))

        def by_output() -> Arrays:
            rows = transposed(words.read())
            codes = np.empty((outputs, self.scheme.bytes_for(inputs)), np.int8)
            zeros = np.empty((outputs, groups), np.int8)
            for place, output in enumerate(_AWQ_OUTPUTS):
                codes[output::8] = pack((rows >> 4 * place).astype(np.uint8) ^ 8)
                zeros[output::8] = ((zero_words.read().T >> 4 * place) & 15) - 8
            return {"codes": codes, "scales": transposed(scales.read()), "zeros": zeros}

        scheme = replace(self.scheme, scale_dtype=scales.dtype.name)
        return QuantizedTensor.of((outputs, inputs), scheme, by_output)
