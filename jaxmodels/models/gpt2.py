"""GPT-2 (Radford et al., 2019): pre-norm blocks, learned positions, and a tied head."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import jax
from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.field_types import NonNegative
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class GPT2Config(Config):
    """The architecture, under transformers' common names. The defaults are the smallest GPT-2's."""

    tokenizer_class = "GPT2Tokenizer"
    # Our fields, and what GPT-2's config.json calls them.
    json_names: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
    }

    model_type: str = "gpt2"
    vocab_size: int = 50257
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu_new"
    max_position_embeddings: int = 1024
    layer_norm_epsilon: NonNegative = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 50256
    eos_token_id: int | tuple[int, ...] | None = 50256

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.extra.get("add_cross_attention"):
            yield "add_cross_attention is set, but GPT-2 runs only as a decoder by itself"


# GPT-2's files name most modules otherwise than ours, keep queries, keys and values in one
# `c_attn`, and store linear weights as (inputs, outputs). Each rename is from our path to theirs.
NAMES = CheckpointNames(
    prefix="transformer.",
    embedding="wte.weight",
    leftovers=r"\.attn\.(bias|masked_bias)$",
    renames={
        r"^model\.": "transformer.",
        r"\bembed_tokens\.": "wte.",
        r"\blayers\.": "h.",
        r"\bnorm\.": "ln_f.",
        r"\bup_proj\.": "c_fc.",
        r"\b(o|down)_proj\.": "c_proj.",
    },
    fused={"c_attn": ("q_proj", "k_proj", "v_proj")},
    transposed=("c_attn", "c_fc", "c_proj"),
)


class GPT2Block(nnx.Module):
    """Attention and then feed-forward. Each reads the normalized stream, and is added to it."""

    def __init__(self, make: Builder, config: GPT2Config, layer: int) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        scale = config.head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        self.ln_1 = LayerNorm(make, Axis("embed", width), config.layer_norm_epsilon)
        self.attn = Attention(
            make,
            width,
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=config.head_dim,
            qkv_bias=True,
            output_bias=True,
            scale=scale,
            dropout=config.dropout_rate("attn_pdrop", 0.1),
        )
        self.ln_2 = LayerNorm(make, Axis("embed", width), config.layer_norm_epsilon)
        self.mlp = FeedForward(make, width, config.intermediate_size, activation=config.hidden_act)
        self.attn_dropout = Dropout(config.dropout_rate("resid_pdrop", 0.1))
        self.mlp_dropout = Dropout(config.dropout_rate("resid_pdrop", 0.1))

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.attn(self.ln_1(x), context, cache)
        x = x + self.attn_dropout(attended)
        return x + self.mlp_dropout(self.mlp(self.ln_2(x))), cache


@register
class GPT2Model(Decoder[GPT2Config]):
    """GPT-2 without a head: from tokens to hidden states."""

    config_class = GPT2Config
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        config = self.config
        embed = Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, Axis("vocab", config.vocab_size), embed)
        self.wpe = Embedding(make, Axis("position", config.max_position_embeddings), embed)
        self.dropout = Dropout(config.dropout_rate("embd_pdrop", 0.1))
        self.rotary = None  # positions come from `wpe`
        self.layers = nnx.List(
            GPT2Block(make, config, layer) for layer in range(config.num_hidden_layers)
        )
        self.norm = LayerNorm(make, embed, config.layer_norm_epsilon)

    def embed_sequence(self, embeds: Hidden, positions: jax.Array) -> Hidden:
        return self.dropout(embeds + self.wpe(positions))


@register
class GPT2LMHeadModel(CausalLM[GPT2Config]):
    """GPT-2 as a language model. `model` is the bare `GPT2Model`."""

    config_class = GPT2Config
    decoder_class = GPT2Model
    checkpoint_names = NAMES
