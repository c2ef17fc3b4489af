"""Checking an uploaded sound in a sandbox, where a decoder's crash or hang harms nobody else."""

import asyncio

from jaxmodels.audio import Audio, require_audio_extra
from jaxmodels.errors import JaxModelsError
from jaxmodels.serving.sandbox import OverBudget, Sandbox

MAX_SECONDS = 4 * 3600  # a few kilobytes of FLAC can hold days
DECODE_SECONDS = 60
MEMORY_BYTES = 2**30


class Sounds:
    """Decoding one takes one of `cpu_turns`."""

    def __init__(self, cpu_turns: asyncio.Semaphore) -> None:
        self._sandbox = Sandbox(SoundService, MEMORY_BYTES)
        self._cpu_turns = cpu_turns

    async def checked(self, data: bytes) -> Audio:
        """The file, if all of it decodes. Cancelling stops that at once."""
        async with self._cpu_turns:
            process = self._sandbox.fork(DECODE_SECONDS)
            try:
                return await asyncio.to_thread(process.call, SoundService.decoded, data)
            except OverBudget:
                raise JaxModelsError("It takes too much time or memory to decode.") from None
            finally:
                process.kill()

    def close(self) -> None:
        self._sandbox.close()


class SoundService:
    """What runs in the sandbox."""

    def __init__(self) -> None:
        require_audio_extra()  # so that no child has to import it

    def decoded(self, data: bytes) -> Audio:
        audio = Audio("It", data, MAX_SECONDS)
        for _ in audio.blocks(16000):
            pass
        return audio
