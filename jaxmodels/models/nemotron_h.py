"""Nemotron-H (NVIDIA, 2025), which is also Nemotron Nano 2 and Nemotron 3.

A block has just one sublayer: Mamba-2, attention, a feed-forward, or experts. Attention has no
position embedding, and no feed-forward has a gate.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import ClassVar, Literal, Self

import jax
from flax import nnx

from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.experts import Experts, RouterLogits
from jaxmodels.layers.feed_forward import FeedForward, Hidden
from jaxmodels.layers.grouped_router import (
    GROUPED_ROUTER_RENAMES,
    GroupedSigmoidRouter,
    grouping_problem,
)
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.mamba2 import FUSED, Mamba2
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import DERIVED
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.field_types import Activation, Count, PerLayer, Positive, Size
from jaxmodels.modeling.mamba2 import (
    MAMBA,
    KernelSize,
    Mamba2Config,
    current_layer_types,
    group_problems,
)
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

LayerType = Literal["linear_attention", "full_attention", "mlp", "moe"]
# Published files spell the layers out in `hybrid_override_pattern`, with a letter for each.
_TYPES: dict[str, LayerType] = {"M": MAMBA, "*": "full_attention", "-": "mlp", "E": "moe"}
_DEFAULT_PATTERN = "ME*-"
# Keys that win over the usual ones, as in transformers.
_ALIASES = {
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


@dataclass(frozen=True, kw_only=True)
class NemotronHConfig(Mamba2Config):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        layer_types: Each block's sublayer, of which "linear_attention" is Mamba-2.
        use_bias: Whether Mamba-2's projections have biases.
        n_groups: Of Mamba-2's heads. `n_group` is of the experts.
        moe_latent_size: If set, the routed experts work in a space of this width.
    """

    json_names: ClassVar[Mapping[str, str]] = {
        "layer_types": "layers_block_type",
        "hidden_act": "mlp_hidden_act",
        "num_experts": "n_routed_experts",
    }

    model_type: str = "nemotron_h"
    vocab_size: int = 131072
    hidden_size: int = 4096
    num_hidden_layers: int = 4
    layer_types: PerLayer[LayerType] = DERIVED
    layer_norm_epsilon: Positive = 1e-5
    max_position_embeddings: int = 4096
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2

    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    mamba_hidden_act: Activation = "silu"
    n_groups: Size = 8
    ssm_state_size: Size = 128
    conv_kernel: KernelSize = 4
    use_conv_bias: bool = True
    use_bias: bool = False

    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128

    intermediate_size: int = 21504
    hidden_act: str = "relu2"
    mlp_bias: bool = False

    num_experts: Count = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def derived_values(self) -> JsonObject:
        default = islice(cycle(_spelt_out(_DEFAULT_PATTERN)), self.num_hidden_layers)
        layer_types = tuple(default) if self.layer_types is None else self.layer_types
        return super().derived_values() | {"layer_types": layer_types}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from group_problems(self, "mamba_num_heads", "n_groups")
        if self.tie_word_embeddings:
            yield "tie_word_embeddings isn't supported, since transformers doesn't tie this family"
        sizes = self.num_experts, self.num_experts_per_tok, self.n_group, self.topk_group
        if "moe" in self.layer_types and (problem := grouping_problem(*sizes)):
            yield problem

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """As in transformers, the list of layers has the last word on how many there are."""
        usual = {key: value for key, value in entries.items() if key not in _ALIASES}
        usual |= {_ALIASES[key]: value for key, value in entries.items() if key in _ALIASES}
        pattern = usual.pop("hybrid_override_pattern", _DEFAULT_PATTERN)
        layer_types = current_layer_types(usual.get("layers_block_type"))
        if layer_types is None:
            layer_types = _spelt_out(pattern)
        usual["layers_block_type"] = layer_types
        if isinstance(layer_types, list | tuple):
            usual["num_hidden_layers"] = len(layer_types)
        return super().from_dict(usual)

    def to_dict(self) -> JsonObject:
        """With the layers as a pattern, as they are published."""
        entries = super().to_dict()
        letters = {layer_type: letter for letter, layer_type in _TYPES.items()}
        pattern = "".join(letters[layer_type] for layer_type in entries.pop("layers_block_type"))
        return entries | {"hybrid_override_pattern": pattern}


def _spelt_out(pattern: Json) -> tuple[LayerType, ...]:
    if not (isinstance(pattern, str) and set(pattern) <= _TYPES.keys()):
        raise JaxModelsError(
            f"hybrid_override_pattern must have one of {', '.join(_TYPES)} for each layer, "
            f"not {pattern!r}"
        )
    return tuple(_TYPES[letter] for letter in pattern)


class NemotronHNames(CheckpointNames):
    """The published layout, or the one in which transformers 5 holds all experts in two arrays."""

    def to_read(self, names: Collection[str]) -> CheckpointNames:
        if not any(name.endswith(".experts.up_proj") for name in names):
            return self
        joined = {r"(\.experts\.\w+_proj)$": r"\1.weight"}
        return replace(self, stacked=("experts",), old_spellings={**self.old_spellings, **joined})


