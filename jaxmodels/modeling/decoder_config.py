"""The configs of models with rotary embeddings, and perhaps grouped heads and sliding windows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal, Self

from jaxmodels.errors import Json, JsonObject, is_number
from jaxmodels.layers.rotary import Rotary
from jaxmodels.modeling.config import DERIVED, Config
from jaxmodels.modeling.field_types import NonNegative, PerLayer, Settings, Size
from jaxmodels.modeling.frozen_json import FrozenJson, frozen
from jaxmodels.modeling.rope_formats import PARTIAL_FACTOR, RopeByLayerType, RopeFormat

AttentionType = Literal["full_attention", "sliding_attention"]
FULL: AttentionType = "full_attention"
SLIDING: AttentionType = "sliding_attention"


@dataclass(frozen=True, kw_only=True)
class RotaryConfig(Config):
    """A config with rotary settings, in all the forms that files have them in."""

    rope_format: ClassVar[RopeFormat | RopeByLayerType] = RopeFormat()
    # Whether the family can turn only the first `partial_rotary_factor` of a head's channels.
    partial_rotary: ClassVar[bool] = False
    # For a family that gives an image's tokens three positions, the default of `mrope_section`.
    multimodal_rotary: ClassVar[tuple[int, int, int] | None] = None

    rope_parameters: Settings = field(default_factory=FrozenJson)

    @property
    def rotary(self) -> Rotary | tuple[Rotary, ...]:
        """The position embedding, for a `jm.Decoder`. It may be one for each layer type."""
        rotaries = self._rotaries()
        return rotaries[0] if len(rotaries) == 1 else rotaries

    def derived_values(self) -> JsonObject:
        rope = self.rope_format.complete(self.rope_parameters)
        return super().derived_values() | {"rope_parameters": rope}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        problem = self.rope_format.structure_problem(self.rope_parameters)
        if problem is None and self.partial_rotary:
            problem = self._partial_factor_problem()
        if problem is not None:
            yield problem
            return
        problems = [problem for rotary in self._rotaries() for problem in rotary.problems()]
        yield from dict.fromkeys(problems)  # layer types may have the same ones

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json, as transformers 4 or 5 wrote it."""
        entries = dict(entries)
        entries["rope_parameters"] = cls.rope_format.pop(entries)
        return super().from_dict(entries)

    def to_dict(self) -> JsonObject:
        """The contents of a config.json that both transformers 4 and 5 read as this config."""
        entries = super().to_dict()
        rope = entries.pop("rope_parameters")
        return entries | self.rope_format.entries(rope)

    def _rotaries(self) -> tuple[Rotary, ...]:
        return tuple(self._rotary(rope) for rope in self.rope_format.split(self.rope_parameters))

    def _rotary(self, rope: Mapping[str, Json]) -> Rotary:
        names = [spec.name for spec in fields(Rotary)]
        settings = {name: frozen(rope[name]) for name in names if rope.get(name) is not None}
        channels = self.head_dim
        if self.partial_rotary and settings.get("rope_type") != "proportional":
            channels = int(channels * settings.pop(PARTIAL_FACTOR, 1))
        # These aren't among transformers' settings, so no file may set them.
        settings.update(
            head_dim=channels,
            max_position_embeddings=self.max_position_embeddings,
            interleaved=False,
            clockwise=False,
            query_growth=0.0,
            sections=None,
        )
        if self.multimodal_rotary is not None:
            settings["sections"] = frozen(rope.get("mrope_section", self.multimodal_rotary))
        return Rotary(**settings)

    def _partial_factor_problem(self) -> str | None:
        factor = self.rope_parameters.get(PARTIAL_FACTOR, 1)
        channels = int(self.head_dim * factor) if is_number(factor, 0, 1) else 0
        if channels > 0 and channels % 2 == 0:
            return None
        return (
            f"{PARTIAL_FACTOR} (or rotary_pct) must pick an even number of a head's "
            f"{self.head_dim} channels, and {factor!r} doesn't"
        )


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(RotaryConfig):
    """A `jm.Config` with what most recent decoders share. Subclass it for your own.

    Attributes:
        num_key_value_heads: By default, one for each query head.
        head_dim: By default, `hidden_size // num_attention_heads`.
        rope_parameters: As in transformers 5. The keys of version 4 are read too.
        sliding_window: For the layers that `layer_types` marks, or without it for all.
        layer_types: "full_attention" or "sliding_attention" for each layer.
    """

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = DERIVED
    head_dim: int = DERIVED
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: NonNegative = 1e-6
    sliding_window: Size | None = None
    layer_types: PerLayer[AttentionType] | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2

    def window(self, layer: int) -> int | None:
        """The sliding window of this layer, if it has one."""
        if self.layer_types is None or self.layer_types[layer] == SLIDING:
            return self.sliding_window
        return None

    def to_dict(self) -> JsonObject:
        """The contents of a config.json that both transformers 4 and 5 read as this config."""
        entries = super().to_dict()
        if entries.get("layer_types") is None:  # even null can make transformers pick another model
            entries.pop("layer_types", None)
        return entries


def global_every(period: int, num_layers: int) -> list[AttentionType]:
    """The `layer_types` in which the last layer of each `period` is global, and the rest slide."""
    return [SLIDING if (layer + 1) % period else FULL for layer in range(num_layers)]
