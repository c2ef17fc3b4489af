"""`jm.score`: how likely a language model finds a text."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.audio import AudioSource
from jaxmodels.data.row_formats import FORMATS, NamedRow
from jaxmodels.data.targets import TargetExamples, target_batch
from jaxmodels.data.token_file import encode_rows
from jaxmodels.errors import JaxModelsError, is_int, require_int
from jaxmodels.layers.serialized.loss import serialized_cross_entropy
from jaxmodels.modeling.causal_lm import CausalLM, context_length, require_language_head
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM, target_losses
from jaxmodels.progress import progress_bar
from jaxmodels.sharding.hosts import to_host
from jaxmodels.tasks.batching import Batch, Batcher
from jaxmodels.tasks.texts import Texts
from jaxmodels.text.tokenizing import opening_ids, with_opening

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_PAIRS = 8  # for each data-parallel replica
_DEFAULT_WINDOW = 2048  # attention's memory grows with the square of this


@dataclass(frozen=True, kw_only=True)
class Score:
    """The likelihood of one text, in natural logarithms.

    Attributes:
        logprob: The sum of `token_logprobs`.
        perplexity: exp of minus their mean. None if the text has no token to score.
        token_ids: The tokens that were scored: all but the first, which nothing predicts. For an
            encoder-decoder, all of the target's.
        token_logprobs: For each of those, given the tokens before it.
    """

    logprob: float
    perplexity: float | None
    token_ids: list[int]
    token_logprobs: list[float]


class _Window(NamedTuple):
    ids: list[int]
    scored: int  # how many tokens at its end are scored here; the others are only context
    text_index: int  # within the chunk
    type_ids: int = 0


def score(
    model: CausalLM,
    tokenizer: "PreTrainedTokenizerBase",
    texts: str | Iterable[str] | Iterable[tuple[AudioSource, str]],
    *,
    max_length: int | None = None,
    stride: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[Score]:
    """The log-probability and perplexity of each text, without holding all of its logits.

    Args:
        model: A language model.
        tokenizer: From `jm.load_tokenizer`. If it adds a BOS token, that is the first token.
            An EOS token that it adds isn't scored.
        texts: One or several, of any length. For an encoder-decoder, pairs of a source and a
            target, of which every token of the target is scored. A source may be a sound.
        max_length: Longer texts are read in windows of this many tokens. By default, the model's
            context or 2048, whichever is less. An encoder-decoder's texts are cut to it instead.
        stride: How far each window moves on. By default, half of `max_length`. Each token is
            scored once, in the first window that reaches it.
        batch_size: The most windows to run together. By default, suited to their length.
        progress: Whether to show a progress bar on standard error.
    """
    require_language_head(model)
    if isinstance(model, Seq2SeqLM):
        if stride is not None:
            raise JaxModelsError("An encoder-decoder scores each target whole, with no stride.")
        return _score_targets(model, tokenizer, texts, max_length, batch_size, progress)
    source = Texts(texts, tokenizer, context_length(model), max_length, pairs=False)
    window = max_length or min(source.max_length, _DEFAULT_WINDOW)
    stride = window // 2 if stride is None else stride
    if not (is_int(stride, 1) and stride < window):
        raise JaxModelsError(f"stride must be from 1 to {window - 1}, not {stride!r}.")
    batcher = Batcher(model, window, batch_size)
    opening = opening_ids(tokenizer)

    scores: list[Score] = []
    with progress_bar("Scoring", 0, progress, unit=" windows") as bar:
        for chunk in source.chunks("", progress=False):
            encodings = source.backend.encode_batch(chunk.texts, add_special_tokens=False)
            ids_by_text = [with_opening(encoding.ids, opening) for encoding in encodings]
            windows = list(_windows(ids_by_text, window, stride))
            bar.total = (bar.total or 0) + len(windows)
            logprobs = batcher.run(_logprobs, windows, bar.update)
            scores += _join(ids_by_text, windows, logprobs)
    return scores


def _score_targets(
    model: Seq2SeqLM,
    tokenizer: "PreTrainedTokenizerBase",
    pairs: Iterable[object],
    max_length: int | None,
    batch_size: int | None,
    progress: bool,
) -> list[Score]:
    """The pairs are tokenized as the rows that the model would be trained on."""
    size = _DEFAULT_PAIRS * model.layout.shards("batch") if batch_size is None else batch_size
    require_int("batch_size", size, 1)
    if max_length is not None:
        require_int("max_length", max_length, 4)
    maker = TargetExamples(model, tokenizer, max_length)
    keys = FORMATS[maker.formats[0]]

    def row(number: int, pair: object) -> NamedRow:
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            raise JaxModelsError("An encoder-decoder scores a list of (source, target) pairs.")
        return NamedRow(f"Pair {number}", dict(zip(keys, pair, strict=True)))

    tokens = encode_rows(maker, starmap(row, enumerate(pairs, 1)))
    longest_first = np.argsort(-tokens.lengths(np.arange(len(tokens))), kind="stable").tolist()
    scores: dict[int, Score] = {}
    with progress_bar("Scoring", len(tokens), progress, unit=" pairs") as bar:
        for start in range(0, len(tokens), size):
            indices = longest_first[start : start + size]
            examples = [tokens.example(index) for index in indices]
            batch = target_batch(model, examples, min(size, len(tokens)))
            losses = to_host(_target_losses(model, batch))
            for index, example, of_row in zip(indices, examples, losses, strict=False):
                ids = example["labels"].tolist()
                scores[index] = _score(ids, (-of_row[: len(ids)]).tolist())
                if math.isnan(scores[index].logprob):
                    raise JaxModelsError("The model gave NaN. If it runs in float16, try float32.")
            bar.update(len(indices))
    return [scores[index] for index in range(len(tokens))]


_target_losses = jax.jit(target_losses)


def _windows(ids_by_text: list[list[int]], length: int, stride: int) -> Iterator[_Window]:
    for text_index, ids in enumerate(ids_by_text):
        start = 0
        done = 1  # nothing predicts the first token
        while done < len(ids):
            stop = min(start + length, len(ids))
            yield _Window(ids[start:stop], stop - done, text_index)
            start += stride
            done = stop


def _join(
    ids_by_text: list[list[int]], windows: list[_Window], logprobs_by_window: list[np.ndarray]
) -> list[Score]:
    """Each text's score, from the tokens that each of its windows was the first to reach."""
    logprobs_by_text: list[list[float]] = [[] for _ in ids_by_text]
    for window, logprobs in zip(windows, logprobs_by_window, strict=True):
        predicted = logprobs[: len(window.ids) - 1]
        logprobs_by_text[window.text_index] += predicted[-window.scored :].tolist()
    return list(map(_score, (ids[1:] for ids in ids_by_text), logprobs_by_text))


@jax.jit
def _logprobs(model: CausalLM, batch: Batch) -> jax.Array:
    """At each position, the log-probability of the token that follows it."""
    hidden = model.model(batch.input_ids, batch.attention_mask).last_hidden_state
    return -serialized_cross_entropy(model.head, hidden, jnp.roll(batch.input_ids, -1, axis=1))


def _score(ids: list[int], logprobs: list[float]) -> Score:
    total = math.fsum(logprobs)
    perplexity = float(np.exp(-total / len(logprobs))) if logprobs else None
    return Score(logprob=total, perplexity=perplexity, token_ids=ids, token_logprobs=logprobs)
