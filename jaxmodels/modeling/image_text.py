"""An image model as transformers publishes one: a tower, a text model and a processor."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.layers.embedding import Embedding
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.image_config import ImageTextConfig, language_model_class
from jaxmodels.modeling.image_settings import FILES, ImageSettings, image_entries
from jaxmodels.modeling.tasks import Task
from jaxmodels.modeling.vision import ImagesAndText, VisionLanguageModel
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ImageTextModel(VisionLanguageModel):
    """It chats about images, which it prepares as its `settings_class` reads from its files."""

    config: ImageTextConfig
    settings_class: ClassVar[type[ImageSettings]]
    task: ClassVar[Task] = ImagesAndText()
    side_file_names: ClassVar[tuple[str, ...]] = FILES
    # One image alone can take over a thousand tokens.
    training_defaults: ClassVar[Mapping[str, float]] = {"max_length": 4096}

    def _declare_language_model(
        self, make: Builder, decoder_class: type[Decoder] | None = None
    ) -> None:
        """Set `model` and `lm_head`. By default, the decoder is that of `text_config`'s family."""
        config = self.config
        if decoder_class is None:
            decoder_class = language_model_class(config.text_config.model_type).decoder_class
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.model = self.nested(decoder_class, make, config.text_config)
        self.lm_head = None if config.tie_word_embeddings else Embedding(make, vocab, embed)

    @property
    def other_media_ids(self) -> dict[int, str]:
        config = self.config
        return {
            config.extra.get(f"{medium}_token_id", default): medium
            for medium, default in config.other_media.items()
        }

    @property
    def preprocessor_config(self) -> Mapping[str, Json]:
        """How images are scaled and cut. Assign a new dict to change it."""
        return image_entries(self.side_files) or {}

    @preprocessor_config.setter
    def preprocessor_config(self, entries: Mapping[str, Json]) -> None:
        if not isinstance(entries, Mapping):
            raise JaxModelsError("preprocessor_config takes a dict, as that file holds one.")
        files = self.settings_class.in_files(self.side_files, entries, self.config)
        settings = self.settings_class.of(files, self.config)  # refuses a mistake where it is made
        if self.preprocessor_config:  # otherwise these stand for a file, which may have idle keys
            settings.require_effect(self.preprocessor_config, entries)
        self.side_files = files


def require_tokens(
    tokenizer: "PreTrainedTokenizerBase | None", ids: Mapping[str, int | None]
) -> "PreTrainedTokenizerBase":
    """`tokenizer`, if it has these added tokens, each with the id that is given for it, if any."""
    if tokenizer is None:
        raise JaxModelsError("This model puts text around each image, so it needs a tokenizer.")
    known = tokenizer.get_added_vocab()
    for token, id in ids.items():
        if token not in known or id not in (None, known[token]):
            with_id = "" if id is None else f" with the id {id}"
            raise JaxModelsError(
                f"The tokenizer must have the token {token}{with_id}. Use the model's own."
            )
    return tokenizer
