"""A softmax that saves one tensor for the backward pass."""

import jax
import jax.numpy as jnp


@jax.custom_jvp
def softmax(scores: jax.Array) -> jax.Array:
    """Over the last axis. On some JAX versions, `jax.nn.softmax` saves two of this size."""
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@softmax.defjvp
def _softmax_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    weights, (dx,) = softmax(*primals), tangents
    return weights, weights * (dx - (weights * dx).sum(axis=-1, keepdims=True))
