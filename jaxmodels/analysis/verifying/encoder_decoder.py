"""The source and the target on which an encoder-decoder is verified."""

from typing import NamedTuple

import numpy as np

from jaxmodels.engine.prompts import EncoderInput
from jaxmodels.modeling.encoder_decoder import EncoderDecoder, Seq2SeqLM


class Sample(NamedTuple):
    source: np.ndarray  # of one row
    target: list[int]  # the decoder's input
    prompt: EncoderInput  # the source, as an engine takes it

    @classmethod
    def of(cls, model: EncoderDecoder, ids: list[int]) -> "Sample":
        """A text model reads `ids` in both halves. A speech model hears noise, and reads them."""
        config = model.config
        target = [config.decoder_start_token_id, *ids[:-1]]
        if model.main_input_name == "input_ids":
            if not isinstance(model, Seq2SeqLM) and isinstance(config.eos_token_id, int):
                ids = [*ids[:-1], config.eos_token_id]  # where a classifier looks
            source = np.array(ids, np.int32)
            return cls(source, target, EncoderInput.of(source, len(ids)))
        shape = model.abstract_source(1, config.max_source_length).shape[1:]
        source = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        return cls(source, target, EncoderInput.of(source, config.max_source_length))

    def batch(self, rows: int) -> tuple[np.ndarray, None, np.ndarray]:
        """The first three arguments of the model's call."""
        return np.repeat(self.source[None], rows, axis=0), None, np.tile(self.target, (rows, 1))
