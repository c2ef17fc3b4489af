"""The text model of Gemma 4. It is Gemma 3 with these changes, of which each size has some:

- The last layers have no keys or values, and attend to those of an earlier layer of their type.
- Each layer has a narrow input of its own, from a second embedding matrix.
- Global layers have wider heads, and may take their values from the keys' projection.
- Experts run beside each dense feed-forward.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import Attended, Heads, VisibleKeys
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.experts import (
    Experts,
    RouterLogits,
    TokenChoices,
    TokenGates,
    router_layer,
    top_experts,
)
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden, activate
from jaxmodels.layers.head import Head
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import RMSNorm, rms_normalize
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.composite import Composite
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.decoder_config import FULL
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register, register_composite
from jaxmodels.modeling.standard_decoder import StandardDecoder, rms_norm
from jaxmodels.models.gemma4.config import ROPE_FORMAT, Gemma4TextConfig
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

Axis.define("layer_input")  # too narrow to be worth the all-reduce that splitting it would take

_EXPERTS_GATE_OR_UP = r"(\.experts\.\d+\.)(gate|up)_proj"


class Gemma4Names(CheckpointNames):
    def to_read(self, names: Collection[str]) -> CheckpointNames:
        """Quantized releases have a module for each projection of each expert."""
        if not any(re.search(_EXPERTS_GATE_OR_UP, name) for name in names):
            return self
        renames = {old: new for old, new in self.renames.items() if old != _EXPERTS_GATE_OR_UP}
        return replace(self, renames=renames, stacked=())

    def towers_for(self, config: Config) -> str:
        """Published files still have the keys' weights of the layers that read another's keys."""
        text = getattr(config, "text_config", config)
        assert isinstance(text, Gemma4TextConfig)
        readers = "|".join(map(str, range(text.first_reading_layer, text.num_hidden_layers)))
        return rf"{self.towers}|(^|model\.)layers\.({readers})\.self_attn\.[kv]_(proj|norm)\."


# Files hold all of a layer's experts in two tensors, whose names have no `.weight`.
NAMES = Gemma4Names(
    renames={
        _EXPERTS_GATE_OR_UP: r"\1\2_half",  # a dense feed-forward's stay apart
        r"\.router\.norm\.weight$": ".router.scale",
    },
    fused={"gate_up_proj": ("gate_half", "up_half")},
    stacked=("experts",),
    final_renames={r"(\.experts\.\w+)\.weight$": r"\1"},
)


class Gemma4Attention(Attention):
    """Queries, keys and values are all normalized, and so the scores aren't scaled."""

    def __init__(self, make: Builder, config: Gemma4TextConfig, layer: int) -> None:
        layer_type = config.layer_type(layer)
        is_global = layer_type == FULL
        readers = range(config.first_reading_layer, config.num_hidden_layers)
        is_read = any(config.key_source(reader) == layer for reader in readers)
        global_kv_heads = config.num_global_key_value_heads or config.num_key_value_heads
        self.values_from_keys = config.attention_k_eq_v and is_global and layer not in readers
        self.eps = config.rms_norm_eps
        super().__init__(
            make,
            config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=global_kv_heads if is_global else config.num_key_value_heads,
            head_dim=config.global_head_dim if is_global else config.head_dim,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm_eps=config.rms_norm_eps,
            window=config.window(layer),
            scale=1.0,
            rotary=ROPE_FORMAT.index(layer_type),
            dropout=config.dropout_rate("attention_dropout"),
            shared_as=layer_type if is_read else None,
            keys_from=layer_type if layer in readers else None,
        )

    def declare_projections(self, make: Builder, embed: Axis, *, bias: bool) -> None:
        if not self.values_from_keys:
            super().declare_projections(make, embed, bias=bias)
            return
        channels = Axis("head_dim", self.head_dim)
        self.q_proj = Linear(make, [embed], [self.kv_heads, self.heads, channels], bias=bias)
        self.k_proj = Linear(make, [embed], [self.kv_heads, channels], bias=bias)

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        if self.values_from_keys:
            queries = self.q_proj(x)
            keys = values = self.k_proj(x)[:, :, :, None]
        else:
            queries, keys, values = super().project(x)
        return queries, keys, rms_normalize(values, self.eps)

    def attend(
        self, queries: Heads, visible: VisibleKeys, context: Context, *, log_sum_exp: bool = False
    ) -> Attended:
        if self.window is None:  # only in a sliding layer do an image's tokens see ahead
            visible = visible._replace(tokens=visible.tokens._replace(ahead=None))
        return super().attend(queries, visible, context, log_sum_exp=log_sum_exp)


class Gemma4Router(nnx.Module):
    """A softmax over the chosen experts, each of which then has a learned scale."""

    def __init__(self, make: Builder, config: Gemma4TextConfig, count: int, top_k: int) -> None:
        self.norm = rms_norm(make, config)
        self.proj = router_layer(make, config.hidden_size, count, bias=False)
        self.per_expert_scale = make.constant(1, [Axis("router", count)])
        self.top_k = top_k

    def __call__(self, x: Hidden) -> tuple[TokenGates, TokenChoices, RouterLogits]:
        logits = self.proj(self.norm(x) * x.shape[-1] ** -0.5, jnp.float32)
        top_logits, chosen = top_experts(logits, self.top_k)
        return jax.nn.softmax(top_logits) * self.per_expert_scale[...][chosen], chosen, logits


def feed_forward(make: Builder, config: Gemma4TextConfig, width: int) -> GatedFeedForward:
    return GatedFeedForward(
        make, config.hidden_size, width, activation=config.hidden_act, bias=False
    )


