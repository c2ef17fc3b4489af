"""From tokens to text as they arrive, in time that is linear in their number."""

from functools import cached_property
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REPLACEMENT = "\ufffd"  # what bytes decode to while they form no character
_LOOKAHEAD = 3  # tokens. No character goes on for more bytes after its first
_MAX_PENDING = 16


def special_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[str, int]:
    """The id of each token that decoding leaves out, by its spelling."""
    added = tokenizer.added_tokens_decoder
    return {token.content: id for id, token in added.items() if token.special}


class IncrementalDecoder:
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
