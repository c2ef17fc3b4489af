"""`jm.transcribe`: the speech in some sounds, which share one engine."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, cast

from jaxmodels.audio import Audio, AudioSource
from jaxmodels.engine.completion import Completion
from jaxmodels.engine.engine import LARGEST_BATCH, Engine, submit
from jaxmodels.engine.requests import RequestBuilder
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.causal_lm import CausalLM, context_length
from jaxmodels.progress import progress_bar
from jaxmodels.tasks.listening import Listener, Listening, require_speech_model
from jaxmodels.tasks.transcripts import Transcription
from jaxmodels.text.tokenizing import require_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_BATCH_PER_REPLICA = 8


def transcribe(
    model: CausalLM,
    tokenizer: "PreTrainedTokenizerBase",
    sounds: AudioSource | Iterable[AudioSource],
    *,
    language: str | None = None,
    task: str | None = None,
    timestamps: bool = False,
    prompt: str | None = None,
    temperature: float | None = None,
    num_beams: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[Transcription]:
    """What is said in each sound, of up to 24 hours. This needs the extra `audio`.

    Args:
        model: A speech model, from `jm.load`.
        tokenizer: From `jm.load_tokenizer`.
        sounds: One or several. Each is a file, as a path, as bytes or open, or a dict with `array`
            and `sampling_rate`. WAV, FLAC, MP3, Ogg, AIFF, M4A, MP4 and WebM are read, at any rate
            and with any channels.
        language: The one that is spoken, as in "fr" or "French". By default, the generation
            config's, or else it is detected from each sound's first speech.
        task: "transcribe", or "translate" for English text from any language.
        timestamps: Whether to give `segments` too, from which subtitles can be written.
        prompt: Text that is taken to come before, such as the right spelling of names.
        temperature: By default 0, and then higher for a window whose text is unlikely or loops.
            With a number, each window is tried only once.
        num_beams: For a beam search.
        batch_size: The most sounds to run together. By default, 8 for each data-parallel replica.
        progress: Whether to show a progress bar on standard error.
    """
    require_speech_model(model)
    require_tokenizer(tokenizer)
    if batch_size is not None:
        require_int("batch_size", batch_size, 1, LARGEST_BATCH)
    listening = Listening(
        RequestBuilder(model, None),
        tokenizer,
        language=language,
        task=task,
        timestamps=timestamps,
        prompt=prompt,
        temperature=temperature,
        num_beams=num_beams,
    )
    audios = open_sounds(sounds)
    if not audios:
        return []
    listeners = [Listener(listening, audio) for audio in audios]
    engine = _engine(model, len(audios), batch_size, listening.attempts[0].beams.num_beams)
    total = round(sum(listener.duration for listener in listeners))
    with progress_bar("Transcribing", total, progress, unit=" seconds") as bar:
        _run(engine, listeners, lambda seconds: bar.update(min(round(seconds), total) - bar.n))
    return [cast(Transcription, listener.result) for listener in listeners]


def open_sounds(sounds: AudioSource | Iterable[AudioSource]) -> list[Audio]:
    """Each is checked and measured."""
    if isinstance(sounds, str | os.PathLike | bytes | Mapping | io.IOBase) or hasattr(
        sounds, "ndim"
    ):
        return [Audio("The sound", cast(AudioSource, sounds))]
    if not isinstance(sounds, Iterable):
        raise JaxModelsError(f"Expected a sound or a list of them, not a {type(sounds).__name__}.")
    return [
        source if isinstance(source, Audio) else Audio(f"Sound {number}", source)
        for number, source in enumerate(sounds, 1)
    ]


def _engine(model: CausalLM, sounds: int, batch_size: int | None, beams: int) -> Engine:
    replicas = model.layout.shards("batch")
    batch_size = min(sounds, batch_size or _DEFAULT_BATCH_PER_REPLICA * replicas)
    # With one to spare, so that a window's encoding lasts from one of its requests to the next.
    rows = beams * -(-batch_size // replicas) + 1
    row_tokens = context_length(model) + 2 * platform_of(model.layout).page_size
    return Engine(model, batch_size=batch_size, cache_tokens=replicas * rows * row_tokens)


def _run(engine: Engine, listeners: list[Listener], report: Callable[[float], object]) -> None:
    """Only as many sounds are open as the engine runs. `report` gets the seconds done in all."""
    waiting = deque(listeners)
    running: dict[int, Listener] = {}  # by the id of its request
    seconds = 0.0

    def advance(listener: Listener, completion: Completion | None) -> None:
        nonlocal seconds
        before = listener.seconds_done
        request = listener.advance(completion)
        if request is not None:
            running[submit(engine, request)] = listener
        seconds += listener.seconds_done - before
        report(seconds)

    while waiting or running:
        while waiting and len(running) < engine.batch_size:
            advance(waiting.popleft(), None)
        for update in engine.step():
            if update.error is not None:
                raise update.error
            if update.completion is not None:
                advance(running.pop(update.id), update.completion)
