"""`jm.answer`: the span of a context that answers a question."""

import string
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np

from jaxmodels.errors import require_int
from jaxmodels.modeling.decoder import context_length
from jaxmodels.modeling.encoder import Encoder
from jaxmodels.modeling.tasks import QuestionAnswering, require_task
from jaxmodels.tasks.batching import Batch, Batcher
from jaxmodels.tasks.texts import Texts, without_blanks
from jaxmodels.text.windows import Window, question_windows


@dataclass(frozen=True, slots=True)
class Answer:
    """`text` is `[start:end]` of the context, and is empty where there is no answer."""

    text: str
    start: int
    end: int
    score: float


def answer(
    model: Encoder,
    tokenizer: Any,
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
    max_length = min(384, limit) if max_length is None else max_length
    source = Texts(pairs, tokenizer, limit, max_length, pairs=True, fault=_blank)
    batcher = Batcher(model, source.max_length, batch_size)
    choose = partial(_best_span, longest=max_answer_length, allow_no_answer=allow_no_answer)

    results = []
    # Small chunks, since each context can be a book.
    for chunk, bar in source.chunks("Answering", progress, size=64):
        encodings = source.backend.encode_batch(chunk)
        windows = [
            list(question_windows(f"Input {number}", encoding, source.max_length, overlap))
            for number, encoding in enumerate(encodings, source.done + 1)
        ]
        rows = [window for each in windows for window in each]
        outputs = iter(batcher.run(_logits, rows, lambda count: None))
        for (_, context), encoding, own in zip(chunk, encodings, windows, strict=True):
            results.append(choose(context, encoding, own, list(islice(outputs, len(own)))))
        bar.update(len(chunk))
    return results


def _blank(pair: tuple[str, str]) -> str | None:
    return None if all(map(str.strip, pair)) else "has an empty question or context"


@jax.jit
def _logits(model: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    output = model(*batch)
    return output.start_logits, output.end_logits


def _best_span(
    context: str,
    encoding: Any,
    windows: list[Window],
    logits: list[Any],
    *,
    longest: int,
    allow_no_answer: bool,
) -> Answer:
    spans, blanks = [], []
    for window, (starts, ends) in zip(windows, logits, strict=True):
        inside = window.context
        # The first token stands for "no answer", and shares the probability with the context.
        total = sum(np.logaddexp.reduce([each[0], *each[inside]]) for each in (starts, ends))
        sums = starts[inside, None] + ends[None, inside]
        allowed = np.triu(np.tri(len(sums), k=longest - 1, dtype=bool))
        first, last = divmod(int(np.where(allowed, sums, -np.inf).argmax()), len(sums))
        offset = inside.start + window.skipped
        spans.append((sums[first, last], total, offset + first, offset + last))
        blanks.append((starts[0] + ends[0], total))
    (logit, total, first, last), blank = max(spans), min(blanks)
    if allow_no_answer and blank[0] > logit:
        return Answer("", 0, 0, float(np.exp(blank[0] - blank[1])))
    start, end = _whole_words(context, encoding, first, last)
    return Answer(context[start:end], start, end, float(np.exp(logit - total)))


def _whole_words(context: str, encoding: Any, first: int, last: int) -> tuple[int, int]:
    """The characters of these tokens, out to whole words: a model may point at "##ing".

    For sentencepiece, a word is all that lies between spaces, which can be a sentence of Chinese.
    """
    offsets = encoding.token_to_chars(first)[0], encoding.token_to_chars(last)[1]
    start, end = without_blanks(context, *offsets)
    lowest, _ = encoding.word_to_chars(encoding.token_to_word(first), 1)
    _, highest = encoding.word_to_chars(encoding.token_to_word(last), 1)
    while start > lowest and all(map(_joins, context[start - 1 : start + 1])):
        start -= 1
    while end < highest and all(map(_joins, context[end - 1 : end + 1])):
        end += 1
    return start, end


def _joins(character: str) -> bool:
    """Whether it forms a word with its neighbours, as spaces, punctuation and ideographs don't."""
    is_mark = character in string.punctuation or unicodedata.category(character).startswith("P")
    return not (character.isspace() or is_mark or unicodedata.name(character, "").startswith("CJK"))