class Gemma4Block(nnx.Module):
    """Attention, a feed-forward and the layer's own input, each normalized and added to the stream.

    A stored number then scales the stream.
    """

    def __init__(self, make: Builder, config: Gemma4TextConfig, layer: int) -> None:
        is_wide = config.use_double_wide_mlp and layer >= config.first_reading_layer
        self.input_layernorm = rms_norm(make, config)
        self.self_attn = Gemma4Attention(make, config, layer)
        self.post_attention_layernorm = rms_norm(make, config)
        self.pre_feedforward_layernorm = rms_norm(make, config)
        self.mlp = feed_forward(make, config, config.intermediate_size * (2 if is_wide else 1))
        self.post_feedforward_layernorm = rms_norm(make, config)
        self.layer_scalar = make.statistic(1, [Axis("channel", 1)])
        self.activation = config.hidden_act
        self.has_experts = config.enable_moe_block
        if self.has_experts:
            self._declare_experts(make, config)
        if config.hidden_size_per_layer_input:
            embed = Axis("embed", config.hidden_size)
            narrow = Axis("layer_input", config.hidden_size_per_layer_input)
            self.per_layer_input_gate = Linear(make, [embed], [narrow], bias=False)
            self.per_layer_projection = Linear(make, [narrow], [embed], bias=False)
            self.post_per_layer_input_norm = rms_norm(make, config)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None, RouterLogits | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + self.post_attention_layernorm(attended)

        transformed, router_logits = self.mlp(self.pre_feedforward_layernorm(x)), None
        if self.has_experts:
            gates, chosen, router_logits = self.router(x)
            routed = self.experts(self.pre_feedforward_layernorm_2(x), gates, chosen, context)
            dense = self.post_feedforward_layernorm_1(transformed)
            transformed = dense + self.post_feedforward_layernorm_2(routed)
        x = x + self.post_feedforward_layernorm(transformed)

        if context.layer_input is not None:
            gated = activate(self.activation, self.per_layer_input_gate(x)) * context.layer_input
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        scalar = jax.lax.stop_gradient(self.layer_scalar[...]).astype(x.dtype)
        return x * scalar, cache, router_logits

    def _declare_experts(self, make: Builder, config: Gemma4TextConfig) -> None:
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        count, top_k, width = cast(tuple[int, int, int], sizes)  # the config has checked them
        self.router = Gemma4Router(make, config, count, top_k)
        self.pre_feedforward_layernorm_2 = rms_norm(make, config)
        self.experts = Experts(
            make, lambda make: feed_forward(make, config, width), num_experts=count, top_k=top_k
        )
        self.post_feedforward_layernorm_1 = rms_norm(make, config)
        self.post_feedforward_layernorm_2 = rms_norm(make, config)


@register
class Gemma4TextModel(StandardDecoder[Gemma4TextConfig]):
    """Gemma 4 without a head: from tokens to hidden states."""

    config_class = Gemma4TextConfig
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        super().declare(make)
        config = self.config
        if not config.hidden_size_per_layer_input:
            return
        narrow = Axis("layer_input", config.hidden_size_per_layer_input)
        of_all_layers = config.num_hidden_layers * narrow.size
        self.embed_tokens_per_layer = Embedding(
            make,
            Axis("vocab", config.vocab_size_per_layer_input),
            Axis("embed", of_all_layers),  # so that FSDP splits it, as it does the other
            padding_idx=config.pad_token_id,
        )
        self.per_layer_model_projection = Linear(
            make,
            [Axis("embed", config.hidden_size)],
            [Axis("layer_input", of_all_layers)],
            bias=False,
        )
        self.per_layer_projection_norm = RMSNorm(make, narrow, config.rms_norm_eps)

    def block(self, make: Builder, layer: int) -> Gemma4Block:
        return Gemma4Block(make, self.config, layer)

    def embed_ids(self, ids: jax.Array) -> Hidden:
        return self.embed_tokens(ids) * self.config.hidden_size**0.5

    def embed_for_layers(
        self, ids: Int[Array, "batch seq"] | None, embeds: Hidden
    ) -> Float[Array, "batch seq layers layer_input"] | None:
        """For each layer, a vector looked up by the id, plus one projected from the embedding."""
        config = self.config
        width = config.hidden_size_per_layer_input
        if not width:
            return None
        if ids is None:
            raise JaxModelsError(
                "Each layer of this model looks its own input up by the token's id, so it takes "
                "input_ids and not inputs_embeds."
            )
        shape = (*ids.shape, config.num_hidden_layers, width)
        looked_up = self.embed_tokens_per_layer(ids).reshape(shape) * width**0.5
        projected = self.per_layer_model_projection(embeds) * config.hidden_size**-0.5
        return (looked_up + self.per_layer_projection_norm(projected.reshape(shape))) * 0.5**0.5


@register
class Gemma4ForCausalLM(CausalLM[Gemma4TextConfig]):
    """Gemma 4 as a language model. `model` is the bare `Gemma4TextModel`."""

    config_class = Gemma4TextConfig
    decoder_class = Gemma4TextModel
    checkpoint_names = NAMES

    @property
    def head(self) -> Head:
        """The output head, with its soft cap."""
        return super().head.replace(softcap=self.config.final_logit_softcapping)


register_composite(
    Composite(
        model_type="gemma4",
        architecture="Gemma4ForConditionalGeneration",
        text_types=("gemma4_text",),
        towers=r"(^|\.)((vision|audio)_tower|embed_(vision|audio))\.",
    )
)
