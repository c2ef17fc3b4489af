"""The routes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxmodels.errors import unknown
from jaxmodels.serving.access import Access, cache_salt
from jaxmodels.serving.connection import (
    EventStream,
    Json,
    json_response,
    read_body,
    while_connected,
)
from jaxmodels.serving.encoding import EncoderRoute
from jaxmodels.serving.errors import ApiError, server_fault
from jaxmodels.serving.exchange import Exchange
from jaxmodels.serving.intake import Intake
from jaxmodels.serving.metrics import Metrics
from jaxmodels.serving.parsing import parse_body
from jaxmodels.serving.protocol import ChatBody, CompletionBody
from jaxmodels.serving.replies import ChatReply, CompletionReply, Reply

_CLIENT_LEFT = 499  # by nginx's custom, and only ever seen in the metrics
Handler = Callable[[Request], Awaitable[Response]]


@dataclass
class Api:
    names: list[str]  # of the model, and then of its adapters
    access: Access
    exchange: Exchange
    intake: Intake | None  # None for a model that doesn't generate
    encoder: EncoderRoute
    metrics: Metrics

    def __post_init__(self) -> None:
        self._started = int(time.time())

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        routes: dict[str, tuple[str, Handler]] = {
            "/v1/chat/completions": ("POST", partial(self._generate, ChatBody)),
            "/v1/completions": ("POST", partial(self._generate, CompletionBody)),
            "/v1/embeddings": ("POST", partial(self._encode, "/v1/embeddings")),
            "/v1/rerank": ("POST", partial(self._encode, "/v1/rerank")),
            "/v1/models": ("GET", self._models),
            "/v1/models/{name:path}": ("GET", self._models),
        }
        for path, (method, handler) in routes.items():
            app.add_route(path, self._guarded(path, handler), [method])
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        app.add_exception_handler(HTTPException, _no_such_route)
        return app

    def _guarded(self, path: str, handler: Handler) -> Handler:
        async def endpoint(request: Request) -> Response:
            try:
                self.access.check(request)
                response = await handler(request)
            except ApiError as error:
                response = json_response(error.body, error.status)
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_LEFT)
            except Exception as error:
                response = json_response(server_fault(error).body, 500)
            self.metrics.requests.labels(path, response.status_code).inc()
            return response

        return endpoint

    async def _generate(self, cls: type[ChatBody | CompletionBody], request: Request) -> Response:
        arrival, data = time.perf_counter(), await read_body(request)
        async with while_connected(request.receive):
            body = await asyncio.to_thread(parse_body, cls, data)
            parts = self._reply_parts(body, cache_salt(request, body.cache_salt), arrival)
            first = await anext(parts)  # until which an error can still have its own status
        if body.stream:
            return EventStream(first, parts)
        await parts.aclose()
        return await asyncio.to_thread(json_response, first)

    async def _reply_parts(
        self, body: ChatBody | CompletionBody, salt: bytes, arrival: float
    ) -> AsyncGenerator[Any]:
        """The whole reply, or for a stream, a list of chunks at a time."""
        name = self._name(body.model)
        if (intake := self.intake) is None:
            raise ApiError(f"It has no language head. {self.encoder.offer}", "model")
        adapter = None if name == self.names[0] else name
        prompts = 1 if isinstance(body, ChatBody) else len(body.prompts)
        reply_class = ChatReply if isinstance(body, ChatBody) else CompletionReply
        with self.exchange.place_for(prompts * body.n, "prompt" if prompts > 1 else "n"):
            async with (
                intake.requests(body, adapter, salt) as requests,
                aclosing(self.exchange.results(requests)) as results,
            ):
                reply: Reply = reply_class(body, requests, name, intake)
                last_seen: dict[int, float] = {}
                async for index, update in results:
                    now, metrics = time.perf_counter(), self.metrics
                    waits = metrics.between_tokens if index in last_seen else metrics.first_token
                    waits.observe(now - last_seen.get(index, arrival))
                    metrics.new_tokens.inc(len(update.token_ids))
                    last_seen[index] = now
                    if update.completion is not None:
                        reply.completions[index] = update.completion
                    if body.stream and (chunks := reply.chunks(index, update)):
                        yield chunks
        self.metrics.prompt_tokens.inc(reply.usage["prompt_tokens"])
        self.metrics.cached_tokens.inc(reply.usage["prompt_tokens_details"]["cached_tokens"])
        if not body.stream:
            yield await asyncio.to_thread(reply.whole)
        elif reply.streams_usage:
            yield [reply.usage_chunk()]

    async def _encode(self, path: str, request: Request) -> Response:
        encoder, data = self.encoder, await read_body(request)
        if path != encoder.path:
            raise ApiError(f"It can't serve {path}. {encoder.offer}", "model")
        async with while_connected(request.receive):
            body = await asyncio.to_thread(parse_body, encoder.body_class, data)
            if (name := self._name(body.model)) != self.names[0]:
                raise ApiError(f"An adapter can't serve {path}.", "model")
            with self.exchange.place_for(1, "model"):
                batches = await asyncio.to_thread(encoder.batches, body)
                async with aclosing(self.exchange.results(batches)) as results:
                    by_batch = {index: outputs async for index, outputs in results}
        outputs = [output for index in sorted(by_batch) for output in by_batch[index]]
        tokens = sum(len(row.ids) for batch in batches for row in batch)
        reply = await asyncio.to_thread(encoder.reply, body, outputs)
        reply |= {"model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return await asyncio.to_thread(json_response, reply)

    async def _models(self, request: Request) -> Response:
        def card(name: str) -> Json:
            return {
                "id": name,
                "object": "model",
                "created": self._started,
                "owned_by": "jaxmodels",
            }

        if "name" in request.path_params:
            return json_response(card(self._name(request.path_params["name"])))
        return json_response({"object": "list", "data": list(map(card, self.names))})

    async def _health(self, request: Request) -> Response:
        if self.exchange.failure:
            return json_response({"status": "failed"}, 503)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _name(self, given: str | None) -> str:
        if given not in (None, *self.names):
            message = unknown("The name", f"{given:.200}", self.names)
            raise ApiError(message, "model", 404, "model_not_found")
        return given or self.names[0]


async def _no_such_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.url.path:.200}"
    return json_response(ApiError(message, status=error.status_code).body, error.status_code)
