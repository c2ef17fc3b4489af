"""`jm.fill_mask`: the likeliest tokens for each mask in a text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.modeling.decoder import context_length
from jaxmodels.modeling.encoder import Encoder
from jaxmodels.modeling.overrides import require_no_override
from jaxmodels.modeling.tasks import MaskedToken, require_task
from jaxmodels.tasks.batching import Batch, Batcher
from jaxmodels.tasks.texts import Texts, without_blanks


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


def fill_mask(
    model: Encoder,
    tokenizer: Any,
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
    if (mask := getattr(tokenizer, "mask_token", None)) is None:
        raise JaxModelsError("fill_mask needs a tokenizer that has a mask token.")
    mask_id, limit = tokenizer.mask_token_id, context_length(model)

    def fault(text: str) -> str | None:
        return None if mask in text else f"has no {mask} to fill"

    source = Texts(texts, tokenizer, limit, max_length, pairs=False, fault=fault)
    source.backend.encode_special_tokens = False  # or split_special_tokens would hide the masks
    batcher = Batcher(model, source.max_length, batch_size)

    def forward(model: Any, batch: Batch) -> Any:
        is_mask = batch.input_ids == mask_id
        count = 1 << int(is_mask.sum(axis=1).max() - 1).bit_length()
        positions = np.argsort(~is_mask, axis=1, kind="stable")[:, :count]
        return _predict(model, batch, positions, min(top_k, model.config.vocab_size))

    def spelling(token_id: int) -> str:
        """As it would stand in the mask's place, without the marks of BPE or sentencepiece."""
        decoded = source.backend.decode([token_id], skip_special_tokens=False)
        return decoded.strip() or tokenizer.convert_ids_to_tokens(token_id)

    def filled(text: str, encoding: Any, output: Any) -> Iterator[FilledMask]:
        scores, ids = (each.tolist() for each in output)
        spans = (s for s, id in zip(encoding.offsets, encoding.ids, strict=True) if id == mask_id)
        for span, best, odds in zip(spans, ids, scores, strict=False):
            candidates = list(map(Candidate, map(spelling, best), best, odds))
            yield FilledMask(*without_blanks(text, *span), candidates)

    results = []
    for chunk, encodings, bar in source.encoded_chunks("Filling masks", progress):
        for number, (text, encoding) in enumerate(zip(chunk, encodings, strict=True), 1):
            if encoding.ids.count(mask_id) < text.count(mask):
                raise JaxModelsError(
                    f"Input {source.done + number} has a {mask} past its first "
                    f"{source.max_length} tokens. Shorten the text before it."
                )
        outputs = batcher.run(forward, encodings, bar.update)
        results += [list(filled(*each)) for each in zip(chunk, encodings, outputs, strict=True)]
    return results


@partial(jax.jit, static_argnums=3)
def _predict(model: Any, batch: Batch, positions: jax.Array, top_k: int) -> Any:
    """The head runs at the masks alone, since its logits are large."""
    hidden = jnp.take_along_axis(
        model.base_model(*batch).last_hidden_state, positions[..., None], axis=1
    )
    logits = model.head(model.transform(hidden))
    return jax.lax.top_k(jax.nn.softmax(logits), top_k)
