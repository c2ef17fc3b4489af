"""DeepSeek-V3 (Liu et al., 2024), which is also R1 and Kimi K2.

Attention keeps one small latent for each token. After a few dense layers, each token takes some of
many small experts, by a router that needs no balancing loss, and also an expert that all share.
Checkpoints have one more layer, for multi-token prediction, which is kept but not run.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import jax
from flax import nnx

from jaxmodels.errors import Json, JsonObject
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import Experts, RouterLogits
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden
from jaxmodels.layers.grouped_router import (
    GROUPED_ROUTER_RENAMES,
    GroupedSigmoidRouter,
    grouping_problem,
)
from jaxmodels.layers.latent_attention import LatentAttention, LatentSizes
from jaxmodels.layers.rotary import Rotary
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.field_types import Count, Index, Positive, Size
from jaxmodels.modeling.mixture import MixtureBlock, MixtureConfig, MixtureNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import ORIGINAL_LENGTH
from jaxmodels.modeling.standard_decoder import PreNormBlock, StandardDecoder, feed_forward
from jaxmodels.sharding.parameters import Builder

NAMES = MixtureNames(renames=GROUPED_ROUTER_RENAMES, extra_layers="num_nextn_predict_layers")
# Published files spell these out, though there is only one way in which transformers runs them.
_ONLY_VALUES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_LATENT_NORM_EPS = 1e-6  # whatever `rms_norm_eps` is


@dataclass(frozen=True, kw_only=True)
class DeepseekMixtureConfig(MixtureConfig):
    """The keys of DeepSeek's feed-forwards, which other families have too.

    Attributes:
        moe_intermediate_size: The width of an expert. `intermediate_size` is a dense layer's.
        n_shared_experts: The shared expert is as wide as so many others.
        n_group: How many groups the experts are in. A token keeps to `topk_group` of them.
        routed_scaling_factor: Multiplies the gates.
        first_k_dense_replace: How many of the first layers have no experts.
        num_nextn_predict_layers: How many layers a checkpoint may have past the last.
    """

    json_names: ClassVar[Mapping[str, str]] = {"num_experts": "n_routed_experts"}

    moe_intermediate_size: Size = 2048
    num_experts: int = 256
    num_experts_per_tok: int = 8
    n_shared_experts: Count = 1
    n_group: Count = 8
    topk_group: Count = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    first_k_dense_replace: Index = 3
    num_nextn_predict_layers: Index = 1
    router_aux_loss_coef: float = fixed(0.0)
    sliding_window: None = fixed(None)

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        sizes = self.num_experts, self.num_experts_per_tok, self.n_group, self.topk_group
        if problem := grouping_problem(*sizes):
            yield problem
        for key, value in _ONLY_VALUES.items():
            if self.extra.get(key, value) != value:
                yield f"{key}={self.extra[key]!r} isn't supported, only {value!r}"


@dataclass(frozen=True, kw_only=True)
class DeepseekV3Config(DeepseekMixtureConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        kv_lora_rank: The width of the latent.
        q_lora_rank: The width of the queries' bottleneck, if they have one.
        qk_rope_head_dim: The channels of a query or a key that turn. `head_dim` is the same.
        qk_nope_head_dim: Their other channels.
        rope_interleave: Whether the pairs that turn are neighbours.
    """

    model_type: str = "deepseek_v3"
    vocab_size: int = 129280
    hidden_size: int = 7168
    intermediate_size: int = 18432
    num_hidden_layers: int = 61
    num_attention_heads: int = 128
    head_dim: int = fixed()
    kv_lora_rank: Size = 512
    q_lora_rank: Size | None = 1536
    qk_rope_head_dim: Size = 64
    qk_nope_head_dim: Size = 128
    v_head_dim: Size = 128
    rope_interleave: bool = True
    max_position_embeddings: int = 4096
    bos_token_id: int | None = 0
    eos_token_id: int | tuple[int, ...] | None = 1

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json, without the two sizes that follow from others."""
        entries = {key: entries[key] for key in entries if key not in ("head_dim", "qk_head_dim")}
        if entries.get("model_type") == "kimi_k2":  # which transformers opens only by this name
            entries["model_type"] = cls.model_type
        return super().from_dict(entries)

    def derived_values(self) -> JsonObject:
        return super().derived_values() | {"head_dim": self.qk_rope_head_dim}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.num_key_value_heads != self.num_attention_heads:
            yield (
                f"num_key_value_heads must be num_attention_heads ({self.num_attention_heads}), "
                f"not {self.num_key_value_heads}"
            )

    @property
    def rotary(self) -> Rotary:
        (rotary,) = self._rotaries()
        return replace(rotary, interleaved=self.rope_interleave)

    @property
    def attention_scale(self) -> float:
        """YaRN sharpens attention through this, so that the channels that don't turn follow."""
        rotary, sharpening = self.rotary, 1.0
        if rotary.rope_type != "default":
            sharpening += 0.1 * rotary.mscale_all_dim * math.log(max(rotary.factor or 1, 1))
        return sharpening**2 * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5


