"""The configs of decoders with rotary embeddings, and perhaps grouped heads and sliding windows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from jaxmodels.errors import is_int, is_number
from jaxmodels.layers.rotary import Rotary
from jaxmodels.modeling.config import DERIVED, Config, FrozenJson, frozen

FULL, SLIDING = LAYER_TYPES = ("full_attention", "sliding_attention")
ORIGINAL_LENGTH, PARTIAL_FACTOR = "original_max_position_embeddings", "partial_rotary_factor"
_WITH_ORIGINAL_LENGTH = ("llama3", "yarn", "longrope")


@dataclass(frozen=True, kw_only=True)
class RotaryConfig(Config):
    """A config with rotary settings, in all the forms that files have them in."""

    # Whether the family can turn only the first `partial_rotary_factor` of a head's channels.
    partial_rotary: ClassVar[bool] = False

    rope_parameters: Mapping[str, Any] = field(default_factory=FrozenJson)

    def __post_init__(self) -> None:
        if isinstance(self.rope_parameters, Mapping):
            vars(self)["rope_parameters"] = FrozenJson(self._complete_rope(self.rope_parameters))
        super().__post_init__()

    @property
    def rotary(self) -> Any:
        """The position embedding, for a `jm.Decoder`."""
        return self._rotary(self.rope_parameters)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json, as transformers 4 or 5 wrote it."""
        rest = dict(entries)
        rest["rope_parameters"] = cls._pop_rope(rest)
        return super().from_dict(rest)

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that both transformers 4 and 5 read as this config."""
        entries = super().to_dict()
        rope = self._rope_entries(entries.pop("rope_parameters"))
        return entries | rope

    @staticmethod
    def _complete_rope(given: Mapping[str, Any]) -> dict[str, Any]:
        rope = {"rope_theta": 10_000.0, **given}
        rope.setdefault("rope_type", rope.pop("type", "default"))
        return rope

    @staticmethod
    def _pop_rope(entries: dict[str, Any]) -> Any:
        """Join the rotary keys of transformers 4 and 5, with transformers' priorities."""
        scaling, parameters = (
            entries.pop("rope_scaling", None),
            entries.pop("rope_parameters", None),
        )
        fallbacks = {name: entries.pop(name, None) for name in ("rope_theta", PARTIAL_FACTOR)}
        rope = scaling or parameters or {}
        if not isinstance(rope, Mapping):
            return rope
        rope = {name: value for name, value in fallbacks.items() if value is not None} | dict(rope)
        kind = rope.get("rope_type", rope.get("type"))
        if ORIGINAL_LENGTH in entries and kind in _WITH_ORIGINAL_LENGTH:
            rope[ORIGINAL_LENGTH] = entries.pop(ORIGINAL_LENGTH)
        return rope

    @staticmethod
    def _rope_entries(rope: dict[str, Any]) -> dict[str, Any]:
        """Under the keys of transformers 4, which version 5 reads too."""
        theta = rope.pop("rope_theta")
        return {
            "rope_theta": theta,
            "rope_scaling": None if rope == {"rope_type": "default"} else rope,
        }

    def _rotary(self, parameters: Mapping[str, Any]) -> Rotary:
        stated = {
            f.name: frozen(v) for f in fields(Rotary) if (v := parameters.get(f.name)) is not None
        }
        ours: dict[str, Any] = {"interleaved": False, "clockwise": False, "query_growth": 0.0}
        ours |= {"head_dim": self.head_dim, "max_position_embeddings": self.max_position_embeddings}
        if self.partial_rotary and stated.get("rope_type") != "proportional":
            ours["head_dim"] = int(self.head_dim * stated.pop(PARTIAL_FACTOR, 1))
        return Rotary(**stated | ours)

    def _problems_between_sizes(self) -> list[str]:
        found = super()._problems_between_sizes()
        if not isinstance(self.rope_parameters, Mapping):
            return [*found, f"the rotary settings must be a dict, not {self.rope_parameters!r}"]
        return found + self._rope_problems()

    def _rope_problems(self) -> list[str]:
        if any(isinstance(value, dict) for value in self.rope_parameters.values()):
            return ["rotary settings that differ between layers aren't supported"]
        if self.partial_rotary:
            share = self.rope_parameters.get(PARTIAL_FACTOR, 1)
            turning = int(self.head_dim * share) if is_number(share, 0) and share <= 1 else 0
            if not turning or turning % 2:
                return [
                    f"{PARTIAL_FACTOR} (or rotary_pct) must pick an even number of a head's "
                    f"{self.head_dim} channels, and {share!r} doesn't"
                ]
        return self.rotary.problems()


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
    rms_norm_eps: float = 1e-6
    sliding_window: int | None = None
    layer_types: tuple[str, ...] | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2

    def window(self, layer: int) -> int | None:
        """The sliding window of this layer, if it has one."""
        slides = self.layer_types is None or self.layer_types[layer] == SLIDING
        return self.sliding_window if slides else None

    def with_layers(self, count: int) -> Self:
        if self.layer_types is None:
            return super().with_layers(count)
        return replace(self, num_hidden_layers=count, layer_types=self.layer_types[:count])

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that both transformers 4 and 5 read as this config."""
        entries = super().to_dict()
        if entries.get("layer_types") is None:  # even that can make transformers pick another model
            entries.pop("layer_types", None)
        return entries

    def _problems(self) -> list[str]:
        found = super()._problems()
        if not (self.sliding_window is None or is_int(self.sliding_window, 1)):
            found.append(f"sliding_window must be positive or null, not {self.sliding_window!r}")
        return found

    def _problems_between_sizes(self) -> list[str]:
        found, types = super()._problems_between_sizes(), self.layer_types
        if types is not None and not (
            isinstance(types, tuple)
            and len(types) == self.num_hidden_layers
            and all(each in LAYER_TYPES for each in types)
        ):
            found.append(f"layer_types must name {' or '.join(LAYER_TYPES)} for every layer")
        return found
