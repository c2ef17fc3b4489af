"""What generation returns: a `Completion` for each prompt, and an engine's `Update`s on the way."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxmodels.errors import JsonObject
from jaxmodels.text.replies.pieces import Piece

FinishReason = Literal["eos", "stop", "length"]


class Logprob(NamedTuple):
    """The log-probability of one token."""

    value: float
    top: dict[int, float]  # of the likeliest tokens at the same place, by id


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What followed one prompt.

    Attributes:
        text: Without special tokens, EOS or the stop string. None if there is no tokenizer. A
            chat's has any thought and calls too, unless there is a `json_schema`.
        token_ids: The new tokens, up to and including the one that ended them.
        finish_reason: "eos" (or the end of a schema), "stop" (a stop string) or "length".
        logprobs: For each token, if asked for: under the model, before any sampling option.
        prompt_tokens: The length of the prompt.
        cached_tokens: How many of those were already in the cache.
        message: After a conversation, the assistant's message to add to it. It has a `content`,
            and any `reasoning_content` and `tool_calls`. If a message was continued, this one
            replaces it.
        reasoning_tokens: How many of the new tokens were a thought, with its marks.
        stop_string: The one that ended it, if any did.
        top_logprobs: For each token, if asked for: the likeliest ids and their log-probabilities.
        prompt_logprobs: If asked for, those of the prompt's tokens after its first.
        prompt_top_logprobs: Their `top_logprobs`, if both were asked for.
        beam_score: After a beam search, the sum of its log-probabilities over its length to the
            power of `length_penalty`. transformers has this in `sequences_scores`.
        runners_up: The other answers of that search, the best first.
    """

    text: str | None
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    prompt_tokens: int
    cached_tokens: int
    message: JsonObject | None = None
    reasoning_tokens: int = 0
    stop_string: str | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[dict[int, float]] | None = None
    beam_score: float | None = None
    runners_up: list["Completion"] = field(default_factory=list, repr=False)

    @property
    def tool_calls(self) -> list[JsonObject]:
        """Each as `{"type": "function", "function": {"name": ..., "arguments": {...}}}`."""
        return (self.message or {}).get("tool_calls", [])


@dataclass(frozen=True, kw_only=True)
class Update:
    """What one step of an engine added to one request.

    Attributes:
        id: The number that `Engine.add` returned.
        token_ids: The new tokens. There may be several.
        text: What has become certain. The pieces join to exactly `completion.text`.
        pieces: The same for a chat's `message`, as `jm.Piece`s.
        logprobs: For each of those tokens, if asked for.
        top_logprobs: Likewise.
        completion: The whole result, in a request's last update.
        error: In its place, the exception that ended the request.
    """

    id: int
    token_ids: list[int]
    text: str
    pieces: list[Piece] = field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    completion: Completion | None = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        """Whether the request is over."""
        return self.completion is not None or self.error is not None
