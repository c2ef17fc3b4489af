"""Examples for reinforcement learning: only a `prompt`, since the model writes the rest."""

from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from jaxmodels.data.causal import CausalExamples
from jaxmodels.data.examples import Example, RowMethod, text_of
from jaxmodels.data.row_formats import Row
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.modeling.base import Model
from jaxmodels.text.conversation import Conversation
from jaxmodels.text.replies.parsing import require_readable_calls

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PromptExamples(CausalExamples):
    """Makes a prompt's `input_ids`, and keeps its `row`, whose other columns the rewards get.

    `chat_options` may have `tools` and `chat_template_kwargs`, as generation takes them.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        now: datetime | None,
        chat_options: Mapping[str, Json],
    ) -> None:
        super().__init__(model, tokenizer, None, now)
        self._chat_options = chat_options

    @cached_property
    def formats(self) -> list[str]:
        return ["prompt"]

    def _row_methods(self) -> Mapping[str, RowMethod]:
        return {"prompt": self._prompt}

    def _standardized(self, row: Row) -> Row:
        return row

    def _format_of(self, row: Row) -> str | None:
        return "prompt" if "prompt" in row else None  # whatever its other columns look like

    def _refuse_format(self, row: Row, row_format: str | None) -> NoReturn:
        raise JaxModelsError(
            f"has {list(row)!r:.200}, but learning from rewards needs a prompt. "
            "For another name, pass for example --column prompt=question"
        )

    @cached_property
    def _possible_ends(self) -> set[int]:
        return set()  # the model learns only the ends that it already stops at

    def _prompt(self, row: Row) -> list[Example]:
        if isinstance(row["prompt"], list):
            ids = self._chat_ids(row["prompt"])
        elif self._chat_options:
            raise JaxModelsError(
                f"has a plain text as its prompt, to which {' and '.join(self._chat_options)} "
                "can't apply. Make it a list of messages"
            )
        else:
            ids = self._encode(text_of(row, "prompt"))
        self._refuse_placeholders(ids)
        if len(ids) >= self.length:
            raise JaxModelsError(
                f"has a prompt of {len(ids)} tokens, and the model takes {self.length} with the "
                "answer. Shorten it"
            )
        return [{"input_ids": ids, "row": dict(row)}]

    def _chat_ids(self, messages: Json) -> list[int]:
        tools, variables = map(self._chat_options.get, ("tools", "chat_template_kwargs"))
        conversation = Conversation.parse(messages, tools, variables)
        if conversation.messages[-1]["role"] == "assistant":
            raise JaxModelsError(
                "has a prompt that ends in the assistant's answer. The model writes that, so "
                "leave it out"
            )
        prompt = self._chats.prompt(conversation, now=self.now)
        require_readable_calls(self.tokenizer, prompt)
        return prompt.ids
