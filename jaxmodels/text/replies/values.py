"""Reading a value that is written as in JSON or Python, and emitting it as JSON while it comes."""

import json
import math
import re
from contextlib import suppress

from jaxmodels.errors import Json
from jaxmodels.text.replies.cursor import SPACE, Cursor, Emit, Malformed, Reading, finished
from jaxmodels.text.replies.marks import MARK_RANGE, Marks
from jaxmodels.text.replies.schemas import Types, type_name

_MAX_DEPTH = 80  # so that the call is within a request's limit when it comes back
_QUOTES = ('"', "'")
_SCALAR = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(?P<fraction>(\.\d+)?([eE][+-]?\d+)?)", re.ASCII)
_BARE_KEY = re.compile(rf"[^:=,(){{}}\[\]\n\"'{MARK_RANGE}]*")
_CONSTANTS = {
    "true": True,
    "false": False,
    "null": None,
    "True": True,
    "False": False,
    "None": None,
}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}  # by the letter of the escape
_HIGH_SURROGATES = range(0xD800, 0xDC00)
_LOW_SURROGATES = range(0xDC00, 0xE000)
_NO_MARKS = Marks([])


class Values:
    """`tag_quote` is a tag that a format puts around strings, which then have no escapes."""

    def __init__(self, cursor: Cursor, marks: Marks, tag_quote: str | None = None) -> None:
        self._cursor = cursor
        self._marks = marks
        self._tag_quote = tag_quote
        self.quotes = _QUOTES if tag_quote is None else (*_QUOTES, tag_quote)

    def value(self, emit: Emit, depth: int = 0) -> Reading[None]:
        if depth > _MAX_DEPTH:
            raise Malformed
        opening = yield from self._cursor.take("{", "[", *self.quotes)
        if opening is None:
            emit(json.dumps(scalar_of((yield from self.word()))))
        elif opening in self.quotes:
            emit('"')
            yield from self.string(opening, lambda text: emit(inside_quotes(text)))
            emit('"')
        else:
            yield from self._container(opening, emit, depth)

    def whole_value(self) -> Reading[Json]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return json.loads("".join(pieces))

    def word(self) -> Reading[str]:
        """A number or a constant, as it is written."""
        yield from self._cursor.span(SPACE)
        word = yield from self._cursor.span(_SCALAR)
        if not (yield from self._cursor.peek()):  # it may have been cut off
            raise Malformed
        return word

    def key(self) -> Reading[str]:
        quote = yield from self._cursor.take(*self.quotes)
        if quote is not None:
            pieces: list[str] = []
            yield from self.string(quote, pieces.append)
            return "".join(pieces)
        yield from self._cursor.span(SPACE)
        key = (yield from self._cursor.span(_BARE_KEY)).strip()
        if not key:
            raise Malformed
        return key

    def string(self, quote: str, emit: Emit) -> Reading[None]:
        """The text that follows an opening `quote`."""
        endings = (quote,) if quote == self._tag_quote else (quote, "\\")
        while True:
            ending = yield from self._cursor.until(
                endings, lambda text: emit(self._marks.spell(text))
            )
            if ending is None:
                raise Malformed
            if ending == quote:
                return
            emit((yield from self._escape()))

    def has_another(self, closing: str, *, is_first: bool) -> Reading[bool]:
        """Take what comes before a container's next item, or else its `closing`."""
        if not is_first and (yield from self._cursor.expect(",", closing)) == closing:
            return False
        return (yield from self._cursor.take(closing)) is None

    def _container(self, opening: str, emit: Emit, depth: int) -> Reading[None]:
        closing = "}" if opening == "{" else "]"
        emit(opening)
        separator = ""
        while (yield from self.has_another(closing, is_first=not separator)):
            emit(separator)
            separator = ", "
            if opening == "{":
                emit(as_json((yield from self.key())) + ": ")
                yield from self._cursor.expect(":")
            yield from self.value(emit, depth + 1)
        emit(closing)

    def _escape(self) -> Reading[str]:
        """What follows a backslash. One that escapes nothing is kept, as in Python."""
        letter = yield from self._cursor.read(1)
        if letter not in _HEX_DIGITS:
            return _ESCAPES.get(letter, "\\" + self._marks.spell(letter))
        code = yield from self._hex(_HEX_DIGITS[letter])
        if code in _HIGH_SURROGATES and (yield from self._cursor.skip_exactly("\\u")):
            low = yield from self._hex(4)
            if low not in _LOW_SURROGATES:
                raise Malformed
            return chr(0x10000 + (code - 0xD800 << 10) + low - 0xDC00)
        if code in _HIGH_SURROGATES or code in _LOW_SURROGATES or code > 0x10FFFF:
            raise Malformed
        return chr(code)

    def _hex(self, length: int) -> Reading[int]:
        digits = yield from self._cursor.read(length)
        if not re.fullmatch("[0-9a-fA-F]+", digits):
            raise Malformed
        return int(digits, 16)


def scalar_of(word: str) -> Json:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    number = _NUMBER.fullmatch(word)
    if number is None or not math.isfinite(float(word)):
        raise Malformed
    return float(word) if number["fraction"] else int(word)


def typed(text: str, types: Types) -> Json:
    """The value that a text spells, if the parameter takes that. Otherwise the text itself."""
    cursor = Cursor(text + " ", is_over=True)
    with suppress(Malformed):
        value = finished(Values(cursor, _NO_MARKS).whole_value())
        is_all_read = not cursor.text[cursor.position :].strip()
        if is_all_read and _is_meant(value, types):
            return with_whole_number(value, types)
    return text


def with_whole_number(value: Json, types: Types) -> Json:
    """JSON Schema counts 3.0 as an integer, but a Python function that takes one may not."""
    wants_integer = types is not None and "integer" in types and "number" not in types
    return int(value) if wants_integer and isinstance(value, float) and value % 1 == 0 else value


def as_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def inside_quotes(text: str) -> str:
    return as_json(text)[1:-1]


def _is_meant(value: Json, types: Types) -> bool:
    if isinstance(value, str):  # the quotes are then part of the text
        return False
    if types is None or "string" not in types:
        return True
    name = type_name(value)
    return name in types or (name == "integer" and "number" in types)
