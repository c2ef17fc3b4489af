"""Transcribing one sound, a window at a time (Radford et al., 2022, section 4.5).

Each window begins at the last timestamp that the one before it closed, so no word is cut. For each
there are two requests to an engine, which encodes the window only once: one for a single token,
which tells the language and whether anyone speaks, and one for the text.

Nothing here runs an engine. A `Listener` hands out requests and is handed their completions, so
that `jm.transcribe` and the server can each do that in their own way.
"""

import math
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmodels.audio import Audio
from jaxmodels.engine.completion import Completion
from jaxmodels.engine.options import MOST_TOP_LOGPROBS, Options, OptionValue
from jaxmodels.engine.prompts import EncoderInput
from jaxmodels.engine.requests import Request, RequestBuilder
from jaxmodels.engine.token_rules import Timestamps
from jaxmodels.errors import JaxModelsError, is_number, require_utf8
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.spectrogram import FLOOR, Frames, may_have_speech
from jaxmodels.modeling.speech import FRAMES_PER_TOKEN, SpeechModel, SpeechTokens
from jaxmodels.tasks.transcripts import Segment, Transcription

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)  # tried in turn, while the text fails a check
# The generation config may have others. transformers takes the ratio over ids, and so do we.
_THRESHOLDS = {
    "compression_ratio_threshold": 1.35,
    "logprob_threshold": -1.0,
    "no_speech_threshold": 0.6,
}


