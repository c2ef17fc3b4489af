"""The language model of Llama 4 (Meta, 2025).

Most layers turn their queries and keys, and attend within fixed chunks. Every fourth has no
positions and sees the whole text. A sigmoid of the router's score scales an expert's input.
Published checkpoints also have an image encoder, which is kept but not run.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import Json, JsonObject
from jaxmodels.kernels.attention import Attended, Heads, Pattern, VisibleKeys
from jaxmodels.kernels.attention.masks import key_ranges
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import Experts, RouterLogits, router_layer, top_experts
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden
from jaxmodels.layers.norms import rms_normalize
from jaxmodels.layers.rotary import Rotary
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.composite import Composite
from jaxmodels.modeling.config import Config, fixed
from jaxmodels.modeling.decoder_config import FULL
from jaxmodels.modeling.field_types import CountOrZero, Index, NonNegative, PerLayer, Size
from jaxmodels.modeling.mixture import MixtureBlock, MixtureConfig
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register, register_composite
from jaxmodels.modeling.rope_formats import ORIGINAL_LENGTH, RopeFormat
from jaxmodels.modeling.standard_decoder import PreNormBlock, StandardDecoder
from jaxmodels.sharding.parameters import Builder

LayerType = Literal["chunked_attention", "full_attention"]
CHUNKED: LayerType = "chunked_attention"


@dataclass(frozen=True, kw_only=True)
class Llama4TextConfig(MixtureConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        intermediate_size: The width of an expert. `intermediate_size_mlp` is a dense layer's.
        moe_layers: Those that have experts. By default, one in `interleave_moe_layer_step`.
        no_rope_layers: Despite its name, 1 for each layer that has rotary positions, and 0 for
            each that has none. By default, one in `no_rope_layer_interval` has none.
        layer_types: By default, the layers that have positions attend in chunks.
        use_qk_norm: Whether those layers normalize their queries and keys.
        attn_temperature_tuning: Whether the others lengthen their queries, by `attn_scale` times
            the logarithm of how many times `floor_scale` tokens have passed.
    """

    rope_format = RopeFormat(theta=500_000.0)

    model_type: str = "llama4_text"
    vocab_size: int = 202048
    hidden_size: int = 5120
    intermediate_size: int = 8192
    intermediate_size_mlp: Size = 16384
    num_hidden_layers: int = 48
    num_attention_heads: int = 40
    num_key_value_heads: int = 8
    head_dim: int = 128
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    num_experts: CountOrZero = 16
    num_experts_per_tok: CountOrZero = 1
    moe_layers: tuple[Index, ...] | None = None
    interleave_moe_layer_step: CountOrZero = 1
    no_rope_layers: PerLayer[Literal[0, 1]] | None = None
    no_rope_layer_interval: Size = 4
    layer_types: PerLayer[LayerType] | None = None  # type: ignore[assignment]
    attention_chunk_size: Size | None = 8192
    use_qk_norm: bool = True
    attn_temperature_tuning: bool = True
    floor_scale: Size = 8192
    attn_scale: NonNegative = 0.1
    router_aux_loss_coef: float = fixed(0.0)
    sliding_window: None = fixed(None)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """The first files have an empty `no_rope_layers`, and a number for the tuning's switch."""
        entries = dict(entries)
        if entries.get("no_rope_layers") == []:
            del entries["no_rope_layers"]
        if isinstance(entries.get("attn_temperature_tuning"), int):
            entries["attn_temperature_tuning"] = bool(entries["attn_temperature_tuning"])
        return super().from_dict(entries)

    def derived_values(self) -> JsonObject:
        return super().derived_values() | ({} if self.num_experts else {"num_experts_per_tok": 0})

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        layers = range(self.num_hidden_layers)
        if self.moe_layers is None and not self.interleave_moe_layer_step:
            yield "interleave_moe_layer_step must be positive, unless moe_layers is stated"
        elif not self.num_experts_per_tok and any(map(self.has_experts, layers)):
            yield "layers with experts need a positive num_local_experts and num_experts_per_tok"
        if self.attention_chunk_size is None and CHUNKED in (self.layer_types or ()):
            yield f"{CHUNKED} needs an attention_chunk_size"
        # We normalize before turning, which is the same only if turning keeps the length.
        rope_type = self.rope_parameters.get("rope_type")
        if self.use_qk_norm and rope_type in ("yarn", "longrope"):
            yield f"use_qk_norm isn't supported with rope_type {rope_type!r}"

    @property
    def rotary(self) -> Rotary:
        (rotary,) = self._rotaries()
        return replace(rotary, interleaved=True)

    def has_experts(self, layer: int) -> bool:
        if self.moe_layers is not None:
            return layer in self.moe_layers
        return (layer + 1) % self.interleave_moe_layer_step == 0

    def has_positions(self, layer: int) -> bool:
        if self.no_rope_layers is not None:
            return bool(self.no_rope_layers[layer])
        return (layer + 1) % self.no_rope_layer_interval != 0

    def chunk(self, layer: int) -> int | None:
        if self.layer_types is None:
            return self.attention_chunk_size if self.has_positions(layer) else None
        return None if self.layer_types[layer] == FULL else self.attention_chunk_size


_SINGLE_EXPERTS = CheckpointNames(renames={r"\.mlp\.": ".feed_forward."})


