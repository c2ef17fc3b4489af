"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxmodels.errors import unknown
from jaxmodels.serving.embeddings import Embeddings, embedding_reply
from jaxmodels.serving.errors import ApiError
from jaxmodels.serving.exchange import Disconnected, Exchange
from jaxmodels.serving.intake import Intake
from jaxmodels.serving.metrics import Metrics
from jaxmodels.serving.protocol import B, ChatBody, CompletionBody, EmbeddingBody, parse_body
from jaxmodels.serving.replies import ChatReply, CompletionReply, Reply

LARGEST_BODY = 16 * 2**20
_PATIENCE = 30  # seconds. A client that stalls would keep its place, and hold up a shutdown
_CLIENT_LEFT = 499  # by nginx's custom, and only ever seen in the metrics
Json = dict[str, Any]


@dataclass
class Api:
    names: list[str]  # of the model, and then of its adapters
    api_key: str | None
    exchange: Exchange
    intake: Intake | None  # None for a model that doesn't generate
    embeddings: Embeddings
    metrics: Metrics

    def __post_init__(self) -> None:
        self._started = int(time.time())

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        routes: dict[str, tuple[str, Callable]] = {
            "/v1/chat/completions": ("POST", partial(self._generate, ChatBody)),
            "/v1/completions": ("POST", partial(self._generate, CompletionBody)),
            "/v1/embeddings": ("POST", self._embed),
            "/v1/models": ("GET", self._models),
            "/v1/models/{name:path}": ("GET", self._models),
        }
        for path, (method, handler) in routes.items():
            app.add_route(path, self._guarded(path, handler), [method])
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        app.add_exception_handler(HTTPException, _no_such_route)
        app.add_exception_handler(Exception, _own_fault)
        return app

    def _guarded(self, path: str, handler: Callable[[Request], Awaitable[Response]]) -> Callable:
        async def endpoint(request: Request) -> Response:
            try:
                self._authorize(request)
                response = await handler(request)
            except ApiError as error:
                response = _json(error.body, error.status)
            except (Disconnected, ClientDisconnect):
                response = Response(status_code=_CLIENT_LEFT)
            self.metrics.requests.labels(path, response.status_code).inc()
            return response

        return endpoint

    def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.encode("latin-1"), (self.api_key or "").encode())
        if self.api_key is not None and not (is_right and scheme.lower() == "bearer"):
            message = "Send this server's API key, as `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")
        # Any web page can have a browser post a form to this machine, but not JSON.
        is_json = request.headers.get("content-type", "").startswith("application/json")
        if "origin" in request.headers and request.method == "POST" and not is_json:
            raise ApiError("The Content-Type must be application/json.", status=415)

    async def _generate(self, cls: type[ChatBody | CompletionBody], request: Request) -> Response:
        arrival, body = time.perf_counter(), await _body(cls, request)
        parts = self._reply_parts(body, request, arrival)
        first = await anext(parts)  # until which an error can still have its own status
        if not body.stream:
            await parts.aclose()
            return await asyncio.to_thread(_json, first)
        return _EventStream(first, parts)

    async def _reply_parts(
        self, body: Any, request: Request, arrival: float
    ) -> AsyncGenerator[Any]:
        """The whole reply, or for a stream, a list of chunks at a time."""
        name, is_chat = self._name(body.model), isinstance(body, ChatBody)
        if (intake := self.intake) is None:
            raise ApiError("It has no language head, and gives only embeddings.", "model")
        adapter, count = (
            None if name == self.names[0] else name,
            1 if is_chat else len(body.prompts),
        )
        with self.exchange.place_for(count * body.n, "prompt" if count > 1 else "n"):
            prepare: Any = intake.chat if is_chat else intake.completion
            requests = await asyncio.to_thread(prepare, body, adapter)
            reply: Reply = (ChatReply if is_chat else CompletionReply)(body, requests, name, intake)
            last: dict[int, float] = {}
            async with aclosing(self.exchange.results(requests, _gone(request))) as results:
                async for index, update in results:
                    now, metrics = time.perf_counter(), self.metrics
                    waits = metrics.between_tokens if index in last else metrics.first_token
                    waits.observe(now - last.get(index, arrival))
                    metrics.new_tokens.inc(len(update.token_ids))
                    last[index] = now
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

    async def _embed(self, request: Request) -> Response:
        body = await _body(EmbeddingBody, request)
        if (name := self._name(body.model)) != self.names[0]:
            raise ApiError("An adapter gives no embeddings here.", "model")
        with self.exchange.place_for(1, "input"):
            batches = await asyncio.to_thread(self.embeddings.batches, body)
            async with aclosing(self.exchange.results(batches, _gone(request))) as results:
                vectors = {index: found async for index, found in results}
        ordered = [vector for index in sorted(vectors) for vector in vectors[index]]
        tokens = sum(len(row.ids) for batch in batches for row in batch)
        return await asyncio.to_thread(lambda: _json(embedding_reply(body, name, ordered, tokens)))

    async def _models(self, request: Request) -> Response:
        def card(name: str) -> Json:
            return {
                "id": name,
                "object": "model",
                "created": self._started,
                "owned_by": "jaxmodels",
            }

        if "name" in request.path_params:
            return _json(card(self._name(request.path_params["name"])))
        return _json({"object": "list", "data": list(map(card, self.names))})

    async def _health(self, request: Request) -> Response:
        return (
            _json({"status": "failed"}, 503) if self.exchange.failure else _json({"status": "ok"})
        )

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _name(self, given: str | None) -> str:
        if given not in (None, *self.names):
            message = unknown("The name", f"{given:.200}", self.names)
            raise ApiError(message, "model", 404, "model_not_found")
        return given or self.names[0]


