"""Reading a text that is still being written.

A reader is a generator, which yields whenever it needs more text than there is. So it is written
as if it had the whole reply, and its result can't depend on how that was cut into tokens.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

from jaxmodels.text.replies.marks import MARK_RANGE, atoms

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = re.compile(r"\s*")
# Where a model may space a literal otherwise than its template: at its spaces, and between tags.
_JOINT = re.compile(rf"\s+|(?<=[{MARK_RANGE}])|(?=[{MARK_RANGE}])|(?<=>)(?=<)")
_ANY_SPACING = r"\s{0,32}"  # bounded, since a match that is still open is tried again and again


class Malformed(Exception):
    """What began as a call doesn't go on as one."""


class Cursor:
    """A position in a marked text. Readers may move it back, to read something another way.

    A *literal* is a text of the format, such as `</tool_call>`. The white space around it is no
    part of it, and that within it may vary.
    """

    def __init__(self, text: str = "", *, is_over: bool = False) -> None:
        self.text = text
        self.is_over = is_over  # whether no more text will come
        self.position = 0
        self.literal_start = 0  # of the last one that was read

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self.is_over:
            yield
        return self.text[self.position : self.position + 1]

    def read(self, length: int) -> Reading[str]:
        """That many characters, or fewer at the end."""
        while self.position + length > len(self.text) and not self.is_over:
            yield
        text = self.text[self.position : self.position + length]
        self.position += len(text)
        return text

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """The run of characters that a pattern such as `[a-z]*` takes."""
        start = self.position
        while True:
            run = characters.match(self.text, self.position)
            assert run is not None
            self.position = run.end()
            if self.position < len(self.text) or self.is_over:
                return self.text[start : self.position]
            yield

    def skip_exactly(self, text: str) -> Reading[bool]:
        """Unlike `take`, this minds white space."""
        start = self.position
        for character in text:
            if (yield from self.read(1)) != character:
                self.position = start
                return False
        return True

    def take(self, *literals: str) -> Reading[str | None]:
        """The longest of them that comes next, after any white space. If none, it doesn't move."""
        start = self.position
        yield from self.span(SPACE)
        literal = yield from self._match(literals)
        if literal is None or not literal.strip():
            self.position = start
        return literal

    def expect(self, *literals: str) -> Reading[str]:
        literal = yield from self.take(*literals)
        if literal is None:
            raise Malformed
        return literal

    def take_start_of(self, literal: str) -> Reading[None]:
        """As much of it as comes next. A model may leave out the end of a closing."""
        for atom in atoms(literal):
            if (yield from self.take(atom)) is None:
                return

    def until(self, literals: tuple[str, ...], emit: Emit) -> Reading[str | None]:
        """Emit the text before the first of them as it comes, and take that. None at the end."""
        first_characters = _first_characters(literals)
        while True:
            candidate = first_characters.search(self.text, self.position)
            end = len(self.text) if candidate is None else candidate.start()
            if end > self.position:
                emit(self.text[self.position : end])
                self.position = end
            if candidate is not None:
                literal = yield from self._match(literals)
                if literal is not None:
                    return literal
                emit(self.text[end])
                self.position += 1
            elif self.is_over:
                return None
            else:
                yield

    def _match(self, literals: tuple[str, ...]) -> Reading[str | None]:
        for literal, pattern in _longest_first(literals):
            match = pattern.match(self.text, self.position, partial=not self.is_over)
            while match is not None and match.partial:
                yield
                match = pattern.match(self.text, self.position, partial=not self.is_over)
            if match is not None:
                self.literal_start = self.position
                self.position = match.end()
                return literal
        return None


def finished(reading: Reading[T]) -> T:
    """The result of a reader whose cursor has all of its text."""
    try:
        next(reading)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("A reader waited for text after the end.")


@lru_cache(1024)
def _longest_first(literals: tuple[str, ...]) -> list[tuple[str, regex.Pattern[str]]]:
    def pattern(literal: str) -> regex.Pattern[str]:
        words = filter(None, _JOINT.split(literal))
        return regex.compile(_ANY_SPACING.join(map(regex.escape, words)))

    ordered = sorted(literals, key=lambda literal: -len(literal.strip()))
    return [(literal, pattern(literal)) for literal in ordered]


@lru_cache(1024)
def _first_characters(literals: tuple[str, ...]) -> re.Pattern[str]:
    characters = "".join(sorted({literal.lstrip()[0] for literal in literals}))
    return re.compile(f"[{re.escape(characters)}]" if characters else "(?!)")
