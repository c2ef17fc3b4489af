"""The head of an embedder: from a text's hidden states to one vector.

Like the output head, it is a pytree that is called on hidden states, so `jm.embed` and a training
loss apply the same thing. `jm.pooling_head` builds the one that a checkpoint describes.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.feed_forward import ACTIVATIONS, Hidden

Vectors = Float[Array, "batch width"]
IsPooled = Bool[Array, "batch seq 1"]  # which tokens count


def _first(hidden: Hidden, is_pooled: IsPooled) -> Vectors:
    return _weighted_mean(hidden, is_pooled & (jnp.cumsum(is_pooled, axis=1) == 1))


def _last(hidden: Hidden, is_pooled: IsPooled) -> Vectors:
    rank = jnp.cumsum(is_pooled, axis=1)
    return _weighted_mean(hidden, is_pooled & (rank == rank[:, -1:]))


def _max(hidden: Hidden, is_pooled: IsPooled) -> Vectors:
    return jnp.where(is_pooled, hidden, -1e9).max(axis=1)


def _sum_over_root_of_length(hidden: Hidden, is_pooled: IsPooled) -> Vectors:
    return (hidden * is_pooled).sum(axis=1) / jnp.maximum(is_pooled.sum(axis=1), 1) ** 0.5


def _mean_weighted_by_place(hidden: Hidden, is_pooled: IsPooled) -> Vectors:
    places = 1 + jnp.arange(hidden.shape[1])[:, None]
    return _weighted_mean(hidden, is_pooled * places)


def _weighted_mean(hidden: Hidden, weights: jax.Array) -> Vectors:
    """A row with no token to pool gives zeros."""
    return (hidden * weights).sum(axis=1) / jnp.maximum(weights.sum(axis=1), 1)


# By sentence-transformers' names.
POOLINGS: dict[str, Callable[[Hidden, IsPooled], Vectors]] = {
    "cls": _first,
    "max": _max,
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": _sum_over_root_of_length,
    "weightedmean": _mean_weighted_by_place,
    "lasttoken": _last,
}
# By the names of torch's modules, which is how sentence-transformers saves them.
TORCH_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "Sigmoid": jax.nn.sigmoid,
    "ReLU": ACTIVATIONS["relu"],
    "GELU": ACTIVATIONS["gelu"],
    "SiLU": ACTIVATIONS["silu"],
}


class Normalize(struct.PyTreeNode):
    def __call__(self, x: Vectors) -> Vectors:
        # The floor is under the root, so that a row of zeros has a finite gradient.
        return x / jnp.sqrt(jnp.maximum(jnp.sum(x * x, axis=1, keepdims=True), 1e-24))


class Truncate(struct.PyTreeNode):
    width: int = struct.field(pytree_node=False)

    def __call__(self, x: Vectors) -> Vectors:
        return x[:, : self.width]


class Dense(struct.PyTreeNode):
    weight: Float[np.ndarray, "outputs inputs"]
    bias: Float[np.ndarray, " outputs"]
    activation: str = struct.field(pytree_node=False)

    def __call__(self, x: Vectors) -> Vectors:
        if x.shape[1] != self.weight.shape[1]:
            raise JaxModelsError(
                f"This model's Dense layer takes {self.weight.shape[1]} values, and is given "
                f"{x.shape[1]}. Leave the pooling as the checkpoint has it."
            )
        product = jnp.matmul(x, self.weight.T, precision="highest")
        return TORCH_ACTIVATIONS[self.activation](product + self.bias)


Step = Normalize | Truncate | Dense


class PoolingHead(struct.PyTreeNode):
    """Pools in each of `poolings`, joins the results, and passes them through `steps`."""

    poolings: tuple[str, ...] = struct.field(pytree_node=False)
    steps: tuple[Step, ...] = ()

    def __call__(self, hidden: Hidden, attention_mask: ArrayLike | None) -> Vectors:
        """A float32 vector for each row, from the tokens whose `attention_mask` isn't 0."""
        if attention_mask is None:
            attention_mask = jnp.ones(hidden.shape[:2], bool)
        mask = jnp.asarray(attention_mask)
        if mask.shape != hidden.shape[:2]:
            raise JaxModelsError(
                f"To pool, attention_mask must have the shape {hidden.shape[:2]}, not {mask.shape}."
            )
        hidden = hidden.astype(jnp.float32)
        pooled = [POOLINGS[name](hidden, mask[..., None] != 0) for name in self.poolings]
        vectors = jnp.concatenate(pooled, axis=1)
        for step in self.steps:
            vectors = step(vectors)
        return vectors

    def width(self, hidden_size: int) -> int:
        """The length of its vectors."""
        hidden = jax.ShapeDtypeStruct((1, 1, hidden_size), jnp.float32)
        return jax.eval_shape(PoolingHead.__call__, self, hidden, None).shape[1]