class _EventStream(StreamingResponse):
    """Server-sent events. However they end, `parts` is closed, which cancels its work."""

    def __init__(self, first: list[Json], parts: AsyncGenerator[list[Json]]) -> None:
        self._parts, headers = parts, {"Cache-Control": "no-cache"}
        super().__init__(self._events(first), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_in_time(message: Any) -> None:
            async with asyncio.timeout(_PATIENCE):
                await send(message)

        with suppress(TimeoutError):
            async with aclosing(self._parts):
                await self.stream_response(send_in_time)

    async def _events(self, first: list[Json]) -> AsyncGenerator[str]:
        def events(chunks: list[Json]) -> str:
            return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

        try:
            yield events(first)
            async for chunks in self._parts:
                yield events(chunks)
        except ApiError as error:
            yield events([error.body])
        except Disconnected:
            return
        yield "data: [DONE]\n\n"


async def _body(cls: type[B], request: Request) -> B:
    data, stated = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_PATIENCE), aclosing(request.stream()) as chunks:
            while max(stated, len(data)) <= LARGEST_BODY and (chunk := await anext(chunks, b"")):
                data += chunk
    except TimeoutError:
        raise ApiError(f"The body didn't arrive in {_PATIENCE} seconds.", status=408) from None
    if max(stated, len(data)) > LARGEST_BODY:
        raise ApiError(f"The body is over the limit of {LARGEST_BODY:,} bytes.", status=413)
    return await asyncio.to_thread(parse_body, cls, bytes(data))


async def _gone(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _json(body: Json, status: int = 200) -> Response:
    """Encoded in pieces, since `json.dumps` would stop every other thread until it was done."""
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(
        "".join(json.JSONEncoder().iterencode(body)), status, headers, "application/json"
    )


async def _no_such_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.url.path:.200}"
    return _json(ApiError(message, status=error.status_code).body, error.status_code)


async def _own_fault(request: Request, error: Exception) -> Response:
    return _json(ApiError("The server failed. Its output says why.", status=500).body, 500)