class Listening:
    """The options of `jm.transcribe`, checked for one model. It needs no weights."""

    def __init__(
        self,
        builder: RequestBuilder,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = False,
        prompt: str | None = None,
        temperature: float | None = None,
        num_beams: int | None = None,
        adapter: str | None = None,
    ) -> None:
        model = require_speech_model(builder.model)
        settings = builder.settings(adapter)
        if not isinstance(timestamps, bool):
            raise JaxModelsError(f"timestamps must be True or False, not {timestamps!r}.")
        if settings.get("condition_on_prev_tokens"):
            raise JaxModelsError(
                "The generation config sets condition_on_prev_tokens, which isn't supported. "
                "Remove it from model.generation_config."
            )
        self.builder = builder
        self.tokenizer = tokenizer
        self.spectrogram = model.spectrogram
        self.source_length = model.config.max_source_length
        self.tokens = SpeechTokens(model, settings)
        self.timestamps = timestamps
        language = language or self.tokens.default_language
        self.language = None if language is None else self.tokens.language_code(language)
        self.task = task or self.tokens.default_task
        self.tokens.check_task(self.task)
        self.thresholds = {name: _threshold(name, settings.get(name)) for name in _THRESHOLDS}

        self._adapter = adapter
        self.first_special = tokenizer.eos_token_id
        self._earlier_text = self._prompt_ids(prompt)
        self._timestamp_rules = Timestamps(
            self.tokens.first_timestamp,
            self.first_special,
            settings.get("max_initial_timestamp_index"),
        )
        first, *later = _TEMPERATURES if temperature is None else [temperature]
        self.attempts = [
            self._options(temperature=first, num_beams=num_beams, logprobs=True),
            *(self._options(temperature=each, logprobs=True) for each in later),
        ]
        self._probe = self._options(
            max_new_tokens=1,
            temperature=0,
            num_beams=1,
            top_logprobs=MOST_TOP_LOGPROBS,
            logit_bias=dict.fromkeys(self.tokens.languages.values(), 100),
            suppress_tokens=[],
        )

    def probe(self, window: EncoderInput) -> Request:
        """Its one token is the likeliest language."""
        return self.builder.request("The sound", window, self._probe)

    def request(
        self, window: EncoderInput, options: Options, language: str, timed: bool
    ) -> Request:
        opening = self.tokens.opening(language, self.task, timestamps=timed)
        rules = replace(options.rules, timestamps=self._timestamp_rules if timed else None)
        options = replace(options, rules=rules, decoder_input_ids=(*self._earlier_text, *opening))
        return self.builder.request("The sound", window, options)

    def text_ids(self, ids: list[int]) -> list[int]:
        return [id for id in ids if id < self.first_special]

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)).strip()

    def _options(self, **given: OptionValue) -> Options:
        return self.builder.options({"adapter": self._adapter, **given}, seed=0)

    def _prompt_ids(self, prompt: str | None) -> list[int]:
        """As the model has seen the text before a window. That may fill half of its context."""
        if not isinstance(prompt, str | None):
            raise JaxModelsError(f"prompt must be a text, not {prompt!r:.60}.")
        if not prompt or not prompt.strip():
            return []
        require_utf8("The prompt", prompt)
        ids = self.text_ids(self.tokenizer.encode(f" {prompt.strip()}", verbose=False))
        if len(ids) > (limit := self.builder.max_length // 2 - 1):
            raise JaxModelsError(f"The prompt has {len(ids):,} tokens, and the limit is {limit}.")
        return [self.tokens.previous, *ids]


@dataclass(frozen=True)
class _Reading:
    """One attempt at a window's text."""

    ids: list[int]  # without EOS
    temperature: float
    avg_logprob: float

    @classmethod
    def of(cls, completion: Completion, temperature: float) -> "_Reading":
        assert completion.logprobs is not None
        ids = completion.token_ids[: -1 if completion.finish_reason == "eos" else None]
        return cls(ids, temperature, math.fsum(completion.logprobs) / len(completion.logprobs))

    @property
    def compression_ratio(self) -> float:
        data = np.array(self.ids).astype("<u2").tobytes()
        return len(data) / len(zlib.compress(data))


class _Piece(NamedTuple):
    """Some tokens of a window, with where they start and end in it, in frames."""

    start: int
    end: int
    ids: list[int]


class Listener:
    """The progress through one sound. Making one reads all of it, so a broken file shows at once.

    Attributes:
        duration: In seconds.
        result: None until `advance` has no more requests.
        seconds_done: How much of the sound has been transcribed.
    """

    def __init__(self, listening: Listening, audio: Audio) -> None:
        self.result: Transcription | None = None
        self.seconds_done = 0.0
        self._listening = listening
        self._audio = audio
        self._language = listening.language
        # Features are relative to the loudest level of the whole sound, so it is read twice.
        self._loudest, self.duration = self._survey()
        self._steps = self._run()

    def advance(self, completion: Completion | None = None) -> Request | None:
        """The next request, given the completion of the one before."""
        try:
            return next(self._steps) if completion is None else self._steps.send(completion)
        except StopIteration:
            return None

    def _run(self) -> Generator[Request, Completion, None]:
        listening, spectrogram = self._listening, self._listening.spectrogram
        duration = self.duration
        frames = int(duration * spectrogram.frames_per_second + 1e-6)
        is_timed = listening.timestamps or frames > spectrogram.window
        blocks = spectrogram.levels(self._audio.blocks(spectrogram.rate))
        ahead = np.zeros((0, spectrogram.mels), np.float32)
        segments: list[Segment] = []
        position = 0

        while position < frames:
            ahead = _filled(ahead, blocks, spectrogram.window)
            levels = ahead[: spectrogram.window]
            step = length = min(spectrogram.window, frames - position)
            if may_have_speech(levels[:length]):
                features = np.ascontiguousarray(spectrogram.features(levels, self._loudest))
                window = EncoderInput.of(features, listening.source_length)
                reading, no_speech = yield from self._read(window, is_timed)
                if reading is not None:
                    pieces, step = _pieces(reading.ids, listening.tokens.first_timestamp, length)
                    segments += self._segments(pieces, position, reading, no_speech)
            ahead = ahead[step:]
            position += step
            self.seconds_done = min(position / spectrogram.frames_per_second, duration)

        self.seconds_done = duration
        self.result = Transcription(
            text=listening.decode([id for segment in segments for id in segment.token_ids]),
            language=self._language,
            duration=duration,
            segments=segments if listening.timestamps else None,
        )

    def _survey(self) -> tuple[float, float]:
        """The loudest level, and the duration."""
        spectrogram, sizes = self._listening.spectrogram, []

        def counted() -> Iterator[np.ndarray]:
            for block in self._audio.blocks(spectrogram.rate):
                sizes.append(len(block))
                yield block

        loudest = max(levels.max(initial=FLOOR) for levels in spectrogram.levels(counted()))
        return float(loudest), sum(sizes) / spectrogram.rate

    def _read(
        self, window: EncoderInput, is_timed: bool
    ) -> Generator[Request, Completion, tuple[_Reading | None, float]]:
        """The text, or None if nobody speaks, and the probability of that."""
        listening, thresholds = self._listening, self._listening.thresholds
        probe = yield listening.probe(window)
        assert probe.top_logprobs is not None
        no_speech = math.exp(probe.top_logprobs[0].get(listening.tokens.no_speech, -math.inf))
        codes = {id: code for code, id in listening.tokens.languages.items()}
        language = self._language or codes.get(probe.token_ids[0], "en")

        def has_no_loop(reading: _Reading) -> bool:
            return reading.compression_ratio <= thresholds["compression_ratio_threshold"]

        readings = []
        for options in listening.attempts:
            completion = yield listening.request(window, options, language, is_timed)
            readings.append(reading := _Reading.of(completion, options.sampling.temperature))
            if has_no_loop(reading) and reading.avg_logprob >= thresholds["logprob_threshold"]:
                break
            if no_speech > thresholds["no_speech_threshold"]:
                return None, no_speech
        self._language = language
        return max(readings, key=lambda each: (has_no_loop(each), each.avg_logprob)), no_speech

    def _segments(
        self,
        pieces: list[_Piece],
        position: int,
        reading: _Reading,
        no_speech: float,
    ) -> Iterator[Segment]:
        def seconds(frames: int) -> float:
            return min(
                (position + frames) / self._listening.spectrogram.frames_per_second, self.duration
            )

        for piece in pieces:
            ids = self._listening.text_ids(piece.ids)
            if text := self._listening.decode(ids):
                yield Segment(
                    start=seconds(piece.start),
                    end=seconds(piece.end),
                    text=text,
                    token_ids=ids,
                    temperature=reading.temperature,
                    avg_logprob=reading.avg_logprob,
                    compression_ratio=reading.compression_ratio,
                    no_speech_prob=no_speech,
                )


def require_speech_model(model: object) -> SpeechModel:
    if not (isinstance(model, SpeechModel) and isinstance(model, Seq2SeqLM)):
        raise JaxModelsError(
            "Transcribing needs a speech model with its language head, and this is a "
            f"{type(model).__name__}."
        )
    return model


def _pieces(ids: list[int], first_timestamp: int, length: int) -> tuple[list[_Piece], int]:
    """The finished pieces in a window of `length` frames, and where the next window begins.

    Two timestamps in a row close a piece and open the next. One alone at the end says that no more
    is said. Otherwise the window has cut the last piece, which is left for the next to read whole.
    """

    def frame(id: int) -> int:
        return FRAMES_PER_TOKEN * (id - first_timestamp)

    is_time = [id >= first_timestamp for id in ids]
    cuts = [place for place, both in enumerate(pairwise(is_time), 1) if all(both)]
    if not cuts:
        end = max((frame(id) for id in ids), default=0)
        return [_Piece(0, end if end > 0 else length, ids)], length
    is_complete = is_time[-2:] == [False, True]
    edges = [0, *cuts, *[len(ids)] * is_complete]
    pieces = [_Piece(frame(ids[a]), frame(ids[b - 1]), ids[a:b]) for a, b in pairwise(edges)]
    return pieces, length if is_complete or pieces[-1].end <= 0 else pieces[-1].end


def _filled(frames: Frames, blocks: Iterator[Frames], count: int) -> Frames:
    """`frames` and what follows them, until there are `count` or the sound has ended."""
    while len(frames) < count and (block := next(blocks, None)) is not None:
        frames = np.concatenate([frames, block])
    return frames


def _threshold(name: str, stated: OptionValue) -> float:
    if stated is not None and not is_number(stated):
        raise JaxModelsError(f"The generation config's {name} must be a number, not {stated!r}.")
    return _THRESHOLDS[name] if stated is None else stated
