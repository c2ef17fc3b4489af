"""Replies in OpenAI's first form, with `choices`, and those of /v1/completions."""

import json
from abc import abstractmethod
from typing import ClassVar, Generic, TypeVar

from jaxmodels.engine.completion import Completion, Update
from jaxmodels.errors import JsonObject
from jaxmodels.serving.apis.reply import Event, Generation, Reply, Usage
from jaxmodels.serving.errors import ApiError
from jaxmodels.serving.logprobs import ScoredToken, Spell, completion_logprobs, scored_tokens
from jaxmodels.serving.protocol import ChatBody, CompletionBody, StreamOptions

BodyT = TypeVar("BodyT", ChatBody, CompletionBody)


class ChoicesReply(Reply, Generic[BodyT]):
    whole_object: ClassVar[str]  # the "object" field of a whole reply
    chunk_object: ClassVar[str]  # and of a chunk

    def __init__(self, body: BodyT, generation: Generation) -> None:
        super().__init__(generation, body.n)
        self.body: BodyT = body
        self._stream_options = body.stream_options or StreamOptions()
        # Taken now, since the adapter may be unloaded before the whole reply is written.
        adapter = self.requests[0].options.adapter
        self._tokenizer = generation.intake.tokenizer_for(adapter)
        wants_logprobs = self.requests[0].options.sampling.logprobs
        self._spell = generation.intake.speller(adapter) if wants_logprobs else None
        self._header = {"id": self.id, "created": self.created, "model": self.model_name}

    def whole(self) -> JsonObject:
        choices = [
            {"index": index} | self._choice(index, completion)
            for index, completion in sorted(self.completions.items())
        ]
        usage = _usage_json(self.usage())
        return self._header | {"object": self.whole_object, "choices": choices, "usage": usage}

    def end(self) -> list[Event]:
        if not self._stream_options.include_usage:
            return []
        usage = _usage_json(self.usage())
        return [self._header | {"object": self.chunk_object, "choices": [], "usage": usage}]

    def failure(self, error: ApiError) -> list[Event]:
        return [error.body]

    def encode(self, events: list[Event]) -> str:
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events)

    def trailer(self) -> str:
        return "data: [DONE]\n\n"

    def _events(self, index: int, update: Update) -> list[Event]:
        deltas = self._deltas(index, update)
        header: JsonObject = self._header | {"object": self.chunk_object}
        if self._stream_options.continuous_usage_stats:
            header["usage"] = _usage_json(self.usage())
        elif self._stream_options.include_usage:
            header["usage"] = None
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        return [header | {"choices": [blank | delta]} for delta in deltas]

    def _speller(self) -> Spell:
        assert self._spell is not None
        return self._spell

    @abstractmethod
    def _choice(self, index: int, completion: Completion) -> JsonObject:
        """An entry of a whole reply's "choices", without its index."""

    @abstractmethod
    def _deltas(self, index: int, update: Update) -> list[JsonObject]:
        """The same for a stream: an entry for each chunk that this update makes."""


class CompletionReply(ChoicesReply[CompletionBody]):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._characters_sent: dict[int, int] = {}  # by the choice's index

    def usage(self) -> Usage:
        """With a max_tokens of 0, the engine still makes one token, which the reply drops."""
        usage = super().usage()
        return usage if self.body.max_tokens else usage._replace(completion_tokens=0)

    def _choice(self, index: int, completion: Completion) -> JsonObject:
        text = self._echo(index)
        tokens = self._scored_prompt(index, completion)
        finish_reason = "length"
        if self.body.max_tokens > 0:
            text += completion.text or ""
            tokens += scored_tokens(
                completion.token_ids, completion.logprobs, completion.top_logprobs
            )
            finish_reason = finish_reason_of(completion)
        logprobs = self._logprobs(tokens, text, 0)
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _deltas(self, index: int, update: Update) -> list[JsonObject]:
        if not self.body.stream:
            return []
        completion = update.completion
        if completion is not None and self.body.max_tokens == 0:
            return [self._choice(index, completion)]

        is_first = index not in self._characters_sent
        text = self._echo(index) + update.text if is_first else update.text
        start = self._characters_sent.get(index, 0)
        self._characters_sent[index] = start + len(text)
        tokens = scored_tokens(update.token_ids, update.logprobs, update.top_logprobs)
        if not text and not tokens and completion is None:
            return []
        delta: JsonObject = {"text": text, "logprobs": self._logprobs(tokens, text, start)}
        if completion is not None:
            delta["finish_reason"] = finish_reason_of(completion)
        return [delta]

    def _echo(self, index: int) -> str:
        if not self.body.echo:
            return ""
        prompt = self.body.prompts[index // self.body.n]
        if isinstance(prompt, str):
            return prompt
        return self._tokenizer.decode(prompt, clean_up_tokenization_spaces=False)

    def _scored_prompt(self, index: int, completion: Completion) -> list[ScoredToken]:
        if completion.prompt_logprobs is None:
            return []
        first, *rest = self.requests[index].prompt.ids
        scored = scored_tokens(rest, completion.prompt_logprobs, completion.prompt_top_logprobs)
        return [ScoredToken(first, None, {}), *scored]

    def _logprobs(self, tokens: list[ScoredToken], text: str, start: int) -> JsonObject | None:
        if self.body.logprobs is None:
            return None
        return completion_logprobs(self._speller(), tokens, text, start)


def finish_reason_of(completion: Completion) -> str:
    return "length" if completion.finish_reason == "length" else "stop"


def _usage_json(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
