"""Examples as text, to check by eye what a model will see and learn."""

from collections.abc import Iterator
from itertools import chain, groupby, repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmodels.data.examples import Example
from jaxmodels.data.pairs import documents_of
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.tasks import predicts_next_token

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARKS = ("⟦", "⟧")  # around the tokens that are learned


class RowPreview(NamedTuple):
    """One sequence that the model will see. A row of data may give several.

    Attributes:
        row: Where it came from, like "Line 3 of a.csv".
        title: How many tokens it has, and how many are learned or how it is labelled.
        text: Its tokens, with the learned ones between ⟦ and ⟧, escaped as in a Python string.
    """

    row: str
    title: str
    text: str


def preview_example(
    row_name: str, example: Example, model: Model, tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[RowPreview]:
    if "document_input_ids" in example:
        texts = [example["input_ids"], *documents_of(example)]
        for side, ids in zip(
            chain(["anchor", "positive"], repeat("negative")), texts, strict=False
        ):
            text = _marked(ids, np.zeros(len(ids), bool), tokenizer)
            yield RowPreview(row_name, f"{side}, {len(ids)} tokens", text)
        return

    if "decoder_input_ids" in example:
        if "input_ids" in example:
            ids = example["input_ids"]
            text = _marked(ids, np.zeros(len(ids), bool), tokenizer)
            yield RowPreview(row_name, f"source, {len(ids)} tokens", text)
        ids = example["labels"]
        text = _marked(ids, np.ones(len(ids), bool), tokenizer)
        yield RowPreview(row_name, f"target, {len(ids)} tokens", text)
        return

    is_preference = "rejected_input_ids" in example
    sides = {"": "chosen, ", "rejected_": "rejected, "} if is_preference else {"": ""}
    for prefix, side in sides.items():
        ids = example[f"{prefix}input_ids"]
        is_learned = _learned_tokens(example, prefix, model)
        title = f"{side}{len(ids)} tokens"
        if predicts_next_token(model):
            title += f", {is_learned.sum()} learned"
        elif "labels" in example:
            title += f", labelled {_label_names(example['labels'], model)}"
        yield RowPreview(row_name, _escaped(title), _marked(ids, is_learned, tokenizer))


def _learned_tokens(example: Example, prefix: str, model: Model) -> np.ndarray:
    positions = np.arange(len(example[f"{prefix}input_ids"]))
    if predicts_next_token(model):  # nothing predicts the first token
        return (example[f"{prefix}labels"] != IGNORED) & (positions > 0)
    if "maskable" in example:
        return example["maskable"] == 1
    if "start_positions" in example:
        return (example["start_positions"] <= positions) & (positions <= example["end_positions"])
    if "labels" not in example or example["labels"].ndim == 0:  # the whole row is scored
        return np.zeros(len(positions), bool)
    return example["labels"] != IGNORED


def _label_names(labels: np.ndarray, model: Model) -> str:
    if labels.dtype.kind == "f":
        return f"{labels:g}"
    names = [model.config.labels[label] for label in labels.flat if label != IGNORED]
    return " ".join(names) or "nothing"


def _marked(ids: np.ndarray, is_learned: np.ndarray, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Each span is cut from a decoding of all up to it, since a token's text depends on those."""
    pieces = []
    text_so_far = ""
    end = 0
    for span_is_learned, span in groupby(is_learned):
        end += len(list(span))
        text = tokenizer.decode(ids[:end].tolist(), clean_up_tokenization_spaces=False)
        if end < len(ids):
            text = text.rstrip("\ufffd")  # the next span completes this character
        piece = _escaped(text[len(text_so_far) :])
        pieces.append(piece.join(MARKS) if span_is_learned else piece)
        text_so_far = text
    return "".join(pieces)


def _escaped(text: str) -> str:
    """As in a Python string, so that nothing hides, steers a terminal or passes for a mark."""

    def escape(character: str) -> str:
        if character.isprintable() and character not in ("\\", *MARKS):
            return character
        return character.encode("unicode_escape").decode()

    return "".join(map(escape, text))
