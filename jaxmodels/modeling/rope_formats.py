"""How a family's config.json states its rotary settings. A config has one as its `rope_format`.

transformers 4 has the top-level keys `rope_theta` and `rope_scaling`, and version 5 has the dict
`rope_parameters`. Both are read. A config holds the dict, and is written so that both read it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxmodels.errors import Json, JsonObject

ORIGINAL_LENGTH = "original_max_position_embeddings"
PARTIAL_FACTOR = "partial_rotary_factor"
_TYPES_WITH_ORIGINAL_LENGTH = ("llama3", "yarn", "longrope")


@dataclass(frozen=True, kw_only=True)
class RopeFormat:
    """One rotary embedding for all layers.

    Attributes:
        theta: The base, where a file states none.
        theta_key: The top-level key that has the base.
        default_scaling: The settings of a file that has neither of the two dicts.
        takes_scaling: Within a `RopeByLayerType`, whether `rope_scaling` is for this type too.
    """

    theta: float = 10_000.0
    theta_key: str = "rope_theta"
    default_scaling: Mapping[str, Json] = field(default_factory=dict)
    takes_scaling: bool = True

    def pop(self, entries: JsonObject) -> Json:
        """Remove the rotary keys from `entries`, and join them with transformers' priorities.

        What isn't a dict is returned as it is, for the config's check to report.
        """
        scaling = entries.pop("rope_scaling", None)
        parameters = entries.pop("rope_parameters", None)
        top_level = {
            "rope_theta": entries.pop(self.theta_key, None),
            PARTIAL_FACTOR: entries.pop(PARTIAL_FACTOR, None),
        }
        stated = scaling or parameters or self.default_scaling
        if not isinstance(stated, Mapping):
            return stated
        rope = {name: value for name, value in top_level.items() if value is not None}
        rope.update(stated)
        rope_type = rope.get("rope_type", rope.get("type"))
        if ORIGINAL_LENGTH in entries and rope_type in _TYPES_WITH_ORIGINAL_LENGTH:
            rope[ORIGINAL_LENGTH] = entries.pop(ORIGINAL_LENGTH)
        return rope

    def complete(self, given: Mapping[str, Json]) -> JsonObject:
        """`given` with the family's defaults, and with its type under "rope_type"."""
        rope = {"rope_theta": self.theta, **(given or self.default_scaling)}
        rope.setdefault("rope_type", rope.pop("type", "default"))
        return rope

    def entries(self, rope: Mapping[str, Json]) -> JsonObject:
        """The entries of config.json, under the keys of transformers 4."""
        scaling = {name: value for name, value in rope.items() if name != "rope_theta"}
        goes_without_saying = scaling == {"rope_type": "default"} and not self.default_scaling
        return {
            self.theta_key: rope["rope_theta"],
            "rope_scaling": None if goes_without_saying else scaling,
        }

    def split(self, rope: Mapping[str, Json]) -> list[Mapping[str, Json]]:
        """The settings of each rotary embedding."""
        return [rope]

    def structure_problem(self, rope: Mapping[str, Json]) -> str | None:
        if any(isinstance(value, dict) for value in rope.values()):
            return "rotary settings that differ between layers aren't supported"
        return None


@dataclass(frozen=True, kw_only=True)
class PartialRopeFormat(RopeFormat):
    """Only a part of each head turns: `factor`, unless a file states another at its top level."""

    factor: float

    def pop(self, entries: JsonObject) -> Json:
        if entries.get(PARTIAL_FACTOR, self.factor) is None:  # as transformers reads a null
            entries[PARTIAL_FACTOR] = 1.0
        return super().pop(entries)

    def complete(self, given: Mapping[str, Json]) -> JsonObject:
        return super().complete({PARTIAL_FACTOR: self.factor, **given})

    def entries(self, rope: Mapping[str, Json]) -> JsonObject:
        others = {name: value for name, value in rope.items() if name != PARTIAL_FACTOR}
        return {PARTIAL_FACTOR: rope[PARTIAL_FACTOR]} | super().entries(others)


@dataclass(frozen=True)
class RopeByLayerType:
    """A rotary embedding for each layer type. `rope_parameters` then holds a dict for each.

    The methods are those of `RopeFormat`.
    """

    formats: Mapping[str, RopeFormat]

    def index(self, layer_type: str) -> int:
        """Which of `config.rotary` a layer of this type has: `jm.Attention`'s `rotary`."""
        return list(self.formats).index(layer_type)

    def pop(self, entries: JsonObject) -> Json:
        scaling = entries.pop("rope_scaling", None) or {}
        parameters = entries.pop("rope_parameters", None) or {}
        if not isinstance(scaling, Mapping):
            return scaling
        if not isinstance(parameters, Mapping):
            return parameters
        rope = dict(parameters)
        for layer_type, rope_format in self.formats.items():
            settings = {}
            if rope_format.theta_key in entries:
                settings["rope_theta"] = entries.pop(rope_format.theta_key)
            stated = parameters.get(layer_type) or {}
            if isinstance(stated, Mapping):
                settings.update(stated)
                settings.update(scaling if rope_format.takes_scaling else {})
                rope[layer_type] = settings
        return rope

    def complete(self, given: Mapping[str, Json]) -> JsonObject:
        rope = dict(given)
        for layer_type, rope_format in self.formats.items():
            stated = given.get(layer_type) or {}
            if isinstance(stated, Mapping):
                rope[layer_type] = rope_format.complete(stated)
        return rope

    def entries(self, rope: Mapping[str, Json]) -> JsonObject:
        entries: JsonObject = {"rope_parameters": dict(rope)}
        scalings = []
        for layer_type, rope_format in self.formats.items():
            of_this_type = rope_format.entries(rope[layer_type])
            entries.setdefault(rope_format.theta_key, of_this_type[rope_format.theta_key])
            if rope_format.takes_scaling:
                scalings.append(of_this_type["rope_scaling"])
        # `rope_scaling` overrides each type that takes it, so it can hold only what they agree on.
        agree = all(scaling == scalings[0] for scaling in scalings)
        entries["rope_scaling"] = scalings[0] if scalings and agree else None
        return entries

    def split(self, rope: Mapping[str, Json]) -> list[Mapping[str, Json]]:
        return [rope[layer_type] for layer_type in self.formats]

    def structure_problem(self, rope: Mapping[str, Json]) -> str | None:
        are_dicts = all(isinstance(settings, dict) for settings in rope.values())
        if are_dicts and rope.keys() == self.formats.keys():
            return None
        return f"rope_parameters must hold a dict for each of {' and '.join(self.formats)}"
