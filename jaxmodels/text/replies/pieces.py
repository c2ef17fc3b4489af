"""What a parser gives as a reply grows, and the message that those pieces join to."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from jaxmodels.text.conversation import Message, ToolCall, tool_call

PieceKind = Literal["reasoning", "content", "call", "arguments", "call_end", "broken_call"]


class Piece(NamedTuple):
    """A part of a reply that has become certain.

    Attributes:
        kind: "reasoning" or "content" for more of those. A tool call is a "call", any number of
            "arguments", and then a "call_end". If it is cut off or goes wrong, the last is a
            "broken_call" instead, and its arguments don't join to valid JSON.
        text: For a "call", the tool's name. The "arguments" join to a JSON object, however the
            model wrote them. A "call_end" has any id that the model gave, and a "broken_call" the
            text that it wrote for the call, which a message has in its content.
    """

    kind: PieceKind
    text: str


class ReplyParser(ABC):
    """Reads one reply, token by token. `start` is the message that the reply continues, if any."""

    def __init__(self, start: Message | None) -> None:
        self._fields: Message = start or {"role": "assistant"}  # those that have no pieces
        self._pieces: list[Piece] = []
        self._taken = 0

    @abstractmethod
    def add(self, token: int, text: str) -> None:
        """`text` is what decoding has gained with that token."""

    @abstractmethod
    def add_text(self, text: str) -> None:
        """For the part of a token that comes before a stop string."""

    @abstractmethod
    def finish(self, text: str = "") -> None:
        """`text` is what decoding had still held back, such as half a character."""

    def take_pieces(self) -> list[Piece]:
        """Those since the last call."""
        start, self._taken = self._taken, len(self._pieces)
        return self._pieces[start:]

    def message(self) -> Message:
        return self._fields | joined(self._pieces)

    def _emit(self, kind: PieceKind, text: str) -> None:
        self._pieces.append(Piece(kind, text))


def joined_content(pieces: Iterable[Piece]) -> str:
    return "".join(text for kind, text in pieces if kind in ("content", "broken_call"))


def joined(pieces: Sequence[Piece]) -> Message:
    """The fields of the message that they spell."""
    reasoning: list[str] = []
    calls: list[ToolCall] = []
    name = ""
    arguments: list[str] = []
    for kind, text in pieces:
        match kind:
            case "reasoning":
                reasoning.append(text)
            case "call":
                name = text
                arguments = []
            case "arguments":
                arguments.append(text)
            case "call_end":
                calls.append(tool_call(name, json.loads("".join(arguments)), text or None))

    fields: Message = {"content": joined_content(pieces)}
    if reasoning:
        fields["reasoning_content"] = "".join(reasoning)
    if calls:
        fields["tool_calls"] = calls
    return fields
