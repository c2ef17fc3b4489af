"""compressed-tensors' format, and our own, which adds to it what it can't express."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from jaxmodels.checkpoints.quantized.method import (
    FLOATS,
    Kind,
    Method,
    ShapePattern,
    StoredModule,
    for_each_output,
    signed_codes,
    unpacked_words,
)
from jaxmodels.checkpoints.quantized.settings import Settings
from jaxmodels.errors import JaxModelsError
from jaxmodels.quantization.quantize import INT8_TABLE
from jaxmodels.quantization.rounding import rounded
from jaxmodels.quantization.scheme import Activations, Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor, code_columns, pack
from jaxmodels.sharding.tensors import Tensor

VERSION = 1  # of whatever is ours in either format
VERSION_KEY = "jaxmodels_version"
# transformers can't read a quantized embedding matrix, so these modules hold their codes' values.
DECODED_KEY = "jaxmodels_decoded_int8"
# Each of our types, as the config's `type` and `num_bits`.
TYPES = {"int8": ("int", 8), "int4": ("int", 4), "fp8": ("float", 8), "nf4": ("nf", 4)}
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_ARGUMENTS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}


class _Codes(NamedTuple):
    shape: tuple[int, ...]  # of the weight
    is_packed: bool  # whether files have them in int32 words
    read: Callable[[], np.ndarray]


class CompressedTensors(Method):
    markers = ("weight_scale",)
    packed_name: ClassVar[str] = "weight_packed"
    types: ClassVar[tuple[str, ...]] = ("int8", "int4", "fp8")
    extra_arguments: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require(VERSION_KEY, VERSION)
        settings.choice("format", *_FORMATS, "mixed-precision", default="dense")
        settings.choice("quantization_status", "compressed", "frozen", default="compressed")
        settings.refuse("kv_cache_scheme", "transform_config")
        sparsity = settings.get("sparsity_config") or {"format": "dense"}
        if not isinstance(sparsity, dict) or sparsity.get("format") != "dense":
            settings.note("sparsity_config isn't supported, unless its format is 'dense'")
        self.ignored = _patterns(settings, "ignore")
        self.decoded = settings.names(DECODED_KEY)
        self.targets = self._schemes_by_target()

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        if module in self.decoded:
            return INT8_TABLE
        if any(_matches(pattern, module, kind) for pattern in self.ignored):
            return None
        targets = [target for target in self.targets if _matches(target, module, kind)]
        return self.targets[min(targets, key=_precedence)] if targets else None

    def modules(self, tensor_names: Collection[str]) -> list[str]:
        decoded = [module for module in self.decoded if f"{module}.weight" in tensor_names]
        return super().modules(tensor_names) + decoded

    def read(self, module: StoredModule) -> dict[str, Tensor]:
        if module.name in self.decoded:
            values = module.take("weight", FLOATS, (None, None))
            return {module.weight_name: rounded([values], INT8_TABLE, values.dtype)[0]}
        scheme = self.expected(module.name, module.kind)
        if scheme is None:
            raise JaxModelsError(f"{module.name} is quantized, but no config group targets it")
        return {module.weight_name: self._take_weight(module, scheme)}

    def _take_weight(self, module: StoredModule, scheme: Scheme) -> QuantizedTensor:
        codes = self._take_codes(module, scheme)
        outputs, inputs = codes.shape
        grid = (-(-outputs // scheme.block_rows), scheme.groups(inputs))
        one_for_all: list[ShapePattern] = [(1,), ()] if scheme.group_size is None else []
        scales = module.take("weight_scale", FLOATS, grid, *one_for_all)
        scheme = replace(scheme, scale_dtype=scales.dtype.name)

        readers = {"scales": scales.read}
        if scheme.zero_points and codes.is_packed and scales.shape == grid:
            readers["zeros"] = _take_packed_zeros(module, scheme, outputs, groups=grid[1])
        elif scheme.zero_points:
            readers["zeros"] = module.take("weight_zero_point", ("int8",), scales.shape).read
        by_input = _take_by_input(module, inputs, scheme)

        def by_output() -> Arrays:
            arrays = {
                name: for_each_output(read(), outputs, scheme) for name, read in readers.items()
            }
            return {"codes": codes.read(), **arrays}

        return QuantizedTensor.of(codes.shape, scheme, by_output, by_input.copy)

    def _take_codes(self, module: StoredModule, scheme: Scheme) -> _Codes:
        bits = scheme.bits
        if not module.has("weight_shape"):  # then each code has a byte
            stored = module.take("weight", (scheme.code_dtype.name,), (None, None))
            read = stored.read if bits == 8 else lambda: pack(stored.read())
            return _Codes(stored.shape, is_packed=False, read=read)

        outputs, inputs = module.take("weight_shape", ("int64", "int32"), (2,)).read().tolist()
        words = module.take(self.packed_name, ("int32",), (outputs, -(-inputs * bits // 32)))

        def read_words() -> np.ndarray:
            padded = signed_codes(words.read(), bits)
            return code_columns(padded, bits, 0, inputs).view(scheme.code_dtype)

        return _Codes((outputs, inputs), is_packed=True, read=read_words)

    def _schemes_by_target(self) -> dict[str, Scheme]:
        groups = self.settings.get("config_groups")
        if not (groups and isinstance(groups, dict)):
            groups = {"missing": None}
        schemes: dict[str, Scheme] = {}
        for entries in groups.values():
            if isinstance(entries, dict) and isinstance(entries.get("weights"), dict):
                group = self.settings.within(entries)
                schemes |= dict.fromkeys(_patterns(group, "targets"), self._scheme(group))
            else:
                self.settings.note("config_groups must describe the weights of each group")
        return schemes

    def _scheme(self, group: Settings) -> Scheme:
        group.choice("format", *_FORMATS, default=_FORMATS[0])
        group.refuse("output_activations")
        weights = group.within(group.get("weights"))
        weights.refuse("dynamic", *weights.entries.keys() - {*_ARGUMENTS, *self.extra_arguments})
        scale_dtype = str(weights.get("scale_dtype") or "float32").removeprefix("torch.")
        if scale_dtype not in FLOATS:
            weights.note(f"scales in {scale_dtype}, as MXFP8 and NVFP4 have, aren't supported")
        code_type = _code_type(weights, "weights", self.types)
        block_rows = 1
        group_size = weights.group_size()
        strategy = weights.choice(
            "strategy", "channel", "tensor", "group", "block", default="tensor"
        )
        if strategy == "block":
            block_rows, group_size = weights.block("block_structure")
        if not code_type.startswith("int"):
            weights.require("symmetric", True)
        return Scheme(
            code_type,
            group_size,
            "bfloat16" if group_size else "float32",  # a guess, until the tensors are read
            zero_points=not weights.get("symmetric", True),
            act_order=weights.get("actorder") in ("group", "dynamic", True),
            gains=code_type == "int4" and bool(weights.get("gains")),
            activations=_activations(group),
            block_rows=block_rows,
            repeatable=bool(weights.get("repeatable")),
        )


class Jaxmodels(CompressedTensors):
    """It also has NF4, gains, act-order, groups that don't divide, and any layer's weight.

    Packed codes are called `weight`. A loader that skips an unknown method then fails on their
    shape, and doesn't go on with random weights.
    """

    packed_name = "weight"
    types = tuple(TYPES)
    extra_arguments = ("gains", "repeatable")


def _take_packed_zeros(
    module: StoredModule, scheme: Scheme, outputs: int, groups: int
) -> Callable[[], np.ndarray]:
    """A word holds the zero points of neighbouring outputs."""
    bits = scheme.bits
    words = module.take("weight_zero_point", ("int32",), (-(-outputs * bits // 32), groups))
    return lambda: (unpacked_words(words.read().T, bits).T - 2 ** (bits - 1)).astype(np.int8)


def _take_by_input(module: StoredModule, inputs: int, scheme: Scheme) -> Arrays:
    arrays = {}
    if scheme.act_order:
        arrays["group_index"] = module.take_group_index("weight_g_idx", inputs, scheme)
    if scheme.gains:
        arrays["gains"] = np.array(module.take("weight_gain", ("bfloat16",), (inputs,)).read())
    if scheme.activations and scheme.activations.static:
        arrays["input_scale"] = module.take_input_scale("input_scale")
    for suffix in ("weight_zero_point", "input_zero_point"):  # old versions wrote them anyway
        if module.has(suffix) and module.take(suffix, ()).read().any():
            raise JaxModelsError(f"{module.name}.{suffix} isn't 0, though it is symmetric")
    return arrays


def _activations(group: Settings) -> Activations | None:
    entries = group.get("input_activations")
    if entries is None:
        return None
    if not isinstance(entries, dict):
        entries = {"type": entries}
    inputs = group.within(entries, "in input_activations, ")
    code_type = _code_type(inputs, "values", ("int8", "fp8"))
    inputs.require("symmetric", True)
    inputs.refuse("scale_dtype", *entries.keys() - _ARGUMENTS)
    is_dynamic = inputs.choice("dynamic", True, False, default=False)
    # One dynamic scale for a whole batch would make each row's result depend on the others.
    strategies = ("token", "group") if is_dynamic else ("tensor",)
    inputs.choice("strategy", *strategies, default="tensor")
    return Activations(code_type, inputs.group_size(), static=not is_dynamic)


def _code_type(arguments: Settings, what: str, supported: tuple[str, ...]) -> str:
    number_type = arguments.get("type", "int")
    bits = arguments.get("num_bits", 8)
    for name in supported:
        if TYPES[name] == (number_type, bits):
            return name
    arguments.note(f"{bits}-bit {number_type} {what} aren't supported")
    return supported[0]


def _patterns(settings: Settings, key: str) -> list[str]:
    """Names of modules, names of classes, and regular expressions after "re:"."""
    patterns = settings.names(key)
    try:
        for pattern in patterns:
            if pattern.startswith("re:"):
                re.compile(pattern.removeprefix("re:"))
    except re.error as error:
        settings.note(f"{key} has a broken regular expression: {error}")
        return []
    return patterns


def _matches(pattern: str, module: str, kind: Kind) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), module) is not None
    return pattern in (module, "Embedding" if kind == "embedding" else "Linear")


def _precedence(target: str) -> tuple[bool, bool, str]:
    """A module's name comes before a regular expression, and that before a class."""
    return target in ("Linear", "Embedding"), "re:" in target, target
