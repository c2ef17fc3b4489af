"""Telling the special tokens that a chat template writes from those that a message spells."""

import re
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tokenizers import AddedToken, Tokenizer

from jaxmodels.text.conversation import Conversation
from jaxmodels.text.tokenizing import plain_backend

# Unicode reserves this character for a program's own use. A template may write it as JSON would.
_ESCAPE = "\ufdd0"
_ESCAPES = re.compile(rf"{_ESCAPE}|\\ufdd0")


class SpecialTokens:
    """`escape` a conversation before it is rendered, and then `encode` the text."""

    def __init__(self, tokenizer: Any, backend: Tokenizer | None = None) -> None:
        """The tokenizer's `plain_backend` takes a while to make, but then is twice as fast."""
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        self._backend = None if tokenizer.split_special_tokens else backend
        self._special = {id: token for id, token in added.items() if token.special}
        self.ids = {token.content: id for id, token in added.items()}
        self.special = _any_of(token.content for token in self._special.values())
        self.added = _any_of(token for token in self.ids if not token.isspace())
        self._as_text = tokenizer.split_special_tokens or getattr(
            tokenizer, "sanitize_control_tokens", False
        )

    def escape(self, conversation: Conversation) -> Conversation:
        messages, tools, variables, images = conversation
        # A variable like eos_token stands in for the template's own text.
        own = {name: value for name, value in variables.items() if name.endswith("_token")}
        return Conversation(
            self._escaped(messages), self._escaped(tools), self._escaped(variables) | own, images
        )

    def encode(self, text: str) -> list[int]:
        if self._as_text and _ESCAPES.search(text):
            return self._encode_escaped(text)
        if self._backend is not None:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=False, verbose=False
        )

    def _encode_escaped(self, text: str) -> list[int]:
        special = (
            (id, t.content, t.lstrip, t.rstrip, t.normalized) for id, t in self._special.items()
        )
        backend, originals = _aliased(self._tokenizer, len(self.ids), tuple(special))
        parts = self.special.split(text)  # the template's tokens are at the odd places
        text = "".join(_ESCAPE + p if i % 2 else _ESCAPES.sub("", p) for i, p in enumerate(parts))
        return [originals.get(id, id) for id in backend.encode(text, add_special_tokens=False).ids]

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return type(value)((self._escaped(k), self._escaped(v)) for k, v in value.items())
        if isinstance(value, list):
            return [self._escaped(each) for each in value]
        if not isinstance(value, str) or not (found := self.special.search(value)):
            return value
        if self._as_text:
            return self.special.sub(lambda token: _ESCAPE.join(token[0]), value)
        warnings.warn(
            f"A conversation spells the special token {found[0]}, and the model will read it as "
            "that token. To keep it as plain text, set tokenizer.split_special_tokens = True.",
            stacklevel=1,
        )
        return value


@lru_cache(maxsize=2)  # making one stops every thread for a good part of a second
def _aliased(tokenizer: Any, added_count: int, special: tuple) -> tuple[Tokenizer, dict[Any, int]]:
    """A tokenizer that knows special tokens only by an alias, and the id behind each alias."""
    backend, aliases = plain_backend(tokenizer), {}
    backend.encode_special_tokens = True
    for id, content, lstrip, rstrip, normalized in special:
        habits = {"lstrip": lstrip, "rstrip": rstrip, "normalized": normalized}
        aliases[id] = AddedToken(_ESCAPE + content, **habits)
    backend.add_tokens([*aliases.values()])
    return backend, {backend.token_to_id(alias.content): id for id, alias in aliases.items()}


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
