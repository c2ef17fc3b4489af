"""LoRA on experts as peft stores it for transformers 5, where a layer's experts are one parameter.

There A is (experts * rank, inputs), B is (outputs, rank * experts), and gate and up share them.
We keep a pair for each expert, as peft did for transformers 4.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from jaxmodels.lora.adapt import linear_modules
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.sharding.tensors import Tensor, to_tensors

PARAMETERS = ("gate_up_proj", "down_proj", "gate.weight", "router.weight")  # that peft may target
_PACKED = re.compile(r"(.*\.\d+)\.\w+\.(experts|gate|router)(\.base_layer)?\.lora_A\.weight")
_STACKED = re.compile(r"(.*\.\d+\.\w+)\.(\d+)\.\w+\.lora_A\.weight")


def unpacked(
    model: Model, names: CheckpointNames, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """An adapter's tensors under the names in `model`'s files, and each module's name in peft.

    Those that don't fit are left as they are, to be refused.
    """
    result, in_peft = dict(tensors), {}
    modules = {names.plain(path): name for path, name in linear_modules(model).items()}
    shapes = {names.plain(path): tensor.shape for path, tensor in to_tensors(model).items()}

    def put(path: str, parameter: str, down: Tensor, up: Tensor) -> None:
        in_peft[modules[path]] = parameter
        result[f"{modules[path]}.lora_A.weight"] = down
        result[f"{modules[path]}.lora_B.weight"] = up

    for found in filter(None, map(_PACKED.fullmatch, tensors)):
        pair = found[0], found[0].replace(".lora_A.", ".lora_B.")
        owner, mlp = pair[0].split(f".{found[2]}.")[0], f"{names.plain(found[1])}.mlp"
        if pair[1] not in tensors or f"{mlp}.gate" not in modules:
            continue
        down, up = map(result.pop, pair)
        if found[2] != "experts":
            put(f"{mlp}.gate", f"{owner}.{found[2]}.weight", down, up)
            continue
        count = shapes[f"{mlp}.gate.weight"][0]
        width, inner = shapes[f"{mlp}.experts.0.down_proj.weight"]
        fits: dict[tuple, str] = {(width, 2 * inner): "gate_up_proj", (inner, width): "down_proj"}
        kind = fits.get((*down.shape[1:], *up.shape[:1]))
        if kind is None or down.shape[0] % count or up.shape[1:] != down.shape[:1]:
            result |= zip(pair, (down, up), strict=True)
            continue
        rank = down.shape[0] // count
        for number in range(count):
            expert = f"{mlp}.experts.{number}"
            own = _view(down, slice(number * rank, (number + 1) * rank), slice(None))
            rows = {"down_proj": slice(None)}
            if kind == "gate_up_proj":
                rows = {"gate_proj": slice(inner), "up_proj": slice(inner, None)}
                if modules[f"{expert}.gate_proj"] == modules[f"{expert}.up_proj"]:
                    rows = {"gate_proj": slice(None)}  # files have the two as one
            for projection, span in rows.items():
                columns = _view(up, span, slice(number, None, count))
                put(f"{expert}.{projection}", f"{owner}.experts.{kind}", own, columns)
    return result, in_peft


def packed(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """For files that stack their experts, which peft reads in no other way. Also its targets."""
    result, targets = dict(tensors), set()
    layers: dict[str, dict[bool, dict[int, tuple]]] = defaultdict(lambda: defaultdict(dict))
    for found in filter(None, map(_STACKED.fullmatch, tensors)):
        down, up = map(result.pop, (found[0], found[0].replace(".lora_A.", ".lora_B.")))
        is_down = found[0].split(".")[-3].startswith("output")
        layers[found[1]][is_down][int(found[2])] = down, up
    for owner, projections in layers.items():
        for is_down, numbered in projections.items():
            downs, ups = zip(*(numbered[number] for number in sorted(numbered)), strict=True)
            # peft wraps one parameter after another, so the first ends up within the second.
            is_within = len(projections) > 1 and not is_down
            module = f"{owner}.experts.base_layer" if is_within else f"{owner}.experts"
            rank = len(downs) * downs[0].shape[0]
            result[f"{module}.lora_A.weight"] = _joined(downs, (rank, downs[0].shape[1]), 0)
            result[f"{module}.lora_B.weight"] = _joined(ups, (ups[0].shape[0], rank), 2)
            targets.add("experts.down_proj" if is_down else "experts.gate_up_proj")
    for name in [name for name in result if ".router.layer.lora_" in name]:
        result[name.replace(".layer.lora_", ".lora_")] = result.pop(name)
        targets.add("router.weight")
    return result, sorted(targets)


def with_joined_experts(modules: list[str]) -> list[str]:
    """`modules` by their full names, and those by which peft finds them in transformers 5."""
    joined = (re.sub(r"\.\w+\.(experts(?=\.\d)|gate$)(\.\d+)?", r".mlp.\1", m) for m in modules)
    has_experts = any(".experts." in module for module in modules)
    return [*dict.fromkeys([*modules, *joined])] if has_experts else modules


def _view(tensor: Tensor, rows: slice, columns: slice) -> Tensor:
    shape = len(range(tensor.shape[0])[rows]), len(range(tensor.shape[1])[columns])
    return tensor.part(shape, lambda array: array[rows, columns])


def _joined(tensors: tuple[Tensor, ...], shape: tuple[int, int], axis: int) -> Tensor:
    def read() -> np.ndarray:
        return np.stack([tensor.read() for tensor in tensors], axis).reshape(shape)

    return Tensor(shape, tensors[0].dtype, read)
