"""Qwen3-MoE (Yang et al., 2025): Qwen3, with many small experts in all or some of its layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from jaxmodels.errors import Json, JsonObject
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.mixture import MixtureBlock, MixtureNames, softmax_mixture
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import (
    PreNormBlock,
    StandardDecoder,
    attention,
    feed_forward,
)
from jaxmodels.models.qwen2_moe import QwenMoeConfig
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(QwenMoeConfig):
    """The architecture, under transformers' names. The defaults are transformers' too."""

    model_type: str = "qwen3_moe"
    intermediate_size: int = 6144
    moe_intermediate_size: int = 768
    num_key_value_heads: int = 4
    num_experts: int = 128
    num_experts_per_tok: int = 8

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        entries = {"sliding_window": 4096, **entries}
        if not entries.pop("use_sliding_window", False):
            entries["sliding_window"] = None
        return super().from_dict(entries)

    def to_dict(self) -> JsonObject:
        return super().to_dict() | {"use_sliding_window": self.sliding_window is not None}


@register
class Qwen3MoeModel(StandardDecoder[Qwen3MoeConfig]):
    """Qwen3-MoE without a head: from tokens to hidden states."""

    config_class = Qwen3MoeConfig
    checkpoint_names = MixtureNames()

    def block(self, make: Builder, layer: int) -> MixtureBlock | PreNormBlock:
        config = self.config
        self_attn = attention(make, config, layer, qk_norm_eps=config.rms_norm_eps)
        if config.has_experts(layer):
            return MixtureBlock(make, config, self_attn, softmax_mixture(make, config))
        return PreNormBlock(make, config, self_attn, feed_forward(make, config))


_LARGEST = Qwen3MoeConfig(
    hidden_size=4096,
    intermediate_size=12288,
    moe_intermediate_size=1536,
    num_hidden_layers=94,
    num_attention_heads=64,
    head_dim=128,
    max_position_embeddings=40960,
    norm_topk_prob=True,
)


@register
class Qwen3MoeForCausalLM(CausalLM[Qwen3MoeConfig]):
    """Qwen3-MoE as a language model. `model` is the bare `Qwen3MoeModel`."""

    config_class = Qwen3MoeConfig
    decoder_class = Qwen3MoeModel
    checkpoint_names = MixtureNames()
    presets = (Preset("qwen3-235b-a22b", _LARGEST, "bfloat16", aliases="qwen/qwen3-235b-a22b"),)