NAMES = NemotronHNames(
    embedding="embeddings.weight",
    towers=r"^mtp\.",
    renames={
        r"embed_tokens\.": "embeddings.",
        r"(^|model\.)norm\.": r"\1norm_f.",
        **GROUPED_ROUTER_RENAMES,
    },
    fused=FUSED,
    # Files call the bare model "backbone". To transformers, and so to peft, it is "model".
    final_renames={r"^model\.": "backbone."},
    old_spellings={r"^backbone\.": ""},
    refused_by_peft=("out_proj",),
    own_dtype=r"\.gate\.",
)


class NemotronHMixture(nnx.Module):
    """Routed experts, perhaps between two projections to a narrower space, and a shared expert."""

    def __init__(self, make: Builder, config: NemotronHConfig) -> None:
        width, latent_size = config.hidden_size, config.moe_latent_size

        def expert(make: Builder) -> FeedForward:
            sizes = latent_size or width, config.moe_intermediate_size
            return FeedForward(make, *sizes, activation=config.hidden_act, bias=False)

        self.gate = GroupedSigmoidRouter(
            make,
            width,
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            num_groups=config.n_group,
            top_groups=config.topk_group,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        self.experts = Experts(
            make, expert, num_experts=config.num_experts, top_k=config.num_experts_per_tok
        )
        self.shared_experts = _feed_forward(
            make, config, config.moe_shared_expert_intermediate_size
        )
        self.has_latent = latent_size is not None
        if latent_size is not None:
            embed, latent = Axis("embed", width), Axis("channel", latent_size)
            self.fc1_latent_proj = Linear(make, [embed], [latent], bias=config.mlp_bias)
            self.fc2_latent_proj = Linear(make, [latent], [embed], bias=config.mlp_bias)

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, RouterLogits]:
        gates, chosen, logits = self.gate(x)
        if self.has_latent:
            routed = self.experts(self.fc1_latent_proj(x), gates, chosen, context)
            return self.fc2_latent_proj(routed) + self.shared_experts(x), logits
        both = self.experts.partial(x, gates, chosen, context) + self.shared_experts.partial(x)
        return both.total(), logits


def _feed_forward(make: Builder, config: NemotronHConfig, inner_width: int) -> FeedForward:
    return FeedForward(
        make, config.hidden_size, inner_width, activation=config.hidden_act, bias=config.mlp_bias
    )


Mixer = Mamba2 | Attention | FeedForward | NemotronHMixture


def _mixer(make: Builder, config: NemotronHConfig, layer_type: LayerType) -> Mixer:
    if layer_type == "mlp":
        return _feed_forward(make, config, config.intermediate_size)
    if layer_type == "moe":
        return NemotronHMixture(make, config)
    if layer_type == "full_attention":
        return Attention(
            make,
            config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            dropout=config.dropout_rate("attention_dropout"),
        )
    return Mamba2(
        make,
        config.hidden_size,
        num_heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        num_groups=config.n_groups,
        state_size=config.ssm_state_size,
        kernel_size=config.conv_kernel,
        activation=config.mamba_hidden_act,
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
        norm_eps=config.layer_norm_epsilon,
        dt_limits=config.time_step_limit,
    )


class NemotronHBlock(nnx.Module):
    """One sublayer, which reads the normalized stream and is added to it."""

    def __init__(self, make: Builder, config: NemotronHConfig, layer_type: LayerType) -> None:
        self.norm = RMSNorm(make, Axis("embed", config.hidden_size), config.layer_norm_epsilon)
        self.mixer = _mixer(make, config, layer_type)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None, RouterLogits | None]:
        normed, router_logits = self.norm(x), None
        if isinstance(self.mixer, FeedForward):
            mixed = self.mixer(normed)
        elif isinstance(self.mixer, NemotronHMixture):
            mixed, router_logits = self.mixer(normed, context)
        else:
            mixed, cache = self.mixer(normed, context, cache)
        return x + mixed, cache, router_logits


@register
class NemotronHModel(Decoder[NemotronHConfig]):
    """Nemotron-H without a head: from tokens to hidden states."""

    config_class = NemotronHConfig
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed)
        self.rotary = None
        self.layers = nnx.List(NemotronHBlock(make, config, kind) for kind in config.layer_types)
        self.norm = RMSNorm(make, embed, config.layer_norm_epsilon)


_NANO = NemotronHConfig(
    hidden_size=2688,
    num_hidden_layers=52,
    layer_types=_spelt_out("MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"),
    max_position_embeddings=262144,
    mamba_num_heads=64,
    num_key_value_heads=2,
    num_experts=128,
    num_experts_per_tok=6,
    moe_intermediate_size=1856,
    moe_shared_expert_intermediate_size=3712,
    routed_scaling_factor=2.5,
)


@register
class NemotronHForCausalLM(CausalLM[NemotronHConfig]):
    """Nemotron-H as a language model. `model` is the bare `NemotronHModel`."""

    config_class = NemotronHConfig
    decoder_class = NemotronHModel
    checkpoint_names = NAMES
    presets = (
        Preset(
            "nemotron-3-nano-30b-a3b",
            _NANO,
            "bfloat16",
            aliases="nvidia/nvidia-nemotron-3-nano-30b-a3b-bf16",
        ),
    )