class Llama4Names(CheckpointNames):
    """Files hold a layer's experts in two transposed tensors. Quantized files have them singly."""

    def to_read(self, names: Collection[str]) -> CheckpointNames:
        is_joined = any(name.endswith(".experts.gate_up_proj") for name in names)
        return self if is_joined else _SINGLE_EXPERTS

    def to_write(self, config: Config) -> CheckpointNames:
        assert isinstance(config, Llama4TextConfig)
        has_experts = any(map(config.has_experts, range(config.num_hidden_layers)))
        return self if has_experts else _SINGLE_EXPERTS


NAMES = Llama4Names(
    # The experts' layers get names of their own, so that no shared or dense one is transposed.
    renames={r"(\.experts\.\d+\.)(gate|up|down)_proj": r"\1\2", **_SINGLE_EXPERTS.renames},
    fused={"gate_up": ("gate", "up")},
    transposed=("gate_up", "down"),
    stacked=("experts",),
    final_renames={r"(\.experts\.\w+)\.weight$": r"\1_proj"},
    peft_transposes_experts=True,
    when_quantized=_SINGLE_EXPERTS,
)


class Llama4Attention(Attention):
    """Either with positions and normalized heads, or without both and with growing queries."""

    def __init__(self, make: Builder, config: Llama4TextConfig, layer: int) -> None:
        has_positions = config.has_positions(layer)
        super().__init__(
            make,
            config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            chunk=config.chunk(layer),
            rotary=0 if has_positions else None,
            dropout=config.dropout_rate("attention_dropout"),
        )
        self.norm_eps = config.rms_norm_eps if has_positions and config.use_qk_norm else None
        is_tuned = config.attn_temperature_tuning and not has_positions
        self.query_growth = config.attn_scale if is_tuned else 0.0
        self.growth_period = config.floor_scale

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        queries, keys, values = super().project(x)
        if self.norm_eps is None:
            return queries, keys, values
        return rms_normalize(queries, self.norm_eps), rms_normalize(keys, self.norm_eps), values

    def attend(
        self, queries: Heads, visible: VisibleKeys, context: Context, *, log_sum_exp: bool = False
    ) -> Attended:
        if self.query_growth:  # which keeps attention sharp over many keys
            text_so_far = key_ranges(context.tokens, Pattern())
            periods = (text_so_far.last - text_so_far.first + 1) // self.growth_period
            scale = 1 + self.query_growth * jnp.log1p(periods.astype(jnp.float32))
            queries = (queries * scale[:, :, None, None, None]).astype(queries.dtype)
        return super().attend(queries, visible, context, log_sum_exp=log_sum_exp)


def _feed_forward(make: Builder, config: Llama4TextConfig, inner_width: int) -> GatedFeedForward:
    return GatedFeedForward(
        make, config.hidden_size, inner_width, activation=config.hidden_act, bias=False
    )


class Llama4Mixture(nnx.Module):
    """The experts that the router chose, each on its gated input, plus the shared one."""

    def __init__(self, make: Builder, config: Llama4TextConfig) -> None:
        expert = partial(_feed_forward, config=config, inner_width=config.intermediate_size)
        count, top_k = config.num_experts, config.num_experts_per_tok
        self.router = router_layer(make, config.hidden_size, count, bias=False)
        self.experts = Experts(make, expert, num_experts=count, top_k=top_k, gate_inputs=True)
        self.shared_expert = expert(make)

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, RouterLogits]:
        logits = self.router(x, jnp.float32)
        top_logits, chosen = top_experts(logits, self.experts.top_k)
        routed = self.experts.partial(x, jax.nn.sigmoid(top_logits), chosen, context)
        return (routed + self.shared_expert.partial(x)).total(), logits


@register
class Llama4TextModel(StandardDecoder[Llama4TextConfig]):
    """Llama 4 without a head: from tokens to hidden states."""

    config_class = Llama4TextConfig
    checkpoint_names = NAMES

    def block(self, make: Builder, layer: int) -> PreNormBlock | MixtureBlock:
        config = self.config
        self_attn = Llama4Attention(make, config, layer)
        if config.has_experts(layer):
            return MixtureBlock(make, config, self_attn, Llama4Mixture(make, config))
        dense = _feed_forward(make, config, config.intermediate_size_mlp)
        return PreNormBlock(make, config, self_attn, dense)


_STRETCHED: JsonObject = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    ORIGINAL_LENGTH: 8192,
}
_SCOUT = Llama4TextConfig(max_position_embeddings=10 * 2**20, rope_parameters=_STRETCHED)
_MAVERICK = Llama4TextConfig(
    max_position_embeddings=2**20, num_experts=128, interleave_moe_layer_step=2, use_qk_norm=False
)


def _preset(size: str, config: Llama4TextConfig) -> Preset:
    on_the_hub = f"meta-llama/llama-4-{size}-17b-{config.num_experts}e-instruct"
    return Preset(f"llama-4-{size}", config, "bfloat16", aliases=on_the_hub)


@register
class Llama4ForCausalLM(CausalLM[Llama4TextConfig]):
    """Llama 4 as a language model. `model` is the bare `Llama4TextModel`."""

    config_class = Llama4TextConfig
    decoder_class = Llama4TextModel
    checkpoint_names = NAMES
    presets = (_preset("scout", _SCOUT), _preset("maverick", _MAVERICK))


register_composite(
    Composite(
        model_type="llama4",
        architecture="Llama4ForConditionalGeneration",
        text_types=("llama4_text",),
        towers=r"(^|\.)(vision_model|multi_modal_projector)\.",
        prefix="language_model.model.",
    )
)
