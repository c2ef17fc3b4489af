"""The tokens that a model is calibrated on: a user's texts, or what it writes itself."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from jaxmodels.engine.engine import Engine
from jaxmodels.errors import JaxModelsError, require_utf8
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM, context_length
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.progress import progress_bar
from jaxmodels.text.tokenizing import opening_ids, plain_backend

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Samples = Int[np.ndarray, "batches rows length"]

_LENGTH = 512
_BATCH_ROWS = 4
_WRITTEN_BATCHES = 8
_MOST_BATCHES = 32
_AS_TRAINED = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}


def written_by(model: CausalLM, progress: bool) -> Samples:
    """Each text begins with a random token, so that they differ (Liu et al., 2023)."""
    rows, length = _WRITTEN_BATCHES * _BATCH_ROWS, _row_length(model)
    bos = model.generation_config.get("bos_token_id", getattr(model.config, "bos_token_id", None))
    opening = [bos] if isinstance(bos, int) and 0 <= bos < model.config.vocab_size else []
    model.generation_config = {"eos_token_id": []}  # no penalty, and no end to a text
    engine = Engine(model, batch_size=rows, prefix_cache=False)

    texts = {}
    first_ids = np.random.RandomState(0).randint(model.config.vocab_size, size=rows)
    for seed, first in enumerate(first_ids.tolist()):
        prompt = [*opening, first]
        options = {"max_new_tokens": length - len(prompt), "seed": seed}
        texts[engine.add(prompt, **_AS_TRAINED, **options)] = list(prompt)
    with progress_bar("Writing samples", rows * length, progress, " tokens") as bar:
        while engine.is_busy:
            for update in engine.step():
                if update.error is not None:
                    raise update.error
                texts[update.id] += update.token_ids
                bar.update(len(update.token_ids))
    return np.array([*texts.values()], np.int32).reshape(-1, _BATCH_ROWS, length)


def of_texts(model: Model, tokenizer: "PreTrainedTokenizerBase", texts: Iterable[str]) -> Samples:
    """They are joined and cut into rows, each of which opens as a text does."""
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise JaxModelsError(f"calibration must be a list of texts, not {texts!r:.60}.")
    backend, opening = plain_backend(tokenizer), opening_ids(tokenizer)
    between = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    length = _row_length(model) - len(opening)
    batch_tokens = _BATCH_ROWS * length
    ids: list[int] = []
    for number, text in enumerate(texts, start=1):
        if not isinstance(text, str):
            raise JaxModelsError(f"Calibration text {number} must be a string, not {text!r:.60}.")
        require_utf8(f"Calibration text {number}", text)
        ids += backend.encode(text, add_special_tokens=False).ids + between
        if len(ids) >= _MOST_BATCHES * batch_tokens:
            break

    batches = min(len(ids) // batch_tokens, _MOST_BATCHES)
    if not batches:
        raise JaxModelsError(
            f"Calibration needs at least {batch_tokens:,} tokens, and these texts have "
            f"{len(ids):,}. Give more, or none, so that the model writes its own."
        )
    samples = np.array(ids[: batches * batch_tokens], np.int32).reshape(-1, length)
    samples = np.hstack([np.tile(np.array(opening, np.int32), (len(samples), 1)), samples])
    check_token_ids("The calibration text", samples, model.config.vocab_size)
    return samples.reshape(batches, _BATCH_ROWS, -1)


def _row_length(model: Model) -> int:
    return min(_LENGTH, context_length(model))
