"""What its encoder adds to the plan of an encoder-decoder. All else goes by the decoder."""

from typing import NamedTuple

from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.sizing import LayerSample
from jaxmodels.planning.activations import activation_bytes, saved_by_blocks
from jaxmodels.planning.block_memory import FLOAT32
from jaxmodels.planning.communication import traffic
from jaxmodels.planning.hardware import Chip
from jaxmodels.planning.resident import Resident
from jaxmodels.planning.roofline import step_seconds
from jaxmodels.planning.sizes import ModelSizes


class EncoderCosts(NamedTuple):
    decoder: ModelSizes
    encoder: ModelSizes
    has_bias: bool  # a score for each pair of tokens, which rules the fused kernels out

    @classmethod
    def of(cls, model: EncoderDecoder, sample: LayerSample, decoder: ModelSizes) -> "EncoderCosts":
        has_bias = model.encoder.relative_bias is not None
        return cls(decoder, decoder.of_encoder(model, sample), has_bias)

    def activations(self, of_decoder: int) -> int:
        """Of both halves. In training, the decoder runs while the encoder's are still saved."""
        encoder, work = self.encoder, self.encoder.work
        (attention,) = encoder.blocks[0].attentions
        scores = FLOAT32 * attention.heads * work.sequence_length**2 if self.has_bias else 0
        if not work.train:
            own = activation_bytes(encoder, 0, has_grouped_matmul=False)
            return max(of_decoder, own + scores * (1 + 2 * work.rows_on_a_device))
        # The decoder's plan counts a key and a value for each of its own tokens.
        more_keys = work.rows_on_a_device * (
            work.sequence_length - self.decoder.work.sequence_length
        )
        layers = 1 if work.rematerialize else self.decoder.layers
        keys = layers * more_keys * attention.key_value_width * work.itemsize
        in_the_decoder = of_decoder + saved_by_blocks(encoder) + keys
        in_the_encoder = activation_bytes(encoder, 0, has_grouped_matmul=False)
        return round(max(in_the_decoder, in_the_encoder) + 4 * scores)

    def sent(self) -> float:
        """The bytes that a device sends in a step. A decode step has no encoder."""
        work = self.encoder.work
        tokens = work.rows_on_a_device * work.length_on_a_device
        return 0 if self.decoder.generates else sum(traffic(self.encoder, tokens))

    def added_to(self, seconds: dict[str, float], chip: Chip) -> dict[str, float]:
        """The decoder's `step_seconds`, with the encoder's."""
        if self.decoder.generates:
            return seconds
        own = step_seconds(self.encoder, Resident(weights=0, padding=0), chip)
        return {resource: seconds[resource] + own[resource] for resource in seconds}
