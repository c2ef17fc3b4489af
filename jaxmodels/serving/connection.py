"""A client's connection: reading its body, writing to it, and stopping work once it has left."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from jaxmodels.errors import JsonObject
from jaxmodels.serving.errors import ApiError
from jaxmodels.serving.protocol import MAX_BODY_BYTES

_TIMEOUT_SECONDS = 30  # a client that stalls would keep its place, and hold up a shutdown


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    _require_small(int(request.headers.get("content-length", 0)), limit)
    data = bytearray()
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS), aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                data += chunk
                _require_small(len(data), limit)
    except TimeoutError:
        message = f"The body didn't arrive in {_TIMEOUT_SECONDS} seconds."
        raise ApiError(message, status=408) from None
    return bytes(data)


def _require_small(body_bytes: int, limit: int) -> None:
    if body_bytes > limit:
        raise ApiError(f"The body is over the limit of {limit:,} bytes.", status=413)


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """If the client leaves, cancel the block and raise ClientDisconnect. Read the body first."""

    # A timeout with no deadline does the cancelling: the watcher makes it expire.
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


def json_response(body: JsonObject, status: int = 200) -> Response:
    """Encoded in pieces, since `json.dumps` would stop every other thread until it was done."""
    headers = {"Retry-After": "1"} if status == 429 else None
    text = "".join(json.JSONEncoder().iterencode(body))
    return Response(text, status, headers, "application/json")


class EventStream(StreamingResponse):
    """Server-sent events. However the stream ends, `stop_work` is called."""

    def __init__(
        self, events: AsyncIterator[str], stop_work: Callable[[], Awaitable[None]]
    ) -> None:
        self._stop_work = stop_work
        headers = {"Cache-Control": "no-cache"}
        super().__init__(events, headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await send(message)

        try:
            with suppress(TimeoutError, ClientDisconnect):
                async with while_connected(receive):
                    await self.stream_response(send_in_time)
        finally:
            await self._stop_work()
