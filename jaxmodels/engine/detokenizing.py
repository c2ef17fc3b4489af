"""The text of an answer, up to its first stop string.

Streamed or not, all text is made by an `AnswerText`, so the two always agree.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jaxmodels.text.decoding import IncrementalDecoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class AnswerText:
    """It follows the ids in `context`."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", context: list[int], stop_strings: Sequence[str]
    ) -> None:
        self.text = ""
        self.stop_string: str | None = None  # the one that has ended it
        self._decoder = IncrementalDecoder(tokenizer, context)
        self._stop_strings = stop_strings
        self._length_before = 0  # the last token
        self._taken = 0  # characters

    def add(self, token: int | None) -> str:
        """Returns the text that it gains. None is for a token that isn't part of the text."""
        self._length_before = len(self.text)
        new_text = "" if token is None else self._decoder.add(token)
        self.text += new_text
        return new_text

    def flush(self) -> str:
        """The same, once no token will follow."""
        new_text = self._decoder.flush()
        self.text += new_text
        return new_text

    def cut_at_stop_string(self, earliest_start: Callable[[str], int]) -> None:
        """End the text at the first that the last token completes, and that starts late enough."""
        cut = len(self.text)
        for stop in self._stop_strings:
            first = max(self._length_before - len(stop) + 1, earliest_start(stop), 0)
            start = self.text.find(stop, first)
            if 0 <= start < cut:
                cut = start
                self.stop_string = stop
        self.text = self.text[:cut]

    def certain_length(self, *, is_last: bool) -> int:
        """Of the text without an ending that may yet become a stop string."""
        if is_last:
            return len(self.text)
        overlaps = (_overlap(self.text, stop) for stop in self._stop_strings)
        return len(self.text) - max(overlaps, default=0)

    def take_certain(self, *, is_last: bool) -> str:
        """The text that has become certain since the last call."""
        start, self._taken = self._taken, self.certain_length(is_last=is_last)
        return self.text[start : self._taken]


def _overlap(text: str, stop: str) -> int:
    """How many of the last characters of `text` could become `stop`."""
    lengths = range(min(len(stop) - 1, len(text)), 0, -1)
    return next((length for length in lengths if text.endswith(stop[:length])), 0)
