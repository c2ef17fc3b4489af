"""What the configs of families with Mamba-2 layers share."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Final, Self

from jaxmodels.errors import Json, JsonObject, is_int, is_number
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.field_types import MAX_COUNT, Rule

MAMBA: Final = "linear_attention"  # transformers' name for the type of any recurrent layer
_NO_LIMITS = (0.0, math.inf)
_INFINITY = {"__float__": "Infinity"}  # as transformers 5 writes it, since JSON has none
_OLD_LAYER_TYPES = {"mamba": MAMBA, "attention": "full_attention"}


def _are_limits(value: Json) -> bool:
    if not (isinstance(value, tuple) and len(value) == 2):
        return False
    least, greatest = value
    return is_number(least, 0) and (greatest == math.inf or is_number(greatest, least))


Limits = Annotated[
    tuple[float, float], Rule("two numbers of at least 0, the smaller first", _are_limits)
]
KernelSize = Annotated[
    int, Rule("a whole number of at least 2", lambda value: is_int(value, 2), limit=MAX_COUNT)
]


@dataclass(frozen=True, kw_only=True)
class Mamba2Config(Config):
    """A base for a config with Mamba-2 layers. The kernel, and no key, sets the size of a chunk.

    Attributes:
        time_step_limit: The least and the greatest step size.
    """

    time_step_limit: Limits = _NO_LIMITS

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        entries = dict(entries)
        if isinstance(limits := entries.get("time_step_limit"), list):
            entries["time_step_limit"] = [math.inf if x == _INFINITY else x for x in limits]
        return super().from_dict(entries)

    def to_dict(self) -> JsonObject:
        entries = super().to_dict()
        if self.time_step_limit == _NO_LIMITS:
            del entries["time_step_limit"]
        return entries


def current_layer_types(layer_types: Json) -> Json:
    """`layer_types`, which in published files has "mamba" and "attention", under today's names."""
    if not isinstance(layer_types, list | tuple):
        return layer_types
    return [_OLD_LAYER_TYPES.get(str(name), name) for name in layer_types]


def group_problems(config: Config, heads: str, groups: str) -> Iterator[str]:
    """Whether the field named `heads` fails to divide among the one named `groups`."""
    num_heads, num_groups = getattr(config, heads), getattr(config, groups)
    if num_heads % num_groups:
        yield f"{heads} ({num_heads}) must be a multiple of {groups} ({num_groups})"
