"""From an answer's tokens to its text as they arrive, in time that is linear in their number.

Streamed or not, all text is made by an `AnswerText`, so the two always agree.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

from jaxmodels.text.replies import overlap

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REPLACEMENT = "\ufffd"  # what bytes decode to while they form no character
_LOOKAHEAD = 3  # tokens. No character goes on for more bytes after its first
_MAX_PENDING = 16


def special_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[str, int]:
    """The id of each token that decoding leaves out, by its spelling."""
    added = tokenizer.added_tokens_decoder
    return {token.content: id for id, token in added.items() if token.special}


class AnswerText:
    """The text of one answer, up to its first stop string. It follows the ids in `context`."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", context: list[int], stop_strings: Sequence[str]
    ) -> None:
        self.tokenizer = tokenizer
        self.text = ""
        self.cut_off = ""  # the stop string, and the rest of the token that completed it
        self._decoder = _IncrementalDecoder(tokenizer, context)
        self._stop_strings = stop_strings
        self._taken = 0  # characters

    @property
    def is_stopped(self) -> bool:
        return bool(self.cut_off)

    def extend(self, token: int | None, *, is_last: bool, may_stop: bool) -> None:
        """Add a token, or None for one that isn't part of the text."""
        old_length = len(self.text)
        if token is not None:
            self.text += self._decoder.add(token)
        if is_last:
            self.text += self._decoder.flush()
        if may_stop:
            self._cut_at_stop_string(old_length)

    def take_certain(self, *, is_last: bool) -> str:
        """The text since the last call, except an ending that may yet become a stop string."""
        held_back = 0
        if not is_last:
            held_back = max((overlap(self.text, stop) for stop in self._stop_strings), default=0)
        start, self._taken = self._taken, len(self.text) - held_back
        return self.text[start : self._taken]

    def _cut_at_stop_string(self, old_length: int) -> None:
        """End the text at the first stop string that reaches past `old_length` characters."""
        starts = [
            self.text.find(stop, max(old_length - len(stop) + 1, 0)) for stop in self._stop_strings
        ]
        cut = min((start for start in starts if start >= 0), default=None)
        if cut is not None:
            self.cut_off = self.text[cut:]
            self.text = self.text[:cut]


class _IncrementalDecoder:
    """Decodes new tokens behind the ones before them, on which their spelling can depend.

    tokenizers' `DecodeStream` can't serve for what a model may write. It takes quadratic time over
    a run of tokens that give no text, raises at a stray byte after a character, and has no flush.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", context: list[int]) -> None:
        self._tokenizer = tokenizer
        self._context = context  # the last tokens whose text is out
        self._pending: list[int] = []  # those after them, which form no whole text yet
        while self._context and _REPLACEMENT in self._decode(self._context):  # cut in a character
            self._context = self._context[1:]

    def add(self, token: int) -> str:
        """The text that has become certain."""
        self._pending.append(token)
        text = self._decode_after_context(self._pending)
        if text and not text.endswith(_REPLACEMENT):
            self._context, self._pending = self._pending, []
            return text
        # Each call decodes all that is pending, so that must stay short.
        if self._is_left_out(token):
            self._pending.pop()
        elif len(self._pending) > _MAX_PENDING:
            return self._release_stray_bytes(text)
        return ""

    def flush(self) -> str:
        """The rest, once no token will follow."""
        text = self._decode_after_context(self._pending)
        self._context, self._pending = self._pending, []
        return text

    def _release_stray_bytes(self, pending_text: str) -> str:
        """The text of all but the last few tokens, unless that would cut through a character."""
        older, newer = self._pending[:-_LOOKAHEAD], self._pending[-_LOOKAHEAD:]
        text = self._decode_after_context(older)
        for count in range(1, _LOOKAHEAD):
            if not self._decode_after_context(older + newer[:count]).startswith(text):
                return ""
        if text + self._decode(newer) != pending_text:
            return ""
        self._context, self._pending = older, newer
        return text

    def _decode_after_context(self, ids: list[int]) -> str:
        context_text = self._decode(self._context)
        whole_text = self._decode(self._context + ids)
        if whole_text.startswith(context_text):
            return whole_text[len(context_text) :]
        # Bytes that form no character have garbled those before them, which are already out.
        return self._decode(ids)

    def _is_left_out(self, token: int) -> bool:
        """A model's vocabulary may be padded with ids that its tokenizer doesn't have."""
        return self._tokenizer.convert_ids_to_tokens(token) is None or token in self._special_ids

    @cached_property
    def _special_ids(self) -> set[int]:
        return set(special_tokens(self._tokenizer).values())

    def _decode(self, ids: list[int]) -> str:
        text = self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return cast(str, text)
