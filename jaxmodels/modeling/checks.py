"""Checking a model's arguments."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.state.cache import Cache, narrowest_window
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.sharding.hosts import to_host

ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)


def check_inputs(
    config: Config,
    input_ids: Any,
    attention_mask: Any = None,
    position_ids: Any = None,
    inputs_embeds: Any = None,
    cache: Cache | None = None,
) -> Inputs:
    """Shapes are always checked, and values wherever they aren't traced."""
    if (input_ids is None) == (inputs_embeds is None):
        raise JaxModelsError("Pass exactly one of input_ids and inputs_embeds.")
    if inputs_embeds is None:
        tokens = check_ids(config, input_ids)
    else:
        tokens = as_array("inputs_embeds", inputs_embeds, "batch", "seq", config.hidden_size)
    batch, seq = tokens.shape[:2]
    if position_ids is not None:
        position_ids = as_array("position_ids", position_ids, {1, batch}, seq, whole=True)
    if attention_mask is not None:
        keys = seq if cache is None else cache.capacity
        attention_mask = _check_mask(attention_mask, batch, config.num_attention_heads, seq, keys)
    inputs = Inputs(tokens, attention_mask, position_ids, cache)
    if cache is not None:
        require_not_donated("This cache's arrays", jax.tree.leaves(cache))
        _check_capacity(cache, inputs)
    return inputs


def require_not_donated(what: str, arrays: Iterable[Any]) -> None:
    """On several devices, handing a deleted array to compiled code can crash the process."""
    concrete = (
        x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    )
    if any(x.is_deleted() for x in concrete):
        raise JaxModelsError(
            f"{what} were donated to a jitted function, such as jm.train_step, which reused their "
            "memory. Go on with what it returned: after a training step, the new state's model."
        )


def check_learned_positions(inputs: Inputs, count: int) -> None:
    """For a model that has an embedding for each of `count` positions, and none beyond."""
    if (given := inputs.position_ids) is not None:
        _check_range("position_ids", given, count)
    elif (lengths := _lengths_after(inputs)) is not None and lengths.max() > count:
        raise JaxModelsError(
            f"This model takes at most {count} tokens, not {lengths.max()}. Cut the text."
        )


def check_cache_expiry(inputs: Inputs, limit: int) -> None:
    """For a model whose rotary frequencies change once a row has more than `limit` tokens."""
    if inputs.cache is None or (lengths := _lengths_after(inputs)) is None:
        return
    if outgrows(to_host(inputs.cache.lengths), lengths, limit).any():
        raise JaxModelsError(
            f"Past {limit} tokens this model rotates all of a row's keys in another way, so those "
            "in the cache no longer hold. Run the whole row into a new cache, or use jm.Generator."
        )


def outgrows(cached: ArrayT, total: ArrayT, limit: int) -> ArrayT:
    """Whether each row has cached tokens from within `limit`, and now goes past it."""
    return (cached > 0) & (cached <= limit) & (total > limit)


def check_encoder_inputs(
    config: Any,
    input_ids: Any,
    attention_mask: Any,
    position_ids: Any,
    inputs_embeds: Any,
    token_type_ids: Any,
    key: Any,
) -> Inputs:
    """Also what a model with embeddings of positions and token types needs."""
    inputs = check_inputs(config, input_ids, attention_mask, position_ids, inputs_embeds)
    (batch, seq), longest = inputs.tokens.shape[:2], config.max_sequence_length
    if token_type_ids is not None:
        types = as_array("token_type_ids", token_type_ids, {1, batch}, seq, whole=True)
        inputs = inputs._replace(token_type_ids=types)
    if position_ids is None and seq > longest:
        raise JaxModelsError(f"This model takes at most {longest} tokens, not {seq}. Cut the text.")
    _check_range("position_ids", inputs.position_ids, config.max_position_embeddings)
    if config.type_vocab_size <= 1 and _is_outside(inputs.token_type_ids, 1):
        raise JaxModelsError(
            "This model doesn't tell token types apart. Leave token_type_ids out, or pass zeros."
        )
    _check_range("token_type_ids", inputs.token_type_ids, max(config.type_vocab_size, 1))
    check_dropout_key(key)
    return inputs


def _is_outside(ids: Any, count: int) -> bool:
    known = ids is not None and not isinstance(ids, jax.core.Tracer)
    return known and not np.isin(ids, range(count)).all()


def _check_range(name: str, ids: Any, count: int) -> None:
    if _is_outside(ids, count):
        raise JaxModelsError(f"{name} must be between 0 and {count - 1} for this model.")


