"""Reading any number of texts a chunk at a time, and tokenizing them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import tokenizers

from jaxmodels.errors import JaxModelsError, require_int, require_utf8
from jaxmodels.progress import progress_bar
from jaxmodels.text.tokenizing import plain_backend

Text = str | tuple[str, str]
CHUNK = 4096  # enough to sort into even batches, and few enough to cost little memory


def without_blanks(text: str, start: int, end: int) -> tuple[int, int]:
    """A span less the white space at its ends, which some tokenizers count as part of a token."""
    start = end - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip())


class Texts:
    """The input of one task. Nothing here holds more than a chunk of it."""

    def __init__(
        self,
        texts: Any,
        tokenizer: Any,
        model_limit: int,
        max_length: int | None,
        *,
        pairs: bool | None,
        fault: Callable[[Any], str | None] = lambda item: None,
        cut: bool = False,
    ) -> None:
        """`pairs` says whether items are two texts or one, with None for either.

        `fault` says what else is wrong with an item, if anything. `encode` cuts a long text only
        with `cut` or a `max_length`, and otherwise refuses it.
        """
        if isinstance(texts, Mapping | bytes) or not isinstance(texts, Iterable):
            raise JaxModelsError(
                f"Expected a text or a list of them, not a {type(texts).__name__}."
            )
        self.items = [texts] if isinstance(texts, str) else texts
        self.backend = plain_backend(tokenizer)
        if max_length is not None:
            require_int("max_length", max_length, self.backend.num_special_tokens_to_add(True) + 2)
            if max_length > model_limit:
                raise JaxModelsError(
                    f"max_length is {max_length}, but the model takes {model_limit}."
                )
        self.max_length = max_length or min(model_limit, int(tokenizer.model_max_length))
        self.done = 0  # how many texts came before the current chunk
        self._may_cut = cut or max_length is not None
        self._cut_count = 0
        self._first_cut: list[int] = []
        self._pairs, self._fault = pairs, fault
        if not isinstance(self.items, Iterator):  # it can be read twice, so fail before the work
            for number, item in enumerate(self.items, 1):
                self._checked(number, item)

    def chunks(
        self, description: str, progress: bool, size: int = CHUNK
    ) -> Iterator[tuple[list[Any], Any]]:
        """Each chunk, with the progress bar that its batches advance."""
        numbered = enumerate(self.items, 1)
        total = len(self.items) if isinstance(self.items, Sized) else None
        with progress_bar(description, total, progress, unit=" texts") as bar:
            while chunk := [self._checked(*each) for each in islice(numbered, size)]:
                yield chunk, bar
                self.done += len(chunk)
        if self._cut_count:
            more = ", ..." if self._cut_count > len(self._first_cut) else ""
            warnings.warn(
                f"{self._cut_count} of {self.done} texts were cut to {self.max_length} tokens: "
                f"number {', '.join(map(str, self._first_cut))}{more}",
                stacklevel=4,
            )

    def encoded_chunks(
        self, description: str, progress: bool, prepare: Callable[[Any], Any] = lambda text: text
    ) -> Iterator[tuple[list[Any], list[tokenizers.Encoding], Any]]:
        """As `chunks`, with the encoding of `prepare(text)` for each text."""
        if not self._may_cut and not isinstance(self.items, Iterator):  # fail before the work
            for number, item in enumerate(self.items, 1):
                text = prepare(self._checked(number, item))
                if self._could_be_too_long(text):
                    self._require_fit(number, self.backend.encode_batch([text])[0])
        for chunk, bar in self.chunks(description, progress):
            yield chunk, self.encode(list(map(prepare, chunk))), bar

    def encode(self, chunk: list[Any]) -> list[tokenizers.Encoding]:
        """Tokenize the current chunk. Texts that are cut are reported at the end."""
        encodings = self.backend.encode_batch(chunk)
        if not self._may_cut:
            for number, encoding in enumerate(encodings, self.done + 1):
                self._require_fit(number, encoding)
        long = [i for i, encoding in enumerate(encodings) if len(encoding) > self.max_length]
        self.backend.enable_truncation(self.max_length)
        for i in long:
            encodings[i] = self.backend.encode_batch([chunk[i]])[0]
        self.backend.no_truncation()
        self._cut_count += len(long)
        self._first_cut = [*self._first_cut, *(self.done + i + 1 for i in long)][:5]
        return encodings

    def _could_be_too_long(self, text: Text) -> bool:
        """A token has at least one byte, so most texts need no tokenizing to tell."""
        size = len("".join(text).encode()) if isinstance(text, tuple) else len(text.encode())
        return size + self.backend.num_special_tokens_to_add(True) > self.max_length

    def _require_fit(self, number: int, encoding: tokenizers.Encoding) -> None:
        if len(encoding) > self.max_length:
            raise JaxModelsError(
                f"Input {number} has {len(encoding)} tokens, and the model takes "
                f"{self.max_length}. Split it, or set max_length to {self.max_length} to read only "
                "the start of long texts."
            )

    def _checked(self, number: int, item: Any) -> Text:
        is_pair = isinstance(item, list | tuple) and len(item) == 2
        parts = list(item) if is_pair else [item]
        if not all(isinstance(part, str) for part in parts) or self._pairs not in (None, is_pair):
            wanted = {None: "a text or a pair of texts", True: "a pair of texts", False: "a text"}
            raise JaxModelsError(f"Input {number} must be {wanted[self._pairs]}, not {item!r:.80}.")
        require_utf8(f"Input {number}", "".join(parts))
        if fault := self._fault(item):
            raise JaxModelsError(f"Input {number} {fault}: {item!r:.80}")
        return tuple(item) if is_pair else item
