"""Packing: filling each row of a batch with whole examples, in place of padding."""

from bisect import bisect_left, insort
from collections import defaultdict
from typing import Any

import numpy as np

from jaxmodels.data.examples import Example
from jaxmodels.data.token_file import TokenFile
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.tasks import predicts_next_token


def require_packable(model: Any, tokens: TokenFile) -> None:
    if not model.config.is_causal or "position_ids" not in model.input_names:
        reason = f"a {type(model).__name__} would let them attend to each other"
    elif not predicts_next_token(model):
        reason = "a classifier has one label for each row"
    elif tokens.images:
        reason = "they have images"
    elif tokens.has_preferences:
        reason = "a preference's loss needs a row for each answer"
    else:
        return
    raise JaxModelsError(f"These examples can't be packed, since {reason}. Leave out packing.")


def best_fit_decreasing(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Longest first, each example goes to the fullest row that has room (Ding et al., 2024).

    Returns:
        `order` and `starts`: row r holds the examples `order[starts[r] : starts[r + 1]]`.
    """
    row_of, count = np.zeros(len(lengths), np.int64), 0
    rows_with_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # the sizes that some row has left, in order
    for example in np.argsort(-lengths, kind="stable"):
        length = int(lengths[example])
        if (at := bisect_left(rooms, length)) == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            row = rows_with_room[room := rooms[at]].pop()
            if not rows_with_room[room]:
                del rooms[at]
        row_of[example] = row
        if left := room - length:
            if not rows_with_room[left]:
                insort(rooms, left)
            rows_with_room[left].append(row)
    return np.argsort(row_of, kind="stable"), np.append(0, np.bincount(row_of).cumsum())


def packed_batch(rows: list[list[Example]], batch_size: int, length: int) -> dict[str, np.ndarray]:
    """With no attention mask, the model starts a new document at each position 0."""
    ids, positions = np.zeros((2, batch_size, length), np.int32)
    labels = np.full_like(ids, IGNORED)
    for row, examples in enumerate(rows):
        start = 0
        for example in examples:
            end = start + len(example["input_ids"])
            ids[row, start:end] = example["input_ids"]
            positions[row, start:end] = np.arange(end - start)
            # Without the first label, which would be predicted from the document before.
            labels[row, start + 1 : end] = example["labels"][1:]
            start = end
    return {"input_ids": ids, "position_ids": positions, "labels": labels}
