"""Reading tool calls, in the syntax that was learned for a template.

A call is *announced*, by its first piece, once its name is known and its arguments have begun.
What goes wrong before that was never a call, and is left for the content. What goes wrong after it
can't be taken back, so it ends in a "broken_call".
"""

import re
from collections.abc import Callable, Mapping
from functools import partial

from jaxmodels.text.replies.arguments import MemberReader, TagReader
from jaxmodels.text.replies.cursor import SPACE, Cursor, Malformed, Reading, finished
from jaxmodels.text.replies.formats import JSON, CallSyntax, Envelope, Members, Slot
from jaxmodels.text.replies.marks import TAG, Marks
from jaxmodels.text.replies.pieces import PieceKind
from jaxmodels.text.replies.schemas import ParameterTypes
from jaxmodels.text.replies.trimming import TrimmedText
from jaxmodels.text.replies.values import Values

NAME = re.compile(r"[\w.-]*")


def opening_of(syntax: CallSyntax) -> str:
    """The literal to look for. Objects may come in a list or not, whichever the template writes."""
    return syntax.before if syntax.envelope is None else syntax.before.rstrip().removesuffix("[")


class CallReader:
    """For one reply, whose `content` gets the text of any call that is broken."""

    def __init__(
        self,
        cursor: Cursor,
        marks: Marks,
        tools: Mapping[str, ParameterTypes],
        emit: Callable[[PieceKind, str], None],
        content: TrimmedText,
    ) -> None:
        self.has_read_a_call = False
        self._cursor = cursor
        self._marks = marks
        self._values = Values(cursor, marks)
        self._tools = tools
        self._emit = emit
        self._content = content

        # Of the call that is being read.
        self._name: str | None = None
        self._id = ""
        self._is_announced = False
        self._must_be_known = False

    def read(self, syntax: CallSyntax, start: int, name: str | None = None) -> Reading[bool]:
        """The calls after their opening, which began at `start`. `name` is from a part's header.

        Returns whether there were any. If not, the cursor hasn't moved.
        """
        cursor = self._cursor
        self._must_be_known = syntax.is_bare and name is None
        resume_at = cursor.position
        is_list = syntax.envelope is not None and (yield from cursor.take("[")) is not None
        has_any = False
        while True:
            self._name = name
            self._id = ""
            self._is_announced = False
            try:
                yield from self._call(syntax)
                if self._must_be_known:
                    yield from self._require_only_calls_after(syntax)
            except Malformed:
                if self._is_announced:
                    yield from self._give_up(syntax, start)
                    return True
                cursor.position = resume_at
                break
            self._emit("arguments", "}")
            self._emit("call_end", self._id)
            self.has_read_a_call = has_any = True
            resume_at = start = cursor.position
            if not (yield from self._take_separator(syntax)):
                break

        if has_any:
            yield from self._take_closing(syntax, is_list=is_list)
        return has_any

    # Around a call

    def _take_separator(self, syntax: CallSyntax) -> Reading[bool]:
        """Returns whether another call may follow, before the closing and a new opening."""
        between = syntax.between
        if between is not None and not syntax.closes_each_call:
            is_tagged = TAG.search(between) is not None
            if is_tagged or syntax.envelope is None:
                return (yield from self._cursor.take(between)) is not None
        if syntax.envelope is None:
            return False
        yield from self._cursor.take(",", ";")
        return True

    def _take_closing(self, syntax: CallSyntax, *, is_list: bool) -> Reading[None]:
        closing = syntax.after
        if syntax.envelope is not None:
            closing = ("]" if is_list else "") + closing.lstrip().removeprefix("]")
        yield from self._cursor.take_start_of(closing)

    def _require_only_calls_after(self, syntax: CallSyntax) -> Reading[None]:
        """Otherwise this bare call was an example, in an answer about calls."""
        cursor = self._cursor
        end_of_call = cursor.position
        yield from cursor.take(",", ";", syntax.between or "")
        is_followed_by_a_call = (yield from cursor.take("{", *self._tools)) is not None
        if not is_followed_by_a_call:
            yield from cursor.take_start_of(syntax.after or "]")
            yield from cursor.span(SPACE)
        following = yield from cursor.peek()
        cursor.position = end_of_call
        if not (is_followed_by_a_call or following in ("", "<") or TAG.match(following)):
            raise Malformed

    def _give_up(self, syntax: CallSyntax, start: int) -> Reading[None]:
        """Take the rest of a broken call, so that it isn't read as something else."""
        cursor = self._cursor
        if not self._must_be_known:
            opening = opening_of(syntax)
            closings = TAG.findall(syntax.after)[-1:]
            endings = (*closings, opening) if TAG.search(opening) else tuple(closings)
            if (yield from cursor.until(endings, lambda text: None)) == opening:
                cursor.position = cursor.literal_start
        text = self._marks.visible(cursor.text[start : cursor.position])
        self._emit("broken_call", self._content.release(text))

    # One call

    def _call(self, syntax: CallSyntax) -> Reading[None]:
        if syntax.envelope is not None:
            yield from self._envelope(syntax.envelope)
            return
        yield from self._head(syntax.head)
        emit = partial(self._emit, "arguments")
        cursor, marks, arguments = self._cursor, self._marks, syntax.arguments
        if isinstance(arguments, Members):
            yield from cursor.expect(arguments.opening)
            between = syntax.between or ""
            followers = (syntax.after, *(between + name for name in self._tools))
            yield from MemberReader(cursor, marks, arguments, self._announce(), followers).read(
                emit
            )
        else:
            yield from cursor.expect(arguments.opening, arguments.end)
            cursor.position = cursor.literal_start
            yield from TagReader(cursor, marks, arguments, self._announce()).read(emit)

    def _head(self, head: tuple[str | Slot, ...]) -> Reading[None]:
        """A model may leave out an id, with the literal before it."""
        cursor = self._cursor
        lacks_id = False
        for element, following in zip(head, (*head[1:], None), strict=False):
            if isinstance(element, str):
                if following is Slot.ID:
                    lacks_id = (yield from cursor.take(element)) is None
                else:
                    yield from cursor.expect(element)
            elif element is Slot.NAME:
                yield from cursor.span(SPACE)
                self._name = yield from cursor.span(NAME)
            elif not lacks_id:
                yield from cursor.span(SPACE)
                self._id = yield from cursor.span(NAME)

    def _envelope(self, envelope: Envelope) -> Reading[None]:
        cursor = self._cursor
        early_arguments = yield from self._envelope_members(envelope)
        if self._is_announced:
            return
        if early_arguments is None:
            self._announce()
            return
        end = cursor.position
        cursor.position = early_arguments
        yield from self._json_arguments()
        cursor.position = end

    def _envelope_members(
        self, envelope: Envelope, *, is_nested: bool = False
    ) -> Reading[int | None]:
        """Returns where the arguments are, if they came before the name and are still to read."""
        cursor, values = self._cursor, self._values
        yield from cursor.expect("{")
        early_arguments = None
        is_first = True
        while (yield from values.has_another("}", is_first=is_first)):
            is_first = False
            key = yield from values.key()
            yield from cursor.expect(":")
            has_arguments = self._is_announced or early_arguments is not None
            if key in envelope.arguments_keys and not has_arguments:
                if self._name is None:
                    early_arguments = cursor.position
                    yield from values.whole_value()
                else:
                    yield from self._json_arguments()
            elif key == "function" and key != envelope.name_key and not is_nested:
                early_arguments = yield from self._envelope_members(envelope, is_nested=True)
            elif key == envelope.name_key and not self._is_announced:
                self._name = yield from self._text_value()
            elif key == "id":
                self._id = str((yield from values.whole_value()) or "")
            elif key in envelope.other_keys:
                yield from values.whole_value()
            else:
                raise Malformed
        return early_arguments

    def _json_arguments(self) -> Reading[None]:
        """An object, or as in OpenAI's API, a string that holds one."""
        emit = partial(self._emit, "arguments")
        if (yield from self._cursor.take("{")) is not None:
            yield from MemberReader(self._cursor, self._marks, JSON, self._announce()).read(emit)
            return
        inner = Cursor((yield from self._text_value()).strip() or "{}", is_over=True)
        finished(inner.expect("{"))
        finished(MemberReader(inner, self._marks, JSON, self._announce()).read(emit))

    def _text_value(self) -> Reading[str]:
        """A null counts as an empty text."""
        value = yield from self._values.whole_value()
        if not isinstance(value, str | None):
            raise Malformed
        return value or ""

    def _announce(self) -> ParameterTypes:
        name = self._name
        if not name or (self._must_be_known and name not in self._tools):
            raise Malformed
        self._is_announced = True
        self._content.drops_leading_space = True
        self._emit("call", name)
        self._emit("arguments", "{")
        return self._tools.get(name, {})
