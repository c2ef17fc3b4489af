"""The routes. `Api(...).app()` is the ASGI application."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxmodels.errors import JsonObject, unknown
from jaxmodels.serving.access import Access, cache_salt
from jaxmodels.serving.connection import EventStream, json_response, read_body, while_connected
from jaxmodels.serving.dispatcher import Dispatcher
from jaxmodels.serving.encoder_route import EncoderRoute
from jaxmodels.serving.errors import ApiError, server_fault
from jaxmodels.serving.intake import Intake
from jaxmodels.serving.metrics import Metrics, TokenTimer
from jaxmodels.serving.parsing import parse_body
from jaxmodels.serving.protocol import ChatBody, CompletionBody
from jaxmodels.serving.replies import reply_to

_CLIENT_LEFT = 499  # by nginx's custom, and only ever seen in the metrics
Handler = Callable[[Request], Awaitable[Response]]


@dataclass
class Api:
    names: list[str]  # of the model, and then of its adapters
    access: Access
    dispatcher: Dispatcher
    intake: Intake | None  # None for a model that doesn't generate
    encoder: EncoderRoute
    metrics: Metrics
    start_time: int = field(default_factory=lambda: int(time.time()))

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        guarded_routes: list[tuple[str, str, Handler]] = [
            ("POST", "/v1/chat/completions", partial(self._generate, ChatBody)),
            ("POST", "/v1/completions", partial(self._generate, CompletionBody)),
            ("POST", "/v1/embeddings", partial(self._encode, "/v1/embeddings")),
            ("POST", "/v1/rerank", partial(self._encode, "/v1/rerank")),
            ("GET", "/v1/models", self._list_models),
            ("GET", "/v1/models/{name:path}", self._get_model),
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
            except ApiError as error:
                response = json_response(error.body, error.status)
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_LEFT)
            except Exception as error:
                response = json_response(server_fault(error).body, 500)
            self.metrics.requests.labels(path, response.status_code).inc()
            return response

        return endpoint

    async def _generate(
        self, body_class: type[ChatBody] | type[CompletionBody], request: Request
    ) -> Response:
        timer = TokenTimer(self.metrics)
        data = await read_body(request)
        async with while_connected(request.receive):
            body = await asyncio.to_thread(parse_body, body_class, data)
            assert isinstance(body, ChatBody | CompletionBody)
            output = self._run_generation(body, cache_salt(request, body.cache_salt), timer)
            # No response begins before this, so an early error can still set the status.
            first = await anext(output)
        if body.stream:
            return EventStream(first, output)
        await output.aclose()
        (whole_reply,) = first
        return await asyncio.to_thread(json_response, whole_reply)

    async def _run_generation(
        self, body: ChatBody | CompletionBody, salt: bytes, timer: TokenTimer
    ) -> AsyncGenerator[list[JsonObject]]:
        """Yields a stream's chunks a few at a time, or else one list with the whole reply."""
        name = self._served_name(body.model)
        if self.intake is None:
            raise ApiError(f"It has no language head. {self.encoder.offer}", "model")
        adapter = None if name == self.names[0] else name
        num_prompts = 1 if isinstance(body, ChatBody) else len(body.prompts)

        with self.dispatcher.reserving(num_prompts * body.n, "prompt" if num_prompts > 1 else "n"):
            async with (
                self.intake.requests(body, adapter, salt) as requests,
                aclosing(self.dispatcher.generate(requests)) as updates,
            ):
                reply = reply_to(body, requests, name, self.intake)
                async for index, update in updates:
                    timer.record(index, len(update.token_ids))
                    if update.completion is not None:
                        reply.completions[index] = update.completion
                    if body.stream and (chunks := reply.chunks(index, update)):
                        yield chunks

        usage = reply.usage()
        self.metrics.prompt_tokens.inc(usage.prompt_tokens)
        self.metrics.cached_tokens.inc(usage.cached_tokens)
        if not body.stream:
            yield [await asyncio.to_thread(reply.whole)]
        elif reply.streams_usage:
            yield [reply.usage_chunk()]

    async def _encode(self, path: str, request: Request) -> Response:
        data = await read_body(request)
        if path != self.encoder.path:
            raise ApiError(f"It can't serve {path}. {self.encoder.offer}", "model")
        async with while_connected(request.receive):
            body = await asyncio.to_thread(parse_body, self.encoder.body_class, data)
            name = self._served_name(body.model)
            if name != self.names[0]:
                raise ApiError(f"An adapter can't serve {path}.", "model")
            with self.dispatcher.reserving(1, "model"):
                batches = await asyncio.to_thread(self.encoder.batches, body)
                outputs = await self.dispatcher.encode(batches)
        tokens = sum(len(row.ids) for batch in batches for row in batch)
        reply = await asyncio.to_thread(self.encoder.reply, body, outputs)
        reply |= {"model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return await asyncio.to_thread(json_response, reply)

    async def _list_models(self, request: Request) -> Response:
        cards = [self._model_card(name) for name in self.names]
        return json_response({"object": "list", "data": cards})

    async def _get_model(self, request: Request) -> Response:
        return json_response(self._model_card(self._served_name(request.path_params["name"])))

    async def _health(self, request: Request) -> Response:
        if self.dispatcher.failure is not None:
            return json_response({"status": "failed"}, 503)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _model_card(self, name: str) -> JsonObject:
        return {"id": name, "object": "model", "created": self.start_time, "owned_by": "jaxmodels"}

    def _served_name(self, requested: str | None) -> str:
        """A request that names no model gets the base model."""
        if requested is None:
            return self.names[0]
        if requested not in self.names:
            message = unknown("The name", f"{requested:.200}", self.names)
            raise ApiError(message, "model", 404, "model_not_found")
        return requested


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.url.path:.200}"
    return json_response(ApiError(message, status=error.status_code).body, error.status_code)
