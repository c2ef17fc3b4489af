"""Examples as text, to check by eye what a model will see and learn."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from jaxmodels.data.examples import Example
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.tasks import predicts_next_token

MARKS = "⟦⟧"


def preview(example: Example, model: Any, tokenizer: Any) -> Iterator[tuple[str, str]]:
    """A title and a marked text for each sequence of the example."""
    for prefix in ("", "rejected_") if "rejected_input_ids" in example else ("",):
        ids = example[f"{prefix}input_ids"]
        learned = _learned(example, prefix, model)
        title = f"{len(ids)} tokens"
        if "rejected_input_ids" in example:
            title = f"{'rejected' if prefix else 'chosen'}, {title}"
        if predicts_next_token(model):
            title += f", {learned.sum()} learned"
        elif "labels" in example:
            title += f", labelled {_label_names(example['labels'], model.config)}"
        yield _escaped(title), _marked(ids, learned, tokenizer)


def _learned(example: Example, prefix: str, model: Any) -> np.ndarray:
    positions = np.arange(len(example[f"{prefix}input_ids"]))
    if predicts_next_token(model):  # nothing predicts the first token
        return (example[f"{prefix}labels"] != IGNORED) & (positions > 0)
    if "maskable" in example:
        return example["maskable"] == 1
    if "start_positions" in example:
        return (example["start_positions"] <= positions) & (positions <= example["end_positions"])
    return np.broadcast_to(example["labels"].ndim and example["labels"] != IGNORED, positions.shape)


def _label_names(labels: Any, config: Any) -> str:
    if labels.dtype.kind == "f":
        return f"{labels:g}"
    return " ".join(config.labels[each] for each in labels.flat if each != IGNORED) or "nothing"


def _marked(ids: np.ndarray, learned: np.ndarray, tokenizer: Any) -> str:
    """Each span is cut from a decoding of all up to it, since a token's text depends on those."""
    pieces, shown, end = [], "", 0
    for is_learned, span in groupby(learned):
        end += len(list(span))
        text = tokenizer.decode(ids[:end].tolist(), clean_up_tokenization_spaces=False)
        if end < len(ids):
            text = text.rstrip("\ufffd")  # the next span completes this character
        piece, shown = _escaped(text[len(shown) :]), text
        pieces.append(piece.join(MARKS) if is_learned else piece)
    return "".join(pieces)


def _escaped(text: str) -> str:
    """As in a Python string, so that nothing hides, steers a terminal or passes for a mark."""
    return "".join(
        c if c.isprintable() and c not in f"\\{MARKS}" else c.encode("unicode_escape").decode()
        for c in text
    )
