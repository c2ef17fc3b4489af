"""Granite 4 (Granite Team, 2025): Granite, with Mamba-2 in place of attention in most blocks.

Every block has a shared feed-forward, and in the larger models experts beside it. The recurrences
tell the order of the tokens, so the hybrids' attention has no position embedding.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, Self

from flax import nnx

from jaxmodels.errors import Json, JsonObject
from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import RouterLogits
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden
from jaxmodels.layers.mamba2 import FUSED, Mamba2
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.config import DERIVED, fixed
from jaxmodels.modeling.field_types import CountOrZero, PerLayer, Positive, Size
from jaxmodels.modeling.mamba2 import (
    MAMBA,
    KernelSize,
    Mamba2Config,
    current_layer_types,
    group_problems,
)
from jaxmodels.modeling.mixture import MixtureConfig, MixtureNames, softmax_mixture
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import attention, rms_norm
from jaxmodels.models import granite_moe
from jaxmodels.models.granite import GraniteConfig, GraniteForCausalLM, GraniteModel, scaled
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class GraniteMoeHybridConfig(MixtureConfig, GraniteConfig, Mamba2Config):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        layer_types: "linear_attention" for Mamba-2, or "full_attention". By default, all Mamba-2.
        num_experts: With 0, a block has only its shared feed-forward.
        intermediate_size: The width of an expert.
        position_embedding_type: Only "rope" gives attention one.
    """

    model_type: str = "granitemoehybrid"
    layer_types: PerLayer[Literal["linear_attention", "full_attention"]] = DERIVED  # type: ignore[assignment]
    num_experts: CountOrZero = 8
    num_experts_per_tok: CountOrZero = 2
    shared_intermediate_size: Size = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    rms_norm_eps: Positive = 1e-6
    mamba_expand: Size = 2
    mamba_n_heads: Size = 128
    mamba_d_head: Size = DERIVED
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: KernelSize = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    sliding_window: None = fixed(None)

    def derived_values(self) -> JsonObject:
        values = super().derived_values()
        if self.layer_types is None:
            values["layer_types"] = [MAMBA] * self.num_hidden_layers
        if not self.num_experts:
            values["num_experts_per_tok"] = 0
        if self.mamba_d_head is None:
            values["mamba_d_head"] = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return values

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.num_experts and not self.num_experts_per_tok:
            yield f"num_experts_per_tok must be from 1 to {self.num_experts}, not 0"
        yield from group_problems(self, "mamba_n_heads", "mamba_n_groups")
        if self.mamba_n_heads * self.mamba_d_head != self.mamba_expand * self.hidden_size:
            yield (
                f"mamba_n_heads ({self.mamba_n_heads}) times mamba_d_head ({self.mamba_d_head}) "
                f"must be mamba_expand times hidden_size ({self.mamba_expand * self.hidden_size})"
            )

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        entries = dict(entries)
        layer_types = entries.pop("layers_block_type", None) or entries.get("layer_types")
        entries["layer_types"] = current_layer_types(layer_types)
        if entries.get("mamba_d_head") == "auto":
            del entries["mamba_d_head"]
        return super().from_dict(entries)

    @property
    def load_balancing_weight(self) -> float:
        return super().load_balancing_weight if self.num_experts else 0.0


_FUSED = {**FUSED, **granite_moe.NAMES.fused}
NAMES = MixtureNames(
    renames=granite_moe.NAMES.renames,
    fused=_FUSED,
    stacked=granite_moe.NAMES.stacked,
    beside_joined_experts=CheckpointNames(
        renames={r"\.shared_mlp\.down_proj\.": ".shared_mlp.output_linear."}, fused=_FUSED
    ),
)


class GraniteMoeHybridBlock(nnx.Module):
    """Mamba-2 or attention, and then the feed-forwards, each scaled before it is added."""

    def __init__(self, make: Builder, config: GraniteMoeHybridConfig, layer: int) -> None:
        self.is_recurrent = config.layer_types[layer] == MAMBA
        self.input_layernorm = rms_norm(make, config)
        if self.is_recurrent:
            self.mamba = Mamba2(
                make,
                config.hidden_size,
                num_heads=config.mamba_n_heads,
                head_dim=config.mamba_d_head,
                num_groups=config.mamba_n_groups,
                state_size=config.mamba_d_state,
                kernel_size=config.mamba_d_conv,
                activation=config.hidden_act,
                bias=config.mamba_proj_bias,
                conv_bias=config.mamba_conv_bias,
                norm_eps=config.rms_norm_eps,
                dt_limits=config.time_step_limit,
            )
        else:
            self.self_attn = attention(make, config, layer, scale=config.attention_multiplier)
        self.post_attention_layernorm = rms_norm(make, config)
        self.shared_mlp = GatedFeedForward(
            make,
            config.hidden_size,
            config.shared_intermediate_size,
            activation=config.hidden_act,
            bias=False,
        )
        self.mlp = softmax_mixture(make, config) if config.num_experts else None
        self.residual_multiplier = config.residual_multiplier

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None, RouterLogits | None]:
        mixer = self.mamba if self.is_recurrent else self.self_attn
        mixed, cache = mixer(self.input_layernorm(x), context, cache)
        x = x + scaled(mixed, self.residual_multiplier)
        transformed, router_logits = self._feed_forward(self.post_attention_layernorm(x), context)
        return x + scaled(transformed, self.residual_multiplier), cache, router_logits

    def _feed_forward(self, x: Hidden, context: Context) -> tuple[Hidden, RouterLogits | None]:
        if self.mlp is None:
            return self.shared_mlp(x), None
        routed, router_logits = self.mlp.partial(x, context)
        return (routed + self.shared_mlp.partial(x)).total(), router_logits


@register
class GraniteMoeHybridModel(GraniteModel):
    """Granite 4 without a head: from tokens to hidden states."""

    config_class = GraniteMoeHybridConfig
    checkpoint_names = NAMES
    config: GraniteMoeHybridConfig

    def declare(self, make: Builder) -> None:
        super().declare(make)
        if self.config.position_embedding_type != "rope":
            self.rotary = None

    def block(self, make: Builder, layer: int) -> GraniteMoeHybridBlock:
        return GraniteMoeHybridBlock(make, self.config, layer)


_H_SMALL = GraniteMoeHybridConfig(
    vocab_size=100352,
    num_hidden_layers=40,
    layer_types=tuple("full_attention" if layer % 10 == 5 else MAMBA for layer in range(40)),
    num_key_value_heads=8,
    intermediate_size=768,
    shared_intermediate_size=1536,
    num_experts=72,
    num_experts_per_tok=10,
    mamba_d_state=128,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)


@register
class GraniteMoeHybridForCausalLM(GraniteForCausalLM):
    """Granite 4 as a language model. `model` is the bare `GraniteMoeHybridModel`."""

    config_class = GraniteMoeHybridConfig
    decoder_class = GraniteMoeHybridModel
    checkpoint_names = NAMES
    presets = (
        Preset(
            "granite-4.0-h-small", _H_SMALL, "bfloat16", aliases=r"ibm-granite/granite-4\.0-h-small"
        ),
    )
