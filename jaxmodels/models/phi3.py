"""Phi-3 (Abdin et al., 2024), which is also the text model of Phi-3.5 and Phi-4.

Its blocks are Llama's, with fused matrices in files. The long-context models use LongRoPE, which
switches to other frequencies once a row outgrows the length that they were first trained on.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxmodels.errors import unknown
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.decoder_config import ORIGINAL_LENGTH, PARTIAL_FACTOR, RotaryConfig
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.models.llama.config import LlamaLikeConfig
from jaxmodels.models.llama.model import LlamaBlock, LlamaLikeDecoder
from jaxmodels.sharding.parameters import Builder

_ROPE_TYPES = ("default", "longrope")
_USUAL_ORIGINAL_LENGTH = 4096


@dataclass(frozen=True, kw_only=True)
class Phi3Config(LlamaLikeConfig):
    """The architecture, under transformers' names. The defaults are Phi-3-mini's."""

    partial_rotary = True

    model_type: str = "phi3"
    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    layer_types: tuple[str, ...] | None = fixed(None)
    attention_bias: bool = fixed(False)
    mlp_bias: bool = fixed(False)
    pad_token_id: int | None = 32000
    eos_token_id: int | tuple[int, ...] | None = 32000

    @staticmethod
    def _complete_rope(given: Mapping[str, Any]) -> dict[str, Any]:
        usual = {PARTIAL_FACTOR: 1.0, ORIGINAL_LENGTH: _USUAL_ORIGINAL_LENGTH}
        rope = RotaryConfig._complete_rope({**usual, **given})
        if rope["rope_type"] in ("su", "yarn"):  # what the first releases called it
            rope["rope_type"] = "longrope"
        return rope

    @staticmethod
    def _pop_rope(entries: dict[str, Any]) -> Any:
        """transformers takes the original length from the top level, even if it isn't there."""
        original = {ORIGINAL_LENGTH: entries.pop(ORIGINAL_LENGTH, _USUAL_ORIGINAL_LENGTH)}
        rope = RotaryConfig._pop_rope(entries)
        return rope | original if isinstance(rope, dict) else rope

    @staticmethod
    def _rope_entries(rope: dict[str, Any]) -> dict[str, Any]:
        """transformers 4 wants only "type" and the two lists of factors in `rope_scaling`."""
        entries = {key: rope.pop(key) for key in ("rope_theta", PARTIAL_FACTOR, ORIGINAL_LENGTH)}
        rope["type"] = rope.pop("rope_type")
        return entries | {"rope_scaling": None if rope == {"type": "default"} else rope}

    def _rope_problems(self) -> list[str]:
        if (kind := self.rope_parameters["rope_type"]) not in _ROPE_TYPES:
            return [unknown("For this model, rope_type", kind, _ROPE_TYPES)]
        return super()._rope_problems()


NAMES = CheckpointNames(
    fused={"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
)


class Phi3Block(LlamaBlock):
    """Llama's block, with dropout after each sublayer. transformers never applies `embd_pdrop`."""

    def __init__(self, make: Builder, config: Phi3Config, index: int) -> None:
        super().__init__(make, config, index)
        self.resid_attn_dropout = Dropout(config.dropout_rate("resid_pdrop"))
        self.resid_mlp_dropout = Dropout(config.dropout_rate("resid_pdrop"))

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + self.resid_attn_dropout(attended)
        return x + self.resid_mlp_dropout(self.mlp(self.post_attention_layernorm(x))), cache


class Phi3Model(LlamaLikeDecoder[Phi3Config]):
    """Phi-3 without a head: from tokens to hidden states."""

    config_class = Phi3Config
    block_class = Phi3Block
    checkpoint_names = NAMES

    @property
    def cache_expires_at(self) -> int | None:
        """Keys that the short frequencies turned don't suit queries that the long ones turn."""
        return (
            self.config.rotary.stable_length if self.config.rotary.rope_type == "longrope" else None
        )


class Phi3ForCausalLM(CausalLM[Phi3Config]):
    """Phi-3 as a language model. `model` is the bare `Phi3Model`."""

    config_class = Phi3Config
    decoder_class = Phi3Model
    checkpoint_names = NAMES


for cls in (Phi3ForCausalLM, Phi3Model):
    register(cls)
