"""Examples for language models: which of a row's tokens are learned."""

from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np

from jaxmodels.data.examples import Example, ExampleMaker, Row, text_of
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.modeling.vision import (
    CAPTION_REQUEST,
    chats_with_images,
    expand_images,
    image_message,
    text_start,
)
from jaxmodels.text.chat import ChatEncoder, Transcript
from jaxmodels.text.conversation import Conversation
from jaxmodels.text.tokenizing import encode_after, opening_ids, with_opening


class _NothingToLearnError(JaxModelsError):
    """All of an example's labels are past its `max_length`."""


class CausalExamples(ExampleMaker):
    def __init__(self, model: Any, tokenizer: Any, max_length: int | None) -> None:
        super().__init__(model, tokenizer, max_length)
        self.model, self._opening = model, opening_ids(tokenizer)
        self.now: datetime | None = None  # the date that a chat template writes; by default today
        self.turn_ends: set[int] = set()  # the tokens that have ended an assistant's turn

    @cached_property
    def chats(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.backend)

    def _text(self, row: Row) -> Iterator[Example]:
        """A long text becomes several examples, which overlap by the token that isn't predicted."""
        ids = self._ended(self._encode(text_of(row, "text")))
        for start in range(0, len(ids) - 1, self.window - 1):
            yield self._example(ids[start : start + self.window], learned=range(self.window))

    def _label(self, row: Row) -> Iterator[Example]:
        raise JaxModelsError(
            "has a label, which a language model can't learn. Train a sequence classifier, or to "
            "learn the texts alone, leave it out (--drop-column label)"
        )

    def _completion(self, row: Row) -> Iterator[Example]:
        prompt, completion = row["prompt"], row["completion"]
        if isinstance(prompt, list) and isinstance(completion, list):
            yield from self._chat({**row, "messages": prompt + completion}, len(prompt))
        else:
            yield self._continuation(text_of(row, "prompt"), text_of(row, "completion"))

    def _chat(self, row: Row, first: int = 0) -> Iterator[Example]:
        """A transcript whose turns all start past the end is left out, unless each is like that."""
        examples, refusals = [], []
        for ids, turns, images in self._transcripts(row, row["messages"], first):
            try:
                examples.append(self._example(ids, {*chain(*turns)}, images))
            except _NothingToLearnError as error:
                refusals.append(error)
        if not examples:
            raise refusals[0]
        return iter(examples)

    def _tokenized(self, row: Row) -> Iterator[Example]:
        """Labels line up with the ids, as in transformers. Padding is taken off."""
        ids = _integers(row, "input_ids")
        labels, mask = (
            default if row.get(key) is None else _integers(row, key)
            for key, default in [("labels", ids), ("attention_mask", np.ones_like(ids))]
        )
        if not len(ids) == len(labels) == len(mask):
            raise JaxModelsError("needs input_ids, labels and attention_mask of one length")
        if not np.isin(mask, (0, 1)).all():
            raise JaxModelsError("needs only 0 and 1 in its attention_mask")
        ids, labels = ids[mask == 1], labels[mask == 1]
        check_token_ids("It", ids, self.config.vocab_size)
        check_token_ids("Its labels", labels[labels != IGNORED], self.config.vocab_size)
        self._refuse_image_token(ids)
        yield self._cut(ids.tolist(), labels.tolist())

    def _preference(self, row: Row) -> Iterator[Example]:
        """Without a prompt, what `chosen` and `rejected` both start with is the prompt."""
        sides = row["chosen"], row["rejected"]
        if all(isinstance(side, list) for side in sides):
            chosen, rejected = self._preferred_chats(row)
        elif not all(isinstance(side, str) for side in sides):
            raise JaxModelsError("needs two texts, or two lists of messages, to choose between")
        else:
            chosen, rejected = self._preferred_texts(row)
        if chosen == rejected:
            raise JaxModelsError(
                f"has the same chosen and rejected in its first {self.length} tokens, "
                "so there is nothing to prefer"
            )
        yield chosen | {f"rejected_{name}": value for name, value in rejected.items()}

    def _preferred_texts(self, row: Row) -> list[Example]:
        texts = [text_of(row, key) for key in ("chosen", "rejected")]
        if row.get("prompt"):
            return [self._continuation(text_of(row, "prompt"), text) for text in texts]
        sides = [self._ended(self._encode(text)) for text in texts]
        prompt_ids = self._encode(texts[0][: _shared_length(texts)].removesuffix(" "))
        start = min(_shared_length([prompt_ids, *sides]), *(len(ids) - 1 for ids in sides))
        return [self._example(ids, range(start, len(ids))) for ids in sides]

    def _preferred_chats(self, row: Row) -> list[Example]:
        def text_only(key: str) -> list[Any]:
            conversation = Conversation.parse(row[key], with_images=chats_with_images(self.model))
            if conversation.images:
                raise JaxModelsError("has an image, and preferences can hold only text")
            self.chats.require_known_roles(conversation)
            return conversation.messages

        sides = [text_only("chosen"), text_only("rejected")]
        prompt = text_only("prompt") if row.get("prompt") else []
        if _shared_length([prompt, *sides]) < len(prompt):  # some data sets repeat it in both
            sides = [prompt + side for side in sides]
        first = len(prompt) or min(_shared_length(sides), *(len(side) - 1 for side in sides))
        examples = []
        for messages in sides:
            roles = [message["role"] for message in messages[first:]]
            if roles[:1] + roles[-1:] != ["assistant", "assistant"]:
                raise JaxModelsError(
                    "needs a chosen and a rejected that share their prompt, and then start and "
                    'end with the role "assistant"'
                )
            (ids, turns, _), *more = self._transcripts(row, messages, first)
            if more:
                raise JaxModelsError(
                    "compares several turns that don't fit in one sequence, since the chat "
                    "template rewrites earlier ones. Compare one turn in each row"
                )
            # As in trl, what the template writes after the last turn's end counts too.
            examples.append(self._example(ids, {*chain(*turns), *range(turns[-1].stop, len(ids))}))
        return examples

    def _caption(self, row: Row) -> Iterator[Example]:
        """After the prompt that the command `caption` gives."""
        prompt = text_of(row, "prompt") if row.get("prompt") else ""
        caption = text_of(row, "caption")
        if chats_with_images(self.model) and self.tokenizer.chat_template:
            question = image_message([row["image"]], prompt or CAPTION_REQUEST)
            answer = {"role": "assistant", "content": caption.strip()}
            yield from self._chat({"messages": [question, answer]})
            return
        start = [*text_start(self.model, self.tokenizer), self.config.image_token_id]
        start += self._encode_part(prompt)
        ids = self._ended(start + self._encode_part(caption))
        yield self._example(ids, range(len(start), len(ids)), [row["image"]])

    def _transcripts(self, row: Row, messages: Any, first: int) -> list[Transcript]:
        """In which the answers from message `first` on are learned."""
        conversation = Conversation.parse(
            messages,
            row.get("tools"),
            row.get("chat_template_kwargs"),
            with_images=chats_with_images(self.model),
        )
        self.chats.require_known_roles(conversation)
        answers = []
        for index, message in enumerate(conversation.messages):
            # Nothing prompts a first message, so a greeting there is only context.
            is_answer = message["role"] == "assistant" and index >= max(first, 1)
            if message.get("weight") and not is_answer:
                raise JaxModelsError(
                    f"gives a weight to message {index + 1}, but only the assistant's answers "
                    "are learned. Remove that weight"
                )
            if is_answer and message.get("weight", 1):
                answers.append(index)
        if not answers:
            raise JaxModelsError(
                'has no answer to learn: no message after the prompt has the role "assistant" '
                "and a weight other than 0"
            )
        transcripts = self.chats.transcripts(conversation, answers, self.now)
        self.turn_ends.update(ids[turn[-1]] for ids, turns, _ in transcripts for turn in turns)
        return transcripts

    def _continuation(self, prompt: str, completion: str) -> Example:
        start = self._encode(prompt)
        rest, _ = encode_after(self._encode_part, prompt, completion)
        return self._example(ids := self._ended(start + rest), range(len(start), len(ids)))

    def _encode(self, text: str) -> list[int]:
        return with_opening(self._encode_part(text), self._opening)

    def _encode_part(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def _ended(self, ids: list[int]) -> list[int]:
        if (eos := self.tokenizer.eos_token_id) is None:
            raise JaxModelsError("can't be ended, since the tokenizer has no EOS token")
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def _example(
        self, ids: list[int], learned: Container[int], images: Sequence[Any] = ()
    ) -> Example:
        """`ids` have one placeholder for each of `images`."""
        labels = [id if i in learned else IGNORED for i, id in enumerate(ids)]
        if images:
            return self._with_images(ids, labels, images)
        self._refuse_image_token(ids)
        return self._cut(ids, labels)

    def _with_images(self, ids: list[int], labels: list[int], images: Sequence[Any]) -> Example:
        """A row is never cut within an image, but before it."""
        pieces = expand_images(self.model, self.tokenizer, ids, images)
        fitting = bisect_right([*accumulate(map(len, pieces))], self.length)
        self.was_cut |= fitting < len(pieces)
        kept = zip(pieces[:fitting], labels, strict=False)
        example = self._cut([*chain(*pieces[:fitting])], [n for piece, n in kept for _ in piece])
        shown = tuple(images[: ids[:fitting].count(self.config.image_token_id)])
        return example | {"images": shown} if shown else example

    def _refuse_image_token(self, ids: Any) -> None:
        """In a batch with images, it would be taken for one."""
        if self.image_placeholder is not None and self.config.image_token_id in ids:
            raise JaxModelsError(f"has the token {self.image_placeholder}, but no image for it")

    def _cut(self, ids: list[int], labels: list[int]) -> Example:
        self.was_cut |= len(ids) > self.length
        if {*labels[1 : self.length]} <= {IGNORED}:
            raise _NothingToLearnError(
                f"has nothing to learn in its first {self.length} tokens: raise max_length"
            )
        return {"input_ids": ids[: self.length], "labels": labels[: self.length]}


def _integers(row: Row, key: str) -> np.ndarray:
    try:
        values = np.asarray(row[key])
    except ValueError:  # lists of uneven length
        values = np.zeros(())
    if values.ndim != 1 or values.dtype.kind not in "iub":
        raise JaxModelsError(f"needs a list of whole numbers for {key!r}, not {row[key]!r:.40}")
    return values.astype(np.int64)


def _shared_length(sequences: Sequence[Sequence[Any]]) -> int:
    columns = enumerate(zip(*sequences, strict=False))
    differing = (i for i, column in columns if column.count(column[0]) < len(column))
    return next(differing, min(map(len, sequences)))
