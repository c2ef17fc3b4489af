"""Checking a model's arguments: always their shapes, and their values unless they are traced."""

from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.state.cache import Cache, narrowest_window
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.sharding.hosts import to_host

ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)
Dim = int | set[int] | str  # a size, a choice of sizes, or a name for any size


def check_inputs(
    config: Config,
    input_ids: ArrayLike | None,
    attention_mask: ArrayLike | None = None,
    position_ids: ArrayLike | None = None,
    inputs_embeds: ArrayLike | None = None,
    cache: Cache | None = None,
) -> Inputs:
    """The arguments that every model takes, as arrays."""
    if (input_ids is None) == (inputs_embeds is None):
        raise JaxModelsError("Pass exactly one of input_ids and inputs_embeds.")
    if inputs_embeds is None:
        tokens = check_ids(config, input_ids)
    else:
        tokens = as_array("inputs_embeds", inputs_embeds, "batch", "seq", config.hidden_size)
    batch, seq = tokens.shape[:2]

    mask = positions = None
    if position_ids is not None:
        positions = as_array("position_ids", position_ids, {1, batch}, seq, whole=True)
    if getattr(attention_mask, "ndim", None) == 4:
        keys = seq if cache is None else cache.capacity
        mask = _check_score_mask(attention_mask, batch, config.num_attention_heads, seq, keys)
    elif attention_mask is not None:
        mask = _check_padding_mask(attention_mask, batch, seq)

    inputs = Inputs(tokens, mask, positions, cache)
    if cache is not None:
        _check_cache(cache, inputs)
    return inputs


def as_array(name: str, value: object, *dims: Dim, whole: bool = False) -> jax.Array:
    """The argument `name` as an array with these `dims`, and with `whole` of integers.

    What isn't a JAX array stays on the host, as a NumPy array.
    """
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError:
        raise JaxModelsError(
            f"The rows of {name} differ in length. Pad them, and pass an attention_mask."
        ) from None
    if array.ndim != len(dims) or not all(map(_is_allowed, array.shape, dims)):
        wanted = ", ".join(map(_describe, dims))
        raise JaxModelsError(
            f"{name} must be a non-empty array of shape ({wanted}), not {array.shape}."
        )
    if whole and not jnp.issubdtype(array.dtype, jnp.integer):
        raise JaxModelsError(f"{name} must hold integers, not {array.dtype}.")
    return array  # type: ignore[return-value]


def check_ids(config: Config, input_ids: object) -> jax.Array:
    ids = as_array("input_ids", input_ids, "batch", "seq", whole=True)
    if not _is_traced(ids):
        check_token_ids("input_ids", ids, config.vocab_size)
    return ids


def check_token_ids(name: str, ids: object, vocab_size: int) -> None:
    values = np.asarray(to_host(ids) if isinstance(ids, jax.Array) else ids)
    outside = values[(values < 0) | (values >= vocab_size)]
    if len(outside):
        raise JaxModelsError(
            f"{name} holds the token id {outside[0]}, but this model's ids run from 0 to "
            f"{vocab_size - 1}. Check that the tokenizer belongs to the model."
        )


def check_dropout_key(key: object) -> None:
    if not (key is None or isinstance(key, jax.Array)):
        raise JaxModelsError(f"dropout_key must be a key such as jax.random.key(0), not {key!r}.")


def require_not_donated(what: str, arrays: Iterable[object]) -> None:
    """On several devices, handing a deleted array to compiled code can crash the process."""
    for array in arrays:
        if isinstance(array, jax.Array) and not _is_traced(array) and array.is_deleted():
            raise JaxModelsError(
                f"{what} were donated to a jitted function, such as jm.train_step, which reused "
                "their memory. Go on with what it returned: after a training step, the new "
                "state's model."
            )


