"""`jm.fill_mask`: the likeliest tokens for each mask in a text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tokenizers import Encoding, Tokenizer

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.modeling.causal_lm import context_length
from jaxmodels.modeling.encoder_heads import MaskedLM
from jaxmodels.modeling.tasks import MaskedToken, require_task
from jaxmodels.modeling.user_code.refusals import require_no_override
from jaxmodels.tasks.batching import Batch, Batcher, call, next_power_of_two
from jaxmodels.tasks.texts import EncodedChunk, Texts, without_blanks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, slots=True)
class Candidate:
    token: str
    token_id: int
    score: float  # its probability


@dataclass(frozen=True, slots=True)
class FilledMask:
    """One mask, at `text[start:end]`, and its candidates from the likeliest down."""

    start: int
    end: int
    candidates: list[Candidate]


class _Predictions(NamedTuple):
    """For each mask, its likeliest tokens. Entries past a row's last mask mean nothing."""

    probabilities: Float[Array, "*batch masks top_k"]
    token_ids: Int[Array, "*batch masks top_k"]


def fill_mask(
    model: MaskedLM,
    tokenizer: "PreTrainedTokenizerBase",
    texts: Iterable[str] | str,
    *,
    top_k: int = 5,
    max_length: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[list[FilledMask]]:
    """For each text, an entry for each of its masks: `start`, `end` and `top_k` `candidates`.

    A candidate has `token`, `token_id` and `score`. The other arguments are those of `jm.embed`.
    """
    require_task(model, "fill_mask", MaskedToken)
    require_no_override(model)
    require_int("top_k", top_k, 1)
    mask = getattr(tokenizer, "mask_token", None)
    if mask is None:
        raise JaxModelsError("fill_mask needs a tokenizer that has a mask token.")

    def fault(text: str) -> str | None:
        return None if mask in text else f"has no {mask} to fill"

    source = Texts(texts, tokenizer, context_length(model), max_length, pairs=False, fault=fault)
    source.backend.encode_special_tokens = False  # or split_special_tokens would hide the masks
    batcher = Batcher(model, source.max_length, batch_size)
    mask_id = tokenizer.mask_token_id
    forward = partial(_predict, mask_id=mask_id, top_k=min(top_k, model.config.vocab_size))

    results = []
    for chunk in source.encoded_chunks("Filling masks", progress):
        _require_no_mask_cut(chunk, mask, mask_id, source.max_length)
        outputs = batcher.run(forward, chunk.encodings, chunk.advance)
        for text, encoding, predictions in zip(chunk.texts, chunk.encodings, outputs, strict=True):
            results.append(list(_filled(text, encoding, predictions, mask_id, source.backend)))
    return results


def _require_no_mask_cut(chunk: EncodedChunk, mask: str, mask_id: int, max_length: int) -> None:
    for index, (text, encoding) in enumerate(zip(chunk.texts, chunk.encodings, strict=True)):
        if encoding.ids.count(mask_id) < text.count(mask):
            raise JaxModelsError(
                f"Input {chunk.first_number + index} has a {mask} past its first {max_length} "
                "tokens. Shorten the text before it."
            )


def _predict(model: MaskedLM, batch: Batch, *, mask_id: int, top_k: int) -> _Predictions:
    is_mask = batch.input_ids == mask_id
    count = next_power_of_two(int(is_mask.sum(axis=1).max()))  # so that few shapes are compiled
    masks_first = np.argsort(~is_mask, axis=1, kind="stable")
    return _predict_at(model, batch, masks_first[:, :count], top_k)


@partial(jax.jit, static_argnames="top_k")
def _predict_at(
    model: MaskedLM, batch: Batch, positions: Int[Array, "batch masks"], top_k: int
) -> _Predictions:
    """The head runs at the masks alone, since its logits are large."""
    hidden = call(model.base_model, batch).last_hidden_state
    at_masks = jnp.take_along_axis(hidden, positions[..., None], axis=1)
    logits = model.head(model.transform(at_masks))
    return _Predictions(*jax.lax.top_k(jax.nn.softmax(logits), top_k))


def _filled(
    text: str, encoding: Encoding, predictions: _Predictions, mask_id: int, backend: Tokenizer
) -> Iterator[FilledMask]:
    tokens = zip(encoding.offsets, encoding.ids, strict=True)
    spans = [span for span, token_id in tokens if token_id == mask_id]
    for index, span in enumerate(spans):
        token_ids = predictions.token_ids[index].tolist()
        probabilities = predictions.probabilities[index].tolist()
        candidates = [
            Candidate(_spelling(backend, token_id), token_id, probability)
            for token_id, probability in zip(token_ids, probabilities, strict=True)
        ]
        yield FilledMask(*without_blanks(text, *span), candidates)


def _spelling(backend: Tokenizer, token_id: int) -> str:
    """As it would stand in the mask's place, without the marks of BPE or sentencepiece."""
    decoded = backend.decode([token_id], skip_special_tokens=False)
    return decoded.strip() or backend.id_to_token(token_id) or ""
