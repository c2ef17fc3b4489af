"""Dropout, driven by an explicit key. No key means no dropout."""

import jax
import jax.numpy as jnp

Key = jax.Array | None


def split_key(key: Key, count: int) -> list[Key]:
    return [None] * count if key is None else list(jax.random.split(key, count))


def dropout(x: jax.Array, rate: float, key: Key) -> jax.Array:
    if key is None or rate == 0:
        return x
    # Checkpointed, so that the backward pass keeps the mask and not also a tensor of zeros.
    apply = jax.checkpoint(lambda keep, x: jnp.where(keep, x / (1 - rate), 0), prevent_cse=False)
    return apply(jax.random.bernoulli(key, 1 - rate, x.shape), x)
