"""What turning a row into examples involves for every model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmodels.data.dialects import standardized
from jaxmodels.data.image_columns import with_images_in_place
from jaxmodels.data.row_formats import Row, describe, form_of, refuse_unused_keys
from jaxmodels.errors import JaxModelsError, require_utf8
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.modeling.decoder import context_length
from jaxmodels.modeling.tasks import task_of
from jaxmodels.text.tokenizing import plain_backend

Example = dict[str, Any]  # one row of a batch, unpadded, with any `images` for `pixel_values`
_USUAL_LENGTH = 1024


class ExampleMaker:
    """A subclass has a method for each form of row that its models' tasks learn from."""

    def __init__(self, model: Any, tokenizer: Any, max_length: int | None) -> None:
        self.forms, limit = task_of(model).row_forms, context_length(model)
        if max_length is not None and max_length > limit:
            raise JaxModelsError(f"max_length is {max_length}, but the model takes {limit}.")
        self.config, self.tokenizer, self.backend = (
            model.config,
            tokenizer,
            plain_backend(tokenizer),
        )
        self.length = max_length or limit  # the most tokens that an example may have
        self.window = max_length or usual_length(model)  # for a text that becomes several examples
        self.image_placeholder = getattr(model, "image_placeholder", None)
        self.was_cut = False  # whether the last row was too long

    def encode(self, row: Any) -> list[Example]:
        given = row.items() if isinstance(row, Mapping) else ()
        row = {key: value for key, value in given if value is not None}
        if "chat" in self.forms:
            row = standardized(row, has_template=bool(self.tokenizer.chat_template))
        if self.image_placeholder is not None:
            row = with_images_in_place(row, self.image_placeholder)
        form = form_of(row, tokenized="tokenized" in self.forms)
        if form is None or form not in self.forms:
            raise JaxModelsError(
                f"has {[*row]!r:.200}, but this model learns from {describe(self.forms)}"
            )
        refuse_unused_keys(form, row)
        self.was_cut = False
        examples = list(getattr(self, f"_{form}")(row))
        for example in examples:
            example |= {k: np.array(v, np.int32) for k, v in example.items() if isinstance(v, list)}
            check_token_ids("It", example["input_ids"], self.config.vocab_size)
        return examples


def usual_length(model: Model) -> int:
    """Of a packed row, and of the pieces into which a long text is divided."""
    return min(context_length(model), int(model.training_defaults.get("max_length", _USUAL_LENGTH)))


def text_of(row: Row, key: str) -> str:
    if not isinstance(text := row[key], str) or not text.strip():
        raise JaxModelsError(f"needs a text for {key!r}, not {text!r:.40}")
    require_utf8("It", text)
    return text
