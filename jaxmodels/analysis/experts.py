"""`jm.expert_load`: how evenly a text loads the experts of a mixture."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import ArrayLike

from jaxmodels.display import Displayed, Table
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.layers.experts import Experts
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.modeling.base import Model, require_model
from jaxmodels.modeling.causal_lm import without_head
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

    def to_dict(self) -> JsonObject:
        """Lists and numbers, ready for JSON."""
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    def _tables(self) -> list[Table]:
        columns = {
            "router": [str(router) for router in range(len(self.counts))],
            "busiest expert": [str(counts.argmax()) for counts in self.counts],
            "its load": [_peak_load(counts) for counts in self.counts],
            "unused experts": [str((counts == 0).sum()) for counts in self.counts],
        }
        if self.by_device.shape[1] > 1:
            columns["busiest device's load"] = [_peak_load(counts) for counts in self.by_device]
        experts = self.counts.shape[1]
        title = f"{self.tokens} tokens on {experts} experts, where 1.00 is an even load"
        return [Table(title, tuple(columns), list(zip(*columns.values(), strict=True)))]


def expert_load(
    model: Model, input_ids: ArrayLike, attention_mask: ArrayLike | None = None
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
    logits = np.stack(to_host(output.router_logits))  # (routers, batch, seq, experts)
    is_token = np.ones(logits.shape[1:3], bool)
    if attention_mask is not None:
        is_token = np.asarray(attention_mask) != 0

    axis, layout = Axis("expert", logits.shape[-1]), model.layout
    counts = np.zeros((len(logits), layout.padded(axis)), np.int64)
    for router, experts in enumerate(experts_in_order(model)):
        ranked = np.argsort(-logits[router, is_token], kind="stable")
        np.add.at(counts[router], ranked[:, : experts.top_k], 1)
    by_device = counts.reshape(len(counts), layout.shards("expert"), -1).sum(axis=2)
    tokens = int(is_token.sum())
    return ExpertLoad(tokens=tokens, counts=counts[:, : axis.size], by_device=by_device)


def require_experts(model: Model) -> None:
    require_model(model)
    if not find_nodes(model, Experts):
        raise JaxModelsError(f"A {type(model).__name__} has no experts.")


def experts_in_order(model: Model) -> list[Experts]:
    """One for each item of a call's `router_logits`, however the model stores its blocks."""
    by_layer = {}
    for stack in find_nodes(model, BlockStack).values():
        for block in stack.stored_blocks:
            for experts in find_nodes(block.module, Experts).values():
                by_layer.update(dict.fromkeys(block.layers.places, experts))
    return [by_layer[layer] for layer in sorted(by_layer)]


def _peak_load(counts: np.ndarray) -> str:
    return f"{counts.max() / max(counts.mean(), 1e-30):.2f}"
