"""Turning a row into examples: what that involves for every model.

An `ExampleMaker` has one method for each row format that it takes. A method that finds a fault
raises a `JaxModelsError` such as "has no answer", before which `encode_rows` puts the row's name.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np
from tokenizers import Encoding

from jaxmodels.data.other_columns import numeric_cells
from jaxmodels.data.row_formats import Row, describe, format_of, refuse_unused_keys
from jaxmodels.errors import JaxModelsError, Json, require_utf8
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import context_length
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.modeling.tasks import predicts_next_token, task_of
from jaxmodels.text.tokenizing import plain_backend

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# One row of a batch, unpadded: arrays by the batch's names, and any other objects, like `images`.
Example = dict[str, Any]
RowMethod = Callable[[Row], Iterable[Example]]

_DEFAULT_WINDOW = 1024


class ExampleMaker:
    """Tokenizes rows for one model, which may be abstract.

    Attributes:
        max_length: To cut examples to, if the user asked for that.
        length: The most tokens that an example may have.
        window: The length of a packed row, and of the pieces into which a long text is divided.
        now: The date that a chat template writes. By default, today.
        was_cut: Whether the last row was too long.
        turn_ends: The tokens that have ended a text or an assistant's turn in the rows so far.
        hands_on_columns: Whether a row's other numbers go into its examples, as their `cells`.
        honoured_keys: Those that it reads, though their row format would refuse them.
    """

    honoured_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> None:
        limit = context_length(model)
        if max_length is not None and max_length > limit:
            raise JaxModelsError(f"max_length is {max_length}, but the model takes {limit}.")
        self.model = model
        self.config = model.config
        self.tokenizer = tokenizer
        self.backend = plain_backend(tokenizer)
        self.max_length = max_length
        self.length = max_length or limit
        self.window = max_length or default_window(model)
        self.now = now
        self.was_cut = False
        self.turn_ends: set[int] = set()
        self.hands_on_columns = False

    @cached_property
    def formats(self) -> list[str]:
        """The row formats that it takes. By default, those that the model's head learns from."""
        return list(task_of(self.model).row_formats)

    def encode(self, row: Json) -> list[Example]:
        """The examples in one row, or an error that says what is wrong with it."""
        entries = row.items() if isinstance(row, Mapping) else ()
        row = self._standardized({key: value for key, value in entries if value is not None})
        row_format = self._format_of(row)
        if row_format is None or row_format not in self.formats:
            self._refuse_format(row, row_format)
        cells = {}
        if self.hands_on_columns:
            cells = numeric_cells(row, row_format, [*self.model.input_names, *self.honoured_keys])
        refuse_unused_keys(row_format, row, honoured=[*self.honoured_keys, *cells])

        self.was_cut = False
        examples = [_with_arrays(example) for example in self._row_methods()[row_format](row)]
        for example in examples:
            for name in example.keys() & {"input_ids", "decoder_input_ids"}:
                check_token_ids("It", example[name], self.config.vocab_size)
            if self.hands_on_columns:
                example["cells"] = cells
        return examples

    def _format_of(self, row: Row) -> str | None:
        row_format = format_of(row, tokenized="tokenized" in self.formats)
        may_be_handed_on = self.hands_on_columns and predicts_next_token(self.model)
        if row_format == "label" and may_be_handed_on and "label" in numeric_cells(row, "text", ()):
            return "text"
        return row_format

    def _row_methods(self) -> Mapping[str, RowMethod]:
        """The method for each row format. An example that one yields may hold lists of ints."""
        raise NotImplementedError

    def _standardized(self, row: Row) -> Row:
        """The row in one of our formats, if it is in a dialect that this maker understands."""
        return row

    def _refuse_format(self, row: Row, row_format: str | None) -> NoReturn:
        message = f"has {list(row)!r:.200}, but this model learns from {describe(self.formats)}"
        if row_format is None and "prompt" in row and predicts_next_token(self.model):
            message += ". A prompt alone needs rewards (--reward)"
        raise JaxModelsError(message)

    def _encode_to_fit(self, text: str | list[str], pair: str | None = None) -> Encoding:
        """A text, a pair or a list of words, cut to `length` by the tokenizer if it must be."""
        is_pretokenized = isinstance(text, list)
        encoding = self.backend.encode(text, pair, is_pretokenized)
        if len(encoding) > self.length:
            self.was_cut = True
            self.backend.enable_truncation(self.length)
            encoding = self.backend.encode(text, pair, is_pretokenized)
            self.backend.no_truncation()
        return encoding


def default_window(model: Model) -> int:
    """`ExampleMaker.window`, where there is no `max_length`."""
    window = int(model.training_defaults.get("max_length", _DEFAULT_WINDOW))
    return min(window, context_length(model))


def text_of(row: Row, key: str) -> str:
    text = row[key]
    if not isinstance(text, str) or not text.strip():
        raise JaxModelsError(f"needs a text for {key!r}, not {text!r:.40}")
    require_utf8("It", text)
    return text


def arrays_of(example: Example) -> Example:
    """Without its other objects."""
    return {name: x for name, x in example.items() if isinstance(x, np.ndarray | np.generic)}


def _with_arrays(example: Example) -> Example:
    return {
        name: np.array(value, np.int32) if isinstance(value, list) else value
        for name, value in example.items()
    }
