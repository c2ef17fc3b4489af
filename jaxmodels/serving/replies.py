"""The bodies of replies, whole or as the chunks of a stream.

`reply_to` gives the `Reply` for a body. Put each choice in its `completions` as it finishes. Then
ask for `chunks` after every update of a stream, or for the `whole` at the end.
"""

import json
import secrets
import string
import time
from abc import ABC, abstractmethod
from typing import ClassVar, Generic, NamedTuple, TypeVar

from jaxmodels.engine.completion import Completion, Update
from jaxmodels.engine.requests import Request
from jaxmodels.errors import JsonObject
from jaxmodels.serving.intake import Intake
from jaxmodels.serving.logprobs import (
    ScoredToken,
    Spell,
    chat_logprobs,
    completion_logprobs,
    scored_tokens,
)
from jaxmodels.serving.protocol import ChatBody, CompletionBody
from jaxmodels.text.conversation import Message
from jaxmodels.text.replies import ContentStream

BodyT = TypeVar("BodyT", ChatBody, CompletionBody)


def reply_to(
    body: ChatBody | CompletionBody, requests: list[Request], model_name: str, intake: Intake
) -> "ChatReply | CompletionReply":
    if isinstance(body, ChatBody):
        return ChatReply(body, requests, model_name, intake)
    return CompletionReply(body, requests, model_name, intake)


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    def to_json(self) -> JsonObject:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class Reply(ABC, Generic[BodyT]):
    """The reply to one HTTP request, which has a choice for each of `requests`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]  # the "object" field of a whole reply
    chunk_object: ClassVar[str]  # and of a chunk

    def __init__(
        self, body: BodyT, requests: list[Request], model_name: str, intake: Intake
    ) -> None:
        self.body: BodyT = body
        self.requests = requests
        self.completions: dict[int, Completion] = {}  # by the choice's index
        self.streams_usage = body.stream_options is not None and body.stream_options.include_usage
        self._intake = intake
        self._adapter = requests[0].options.adapter
        self._tokenizer = intake.tokenizer_for(self._adapter)
        self._header = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self) -> JsonObject:
        choices = [
            {"index": index} | self._choice(index, completion)
            for index, completion in sorted(self.completions.items())
        ]
        usage = self.usage().to_json()
        return self._header | {"object": self.whole_object, "choices": choices, "usage": usage}

    def chunks(self, index: int, update: Update) -> list[JsonObject]:
        header: JsonObject = self._header | {"object": self.chunk_object}
        if self.streams_usage:
            header["usage"] = None
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        return [header | {"choices": [blank | delta]} for delta in self._deltas(index, update)]

    def usage_chunk(self) -> JsonObject:
        usage = self.usage().to_json()
        return self._header | {"object": self.chunk_object, "choices": [], "usage": usage}

    def usage(self) -> Usage:
        prompt_tokens = cached_tokens = completion_tokens = 0
        for index, completion in self.completions.items():
            if index % self.body.n == 0:  # a prompt counts once, however many choices it has
                prompt_tokens += completion.prompt_tokens
                cached_tokens += completion.cached_tokens
            # With max_tokens of 0, the engine still makes one token, which the reply drops.
            completion_tokens += len(completion.token_ids[: self.body.max_tokens])
        return Usage(prompt_tokens, cached_tokens, completion_tokens)

    def _speller(self) -> Spell:
        return self._intake.speller(self._adapter)

    @abstractmethod
    def _choice(self, index: int, completion: Completion) -> JsonObject:
        """An entry of a whole reply's "choices", without its index."""

    @abstractmethod
    def _deltas(self, index: int, update: Update) -> list[JsonObject]:
        """The same for a stream: an entry for each chunk that this update makes."""


class ChatReply(Reply[ChatBody]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, body: ChatBody, requests: list[Request], model_name: str, intake: Intake
    ) -> None:
        super().__init__(body, requests, model_name, intake)
        self._streams: dict[int, ContentStream] = {}  # by the choice's index

    def _choice(self, index: int, completion: Completion) -> JsonObject:
        parsed = _message_of(completion)
        message = {"role": "assistant", "content": parsed["content"], "refusal": None}
        if calls := self._tool_calls(completion):
            message |= {"content": parsed["content"] or None, "tool_calls": calls}
        return {
            "message": message | _reasoning(parsed),
            "logprobs": self._logprobs(index, completion),
            "finish_reason": _finish_reason(completion),
        }

    def _deltas(self, index: int, update: Update) -> list[JsonObject]:
        deltas: list[JsonObject] = []
        if index not in self._streams:
            chat = self.requests[index].prompt.chat
            assert chat is not None
            self._streams[index] = ContentStream(self._tokenizer, chat)
            deltas.append({"delta": {"role": "assistant", "content": ""}})
        stream = self._streams[index]

        completion = update.completion
        if completion is None:
            content = stream.add(update.token_ids, update.text)
            return deltas + self._content_deltas(index, content, update)

        message = _message_of(completion)
        if reasoning := _reasoning(message):
            deltas.append({"delta": reasoning})
        deltas += self._content_deltas(index, stream.rest(message), update)
        for number, call in enumerate(self._tool_calls(completion)):
            deltas.append({"delta": {"tool_calls": [{"index": number} | call]}})
        deltas.append({"delta": {}, "finish_reason": _finish_reason(completion)})
        return deltas

    def _content_deltas(self, index: int, content: str, update: Update) -> list[JsonObject]:
        if not content and not update.logprobs:
            return []
        return [{"delta": {"content": content}, "logprobs": self._logprobs(index, update)}]

    def _tool_calls(self, completion: Completion) -> list[JsonObject]:
        calls = completion.tool_calls
        if not self.body.parallel_tool_calls:
            calls = calls[:1]
        return [_encoded_call(call["function"]) for call in calls]

    def _logprobs(self, index: int, result: Completion | Update) -> JsonObject | None:
        if not self.body.logprobs:
            return None
        tokens = scored_tokens(result.token_ids, result.logprobs, result.top_logprobs)
        eos_ids = self.requests[index].options.sampling.eos_ids
        return chat_logprobs(self._speller(), tokens, eos_ids)


class CompletionReply(Reply[CompletionBody]):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, body: CompletionBody, requests: list[Request], model_name: str, intake: Intake
    ) -> None:
        super().__init__(body, requests, model_name, intake)
        self._characters_sent: dict[int, int] = {}  # by the choice's index

    def _choice(self, index: int, completion: Completion) -> JsonObject:
        text = self._echo(index)
        tokens = self._scored_prompt(index, completion)
        finish_reason = "length"
        if self.body.max_tokens > 0:
            text += completion.text or ""
            tokens += scored_tokens(
                completion.token_ids, completion.logprobs, completion.top_logprobs
            )
            finish_reason = _finish_reason(completion)
        logprobs = self._logprobs(tokens, text, 0)
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _deltas(self, index: int, update: Update) -> list[JsonObject]:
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
            delta["finish_reason"] = _finish_reason(completion)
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


def _message_of(completion: Completion) -> Message:
    assert completion.message is not None  # a chat's completion always has one
    return completion.message


def _reasoning(message: Message) -> JsonObject:
    if "reasoning_content" not in message:
        return {}
    return {"reasoning_content": message["reasoning_content"]}


def _encoded_call(function: JsonObject) -> JsonObject:
    # Some chat templates insist on an id of nine letters and digits when it comes back.
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {"id": id, "type": "function", "function": function | {"arguments": arguments}}


def _finish_reason(completion: Completion) -> str:
    if completion.finish_reason == "length":
        return "length"
    return "tool_calls" if completion.tool_calls else "stop"
