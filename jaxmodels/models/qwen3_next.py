"""Qwen3-Next (Qwen Team, 2025): a hybrid of Gated DeltaNet and gated attention, with experts.

Three blocks in four have the delta rule, and so keep a matrix for each sequence in place of keys
and values for each token. The fourth has attention, whose output passes through a sigmoid gate.
Norms store their weights' differences from one. Qwen3.5 is built from the same parts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import JsonObject, is_int
from jaxmodels.kernels.attention.interface import Heads
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import RouterLogits
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden
from jaxmodels.layers.gated_delta import FUSED_CONVOLUTION, DeltaInputs, GatedDeltaNet
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder_config import FULL
from jaxmodels.modeling.field_types import PerLayer, Size
from jaxmodels.modeling.mixture import MixtureNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import PartialRopeFormat
from jaxmodels.modeling.standard_decoder import StandardConfig, StandardDecoder, feed_forward
from jaxmodels.models.qwen2_moe import QwenMoeConfig, SharedExpertMixture
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

LINEAR = "linear_attention"
MULTI_TOKEN_PREDICTION = r"^mtp\."


@dataclass(frozen=True, kw_only=True)
class QwenHybridConfig(StandardConfig):
    """What Qwen's hybrids have in common, under transformers' names.

    Attributes:
        layer_types: "linear_attention" or "full_attention" for each layer. Without it, the last of
            every `full_attention_interval` layers has attention, and by default that is four.
        linear_num_key_heads: Of the delta rule, like the other fields that begin so.
        linear_conv_kernel_dim: How many tokens its convolution spans.
    """

    rope_format = PartialRopeFormat(factor=0.25)
    partial_rotary = True

    num_attention_heads: int = 16
    num_key_value_heads: int = 2
    head_dim: int = 256
    max_position_embeddings: int = 32768
    layer_types: PerLayer[Literal["linear_attention", "full_attention"]] | None = None  # type: ignore[assignment]
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    sliding_window: int | None = fixed(None)
    mlp_bias: bool = fixed(False)
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None

    def has_attention(self, layer: int) -> bool:
        assert self.layer_types is not None  # derived, if it wasn't given
        return self.layer_types[layer] == FULL

    def derived_values(self) -> JsonObject:
        values = super().derived_values()
        period = self.extra.get("full_attention_interval", 4)
        if self.layer_types is None and is_int(period, 1):
            layers = range(self.num_hidden_layers)
            values["layer_types"] = [LINEAR if (layer + 1) % period else FULL for layer in layers]
        return values

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.layer_types is None:
            yield "full_attention_interval must be a positive whole number"
        if self.linear_num_value_heads % self.linear_num_key_heads:
            yield (
                f"linear_num_value_heads ({self.linear_num_value_heads}) must be a multiple of "
                f"linear_num_key_heads ({self.linear_num_key_heads})"
            )
        if self.linear_conv_kernel_dim < 2:
            yield "linear_conv_kernel_dim must be at least 2"
        if not self.extra.get("attn_output_gate", True):
            yield "attn_output_gate must be true: transformers' attention always has the gate"
        if self.extra.get("output_gate_type", "silu") not in ("silu", "swish"):
            yield "output_gate_type must be 'silu', which is all that transformers' delta rule has"


C = TypeVar("C", bound=QwenHybridConfig)


def zero_centered_norm(make: Builder, config: QwenHybridConfig, axis: Axis) -> RMSNorm:
    return RMSNorm(make, axis, config.rms_norm_eps, zero_centered=True)


class GatedAttention(Attention):
    """A head's output is scaled by the sigmoid of a gate, which follows its query in `q_proj`."""

    def __init__(self, make: Builder, config: QwenHybridConfig) -> None:
        super().__init__(
            make,
            config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            dropout=config.dropout_rate("attention_dropout"),
        )
        self.q_norm = zero_centered_norm(make, config, Axis("head_dim", config.head_dim))
        self.k_norm = zero_centered_norm(make, config, Axis("head_dim", config.head_dim))

    def declare_projections(self, make: Builder, embed: Axis, *, bias: bool) -> None:
        queries_and_gates = [self.heads, Axis("head_dim", 2 * self.head_dim)]
        keys_and_values = [Axis.fused(k_proj=1, v_proj=1), Axis("head_dim", self.head_dim)]
        self.q_proj = Linear(make, [embed], [self.kv_heads, *queries_and_gates], bias=bias)
        self.kv_proj = Linear(make, [embed], [self.kv_heads, *keys_and_values], bias=bias)

    def mix_tokens(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Heads, BlockCache | None]:
        queries, gates = jnp.split(self.q_proj(x), 2, axis=4)
        keys, values = jnp.split(self.kv_proj(x), 2, axis=3)
        attended, cache = self.mix_heads(queries, keys, values, context, cache)
        return attended * jax.nn.sigmoid(gates), cache


