"""compressed-tensors' format, and our own, which adds to it what it can't express."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jaxmodels.checkpoints.quantized.method import (
    FLOATS,
    Kind,
    Method,
    StoredModule,
    for_each_output,
    signed_codes,
    unpacked_words,
)
from jaxmodels.errors import JaxModelsError
from jaxmodels.quantization.quantize import INT8_TABLE
from jaxmodels.quantization.rounding import rounded
from jaxmodels.quantization.scheme import Activations, Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor, code_columns, pack

VERSION = 1  # of whatever is ours in either format
VERSION_KEY = "jaxmodels_version"
# transformers can't read a quantized embedding matrix, so these modules hold their codes' values.
DECODED_KEY = "jaxmodels_decoded_int8"
TYPES = {"int8": ("int", 8), "int4": ("int", 4), "fp8": ("float", 8), "nf4": ("nf", 4)}
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_ARGUMENTS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)


class CompressedTensors(Method):
    markers = ("weight_scale",)
    packed_name: ClassVar[str] = "weight_packed"
    types: ClassVar[tuple[str, ...]] = ("int8", "int4", "fp8")
    extra_arguments: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.setting(VERSION_KEY, VERSION, VERSION)
        self.setting("format", "dense", *_FORMATS, "mixed-precision")
        self.setting("quantization_status", "compressed", "compressed", "frozen")
        self.refuse("kv_cache_scheme", "transform_config")
        sparsity = config.get("sparsity_config") or {"format": "dense"}
        if not isinstance(sparsity, dict) or sparsity.get("format") != "dense":
            self.problems.append("sparsity_config isn't supported, unless its format is 'dense'")
        self.ignored, self.decoded = self._patterns("ignore", config), self.names(DECODED_KEY)
        self.targets: dict[str, Scheme] = {}
        groups = config.get("config_groups")
        for group in groups.values() if groups and isinstance(groups, dict) else [None]:
            if isinstance(group, dict) and isinstance(group.get("weights"), dict):
                self.targets |= dict.fromkeys(self._patterns("targets", group), self._scheme(group))
            else:
                self.problems.append("config_groups must describe the weights of each group")

    def expected(self, module: str, kind: Kind) -> Scheme | None:
        if module in self.decoded:
            return INT8_TABLE
        # A name comes before a pattern, and that before a class.
        ranked = sorted(self.targets, key=lambda t: (t in ("Linear", "Embedding"), "re:" in t, t))
        if any(_matches(each, module, kind) for each in self.ignored):
            return None
        return next((self.targets[each] for each in ranked if _matches(each, module, kind)), None)

    def modules(self, names: Collection[str]) -> list[str]:
        return super().modules(names) + [each for each in self.decoded if f"{each}.weight" in names]

    def read(self, module: StoredModule) -> QuantizedTensor:
        if module.name in self.decoded:
            values = module.take("weight", FLOATS, (None, None))
            return rounded([values], INT8_TABLE, values.dtype)[0]
        if (scheme := self.expected(module.name, module.kind)) is None:
            raise JaxModelsError(f"{module.name} is quantized, but no config group targets it")
        if is_packed := module.has("weight_shape"):
            outputs, inputs = module.take("weight_shape", ("int64", "int32"), (2,)).read().tolist()
            shape = outputs, -(-inputs * scheme.bits // 32)
            stored = module.take(self.packed_name, ("int32",), shape)
        else:
            stored = module.take("weight", (scheme.code_dtype.name,), (None, None))
            outputs, inputs = stored.shape
        groups = scheme.groups(inputs)
        shapes: list = [(-(-outputs // scheme.block_rows), groups)]
        shapes += [(1,), ()] if scheme.group_size is None else []
        scales = module.take("weight_scale", FLOATS, *shapes)
        scheme = replace(scheme, scale_dtype=scales.dtype.name)
        if scheme.zero_points:
            words = -(-outputs * scheme.bits // 32), groups
            is_in_words = is_packed and scales.shape == shapes[0]
            layout = (("int32",), words) if is_in_words else (("int8",), scales.shape)
            zeros = module.take("weight_zero_point", *layout)
        shared = self._by_input(module, inputs, scheme)

        def by_output() -> Arrays:
            codes = stored.read()
            if is_packed:
                signed = signed_codes(codes, scheme.bits)
                codes = code_columns(signed, scheme.bits, 0, inputs).view(scheme.code_dtype)
            elif scheme.bits == 4:
                codes = pack(codes)
            arrays = {"codes": codes, "scales": for_each_output(scales.read(), outputs, scheme)}
            if scheme.zero_points:
                found = zeros.read()
                if is_in_words:
                    found = unpacked_words(found.T, scheme.bits).T - 2 ** (scheme.bits - 1)
                arrays["zeros"] = for_each_output(found.astype(np.int8), outputs, scheme)
            return arrays

        return QuantizedTensor.of((outputs, inputs), scheme, by_output, shared.copy)

    def _by_input(self, module: StoredModule, inputs: int, scheme: Scheme) -> Arrays:
        shared = {}
        if scheme.act_order:
            shared["group_index"] = module.group_index("weight_g_idx", inputs, scheme)
        if scheme.gains:
            shared["gains"] = np.array(module.take("weight_gain", ("bfloat16",), (inputs,)).read())
        if scheme.activations and scheme.activations.static:
            shared["input_scale"] = module.input_scale("input_scale")
        for zeros in ("weight_zero_point", "input_zero_point"):  # old versions wrote them anyway
            if module.has(zeros) and module.take(zeros, ()).read().any():
                raise JaxModelsError(f"{module.name}.{zeros} isn't 0, though it is symmetric")
        return shared

    def _scheme(self, group: Mapping[str, Any]) -> Scheme:
        weights = group["weights"]
        self.setting("format", _FORMATS[0], *_FORMATS, of=group)
        self.refuse("output_activations", of=group)
        self.refuse("dynamic", *weights.keys() - {*_ARGUMENTS, *self.extra_arguments}, of=weights)
        scales = str(weights.get("scale_dtype") or "float32").removeprefix("torch.")
        if scales not in FLOATS:
            self.problems.append(f"scales in {scales}, as MXFP8 and NVFP4 have, aren't supported")
        kind, rows, size = (
            self._type(weights, "weights", self.types),
            1,
            self.group_size(None, weights),
        )
        strategies = "channel", "tensor", "group", "block"
        if self.setting("strategy", "tensor", *strategies, of=weights) == "block":
            rows, size = self.block("block_structure", weights.get("block_structure"))
        if not kind.startswith("int"):
            self.setting("symmetric", True, True, of=weights)
        return Scheme(
            kind,
            size,
            "bfloat16" if size else "float32",
            zero_points=not weights.get("symmetric", True),
            act_order=weights.get("actorder") in ("group", "dynamic", True),
            gains=kind == "int4" and bool(weights.get("gains")),
            activations=self._activations(group.get("input_activations")),
            block_rows=rows,
            repeatable=bool(weights.get("repeatable")),
        )

    def _activations(self, given: Any) -> Activations | None:
        if given is None:
            return None
        given, before = given if isinstance(given, dict) else {"type": given}, len(self.problems)
        kind = self._type(given, "values", ("int8", "fp8"))
        self.setting("symmetric", True, True, of=given)
        self.refuse("scale_dtype", *given.keys() - {*_ARGUMENTS}, of=given)
        is_dynamic = self.setting("dynamic", False, True, False, of=given)
        # One dynamic scale for a whole batch would make each row's result depend on the others.
        self.setting(
            "strategy", "tensor", *("token", "group") if is_dynamic else ["tensor"], of=given
        )
        size = self.group_size(None, given)
        self.problems[before:] = [f"in input_activations, {p}" for p in self.problems[before:]]
        return Activations(kind, size, static=not is_dynamic)

    def _type(self, given: Mapping[str, Any], what: str, supported: tuple[str, ...]) -> str:
        stated = given.get("type", "int"), given.get("num_bits", 8)
        if (kind := next((name for name in supported if TYPES[name] == stated), None)) is None:
            self.problems.append(f"{stated[1]}-bit {stated[0]} {what} aren't supported")
        return kind or supported[0]

    def _patterns(self, key: str, entries: Mapping[str, Any]) -> list[str]:
        patterns = self.names(key, entries)
        try:
            return [each for each in patterns if not each.startswith("re:") or re.compile(each[3:])]
        except re.error as error:
            self.problems.append(f"{key} has a broken regular expression: {error}")
            return []


class Jaxmodels(CompressedTensors):
    """It also has NF4, gains, act-order, groups that don't divide, and any layer's weight.

    Packed codes are called `weight`. A loader that skips an unknown method then fails on their
    shape, and doesn't go on with random weights.
    """

    packed_name = "weight"
    types = tuple(TYPES)
    extra_arguments = ("gains", "repeatable")


def _matches(target: str, module: str, kind: Kind) -> bool:
    if target.startswith("re:"):
        return re.match(target[3:], module) is not None
    return target in (module, "Embedding" if kind == "embedding" else "Linear")
