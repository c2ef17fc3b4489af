"""How a model lays out its replies. Every text here is marked text, as its template writes it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from jaxmodels.text.replies.marks import TAG, Marks


class Prompted(Enum):
    """What a prompt has already written of the thought."""

    NOTHING = auto()
    OPENING = auto()
    ALL = auto()  # an empty one, which tells the model not to think


class Thought(NamedTuple):
    opening: str
    closing: str
    is_known: bool  # to the template. Otherwise these are only the usual marks

    def split_prompt(self, prompt: str) -> tuple[str, Prompted]:
        """The prompt without any thought at its end, and how much of one that was."""
        prompted = Prompted.NOTHING
        if prompt.rstrip().endswith(self.closing.strip()):
            prompt = prompt.rstrip().removesuffix(self.closing.strip())
            prompted = Prompted.ALL
        if prompt.rstrip().endswith(self.opening.strip()):
            prompt = prompt.rstrip().removesuffix(self.opening.strip())
            prompted = Prompted.OPENING if prompted is Prompted.NOTHING else prompted
        return prompt, prompted

    def after_empty_thought(self, reply: str) -> str:
        """Many templates write an empty thought, or its closing alone, where there is none."""
        rest = reply.lstrip().removeprefix(self.opening.strip()).lstrip()
        if not rest.startswith(self.closing.strip()):
            return reply
        return rest.removeprefix(self.closing.strip()).lstrip()


class Channels(NamedTuple):
    """A reply in parts, each of which has a header that says what it is.

    A header ends in a tag. The thought's opening is one, and its closing ends any part.
    """

    restart: str  # between the end of a part and the next header
    content_headers: tuple[str, ...]
    call_header: tuple[str, str] | None  # what is before the tool's name, and after it


class Constants(NamedTuple):
    true: str = "true"
    false: str = "false"
    null: str = "null"


class Members(NamedTuple):
    """Arguments that are written as code. The defaults are JSON's."""

    opening: str = "{"
    closing: str = "}"
    assign: str = ": "
    separator: str = ", "
    quote: str = '"'
    has_escapes: bool = True  # otherwise a string is written as it is, quotes and all
    constants: Constants = Constants()
    sorts_keys: bool = False
    is_json: bool = False


JSON = Members(is_json=True)
PYTHON = Members("(", ")", "=", constants=Constants("True", "False", "None"))


class Tags(NamedTuple):
    """Arguments that each stand between tags, where only a schema tells `7` from `"7"`."""

    opening: str  # before a key
    before_string: str  # between a key and its value
    before_other: str  # the same, unless the format says which values are strings
    closing: str  # after a value
    end: str  # the tag that follows the last argument
    string_wrapper: tuple[str, str] | None  # around a string that could be taken for tags
    constants: Constants
    sorts_keys: bool


class Slot(Enum):
    NAME = auto()
    ID = auto()


class Envelope(NamedTuple):
    """A call that is one JSON object, whose keys a model may write in any order."""

    name_key: str = "name"
    arguments_keys: tuple[str, ...] = ("arguments", "parameters")
    other_keys: tuple[str, ...] = ("id", "type")


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """Calls are `before`, each call with `between` them, and `after`.

    One call is its `head`, its arguments and its `tail`.
    """

    before: str
    head: tuple[str | Slot, ...]
    arguments: Members | Tags
    tail: tuple[str | Slot, ...] = ()
    between: str | None  # None if the template writes only one call
    after: str
    envelope: Envelope | None = None

    @property
    def closes_each_call(self) -> bool:
        """Whether each call has an opening and a closing of its own."""
        between = "".join((self.between or "").split())
        return between == "".join((self.after + self.before).split())

    @property
    def is_bare(self) -> bool:
        """With no tag to announce them, calls are the whole answer, and name the given tools."""
        return not TAG.search(self.before) and not self.before.lstrip().startswith("<")


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    marks: Marks
    thought: Thought
    content_opening: str = ""  # white space, or a tag such as <answer>
    content_closings: tuple[str, ...] = ()  # before the end token, of a plain answer or any other
    channels: Channels | None = None
    calls: tuple[CallSyntax, ...] = ()  # none if they can't be read. The first is the one to write
    template_writes_calls: bool = True  # otherwise `calls` are the usual ones for its tokens
    end_ids: tuple[int, ...] = ()  # of the tokens that end a plain answer, and one with calls
    inner_tokens: frozenset[str] = frozenset()  # special, but written before the answer is over

    def prompted(self, prompt: str) -> Prompted:
        """From a template's text, which isn't marked."""
        return self.spelled_thought.split_prompt(prompt)[1]

    @property
    def spelled_thought(self) -> Thought:
        opening, closing, is_known = self.thought
        return Thought(self.marks.spell(opening), self.marks.spell(closing), is_known)
