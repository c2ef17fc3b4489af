"""Qwen2-MoE (Yang et al., 2024): Qwen2 with many small experts, and one that all tokens share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxmodels.errors import Json, JsonObject, is_int
from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import MixtureOfExperts, RouterLogits
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder_config import FULL, SLIDING, AttentionType
from jaxmodels.modeling.field_types import MAX_COUNT, Index, PerLayer, Size
from jaxmodels.modeling.mixture import MixtureBlock, MixtureConfig, MixtureNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import (
    PreNormBlock,
    StandardDecoder,
    attention,
    feed_forward,
)
from jaxmodels.models.qwen2 import read_window, window_entries
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class QwenMoeConfig(MixtureConfig):
    """What Qwen's mixtures have in common.

    Attributes:
        moe_intermediate_size: The width of an expert. `intermediate_size` is a dense layer's.
        decoder_sparse_step: Every so many layers, one has experts.
        mlp_only_layers: Those that are dense all the same.
    """

    json_names: ClassVar[Mapping[str, str]] = {}

    vocab_size: int = 151936
    hidden_size: int = 2048
    moe_intermediate_size: Size = 1408
    num_hidden_layers: int = 24
    max_position_embeddings: int = 32768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[Index, ...] | None = ()
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    def has_experts(self, layer: int) -> bool:
        is_dense = layer in (self.mlp_only_layers or ())
        return not is_dense and (layer + 1) % self.decoder_sparse_step == 0


@dataclass(frozen=True, kw_only=True)
class Qwen2MoeConfig(QwenMoeConfig):
    """The architecture, under transformers' names. The defaults are Qwen1.5-MoE-A2.7B's."""

    model_type: str = "qwen2_moe"
    intermediate_size: int = 5632
    shared_expert_intermediate_size: Size = 5632
    num_attention_heads: int = 16
    num_key_value_heads: int = 16
    num_experts: int = 60
    num_experts_per_tok: int = 4
    qkv_bias: bool = True
    attention_bias: bool = fixed(False)
    layer_types: PerLayer[AttentionType] | None = None

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json. Its window counts only with `use_sliding_window`."""
        return super().from_dict(read_window(entries, _window_in_every_other_lower_layer))

    def to_dict(self) -> JsonObject:
        return super().to_dict() | window_entries(self)


def _window_in_every_other_lower_layer(entries: Mapping[str, Json]) -> list[str] | None:
    """The `layer_types` of an older file, whose even layers slide below `max_window_layers`."""
    end, num_layers = entries.get("max_window_layers", 28), entries.get("num_hidden_layers", 24)
    if not is_int(end) or not is_int(num_layers) or num_layers > MAX_COUNT:
        return None
    return [SLIDING if layer < end and layer % 2 == 0 else FULL for layer in range(num_layers)]


class SharedExpertMixture(MixtureOfExperts):
    """The usual mixture, plus one expert for all tokens, which has a sigmoid gate of its own."""

    def __init__(self, make: Builder, config: MixtureConfig, shared_width: int) -> None:
        width, activation = config.hidden_size, config.hidden_act
        super().__init__(
            make,
            width,
            config.expert_width,
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            normalize=config.norm_topk_prob,
            activation=activation,
        )
        self.shared_expert = GatedFeedForward(
            make, width, shared_width, activation=activation, bias=False
        )
        self.shared_expert_gate = Linear(
            make.auxiliary(), [Axis("embed", width)], [Axis("channel", 1)], bias=False
        )

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, RouterLogits]:
        routed, logits = self.partial(x, context)
        with jax.named_scope("feed_forward"):
            shared_gate = jax.nn.sigmoid(self.shared_expert_gate(x, jnp.float32))
            return (routed + self.shared_expert.partial(x) * shared_gate).total(), logits


@register
class Qwen2MoeModel(StandardDecoder[Qwen2MoeConfig]):
    """Qwen2-MoE without a head: from tokens to hidden states."""

    config_class = Qwen2MoeConfig
    checkpoint_names = MixtureNames()

    def block(self, make: Builder, layer: int) -> MixtureBlock | PreNormBlock:
        config = self.config
        self_attn = attention(make, config, layer, qkv_bias=config.qkv_bias)
        if not config.has_experts(layer):
            return PreNormBlock(make, config, self_attn, feed_forward(make, config))
        mlp = SharedExpertMixture(make, config, config.shared_expert_intermediate_size)
        return MixtureBlock(make, config, self_attn, mlp)


_LARGEST = Qwen2MoeConfig(
    hidden_size=3584,
    intermediate_size=18944,
    moe_intermediate_size=2560,
    shared_expert_intermediate_size=20480,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    max_position_embeddings=131072,
    num_experts=64,
    num_experts_per_tok=8,
    rope_parameters={"rope_theta": 1e6},
)


@register
class Qwen2MoeForCausalLM(CausalLM[Qwen2MoeConfig]):
    """Qwen2-MoE as a language model. `model` is the bare `Qwen2MoeModel`."""

    config_class = Qwen2MoeConfig
    decoder_class = Qwen2MoeModel
    checkpoint_names = MixtureNames()
    presets = (Preset("qwen2-57b-a14b", _LARGEST, "bfloat16", aliases="qwen/qwen2-57b-a14b"),)
