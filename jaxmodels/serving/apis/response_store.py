"""The responses that a later request can go on from, within a bounded memory."""

import json
from collections import OrderedDict
from typing import NamedTuple

from jaxmodels.errors import JsonObject
from jaxmodels.text.conversation import Message

MAX_STORED_BYTES = 128 * 2**20


class Stored(NamedTuple):
    response: JsonObject
    conversation: list[Message]  # all of it, so that it outlives the responses before it


class ResponseStore:
    """The one that was used longest ago goes first. It is for the event loop's thread.

    An id is too long to guess, so whoever has one may read its response.
    """

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, bytes] = OrderedDict()  # as JSON, whose size is known
        self._bytes = 0

    def put(self, id: str, stored: Stored) -> None:
        self._entries[id] = json.dumps(stored).encode()
        self._bytes += len(self._entries[id])
        while self._bytes > self._max_bytes:
            self.delete(next(iter(self._entries)))

    def get(self, id: str) -> Stored | None:
        if id not in self._entries:
            return None
        self._entries.move_to_end(id)
        return Stored(*json.loads(self._entries[id]))

    def delete(self, id: str) -> None:
        self._bytes -= len(self._entries.pop(id))
