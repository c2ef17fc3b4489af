"""A router that balances its experts without a loss (Wang et al., 2024).

Each expert has a sigmoid score of its own. A correction bias is added to it for the choice, but not
for the gate. The experts are in groups, and a token keeps to a few of those.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.layers.experts import (
    RouterLogits,
    TokenChoices,
    TokenGates,
    router_layer,
    top_experts,
)
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

ExpertScores = Float[Array, "batch seq experts"]

# Files have the matrix in the router itself. Here it is in a layer, which LoRA can replace.
GROUPED_ROUTER_RENAMES = {r"\.gate\.layer\.": ".gate."}


class GroupedSigmoidRouter(nnx.Module):
    """Maps `x` to the gates and the choices that `jm.Experts` takes, and to the logits.

    It is float32 in a model of any dtype. The correction bias is a statistic, and isn't trained.

    Args:
        make: The builder that `declare` was given.
        width: The model's hidden size.
        num_experts: How many there are.
        top_k: How many each token goes through.
        num_groups: Of equal size, each a run of at least two experts.
        top_groups: How many of the groups a token chooses its experts from.
        normalize: Whether a token's gates are scaled to add up to one.
        scale: Then multiplies the gates.
    """

    def __init__(
        self,
        make: Builder,
        width: int,
        *,
        num_experts: int,
        top_k: int,
        num_groups: int,
        top_groups: int,
        normalize: bool,
        scale: float,
    ) -> None:
        make = replace(make, dtype=np.dtype("float32"))
        self.layer = router_layer(make, width, num_experts, bias=False)
        self.e_score_correction_bias = make.statistic(0, [Axis("router", num_experts)])
        self.top_k = top_k
        self.num_groups = num_groups
        self.top_groups = top_groups
        self.normalize = normalize
        self.scale = scale

    def __call__(self, x: Hidden) -> tuple[TokenGates, TokenChoices, RouterLogits]:
        logits = self.layer(x.astype(jnp.float32))
        scores = jax.nn.sigmoid(logits)
        corrected = jax.lax.stop_gradient(scores + self.e_score_correction_bias[...])
        _, chosen = top_experts(self._within_best_groups(corrected), self.top_k)

        is_chosen = chosen[..., None] == jnp.arange(scores.shape[-1])
        gates = jnp.where(is_chosen, scores[..., None, :], 0).sum(axis=-1)
        if self.normalize:
            gates /= gates.sum(axis=-1, keepdims=True) + 1e-20
        return gates * self.scale, chosen, logits

    def _within_best_groups(self, scores: ExpertScores) -> ExpertScores:
        """Minus infinity for all other experts. A group is as good as its best two together."""
        if self.top_groups == self.num_groups:
            return scores
        grouped = scores.reshape(*scores.shape[:-1], self.num_groups, -1)
        best_two, _ = top_experts(grouped, 2)
        _, groups = top_experts(best_two.sum(axis=-1), self.top_groups)
        is_open = (groups[..., None] == jnp.arange(self.num_groups)).any(axis=-2)
        return jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)


def grouping_problem(num_experts: int, top_k: int, num_groups: int, top_groups: int) -> str | None:
    """What is wrong with these sizes, under the names that configs give them."""
    size, left_over = divmod(num_experts, num_groups)
    if left_over or size < 2:
        return (
            f"n_group ({num_groups}) must cut the {num_experts} experts into equal groups of at "
            "least two"
        )
    if top_groups > num_groups:
        return f"topk_group must be from 1 to n_group ({num_groups}), not {top_groups}"
    if top_k > top_groups * size:
        return (
            f"num_experts_per_tok ({top_k}) is more than the {top_groups * size} experts in "
            f"topk_group ({top_groups}) groups"
        )
    return None
