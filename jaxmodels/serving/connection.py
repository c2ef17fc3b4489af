"""A client's connection: reading its body, writing to it, and stopping work once it has left."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from jaxmodels.serving.errors import ApiError, server_fault
from jaxmodels.serving.protocol import LARGEST_BODY

_PATIENCE = 30  # seconds. A client that stalls would keep its place, and hold up a shutdown
Json = dict[str, Any]


async def read_body(request: Request) -> bytes:
    data, stated = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_PATIENCE), aclosing(request.stream()) as chunks:
            while max(stated, len(data)) <= LARGEST_BODY and (chunk := await anext(chunks, b"")):
                data += chunk
    except TimeoutError:
        raise ApiError(f"The body didn't arrive in {_PATIENCE} seconds.", status=408) from None
    if max(stated, len(data)) > LARGEST_BODY:
        raise ApiError(f"The body is over the limit of {LARGEST_BODY:,} bytes.", status=413)
    return bytes(data)


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """If the client leaves, cancel the block and raise ClientDisconnect. Read the body first."""

    async def expire_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(expire_on_disconnect())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise


def json_response(body: Json, status: int = 200) -> Response:
    """Encoded in pieces, since `json.dumps` would stop every other thread until it was done."""
    headers = {"Retry-After": "1"} if status == 429 else None
    text = "".join(json.JSONEncoder().iterencode(body))
    return Response(text, status, headers, "application/json")


class EventStream(StreamingResponse):
    """Server-sent events. However they end, `parts` is closed, which cancels its work."""

    def __init__(self, first: list[Json], parts: AsyncGenerator[list[Json]]) -> None:
        self._parts, headers = parts, {"Cache-Control": "no-cache"}
        super().__init__(self._events(first), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(_PATIENCE):
                await send(message)

        with suppress(TimeoutError, ClientDisconnect):
            async with aclosing(self._parts), while_connected(receive):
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
        except Exception as error:
            yield events([server_fault(error).body])
        yield "data: [DONE]\n\n"
