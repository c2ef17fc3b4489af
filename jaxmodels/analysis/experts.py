"""`jm.expert_load`: how evenly a text loads the experts of a mixture."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxmodels.display import Displayed, Table
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.experts import Experts
from jaxmodels.modeling.base import require_model
from jaxmodels.modeling.decoder import without_head
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.parameters import find_nodes


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ExpertLoad(Displayed):
    """What `jm.expert_load` found.

    Attributes:
        tokens: How many were routed, without padding.
        counts: (routers, experts): how many of them each expert got.
        by_device: (routers, ep): the same for the experts of each device. All wait for the busiest.
    """

    tokens: int
    counts: np.ndarray
    by_device: np.ndarray

    def to_dict(self) -> dict[str, Any]:
        """Lists and numbers, ready for JSON."""
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    def _tables(self) -> list[Table]:
        header: tuple[str, ...] = (
            "router",
            "busiest expert",
            "its load",
            "unused experts",
            "busiest device's load",
        )
        rows: list[tuple[str, ...]] = [
            (str(number), str(each.argmax()), _peak(each), str((each == 0).sum()), _peak(shares))
            for number, (each, shares) in enumerate(zip(self.counts, self.by_device, strict=True))
        ]
        shown = slice(None if self.by_device.shape[1] > 1 else -1)
        title = (
            f"{self.tokens} tokens on {self.counts.shape[1]} experts, where 1.00 is an even load"
        )
        return [Table(title, header[shown], [row[shown] for row in rows])]


def expert_load(
    model: Any, input_ids: ArrayLike, attention_mask: ArrayLike | None = None
) -> ExpertLoad:
    """Run a batch through a mixture of experts, and count the tokens that each expert gets.

    Args:
        model: From `jm.load`.
        input_ids: (batch, seq).
        attention_mask: (batch, seq) with 0 for padding, which doesn't count.
    """
    require_experts(model)
    if attention_mask is not None and np.ndim(attention_mask) != 2:
        raise JaxModelsError("attention_mask must be (batch, seq), with 0 for padding.")
    output = without_head(model)(input_ids, attention_mask, output_router_logits=True)
    logits = np.stack(to_host(output.router_logits))
    is_token = np.ones(logits.shape[1:3]) if attention_mask is None else np.asarray(attention_mask)
    ranked = np.argsort(-logits[:, is_token != 0], kind="stable")
    chosen = ranked[..., : model.config.num_experts_per_tok].reshape(len(logits), -1)
    experts = Axis("expert", logits.shape[-1])
    counts = np.stack(
        [np.bincount(each, minlength=model.layout.padded(experts)) for each in chosen]
    )
    by_device = counts.reshape(len(counts), model.layout.shards("expert"), -1).sum(axis=2)
    return ExpertLoad(tokens=ranked.shape[1], counts=counts[:, : experts.size], by_device=by_device)


def require_experts(model: Any) -> None:
    require_model(model)
    if not find_nodes(model, Experts):
        raise JaxModelsError(f"A {type(model).__name__} has no experts.")


def _peak(counts: np.ndarray) -> str:
    return f"{counts.max() / max(counts.mean(), 1e-30):.2f}"
