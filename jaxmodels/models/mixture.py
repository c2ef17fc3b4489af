"""What the mixtures of experts share: Llama's block with experts for its feed-forward."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax

from jaxmodels.errors import is_int, is_number, over_limit
from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import MixtureOfExperts
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.models.llama.config import LlamaLikeConfig
from jaxmodels.models.llama.model import LlamaBlock
from jaxmodels.sharding.parameters import Builder

_MOST_EXPERTS = 4096  # far above real use. Past it, listing their tensors would seem to hang


@dataclass(frozen=True, kw_only=True)
class MixtureConfig(LlamaLikeConfig):
    """The keys of a mixture of experts, under transformers' names.

    Attributes:
        num_experts: In each layer. Files may call it `num_local_experts`.
        num_experts_per_tok: How many of them a token goes through.
        norm_topk_prob: Whether the chosen experts' probabilities are scaled to add up to one.
        output_router_logits: Whether training adds the load-balancing loss.
        router_aux_loss_coef: The weight of that loss.
    """

    json_names: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}

    num_experts: int = 8
    num_experts_per_tok: int = 2
    norm_topk_prob: bool = fixed(True)
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001
    layer_types: tuple[str, ...] | None = fixed(None)
    mlp_bias: bool = fixed(False)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        rest = dict(entries)
        if "num_local_experts" in rest:
            rest.setdefault("num_experts", rest.pop("num_local_experts"))
        return super().from_dict(rest)

    @property
    def expert_width(self) -> int:
        return self.intermediate_size

    @property
    def load_balancing_weight(self) -> float:
        return self.router_aux_loss_coef if self.output_router_logits else 0.0

    def _problems(self) -> list[str]:
        found, experts, chosen = super()._problems(), self.num_experts, self.num_experts_per_tok
        if not is_int(experts, 1):
            found.append(f"num_experts must be a positive whole number, not {experts!r}")
        elif experts > _MOST_EXPERTS:
            found.append(over_limit("num_experts", experts, _MOST_EXPERTS))
        elif not (is_int(chosen, 1) and chosen <= experts):
            found.append(f"num_experts_per_tok must be from 1 to {experts}, not {chosen!r}")
        if not is_number(weight := self.router_aux_loss_coef, 0):
            found.append(f"router_aux_loss_coef must be at least 0, not {weight!r}")
        return found


class MixtureNames(CheckpointNames):
    """A family's own layout, or the one in which transformers 5 holds all experts in two arrays."""

    def to_read(self, names: Collection[str]) -> CheckpointNames:
        if not (found := [name for name in names if name.endswith(".experts.gate_up_proj")]):
            return self
        # Renamed, since a dense layer's gate and up stay apart.
        renames = {r"(\.experts\.\d+\.)(gate|up)_proj": r"\1\2_half"}
        spellings = {r"(\.experts\.\w+_proj)$": r"\1.weight", r"\.router\.weight$": ".gate.weight"}
        return CheckpointNames(
            renames=renames | {r"\.mlp\.": f".{found[0].split('.')[-3]}."},
            fused={"gate_up_proj": ("gate_half", "up_half")},
            stacked=("experts",),
            old_spellings=spellings,
        )


def mixture(make: Builder, config: MixtureConfig, jitter: float = 0.0) -> MixtureOfExperts:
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


class MixtureBlock(LlamaBlock):
    """Attention and then the experts, each added to the stream from its normalized copy."""

    def feed_forward(self, make: Builder, config: Any, index: int) -> MixtureOfExperts:
        return mixture(make, config)

    def __call__(  # type: ignore[override]
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None, jax.Array]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + attended
        fed, router_logits = self.mlp(self.post_attention_layernorm(x), context)
        return x + fed, cache, router_logits
