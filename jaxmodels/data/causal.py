"""Examples for language models: a row's tokens, with labels on those that are learned."""

from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, chain
from typing import NoReturn, cast

import numpy as np

from jaxmodels.data.dialects import standardized
from jaxmodels.data.examples import Example, ExampleMaker, RowMethod, text_of
from jaxmodels.data.image_columns import texts_around_image, with_images_in_messages
from jaxmodels.data.row_formats import Row
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.modeling.tasks import task_of
from jaxmodels.modeling.vision import (
    CAPTION_REQUEST,
    VisionLanguageModel,
    chats_with_images,
    expand_images,
    ids_around_image,
    image_message,
    text_start,
    with_image_margins,
)
from jaxmodels.text.chat import ChatEncoder, Transcript
from jaxmodels.text.conversation import Conversation, Message
from jaxmodels.text.tokenizing import encode_after, opening_ids, with_opening


class _NothingToLearnError(JaxModelsError):
    """All of an example's labels are past its `max_length`."""


class CausalExamples(ExampleMaker):
    """Makes `input_ids`, and `labels` that line up with them, as in transformers."""

    def encode(self, row: Json) -> list[Example]:
        examples = super().encode(row)
        # A row of ids doesn't say where its turns end, so look for the tokens that might end one.
        for end in self._possible_ends - self.turn_ends:
            if any(end in example["labels"][1:] for example in examples):
                self.turn_ends.add(end)
        return examples

    def _row_methods(self) -> Mapping[str, RowMethod]:
        return {
            "text": self._text,
            "label": self._label,
            "completion": self._completion,
            "chat": self._chat,
            "tokenized": self._tokenized,
            "caption": self._caption,
        }

    def _standardized(self, row: Row) -> Row:
        if self._model_takes_chats:
            row = standardized(row, has_template=bool(self.tokenizer.chat_template))
        if self._image_placeholder is not None:
            row = with_images_in_messages(row, self._image_placeholder)
        return row

    def _refuse_format(self, row: Row, row_format: str | None) -> NoReturn:
        is_mixed = row_format is not None and "preference" in (row_format, *self.formats)
        if is_mixed and self._model_takes_chats:
            raise JaxModelsError(
                "is of another kind than the first rows. Rows with chosen and rejected "
                "can't be mixed with others"
            )
        super()._refuse_format(row, row_format)

    # The row formats.

    def _text(self, row: Row) -> Iterator[Example]:
        """A long text becomes several examples, which overlap by the token that isn't predicted."""
        ids = self._with_eos(self._encode(text_of(row, "text")))
        for start in range(0, len(ids) - 1, self.window - 1):
            yield self._example(ids[start : start + self.window], learned=range(self.window))

    def _label(self, row: Row) -> NoReturn:
        raise JaxModelsError(
            "has a label, which a language model can't learn. Train a sequence classifier, or to "
            "learn the texts alone, leave it out (--drop-column label)"
        )

    def _completion(self, row: Row) -> list[Example]:
        prompt, completion = row["prompt"], row["completion"]
        if isinstance(prompt, list) and isinstance(completion, list):
            return self._chat({**row, "messages": prompt + completion}, first_learned=len(prompt))
        return [self._continuation(text_of(row, "prompt"), text_of(row, "completion"))]

    def _chat(self, row: Row, first_learned: int = 0) -> list[Example]:
        """A transcript whose turns all start past `length` is left out, unless all are so."""
        examples = []
        refusals = []
        for transcript in self._transcripts(row, row["messages"], first_learned):
            learned = set(chain(*transcript.turns))
            try:
                examples.append(self._example(transcript.ids, learned, transcript.images))
            except _NothingToLearnError as error:
                refusals.append(error)
        if not examples:
            raise refusals[0]
        return examples

    def _tokenized(self, row: Row) -> list[Example]:
        """Any padding is taken off."""
        ids = _integers(row, "input_ids")
        labels = _integers(row, "labels") if "labels" in row else ids
        mask = _integers(row, "attention_mask") if "attention_mask" in row else np.ones_like(ids)
        if not len(ids) == len(labels) == len(mask):
            raise JaxModelsError("needs input_ids, labels and attention_mask of one length")
        if not np.isin(mask, (0, 1)).all():
            raise JaxModelsError("needs only 0 and 1 in its attention_mask")
        ids = ids[mask == 1]
        labels = labels[mask == 1]
        check_token_ids("It", ids, self.config.vocab_size)
        check_token_ids("Its labels", labels[labels != IGNORED], self.config.vocab_size)
        self._refuse_placeholders(ids.tolist())
        return [self._cut(ids.tolist(), labels.tolist())]

    def _caption(self, row: Row) -> list[Example]:
        """The caption follows the same prompt that the command `caption` gives."""
        prompt = text_of(row, "prompt") if row.get("prompt") else ""
        caption = text_of(row, "caption")
        text_before, text_after = texts_around_image(prompt, self._image_placeholder)
        if chats_with_images(self.model) and self.tokenizer.chat_template:
            question = image_message([row["image"]], text_after if prompt else CAPTION_REQUEST)
            question["content"].insert(0, {"type": "text", "text": text_before})
            answer = {"role": "assistant", "content": caption.strip()}
            return self._chat({"messages": [question, answer]})
        before, after = ids_around_image(self._vision_model, self.tokenizer, row["image"])
        prompt_ids = [
            *text_start(self._vision_model, self.tokenizer),
            *self._encode_without_opening(text_before),
            *before,
            self.config.image_token_id,
            *after,
            *self._encode_without_opening(text_after),
        ]
        ids = self._with_eos(prompt_ids + self._encode_without_opening(caption))
        return [self._example(ids, range(len(prompt_ids), len(ids)), [row["image"]])]

    # From texts and messages to ids.

    def _transcripts(self, row: Row, messages: Json, first_learned: int) -> list[Transcript]:
        """The chat as ids, in which the answers from message `first_learned` on are learned."""
        conversation = Conversation.parse(
            messages,
            row.get("tools"),
            row.get("chat_template_kwargs"),
            with_images=chats_with_images(self.model),
        )
        conversation = with_image_margins(self.model, self.tokenizer, conversation)
        self._chats.require_known_roles(conversation)
        answers = _learned_answers(conversation.messages, first_learned)
        transcripts = self._chats.transcripts(conversation, answers, self.now)
        for transcript in transcripts:
            self.turn_ends.update(transcript.ids[turn[-1]] for turn in transcript.turns)
        return transcripts

    def _continuation(self, prompt: str, completion: str) -> Example:
        prompt_ids = self._encode(prompt)
        completion_ids, _ = encode_after(self._encode_without_opening, prompt, completion)
        ids = self._with_eos(prompt_ids + completion_ids)
        return self._example(ids, learned=range(len(prompt_ids), len(ids)))

    def _encode(self, text: str) -> list[int]:
        return with_opening(self._encode_without_opening(text), self._opening_ids)

    def _encode_without_opening(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def _with_eos(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        if eos is None:
            raise JaxModelsError("can't be ended, since the tokenizer has no EOS token")
        return ids if ids[-1:] == [eos] else [*ids, eos]

    # From ids to an example.

    def _example(
        self, ids: list[int], learned: Container[int], images: Sequence[object] = ()
    ) -> Example:
        """`learned` holds positions in `ids`, which have one placeholder for each of `images`."""
        labels = [token if index in learned else IGNORED for index, token in enumerate(ids)]
        if images:
            return self._with_images(ids, labels, images)
        self._refuse_placeholders(ids)
        return self._cut(ids, labels)

    def _with_images(self, ids: list[int], labels: list[int], images: Sequence[object]) -> Example:
        """Expand each placeholder to its image's tokens. A row is never cut within an image."""
        self._refuse_placeholders(set(ids) - {self.config.image_token_id})  # which is counted next
        # For each id, the ids that it becomes.
        expansions = expand_images(self._vision_model, self.tokenizer, ids, images)
        kept = bisect_right(list(accumulate(map(len, expansions))), self.length)
        self.was_cut |= kept < len(expansions)

        expanded_ids: list[int] = []
        expanded_labels: list[int] = []
        for expansion, label in zip(expansions[:kept], labels, strict=False):
            expanded_ids += expansion
            expanded_labels += [label] * len(expansion)
        example = self._cut(expanded_ids, expanded_labels)
        if kept_images := ids[:kept].count(self.config.image_token_id):
            example["images"] = tuple(images[:kept_images])
        return example

    def _refuse_placeholders(self, ids: Iterable[int]) -> None:
        """The model would take such a token for an image, a video or a sound that isn't there."""
        if self._image_placeholder is None:
            return
        present = set(ids)
        if present & self._vision_model.placeholder_ids:
            raise JaxModelsError(f"has the token {self._image_placeholder}, but no image for it")
        for id, medium in self._vision_model.other_media_ids.items():
            if id in present:
                raise JaxModelsError(
                    f"has the token that marks {medium} (id {id}), which isn't supported. Remove it"
                )

    def _cut(self, ids: list[int], labels: list[int]) -> Example:
        self.was_cut |= len(ids) > self.length
        if set(labels[1 : self.length]) <= {IGNORED}:  # nothing predicts the first token
            raise _NothingToLearnError(
                f"has nothing to learn in its first {self.length} tokens: raise max_length"
            )
        return {"input_ids": ids[: self.length], "labels": labels[: self.length]}

    # What is known of the model and the tokenizer.

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.backend)

    @cached_property
    def _opening_ids(self) -> list[int]:
        return opening_ids(self.tokenizer)

    @cached_property
    def _possible_ends(self) -> set[int]:
        ends = [self.tokenizer.eos_token_id]
        with suppress(JaxModelsError):  # there may be no chat template
            ends += self._chats.format().end_ids
        return {end for end in ends if end is not None}

    @property
    def _model_takes_chats(self) -> bool:
        return "chat" in task_of(self.model).row_formats

    @property
    def _vision_model(self) -> VisionLanguageModel:
        """Rows with images have been refused for any other model."""
        return cast(VisionLanguageModel, self.model)

    @property
    def _image_placeholder(self) -> str | None:
        return getattr(self.model, "image_placeholder", None)


def _learned_answers(messages: Sequence[Message], first_learned: int) -> list[int]:
    """The indices of the assistant's messages from `first_learned` on, but those of weight 0."""
    # Nothing prompts a first message, so a greeting there is only context.
    first_learned = max(first_learned, 1)
    answers = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index >= first_learned:
            if message.get("weight", 1):
                answers.append(index)
        elif message.get("weight"):
            raise JaxModelsError(
                f"gives a weight to message {index + 1}, but only the assistant's answers "
                "are learned. Remove that weight"
            )
    if not answers:
        raise JaxModelsError(
            'has no answer to learn: no message after the prompt has the role "assistant" '
            "and a weight other than 0"
        )
    return answers


def _integers(row: Row, key: str) -> np.ndarray:
    with suppress(ValueError):  # as for lists of uneven length
        values = np.asarray(row[key])
        if values.ndim == 1 and values.dtype.kind in "iub":
            return values.astype(np.int64)
    raise JaxModelsError(f"needs a list of whole numbers for {key!r}, not {row[key]!r:.40}")
