"""Reading a call's arguments, in any syntax, and emitting them as one JSON object.

Neither reader emits the object's braces. The last of those is the caller's to give, once it knows
that the call is whole.
"""

import re

from jaxmodels.text.replies.cursor import SPACE, Cursor, Emit, Malformed, Reading
from jaxmodels.text.replies.formats import Members, Tags
from jaxmodels.text.replies.marks import TAG, Marks, leading_space, trailing_space
from jaxmodels.text.replies.schemas import ParameterTypes, Types
from jaxmodels.text.replies.trimming import TrimmedText
from jaxmodels.text.replies.values import (
    Values,
    as_json,
    inside_quotes,
    scalar_of,
    typed,
    with_whole_number,
)

_STRING_OR_NULL = frozenset({"string", "null"})
_ONLY_STRING = frozenset({"string"})
_COULD_BE_NULL = re.compile(r"(?i)\s*(n|nu|nul|null|no|non|none)?\s*")
_LONGEST_KEY = 200


class MemberReader:
    """For `{"city": "Rome"}`, `(city='Rome')` and the like, after the opening bracket.

    `what_may_follow` has each text that can come after the closing one. Where strings have no
    escapes, only what follows a quote tells whether it is the string's last.
    """

    def __init__(
        self,
        cursor: Cursor,
        marks: Marks,
        syntax: Members,
        parameters: ParameterTypes,
        what_may_follow: tuple[str, ...] = (),
    ) -> None:
        self._cursor = cursor
        self._marks = marks
        self._syntax = syntax
        self._parameters = parameters
        self._what_may_follow = what_may_follow
        self._values = Values(cursor, marks, syntax.quote if TAG.fullmatch(syntax.quote) else None)

    def read(self, emit: Emit) -> Reading[None]:
        separator = ""
        while (yield from self._values.has_another(self._syntax.closing, is_first=not separator)):
            key = yield from self._values.key()
            yield from self._cursor.expect(self._syntax.assign)
            emit(f"{separator}{as_json(key)}: ")
            separator = ", "
            yield from self._value(self._parameters.get(key), emit)

    def _value(self, types: Types, emit: Emit) -> Reading[None]:
        quote = yield from self._cursor.take(*self._values.quotes)
        if quote is None:
            yield from self._unquoted_value(types, emit)
        elif types is None or "string" in types:
            emit('"')
            yield from self._string(quote, lambda text: emit(inside_quotes(text)))
            emit('"')
        else:
            pieces: list[str] = []
            yield from self._string(quote, pieces.append)
            emit(as_json(typed("".join(pieces), types)))

    def _unquoted_value(self, types: Types, emit: Emit) -> Reading[None]:
        yield from self._cursor.span(SPACE)
        if (yield from self._cursor.peek()) in ("{", "["):
            yield from self._values.value(emit)
            return
        word = yield from self._values.word()
        value = scalar_of(word)
        wants_text = types is not None and "string" in types and types <= _STRING_OR_NULL
        emit(as_json(word if wants_text and value is not None else with_whole_number(value, types)))

    def _string(self, quote: str, emit: Emit) -> Reading[None]:
        syntax = self._syntax
        if syntax.has_escapes or TAG.fullmatch(syntax.quote):
            yield from self._values.string(quote, emit)
            return
        followers = [f", {key}{syntax.assign}" for key in self._parameters] or [","]
        followers += [syntax.closing + text for text in self._what_may_follow]
        endings = tuple(quote + follower for follower in followers)
        ending = yield from self._cursor.until(endings, lambda text: emit(self._marks.spell(text)))
        if ending is None:
            raise Malformed
        self._cursor.position = self._cursor.literal_start + len(quote)


class TagReader:
    """For `<parameter=city>Rome</parameter>` and the like. It stops before the syntax's `end`."""

    def __init__(
        self, cursor: Cursor, marks: Marks, syntax: Tags, parameters: ParameterTypes
    ) -> None:
        self._cursor = cursor
        self._marks = marks
        self._syntax = syntax
        self._parameters = parameters

    def read(self, emit: Emit) -> Reading[None]:
        cursor, syntax = self._cursor, self._syntax
        separator = ""
        while (yield from cursor.expect(syntax.opening, syntax.end)) == syntax.opening:
            key, before_value = yield from self._key()
            emit(f"{separator}{as_json(key)}: ")
            separator = ", "
            yield from cursor.skip_exactly(trailing_space(before_value))
            value = _RawValue(self._types(key, before_value), emit)
            yield from self._text(value)
            value.finish()
        cursor.position = cursor.literal_start

    def _key(self) -> Reading[tuple[str, str]]:
        """The key, and the literal that follows it."""
        pieces: list[str] = []
        endings = (self._syntax.before_string, self._syntax.before_other)
        ending = yield from self._cursor.until(endings, pieces.append)
        key = "".join(pieces).strip()
        if ending is None or not 0 < len(key) <= _LONGEST_KEY or TAG.search(key):
            raise Malformed
        return key, ending

    def _types(self, key: str, before_value: str) -> Types:
        types = self._parameters.get(key)
        if self._syntax.before_string == self._syntax.before_other:
            return types
        if before_value == self._syntax.before_string:
            return _ONLY_STRING if types is None or "string" in types else types
        return None if types is None else (types - _ONLY_STRING or types)

    def _text(self, value: "_RawValue") -> Reading[None]:
        """A closing tag ends it only if the next tag follows, since a text may hold that tag.

        Models sometimes forget the closing, so the opening of one of the tool's keys ends it too.
        """
        cursor, syntax = self._cursor, self._syntax
        closing = syntax.closing
        wrapper = syntax.string_wrapper
        if wrapper is not None and (yield from cursor.skip_exactly(wrapper[0])):
            closing = f"{wrapper[1]} {closing}"
        text = TrimmedText(value.add, drops_leading_space=False)
        endings = (f"{closing} {syntax.opening}", f"{closing} {syntax.end}")
        next_keys = [syntax.opening + key + syntax.before_string for key in self._parameters]
        literals = (*endings, *next_keys) if closing == syntax.closing else endings
        ending = yield from cursor.until(literals, lambda more: text.add(self._marks.spell(more)))
        if ending is None:
            raise Malformed
        text.finish(without=leading_space(closing))
        cursor.position = cursor.literal_start
        yield from cursor.take(closing)


class _RawValue:
    """A value without quotes. It is emitted as it comes, once it can only be a string."""

    def __init__(self, types: Types, emit: Emit) -> None:
        self._types = types
        self._emit = emit
        self._held = ""
        self._is_streaming = False
        self._is_text = types is not None and "string" in types and types <= _STRING_OR_NULL

    def add(self, text: str) -> None:
        if self._is_streaming:
            self._emit(inside_quotes(text))
            return
        self._held += text
        if self._is_text and not _COULD_BE_NULL.fullmatch(self._held):
            self._emit('"' + inside_quotes(self._held))
            self._is_streaming = True

    def finish(self) -> None:
        self._emit('"' if self._is_streaming else as_json(typed(self._held, self._types)))
