"""gpt-oss (OpenAI, 2025): attention with sinks, in alternating windows, and clamped experts."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import JsonObject
from jaxmodels.kernels.attention import Attended, Heads, VisibleKeys
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import Experts, RouterLogits, router_layer, top_experts
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden, Inner
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder_config import AttentionType, global_every
from jaxmodels.modeling.field_types import PerLayer, Positive
from jaxmodels.modeling.mixture import MixtureBlock, MixtureConfig
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import RopeFormat
from jaxmodels.modeling.standard_decoder import StandardDecoder
from jaxmodels.sharding.parameters import Builder

# Files hold all of a layer's experts in four tensors: `gate_up_proj`, `down_proj` and a `_bias` of
# each. Their names have no `.weight`, and the columns of `gate` and `up` alternate.
NAMES = CheckpointNames(
    interleaved={"gate_up_proj": ("gate_proj", "up_proj")},
    transposed=("gate_up_proj", "down_proj"),
    stacked=("experts",),
    final_renames={
        r"(\.experts\.\w+)\.weight$": r"\1",
        r"(\.experts\.\w+)\.bias$": r"\1_bias",
    },
)


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(MixtureConfig):
    """The architecture, under transformers' names. The defaults are gpt-oss-120b's.

    Attributes:
        layer_types: By default, every other layer has the sliding window, from the first.
        swiglu_alpha: The slope of the sigmoid in the experts' activation.
        swiglu_limit: The experts clamp `gate` to at most this, and `up` to within this of zero.
    """

    rope_format = RopeFormat(
        theta=150_000.0,
        default_scaling={
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    )

    model_type: str = "gpt_oss"
    vocab_size: int = 201088
    hidden_size: int = 2880
    intermediate_size: int = 2880
    num_hidden_layers: int = 36
    num_attention_heads: int = 64
    num_key_value_heads: int = 8
    head_dim: int = 64
    hidden_act: str = fixed("silu")
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: int | None = 128
    layer_types: PerLayer[AttentionType] | None = None
    num_experts: int = 128
    num_experts_per_tok: int = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None

    def derived_values(self) -> JsonObject:
        values = super().derived_values()
        if self.layer_types is None:
            values["layer_types"] = global_every(2, self.num_hidden_layers)
        return values


class GptOssAttention(Attention):
    """Each head has a sink: a learned score that joins the softmax and has no value."""

    def __init__(self, make: Builder, config: GptOssConfig, layer: int) -> None:
        super().__init__(
            make,
            config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            window=config.window(layer),
            dropout=config.dropout_rate("attention_dropout"),
        )
        self.sinks = make.normal([self.kv_heads, self.heads])  # one for each query head

    def attend(
        self, queries: Heads, visible: VisibleKeys, context: Context, *, log_sum_exp: bool = False
    ) -> Attended:
        attended = super().attend(queries, visible, context, log_sum_exp=True)
        # With Z the sum of exp(score), the sink scales every weight by Z / (Z + exp(sink)), which
        # is sigmoid(log Z - sink).
        return attended.scaled(jax.nn.sigmoid(attended.log_sum_exp - self.sinks[...]))


class GptOssExpert(GatedFeedForward):
    """SwiGLU with biases, clamped inputs, and one added to `up`."""

    def __init__(self, make: Builder, config: GptOssConfig) -> None:
        super().__init__(
            make, config.hidden_size, config.intermediate_size, activation="silu", bias=True
        )
        self.alpha = config.swiglu_alpha
        self.limit = config.swiglu_limit

    def inner(self, x: Hidden) -> Inner:
        gate, up = jnp.unstack(self.gate_up_proj(x).astype(jnp.float32), axis=-1)
        gate = gate.clip(max=self.limit)
        up = up.clip(-self.limit, self.limit)
        return (gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)).astype(x.dtype)


class GptOssMixture(nnx.Module):
    """The router has a bias, and takes its softmax over only the experts that it chose."""

    def __init__(self, make: Builder, config: GptOssConfig) -> None:
        self.router = router_layer(make, config.hidden_size, config.num_experts, bias=True)
        self.experts = Experts(
            make,
            partial(GptOssExpert, config=config),
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
        )

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, RouterLogits]:
        logits = self.router(x, jnp.float32)
        top_logits, chosen = top_experts(logits, self.experts.top_k)
        return self.experts(x, jax.nn.softmax(top_logits), chosen, context), logits


@register
class GptOssModel(StandardDecoder[GptOssConfig]):
    """gpt-oss without a head: from tokens to hidden states."""

    config_class = GptOssConfig
    checkpoint_names = NAMES

    def block(self, make: Builder, layer: int) -> MixtureBlock:
        config = self.config
        self_attn = GptOssAttention(make, config, layer)
        return MixtureBlock(make, config, self_attn, GptOssMixture(make, config))


def _preset(size: str, layers: int, experts: int) -> Preset:
    in_mxfp4 = {"quantization_config": {"quant_method": "mxfp4"}}
    config = GptOssConfig(num_hidden_layers=layers, num_experts=experts, extra=in_mxfp4)
    return Preset(f"gpt-oss-{size}", config, "bfloat16", aliases=f"openai/gpt-oss-{size}")


@register
class GptOssForCausalLM(CausalLM[GptOssConfig]):
    """gpt-oss as a language model. `model` is the bare `GptOssModel`."""

    config_class = GptOssConfig
    decoder_class = GptOssModel
    checkpoint_names = NAMES
    presets = (_preset("20b", layers=24, experts=32), _preset("120b", layers=36, experts=128))
