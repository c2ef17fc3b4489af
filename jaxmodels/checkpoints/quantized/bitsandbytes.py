"""bitsandbytes' NF4 (Dettmers et al., 2023): codes and scales over the flattened weight."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from jaxmodels.checkpoints.quantized.method import FLOATS, Kind, Method, StoredModule, is_listed
from jaxmodels.checkpoints.quantized.settings import Settings
from jaxmodels.errors import JaxModelsError, JsonObject, decode_json, is_int, is_number
from jaxmodels.quantization.scheme import NF4_LEVELS, NF4_ZERO, Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor, pack, unpack
from jaxmodels.sharding.tensors import Tensor

_STATE = "weight.quant_state.bitsandbytes__nf4"  # JSON, as a tensor of bytes
_NF4 = Scheme("nf4", 64)


class BitsAndBytes(Method):
    markers = (_STATE,)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
            settings.note("load_in_8bit (LLM.int8) isn't supported, only NF4")
        else:
            settings.choice("bnb_4bit_quant_type", "nf4", default="fp4")
        self.skipped = settings.names("llm_int8_skip_modules")

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        return _NF4 if kind == "projection" and not is_listed(module, self.skipped) else None

    def read(self, module: StoredModule) -> dict[str, Tensor]:
        state = _take_state(module)
        outputs, inputs = state["shape"]
        size = outputs * inputs
        block = state["blocksize"]
        packed = module.take("weight", ())  # in any dtype, for torch's FSDP
        if packed.nbytes != -(-size // 2):
            raise JaxModelsError(f"{module.name}.weight doesn't hold {outputs} x {inputs} codes")
        if not np.allclose(module.take("weight.quant_map", FLOATS, (16,)).read(), NF4_LEVELS):
            raise JaxModelsError(f"{module.name}.weight.quant_map isn't NF4's")
        read_scales = _take_scales(module, state, -(-size // block))
        # A block may run on into the next row. Groups of this size never do.
        group = math.gcd(block, inputs)

        def by_output() -> Arrays:
            stored = np.asarray(packed.read()).reshape(-1).view(np.uint8)
            # The first code of a byte is in its high half.
            codes = (((stored >> 4) - NF4_ZERO) & 15) | ((stored - NF4_ZERO) << 4)
            if inputs % 2:
                codes = pack(unpack(codes)[:size].reshape(outputs, inputs))
            scales = np.repeat(read_scales(), block // group)[: size // group]
            return {
                "codes": codes.view(np.int8).reshape(outputs, -1),
                "scales": scales.reshape(outputs, -1),
            }

        scheme = replace(_NF4, group_size=group)
        return {module.weight_name: QuantizedTensor.of((outputs, inputs), scheme, by_output)}


def _take_state(module: StoredModule) -> JsonObject:
    text = module.take(_STATE, ("uint8",), (None,)).read().tobytes()
    with suppress(ValueError, TypeError, KeyError):
        state = decode_json(text)
        sizes = (*state["shape"], state["blocksize"], state.get("nested_blocksize", 1))
        has_sizes = len(sizes) == 4 and all(is_int(size, 1) for size in sizes)
        if has_sizes and ("nested_blocksize" not in state or is_number(state["nested_offset"])):
            return state
    raise JaxModelsError(f"{module.name}.{_STATE} doesn't describe a matrix")


def _take_scales(module: StoredModule, state: JsonObject, count: int) -> Callable[[], np.ndarray]:
    """A reader of each block's scale. Double quantization stores those as 8-bit codes in turn."""
    block = state.get("nested_blocksize")
    if block is None:
        return module.take("weight.absmax", ("float32",), (count,)).read
    codes = module.take("weight.absmax", ("uint8",), (count,))
    levels = module.take("weight.nested_quant_map", ("float32",), (256,))
    scales = module.take("weight.nested_absmax", ("float32",), (-(-count // block),))
    offset = np.float32(state["nested_offset"])
    return lambda: levels.read()[codes.read()] * np.repeat(scales.read(), block)[:count] + offset
