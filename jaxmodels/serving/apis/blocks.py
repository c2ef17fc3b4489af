"""A reply as a row of blocks, each a thought, a text or a call, which open, grow and close."""

import secrets
import string
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxmodels.engine.completion import Update

BlockKind = Literal["reasoning", "content", "call"]
_ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass
class Block:
    kind: BlockKind
    index: int
    name: str = ""  # of a call's tool
    is_whole: bool = True  # False for a call that is broken, or a text that was cut off
    # Some chat templates insist on an id of nine letters and digits when a call comes back.
    id: str = field(
        default_factory=lambda: "".join(secrets.choice(_ID_CHARACTERS) for _ in range(9))
    )
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, the JSON of its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    what: Literal["open", "grow", "close"]
    block: Block
    text: str = ""  # that it has grown by


class Blocks:
    """Without `parallel_calls`, every call after the first is left out."""

    def __init__(self, *, parallel_calls: bool) -> None:
        self.all: list[Block] = []
        self.calls: list[Block] = []
        self._parallel_calls = parallel_calls
        self._open: Block | None = None
        self._changes: list[Change] = []

    @property
    def has_only_whole_calls(self) -> bool:
        """Whether the client should now run them."""
        return bool(self.calls) and all(call.is_whole for call in self.calls)

    def text_of(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.all if block.kind == kind)

    def add(self, update: Update) -> list[Change]:
        self._changes = []
        for kind, text in update.pieces:
            match kind:
                case "reasoning" | "content":
                    if self._open is None or self._open.kind != kind:
                        self._begin(Block(kind, len(self.all)))
                    self._grow(text)
                case "call":
                    self._close()
                    if self._parallel_calls or not self.calls:
                        self.calls.append(Block("call", len(self.all), text))
                        self._begin(self.calls[-1])
                case "arguments":
                    self._grow(text)
                case "call_end" | "broken_call":
                    self._close(is_whole=kind == "call_end")
        if update.completion is not None:
            self._close(is_whole=update.completion.finish_reason != "length")
        return self._changes

    def _begin(self, block: Block) -> None:
        self._close()
        self.all.append(block)
        self._open = block
        self._changes.append(Change("open", block))

    def _grow(self, text: str) -> None:
        if self._open is None or not text:
            return
        self._open.pieces.append(text)
        if self._changes and self._changes[-1].what == "grow":
            text = self._changes.pop().text + text
        self._changes.append(Change("grow", self._open, text))

    def _close(self, *, is_whole: bool = True) -> None:
        if self._open is not None:
            self._open.is_whole = is_whole
            self._changes.append(Change("close", self._open))
            self._open = None
