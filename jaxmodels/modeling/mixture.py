"""What families with experts are built from: a config, a block, and the names in their files.

A family subclasses `MixtureConfig` and has its `StandardDecoder.block` return a `MixtureBlock`. Its
`mlp` is `softmax_mixture`, or a layer of the family's own around `jm.Experts`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from flax import nnx

from jaxmodels.errors import Json
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import MixtureOfExperts, RouterLogits
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder_config import AttentionType
from jaxmodels.modeling.field_types import Count, NonNegative
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.standard_decoder import StandardConfig, rms_norm
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class MixtureConfig(StandardConfig):
    """The keys of a mixture of experts, under transformers' names.

    Attributes:
        num_experts: In each layer. Files may call it `num_local_experts`.
        num_experts_per_tok: How many of them a token goes through.
        norm_topk_prob: Whether the chosen experts' probabilities are scaled to add up to one.
        output_router_logits: Whether training adds the load-balancing loss.
        router_aux_loss_coef: The weight of that loss.
    """

    json_names: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}

    num_experts: Count = 8
    num_experts_per_tok: Count = 2
    norm_topk_prob: bool = fixed(True)
    output_router_logits: bool = False
    router_aux_loss_coef: NonNegative = 0.001
    layer_types: tuple[AttentionType, ...] | None = fixed(None)
    mlp_bias: bool = fixed(False)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json, with either name for the number of experts."""
        entries = dict(entries)
        if "num_local_experts" in entries:
            entries.setdefault("num_experts", entries.pop("num_local_experts"))
        return super().from_dict(entries)

    @property
    def expert_width(self) -> int:
        return self.intermediate_size

    @property
    def load_balancing_weight(self) -> float:
        return self.router_aux_loss_coef if self.output_router_logits else 0.0

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.num_experts_per_tok > self.num_experts:
            yield (
                f"num_experts_per_tok must be from 1 to {self.num_experts}, "
                f"not {self.num_experts_per_tok}"
            )


def softmax_mixture(make: Builder, config: MixtureConfig, jitter: float = 0.0) -> MixtureOfExperts:
    """The usual router and experts, as the config describes them."""
    return MixtureOfExperts(
        make,
        config.hidden_size,
        config.expert_width,
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        normalize=config.norm_topk_prob,
        activation=config.hidden_act,
        jitter=jitter,
    )


class MixtureBlock(nnx.Module):
    """Attention and then the experts. Each reads the normalized stream, and is added to it."""

    def __init__(
        self,
        make: Builder,
        config: MixtureConfig,
        self_attn: Attention,
        mlp: Callable[[Hidden, Context], tuple[Hidden, RouterLogits]],
    ) -> None:
        self.input_layernorm = rms_norm(make, config)
        self.self_attn = self_attn
        self.post_attention_layernorm = rms_norm(make, config)
        self.mlp = mlp

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None, RouterLogits]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + attended
        transformed, router_logits = self.mlp(self.post_attention_layernorm(x), context)
        return x + transformed, cache, router_logits


@dataclass(frozen=True, kw_only=True)
class MixtureNames(CheckpointNames):
    """A family's own layout, or the one in which transformers 5 holds all experts in two arrays.

    Attributes:
        beside_joined_experts: The `renames`, `fused`, `stacked` and `old_spellings` that still
            hold in that second layout. By default all do, so set it if yours respell the experts.
    """

    beside_joined_experts: CheckpointNames | None = None

    def to_read(self, names: Collection[str]) -> CheckpointNames:
        joined = next((name for name in names if name.endswith(".experts.gate_up_proj")), None)
        if joined is None:
            return self
        mlp_name = joined.split(".")[-3]
        others = self.beside_joined_experts or self
        return replace(
            self,
            renames={
                **others.renames,
                # Only the experts' gate and up are fused, and a dense layer's stay apart.
                r"(\.experts\.\d+\.)(gate|up)_proj": r"\1\2_half",
                r"\.mlp\.": f".{mlp_name}.",
            },
            fused={**others.fused, "gate_up_proj": ("gate_half", "up_half")},
            stacked=(*others.stacked, "experts"),
            old_spellings={
                **others.old_spellings,
                r"(\.experts\.\w+_proj)$": r"\1.weight",
                r"\.router\.weight$": ".gate.weight",
            },
        )
