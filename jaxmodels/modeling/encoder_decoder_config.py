"""What the configs of encoder-decoders have in common."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from jaxmodels.errors import Json
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.field_types import Count, Index


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig(Config):
    """The sizes that every config has, such as `num_hidden_layers`, are here the decoder's.

    Attributes:
        encoder_layers: The encoder's depth.
        decoder_start_token_id: The decoder's first input.
    """

    # In a config.json these keys are the encoder's, as transformers reads them.
    encoder_aliases: ClassVar[Mapping[str, str]] = {
        "num_hidden_layers": "encoder_layers",
        "num_attention_heads": "encoder_attention_heads",
    }

    encoder_layers: Count
    decoder_start_token_id: Index
    eos_token_id: int | tuple[int, ...] | None = None
    tie_word_embeddings: bool = True

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json."""
        aliases = cls.encoder_aliases
        rest = {key: value for key, value in entries.items() if key not in aliases}
        aliased = {aliases[key]: value for key, value in entries.items() if key in aliases}
        return super().from_dict(rest | aliased)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.decoder_start_token_id >= self.vocab_size:
            yield (
                f"decoder_start_token_id must be below vocab_size ({self.vocab_size}), not "
                f"{self.decoder_start_token_id}"
            )

    @property
    def max_source_length(self) -> int:
        """How many tokens the encoder can give."""
        return self.max_position_embeddings

    @property
    def unsupported_in_training(self) -> list[str]:
        """The entries that ask training for something that it doesn't do."""
        names = "encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment"
        return [name for name in names if self.extra.get(name)]
