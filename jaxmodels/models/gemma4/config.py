"""The config of Gemma 4's text model, whose global layers have heads of their own size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.layers.rotary import Rotary
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder_config import FULL, SLIDING, AttentionType, global_every
from jaxmodels.modeling.field_types import Count, Index, PerLayer, Positive, Size
from jaxmodels.modeling.rope_formats import PARTIAL_FACTOR, RopeByLayerType, RopeFormat
from jaxmodels.modeling.standard_decoder import StandardConfig


class _RopeParametersOnly(RopeByLayerType):
    """The family is newer than transformers 4, and so has none of that version's keys."""

    def pop(self, entries: JsonObject) -> Json:
        return entries.pop("rope_parameters", None) or {}

    def entries(self, rope: Mapping[str, Json]) -> JsonObject:
        return {"rope_parameters": dict(rope)}


ROPE_FORMAT = _RopeParametersOnly(
    {
        FULL: RopeFormat(
            theta=1e6, default_scaling={"rope_type": "proportional", PARTIAL_FACTOR: 0.25}
        ),
        SLIDING: RopeFormat(theta=1e4),
    }
)


@dataclass(frozen=True, kw_only=True)
class Gemma4TextConfig(StandardConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        layer_types: By default, one layer in six is global. The last always is.
        global_head_dim: The `head_dim` of the global layers.
        attention_k_eq_v: Whether those take their values from the keys' projection.
        num_global_key_value_heads: With that, their `num_key_value_heads`, if it differs.
        num_kv_shared_layers: This many last layers read the keys and values of earlier ones.
        use_double_wide_mlp: Whether those layers' feed-forwards are twice as wide.
        hidden_size_per_layer_input: The width of each layer's own input, or 0 for none.
        enable_moe_block: Whether experts run beside each feed-forward.
        use_bidirectional_attention: "vision" lets the tokens of an image see one another.
    """

    json_names: ClassVar[Mapping[str, str]] = {
        "hidden_act": "hidden_activation",
        "num_experts_per_tok": "top_k_experts",
    }
    rope_format = ROPE_FORMAT
    trained_in: ClassVar[str] = "bfloat16"  # its activations pass the range of float16

    model_type: str = "gemma4_text"
    vocab_size: int = 262144
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 30
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 131072
    sliding_window: Size = 512
    layer_types: PerLayer[AttentionType] | None = None
    global_head_dim: Size = 512
    attention_k_eq_v: bool = False
    num_global_key_value_heads: Size | None = None
    num_kv_shared_layers: Index = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: Index | None = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Size | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    mlp_bias: bool = fixed(False)
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 2
    eos_token_id: int | tuple[int, ...] | None = 1

    def layer_type(self, layer: int) -> AttentionType:
        assert self.layer_types is not None  # derived, if it wasn't given
        return self.layer_types[layer]

    @property
    def first_reading_layer(self) -> int:
        """The layers from this one on have no keys or values of their own."""
        return self.num_hidden_layers - self.num_kv_shared_layers

    def key_source(self, layer: int) -> int:
        """The layer whose keys this one attends to: itself, or the last of its type to have any."""
        with_keys = range(min(layer + 1, self.first_reading_layer))
        return max(other for other in with_keys if self.layer_type(other) == self.layer_type(layer))

    def derived_values(self) -> JsonObject:
        types = self.layer_types or global_every(6, self.num_hidden_layers)
        return super().derived_values() | {"layer_types": [*types[:-1], FULL]}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for key in ("rope_theta", "rope_scaling"):
            if self.extra.get(key) is not None:
                yield f"{key} isn't read: state it in rope_parameters, for each type of layer"
        yield from self._attention_problems()
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            yield f"vocab_size_per_layer_input must be at least vocab_size ({self.vocab_size})"
        if not self.enable_moe_block:
            return
        if not (self.num_experts and self.num_experts_per_tok and self.moe_intermediate_size):
            yield "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
        elif self.num_experts_per_tok > self.num_experts:
            yield f"top_k_experts must be at most num_experts ({self.num_experts})"

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json, with either spelling of the global layers' sizes."""
        entries = dict(entries)
        if "per_layer_config" not in entries:
            if not entries.get("attention_k_eq_v"):  # transformers then passes over it
                entries["num_global_key_value_heads"] = None
            return super().from_dict(entries)
        by_layer = entries.pop("per_layer_config") or {}
        entries["num_global_key_value_heads"] = None
        return super().from_dict(entries)._with_global_sizes(by_layer)

    def with_vocab_size(self, size: int) -> Self:
        return replace(self, vocab_size=size, vocab_size_per_layer_input=size)

    def with_layers(self, count: int) -> Self:
        unshared = replace(self, num_kv_shared_layers=0)
        shared = max(count - self.first_reading_layer, 0)
        return replace(StandardConfig.with_layers(unshared, count), num_kv_shared_layers=shared)

    def _rotaries(self) -> tuple[Rotary, ...]:
        full, sliding = super()._rotaries()
        return replace(full, head_dim=self.global_head_dim), sliding

    def _attention_problems(self) -> Iterator[str]:
        kv_heads = self.num_global_key_value_heads or self.num_key_value_heads
        if self.num_attention_heads % kv_heads:
            yield f"num_attention_heads must be a multiple of the global KV heads ({kv_heads})"
        if kv_heads != self.num_key_value_heads and not self.attention_k_eq_v:
            yield "num_global_key_value_heads may differ only with attention_k_eq_v"
        types = self.layer_types or ()
        if set(types[: max(self.first_reading_layer, 0)]) != set(types):
            yield (
                f"num_kv_shared_layers ({self.num_kv_shared_layers}) must leave a layer of each "
                "type that has keys of its own"
            )

    def _with_global_sizes(self, by_layer: Json) -> Self:
        """Newer files list, by its number, each layer whose sizes aren't the config's."""
        usual = {"head_dim": self.head_dim, "num_key_value_heads": self.num_key_value_heads}
        try:
            stated = {int(layer): usual | sizes for layer, sizes in by_layer.items()}
        except (AttributeError, TypeError, ValueError):
            raise JaxModelsError("per_layer_config must map layers' numbers to objects") from None
        layers = range(self.num_hidden_layers)
        of_global = stated.get(layers[-1], usual)
        wanted = {n: of_global if self.layer_type(n) == FULL else usual for n in layers}
        if dict.fromkeys(layers, usual) | stated != wanted or of_global.keys() != usual.keys():
            raise JaxModelsError(
                "per_layer_config may set only head_dim and num_key_value_heads, and those alike "
                "for all the full_attention layers and for no other"
            )
        kv_heads = of_global["num_key_value_heads"]
        return replace(
            self,
            global_head_dim=of_global["head_dim"],
            num_global_key_value_heads=None if kv_heads == self.num_key_value_heads else kv_heads,
        )
