"""LoRA on experts as peft stores it for transformers 5, where a layer's experts are one parameter.

There A is (experts * rank, inputs), B is (outputs, rank * experts), and gate and up share them.
Experts that have no gate have `up_proj` for their first parameter.
We keep a pair for each expert, as peft did for transformers 4. `unpack_experts` converts to ours,
and `pack_experts` back.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxmodels.layers.linear import Linear
from jaxmodels.lora.adapt import linear_modules, modules_in
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.sharding.parameters import find_nodes
from jaxmodels.sharding.tensors import Tensor

# The ends of the names of the parameters that peft may target.
PARAMETERS = ("up_proj", "down_proj", "gate.weight", "router.weight")
_PACKED = re.compile(
    r"(?P<module>(?P<mixture>(?P<block>.*\.\d+)(\.\w+)?)\.(?P<member>experts|gate|router)"
    r"(\.base_layer)?)\.lora_A\.weight"
)
_EXPERTS_LAYER = re.compile(r".*\.\d+(\.\w+)?\.experts\.\d+\.(?P<projection>\w+)")
_WITHIN_A_BLOCK = re.compile(r"(?<=\d)\..*")


class _Factors(NamedTuple):
    down: Tensor  # A
    up: Tensor  # B

    @classmethod
    def pop(cls, tensors: dict[str, Tensor], module: str) -> "_Factors":
        return cls(tensors.pop(f"{module}.lora_A.weight"), tensors.pop(f"{module}.lora_B.weight"))

    def named(self, module: str) -> dict[str, Tensor]:
        return {f"{module}.lora_A.weight": self.down, f"{module}.lora_B.weight": self.up}


@dataclass
class _Mixture:
    """The router and the experts of one block, by the names that their modules have in files."""

    router: str = ""
    # For gate_proj, up_proj and down_proj, each expert's. Files may have the first two as one.
    projections: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    down_shape: tuple[int, ...] = (0, 0)  # of one expert: (width, inner width)

    @property
    def count(self) -> int:
        return len(self.projections["down_proj"])

    @property
    def is_gated(self) -> bool:
        return bool(self.projections["gate_proj"])

    @property
    def first_parameter(self) -> str:
        return "gate_up_proj" if self.is_gated else "up_proj"

    @property
    def fuses_gate_and_up(self) -> bool:
        return self.projections["gate_proj"] == self.projections["up_proj"]

    def parameter_for(self, factors: _Factors, *, may_be_down: bool) -> str | None:
        """Which of transformers' two parameters these packed factors fit. peft doesn't say."""
        width, inner = self.down_shape
        down, up = factors.down.shape, factors.up.shape
        if not self.count or len(down) != 2 or down[0] % self.count or up[1:] != down[:1]:
            return None
        by_shape = {(width, 2 * inner if self.is_gated else inner): self.first_parameter}
        if may_be_down or (inner, width) not in by_shape:  # square experts' have the same shape
            by_shape[inner, width] = "down_proj"
        return by_shape.get((down[1], up[0]))

    def split(self, parameter: str, packed: _Factors) -> Iterator[tuple[str, _Factors]]:
        """The factors of each expert's modules."""
        inner = self.down_shape[1]
        if parameter != "gate_up_proj":
            outputs = {parameter: slice(None)}
        elif self.fuses_gate_and_up:
            outputs = {"gate_proj": slice(None)}
        else:
            outputs = {"gate_proj": slice(inner), "up_proj": slice(inner, None)}
        rank = packed.down.shape[0] // self.count
        for number in range(self.count):
            down = _view(packed.down, slice(number * rank, (number + 1) * rank), slice(None))
            for projection, rows in outputs.items():
                up = _view(packed.up, rows, slice(number, None, self.count))
                yield self.projections[projection][number], _Factors(down, up)


