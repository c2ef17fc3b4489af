"""Llama's config, and the forms that it takes in config.json for four model types."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from jaxmodels.errors import JaxModelsError, is_int, is_number, unknown
from jaxmodels.layers.rotary import Rotary
from jaxmodels.models.config import Config, FrozenJson, frozen

# The options that each type has. transformers passes over the others in a config.json.
_OPTIONS = {
    "llama": ("attention_bias", "mlp_bias"),
    "mistral": ("sliding_window", "layer_types"),
    "qwen2": ("sliding_window", "layer_types"),
    "qwen3": ("attention_bias", "sliding_window", "layer_types"),
}
_ALL_OPTIONS = ("attention_bias", "mlp_bias", "sliding_window", "layer_types")

# What transformers assumes for a key that config.json leaves out, where it differs from Llama.
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}

_LAYER_TYPES = ("full_attention", "sliding_attention")
_WITH_ORIGINAL_LENGTH = ("llama3", "yarn", "longrope")


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    """The architecture, under transformers' names. The defaults are Llama 7B's.

    `model_type` picks the variant: "llama"; "mistral", which may have a `sliding_window`; "qwen2",
    which has biases on q, k and v; or "qwen3", which normalizes each q and k head. The window
    applies to the layers that `layer_types` marks, or without it to all.
    """

    is_causal = True

    model_type: str = "llama"
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = None  # type: ignore[assignment]  # one for each query head
    head_dim: int = None  # type: ignore[assignment]  # hidden_size // num_attention_heads
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_parameters: Mapping[str, Any] = field(default_factory=FrozenJson)
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: tuple[str, ...] | None = None
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2

    def __post_init__(self) -> None:
        if isinstance(self.rope_parameters, Mapping):
            rope = {"rope_theta": 10_000.0, **self.rope_parameters}
            rope.setdefault("rope_type", rope.pop("type", "default"))
            object.__setattr__(self, "rope_parameters", FrozenJson(rope))
        super().__post_init__()

    @property
    def rotary(self) -> Rotary:
        """The position embedding, for a `jm.Decoder`."""
        given = {
            each.name: frozen(value)
            for each in fields(Rotary)
            if (value := self.rope_parameters.get(each.name)) is not None
        }
        given.update(head_dim=self.head_dim, max_position_embeddings=self.max_position_embeddings)
        given.update(interleaved=False)
        return Rotary(**given)

    def window(self, layer: int) -> int | None:
        """The sliding window of this layer, if it has one."""
        slides = self.layer_types is None or self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    def with_one_layer(self) -> Self:
        return replace(self, num_hidden_layers=1, layer_types=None)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json, as transformers 4 or 5 wrote it."""
        kind = entries.get("model_type", "llama")
        if not isinstance(kind, str) or kind not in _OPTIONS:
            raise JaxModelsError(unknown("model_type", kind, _OPTIONS))
        rest = _DEFAULTS[kind] | dict(entries)
        rest["rope_parameters"] = _pop_rope(rest)
        if kind.startswith("qwen"):
            _settle_qwen_window(rest)
        names = {each.name for each in fields(cls)} - {"extra", *_ALL_OPTIONS} | {*_OPTIONS[kind]}
        given = {name: rest.pop(name) for name in names if name in rest}
        return cls(**given, extra=rest)

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that both transformers 4 and 5 read as this config."""
        skipped = {"extra", "rope_parameters", *_ALL_OPTIONS} - {*_OPTIONS[self.model_type]}
        own = {name: value for name, value in vars(self).items() if name not in skipped}
        rope = dict(self.rope_parameters)
        own["rope_theta"] = rope.pop("rope_theta")
        own["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
        if self.model_type.startswith("qwen"):
            own["use_sliding_window"] = self.sliding_window is not None
            layers = range(self.num_hidden_layers)
            own["layer_types"] = [_LAYER_TYPES[self.window(i) is not None] for i in layers]
        elif self.layer_types is None:
            own.pop("layer_types", None)  # even a null one makes Mistral another model type
        return dict(FrozenJson({**self.extra, **own}))

    def _problems(self) -> list[str]:
        found = super()._problems()
        if not is_number(self.rms_norm_eps, 0):
            found.append(f"rms_norm_eps must be at least 0, not {self.rms_norm_eps!r}")
        if self.model_type not in _OPTIONS:
            found.append(unknown("model_type", self.model_type, _OPTIONS))
        for name in _ALL_OPTIONS:
            if getattr(self, name) and name not in _OPTIONS.get(self.model_type, _ALL_OPTIONS):
                found.append(f"model_type {self.model_type!r} has no option {name}")
        if not (self.sliding_window is None or is_int(self.sliding_window, 1)):
            found.append(f"sliding_window must be positive or null, not {self.sliding_window!r}")
        return found if self._bad_sizes else found + self._problems_between_sizes()

    def _problems_between_sizes(self) -> list[str]:
        found = []
        if self.num_attention_heads % self.num_key_value_heads:
            found.append(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        types = self.layer_types
        if types is not None and not (
            isinstance(types, tuple)
            and len(types) == self.num_hidden_layers
            and all(each in _LAYER_TYPES for each in types)
        ):
            found.append(f"layer_types must name {' or '.join(_LAYER_TYPES)} for every layer")
        if not isinstance(self.rope_parameters, Mapping):
            return [*found, f"the rotary settings must be a dict, not {self.rope_parameters!r}"]
        if any(isinstance(value, dict) for value in self.rope_parameters.values()):
            found.append("rotary settings that differ between layers aren't supported")
        return found + self.rotary.problems()


def _pop_rope(entries: dict[str, Any]) -> Any:
    """Join the rotary keys of transformers 4 and 5, with transformers' priorities."""
    scaling, parameters = entries.pop("rope_scaling", None), entries.pop("rope_parameters", None)
    fallbacks = {name: entries.pop(name, None) for name in ("rope_theta", "partial_rotary_factor")}
    rope = scaling or parameters or {}
    if not isinstance(rope, Mapping):
        return rope
    rope = {name: value for name, value in fallbacks.items() if value is not None} | dict(rope)
    original = "original_max_position_embeddings"
    if original in entries and rope.get("rope_type", rope.get("type")) in _WITH_ORIGINAL_LENGTH:
        rope[original] = entries.pop(original)
    return rope


def _settle_qwen_window(entries: dict[str, Any]) -> None:
    """Qwen has a window only when it is switched on, and then from `max_window_layers` up."""
    if not entries.pop("use_sliding_window", False):
        entries["sliding_window"] = None
    first, layers = entries.get("max_window_layers", 28), entries.get("num_hidden_layers", 32)
    if entries["sliding_window"] is None:
        entries["layer_types"] = None
    elif entries.get("layer_types") is None and is_int(first) and is_int(layers):
        entries["layer_types"] = [_LAYER_TYPES[index >= first] for index in range(layers)]
