"""Gemma 2 and the text model of Gemma 3 (Gemma Team, 2024 and 2025).

Each sublayer is normalized on its way in and on its way out, and layers with a sliding window
take turns with global ones. Gemma 2 soft-caps its scores and logits. Gemma 3 normalizes queries
and keys instead, and gives its global layers a rotary base of their own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import jax
from flax import nnx

from jaxmodels.errors import is_int, is_number
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden
from jaxmodels.layers.head import Head
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.rotary import Rotary
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.config import MOST_LAYERS
from jaxmodels.modeling.decoder import CausalLM, Decoder
from jaxmodels.modeling.decoder_config import FULL, LAYER_TYPES, SLIDING, DecoderConfig
from jaxmodels.modeling.registry import register
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class Gemma2Config(DecoderConfig):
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
    attention_bias: bool = False
    query_pre_attn_scalar: float = 256
    sliding_window: int | None = 4096
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 2
    eos_token_id: int | tuple[int, ...] | None = 1

    def __post_init__(self) -> None:
        period, layers = self._global_period, self.num_hidden_layers
        if (
            self.layer_types is None
            and is_int(period, 1)
            and is_int(layers)
            and layers <= MOST_LAYERS
        ):
            vars(self)["layer_types"] = [
                SLIDING if (i + 1) % period else FULL for i in range(layers)
            ]
        super().__post_init__()

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        # Published files also have a hidden_act, which transformers passes over.
        return super().from_dict({k: v for k, v in entries.items() if k != "hidden_act"})

    @property
    def _global_period(self) -> Any:
        """One layer in this many is global, unless `layer_types` says otherwise."""
        return 2

    def _problems(self) -> list[str]:
        found = super()._problems()
        for name in ("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"):
            value = getattr(self, name)
            if not (is_number(value, 1e-30) or (value is None and name.endswith("capping"))):
                found.append(f"{name} must be a positive number, not {value!r}")
        if not is_int(self._global_period, 1):
            found.append("sliding_window_pattern must be a positive whole number")
        if self.extra.get("use_bidirectional_attention"):
            found.append("use_bidirectional_attention is set, but Gemma runs only as a decoder")
        return found


@dataclass(frozen=True, kw_only=True)
class Gemma3TextConfig(Gemma2Config):
    """The fields of `jm.Gemma2Config`, with transformers' defaults for Gemma 3.

    Attributes:
        rope_parameters: A dict for "full_attention" and one for "sliding_attention".
    """

    model_type: str = "gemma3_text"
    vocab_size: int = 262208
    max_position_embeddings: int = 131072
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None

    @property
    def rotary(self) -> tuple[Rotary, ...]:
        """The position embeddings of the global layers and of the sliding ones."""
        return tuple(self._rotary(self.rope_parameters[kind]) for kind in LAYER_TYPES)

    @property
    def _global_period(self) -> Any:
        return self.extra.get("sliding_window_pattern", 6)

    @staticmethod
    def _complete_rope(given: Mapping[str, Any]) -> dict[str, Any]:
        rope = dict(given)
        for kind, theta in [(FULL, 1e6), (SLIDING, 1e4)]:
            if isinstance(own := given.get(kind) or {}, Mapping):
                rope[kind] = DecoderConfig._complete_rope({"rope_theta": theta, **own})
        return rope

    @staticmethod
    def _pop_rope(entries: dict[str, Any]) -> Any:
        """In transformers 4, the scaling is the global layers' alone."""
        rope, scaling = (
            entries.pop("rope_parameters", None) or {},
            entries.pop("rope_scaling", None),
        )
        for kind, key, more in [
            (FULL, "rope_theta", scaling),
            (SLIDING, "rope_local_base_freq", None),
        ]:
            theta = {"rope_theta": entries.pop(key)} if key in entries else {}
            try:
                rope = rope | {kind: theta | (rope.get(kind) or {}) | (more or {})}
            except (AttributeError, TypeError):  # one isn't a dict, which `_problems` reports
                return [rope, scaling]
        return rope

    @staticmethod
    def _rope_entries(rope: dict[str, Any]) -> dict[str, Any]:
        local = {"rope_local_base_freq": rope[SLIDING]["rope_theta"], "rope_parameters": rope}
        return local | DecoderConfig._rope_entries(dict(rope[FULL]))

    def _rope_problems(self) -> list[str]:
        rope = self.rope_parameters
        if {*rope} != {*LAYER_TYPES} or not all(isinstance(each, dict) for each in rope.values()):
            return [f"rope_parameters must hold a dict for each of {' and '.join(LAYER_TYPES)}"]
        return list(dict.fromkeys(problem for each in self.rotary for problem in each.problems()))

    def _problems(self) -> list[str]:
        found = super()._problems()
        if self.attn_logit_softcapping is not None:
            found.append("attn_logit_softcapping must be null: transformers' Gemma 3 ignores it")
        return found


