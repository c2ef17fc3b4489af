"""Writing Lark rules from a reply format's marked text.

llguidance's lexer takes the longest match and never goes back. So a free text is one terminal
together with the text that ends it, and can't contain that.
"""

import json
import re
from collections.abc import Collection, Iterable
from itertools import groupby

from jaxmodels.text.replies.marks import Marks
from jaxmodels.text.special_tokens import SpecialTokens, any_of

ANY_TEXT = "/(?s:.*)/"


class Rules:
    """A grammar under construction."""

    def __init__(self, marks: Marks, tokens: SpecialTokens) -> None:
        self.marks = marks
        self._special_ids = [token.id for token in tokens.control_tokens if token.is_special]
        self._added_ids = {text: id for text, id in tokens.ids.items() if not text.isspace()}
        self._added = any_of(self._added_ids)
        self._bodies: dict[str, str] = {}
        self._terminals: dict[str, str] = {}  # the name of each, by its body

    def grammar(self, start: str) -> str:
        definitions = {"start": start} | self._bodies
        definitions |= {name: body for body, name in self._terminals.items()}
        return "\n".join(f"{name}: {body}" for name, body in definitions.items())

    def rule(self, body: str) -> str:
        """The name of a new rule."""
        name = f"rule{len(self._bodies)}"
        self._bodies[name] = body
        return name

    def redefine(self, name: str, body: str) -> None:
        """For a rule that refers to itself."""
        self._bodies[name] = body

    def terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"TERMINAL{len(self._terminals)}")

    def split(self, marked: str) -> list[str | int]:
        """Its texts, with the id of each added token between them."""
        pieces = self._added.split(self.marks.spell(marked))
        return [
            self._added_ids[piece] if index % 2 else piece
            for index, piece in enumerate(pieces)
            if piece
        ]

    def literal(self, marked: str) -> str:
        return self.sequence(self.split(marked))

    def sequence(self, pieces: Iterable[str | int], *, after: str = "") -> str:
        """Texts and ids in a row. The body `after` comes first, in one terminal with any text."""
        merged: list[str | int] = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            group = list(run)
            merged += ["".join(map(str, group))] if is_text else group
        words = [quoted(p) if isinstance(p, str) else token_set([p]) for p in merged if p != ""]
        if not after:
            return " ".join(words)
        if words and words[0].startswith('"'):
            after = f"({after}) {words.pop(0)}"
        return " ".join([self.terminal(after), *words])

    def other_tokens(self, but: Collection[int]) -> str | None:
        """Any added token other than these. llguidance takes most of them for no text."""
        ids = [id for id in self._added_ids.values() if id not in but]
        return token_set(ids) if ids else None

    def unread_token(self) -> str:
        """One special token or none, of those that the format doesn't have and a parser skips."""
        ids = [id for id in self._special_ids if id not in self.marks.by_id]
        return f"{token_set(ids)}?" if ids else ""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def token_set(ids: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(ids)), lambda numbered: numbered[1] - numbered[0])
    spans = [[id for _, id in run] for _, run in runs]
    return f"<[{','.join(f'{span[0]}-{span[-1]}' for span in spans)}]>"


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def without(text: str, body: str = ANY_TEXT) -> str:
    """A terminal's body, for the texts of `body` that don't contain `text`."""
    return f"({body}) & ~({ANY_TEXT} {quoted(text)} {ANY_TEXT})"


def regex(pattern: str) -> str:
    return "/" + re.sub(r"\\.|/|\n", _escaped, pattern) + "/"


def _escaped(match: re.Match[str]) -> str:
    return {"/": "\\/", "\n": "\\n"}.get(match[0], match[0])
