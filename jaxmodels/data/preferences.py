"""Examples from rows that prefer one answer, `chosen`, to another, `rejected`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain

from jaxmodels.data.causal import CausalExamples
from jaxmodels.data.examples import Example, RowMethod, text_of
from jaxmodels.data.row_formats import Row
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.modeling.vision import chats_with_images
from jaxmodels.text.conversation import Conversation, Message


class PreferenceExamples(CausalExamples):
    """Makes `input_ids` and `labels` for the chosen answer, and again with the prefix `rejected_`.

    Without a `prompt`, what the two answers both start with is the prompt.
    """

    @cached_property
    def formats(self) -> list[str]:
        return ["preference"]

    def _row_methods(self) -> Mapping[str, RowMethod]:
        return {"preference": self._preference}

    def _preference(self, row: Row) -> list[Example]:
        answers = [row["chosen"], row["rejected"]]
        if all(isinstance(answer, list) for answer in answers):
            chosen, rejected = self._two_chats(row)
        elif all(isinstance(answer, str) for answer in answers):
            chosen, rejected = self._two_texts(row)
        else:
            raise JaxModelsError("needs two texts, or two lists of messages, to choose between")
        if chosen == rejected:
            raise JaxModelsError(
                f"has the same chosen and rejected in its first {self.length} tokens, "
                "so there is nothing to prefer"
            )
        return [chosen | {f"rejected_{name}": value for name, value in rejected.items()}]

    def _two_texts(self, row: Row) -> list[Example]:
        texts = [text_of(row, "chosen"), text_of(row, "rejected")]
        if row.get("prompt"):
            return [self._continuation(text_of(row, "prompt"), text) for text in texts]

        sequences = [self._with_eos(self._encode(text)) for text in texts]
        prompt = texts[0][: _common_prefix_length(texts)].removesuffix(" ")
        start = min(
            _common_prefix_length([self._encode(prompt), *sequences]),
            min(map(len, sequences)) - 1,  # so that each has something to learn
        )
        return [self._example(ids, range(start, len(ids))) for ids in sequences]

    def _two_chats(self, row: Row) -> list[Example]:
        chats = [self._text_messages(row["chosen"]), self._text_messages(row["rejected"])]
        prompt = self._text_messages(row["prompt"]) if row.get("prompt") else []
        repeats_prompt = _common_prefix_length([prompt, *chats]) == len(prompt)
        if not repeats_prompt:
            chats = [prompt + messages for messages in chats]
        if prompt:
            first_learned = len(prompt)
        else:
            first_learned = min(_common_prefix_length(chats), min(map(len, chats)) - 1)
        return [self._chat_example(row, messages, first_learned) for messages in chats]

    def _text_messages(self, messages: Json) -> list[Message]:
        conversation = Conversation.parse(messages, with_images=chats_with_images(self.model))
        if conversation.images:
            raise JaxModelsError("has an image, and preferences can hold only text")
        self._chats.require_known_roles(conversation)
        return conversation.messages

    def _chat_example(self, row: Row, messages: list[Message], first_learned: int) -> Example:
        roles = [message["role"] for message in messages[first_learned:]]
        if not roles or roles[0] != "assistant" or roles[-1] != "assistant":
            raise JaxModelsError(
                "needs a chosen and a rejected that share their prompt, and then start and "
                'end with the role "assistant"'
            )
        transcript, *others = self._transcripts(row, messages, first_learned)
        if others:
            raise JaxModelsError(
                "compares several turns that don't fit in one sequence, since the chat "
                "template rewrites earlier ones. Compare one turn in each row"
            )
        # As in trl, what the template writes after the last turn's end counts too.
        ending = range(transcript.turns[-1].stop, len(transcript.ids))
        return self._example(transcript.ids, set(chain(*transcript.turns, ending)))


def _common_prefix_length(sequences: Sequence[Sequence[object]]) -> int:
    for index, items in enumerate(zip(*sequences, strict=False)):
        if any(item != items[0] for item in items):
            return index
    return min(map(len, sequences))
