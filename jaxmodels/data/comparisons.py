"""Examples for a reward model: two whole texts, of which `chosen` should score higher."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from jaxmodels.data.dialects import standardized
from jaxmodels.data.examples import Example, ExampleMaker, RowMethod, text_of
from jaxmodels.data.labels import as_number, refuse_ambiguous_number
from jaxmodels.data.row_formats import Row, is_empty
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.text.chat import ChatEncoder
from jaxmodels.text.conversation import Conversation


class ComparisonExamples(ExampleMaker):
    """Makes `input_ids`, `rejected_input_ids`, and the `margin` by which their scores differ."""

    honoured_keys = ("margin",)

    @cached_property
    def formats(self) -> list[str]:
        return ["preference"]

    def _row_methods(self) -> Mapping[str, RowMethod]:
        return {"preference": self._preference}

    def _standardized(self, row: Row) -> Row:
        return standardized(row, has_template=bool(self.tokenizer.chat_template))

    def _preference(self, row: Row) -> list[Example]:
        answers = [row["chosen"], row["rejected"]]
        if all(isinstance(answer, list) for answer in answers):
            chosen, rejected = (self._chat(row, answer) for answer in answers)
        elif all(isinstance(answer, str) for answer in answers):
            chosen, rejected = (self._text(row, key) for key in ("chosen", "rejected"))
        else:
            raise JaxModelsError("needs two texts, or two lists of messages, to choose between")
        if chosen == rejected:
            raise JaxModelsError(
                f"has the same chosen and rejected in its first {self.length} tokens, "
                "so there is nothing to prefer"
            )
        check_token_ids("It", np.array(rejected), self.config.vocab_size)
        return [{"input_ids": chosen, "rejected_input_ids": rejected, "margin": _margin(row)}]

    def _text(self, row: Row, key: str) -> list[int]:
        """As in trl, the prompt and the answer are one text, which ends in EOS."""
        text = (text_of(row, "prompt") if row.get("prompt") else "") + text_of(row, key)
        eos = self.tokenizer.eos_token or ""
        return self._encode_to_fit(text.removesuffix(eos) + eos).ids

    def _chat(self, row: Row, answer: list[Json]) -> list[int]:
        prompt = row.get("prompt") or []
        messages = answer if answer[: len(prompt)] == prompt else prompt + answer
        conversation = Conversation.parse(
            messages, row.get("tools"), row.get("chat_template_kwargs")
        )
        ids = self._chats.whole(conversation, self.now)
        self.was_cut |= len(ids) > self.length
        return ids[: self.length]

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.backend)


def _margin(row: Row) -> np.float32:
    margin = 0 if is_empty(row.get("margin")) else as_number(row["margin"])
    if margin is None:
        raise JaxModelsError(f"needs a number as its margin, not {row['margin']!r:.40}")
    refuse_ambiguous_number(row.get("margin"))
    return np.float32(margin)
