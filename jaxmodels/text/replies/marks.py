"""Marked text, in which each control token of a reply's format is a single character.

Those characters are lone surrogates, which no decoded text holds. So a model that spells
`</think>` letter by letter hasn't closed its thought, and a special token isn't lost.
"""

import re
from collections.abc import Iterable

from jaxmodels.text.special_tokens import ControlToken, any_of

_FIRST_MARK = 0xD800
_MOST_MARKS = 2048
MARK_RANGE = "\ud800-\udfff"  # for a character class

# What a format is laid out with: a control token, or text that looks like one.
TAG = re.compile(rf"<[^<>\n]{{1,60}}>|\[/?[A-Z_]{{3,}}\]|◁[^◁▷\n]+▷|[{MARK_RANGE}]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|\S")


class Marks:
    """The characters that stand for these tokens."""

    def __init__(self, tokens: Iterable[ControlToken]) -> None:
        codes = range(_FIRST_MARK, _FIRST_MARK + _MOST_MARKS)
        self.tokens = {chr(code): token for code, token in zip(codes, tokens, strict=False)}
        self.by_id = {token.id: mark for mark, token in self.tokens.items()}
        self._by_text = {token.text: mark for mark, token in self.tokens.items()}
        self._pattern = any_of(self._by_text)
        self._spellings = {ord(mark): token.text for mark, token in self.tokens.items()}
        self._visible_spellings = {
            ord(mark): "" if token.is_special else token.text for mark, token in self.tokens.items()
        }

    def mark(self, text: str) -> str:
        """For a template's text, in which whatever spells a token is that token."""
        return self._pattern.sub(lambda match: self._by_text[match[0]], text)

    def spell(self, marked: str) -> str:
        return marked.translate(self._spellings)

    def visible(self, marked: str) -> str:
        """As decoding gives it, without the special tokens."""
        return marked.translate(self._visible_spellings)

    def special_in(self, marked: str) -> list[str]:
        """The marks of its special tokens, in order."""
        return [mark for mark in marked if mark in self.tokens and self.tokens[mark].is_special]


def atoms(marked: str) -> list[str]:
    """Its tags, words and other characters, without the white space."""
    return _ATOM.findall(marked)


def split_first_atom(marked: str) -> tuple[str, str]:
    """The text up to the end of its first atom, and the rest."""
    atom = _ATOM.search(marked)
    end = 0 if atom is None else atom.end()
    return marked[:end], marked[end:]


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
