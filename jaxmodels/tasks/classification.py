"""`jm.classify`: a label for each text or pair, or the entities in each text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from tokenizers import Encoding

from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import context_length
from jaxmodels.modeling.tasks import SequenceClassification, TokenClassification, require_task
from jaxmodels.tasks.batching import Batch, Batcher, logits_of
from jaxmodels.tasks.texts import Text, Texts, without_blanks
from jaxmodels.text.conversation import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OUTSIDE = "O"  # the label of words that belong to no entity


@dataclass(frozen=True, slots=True)
class Classification:
    """The best label with its score, and the score and logit of every label."""

    label: str
    score: float
    scores: dict[str, float]
    logits: list[float]


@dataclass(frozen=True, slots=True)
class Entity:
    """`text` is `[start:end]` of the input. `score` is the mean probability over its words."""

    label: str
    text: str
    start: int
    end: int
    score: float


class _Word(NamedTuple):
    start: int
    end: int
    tag: str
    probability: float


def classify(
    model: Model,
    tokenizer: "PreTrainedTokenizerBase",
    texts: Iterable[Text | Sequence[Message]] | str,
    *,
    max_length: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[Classification] | list[list[Entity]]:
    """Classify texts, or find their entities, according to the model's head.

    A sequence classifier takes texts, (text, text) pairs or lists of messages, and gives each a
    result with `label`, `score`, `scores` and `logits`. Scores are a softmax; with one label or a
    multi-label model, sigmoids; and for regression, the logits. A reward is `logits[0]`.

    A token classifier gives each text a list of entities, with `label`, `text`, `start`, `end`
    and `score`. The other arguments are those of `jm.embed`.
    """
    require_task(model, "classify", SequenceClassification, TokenClassification)
    is_tagger = isinstance(model.task, TokenClassification)
    pairs = False if is_tagger else None
    limit = context_length(model)
    source = Texts(texts, tokenizer, limit, max_length, pairs=pairs, chats=not is_tagger)
    batcher = Batcher(model, source.max_length, batch_size)
    chunks = source.encoded_chunks("Classifying", progress)
    labels = model.config.labels

    if is_tagger:
        entities_by_text = []
        for chunk in chunks:
            outputs = batcher.run(_tags, chunk.encodings, chunk.advance)
            for text, encoding, output in zip(chunk.texts, chunk.encodings, outputs, strict=True):
                entities_by_text.append(entities(text, encoding, labels, *output))
        return entities_by_text

    classifications = []
    for chunk in chunks:
        for logits, scores in batcher.run(_logits_and_scores, chunk.encodings, chunk.advance):
            classifications.append(_classification(labels, logits, scores))
    return classifications


@jax.jit
def _logits_and_scores(model: Model, batch: Batch) -> tuple[jax.Array, jax.Array]:
    logits = logits_of(model, batch)
    problem_type = model.config.problem_type
    if problem_type == "regression":
        return logits, logits
    if problem_type == "multi_label_classification" or logits.shape[-1] == 1:
        return logits, jax.nn.sigmoid(logits)
    return logits, jax.nn.softmax(logits)


def _classification(
    labels: tuple[str, ...], logits: np.ndarray, scores: np.ndarray
) -> Classification:
    best = int(logits.argmax())
    by_label = dict(zip(labels, scores.tolist(), strict=True))
    return Classification(labels[best], float(scores[best]), by_label, logits.tolist())


@jax.jit
def _tags(model: Model, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Each token's likeliest label, and its probability."""
    probabilities = jax.nn.softmax(logits_of(model, batch))
    return probabilities.argmax(axis=-1), probabilities.max(axis=-1)


def entities(
    text: str,
    encoding: Encoding,
    labels: tuple[str, ...],
    label_ids: Sequence[int],
    probabilities: Sequence[float],
) -> list[Entity]:
    """Join tagged words, given a label and its probability for each token."""
    tags = [labels[label_id] for label_id in label_ids[: len(encoding)]]
    joined = []
    for label, words in _runs(_words(text, encoding, tags, probabilities)):
        if label != _OUTSIDE:
            start, end = words[0].start, words[-1].end
            score = fmean(word.probability for word in words)
            joined.append(Entity(label, text[start:end], start, end, score))
    return joined


def _words(
    text: str, encoding: Encoding, tags: Sequence[str], probabilities: Sequence[float]
) -> Iterator[_Word]:
    """A word has its first token's tag, which is all that training teaches."""
    offsets, word_ids = encoding.offsets, encoding.word_ids
    for word_id, group in groupby(range(len(word_ids)), key=word_ids.__getitem__):
        if word_id is None:  # a special token
            continue
        tokens = list(group)
        first, last = tokens[0], tokens[-1]
        start, end = without_blanks(text, offsets[first][0], offsets[last][1])
        if start < end:  # byte-level BPE also makes words of extra spaces and line ends
            yield _Word(start, end, tags[first], probabilities[first])


def _runs(words: Iterable[_Word]) -> list[tuple[str, list[_Word]]]:
    """The words that belong together, with their label.

    B-, S- and U- begin a run, and E-, L-, S- and U- end one. Otherwise, neighbours with the same
    label belong together.
    """
    runs: list[tuple[str, list[_Word]]] = []
    open_label = None
    for word in words:
        if re.match("[BIELSU]-", word.tag):
            prefix, label = word.tag[0], word.tag[2:]
        else:
            prefix, label = "I", word.tag
        if label != open_label or prefix in "BSU":
            runs.append((label, []))
        runs[-1][1].append(word)
        open_label = None if prefix in "ELSU" else label
    return runs