def check_learned_positions(inputs: Inputs, count: int) -> None:
    """For a model that has an embedding for each of `count` positions, and none beyond."""
    if (positions := inputs.position_ids) is not None:
        if not _is_traced(positions) and not 0 <= np.min(positions) <= np.max(positions) < count:
            raise JaxModelsError(f"position_ids must be between 0 and {count - 1} for this model.")
        return
    lengths = _lengths_after(inputs)
    if lengths is not None and lengths.max() > count:
        raise JaxModelsError(
            f"This model takes at most {count} tokens, not {lengths.max()}. Cut the text."
        )


def check_cache_expiry(inputs: Inputs, limit: int) -> None:
    """For a model whose rotary frequencies change once a row has more than `limit` tokens."""
    lengths = _lengths_after(inputs)
    if inputs.cache is None or lengths is None:
        return
    if outgrows(to_host(inputs.cache.lengths), lengths, limit).any():
        raise JaxModelsError(
            f"Past {limit} tokens this model rotates all of a row's keys in another way, so those "
            "in the cache no longer hold. Run the whole row into a new cache, or use jm.Generator."
        )


def outgrows(cached: ArrayT, total: ArrayT, limit: int) -> ArrayT:
    """Whether each row has cached tokens from within `limit`, and now goes past it."""
    return (cached > 0) & (cached <= limit) & (total > limit)


def check_cache_keeps_all(cache: Cache, argument: str) -> None:
    """For an `argument` that has a column for each of the cache's tokens."""
    window = narrowest_window(cache.specs)
    if window is not None and window < cache.capacity:
        raise JaxModelsError(
            f"{argument} has columns for tokens that a sliding cache has dropped. "
            "Make the cache with new_cache(..., sliding=False)."
        )


def _check_cache(cache: Cache, inputs: Inputs) -> None:
    require_not_donated("This cache's arrays", jax.tree.leaves(cache))
    if inputs.attention_mask is not None and not inputs.has_padding_mask:
        check_cache_keeps_all(cache, "A 4-D attention_mask")
    batch = len(inputs.tokens)
    if len(cache.lengths) != batch:
        raise JaxModelsError(
            f"The cache has {len(cache.lengths)} row(s) and the input has {batch}. "
            f"Make it with new_cache({batch}, capacity)."
        )
    lengths = _lengths_after(inputs)
    if lengths is not None and lengths.max() > cache.capacity:
        raise JaxModelsError(
            f"The cache holds {cache.capacity} tokens in each row, but this call needs "
            f"{lengths.max()}. Make a larger one, or pass cache.grown({lengths.max()})."
        )


def _check_score_mask(value: object, batch: int, heads: int, seq: int, keys: int) -> jax.Array:
    mask = as_array("A 4-D attention_mask", value, {1, batch}, {1, heads}, {1, seq}, keys)
    if jnp.issubdtype(mask.dtype, jnp.integer):
        raise JaxModelsError(
            "A 4-D attention_mask must be floats to add to the scores, or booleans that are "
            "true where a key is seen. Integers could mean either."
        )
    return mask


def _check_padding_mask(value: object, batch: int, seq: int) -> jax.Array:
    mask = as_array("attention_mask", value, batch, seq)
    if not _is_traced(mask) and not np.isin(mask, (0, 1)).all():
        raise JaxModelsError(
            "A 2-D attention_mask must hold 1 for tokens and 0 for padding. "
            "An additive mask has the shape (batch, heads, seq, seq)."
        )
    return mask


def _lengths_after(inputs: Inputs) -> np.ndarray | None:
    """How many real tokens each row has, with those in its cache. None if that is traced."""
    batch, seq = inputs.tokens.shape[:2]
    cached = np.zeros(batch, int) if inputs.cache is None else inputs.cache.lengths
    if _is_traced(cached) or _is_traced(inputs.attention_mask):
        return None
    if inputs.attention_mask is None or not inputs.has_padding_mask:
        return to_host(cached) + seq
    return to_host(cached) + np.count_nonzero(inputs.attention_mask, axis=1)


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_allowed(size: int, dim: Dim) -> bool:
    if isinstance(dim, str):
        return size > 0
    return size in dim if isinstance(dim, set) else size == dim


def _describe(dim: Dim) -> str:
    return " or ".join(map(str, sorted(dim))) if isinstance(dim, set) else str(dim)
