"""Checking an encoder's arguments. Shapes are always checked, and values unless they are traced."""

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.checks import as_array, check_inputs
from jaxmodels.modeling.encoder_config import EncoderConfig
from jaxmodels.modeling.inputs import Inputs


def check_encoder_inputs(
    config: EncoderConfig,
    input_ids: ArrayLike | None,
    attention_mask: ArrayLike | None,
    token_type_ids: ArrayLike | None,
    position_ids: ArrayLike | None,
    inputs_embeds: ArrayLike | None,
) -> Inputs:
    inputs = check_inputs(config, input_ids, attention_mask, position_ids, inputs_embeds)
    if token_type_ids is None or (config.tokenizer_gives_types and not config.type_vocab_size):
        return inputs

    batch, seq = inputs.tokens.shape[:2]
    token_types = as_array("token_type_ids", token_type_ids, {1, batch}, seq, whole=True)
    if config.type_vocab_size > 1:
        _require_below("token_type_ids", token_types, config.type_vocab_size)
    elif _is_outside(token_types, 1):
        raise JaxModelsError(
            "This model doesn't tell token types apart. Leave token_type_ids out, or pass zeros."
        )
    return inputs._replace(token_type_ids=token_types)


def require_known_positions(config: EncoderConfig, inputs: Inputs) -> None:
    """For a model that has learned an embedding for each position, and has none beyond."""
    seq = inputs.tokens.shape[1]
    if inputs.position_ids is not None:
        _require_below("position_ids", inputs.position_ids, config.max_position_embeddings)
    elif seq > config.max_sequence_length:
        raise JaxModelsError(
            f"This model takes at most {config.max_sequence_length} tokens, not {seq}. "
            "Cut the text."
        )


def _require_below(name: str, ids: jax.Array, count: int) -> None:
    if _is_outside(ids, count):
        raise JaxModelsError(f"{name} must be between 0 and {count - 1} for this model.")


def _is_outside(ids: jax.Array, count: int) -> bool:
    if isinstance(ids, jax.core.Tracer):
        return False
    return not np.isin(ids, range(count)).all()