def check_dropout_key(key: Any) -> None:
    if not (key is None or isinstance(key, jax.Array)):
        raise JaxModelsError(f"dropout_key must be a key such as jax.random.key(0), not {key!r}.")


def check_ids(config: Config, input_ids: Any) -> Any:
    ids = as_array("input_ids", input_ids, "batch", "seq", whole=True)
    if not isinstance(ids, jax.core.Tracer):
        check_token_ids("input_ids", ids, config.vocab_size)
    return ids


def check_token_ids(name: str, ids: Any, vocab_size: int) -> None:
    values = np.asarray(to_host(ids) if isinstance(ids, jax.Array) else ids)
    if len(bad := values[(values < 0) | (values >= vocab_size)]):
        raise JaxModelsError(
            f"{name} holds the token id {bad[0]}, but this model's ids run from 0 to "
            f"{vocab_size - 1}. Check that the tokenizer belongs to the model."
        )


def _check_mask(mask: Any, batch: int, heads: int, seq: int, keys: int) -> Any:
    if getattr(mask, "ndim", None) == 4:
        mask = as_array("A 4-D attention_mask", mask, {1, batch}, {1, heads}, {1, seq}, keys)
        if jnp.issubdtype(mask.dtype, jnp.integer):
            raise JaxModelsError(
                "A 4-D attention_mask must be floats to add to the scores, or booleans that are "
                "true where a key is seen. Integers could mean either."
            )
        return mask
    mask = as_array("attention_mask", mask, batch, seq)
    if not isinstance(mask, jax.core.Tracer) and not np.isin(mask, (0, 1)).all():
        raise JaxModelsError(
            "A 2-D attention_mask must hold 1 for tokens and 0 for padding. "
            "An additive mask has the shape (batch, heads, seq, seq)."
        )
    return mask


def _lengths_after(inputs: Inputs) -> np.ndarray | None:
    """How many real tokens each row has, with those in its cache. None if that is traced."""
    (batch, seq), mask = inputs.tokens.shape[:2], inputs.attention_mask
    cached = np.zeros(batch, int) if inputs.cache is None else inputs.cache.lengths
    if isinstance(cached, jax.core.Tracer) or isinstance(mask, jax.core.Tracer):
        return None
    return to_host(cached) + (
        seq if mask is None or mask.ndim == 4 else np.count_nonzero(mask, axis=1)
    )


def check_cache_keeps_all(cache: Cache | None, reason: str) -> None:
    window = None if cache is None else narrowest_window(cache.specs)
    if cache is not None and window is not None and window < cache.capacity:
        raise JaxModelsError(
            f"{reason} that a sliding cache has dropped. "
            "Make the cache with new_cache(..., sliding=False)."
        )


def _check_capacity(cache: Cache, inputs: Inputs) -> None:
    batch, mask = len(inputs.tokens), inputs.attention_mask
    if mask is not None and not inputs.has_padding_mask:
        check_cache_keeps_all(cache, "A 4-D attention_mask can show tokens")
    if len(cache.lengths) != batch:
        raise JaxModelsError(
            f"The cache has {len(cache.lengths)} row(s) and the input has {batch}. "
            f"Make it with new_cache({batch}, capacity)."
        )
    if (lengths := _lengths_after(inputs)) is not None and (
        needed := lengths.max()
    ) > cache.capacity:
        raise JaxModelsError(
            f"The cache holds {cache.capacity} tokens in each row, but this call needs {needed}. "
            f"Make a larger one, or pass cache.grown({needed})."
        )


def as_array(name: str, value: Any, *dims: str | int | set[int], whole: bool = False) -> Any:
    """`value` as an array. Each of `dims` is a size, a choice of sizes, or a name for any size."""
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
        except ValueError:
            raise JaxModelsError(
                f"The rows of {name} differ in length. Pad them, and pass an attention_mask."
            ) from None
    choices = [{dim} if isinstance(dim, int) else dim for dim in dims]
    if value.ndim != len(dims) or not all(
        size > 0 if isinstance(choice, str) else size in choice
        for size, choice in zip(value.shape, choices, strict=True)
    ):
        wanted = [c if isinstance(c, str) else " or ".join(map(str, sorted(c))) for c in choices]
        raise JaxModelsError(
            f"{name} must be a non-empty array of shape ({', '.join(wanted)}), not {value.shape}."
        )
    if whole and not jnp.issubdtype(value.dtype, jnp.integer):
        raise JaxModelsError(f"{name} must hold integers, not {value.dtype}.")
    return value
