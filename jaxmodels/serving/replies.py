"""The bodies of replies, whole or as the chunks of a stream."""

import secrets
import string
import time
from abc import ABC, abstractmethod
from functools import partial
from json import dumps
from typing import Any, ClassVar

from jaxmodels.engine.completion import Completion, Update
from jaxmodels.engine.requests import Request
from jaxmodels.serving.intake import Intake
from jaxmodels.serving.logprobs import chat_logprobs, completion_logprobs, scored
from jaxmodels.serving.protocol import ChatBody, CompletionBody
from jaxmodels.text.replies import ContentStream

Json = dict[str, Any]


class Reply(ABC):
    """To one HTTP request, which has a choice for each of `requests`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Any, requests: list[Request], model: str, intake: Intake) -> None:
        self.body, self.requests = body, requests
        adapter = requests[0].options.adapter
        self.tokenizer, self._speller = (
            intake.tokenizer_for(adapter),
            partial(intake.speller, adapter),
        )
        self.completions: dict[int, Completion] = {}  # as they finish
        self.streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._header = {"id": id, "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [{"index": i} | self._choice(i, c) for i, c in sorted(self.completions.items())]
        return self._header | {"object": self.whole_object, "choices": choices, "usage": self.usage}

    def chunks(self, index: int, update: Update) -> list[Json]:
        header = self._header | {"object": self.chunk_object}
        header |= {"usage": None} if self.streams_usage else {}
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        return [header | {"choices": [blank | each]} for each in self._deltas(index, update)]

    def usage_chunk(self) -> Json:
        return self._header | {"object": self.chunk_object, "choices": [], "usage": self.usage}

    @property
    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [each for index, each in self.completions.items() if index % self.body.n == 0]
        prompt = sum(each.prompt_tokens for each in firsts)
        new = sum(len(each.token_ids[: self.body.max_tokens]) for each in self.completions.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }

    @abstractmethod
    def _choice(self, index: int, completion: Completion) -> Json: ...

    @abstractmethod
    def _deltas(self, index: int, update: Update) -> list[Json]: ...


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: Any, requests: list[Request], model: str, intake: Intake) -> None:
        super().__init__(body, requests, model, intake)
        self._contents: dict[int, ContentStream] = {}

    def _choice(self, index: int, completion: Completion) -> Json:
        calls, message = self._calls(completion), completion.message or {}
        reply = {"role": "assistant", "content": message["content"], "refusal": None}
        if calls:
            reply |= {"content": message["content"] or None, "tool_calls": calls}
        return {
            "message": reply | _reasoning(message),
            "logprobs": self._logprobs(index, completion),
            "finish_reason": _finish_reason(completion),
        }

    def _deltas(self, index: int, update: Update) -> list[Json]:
        deltas: list[Json] = []
        if index not in self._contents:
            chat: Any = self.requests[index].prompt.chat
            self._contents[index] = ContentStream(self.tokenizer, chat)
            deltas.append({"delta": {"role": "assistant", "content": ""}})
        content, done = self._contents[index], update.completion
        piece = (
            content.rest(done.message or {}) if done else content.add(update.token_ids, update.text)
        )
        if piece or update.logprobs:
            deltas.append({"delta": {"content": piece}, "logprobs": self._logprobs(index, update)})
        if done is None:
            return deltas
        if reasoning := _reasoning(done.message or {}):
            deltas.insert(len(deltas) - bool(piece), {"delta": reasoning})
        for number, call in enumerate(self._calls(done)):
            deltas.append({"delta": {"tool_calls": [{"index": number} | call]}})
        return [*deltas, {"delta": {}, "finish_reason": _finish_reason(done)}]

    def _calls(self, completion: Completion) -> list[Json]:
        def encoded(function: Json) -> Json:
            # Some chat templates insist on an id of nine letters and digits when it comes back.
            id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
            arguments = dumps(function["arguments"], ensure_ascii=False)
            return {"id": id, "type": "function", "function": function | {"arguments": arguments}}

        calls = completion.tool_calls[: None if self.body.parallel_tool_calls else 1]
        return [encoded(call["function"]) for call in calls]

    def _logprobs(self, index: int, result: Completion | Update) -> Json | None:
        if not self.body.logprobs:
            return None
        return chat_logprobs(self._speller(), self.requests[index].options, result)


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, body: Any, requests: list[Request], model: str, intake: Intake) -> None:
        super().__init__(body, requests, model, intake)
        self._sent: dict[int, int] = {}  # characters

    def _choice(self, index: int, completion: Completion) -> Json:
        count, ids = self.body.max_tokens, self.requests[index].prompt.ids
        text = self._echo(index) + ((completion.text or "") if count else "")
        tokens = scored(completion.token_ids, completion.logprobs, completion.top_logprobs)[:count]
        if completion.prompt_logprobs is not None:
            later = scored(ids[1:], completion.prompt_logprobs, completion.prompt_top_logprobs)
            tokens = [(ids[0], None, None), *later, *tokens]
        return {
            "text": text,
            "logprobs": self._logprobs(tokens, text, 0),
            "finish_reason": _finish_reason(completion) if count else "length",
        }

    def _deltas(self, index: int, update: Update) -> list[Json]:
        if not self.body.max_tokens and update.completion:
            return [self._choice(index, update.completion)]
        text = ("" if index in self._sent else self._echo(index)) + update.text
        start = self._sent.get(index, 0)
        self._sent[index] = start + len(text)
        tokens = scored(update.token_ids, update.logprobs, update.top_logprobs)
        delta = {"text": text, "logprobs": self._logprobs(tokens, text, start)}
        if update.completion:
            delta["finish_reason"] = _finish_reason(update.completion)
        return [delta] if text or tokens or update.completion else []

    def _echo(self, index: int) -> str:
        if not self.body.echo:
            return ""
        prompt = self.body.prompts[index // self.body.n]
        plain = {"clean_up_tokenization_spaces": False}
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt, **plain)

    def _logprobs(self, tokens: list[tuple], text: str, start: int) -> Json | None:
        is_wanted = self.body.logprobs is not None
        return completion_logprobs(self._speller(), tokens, text, start) if is_wanted else None


def _reasoning(message: Json) -> Json:
    return {name: message[name] for name in message.keys() & {"reasoning_content"}}


def _finish_reason(completion: Completion) -> str:
    if completion.finish_reason == "length":
        return "length"
    return "tool_calls" if completion.tool_calls else "stop"
