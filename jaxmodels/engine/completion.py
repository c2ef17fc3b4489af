"""Turning one row's tokens into text as they arrive, and deciding when the row is over."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from jaxmodels.engine.detokenizing import TextDecoder
from jaxmodels.engine.prompts import IMAGE
from jaxmodels.engine.requests import Request
from jaxmodels.text.replies import overlap, parse_reply

FinishReason = Literal["eos", "stop", "length"]


class Logprob(NamedTuple):
    value: float
    top: dict[int, float]  # of the likeliest tokens at the same place, by id


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What followed one prompt.

    Attributes:
        text: Without special tokens, EOS or the stop string. None if there is no tokenizer.
        token_ids: The new tokens, up to and including the one that ended them.
        finish_reason: "eos" (or the end of a schema), "stop" (a stop string) or "length".
        logprobs: For each token, if asked for: under the model, before any sampling option.
        prompt_tokens: The length of the prompt.
        cached_tokens: How many of those were already in the cache.
        message: After a conversation, the assistant's message to add to it. Its `content` is
            without the tool calls. If a message was continued, this one replaces it.
        top_logprobs: For each token, if asked for: the likeliest ids and their log-probabilities.
        prompt_logprobs: If asked for, those of the prompt's tokens after its first.
        prompt_top_logprobs: Their `top_logprobs`, if both were asked for.
    """

    text: str | None
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    prompt_tokens: int
    cached_tokens: int
    message: dict[str, Any] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[dict[int, float]] | None = None

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each as `{"type": "function", "function": {"name": ..., "arguments": {...}}}`."""
        return (self.message or {}).get("tool_calls", [])


@dataclass(frozen=True, kw_only=True)
class Update:
    """What one step of an engine added to one request.

    Attributes:
        id: The number that `Engine.add` returned.
        token_ids: The new tokens. There may be several.
        text: What has become certain. The pieces join to exactly `completion.text`.
        logprobs: For each of those tokens, if asked for.
        top_logprobs: Likewise.
        completion: The whole result, in a request's last update.
        error: In its place, the exception that ended the request.
    """

    id: int
    token_ids: list[int]
    text: str
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    completion: Completion | None = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        """Whether the request is over."""
        return self.completion is not None or self.error is not None


class Row:
    """One prompt's progress. Streamed or not, its text is made here, so the two agree."""

    def __init__(self, request: Request, tokenizer: Any) -> None:
        self.prompt, self._chat = request.prompt.ids, request.prompt.chat
        self.limit, self.options = request.limit, request.options
        self.token_ids: list[int] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: dict[int, Logprob] = {}  # by position
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.text = ""
        self._cut_off = ""  # a stop string, and the rest of the token that completed it
        self._taken = self._reported = 0  # characters, and tokens
        # SentencePiece drops the space before a first token, which a continued text needs.
        context = [id for id in self.prompt[-8:] if id != IMAGE] if request.continues else []
        self._decoder = None if tokenizer is None else TextDecoder(tokenizer, context)

    def append(self, token: int, logprob: Logprob | None, *, is_complete: bool = False) -> None:
        """`is_complete` if a grammar lets nothing follow."""
        self.token_ids.append(token)
        self.logprobs += [] if logprob is None else [logprob]
        is_eos = token in self.options.sampling.eos_token_id
        if is_eos or is_complete or len(self.token_ids) == self.limit:
            self.finish_reason = "eos" if is_eos or is_complete else "length"
        if token in self.options.stop_ids:
            self.finish_reason = "stop"
        if self._decoder is None:
            return
        earlier = len(self.text)
        if not is_eos:
            self.text += self._decoder.add(token)
        if self.finish_reason:
            self.text += self._decoder.flush()
        if len(self.token_ids) > self.options.sampling.min_new_tokens:
            self._cut_at_stop_string(earlier)

    def _cut_at_stop_string(self, earlier: int) -> None:
        """End the text at the first stop string that reaches past its `earlier` characters."""
        starts = [
            self.text.find(stop, max(earlier - len(stop) + 1, 0))
            for stop in self.options.stop_strings
        ]
        cut = min((start for start in starts if start >= 0), default=None)
        if cut is not None:
            self.text, self._cut_off = self.text[:cut], self.text[cut:]
            self.finish_reason = "stop"

    def take_text(self) -> str:
        """The text since the last call, except an ending that may yet become a stop string."""
        stops = () if self.finish_reason else self.options.stop_strings
        held = [overlap(self.text, stop) for stop in stops]
        start, self._taken = self._taken, len(self.text) - max(held, default=0)
        return self.text[start : self._taken]

    def take_update(self, id: int) -> Update:
        """All that is new since the last call."""
        completion = self.completion() if self.finish_reason else None
        start, self._reported = self._reported, len(self.token_ids)
        logprobs, top = self._unzipped(self.logprobs[start:], self.options.sampling.logprobs)
        return Update(
            id=id,
            token_ids=self.token_ids[start:],
            text=self.take_text(),
            logprobs=logprobs,
            top_logprobs=top,
            completion=completion,
        )

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        logprobs, top = self._unzipped(self.logprobs, self.options.sampling.logprobs)
        of_prompt = [each for _, each in sorted(self.prompt_logprobs.items())]
        prompt_logprobs, prompt_top = self._unzipped(of_prompt, self.options.prompt_logprobs)
        return Completion(
            text=None if self._decoder is None else self.text,
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            logprobs=logprobs,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            message=self._message(),
            top_logprobs=top,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_top,
        )

    def _unzipped(self, logprobs: list[Logprob], is_wanted: bool) -> tuple[Any, Any]:
        values, top = [each.value for each in logprobs], [each.top for each in logprobs]
        return (values, top if self.options.top_logprobs else None) if is_wanted else (None, None)

    def _message(self) -> dict[str, Any] | None:
        if self._chat is None or self._decoder is None:
            return None
        is_ended = self.token_ids[-1] in self.options.ending_ids
        ids = self.token_ids[:-1] if is_ended else self.token_ids
        return parse_reply(self._decoder.tokenizer, self._chat, ids, self.text, self._cut_off)
