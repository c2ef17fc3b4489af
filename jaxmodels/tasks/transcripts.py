"""What `jm.transcribe` returns, and the subtitles that it can be written as."""

import html
from dataclasses import dataclass

from jaxmodels.errors import JaxModelsError


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A stretch of speech, about a sentence long. The last four are those of its window.

    Attributes:
        start: In seconds from the beginning of the sound.
        end: Likewise.
        text: What is said.
        token_ids: Those of the text.
        temperature: Above 0 if the likeliest tokens failed a check, and these were drawn.
        avg_logprob: The mean log-probability of the tokens.
        compression_ratio: How far zlib shrinks them. A loop of repeated words gives a high one.
        no_speech_prob: The model's own probability that nobody speaks.
    """

    start: float
    end: float
    text: str
    token_ids: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True, kw_only=True)
class Transcription:
    """The speech in one sound.

    Attributes:
        text: All that is said, which is empty if nobody speaks.
        language: The code of the one that is spoken. None if it wasn't given, and nobody speaks.
        duration: Of the sound, in seconds.
        segments: With `timestamps=True`, the text in pieces with their times. Otherwise None.
    """

    text: str
    language: str | None
    duration: float
    segments: list[Segment] | None

    def to_srt(self) -> str:
        """As SubRip subtitles. This needs `timestamps=True`."""
        cues = [
            f"{number}\n{times.replace('.', ',')}\n{text.replace('-->', '->')}\n\n"
            for number, (times, text) in enumerate(self._cues(), 1)
        ]
        return "".join(cues)

    def to_vtt(self) -> str:
        """As WebVTT subtitles. This needs `timestamps=True`."""
        cues = [f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in self._cues()]
        return "WEBVTT\n\n" + "".join(cues)

    def _cues(self) -> list[tuple[str, str]]:
        if self.segments is None:
            raise JaxModelsError("Subtitles need times, so transcribe with timestamps=True.")
        return [
            (f"{_clock(segment.start)} --> {_clock(segment.end)}", " ".join(segment.text.split()))
            for segment in self.segments
        ]


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