class QwenHybridBlock(nnx.Module):
    """The delta rule or attention, and then a feed-forward or experts, each behind a norm."""

    def __init__(
        self,
        make: Builder,
        config: QwenHybridConfig,
        mixer: GatedAttention | GatedDeltaNet,
        mlp: GatedFeedForward | SharedExpertMixture,
    ) -> None:
        embed = Axis("embed", config.hidden_size)
        self.input_layernorm = zero_centered_norm(make, config, embed)
        self.has_attention = isinstance(mixer, GatedAttention)
        if self.has_attention:
            self.self_attn = mixer
        else:
            self.linear_attn = mixer
        self.post_attention_layernorm = zero_centered_norm(make, config, embed)
        self.mlp = mlp

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None] | tuple[Hidden, BlockCache | None, RouterLogits]:
        mixer = self.self_attn if self.has_attention else self.linear_attn
        mixed, cache = mixer(self.input_layernorm(x), context, cache)
        x = x + mixed
        normed = self.post_attention_layernorm(x)
        if not isinstance(self.mlp, SharedExpertMixture):
            return x + self.mlp(normed), cache
        transformed, router_logits = self.mlp(normed, context)
        return x + transformed, cache, router_logits


class QwenHybridModel(StandardDecoder[C]):
    """A decoder of `QwenHybridBlock`s. They are dense, unless a family overrides `mlp`."""

    delta_class = GatedDeltaNet

    def declare(self, make: Builder) -> None:
        super().declare(make)
        self.norm = zero_centered_norm(make, self.config, Axis("embed", self.config.hidden_size))

    def block(self, make: Builder, layer: int) -> QwenHybridBlock:
        return QwenHybridBlock(make, self.config, self.mixer(make, layer), self.mlp(make, layer))

    def mixer(self, make: Builder, layer: int) -> GatedAttention | GatedDeltaNet:
        config = self.config
        if config.has_attention(layer):
            return GatedAttention(make, config)
        return self.delta_class(
            make,
            config.hidden_size,
            num_key_heads=config.linear_num_key_heads,
            num_value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            kernel_size=config.linear_conv_kernel_dim,
            activation=config.hidden_act,
            eps=config.rms_norm_eps,
        )

    def mlp(self, make: Builder, layer: int) -> GatedFeedForward | SharedExpertMixture:
        return feed_forward(make, self.config)


@dataclass(frozen=True, kw_only=True)
class Qwen3NextConfig(QwenHybridConfig, QwenMoeConfig):
    """The architecture, under transformers' names. The defaults are Qwen3-Next-80B-A3B's sizes."""

    model_type: str = "qwen3_next"
    vocab_size: int = 151936
    hidden_size: int = 2048
    intermediate_size: int = 5632
    num_hidden_layers: int = 48
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: int = 512
    num_experts_per_tok: int = 10
    norm_topk_prob: bool = True


NAMES = MixtureNames(fused=FUSED_CONVOLUTION, towers=MULTI_TOKEN_PREDICTION)


class Qwen3NextDeltaNet(GatedDeltaNet):
    """Its files have two projections, each with all the outputs of one key head after another."""

    def declare_projections(self, make: Builder, embed: Axis) -> None:
        qkvz = Axis("channel", 2 * self.key_dim + 2 * self.group.size * self.value_dim)
        logits = Axis("channel", 2 * self.group.size)
        self.in_proj_qkvz = Linear(make, [embed], [self.key_heads, qkvz], bias=False)
        self.in_proj_ba = Linear(make, [embed], [self.key_heads, logits], bias=False)

    def project(self, x: Hidden) -> DeltaInputs:
        qkv_channels = 2 * self.key_dim + self.group.size * self.value_dim
        qkv, gates = jnp.split(self.in_proj_qkvz(x), [qkv_channels], axis=-1)
        output_gates = gates.reshape(*gates.shape[:-1], self.group.size, self.value_dim)
        strength_logits, step_logits = jnp.split(self.in_proj_ba(x), 2, axis=-1)
        return DeltaInputs(qkv, output_gates, strength_logits, step_logits)


@register
class Qwen3NextModel(QwenHybridModel[Qwen3NextConfig]):
    """Qwen3-Next without a head: from tokens to hidden states."""

    config_class = Qwen3NextConfig
    checkpoint_names = NAMES
    delta_class = Qwen3NextDeltaNet

    def mlp(self, make: Builder, layer: int) -> GatedFeedForward | SharedExpertMixture:
        config = self.config
        if config.has_experts(layer):
            return SharedExpertMixture(make, config, config.shared_expert_intermediate_size)
        return feed_forward(make, config)


_PUBLISHED = Qwen3NextConfig(max_position_embeddings=262144, rope_parameters={"rope_theta": 1e7})


@register
class Qwen3NextForCausalLM(CausalLM[Qwen3NextConfig]):
    """Qwen3-Next as a language model. `model` is the bare `Qwen3NextModel`."""

    config_class = Qwen3NextConfig
    decoder_class = Qwen3NextModel
    checkpoint_names = NAMES
    presets = (
        Preset(
            "qwen3-next-80b-a3b",
            _PUBLISHED,
            "bfloat16",
            aliases="qwen/qwen3-next-80b-a3b-(instruct|thinking)",
        ),
    )
