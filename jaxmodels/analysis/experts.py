"""`jm.expert_load`: how evenly a text loads the experts of a mixture."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import ArrayLike

from jaxmodels.display import Displayed, Table
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.layers.experts import Experts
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
    assert output.router_logits is not None
    *tokens_shape, num_experts = output.router_logits[0].shape
    choices = to_host(output.chosen_experts)
    is_token = np.ones(tokens_shape, bool)
    if attention_mask is not None:
        is_token = np.asarray(attention_mask) != 0

    axis, layout = Axis("expert", num_experts), model.layout
    counts = np.zeros((len(choices), layout.padded(axis)), np.int64)
    for router, chosen in enumerate(choices):
        np.add.at(counts[router], chosen[is_token], 1)
    by_device = counts.reshape(len(counts), layout.shards("expert"), -1).sum(axis=2)
    tokens = int(is_token.sum())
    return ExpertLoad(tokens=tokens, counts=counts[:, : axis.size], by_device=by_device)


def require_experts(model: Model) -> None:
    require_model(model)
    if not find_nodes(model, Experts):
        raise JaxModelsError(f"A {type(model).__name__} has no experts.")


def _peak_load(counts: np.ndarray) -> str:
    return f"{counts.max() / max(counts.mean(), 1e-30):.2f}"
