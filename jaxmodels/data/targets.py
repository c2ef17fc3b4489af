"""Examples for an encoder-decoder: a source, which is a text or a sound, and a target text."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import cast

import numpy as np

from jaxmodels.audio import Audio
from jaxmodels.data.examples import Example, ExampleMaker, RowMethod, text_of
from jaxmodels.data.padding import HostBatch, bucket, padded_batch
from jaxmodels.data.row_formats import FORMATS, Row, is_empty
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.speech import SpeechModel, SpeechTokens


class TargetExamples(ExampleMaker):
    """`labels` are the target as the tokenizer encodes it, and `max_length` cuts both texts."""

    def _row_methods(self) -> Mapping[str, RowMethod]:
        return {"completion": self._completion, "speech": self._speech}

    def _format_of(self, row: Row) -> str | None:
        is_speech = "speech" in self.formats and all(key in row for key in FORMATS["speech"])
        return "speech" if is_speech else super()._format_of(row)

    def _completion(self, row: Row) -> Iterator[Example]:
        source = self._encode_to_fit(text_of(row, "prompt")).ids
        target = self._encode_to_fit(text_of(row, "completion")).ids
        yield {"input_ids": source} | _with_labels([self.config.decoder_start_token_id, *target])

    def _speech(self, row: Row) -> Iterator[Example]:
        """Only the sound's header is read now. A text may be empty, to teach silence."""
        model, tokens = cast(SpeechModel, self.model), self._speech_tokens
        if is_empty(row["audio"]):
            raise JaxModelsError("needs a sound for 'audio'")
        Audio("Its audio", row["audio"], model.spectrogram.seconds)
        text = "" if row["text"] == "" else text_of(row, "text")
        settings = self.tokenizer.init_kwargs | vars(self.tokenizer)
        language = row.get("language") or settings.get("language") or tokens.default_language
        task = row.get("task") or settings.get("task") or tokens.default_task
        tokens.check_task(task)
        if language is not None:
            opening = tokens.opening(tokens.language_code(language), task, timestamps=False)
        elif task == "transcribe":
            opening = [tokens.start, tokens.no_timestamps]
        else:
            raise JaxModelsError("needs the 'language' that it is translated from")
        text_ids = self.backend.encode(text, add_special_tokens=False).ids
        ids = [*opening, *text_ids, self.tokenizer.eos_token_id]
        self.was_cut = len(ids) > self.length + 1
        yield {"audio": {"source": row["audio"]}} | _with_labels(ids[: self.length + 1])

    @cached_property
    def _speech_tokens(self) -> SpeechTokens:
        return SpeechTokens(cast(SpeechModel, self.model), self.model.generation_config)


def target_batch(model: Seq2SeqLM, examples: list[Example], rows: int) -> HostBatch:
    """Sources and targets are each padded to a length of their own."""

    def padded(name: str, limit: int) -> HostBatch:
        length = min(bucket(max(len(example[name]) for example in examples)), limit)
        return padded_batch([{name: example[name]} for example in examples], rows, length)

    limit = model.config.max_sequence_length
    batch = padded("labels", limit)
    batch["decoder_input_ids"] = padded("decoder_input_ids", limit)["decoder_input_ids"]
    if not isinstance(model, SpeechModel):
        return batch | padded("input_ids", model.config.max_source_length)
    features = model.preprocess_audio([example["audio"]["source"] for example in examples])
    return batch | {"input_features": np.pad(features, [(0, rows - len(examples)), (0, 0), (0, 0)])}


def _with_labels(ids: list[int]) -> Example:
    """From the decoder's first token and the target."""
    return {"decoder_input_ids": ids[:-1], "labels": ids[1:]}
