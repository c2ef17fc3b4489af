"""Examples for the heads that don't generate: masked tokens, classes, tags and answer spans."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Encoding

from jaxmodels.data.examples import Example, ExampleMaker, RowMethod, text_of
from jaxmodels.data.labels import IGNORED_LABEL, as_number, label_name, refuse_ambiguous_number
from jaxmodels.data.row_formats import Row
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.base import Model
from jaxmodels.text.windows import question_windows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NO_ANSWER = (-1, -1)


class EncoderExamples(ExampleMaker):
    """Makes the inputs and labels that transformers' class for the same head takes."""

    def __init__(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> None:
        super().__init__(model, tokenizer, max_length, now)
        if not self.formats:
            raise JaxModelsError(
                f"A {type(model).__name__} trains only in your own loop, with jm.train_step. "
                'For masked tokens alone, load it with architecture="ForMaskedLM".'
            )
        if "text" in self.formats and tokenizer.mask_token_id is None:
            raise JaxModelsError("The tokenizer has no mask token to hide words with.")

    def _row_methods(self) -> Mapping[str, RowMethod]:
        return {
            "text": self._text,
            "label": self._label,
            "tags": self._tags,
            "answer": self._answer,
            "squad": self._squad,
        }

    def _text(self, row: Row) -> Iterator[Example]:
        """Which of the `maskable` tokens are masked is drawn anew for each batch."""
        encoding = self._encode_to_fit(text_of(row, "text"))
        if all(encoding.special_tokens_mask):
            raise JaxModelsError("has a text with no tokens in it")
        maskable = [1 - is_special for is_special in encoding.special_tokens_mask]
        yield self._inputs(encoding.ids, encoding.type_ids) | {"maskable": maskable}

    def _label(self, row: Row) -> Iterator[Example]:
        pair = text_of(row, "text_pair") if "text_pair" in row else None
        encoding = self._encode_to_fit(text_of(row, "text"), pair)
        inputs = self._inputs(encoding.ids, encoding.type_ids)
        if len(self.config.labels) > 1:
            yield inputs | {"labels": np.int32(self._class_index(row["label"]))}
        else:
            yield inputs | {"labels": np.float32(_score(row["label"]))}

    def _tags(self, row: Row) -> Iterator[Example]:
        """A word's tag goes on its first token."""
        words = _as_list(row["tokens"])
        tags = _as_list(row["tags"])
        if not words or len(words) != len(tags):
            raise JaxModelsError("needs a list of tokens, and a tag for each")
        words = [text_of({"token": word}, "token") for word in words]
        # With the spaces that they have in a text, since byte-level BPE makes those part of a word.
        encoding = self._encode_to_fit([words[0], *(f" {word}" for word in words[1:])])
        classes = [self._class_index(tag) for tag in tags]

        labels = []
        previous_word = None
        for word in encoding.word_ids:
            labels.append(IGNORED if word is None or word == previous_word else classes[word])
            previous_word = word
        yield self._inputs(encoding.ids, encoding.type_ids) | {"labels": labels}

    def _answer(self, row: Row) -> Iterator[Example]:
        """An example for each window. In one without the whole answer, both ends are token 0."""
        context = text_of(row, "context")
        encoding = self.backend.encode(text_of(row, "question"), context)
        first_token, last_token = _answer_tokens(row, context, encoding)
        for window in question_windows("It", encoding, self.window, None):
            first = first_token - window.skipped
            last = last_token - window.skipped
            if first < window.context.start or last >= window.context.stop:
                first = last = 0
            span = {"start_positions": np.int32(first), "end_positions": np.int32(last)}
            yield self._inputs(window.ids, window.type_ids) | span

    def _squad(self, row: Row) -> Iterator[Example]:
        """The first of the row's answers is learned."""
        answers = row["answers"]
        if not isinstance(answers, Mapping) or not isinstance(answers.get("text"), list):
            raise JaxModelsError('needs answers like {"text": [...], "answer_start": [...]}')
        answer = answers["text"][0] if answers["text"] else ""
        starts = answers.get("answer_start")
        start = starts[0] if isinstance(starts, list) and starts else None
        return self._answer({**row, "answer": answer, "answer_start": start})

    def _inputs(self, ids: list[int], type_ids: list[int]) -> Example:
        if "token_type_ids" not in self.model.input_names:
            return {"input_ids": ids}
        # A tokenizer may number a pair's texts even though its model has one type, or none.
        if self.config.type_vocab_size <= 1:
            type_ids = [0] * len(ids)
        return {"input_ids": ids, "token_type_ids": type_ids}

    def _class_index(self, label: Json) -> int:
        name = label_name(label)
        names = self.config.labels
        if name == IGNORED_LABEL:
            return IGNORED
        if name in names:
            return names.index(name)
        are_named_by_numbers = as_number(names[0]) is not None
        if name.isdecimal() and int(name) < len(names) and not are_named_by_numbers:
            return int(name)
        raise JaxModelsError(f"has the label {name!r}, but the model's are {', '.join(names):.200}")


def _score(label: Json) -> float:
    number = as_number(label)
    if number is None:
        raise JaxModelsError(f"needs a number as its label, not {label!r:.40}")
    refuse_ambiguous_number(label)
    return number


def _as_list(value: Json) -> list[Json]:
    if isinstance(value, str):
        return value.split()
    return value if isinstance(value, list) else []


def _answer_tokens(row: Row, context: str, encoding: Encoding) -> tuple[int, int]:
    """The indices of the answer's first and last token, in the encoding of question and context."""
    if row["answer"] == "":
        return _NO_ANSWER
    answer = label_name(row["answer"])
    stated_start = row.get("answer_start")
    start = context.find(answer) if stated_start in (None, "") else as_number(stated_start)
    if start is None or start < 0 or not context.startswith(answer, int(start)):
        raise JaxModelsError(
            f"has an answer, {answer!r:.40}, that isn't at its place in the context"
        )
    end = start + len(answer)

    tokens = enumerate(zip(encoding.sequence_ids, encoding.offsets, strict=True))
    overlapping = [
        index
        for index, (sequence, (token_start, token_end)) in tokens
        if sequence == 1 and token_start < end and token_end > start
    ]
    return (overlapping[0], overlapping[-1]) if overlapping else _NO_ANSWER
