"""Phi-3 (Abdin et al., 2024), which is also the text model of Phi-3.5 and Phi-4.

Its blocks are Llama's, with fused matrices in files. The long-context models use LongRoPE, which
switches to other frequencies once a row outgrows the length that they were first trained on.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from jaxmodels.errors import Json, JsonObject, unknown
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import ORIGINAL_LENGTH, PARTIAL_FACTOR, RopeFormat
from jaxmodels.modeling.standard_decoder import (
    PreNormBlock,
    StandardConfig,
    StandardDecoder,
    attention,
    feed_forward,
)
from jaxmodels.sharding.parameters import Builder

ROPE_TYPES = ("default", "longrope")
DEFAULT_ORIGINAL_LENGTH = 4096


class Phi3RopeFormat(RopeFormat):
    """Files keep all but LongRoPE's factors at the top level."""

    def pop(self, entries: JsonObject) -> Json:
        # transformers takes the original length from the top level, even if it isn't there.
        original_length = entries.pop(ORIGINAL_LENGTH, DEFAULT_ORIGINAL_LENGTH)
        rope = super().pop(entries)
        if isinstance(rope, dict):
            rope[ORIGINAL_LENGTH] = original_length
        return rope

    def complete(self, given: Mapping[str, Json]) -> JsonObject:
        defaults = {PARTIAL_FACTOR: 1.0, ORIGINAL_LENGTH: DEFAULT_ORIGINAL_LENGTH}
        rope = super().complete({**defaults, **given})
        if rope["rope_type"] in ("su", "yarn"):  # what the first releases called it
            rope["rope_type"] = "longrope"
        return rope

    def entries(self, rope: Mapping[str, Json]) -> JsonObject:
        # transformers 4 wants only "type" and the two lists of factors in `rope_scaling`.
        scaling = dict(rope)
        entries = {key: scaling.pop(key) for key in ("rope_theta", PARTIAL_FACTOR, ORIGINAL_LENGTH)}
        scaling["type"] = scaling.pop("rope_type")
        entries["rope_scaling"] = None if scaling == {"type": "default"} else scaling
        return entries


@dataclass(frozen=True, kw_only=True)
class Phi3Config(StandardConfig):
    """The architecture, under transformers' names. The defaults are Phi-3-mini's."""

    rope_format = Phi3RopeFormat()
    partial_rotary = True

    model_type: str = "phi3"
    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    layer_types: None = fixed(None)
    attention_bias: bool = fixed(False)
    mlp_bias: bool = fixed(False)
    pad_token_id: int | None = 32000
    eos_token_id: int | tuple[int, ...] | None = 32000

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        rope_type = self.rope_parameters["rope_type"]
        if rope_type not in ROPE_TYPES:
            yield unknown("For this model, rope_type", rope_type, ROPE_TYPES)


NAMES = CheckpointNames(
    fused={"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
)


class Phi3Block(PreNormBlock):
    """A pre-norm block with dropout after each sublayer. transformers ignores `embd_pdrop`."""

    def __init__(self, make: Builder, config: Phi3Config, layer: int) -> None:
        super().__init__(make, config, attention(make, config, layer), feed_forward(make, config))
        self.resid_attn_dropout = Dropout(config.dropout_rate("resid_pdrop"))
        self.resid_mlp_dropout = Dropout(config.dropout_rate("resid_pdrop"))

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + self.resid_attn_dropout(attended)
        transformed = self.mlp(self.post_attention_layernorm(x))
        return x + self.resid_mlp_dropout(transformed), cache


@register
class Phi3Model(StandardDecoder[Phi3Config]):
    """Phi-3 without a head: from tokens to hidden states."""

    config_class = Phi3Config
    checkpoint_names = NAMES

    def block(self, make: Builder, layer: int) -> Phi3Block:
        return Phi3Block(make, self.config, layer)

    @property
    def cache_expires_at(self) -> int | None:
        """Keys that the short frequencies turned don't suit queries that the long ones turn."""
        rope = self.config.rope_parameters
        if rope["rope_type"] != "longrope":
            return None
        return rope[ORIGINAL_LENGTH] or self.config.max_position_embeddings


@register
class Phi3ForCausalLM(CausalLM[Phi3Config]):
    """Phi-3 as a language model. `model` is the bare `Phi3Model`."""

    config_class = Phi3Config
    decoder_class = Phi3Model
    checkpoint_names = NAMES
