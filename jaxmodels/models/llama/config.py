"""Llama's config, and the forms that it takes in config.json for five model types."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from jaxmodels.errors import JaxModelsError, is_int, unknown
from jaxmodels.modeling.config import MOST_LAYERS
from jaxmodels.modeling.decoder_config import FULL, SLIDING, DecoderConfig

# The options that each type has. transformers passes over the others in a config.json.
_OPTIONS = {
    "llama": ("attention_bias", "mlp_bias"),
    "mistral": ("sliding_window", "layer_types"),
    "ministral": ("sliding_window", "layer_types"),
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
_MISTRAL = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


@dataclass(frozen=True, kw_only=True)
class LlamaLikeConfig(DecoderConfig):
    """What Llama's modules read, for the families that are built from them."""

    attention_bias: bool = False
    mlp_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(LlamaLikeConfig):
    """The architecture, under transformers' names. The defaults are Llama 7B's.

    `model_type` picks the variant: "llama"; "mistral" or "ministral", which may have a
    `sliding_window`; "qwen2", which has biases on q, k and v; or "qwen3", which normalizes each q
    and k head. The window applies to the layers that `layer_types` marks, or without it to all.
    """

    tokenizer_class = "LlamaTokenizer"

    model_type: str = "llama"

    def __post_init__(self) -> None:
        if self.model_type == "mistral" and self.layer_types is not None:
            vars(self)["model_type"] = "ministral"  # as transformers reads it
        super().__post_init__()

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        kind = entries.get("model_type", "llama")
        if not isinstance(kind, str) or kind not in _OPTIONS:
            raise JaxModelsError(unknown("model_type", kind, _OPTIONS))
        rest = _DEFAULTS[kind] | dict(entries)
        if kind.startswith("qwen"):
            _settle_qwen_window(rest)
        unused = {n: rest.pop(n) for n in _ALL_OPTIONS if n in rest and n not in _OPTIONS[kind]}
        config = super().from_dict(rest)
        return replace(config, extra={**config.extra, **unused})

    def to_dict(self) -> dict[str, Any]:
        unused = {*_ALL_OPTIONS} - {*_OPTIONS[self.model_type]}
        entries = {**self.extra} | {k: v for k, v in super().to_dict().items() if k not in unused}
        if self.model_type.startswith("qwen"):
            entries["use_sliding_window"] = self.sliding_window is not None
            layers = range(self.num_hidden_layers)
            entries["layer_types"] = [SLIDING if self.window(i) else FULL for i in layers]
        return entries

    def _problems(self) -> list[str]:
        found = super()._problems()
        if self.model_type not in _OPTIONS:
            found.append(unknown("model_type", self.model_type, _OPTIONS))
        for name in _ALL_OPTIONS:
            if getattr(self, name) and name not in _OPTIONS.get(self.model_type, _ALL_OPTIONS):
                found.append(f"model_type {self.model_type!r} has no option {name}")
        return found


def _settle_qwen_window(entries: dict[str, Any]) -> None:
    """Qwen has a window only when it is switched on, and then from `max_window_layers` up."""
    if not entries.pop("use_sliding_window", False):
        entries["sliding_window"] = None
    first, layers = entries.get("max_window_layers", 28), entries.get("num_hidden_layers", 32)
    if entries["sliding_window"] is None:
        entries["layer_types"] = None
    elif (
        entries.get("layer_types") is None
        and is_int(first)
        and is_int(layers)
        and layers <= MOST_LAYERS
    ):
        entries["layer_types"] = [SLIDING if i >= first else FULL for i in range(layers)]
