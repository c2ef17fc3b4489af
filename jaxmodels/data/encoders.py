"""Examples for an encoder's heads."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxmodels.data.examples import Example, ExampleMaker, Row, text_of
from jaxmodels.data.row_formats import (
    IGNORED_LABEL,
    as_number,
    label_name,
    refuse_ambiguous_number,
)
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.text.windows import question_windows


class EncoderExamples(ExampleMaker):
    def __init__(self, model: Any, tokenizer: Any, max_length: int | None) -> None:
        super().__init__(model, tokenizer, max_length)
        self.takes_types = "token_type_ids" in model.input_names
        if not self.forms:
            raise JaxModelsError(
                f"A {type(model).__name__} trains only in your own loop, with jm.train_step. "
                'For masked tokens alone, load it with architecture="ForMaskedLM".'
            )
        if "text" in self.forms and tokenizer.mask_token_id is None:
            raise JaxModelsError("The tokenizer has no mask token to hide words with.")

    def _text(self, row: Row) -> Iterator[Example]:
        """Which tokens are masked is drawn anew for each batch."""
        encoding = self._fitted(text_of(row, "text"))
        if all(encoding.special_tokens_mask):
            raise JaxModelsError("has a text with no tokens in it")
        maskable = [1 - each for each in encoding.special_tokens_mask]
        yield self._inputs(encoding) | {"maskable": maskable}

    def _label(self, row: Row) -> Iterator[Example]:
        pair = text_of(row, "text_pair") if row.get("text_pair") is not None else None
        encoding = self._fitted(text_of(row, "text"), pair)
        if len(self.config.labels) > 1:
            yield self._inputs(encoding) | {"labels": np.int32(self._class(row["label"]))}
        elif (number := as_number(row["label"])) is not None:
            refuse_ambiguous_number(row["label"])
            yield self._inputs(encoding) | {"labels": np.float32(number)}
        else:
            raise JaxModelsError(f"needs a number as its label, not {row['label']!r:.40}")

    def _tags(self, row: Row) -> Iterator[Example]:
        """A word's tag goes on its first token."""
        words, tags = (v.split() if isinstance(v, str) else v for v in (row["tokens"], row["tags"]))
        if not (isinstance(words, list) and isinstance(tags, list) and 0 < len(words) == len(tags)):
            raise JaxModelsError("needs a list of tokens, and a tag for each")
        first, *rest = (text_of({"token": word}, "token") for word in words)
        # With the spaces that they have in a text, since byte-level BPE makes those part of a word.
        words = [first, *(f" {word}" for word in rest)]
        encoding, classes = self._fitted(words, is_pretokenized=True), list(map(self._class, tags))
        pairs = zip(encoding.word_ids, [None, *encoding.word_ids], strict=False)
        labels = [IGNORED if word in (None, last) else classes[word] for word, last in pairs]
        yield self._inputs(encoding) | {"labels": labels}

    def _answer(self, row: Row) -> Iterator[Example]:
        """In a window without the whole answer, both ends are the first token."""
        context, start = text_of(row, "context"), row.get("answer_start")
        encoding, span = self.backend.encode(text_of(row, "question"), context), (-1, -1)
        if row["answer"] != "":
            answer = label_name(row["answer"])
            start = context.find(answer) if start in (None, "") else as_number(start)
            if start is None or start < 0 or not context.startswith(answer, int(start)):
                raise JaxModelsError(
                    f"has an answer, {answer!r:.40}, that isn't at its place in the context"
                )
            inside = zip(encoding.offsets, encoding.sequence_ids, strict=True)
            held = [
                i
                for i, ((a, b), side) in enumerate(inside)
                if side == 1 and b > start and a < start + len(answer)
            ]
            span = (min(held, default=-1), max(held, default=-1))
        for window in question_windows("It", encoding, self.window, None):
            first, last = (index - window.skipped for index in span)
            is_held = window.context.start <= first and last < window.context.stop
            ends = {
                "start_positions": np.int32(first * is_held),
                "end_positions": np.int32(last * is_held),
            }
            yield self._inputs(window) | ends

    def _squad(self, row: Row) -> Iterator[Example]:
        answers = row["answers"]
        if not isinstance(answers, Mapping) or not isinstance(answers.get("text"), list):
            raise JaxModelsError('needs answers like {"text": [...], "answer_start": [...]}')
        starts = answers.get("answer_start")
        start = starts[0] if isinstance(starts, list) and starts else None
        return self._answer({**row, "answer": [*answers["text"], ""][0], "answer_start": start})

    def _inputs(self, encoding: Any) -> Example:
        if not self.takes_types:
            return {"input_ids": encoding.ids}
        # A tokenizer may number a pair's texts even though its model has one type, or none.
        types = encoding.type_ids if self.config.type_vocab_size > 1 else [0] * len(encoding.ids)
        return {"input_ids": encoding.ids, "token_type_ids": types}

    def _fitted(self, *texts: Any, **options: Any) -> Any:
        encoding = self.backend.encode(*texts, **options)
        if len(encoding) > self.length:
            self.was_cut = True
            self.backend.enable_truncation(self.length)
            encoding = self.backend.encode(*texts, **options)
            self.backend.no_truncation()
        return encoding

    def _class(self, value: Any) -> int:
        name, labels = label_name(value), self.config.labels
        if name == IGNORED_LABEL:
            return IGNORED
        if name in labels:
            return labels.index(name)
        if name.isdecimal() and int(name) < len(labels) and as_number(labels[0]) is None:
            return int(name)
        raise JaxModelsError(
            f"has the label {name!r}, but the model's are {', '.join(labels):.200}"
        )
