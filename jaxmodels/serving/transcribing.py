"""The routes /v1/audio/transcriptions and /v1/audio/translations, as OpenAI's clients call them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import Literal

from fastapi import Request, Response
from pydantic import ConfigDict, Field
from starlette.formparsers import MultiPartException, MultiPartParser

from jaxmodels.audio import Audio
from jaxmodels.errors import JsonObject
from jaxmodels.serving.connection import json_response, read_body
from jaxmodels.serving.dispatcher import Dispatcher
from jaxmodels.serving.errors import ApiError, blaming
from jaxmodels.serving.parsing import validated
from jaxmodels.serving.protocol import Body
from jaxmodels.tasks.listening import Listener, Listening
from jaxmodels.tasks.transcripts import Transcription

_MOST_BYTES = 26 * 2**20  # OpenAI takes files of 25 MiB


class AudioBody(Body):
    model_config = ConfigDict(strict=False)  # a form has only strings
    off_values = {"stream": "false", "timestamp_granularities[]": "segment"}

    file: bytes
    language: str | None = Field(None, max_length=100)
    prompt: str | None = Field(None, max_length=10_000)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=2)  # as in OpenAI's API, 0 may rise

    @property
    def needs_timestamps(self) -> bool:
        return self.response_format not in ("json", "text")


async def read_form(request: Request) -> AudioBody:
    data = await read_body(request, _MOST_BYTES)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError("The body must be multipart/form-data, with the sound as its file.")

    async def chunks() -> AsyncGenerator[bytes]:
        yield data

    try:
        form = await MultiPartParser(request.headers, chunks(), max_files=1, max_fields=32).parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(f"The body isn't a valid form: {error!s:.200}") from None
    try:
        fields: JsonObject = {}
        for name, value in form.multi_items():
            if fields.get(name, value) != value:
                raise ApiError("This server takes only one value for it.", f"{name:.100}")
            fields[name] = value if isinstance(value, str) else await value.read()
    finally:
        await form.close()
    if isinstance(fields.get("file"), str):
        raise ApiError("It must be an uploaded file, as with curl -F file=@talk.wav.", "file")
    return validated(AudioBody, fields)


async def transcribed(
    audio: Audio, listening: Listening, dispatcher: Dispatcher, cache_salt: bytes
) -> Transcription:
    """The sound is decoded on the event loop's threads, between the requests for its windows."""
    with blaming("file"):
        listener = await asyncio.to_thread(Listener, listening, audio)
        request = await asyncio.to_thread(listener.advance)
        while request is not None:
            salted = replace(request, cache_salt=cache_salt)
            async with aclosing(dispatcher.generate([salted])) as updates:
                completions = [update.completion async for _, update in updates]
            request = await asyncio.to_thread(listener.advance, completions[-1])
    assert listener.result is not None
    return listener.result


def audio_response(body: AudioBody, task: str, result: Transcription) -> Response:
    if body.response_format == "text":
        return Response(f"{result.text}\n", media_type="text/plain")
    if body.response_format == "srt":
        return Response(result.to_srt(), media_type="text/plain")
    if body.response_format == "vtt":
        return Response(result.to_vtt(), media_type="text/vtt")
    reply: JsonObject = {
        "text": result.text,
        "usage": {"type": "duration", "seconds": result.duration},
    }
    if result.segments is not None:
        reply |= {"task": task, "language": result.language or "", "duration": result.duration}
        reply["segments"] = [
            {"id": number, "seek": 0, "tokens": fields.pop("token_ids"), **fields}
            for number, fields in enumerate(map(asdict, result.segments))
        ]
    return json_response(reply)
