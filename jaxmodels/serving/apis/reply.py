"""What the replies of all the APIs share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from jaxmodels.engine.completion import Completion, Update
from jaxmodels.engine.requests import Request
from jaxmodels.errors import JsonObject
from jaxmodels.serving.errors import ApiError
from jaxmodels.serving.intake import Intake

Event = JsonObject  # of a stream


class Generation(NamedTuple):
    """What a reply answers."""

    requests: list[Request]  # one for each choice
    model_name: str
    intake: Intake


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Reply(ABC):
    """The reply to one HTTP request. `add` every update to it, and then call `end`.

    Those give a stream's events. `whole` is made of the same pieces, so the two always agree.
    """

    id_prefix: ClassVar[str]

    def __init__(self, generation: Generation, choices_per_prompt: int = 1) -> None:
        self.id = self.id_prefix + secrets.token_hex(16)
        self.created = int(time.time())
        self.requests = generation.requests
        self.model_name = generation.model_name
        self.completions: dict[int, Completion] = {}  # by the choice's index
        self._choices_per_prompt = choices_per_prompt
        self._num_tokens = 0

    def add(self, index: int, update: Update) -> list[Event]:
        self._num_tokens += len(update.token_ids)
        if update.completion is not None:
            self.completions[index] = update.completion
        return self._events(index, update)

    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices it has."""
        firsts = range(0, len(self.requests), self._choices_per_prompt)
        finished = [self.completions[index] for index in firsts if index in self.completions]
        return Usage(
            prompt_tokens=sum(self.requests[index].prompt.given_length for index in firsts),
            cached_tokens=sum(completion.cached_tokens for completion in finished),
            completion_tokens=self._num_tokens,
            reasoning_tokens=sum(each.reasoning_tokens for each in self.completions.values()),
        )

    def encode(self, events: list[Event]) -> str:
        """As server-sent events, which the newer APIs name by their types."""
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)

    def trailer(self) -> str:
        """What follows the last event, whether or not the stream has failed."""
        return ""

    @abstractmethod
    def _events(self, index: int, update: Update) -> list[Event]: ...

    @abstractmethod
    def end(self) -> list[Event]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> list[Event]:
        """In place of `end`, for a stream that has begun."""

    @abstractmethod
    def whole(self) -> JsonObject: ...
