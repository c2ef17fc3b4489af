"""The trainer's log-probabilities of the tokens in a batch of episodes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmodels.data.padding import HostBatch
from jaxmodels.errors import JsonObject
from jaxmodels.layers.experts import RouterLogits
from jaxmodels.layers.serialized.loss import IGNORED, losses_and_entropies
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.tasks import Batch
from jaxmodels.sharding.hosts import to_host

ByToken = Float[Array, "batch seq"]


class TokenScores(NamedTuple):
    """They line up with the ids, and are 0 where there is no label."""

    logprobs: ByToken
    entropies: ByToken  # of the distribution that each was drawn from
    router_logits: tuple[RouterLogits, ...] | None


def token_scores(
    model: CausalLM, batch: Batch, temperature: float, *, with_router_logits: bool = False
) -> TokenScores:
    """Without dropout, which the sampler doesn't have either."""
    options: JsonObject = {"output_router_logits": True} if with_router_logits else {}
    output = model.model(batch["input_ids"], position_ids=batch["position_ids"], **options)
    # Rolled and not cut, so that a split sequence stays even. A row's first token has no label.
    next_labels = jnp.roll(batch["labels"], -1, axis=1)
    head = model.head.at_temperature(temperature)
    losses, entropies = losses_and_entropies(head, output.last_hidden_state, next_labels)
    return TokenScores(
        -jnp.roll(losses, 1, axis=1), jnp.roll(entropies, 1, axis=1), output.router_logits
    )


def batch_logprobs(
    model: CausalLM, batch: HostBatch, microbatches: int, temperature: float
) -> np.ndarray:
    """For a whole batch on the host, a microbatch at a time."""
    logprobs = np.zeros(batch["labels"].shape, np.float32)
    for index in range(microbatches):
        microbatch = {name: array[index::microbatches] for name, array in batch.items()}
        if (microbatch["labels"] != IGNORED).any():
            logprobs[index::microbatches] = to_host(_logprobs(model, microbatch, temperature))
    return logprobs


@partial(jax.jit, static_argnums=2)
def _logprobs(model: CausalLM, batch: Batch, temperature: float) -> ByToken:
    return token_scores(model, batch, temperature).logprobs