def unpack_experts(
    model: Model,
    names: CheckpointNames,
    tensors: Mapping[str, Tensor],
    target_parameters: Sequence[str] = ("down_proj",),
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """An adapter's tensors under the names in `model`'s files, and each module's name in peft.

    Those that don't fit are left as they are, to be refused.
    """
    mixtures = {names.plain(block): mixture for block, mixture in _mixtures(model).items()}
    result = dict(tensors)
    peft_names = {}
    for match in filter(None, map(_PACKED.fullmatch, tensors)):
        mixture = mixtures.get(names.plain(match["block"]))
        if mixture is None or f"{match['module']}.lora_B.weight" not in tensors:
            continue
        factors = _Factors.pop(result, match["module"])
        owner = f"{match['mixture']}.{match['member']}"
        is_outermost = match["module"] == owner
        targets_down = f".{owner}.down_proj".endswith(tuple(f".{t}" for t in target_parameters))
        if match["member"] != "experts":
            result |= factors.named(mixture.router)
            peft_names[mixture.router] = f"{owner}.weight"
            continue
        packed = _transposed(factors, mixture.count) if names.peft_transposes_experts else factors
        if parameter := mixture.parameter_for(packed, may_be_down=is_outermost and targets_down):
            for module, expert_factors in mixture.split(parameter, packed):
                result |= expert_factors.named(module)
                peft_names[module] = f"{owner}.{parameter}"
        else:
            result |= factors.named(match["module"])
    return result, peft_names


def pack_experts(
    model: Model, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """For experts that files stack or that have no gate, whose LoRA peft reads in no other way.

    It returns the adapter's tensors, and its `target_parameters`.
    """
    result = dict(tensors)
    targets = []
    for block, mixture in _mixtures(model).items():
        is_stacked = bool(model.checkpoint_names.stacked) and mixture.fuses_gate_and_up
        if mixture.is_gated and not is_stacked:
            continue
        # In files the router may be nested deeper than in transformers' modules.
        mlp, router = mixture.router.removeprefix(f"{block}.").split(".")[:2]
        owner = f"{block}.{mlp}"
        if mixture.projections["down_proj"][0].startswith(f"{block}.experts."):
            owner = block  # the router is then an ordinary layer beside them
        elif f"{mixture.router}.lora_A.weight" in result:
            result |= _Factors.pop(result, mixture.router).named(f"{owner}.{router}")
            targets.append(f"{owner}.{router}.weight")

        # peft wraps one parameter after another, so the first ends up within down_proj.
        wrapper = f"{owner}.experts"
        for parameter, projection in [
            ("down_proj", "down_proj"),
            (mixture.first_parameter, "up_proj"),
        ]:
            modules = mixture.projections[projection]
            if modules and f"{modules[0]}.lora_A.weight" in result:
                experts = [_Factors.pop(result, module) for module in modules]
                packed = _packed(experts)
                if model.checkpoint_names.peft_transposes_experts:
                    packed = _transposed(packed, len(experts))
                result |= packed.named(wrapper)
                targets.append(f"{owner}.experts.{parameter}")
                wrapper += ".base_layer"
    return result, sorted(targets)


def with_joined_experts(modules: list[str]) -> list[str]:
    """`modules` by their full names, and those by which peft finds them in transformers 5."""
    if not any(".experts." in module for module in modules):
        return modules
    pattern = re.compile(r"\.\w+\.(experts(?=\.\d)|gate$)(\.\d+)?")
    return list(dict.fromkeys([*modules, *(pattern.sub(r".mlp.\1", name) for name in modules)]))


def _mixtures(model: Model) -> dict[str, _Mixture]:
    """By the block's name in files, for each that has a router and experts."""
    file_names = linear_modules(model)
    mixtures: dict[str, _Mixture] = defaultdict(_Mixture)
    for path, layer in find_nodes(model, Linear).items():
        for module, part in modules_in(path, layer).items():
            mixture = mixtures[_WITHIN_A_BLOCK.sub("", file_names[module])]
            if match := _EXPERTS_LAYER.fullmatch(module):
                mixture.projections[match["projection"]].append(file_names[module])
                if match["projection"] == "down_proj":
                    mixture.down_shape = part.file_shape
            elif "router" in layer.weight.axes:
                mixture.router = file_names[module]
    return {
        block: mixture for block, mixture in mixtures.items() if mixture.router and mixture.count
    }


def _packed(experts: Sequence[_Factors]) -> _Factors:
    downs, ups = zip(*experts, strict=True)
    rank, inputs = downs[0].shape
    outputs = ups[0].shape[0]
    return _Factors(
        down=_stacked(downs, axis=0, shape=(len(experts) * rank, inputs)),
        up=_stacked(ups, axis=2, shape=(outputs, rank * len(experts))),
    )


def _transposed(packed: _Factors, count: int) -> _Factors:
    """The packed factors of each expert's transpose. Any that aren't `count` experts' are left."""
    down, up = packed
    if len(down.shape) != 2 or down.shape[0] % count or up.shape[1:] != down.shape[:1]:
        return packed
    rank = down.shape[0] // count

    def reversed_axes(tensor: Tensor, axes: tuple[int, int, int]) -> Tensor:
        shape = tensor.shape[::-1]
        return tensor.part(shape, lambda array: array.reshape(axes).T.reshape(shape))

    return _Factors(reversed_axes(up, (-1, rank, count)), reversed_axes(down, (count, rank, -1)))


def _stacked(tensors: Sequence[Tensor], axis: int, shape: tuple[int, int]) -> Tensor:
    def read() -> np.ndarray:
        return np.stack([tensor.read() for tensor in tensors], axis).reshape(shape)

    return Tensor(shape, tensors[0].dtype, read)


def _view(tensor: Tensor, rows: slice, columns: slice) -> Tensor:
    shape = (len(range(tensor.shape[0])[rows]), len(range(tensor.shape[1])[columns]))
    return tensor.part(shape, lambda array: array[rows, columns])