class DeepseekMixture(nnx.Module):
    """The experts that the router chose, plus the shared one."""

    def __init__(self, make: Builder, config: DeepseekMixtureConfig) -> None:
        width, inner_width = config.hidden_size, config.expert_width
        count, top_k = config.num_experts, config.num_experts_per_tok
        expert = partial(GatedFeedForward, width=width, activation=config.hidden_act, bias=False)
        self.gate = GroupedSigmoidRouter(
            make,
            width,
            num_experts=count,
            top_k=top_k,
            num_groups=config.n_group,
            top_groups=config.topk_group,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        routed_expert = partial(expert, inner_width=inner_width)
        self.experts = Experts(make, routed_expert, num_experts=count, top_k=top_k)
        self.shared_experts = expert(make, inner_width=config.n_shared_experts * inner_width)

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, RouterLogits]:
        gates, chosen, logits = self.gate(x)
        routed = self.experts.partial(x, gates, chosen, context)
        return (routed + self.shared_experts.partial(x)).total(), logits


def deepseek_block(
    make: Builder, config: DeepseekMixtureConfig, layer: int, self_attn: Attention
) -> PreNormBlock | MixtureBlock:
    if layer < config.first_k_dense_replace:
        return PreNormBlock(make, config, self_attn, feed_forward(make, config))
    return MixtureBlock(make, config, self_attn, DeepseekMixture(make, config))


@register
class DeepseekV3Model(StandardDecoder[DeepseekV3Config]):
    """DeepSeek-V3 without a head: from tokens to hidden states."""

    config_class = DeepseekV3Config
    checkpoint_names = NAMES

    def block(self, make: Builder, layer: int) -> PreNormBlock | MixtureBlock:
        config = self.config
        sizes = LatentSizes(
            query_rank=config.q_lora_rank,
            latent=config.kv_lora_rank,
            rotary=config.qk_rope_head_dim,
            still=config.qk_nope_head_dim,
            value=config.v_head_dim,
        )
        self_attn = LatentAttention(
            make,
            config.hidden_size,
            sizes,
            num_heads=config.num_attention_heads,
            scale=config.attention_scale,
            norm_eps=_LATENT_NORM_EPS,
            bias=config.attention_bias,
            dropout=config.dropout_rate("attention_dropout"),
        )
        return deepseek_block(make, config, layer, self_attn)


_YARN = {"rope_type": "yarn", ORIGINAL_LENGTH: 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_IN_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_V3 = DeepseekV3Config(
    max_position_embeddings=163840, rope_parameters=_YARN | {"factor": 40}, extra=_IN_FP8
)
_KIMI_K2 = DeepseekV3Config(
    vocab_size=163840,
    num_attention_heads=64,
    num_experts=384,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=2.827,
    first_k_dense_replace=1,
    num_nextn_predict_layers=0,
    max_position_embeddings=131072,
    rope_parameters=_YARN | {"rope_theta": 50_000.0, "factor": 32.0, "beta_fast": 1.0},
    extra=_IN_FP8,
)


@register
class DeepseekV3ForCausalLM(CausalLM[DeepseekV3Config]):
    """DeepSeek-V3 as a language model. `model` is the bare `DeepseekV3Model`."""

    config_class = DeepseekV3Config
    decoder_class = DeepseekV3Model
    checkpoint_names = NAMES
    presets = (
        Preset("deepseek-v3", _V3, "bfloat16", aliases="(deepseek-ai/)?deepseek-(v3|r1)"),
        Preset("kimi-k2", _KIMI_K2, "bfloat16", aliases="moonshotai/kimi-k2-instruct"),
    )


register(DeepseekV3Model, model_type="kimi_k2")
register(DeepseekV3ForCausalLM, model_type="kimi_k2")
