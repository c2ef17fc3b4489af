"""`jm.answer`: the span of a context that answers a question."""

import string
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from tokenizers import Encoding

from jaxmodels.errors import require_int
from jaxmodels.modeling.causal_lm import context_length
from jaxmodels.modeling.encoder_heads import QuestionAnswerer
from jaxmodels.modeling.tasks import QuestionAnswering, require_task
from jaxmodels.tasks.batching import Batch, Batcher, call
from jaxmodels.tasks.texts import Texts, without_blanks
from jaxmodels.text.windows import Window, question_windows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_WINDOW = 384  # tokens, as such models are trained
_CHUNK = 64  # pairs at a time, which is few, since each context can be a book
_NO_ANSWER = -1  # in place of a span's tokens


@dataclass(frozen=True, slots=True)
class Answer:
    """`text` is `[start:end]` of the context, and is empty where there is no answer."""

    text: str
    start: int
    end: int
    score: float


class _Span(NamedTuple):
    """A window's best answer. Spans compare by their logits."""

    logit: float  # the sum of its start's and its end's
    log_normalizer: float  # of its window
    first: int  # its tokens, in the encoding of the whole pair
    last: int

    @property
    def probability(self) -> float:
        return float(np.exp(self.logit - self.log_normalizer))


def answer(
    model: QuestionAnswerer,
    tokenizer: "PreTrainedTokenizerBase",
    pairs: Iterable[tuple[str, str]],
    *,
    max_answer_length: int = 30,
    allow_no_answer: bool = False,
    overlap: int | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[Answer]:
    """For each (question, context), a result with `text`, `start`, `end` and `score`.

    A long context is never cut. It is read in overlapping windows, and the span with the highest
    sum of start and end logits wins. `score` is that span's probability within its window.

    Args:
        max_answer_length: The longest span to consider, in tokens.
        allow_no_answer: Give an empty answer where the model prefers that to every span. Only
            for models that were trained with unanswerable questions, as in SQuAD 2.
        overlap: How many tokens neighbouring windows share. By default 128, or half of a window.
        max_length: The length of a window, question included. By default 384, as in training.

    The other arguments are those of `jm.embed`.
    """
    require_task(model, "answer", QuestionAnswering)
    require_int("max_answer_length", max_answer_length, 1)
    require_int("overlap", overlap or 0, 0)
    limit = context_length(model)
    max_length = min(_DEFAULT_WINDOW, limit) if max_length is None else max_length
    source = Texts(pairs, tokenizer, limit, max_length, pairs=True, fault=_blank)
    batcher = Batcher(model, source.max_length, batch_size)

    answers = []
    for chunk in source.chunks("Answering", progress, size=_CHUNK):
        encodings = source.backend.encode_batch(chunk.texts)
        windows_by_pair = [
            list(question_windows(f"Input {number}", encoding, source.max_length, overlap))
            for number, encoding in enumerate(encodings, chunk.first_number)
        ]
        all_windows = [window for windows in windows_by_pair for window in windows]
        all_logits = iter(batcher.run(_logits, all_windows, lambda count: None))
        for pair, encoding, windows in zip(chunk.texts, encodings, windows_by_pair, strict=True):
            logits = list(islice(all_logits, len(windows)))
            span = _best_span(windows, logits, max_answer_length, allow_no_answer)
            answers.append(_as_answer(span, pair[1], encoding))
        chunk.advance(len(chunk.texts))
    return answers


def _blank(pair: tuple[str, str]) -> str | None:
    return None if all(map(str.strip, pair)) else "has an empty question or context"


@jax.jit
def _logits(model: QuestionAnswerer, batch: Batch) -> tuple[jax.Array | None, jax.Array | None]:
    output = call(model, batch)
    return output.start_logits, output.end_logits


def _best_span(
    windows: list[Window],
    logits: list[tuple[np.ndarray, np.ndarray]],
    longest: int,
    allow_no_answer: bool,
) -> _Span:
    """The best of any window. No answer wins only if every window prefers it to that span."""
    spans, no_answers = [], []
    for window, (starts, ends) in zip(windows, logits, strict=True):
        span = _best_in_window(window, starts, ends, longest)
        spans.append(span)
        no_answers.append(_Span(starts[0] + ends[0], span.log_normalizer, _NO_ANSWER, _NO_ANSWER))
    best, no_answer = max(spans), min(no_answers)
    return no_answer if allow_no_answer and no_answer.logit > best.logit else best


def _best_in_window(window: Window, starts: np.ndarray, ends: np.ndarray, longest: int) -> _Span:
    context = window.context
    # The first token stands for "no answer", and shares the probability with the context.
    log_normalizer = sum(np.logaddexp.reduce([side[0], *side[context]]) for side in (starts, ends))
    sums = starts[context, None] + ends[None, context]
    is_allowed = np.triu(np.tri(len(sums), k=longest - 1, dtype=bool))
    first, last = divmod(int(np.where(is_allowed, sums, -np.inf).argmax()), len(sums))
    offset = context.start + window.skipped
    return _Span(sums[first, last], log_normalizer, offset + first, offset + last)


def _as_answer(span: _Span, context: str, encoding: Encoding) -> Answer:
    if span.first == _NO_ANSWER:
        return Answer("", 0, 0, span.probability)
    start, end = _whole_words(context, encoding, span.first, span.last)
    return Answer(context[start:end], start, end, span.probability)


def _whole_words(context: str, encoding: Encoding, first: int, last: int) -> tuple[int, int]:
    """The characters of these tokens, out to whole words: a model may point at "##ing".

    For sentencepiece, a word is all that lies between spaces, which can be a sentence of Chinese.
    """
    offsets, word_ids = encoding.offsets, encoding.word_ids
    start, end = without_blanks(context, offsets[first][0], offsets[last][1])
    lowest, _ = _word_span(encoding, word_ids[first])
    _, highest = _word_span(encoding, word_ids[last])
    while start > lowest and all(map(_joins, context[start - 1 : start + 1])):
        start -= 1
    while end < highest and all(map(_joins, context[end - 1 : end + 1])):
        end += 1
    return start, end


def _word_span(encoding: Encoding, word_id: int | None) -> tuple[int, int]:
    """The characters of one of the context's words."""
    span = None if word_id is None else encoding.word_to_chars(word_id, 1)
    assert span is not None  # every token of the context is in a word
    return span


def _joins(character: str) -> bool:
    """Whether it forms a word with its neighbours, as spaces, punctuation and ideographs don't."""
    is_mark = character in string.punctuation or unicodedata.category(character).startswith("P")
    return not (character.isspace() or is_mark or unicodedata.name(character, "").startswith("CJK"))
