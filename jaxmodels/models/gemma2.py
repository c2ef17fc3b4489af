"""Gemma 2 (Gemma Team, 2024).

Each sublayer is normalized on its way in and on its way out. Layers with a sliding window take
turns with global ones. Attention scores and logits are soft-capped.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
from flax import nnx

from jaxmodels.errors import Json, JsonObject
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.head import Head
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.decoder_config import global_every
from jaxmodels.modeling.field_types import Positive
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import StandardConfig, attention, feed_forward
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class Gemma2Config(StandardConfig):
    """The architecture, under transformers' names. The defaults are Gemma 2 2B's."""

    json_names: ClassVar[Mapping[str, str]] = {"hidden_act": "hidden_activation"}
    trained_in: ClassVar[str] = "bfloat16"  # its activations pass the range of float16

    model_type: str = "gemma2"
    vocab_size: int = 256000
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 8192
    query_pre_attn_scalar: Positive = 256
    sliding_window: int | None = 4096
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    mlp_bias: bool = fixed(False)
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 2
    eos_token_id: int | tuple[int, ...] | None = 1

    def derived_values(self) -> JsonObject:
        values = super().derived_values()
        if self.layer_types is None:
            values["layer_types"] = global_every(2, self.num_hidden_layers)
        return values

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.extra.get("use_bidirectional_attention"):
            yield "use_bidirectional_attention is set, but this is the config of a decoder"

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        # Published files also have a hidden_act, which transformers passes over.
        return super().from_dict({key: entries[key] for key in entries if key != "hidden_act"})


def gemma_norm(make: Builder, config: Gemma2Config, axis: Axis) -> RMSNorm:
    """An RMS norm that multiplies by one plus its weight."""
    return RMSNorm(make, axis, config.rms_norm_eps, zero_centered=True)


class GemmaBlock(nnx.Module):
    """Attention and then feed-forward, each between two norms and added to the stream."""

    def __init__(self, make: Builder, config: Gemma2Config, self_attn: Attention) -> None:
        embed = Axis("embed", config.hidden_size)
        self.input_layernorm = gemma_norm(make, config, embed)
        self.self_attn = self_attn
        self.post_attention_layernorm = gemma_norm(make, config, embed)
        self.pre_feedforward_layernorm = gemma_norm(make, config, embed)
        self.mlp = feed_forward(make, config)
        self.post_feedforward_layernorm = gemma_norm(make, config, embed)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + self.post_attention_layernorm(attended)
        transformed = self.mlp(self.pre_feedforward_layernorm(x))
        return x + self.post_feedforward_layernorm(transformed), cache


@register
class Gemma2Model(Decoder[Gemma2Config]):
    """Gemma 2 without a head: from tokens to hidden states."""

    config_class = Gemma2Config

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.rotary = config.rotary
        self.layers = nnx.List(self.block(make, layer) for layer in range(config.num_hidden_layers))
        self.norm = gemma_norm(make, config, embed)

    def block(self, make: Builder, layer: int) -> GemmaBlock:
        """Make the block of this layer."""
        config = self.config
        scale = config.query_pre_attn_scalar**-0.5
        softcap = config.attn_logit_softcapping
        return GemmaBlock(
            make, config, attention(make, config, layer, scale=scale, softcap=softcap)
        )

    def embed_ids(self, ids: jax.Array) -> Hidden:
        return self.embed_tokens(ids) * self.config.hidden_size**0.5


@register
class Gemma2ForCausalLM(CausalLM[Gemma2Config]):
    """Gemma 2 as a language model. `model` is the bare `Gemma2Model`."""

    config_class = Gemma2Config
    decoder_class = Gemma2Model

    @property
    def head(self) -> Head:
        """The output head, with its soft cap."""
        return super().head.replace(softcap=self.config.final_logit_softcapping)
