"""Reading sound in blocks, as one channel at the rate that a model wants.

FFmpeg's libraries decode it, through PyAV, and libsoxr resamples it. Both come with the extra
`audio`. libsndfile wouldn't do: it stops early, without an error, in many MP3 and Ogg files.
"""

import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from itertools import chain, groupby
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

import numpy as np

from jaxmodels.errors import JaxModelsError, is_int
from jaxmodels.locations.paths import local_file

# A file, as a path, as bytes or open. Or as the datasets library has it: a dict with `array` and
# `sampling_rate`, or with `bytes` or `path`.
AudioSource = str | os.PathLike[str] | bytes | IO[bytes] | Mapping[str, Any]

MOST_SECONDS = 24 * 3600
_RATES = range(1000, 768_001)
_BLOCK_SECONDS = 10
_PADDING_SECONDS = 0.1  # that a lossy format may add to the length
_MOST_BAD_PACKETS = 16  # tags between joined files count as such, and a player skips them
# FFmpeg has other formats, such as playlists, which would open the files and URLs that they name.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,flac,mp3,ogg,mov,matroska",
    "protocol_whitelist": "none",
}


class _Block(NamedTuple):
    rate: int
    samples: np.ndarray  # (samples, channels)


class Audio:
    """A sound that can be read any number of times. Making one measures it, without decoding.

    Args:
        name: What errors call it, unless it has a path.
        source: An array is (samples,) or (samples, channels), with floats from -1 to 1.
        most_seconds: A longer one is refused.
    """

    def __init__(self, name: str, source: AudioSource, most_seconds: float = MOST_SECONDS) -> None:
        self.name = name
        self._most_seconds = most_seconds
        self._array: _Block | None = None
        if isinstance(source, Mapping) and source.get("array") is not None:
            self._array = _Block(
                source.get("sampling_rate", 0), _checked_array(name, source["array"])
            )
            self._require_rate(self._array.rate)
            self._require_short(len(self._array.samples) / self._array.rate)
            return
        self._file = self._file_of(source)
        with self._packets() as packets:
            seconds = 0.0
            for packet in packets:
                seconds += (packet.duration or 0) * float(packet.time_base or 0)
                self._require_short(seconds)

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        """The mean of its channels at this `rate`, in float32, a few seconds at a time."""
        for stored_rate, blocks in groupby(self._mono_blocks(), key=lambda block: block.rate):
            mono = (block.samples for block in blocks)
            if stored_rate == rate:
                yield from mono
                continue
            resampler = _library("soxr").ResampleStream(stored_rate, rate, 1)
            yield from map(resampler.resample_chunk, mono)
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)

    def _file_of(self, source: object) -> bytes | Path:
        if isinstance(source, Mapping):
            source = source.get("bytes") or source.get("path") or source
        if isinstance(source, bytes):
            return source
        if isinstance(source, io.BufferedIOBase | io.RawIOBase):
            return self._copy_of(source)
        if not isinstance(source, str | os.PathLike):
            raise JaxModelsError(
                f'{self.name} must be a path, a file\'s bytes, or {{"array": samples, '
                f'"sampling_rate": 16000}}, not a {type(source).__name__}.'
            )
        self.name, path = os.fspath(source), local_file(source)
        with self._naming_errors():
            if not path.is_fifo():
                return path
            with path.open("rb") as pipe:
                return self._copy_of(pipe)

    def _copy_of(self, stream: Any) -> Path:
        """A pipe can be read only once."""
        with tempfile.NamedTemporaryFile(delete=False) as copy:
            weakref.finalize(self, os.unlink, copy.name)
            shutil.copyfileobj(stream, copy)
        return Path(copy.name)

    def _mono_blocks(self) -> Iterator[_Block]:
        seconds = 0.0
        for rate, samples in self._decoded_blocks() if self._array is None else _cut(self._array):
            seconds += len(samples) / rate
            self._require_short(seconds)
            if not np.isfinite(samples).all():
                raise JaxModelsError(f"{self.name} has samples that aren't finite numbers.")
            yield _Block(rate, np.einsum("sc->s", samples.astype(np.float32)) / samples.shape[1])

    def _decoded_blocks(self) -> Iterator[_Block]:
        """Files that were joined may change their form on the way."""

        def form(frame: Any) -> tuple[int, int, str]:
            return frame.sample_rate, frame.layout.nb_channels, frame.format.name

        with self._packets() as packets:
            for (rate, channels, _), frames in groupby(self._frames(packets), key=form):
                self._require_rate(rate)
                to_floats = _library("av").AudioResampler("flt", frame_size=rate)
                for frame in chain(frames, [None]):  # which makes it give up what it holds
                    for second in to_floats.resample(frame):
                        yield _Block(rate, second.to_ndarray().reshape(-1, channels))

    def _frames(self, packets: Iterator[Any]) -> Iterator[Any]:
        bad_packets, has_frames, should_have_some = 0, False, False
        for packet in packets:
            should_have_some = should_have_some or bool(packet.size or packet.stream.duration)
            try:
                frames = packet.decode()
            except _library("av").InvalidDataError:
                bad_packets += 1
                if bad_packets > _MOST_BAD_PACKETS:
                    break
                continue
            for frame in frames:
                frame.pts, has_frames = None, True  # its times may start again too
                yield frame
        if bad_packets > _MOST_BAD_PACKETS or (should_have_some and not has_frames):
            raise JaxModelsError(f"{self.name} is damaged: much of it can't be decoded.")

    @contextmanager
    def _packets(self) -> Iterator[Iterator[Any]]:
        source = self._file
        with (
            self._naming_errors(),
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
            _library("av").open(file, "r", options=_OPTIONS, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise JaxModelsError(f"{self.name} has no sound in it.")
            yield container.demux(audio=0)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except _library("av").FFmpegError:
            raise JaxModelsError(
                f"{self.name} isn't sound in WAV, FLAC, MP3, Ogg, AIFF, M4A, MP4 or WebM, or is "
                "damaged."
            ) from None
        except OSError as error:
            raise JaxModelsError(f"{self.name} can't be read: {error.strerror}.") from None

    def _require_rate(self, rate: object) -> None:
        if not (is_int(rate) and rate in _RATES):
            raise JaxModelsError(
                f"{self.name} needs a sampling_rate from {_RATES[0]:,} to {_RATES[-1]:,} Hz, not "
                f"{rate!r}."
            )

    def _require_short(self, seconds: float) -> None:
        if seconds > self._most_seconds + _PADDING_SECONDS:
            raise JaxModelsError(
                f"{self.name} is too long: the limit is {self._most_seconds:,g} seconds. Split it."
            )


def require_audio_extra() -> None:
    _library("av")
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


def _cut(whole: _Block) -> Iterator[_Block]:
    size = _BLOCK_SECONDS * whole.rate
    for start in range(0, len(whole.samples), size):
        yield _Block(whole.rate, whole.samples[start : start + size])


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise JaxModelsError('Audio needs an extra: pip install "jaxmodels[audio]"') from None
