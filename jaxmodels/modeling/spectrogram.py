"""The log-mel spectrogram that a speech model reads (Radford et al., 2022), on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

Frames = Float[np.ndarray, "frames mels"]

FLOOR = -10.0  # the level of no sound at all. A level is the log10 of a power
_DYNAMIC_RANGE = 8.0  # below a recording's loudest level
_HIGHEST_HERTZ = 8000
_SILENT_LEVEL = -5.0  # that of a tone 74 dB below full scale
# For this long, speech lifts some band well above its usual level. Noise does by about 3 dB.
_SYLLABLE_FRAMES = 10
_STEADY_RISE = 0.5


@dataclass(frozen=True)
class Spectrogram:
    """A frame for each `hop` samples, from the `size` around it. A model reads `window` frames."""

    mels: int
    window: int
    rate: int = 16000
    size: int = 400
    hop: int = 160

    @property
    def frames_per_second(self) -> float:
        return self.rate / self.hop

    @property
    def seconds(self) -> float:
        """Of a window."""
        return self.window / self.frames_per_second

    def levels(self, blocks: Iterable[np.ndarray]) -> Iterator[Frames]:
        """For a sound that comes in `blocks`. One that is shorter than a window is lengthened."""
        samples = np.zeros(0, np.float32)
        margin, shortest = self.size // 2, self.window * self.hop
        has_begun = False
        for block in _joined(blocks, shortest // 3):
            samples = np.concatenate([samples, block])
            if not has_begun and len(samples) >= shortest:
                samples, has_begun = np.pad(samples, (margin, 0), "reflect"), True
            if has_begun and (count := (len(samples) - self.size) // self.hop) > 0:
                yield self._levels(samples, count)
                samples = samples[count * self.hop :]
        if not has_begun:
            samples = np.pad(np.pad(samples, (0, shortest - len(samples))), (margin, 0), "reflect")
        yield self._levels(
            np.pad(samples, (0, margin), "reflect"), (len(samples) - margin) // self.hop
        )

    def features(self, levels: Frames, loudest: float) -> Float[np.ndarray, "mels window"]:
        """A model's input for up to a window of a recording, whose `loudest` level is given."""
        scaled = (np.maximum(levels, np.float32(loudest - _DYNAMIC_RANGE)) + 4) / 4
        return np.pad(scaled, [(0, self.window - len(levels)), (0, 0)]).T

    def _levels(self, samples: np.ndarray, count: int) -> Frames:
        frames = sliding_window_view(samples, self.size)[:: self.hop][:count]
        hann = np.hanning(self.size + 1)[:-1].astype(np.float32)
        power = np.square(np.abs(np.fft.rfft(frames * hann)))
        # Not by BLAS, whose threads would go on spinning beside the model's.
        bands = [power[:, bins] @ weights for bins, weights in self._filters]
        return np.log10(np.maximum(np.stack(bands, axis=1), 10**FLOOR), dtype=np.float32)

    @cached_property
    def _filters(self) -> list[tuple[slice, np.ndarray]]:
        """Slaney's triangles, each of the same area, as the bins that it spans and its weights."""
        hertz = np.linspace(0, self.rate // 2, 1 + self.size // 2)
        edges = _hertz(np.linspace(0, _mel(_HIGHEST_HERTZ), self.mels + 2))
        filters = []
        for low, middle, high in sliding_window_view(edges, 3):
            bins = slice(*np.searchsorted(hertz, [low, high]))
            weights = np.interp(hertz[bins], [low, middle, high], [0, 2 / (high - low), 0])
            filters.append((bins, weights.astype(np.float32)))
        return filters


def _joined(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Blocks of at least `size` samples, but for the last, since each takes its time."""
    held: list[np.ndarray] = []
    for block in blocks:
        held.append(block)
        if sum(map(len, held)) >= size:
            yield np.concatenate(held)
            held = []
    yield from held


def may_have_speech(levels: Frames) -> bool:
    """False for silence, and for a steady sound such as a hiss or a hum.

    A speech model invents words for those, and its own probability of speech doesn't always tell.
    """
    if levels.max(initial=FLOOR) < _SILENT_LEVEL:
        return False
    audible = np.maximum(levels[2:-2], levels.max() - _DYNAMIC_RANGE)  # the ends may click
    if len(audible) < 3 * _SYLLABLE_FRAMES:
        return True
    bands = [band.mean(axis=1) for band in np.array_split(audible, min(8, levels.shape[1]), axis=1)]
    smooth = sliding_window_view(np.stack(bands), _SYLLABLE_FRAMES, axis=1).mean(axis=2)
    return bool((smooth.max(axis=1) - np.median(smooth, axis=1)).max() > _STEADY_RISE)


# The scale is linear up to 1,000 Hz, which is 15 mels, and logarithmic from there.
_MELS_PER_LOG = 27 / np.log(6.4)


def _mel(high_hertz: float) -> float:
    return 15 + np.log(high_hertz / 1000) * _MELS_PER_LOG


def _hertz(mels: np.ndarray) -> np.ndarray:
    return np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) / _MELS_PER_LOG))
