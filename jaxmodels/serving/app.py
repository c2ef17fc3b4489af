"""The routes. `Api(...).app()` is the ASGI application."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxmodels.errors import JsonObject
from jaxmodels.serving.access import Access, cache_salt
from jaxmodels.serving.apis.anthropic import MessagesReply
from jaxmodels.serving.apis.anthropic_body import CountTokensBody, MessagesBody
from jaxmodels.serving.apis.chat import ChatReply
from jaxmodels.serving.apis.completions import CompletionReply
from jaxmodels.serving.apis.reply import Generation, Reply
from jaxmodels.serving.apis.response_store import ResponseStore, Stored
from jaxmodels.serving.apis.responses import ResponsesReply
from jaxmodels.serving.apis.responses_body import ResponsesBody
from jaxmodels.serving.connection import EventStream, json_response, read_body, while_connected
from jaxmodels.serving.dispatcher import Dispatcher
from jaxmodels.serving.encoder_route import EncoderRoute
from jaxmodels.serving.errors import ApiError, blaming, server_fault
from jaxmodels.serving.intake import Intake
from jaxmodels.serving.metrics import Metrics, TokenTimer
from jaxmodels.serving.parsing import parse_body
from jaxmodels.serving.protocol import (
    BodyT,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    LoadAdapterBody,
    TokenizeBody,
    UnloadAdapterBody,
)
from jaxmodels.serving.served_models import ServedModels
from jaxmodels.serving.tokenizing import (
    prompt_tokens,
    require_prompt_or_messages,
    text_reply,
    tokens_reply,
)
from jaxmodels.serving.transcribing import audio_response, read_form, transcribed
from jaxmodels.tasks.listening import Listening, require_speech_model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CLIENT_LEFT = 499  # by nginx's custom, and only ever seen in the metrics
# For a route whose fields aren't those of a chat: its names for the fields that errors blame.
_FIELD_NAMES = {
    "/v1/responses": ResponsesBody.field_names,
    "/v1/messages": MessagesBody.field_names,
    "/v1/messages/count_tokens": MessagesBody.field_names,
}
Handler = Callable[[Request], Awaitable[Response]]


class _Translation(NamedTuple):
    """A request to generate, from any of the APIs."""

    body: ChatBody | CompletionBody
    new_reply: Callable[[Generation], Reply]


@dataclass
class Api:
    models: ServedModels
    tokenizer: "PreTrainedTokenizerBase"
    access: Access
    dispatcher: Dispatcher
    intake: Intake | None  # None for a model that doesn't generate
    encoder: EncoderRoute | None  # None for an encoder-decoder
    metrics: Metrics
    responses: ResponseStore = field(default_factory=ResponseStore)
    start_time: int = field(default_factory=lambda: int(time.time()))

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        guarded_routes: list[tuple[str, str, Handler]] = [
            ("POST", "/v1/chat/completions", partial(self._generate, self._chat)),
            ("POST", "/v1/completions", partial(self._generate, self._completion)),
            ("POST", "/v1/responses", partial(self._generate, self._response)),
            ("GET", "/v1/responses/{id}", self._get_response),
            ("DELETE", "/v1/responses/{id}", self._delete_response),
            ("POST", "/v1/messages", partial(self._generate, self._message)),
            ("POST", "/v1/messages/count_tokens", self._count_tokens),
            ("POST", "/v1/embeddings", partial(self._encode, "/v1/embeddings")),
            ("POST", "/v1/rerank", partial(self._encode, "/v1/rerank")),
            ("POST", "/v1/audio/transcriptions", partial(self._transcribe, "transcribe")),
            ("POST", "/v1/audio/translations", partial(self._transcribe, "translate")),
            ("POST", "/tokenize", self._tokenize),
            ("POST", "/detokenize", self._detokenize),
            ("GET", "/v1/models", self._list_models),
            ("GET", "/v1/models/{name:path}", self._get_model),
            ("POST", "/v1/load_lora_adapter", self._load_adapter),
            ("POST", "/v1/unload_lora_adapter", self._unload_adapter),
        ]
        for method, path, handler in guarded_routes:
            app.add_route(path, self._guarded(path, handler), [method])
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        app.add_exception_handler(HTTPException, _no_such_route)
        return app

    def _guarded(self, path: str, handler: Handler) -> Handler:
        """Check access first, turn any failure into a response, and count the request."""

        async def endpoint(request: Request) -> Response:
            try:
                self.access.check(request)
                response = await handler(request)
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_LEFT)
            except Exception as error:
                response = _error_response(request, error)
            self.metrics.requests.labels(path, response.status_code).inc()
            return response

        return endpoint

    # Each API's translation

    async def _chat(self, data: bytes) -> _Translation:
        body = await asyncio.to_thread(parse_body, ChatBody, data)
        return _Translation(body, partial(ChatReply, body))

    async def _completion(self, data: bytes) -> _Translation:
        body = await asyncio.to_thread(parse_body, CompletionBody, data)
        return _Translation(body, partial(CompletionReply, body))

    async def _response(self, data: bytes) -> _Translation:
        body = await asyncio.to_thread(parse_body, ResponsesBody, data)
        earlier = []
        if body.previous_response_id is not None:
            stored = self._stored(body.previous_response_id, "previous_response_id", 400)
            earlier = stored.conversation
        conversation = await asyncio.to_thread(body.conversation, earlier)
        chat = await asyncio.to_thread(body.chat_body, conversation)
        return _Translation(chat, partial(ResponsesReply, body, conversation, self.responses))

    async def _message(self, data: bytes) -> _Translation:
        body = await asyncio.to_thread(parse_body, MessagesBody, data)
        return _Translation(await asyncio.to_thread(body.chat_body), partial(MessagesReply, body))

    # Generating

    async def _generate(
        self, translate: Callable[[bytes], Awaitable[_Translation]], request: Request
    ) -> Response:
        timer = TokenTimer(self.metrics)
        data = await read_body(request)
        async with while_connected(request.receive):
            translation = await translate(data)
            output = self._run_generation(translation, request, timer)
            # No response begins before this, so an early error can still set the status.
            reply, first_events = await anext(output)
        if translation.body.stream:
            return EventStream(_stream(reply, first_events, output, request), output.aclose)
        await output.aclose()
        return await asyncio.to_thread(lambda: json_response(reply.whole()))

    async def _run_generation(
        self, translation: _Translation, request: Request, timer: TokenTimer
    ) -> AsyncGenerator[tuple[Reply, str]]:
        """Yields the reply with each few events of a stream, and once more when it has ended."""
        body, new_reply = translation
        name = self.models.name_for(body.model)
        intake = self._require_intake()
        num_prompts = 1 if isinstance(body, ChatBody) else len(body.prompts)

        with (
            self.models.using(name) as adapter,
            self.dispatcher.reserving(num_prompts * body.n, "prompt" if num_prompts > 1 else "n"),
        ):
            async with (
                intake.requests(body, adapter, cache_salt(request, body.cache_salt)) as requests,
                aclosing(self.dispatcher.generate(requests)) as updates,
            ):
                reply = new_reply(Generation(requests, name, intake))
                async for index, update in updates:
                    timer.record(index, len(update.token_ids))
                    if events := reply.add(index, update):
                        yield reply, reply.encode(events)

        usage = reply.usage()
        self.metrics.prompt_tokens.inc(usage.prompt_tokens)
        self.metrics.cached_tokens.inc(usage.cached_tokens)
        last_events = reply.end()
        yield reply, reply.encode(last_events) + reply.trailer() if body.stream else ""

    def _require_intake(self) -> Intake:
        if self.intake is None:
            assert self.encoder is not None
            raise ApiError(f"It has no language head. {self.encoder.offer}", "model")
        return self.intake

    async def _get_response(self, request: Request) -> Response:
        return json_response(self._stored(request.path_params["id"], None, 404).response)

    async def _delete_response(self, request: Request) -> Response:
        id = request.path_params["id"]
        self._stored(id, None, 404)
        self.responses.delete(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    def _stored(self, id: str, param: str | None, status: int) -> Stored:
        stored = self.responses.get(id)
        if stored is None:
            raise ApiError(
                f"There is no response {id!r:.80}. The server keeps only the latest, and only "
                "until it stops. Send the whole conversation as the input.",
                param,
                status,
                param and "previous_response_not_found",
            )
        return stored

    # Tokens

    async def _count_tokens(self, request: Request) -> Response:
        body = await _body_of(request, CountTokensBody)
        chat = await asyncio.to_thread(body.chat_body)
        name = self.models.name_for(body.model)
        with self.models.using(name) as adapter, self.dispatcher.reserving(1, "model"):
            async with while_connected(request.receive):
                ids = await self._require_intake().chat_tokens(chat, adapter)
        return json_response({"input_tokens": len(ids)})

    async def _tokenize(self, request: Request) -> Response:
        body = await _body_of(request, TokenizeBody)
        name = self.models.name_for(body.model)
        route = self.intake or self.encoder
        assert route is not None
        max_length = route.max_length
        with self.models.using(name) as adapter, self.dispatcher.reserving(1, "model"):
            tokenizer = self._tokenizer_for(adapter)
            require_prompt_or_messages(body)
            if body.messages is not None:
                async with while_connected(request.receive):
                    ids = await self._require_intake().chat_tokens(body.chat_body(), adapter)
            else:
                continues = self.intake is not None and not self.intake.reads_a_source
                tokenize = partial(prompt_tokens, generates=continues)
                ids = await asyncio.to_thread(tokenize, body, tokenizer, max_length)
        reply = await asyncio.to_thread(tokens_reply, body, ids, tokenizer, max_length)
        return await asyncio.to_thread(json_response, reply)

    async def _detokenize(self, request: Request) -> Response:
        body = await _body_of(request, DetokenizeBody)
        name = self.models.name_for(body.model)
        with self.models.using(name) as adapter, self.dispatcher.reserving(1, "model"):
            reply = await asyncio.to_thread(text_reply, body, self._tokenizer_for(adapter))
        return json_response(reply)

    def _tokenizer_for(self, adapter: str | None) -> "PreTrainedTokenizerBase":
        return self.tokenizer if self.intake is None else self.intake.tokenizer_for(adapter)

    # Embedding and reranking

    async def _encode(self, path: str, request: Request) -> Response:
        data = await read_body(request)
        if self.encoder is None:
            raise ApiError(f"It is an encoder-decoder, which can't serve {path}.", "model")
        if path != self.encoder.path:
            raise ApiError(f"It can't serve {path}. {self.encoder.offer}", "model")
        async with while_connected(request.receive):
            body = await asyncio.to_thread(parse_body, self.encoder.body_class, data)
            name = self.models.name_for(body.model)
            if name != self.models.names[0]:
                raise ApiError(f"An adapter can't serve {path}.", "model")
            with self.dispatcher.reserving(1, "model"):
                batches = await asyncio.to_thread(self.encoder.batches, body)
                outputs = await self.dispatcher.encode(batches)
        tokens = sum(len(row.ids) for batch in batches for row in batch)
        reply = await asyncio.to_thread(self.encoder.reply, body, outputs)
        reply |= {"model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return await asyncio.to_thread(json_response, reply)

    # Speech

    async def _transcribe(self, task: str, request: Request) -> Response:
        body = await read_form(request)
        name = self.models.name_for(body.model)
        intake = self._require_intake()
        with blaming("model"):
            require_speech_model(intake.builder.model)
        with self.models.using(name) as adapter, self.dispatcher.reserving(1, "model"):
            with blaming(None):
                listening = await asyncio.to_thread(
                    Listening,
                    intake.builder,
                    self._tokenizer_for(adapter),
                    language=body.language,
                    task=task,
                    timestamps=body.needs_timestamps,
                    prompt=body.prompt,
                    temperature=body.temperature or None,
                    adapter=adapter,
                )
            async with while_connected(request.receive):
                audio, salt = await intake.sound(body.file), cache_salt(request, None)
                result = await transcribed(audio, listening, self.dispatcher, salt)
        return await asyncio.to_thread(audio_response, body, task, result)

    # Models and adapters

    async def _list_models(self, request: Request) -> Response:
        names = self.models.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": list(map(self._model_card, names)), **page})

    async def _get_model(self, request: Request) -> Response:
        return json_response(self._model_card(self.models.name_for(request.path_params["name"])))

    def _model_card(self, name: str) -> JsonObject:
        """With the fields of both OpenAI's and Anthropic's, since they share the route."""
        created_at = datetime.fromtimestamp(self.start_time, UTC).isoformat()
        openai = {"object": "model", "created": self.start_time, "owned_by": "jaxmodels"}
        anthropic = {"type": "model", "created_at": created_at, "lifecycle": "active"}
        return {"id": name, "display_name": name, **openai, **anthropic}

    async def _load_adapter(self, request: Request) -> Response:
        body = await _body_of(request, LoadAdapterBody)
        await self.models.load(body.lora_name, body.lora_path or body.lora_name)
        return json_response(self._model_card(body.lora_name))

    async def _unload_adapter(self, request: Request) -> Response:
        body = await _body_of(request, UnloadAdapterBody)
        await self.models.unload(body.lora_name)
        return json_response({"id": body.lora_name, "object": "model", "deleted": True})

    # For the operator

    async def _health(self, request: Request) -> Response:
        if self.dispatcher.failure is not None:
            return json_response({"status": "failed"}, 503)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _body_of(request: Request, body_class: type[BodyT]) -> BodyT:
    return await asyncio.to_thread(parse_body, body_class, await read_body(request))


async def _stream(
    reply: Reply, first_events: str, output: AsyncGenerator[tuple[Reply, str]], request: Request
) -> AsyncGenerator[str]:
    yield first_events
    try:
        async for _, events in output:
            yield events
    except Exception as error:
        yield reply.encode(reply.failure(_in_its_words(request, error))) + reply.trailer()


def _in_its_words(request: Request, error: Exception) -> ApiError:
    api_error = error if isinstance(error, ApiError) else server_fault(error)
    return api_error.renamed(_FIELD_NAMES.get(request.url.path, {}))


def _error_response(request: Request, error: Exception) -> Response:
    api_error = _in_its_words(request, error)
    is_anthropic = request.url.path.startswith("/v1/messages")
    is_anthropic |= "anthropic-version" in request.headers
    body = api_error.anthropic_body if is_anthropic else api_error.body
    return json_response(body, api_error.status)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.url.path:.200}"
    return _error_response(request, ApiError(message, status=error.status_code))
