"""An encoder-decoder whose source is sound, and the tokens that tell its decoder what to write."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxmodels.audio import Audio, AudioSource
from jaxmodels.errors import JaxModelsError, Json, is_int, unknown
from jaxmodels.modeling.checks import as_array
from jaxmodels.modeling.encoder_decoder import EncoderDecoder, TargetTokens
from jaxmodels.modeling.encoder_decoder_config import EncoderDecoderConfig
from jaxmodels.modeling.field_types import Size
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.spectrogram import Spectrogram

PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"  # which since transformers 5 holds the other
FRAMES_PER_TOKEN = 2  # of the encoder
TASKS = ("transcribe", "translate")


@dataclass(frozen=True, kw_only=True)
class SpeechConfig(EncoderDecoderConfig):
    """The size of the encoder's input: its bands, and how many tokens it makes of a window."""

    num_mel_bins: Size = 80
    max_source_positions: Size = 1500

    @property
    def max_source_length(self) -> int:
        """How many tokens the encoder gives."""
        return self.max_source_positions


S = TypeVar("S", bound=SpeechConfig)


class Transcript(TargetTokens):
    row_formats: ClassVar[tuple[str, ...]] = ("speech",)


class SpeechModel(EncoderDecoder[S]):
    """Its source is always a whole window of the spectrogram."""

    main_input_name = "input_features"
    side_file_names = (PREPROCESSOR_CONFIG, PROCESSOR_CONFIG)

    @property
    def language_codes(self) -> Mapping[str, str]:
        """By each language's English name, the code that its token spells."""
        return {}

    @property
    def spectrogram(self) -> Spectrogram:
        """As its feature extractor's settings describe it."""
        processor = self.side_files.get(PROCESSOR_CONFIG)
        stated = processor.get("feature_extractor") if isinstance(processor, Mapping) else None
        stated = stated or self.side_files.get(PREPROCESSOR_CONFIG)
        settings = stated if isinstance(stated, Mapping) else {}
        keys = {"rate": "sampling_rate", "size": "n_fft", "hop": "hop_length"}
        values = {name: settings[key] for name, key in keys.items() if key in settings}
        if settings.get("dither") or not all(is_int(value, 1) for value in values.values()):
            raise JaxModelsError(
                "The feature extractor must have no dither, and positive whole numbers for "
                f"{', '.join(keys.values())}."
            )
        window = FRAMES_PER_TOKEN * self.config.max_source_length
        return Spectrogram(self.config.num_mel_bins, window, **values)

    def preprocess_audio(self, sounds: list[AudioSource]) -> np.ndarray:
        """The `input_features` of some sounds, none of which may be longer than a window."""
        spectrogram, rows = self.spectrogram, []
        for number, source in enumerate(sounds, 1):
            blocks = Audio(f"Sound {number}", source, spectrogram.seconds).blocks(spectrogram.rate)
            levels = np.concatenate(list(spectrogram.levels(blocks)))[: spectrogram.window]
            rows.append(spectrogram.features(levels, levels.max()))
        return np.stack(rows)

    def check_source(self, source: ArrayLike, attention_mask: ArrayLike | None) -> Inputs:
        """As in transformers, the encoder takes no mask: it hears any padding as silence."""
        _, *shape = self.abstract_source(1, self.config.max_source_length).shape
        return Inputs(as_array("input_features", source, "batch", *shape), None, None, None)

    def source_length(self, length: int) -> int:
        return self.config.max_source_length

    def abstract_source(self, rows: int, length: int) -> jax.ShapeDtypeStruct:
        shape = rows, self.config.num_mel_bins, FRAMES_PER_TOKEN * self.source_length(length)
        return jax.ShapeDtypeStruct(shape, jnp.float32)


class SpeechTokens:
    """The special ids in a speech model's generation config.

    A target is: start, language, task, perhaps `no_timestamps`, and then the text. Models that know
    only English have no language and no task. Every id after `no_timestamps` is a timestamp.
    """

    def __init__(self, model: SpeechModel, settings: Mapping[str, Json]) -> None:
        if not is_int(settings.get("no_timestamps_token_id"), 1):
            raise JaxModelsError(
                "This speech model's generation_config.json has no no_timestamps_token_id. Copy "
                "that file from the model that it was made from."
            )
        self.start: int = settings.get(
            "decoder_start_token_id", model.config.decoder_start_token_id
        )
        self.no_timestamps: int = settings["no_timestamps_token_id"]
        self.first_timestamp = self.no_timestamps + 1
        self.no_speech = self.no_timestamps - 1
        self.previous: int = settings.get("prev_sot_token_id") or self.no_timestamps - 2
        languages = settings.get("lang_to_id") if settings.get("is_multilingual", True) else None
        self.languages = {name.strip("<|>"): id for name, id in (languages or {}).items()}
        self._tasks: Mapping[str, int] = settings.get("task_to_id") or {}
        self._codes = model.language_codes

        # Older checkpoints state their language and task as the ids at places 1 and 2.
        forced = {id for _, id in settings.get("forced_decoder_ids") or ()}
        self.default_language = settings.get("language") or _name_among(self.languages, forced)
        self.default_task = settings.get("task") or _name_among(self._tasks, forced) or TASKS[0]

    def language_code(self, language: object) -> str:
        """From a code such as "fr", or a name such as "French"."""
        name = str(language).lower().strip("<|>")
        code, known = self._codes.get(name, name), self.languages or ["en"]
        if code not in known:
            raise JaxModelsError(unknown("For this model, the language", language, known))
        return code

    def check_task(self, task: object) -> None:
        known = TASKS if self.languages else TASKS[:1]
        if task not in known:
            raise JaxModelsError(unknown("For this model, the task", task, known))

    def opening(self, language: str, task: str, *, timestamps: bool) -> list[int]:
        """The ids before a text. `language` is a code."""
        asked = [self.languages[language], self._tasks[task]] if self.languages else []
        return [self.start, *asked, *([] if timestamps else [self.no_timestamps])]


def _name_among(ids_by_name: Mapping[str, int], ids: set[int]) -> str | None:
    return next((name for name, id in ids_by_name.items() if id in ids), None)
