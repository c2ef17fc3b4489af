"""The tokens that `jm.verify` runs.

A fault at the edge of a window, a chunk or a page shows only in a text that crosses that edge. So
the default text is longer than all of them.
"""

from collections.abc import Sequence

import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import MASK_CHUNK
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.state.per_token import TokenState
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM, context_length
from jaxmodels.modeling.checks import check_ids
from jaxmodels.modeling.decoder import stable_length
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.vision import VisionLanguageModel
from jaxmodels.sharding.parameters import find_nodes

# The reference writes out every attention score, so a longer text would take it too long.
_LONGEST_CROSSED = 4096
_BEYOND = 101  # tokens past the last edge: over a page, and a number that little divides


def checked_text(model: Model, input_ids: Sequence[int] | None, max_new_tokens: int) -> list[int]:
    """`input_ids`, or by default random tokens."""
    if input_ids is None:
        input_ids = _random_ids(model, _default_length(model, max_new_tokens))
    (ids,) = np.asarray(check_ids(model.config, [input_ids])).tolist()
    room = _room(model, max_new_tokens)
    if len(ids) > room:
        raise JaxModelsError(f"The prompt has {len(ids)} tokens, and there is room for {room}.")
    return ids


def edges(model: Model, max_new_tokens: int) -> list[int]:
    """The lengths of its windows and chunks, if it has room for a longer text."""
    platform = platform_of(model.layout)
    lengths: list[int | None] = [platform.query_chunk, MASK_CHUNK]
    lengths += [layer.window for layer in find_nodes(model, (Attention, TokenState)).values()]
    lengths += [attention.chunk for attention in find_nodes(model, Attention).values()]
    if isinstance(model, CausalLM):
        lengths += [rows * tokens for rows, tokens in platform.prefill_shapes]
        lengths += [platform.page_size, model.model.cache_expires_at]
    room = _room(model, max_new_tokens)
    return [length for length in lengths if length is not None and length < room]


def _room(model: Model, max_new_tokens: int) -> int:
    return context_length(model) - (max_new_tokens if isinstance(model, CausalLM) else 0)


def _default_length(model: Model, max_new_tokens: int) -> int:
    room = _room(model, max_new_tokens)
    if isinstance(model, CausalLM) and model.model.cache_expires_at is None:
        # Past this length, cached keys aren't those of the reference's one pass over the text.
        room = min(room, stable_length(model.model) - max_new_tokens)
    crossed = [edge for edge in edges(model, max_new_tokens) if edge <= _LONGEST_CROSSED]
    longest = max(crossed) + _BEYOND if crossed else room
    return max(1, min(longest, room))


def _random_ids(model: Model, length: int) -> list[int]:
    """Without the tokens that stand for padding, or for a part of an image, video or sound."""
    config = model.config
    special = [config.pad_token_id]
    if isinstance(model, EncoderDecoder):
        special += [config.eos_token_id]
    if isinstance(model, VisionLanguageModel):
        special += [config.image_token_id, *model.other_media_ids]
    plain = [token for token in range(config.vocab_size) if token not in special]
    return np.random.default_rng(0).choice(plain, length).tolist()
