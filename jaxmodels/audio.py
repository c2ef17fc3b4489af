"""Reading sound in blocks, as one channel at the rate that a model wants.

libsndfile decodes it and libsoxr resamples it. Both come with the extra `audio`.
"""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jaxmodels.errors import JaxModelsError, is_int
from jaxmodels.locations.paths import local_file

# A path, a file's bytes, or as the datasets library has it: a dict with `array` and
# `sampling_rate`, or with `bytes` or `path`.
AudioSource = str | os.PathLike[str] | bytes | Mapping[str, Any]

MOST_SECONDS = 24 * 3600
_RATES = range(1000, 768_001)
_BLOCK_VALUES = 1 << 19  # of all the channels


class Audio:
    """A sound that can be read any number of times. Making one checks its header.

    Args:
        name: What errors call it, unless it has a path.
        source: An array is (samples,) or (samples, channels), with floats from -1 to 1.
        most_seconds: A longer one is refused.
    """

    def __init__(self, name: str, source: AudioSource, most_seconds: float = MOST_SECONDS) -> None:
        self.name = name
        self._array: np.ndarray | None = None
        if isinstance(source, Mapping) and source.get("array") is not None:
            self._array = _checked_array(name, source["array"])
            self.rate, frames = source.get("sampling_rate", 0), len(self._array)
        else:
            self._open_file(source)
            with self._decoder() as decoder:
                self.rate, frames = decoder.samplerate, decoder.frames
        if not (is_int(self.rate) and self.rate in _RATES):
            raise JaxModelsError(
                f"{self.name} needs a sampling_rate from {_RATES[0]:,} to {_RATES[-1]:,} Hz, not "
                f"{self.rate!r}."
            )
        self.seconds = frames / self.rate
        if self.seconds > most_seconds:
            raise JaxModelsError(
                f"{self.name} lasts {self.seconds:,.1f} seconds, and the limit is "
                f"{most_seconds:,g}. Split it."
            )

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        """The mean of its channels at this `rate`, in float32, a few seconds at a time."""
        if rate == self.rate:
            yield from self._mono_blocks()
            return
        resampler = _library("soxr").ResampleStream(self.rate, rate, 1)
        yield from map(resampler.resample_chunk, self._mono_blocks())
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)

    def _open_file(self, source: object) -> None:
        if isinstance(source, Mapping):
            source = source.get("bytes") or source.get("path") or source
        if isinstance(source, bytes):
            self._file: bytes | Path = source
        elif isinstance(source, str | os.PathLike):
            self.name, self._file = os.fspath(source), local_file(source)
        else:
            raise JaxModelsError(
                f'{self.name} must be a path, a file\'s bytes, or {{"array": samples, '
                f'"sampling_rate": 16000}}, not a {type(source).__name__}.'
            )

    @contextmanager
    def _decoder(self) -> Iterator[Any]:
        soundfile, source = _library("soundfile"), self._file

        class Decoder(soundfile.SoundFile):  # type: ignore[name-defined]
            def seekable(self) -> bool:
                return False  # or it seeks after each read, which garbles an MP3 for a moment

        try:
            with ExitStack() as stack:
                if isinstance(source, bytes):
                    file: io.BytesIO | int = io.BytesIO(source)
                else:  # by its descriptor, so that the contents tell the format, and not the name
                    file = stack.enter_context(source.open("rb")).fileno()
                yield stack.enter_context(Decoder(file, closefd=False))
        except OSError as error:
            raise JaxModelsError(f"{self.name} can't be read: {error.strerror}.") from None
        except soundfile.LibsndfileError as error:
            raise JaxModelsError(
                f"{self.name} isn't whole WAV, FLAC, MP3 or Ogg audio ({error.error_string}) "
                "For another format, such as M4A or WebM, run: ffmpeg -i FILE out.flac"
            ) from None

    def _mono_blocks(self) -> Iterator[np.ndarray]:
        for block in self._stored_blocks():
            if not np.isfinite(block).all():
                raise JaxModelsError(f"{self.name} has samples that aren't finite numbers.")
            yield block.mean(axis=1, dtype=np.float32)

    def _stored_blocks(self) -> Iterator[np.ndarray]:
        if self._array is not None:
            size = _BLOCK_VALUES // self._array.shape[1]
            yield from np.split(self._array, range(size, len(self._array), size))
            return
        with self._decoder() as decoder:
            size = min(_BLOCK_VALUES // decoder.channels, 30 * decoder.samplerate)
            while len(block := decoder.read(size, "float32", always_2d=True)):
                yield block


def require_audio_extra() -> None:
    _library("soundfile")
    _library("soxr")


def _checked_array(name: str, samples: Any) -> np.ndarray:
    array = np.asarray(samples)
    array = array[:, None] if array.ndim == 1 else array
    if array.dtype.kind != "f" or array.ndim != 2 or not 0 < array.shape[1] <= 64:
        raise JaxModelsError(
            f"{name} must be floats from -1 to 1, of shape (samples,) or (samples, channels), not "
            f"{array.dtype} of shape {np.shape(samples)}."
        )
    return array


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise JaxModelsError('Audio needs an extra: pip install "jaxmodels[audio]"') from None