class GemmaBlock(nnx.Module):
    """Attention and then feed-forward, each between two norms and added to the stream."""

    def __init__(self, make: Builder, config: Gemma2Config, index: int) -> None:
        width, is_gemma3 = config.hidden_size, isinstance(config, Gemma3TextConfig)
        norm = partial(RMSNorm, make, eps=config.rms_norm_eps, zero_centered=True)
        assert config.layer_types is not None
        self.input_layernorm = norm(Axis("embed", width))
        self.self_attn = Attention(
            make,
            width,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            window=config.window(index),
            scale=config.query_pre_attn_scalar**-0.5,
            softcap=config.attn_logit_softcapping,
            rotary=LAYER_TYPES.index(config.layer_types[index]) if is_gemma3 else 0,
            dropout=config.dropout_rate("attention_dropout"),
        )
        if is_gemma3:
            self.self_attn.q_norm = norm(Axis("head_dim", config.head_dim))
            self.self_attn.k_norm = norm(Axis("head_dim", config.head_dim))
        self.post_attention_layernorm = norm(Axis("embed", width))
        self.pre_feedforward_layernorm = norm(Axis("embed", width))
        self.mlp = GatedFeedForward(
            make, width, config.intermediate_size, activation=config.hidden_act, bias=False
        )
        self.post_feedforward_layernorm = norm(Axis("embed", width))

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + self.post_attention_layernorm(attended)
        fed = self.mlp(self.pre_feedforward_layernorm(x))
        return x + self.post_feedforward_layernorm(fed), cache


class Gemma2Model(Decoder[Gemma2Config]):
    """Gemma 2 without a head: from tokens to hidden states."""

    config_class = Gemma2Config

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.rotary = config.rotary
        self.layers = nnx.List(GemmaBlock(make, config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(make, embed, config.rms_norm_eps, zero_centered=True)

    def embed_ids(self, ids: jax.Array) -> Hidden:
        return self.embed_tokens(ids) * self.config.hidden_size**0.5


class Gemma3TextModel(Gemma2Model):
    """Gemma 3 without a head: from tokens to hidden states."""

    config_class = Gemma3TextConfig


class Gemma2ForCausalLM(CausalLM[Gemma2Config]):
    """Gemma 2 as a language model. `model` is the bare `Gemma2Model`."""

    config_class = Gemma2Config
    decoder_class = Gemma2Model

    @property
    def head(self) -> Head:
        """The output head, with its soft cap."""
        return super().head.replace(softcap=self.config.final_logit_softcapping)


class Gemma3ForCausalLM(Gemma2ForCausalLM):
    """Gemma 3 as a language model. `model` is the bare `Gemma3TextModel`."""

    config_class = Gemma3TextConfig
    decoder_class = Gemma3TextModel


for cls in (Gemma2ForCausalLM, Gemma2Model, Gemma3ForCausalLM, Gemma3TextModel):
    register(cls)
