"""Reading a reply by its learned format: the thought, and then the content and the calls."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import partial

from jaxmodels.text.conversation import Message, Tool
from jaxmodels.text.replies.calls import NAME, CallReader, opening_of
from jaxmodels.text.replies.cursor import SPACE, Cursor, Reading
from jaxmodels.text.replies.formats import CallSyntax, Channels, Prompted, ReplyFormat
from jaxmodels.text.replies.marks import TAG, atoms, leading_space, split_first_atom
from jaxmodels.text.replies.pieces import ReplyParser
from jaxmodels.text.replies.schemas import parameter_types
from jaxmodels.text.replies.trimming import TrimmedText

_LONGEST_HEADER = 300


class Phase(Enum):
    """Where a reply has got to."""

    START = auto()  # a thought may yet begin
    THOUGHT = auto()
    GAP = auto()  # in the white space or the headers before the answer
    ANSWER = auto()  # in the content and the calls


class FormatParser(ReplyParser):
    """Calls are read only if there are `tools`. `start` is a message that the reply continues."""

    def __init__(
        self,
        format: ReplyFormat,
        tools: Iterable[Tool] | None,
        prompted: Prompted = Prompted.NOTHING,
        start: Message | None = None,
    ) -> None:
        super().__init__(start)
        self.phase = Phase.START
        self._format = format
        self._marks = format.marks
        self._cursor = Cursor()
        self._thought = TrimmedText(partial(self._emit, "reasoning"), drops_leading_space=True)
        self._content = TrimmedText(partial(self._emit, "content"), drops_leading_space=False)
        self._has_thought = False
        self._header_start: int | None = None  # while a part's header is being read
        self._is_continued = start is not None

        self._syntaxes = format.calls if tools else ()
        self._openings = tuple(opening_of(each) for each in self._syntaxes if not each.is_bare)
        types = parameter_types(tools or ())
        self._calls = CallReader(self._cursor, self._marks, types, self._emit, self._content)

        self._reading = self._reply(prompted)
        self.add_text("" if start is None else self._marks.mark(start["content"]))
        self._leave_out_the_start()

    def add(self, token: int, text: str) -> None:
        mark = self._marks.by_id.get(token)
        if mark is None:
            # A special token has no text, but in a header it parts two words.
            self.add_text(text or (" " if self._is_in_header else ""))
            return
        spelling = self._marks.visible(mark)
        self.add_text((text.removesuffix(spelling) if text.endswith(spelling) else "") + mark)

    def add_text(self, text: str) -> None:
        self._cursor.text += text
        next(self._reading, None)

    def finish(self, text: str = "") -> None:
        self._cursor.is_over = True
        self.add_text(text)

    @property
    def _is_in_header(self) -> bool:
        """Of one that has begun with a tag, and so can't turn out to be a content."""
        start = self._header_start
        return start is not None and TAG.match(self._cursor.text, start) is not None

    def _leave_out_the_start(self) -> None:
        """Its text is no news. But a call that it begins is, since only the whole can be used."""
        if self._is_continued and self.phase is Phase.ANSWER:
            self._content.finish()
        kinds = [piece.kind for piece in self._pieces]
        self._taken = kinds.index("call") if "call" in kinds else len(kinds)

    def _reply(self, prompted: Prompted) -> Reading[None]:
        channels = self._format.channels
        if channels is None:
            yield from self._before_the_answer(prompted)
            yield from self._answer()
        else:
            yield from self._parts(channels, prompted)

        # Beside a thought or a call, the white space at the content's end is only layout.
        if not self._has_thought and not self._calls.has_read_a_call:
            closings = self._format.content_closings
            self._content.finish(without=leading_space(closings[0]) if closings else "")

    def _thought_text(self) -> Reading[None]:
        self.phase = Phase.THOUGHT
        self._has_thought = True
        self._thought.separate()
        thought = self._format.thought
        yield from self._cursor.take(thought.opening)  # a model may repeat its prompt's
        yield from self._cursor.until(
            (thought.closing,), lambda text: self._thought.add(self._marks.visible(text))
        )
        self.phase = Phase.GAP

    def _add_content(self, marked: str) -> None:
        self._content.add(self._marks.visible(marked))

    # A reply that is one text, with tags in it

    def _before_the_answer(self, prompted: Prompted) -> Reading[None]:
        cursor, thought = self._cursor, self._format.thought
        # Where white space comes before a thought, it is no part of an answer either.
        if prompted is Prompted.ALL or (thought.opening[0].isspace() and not self._is_continued):
            self.phase = Phase.GAP
        if prompted is Prompted.OPENING or (yield from cursor.take(thought.opening)):
            yield from self._thought_text()
        elif thought.is_known and (yield from cursor.take(thought.closing)):
            self.phase = Phase.GAP

        opening = self._format.content_opening
        if opening.strip() and (yield from cursor.take(opening)):
            self.phase = Phase.GAP
        if self.phase is Phase.GAP:
            yield from self._skip_blank_lines()
        elif opening.isspace() and not self._is_continued:
            # The model writes that too, so a message that kept it would next time have it twice.
            yield from cursor.skip_exactly(opening)
        self.phase = Phase.ANSWER

    def _skip_blank_lines(self) -> Reading[None]:
        """Skip white space, but not the indentation of a new line."""
        space = yield from self._cursor.span(SPACE)
        if "\n" in space:
            self._cursor.position -= len(space.rpartition("\n")[2])

    def _answer(self) -> Reading[None]:
        cursor = self._cursor
        yield from self._any_calls(cursor.position, bare=True)
        openings = self._openings
        closings = {
            split_first_atom(closing)[0]: closing
            for closing in self._format.content_closings
            if TAG.match(closing.lstrip())
        }
        while literal := (yield from cursor.until((*openings, *closings), self._add_content)):
            start = cursor.literal_start
            if literal not in openings:
                cursor.position = start
                yield from self._closing(closings[literal])
            elif not (yield from self._any_calls(start, bare=False)):
                self._add_content(cursor.text[start : cursor.position])

    def _closing(self, closing: str) -> Reading[None]:
        """It is the content's end only if nothing follows it, other than a call."""
        cursor = self._cursor
        start = cursor.position
        yield from cursor.take_start_of(closing)
        end = cursor.position
        yield from cursor.span(SPACE)
        if (yield from cursor.peek()):
            if (yield from cursor.take(*self._openings)) is None:
                self._add_content(cursor.text[start:end])
            cursor.position = end

    def _any_calls(self, start: int, *, bare: bool) -> Reading[bool]:
        """Try each syntax on the text from `start`. If none fits, the cursor hasn't moved."""
        cursor = self._cursor
        resume_at = cursor.position
        for syntax in self._syntaxes:
            cursor.position = start
            if syntax.is_bare != bare or (yield from cursor.take(opening_of(syntax))) is None:
                continue
            if (yield from self._calls.read(syntax, start)):
                return True
        cursor.position = resume_at
        return False

    # A reply in parts, each with a header

    def _parts(self, channels: Channels, prompted: Prompted) -> Reading[None]:
        cursor, thought = self._cursor, self._format.thought
        if self._is_continued:
            yield from self._content_part()
        elif prompted is Prompted.OPENING:
            yield from self._thought_text()
        while True:
            if self.phase is Phase.START:
                self.phase = Phase.GAP
            yield from cursor.take(channels.restart)
            start = cursor.position
            header = yield from self._header(channels)
            if header is None and not (yield from cursor.peek()):
                return
            if header is not None and atoms(header) == atoms(thought.opening):
                yield from self._thought_text()
                continue
            self.phase = Phase.ANSWER
            if header is not None and (name := self._recipient(channels, header)):
                yield from self._call_part(self._syntaxes[0], name, start)
            else:
                self._content.separate()
                yield from self._content_part()

    def _header(self, channels: Channels) -> Reading[str | None]:
        """None if the part has none, and then only a header that was cut off is skipped."""
        cursor, thought = self._cursor, self._format.thought
        headers = [thought.opening, *channels.content_headers]
        if channels.call_header is not None:
            headers.append(channels.call_header[1])
        last_tags = tuple(dict.fromkeys(atoms(header)[-1] for header in headers))

        start = cursor.position
        self._header_start = start
        tag = yield from cursor.until((*last_tags, thought.closing), lambda text: None)
        self._header_start = None
        header = cursor.text[start : cursor.position]
        if tag in last_tags and len(header) <= _LONGEST_HEADER:
            return header
        known_starts = [*headers, channels.restart, *(channels.call_header or ())]
        first_atoms = {atoms(text)[0] for text in known_starts if text.strip()}
        is_cut_off = tag is None and set(atoms(header)[:1]) <= first_atoms
        if not (is_cut_off and len(header) <= _LONGEST_HEADER):
            cursor.position = start
        return None

    def _recipient(self, channels: Channels, header: str) -> str | None:
        """The tool that a header names, wherever in it. Models differ from templates in that."""
        if channels.call_header is None or not self._syntaxes:
            return None
        before, after = channels.call_header
        is_content = any(atoms(header) == atoms(known) for known in channels.content_headers)
        if is_content or atoms(header)[-1] != atoms(after)[-1]:
            return None
        # Such as "to=" and "functions.", the second of which a model may leave out.
        key, equals, namespace = "".join(before.split()[-1:]).rpartition("=")
        pattern = rf"{re.escape(key + equals)}\s*(?:{re.escape(namespace)})?({NAME.pattern})"
        name = re.search(pattern, header)
        return None if name is None else name[1]

    def _call_part(self, syntax: CallSyntax, name: str, start: int) -> Reading[None]:
        cursor = self._cursor
        body = cursor.position
        is_call = (yield from cursor.take(opening_of(syntax))) is not None
        if not (is_call and (yield from self._calls.read(syntax, start, name))):
            cursor.position = body
            self._content.separate()
        yield from self._content_part()

    def _content_part(self) -> Reading[None]:
        self.phase = Phase.ANSWER
        closings = [self._format.thought.closing]
        for closing in self._format.content_closings:
            closings += TAG.findall(closing)
        literals = tuple(closings)
        yield from self._cursor.until(literals, self._add_content)
        while (yield from self._cursor.take(*literals)):
            pass
