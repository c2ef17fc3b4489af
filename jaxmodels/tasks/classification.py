"""`jm.classify`: a label for each text or pair, or the entities in each text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

import jax
import numpy as np

from jaxmodels.modeling.base import Model
from jaxmodels.modeling.decoder import context_length
from jaxmodels.modeling.tasks import (
    SequenceClassification,
    TokenClassification,
    require_task,
    task_of,
)
from jaxmodels.tasks.batching import Batch, Batcher, call
from jaxmodels.tasks.texts import Text, Texts, without_blanks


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


def classify(
    model: Model,
    tokenizer: Any,
    texts: Iterable[Text] | str,
    *,
    max_length: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[Classification] | list[list[Entity]]:
    """Classify texts, or find their entities, according to the model's head.

    A sequence classifier takes texts or (text, text) pairs, and gives each a result with `label`,
    `score`, `scores` and `logits`. Scores are a softmax; with one label or a multi-label model,
    sigmoids; and for regression, the logits.

    A token classifier gives each text a list of entities, with `label`, `text`, `start`, `end`
    and `score`. The other arguments are those of `jm.embed`.
    """
    require_task(model, "classify", SequenceClassification, TokenClassification)
    tagging, config = isinstance(task_of(model), TokenClassification), model.config
    limit = context_length(model)
    source = Texts(texts, tokenizer, limit, max_length, pairs=False if tagging else None)
    batcher = Batcher(model, source.max_length, batch_size)
    results: list[Any] = []
    for chunk, encodings, bar in source.encoded_chunks("Classifying", progress):
        outputs = batcher.run(_tags if tagging else _scores, encodings, bar.update)
        for text, encoding, output in zip(chunk, encodings, outputs, strict=True):
            if tagging:
                results.append(entities(text, encoding, config.labels, *output))
            else:
                results.append(_classification(config.labels, *output))
    return results


@jax.jit
def _scores(model: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    logits, kind = call(model, batch).logits, model.config.problem_type
    if kind == "regression":
        return logits, logits
    independent = kind == "multi_label_classification" or logits.shape[-1] == 1
    return logits, jax.nn.sigmoid(logits) if independent else jax.nn.softmax(logits)


def _classification(labels: tuple[str, ...], logits: np.ndarray, scores: np.ndarray) -> Any:
    best, named = int(logits.argmax()), dict(zip(labels, scores.tolist(), strict=True))
    return Classification(labels[best], float(scores[best]), named, logits.tolist())


@jax.jit
def _tags(model: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    probabilities = jax.nn.softmax(call(model, batch).logits)
    return probabilities.argmax(axis=-1), probabilities.max(axis=-1)


def entities(text: str, encoding: Any, labels: tuple[str, ...], tags: Any, scores: Any) -> list:
    """Join tagged words. A word has its first token's tag, which is all that training teaches.

    B-, S- and U- begin an entity, and E-, L-, S- and U- end one. Otherwise, neighbours with the
    same label belong together.
    """
    offsets, words = encoding.offsets, encoding.word_ids
    runs: list[tuple[str, list[tuple[int, int, float]]]] = []
    open_label = None
    for word, group in groupby(range(len(words)), key=words.__getitem__):
        if word is None:
            continue
        tokens = list(group)
        start, end = without_blanks(text, offsets[tokens[0]][0], offsets[tokens[-1]][1])
        if start == end:  # byte-level BPE makes words of extra spaces and line ends
            continue
        tag = labels[tags[tokens[0]]]
        place, label = (tag[0], tag[2:]) if re.match("[BIELSU]-", tag) else ("I", tag)
        if label != open_label or place in "BSU":
            runs.append((label, []))
        runs[-1][1].append((start, end, scores[tokens[0]]))
        open_label = None if place in "ELSU" else label
    found = []
    for label, run in runs:
        starts, ends, probabilities = zip(*run, strict=True)
        start, end = starts[0], ends[-1]
        if label != "O":
            found.append(Entity(label, text[start:end], start, end, fmean(probabilities)))
    return found
