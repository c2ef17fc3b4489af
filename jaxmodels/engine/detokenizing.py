"""From tokens to text as they arrive, in time that is linear in their number."""

from functools import cached_property
from typing import Any

_REPLACEMENT = "\ufffd"  # what bytes decode to while they form no character
_LOOKAHEAD = 3  # tokens. No character goes on for more bytes after its first
_MOST_PENDING = 16


def special_tokens(tokenizer: Any) -> dict[str, int]:
    """The id of each token that decoding leaves out, by its spelling."""
    added = tokenizer.added_tokens_decoder
    return {token.content: id for id, token in added.items() if token.special}


class TextDecoder:
    """Decodes new tokens behind the ones before them, on which their spelling can depend."""

    def __init__(self, tokenizer: Any, context: list[int]) -> None:
        self.tokenizer = tokenizer
        self._context = context  # the last tokens whose text is out
        self._pending: list[int] = []  # those after them, which form no whole text yet
        while self._context and _REPLACEMENT in self._decode(self._context):  # cut in a character
            self._context = self._context[1:]

    def add(self, token: int) -> str:
        """The text that has become certain."""
        self._pending.append(token)
        text = self._after_context(self._pending)
        if text and not text.endswith(_REPLACEMENT):
            self._context, self._pending = self._pending, []
            return text
        # Each call decodes all that is pending, so that must stay short.
        if self._is_left_out(token):
            self._pending.pop()
        elif len(self._pending) > _MOST_PENDING:
            return self._settle_stray_bytes(text)
        return ""

    def flush(self) -> str:
        """The rest, once no token will follow."""
        text = self._after_context(self._pending)
        self._context, self._pending = self._pending, []
        return text

    def _settle_stray_bytes(self, pending_text: str) -> str:
        """Release all but the last few tokens, unless that would cut through a character."""
        older, newer = self._pending[:-_LOOKAHEAD], self._pending[-_LOOKAHEAD:]
        text = self._after_context(older)
        later_texts = (self._after_context(older + newer[:n]) for n in range(1, _LOOKAHEAD))
        is_final = all(later.startswith(text) for later in later_texts)
        if not is_final or text + self._decode(newer) != pending_text:
            return ""
        self._context, self._pending = older, newer
        return text

    def _after_context(self, ids: list[int]) -> str:
        before, after = self._decode(self._context), self._decode(self._context + ids)
        # Bytes that never form a character can spoil those before them, which are already out.
        return after[len(before) :] if after.startswith(before) else self._decode(ids)

    def _is_left_out(self, token: int) -> bool:
        """A model's vocabulary may be padded with ids that its tokenizer doesn't have."""
        return self.tokenizer.convert_ids_to_tokens(token) is None or token in self._special_ids

    @cached_property
    def _special_ids(self) -> set[int]:
        return set(special_tokens(self.tokenizer).values())

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
