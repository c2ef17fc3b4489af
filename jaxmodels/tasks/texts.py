"""Reading any number of texts a chunk at a time, and tokenizing them.

Every task takes its input through `Texts`, which checks each item, and cuts or refuses long ones.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tokenizers import Encoding

from jaxmodels.errors import JaxModelsError, require_int, require_utf8
from jaxmodels.progress import progress_bar
from jaxmodels.text.chat import ChatEncoder
from jaxmodels.text.conversation import Conversation
from jaxmodels.text.tokenizing import plain_backend

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Text = str | tuple[str, str]
Item = Any  # a `Text` that has been checked. Each task knows which of the two kinds it takes

CHUNK = 4096  # enough to sort into even batches, and few enough to cost little memory
_CUT_TEXTS_NAMED = 5  # in the warning


class Chunk(NamedTuple):
    texts: list[Item]
    first_number: int  # of its first text in the whole input, counting from 1
    advance: Callable[[int], object]  # moves the progress bar on by so many texts


class EncodedChunk(NamedTuple):
    texts: list[Item]
    first_number: int
    advance: Callable[[int], object]
    encodings: list[Encoding]


@dataclass(frozen=True)
class _ChatIds:
    """As much of an `Encoding` as a sequence classifier reads."""

    ids: list[int]
    type_ids: int = 0

    def __len__(self) -> int:
        return len(self.ids)


def _is_chat(item: object) -> bool:
    return isinstance(item, list | tuple) and any(isinstance(part, Mapping) for part in item)


def without_blanks(text: str, start: int, end: int) -> tuple[int, int]:
    """A span less the white space at its ends, which some tokenizers count as part of a token."""
    start = end - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip())


class Texts:
    """The input of one task. Nothing here holds more than a chunk of it.

    Args:
        texts: One text, or any iterable of texts or pairs.
        tokenizer: The model's.
        model_limit: The most tokens that the model takes.
        max_length: The caller's own limit, if any. Longer texts are then cut.
        pairs: Whether items are two texts or one, with None for either.
        fault: Says what else is wrong with an item, if anything.
        cut: Whether to cut long texts even without a `max_length`, instead of refusing them.
        chats: Whether an item may also be a list of messages, which the chat template writes.
    """

    def __init__(
        self,
        texts: Iterable[Item] | str,
        tokenizer: "PreTrainedTokenizerBase",
        model_limit: int,
        max_length: int | None,
        *,
        pairs: bool | None,
        fault: Callable[[Item], str | None] = lambda item: None,
        cut: bool = False,
        chats: bool = False,
    ) -> None:
        if isinstance(texts, Mapping | bytes) or not isinstance(texts, Iterable):
            raise JaxModelsError(
                f"Expected a text or a list of them, not a {type(texts).__name__}."
            )
        self.backend = plain_backend(tokenizer)
        if max_length is not None:
            require_int("max_length", max_length, self.backend.num_special_tokens_to_add(True) + 2)
            if max_length > model_limit:
                raise JaxModelsError(
                    f"max_length is {max_length}, but the model takes {model_limit}."
                )
        self.max_length = max_length or min(model_limit, int(tokenizer.model_max_length))
        is_one_item = isinstance(texts, str) or (chats and _is_chat(texts))
        self._items: Iterable[Item] = [texts] if is_one_item else texts
        self._tokenizer = tokenizer
        self._takes_chats = chats
        self._pairs = pairs
        self._fault = fault
        self._may_cut = cut or max_length is not None
        self._cut_count = 0
        self._first_cut: list[int] = []  # their numbers
        if self._can_be_read_twice:  # then a mistake can be found before any work
            for number, item in enumerate(self._items, 1):
                self._checked(number, item)

    def chunks(self, description: str, progress: bool, size: int = CHUNK) -> Iterator[Chunk]:
        """The checked items, under a progress bar with this description."""
        numbered = enumerate(self._items, 1)
        total = len(self._items) if isinstance(self._items, Sized) else None
        done = 0
        with progress_bar(description, total, progress, unit=" texts") as bar:
            while texts := [self._checked(number, item) for number, item in islice(numbered, size)]:
                yield Chunk(texts, done + 1, bar.update)
                done += len(texts)
        if self._cut_count:
            more = ", ..." if self._cut_count > len(self._first_cut) else ""
            warnings.warn(
                f"{self._cut_count} of {done} texts were cut to {self.max_length} tokens: "
                f"number {', '.join(map(str, self._first_cut))}{more}",
                stacklevel=4,
            )

    def encoded_chunks(
        self, description: str, progress: bool, prepare: Callable[[Item], Text] = lambda text: text
    ) -> Iterator[EncodedChunk]:
        """As `chunks`, with the encoding of `prepare(text)` for each text."""
        if self._can_be_read_twice and not self._may_cut:
            self._require_all_fit(prepare)
        for chunk in self.chunks(description, progress):
            prepared = [prepare(text) for text in chunk.texts]
            yield EncodedChunk(*chunk, self._encode(prepared, chunk.first_number))

    @property
    def _can_be_read_twice(self) -> bool:
        return not isinstance(self._items, Iterator)

    def _encode(self, texts: list[Item], first_number: int) -> list[Encoding]:
        of_texts = iter(self.backend.encode_batch([text for text in texts if not _is_chat(text)]))
        encodings = []
        for number, text in enumerate(texts, first_number):
            encoding = self._encode_chat(number, text) if _is_chat(text) else next(of_texts)
            if len(encoding) > self.max_length:
                if not self._may_cut:
                    raise self._too_long(number, encoding)
                encoding = self._cut(number, text, encoding)
            encodings.append(encoding)
        return encodings

    def _encode_chat(self, number: int, messages: Item) -> Encoding:
        try:
            return cast(Encoding, _ChatIds(self._chats.whole(Conversation.parse(messages))))
        except JaxModelsError as error:
            raise JaxModelsError(f"Input {number}: {error}") from None

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer)

    def _cut(self, number: int, text: Item, whole: Encoding) -> Encoding:
        """Texts that are cut are reported together, at the end."""
        self._cut_count += 1
        if len(self._first_cut) < _CUT_TEXTS_NAMED:
            self._first_cut.append(number)
        if _is_chat(text):
            return cast(Encoding, _ChatIds(whole.ids[: self.max_length]))
        self.backend.enable_truncation(self.max_length)
        (encoding,) = self.backend.encode_batch([text])
        self.backend.no_truncation()
        return encoding

    def _require_all_fit(self, prepare: Callable[[Item], Text]) -> None:
        most_special_tokens = self.backend.num_special_tokens_to_add(True)
        for number, item in enumerate(self._items, 1):
            text = prepare(self._checked(number, item))
            if not _is_chat(text):
                joined = "".join(text) if isinstance(text, tuple) else text
                # A token has at least one byte, so most texts need no tokenizing to tell.
                if len(joined.encode()) + most_special_tokens <= self.max_length:
                    continue
            self._encode([text], number)

    def _too_long(self, number: int, encoding: Encoding) -> JaxModelsError:
        return JaxModelsError(
            f"Input {number} has {len(encoding)} tokens, and the model takes {self.max_length}. "
            f"Split it, or set max_length to {self.max_length} to read only the start of long "
            "texts."
        )

    def _checked(self, number: int, item: Item) -> Item:
        if self._takes_chats and _is_chat(item):
            return item  # whose messages are checked as they are rendered
        is_pair = isinstance(item, list | tuple) and len(item) == 2
        strings = list(item) if is_pair else [item]
        is_right_kind = self._pairs is None or self._pairs == is_pair
        if not (is_right_kind and all(isinstance(string, str) for string in strings)):
            wanted = {None: "a text or a pair of texts", True: "a pair of texts", False: "a text"}
            raise JaxModelsError(f"Input {number} must be {wanted[self._pairs]}, not {item!r:.80}.")
        require_utf8(f"Input {number}", "".join(strings))
        fault = self._fault(item)
        if fault:
            raise JaxModelsError(f"Input {number} {fault}: {item!r:.80}")
        return tuple(item) if is_pair else item
