"""The one route by which images enter a language model: as tokens, in places that ids mark.

The model's `image_format` makes arrays of images, and has its tower turn those into `ImageTokens`.
The decoder takes those beside the ids, in a call, in the loss and in an engine alike.

A family describes the text around an image in four parts:

- `image_placeholder` is the one token that its chat template writes for the image.
- `image_ids` take that token's place: the image's own tokens, with any markers among them.
- `image_margins` are texts that transformers' processor adds on both sides. They are tokenized
  together with a chat, since a token may span a margin and its neighbour.
- `image_frame` has the ids that the template itself writes around the placeholder. A prompt
  without a template gets them from here.

So an image is: margin, frame, `image_ids`, frame, margin. For one of two tokens:

    Gemma 3   template    <start_of_image>
              margins     two newlines on each side
              image_ids   <start_of_image><image_soft_token><image_soft_token><end_of_image>
    Qwen      template    <|vision_start|><|image_pad|><|vision_end|>
              frame       <|vision_start|> and <|vision_end|>
              image_ids   <|image_pad|><|image_pad|>

Until `expand_images` has run, one `config.image_token_id` stands for each image's `image_ids`.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from jaxmodels.errors import JaxModelsError, JsonObject, unknown
from jaxmodels.images import ImageSource, image_size
from jaxmodels.layers.dropout import Key
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.image_tokens import ImageTokens
from jaxmodels.layers.state.cache import Cache
from jaxmodels.modeling.base import Model, require_weights
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.checks import as_array, check_dropout_key, check_ids
from jaxmodels.modeling.image_formats import (
    ImageFormat,
    ImageInputs,
    Images,
    Pixels,
    RowArrays,
    Tiles,
    check_tiles,
    embed_tiles,
)
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch, NextToken, Task
from jaxmodels.sharding.hosts import to_host
from jaxmodels.text.conversation import Conversation, ImageTexts
from jaxmodels.text.tokenizing import opening_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CAPTION_REQUEST = "Describe this image."


class Captioning(NextToken):
    row_formats: ClassVar[tuple[str, ...]] = ("caption",)

    def tokens(self, model: "VisionLanguageModel", batch: Batch, key: Key) -> dict[str, Any]:
        return super().tokens(model, batch, key) | _encoded(model, batch["input_ids"], batch, key)


class ImagesAndText(Captioning):
    """For a model that also learns from texts, and from chats with or without images."""

    row_formats = ("caption", *NextToken.row_formats)


class VisionLanguageModel(CausalLM):
    """A family implements `preprocess_images` and `encode_images`, and perhaps `image_ids`.

    Its config has `image_token_id`, and a tile's `image_size` and `tokens_per_image`. For images of
    any shape in place of tiles, it subclasses `PatchLanguageModel`.

    Attributes:
        image_placeholder: What its chat template writes for an image. That is the token
            `image_token_id`, unless it has `image_margins`. None if its chats hold no images.
        image_input_names: What transformers' processor returns for images, if the format doesn't
            take that as it is.
        token_types_name: What that processor calls its array with a 1 for each token of an image.
        images_are_embeddings: Whether the decoder needs nothing of an image but its embeddings.
    """

    task: ClassVar[Task] = Captioning()
    image_format: ClassVar[ImageFormat] = Tiles()
    image_placeholder: ClassVar[str | None] = None
    image_input_names: ClassVar[tuple[str, ...]] = ()
    token_types_name: ClassVar[str | None] = None
    images_are_embeddings: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = vars(cls).get("input_names", CausalLM.input_names)
        names = [*own, *cls.image_input_names, *cls.image_format.input_names, cls.token_types_name]
        cls.input_names = tuple(name for name in dict.fromkeys(names) if name is not None)

    @property
    def image_depth(self) -> int:
        """How many vectors an image's token has: its embedding, and inputs of the first blocks."""
        return 1

    @property
    def image_frame(self) -> tuple[list[int], list[int]]:
        """The ids before and after an image that a chat template writes, for plain prompts."""
        return [], []

    @property
    def placeholder_ids(self) -> set[int]:
        """The ids that stand for an image, and that a text beside one therefore must not hold."""
        return {self.config.image_token_id}

    @property
    def other_media_ids(self) -> dict[int, str]:
        """The placeholders of what isn't supported, each with "video" or "audio"."""
        return {}

    @property
    def bidirectional_span(self) -> int:
        """If each run of an image's tokens sees itself both ways, the longest run. Otherwise 0."""
        return 0

    def image_margins(self, image: ImageSource) -> tuple[str, str]:
        """The texts that transformers' processor puts before and after this image's `image_ids`."""
        return "", ""

    def preprocess_images(self, images: Images) -> Any:
        """The tiles of some paths, Pillow images or arrays, in order: (tiles, 3, size, size).

        A model that has no tiles returns a dict of its call's arguments for those images.
        """
        raise NotImplementedError

    def image_ids(
        self, size: tuple[int, int], tokenizer: "PreTrainedTokenizerBase | None"
    ) -> list[int]:
        """What stands in `input_ids` for an image of this width and height.

        That is `config.image_token_id` for each of its tokens, and any markers around them.
        """
        return [self.config.image_token_id] * self.config.tokens_per_image

    def encode_images(self, pixels: Pixels) -> Hidden:
        """The computation behind `embed_images`, on checked pixels that divide over the mesh."""
        raise NotImplementedError

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        pixel_values: ArrayLike | None = None,
        pixel_attention_mask: ArrayLike | None = None,
        dropout_key: Key = None,
        inputs_embeds: ArrayLike | None = None,
        cache: Cache | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        output_router_logits: bool = False,
        **image_inputs: ArrayLike | None,
    ) -> Output:
        """Compute logits as `jm.CausalLM` does, from all that transformers' processor returns.

        A `pixel_attention_mask` must leave out only unused tiles. `position_ids` count tokens, even
        for a model that gives an image's tokens rows and columns. As in transformers, `attentions`
        are the language model's. Under jit, a row whose ids don't fit its images gives NaN.
        """
        image_inputs |= {"pixel_values": pixel_values, "pixel_attention_mask": pixel_attention_mask}
        images = images_for_decoder(self, input_ids, inputs_embeds, image_inputs, dropout_key)
        return self._with_logits(
            dropout_key,
            input_ids,
            attention_mask,
            position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
            output_router_logits=output_router_logits,
            **images,
        )

    def embed_images(self, pixel_values: ArrayLike, *, dropout_key: Key = None) -> Hidden:
        """The tokens of tiles from `preprocess_images`: (tiles, tokens_per_image, hidden_size)."""
        require_weights(self)
        check_dropout_key(dropout_key)
        if not isinstance(self.image_format, Tiles):
            raise JaxModelsError(f"A {type(self).__name__} has no tiles to embed. Call it whole.")
        pixels = check_tiles(self, pixel_values, "images")
        return self.layout.run(embed_tiles, self, pixels, dropout_key)

    def embed_inputs(
        self, input_ids: ArrayLike, pixel_values: ArrayLike, *, dropout_key: Key = None
    ) -> Hidden:
        """The embeddings of words and images together, for `inputs_embeds`.

        Args:
            input_ids: (batch, seq), with `config.image_token_id` at `config.tokens_per_image`
                places for each tile. Under jit, a row with a wrong number of them gives NaN.
            pixel_values: (batch, 3, size, size), or (batch, tiles, 3, size, size). Each row
                takes its own in order, and may leave the last ones unused.
            dropout_key: A JAX random key turns on the dropout of the image encoder.
        """
        if not self.images_are_embeddings:
            raise JaxModelsError(
                f"A {type(self).__name__} needs more of an image than inputs_embeds can hold. "
                "Pass the images' arrays beside input_ids, to its call or to jm.prefill."
            )
        ids = check_ids(self.config, input_ids)
        require_weights(self)
        check_dropout_key(dropout_key)
        arrays = self.image_format.check(self, ids, {"pixel_values": pixel_values})
        images = self.layout.run(_place, self, ids, arrays, dropout_key)
        return self.layout.run(_embed_inputs, self, ids, images)

    def check_batch(self, batch: Batch) -> dict[str, jax.Array | None]:
        """The inputs as checked arrays that each have the batch's rows, or as None."""
        arrays = super().check_batch(batch)
        replaced = [name for name in batch if name in self.input_names and name not in arrays]
        ids = check_ids(self.config, batch["input_ids"])
        return arrays | dict.fromkeys(replaced) | _check_images(self, ids, batch)


def images_for_decoder(
    model: CausalLM,
    input_ids: ArrayLike | None,
    inputs_embeds: ArrayLike | None,
    image_inputs: ImageInputs,
    key: Key = None,
) -> dict[str, Any]:
    """The decoder's argument `images`, from a call's further ones. Empty if they hold none."""
    given = {name: value for name, value in image_inputs.items() if value is not None}
    if not given:
        return {}
    known = [name for name in model.input_names if name not in CausalLM.input_names]
    for name in given:
        if "video" in name:
            raise JaxModelsError(
                f"Video isn't supported, so leave out {name}. Pass frames as images."
            )
        if not isinstance(model, VisionLanguageModel):
            raise JaxModelsError(f"There is no argument {name} for a model that takes no images.")
        if name not in known:
            raise JaxModelsError(unknown("the argument", name, known))
    assert isinstance(model, VisionLanguageModel)
    if input_ids is None or inputs_embeds is not None:
        raise JaxModelsError(f"{' and '.join(given)} go with input_ids, not with inputs_embeds.")
    return _encoded(model, check_ids(model.config, input_ids), given, key)


def chats_with_images(model: object) -> bool:
    return getattr(model, "image_placeholder", None) is not None


def longest_bidirectional_span(model: CausalLM) -> int:
    """The most tokens that must be computed together, since they see each other. Usually 0."""
    return model.bidirectional_span if isinstance(model, VisionLanguageModel) else 0


def image_message(images: Sequence[ImageSource], text: str) -> JsonObject:
    """The user's message that shows some images and then says `text`."""
    shown = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*shown, {"type": "text", "text": text}]}


def text_start(
    model: VisionLanguageModel, tokenizer: "PreTrainedTokenizerBase | None"
) -> list[int]:
    """What precedes an image that opens a row: BOS, if the family writes images into a text."""
    if tokenizer is None or not chats_with_images(model):
        return []
    return opening_ids(tokenizer)


def with_image_margins(
    model: Model, tokenizer: "PreTrainedTokenizerBase", conversation: Conversation
) -> Conversation:
    """A conversation that is rendered with its images' margins, if they have any.

    Those go into the text, since a token may span a margin and its neighbour.
    """
    if not isinstance(model, VisionLanguageModel) or model.image_placeholder is None:
        return conversation
    margins = [model.image_margins(image) for image in conversation.images]
    if not any(map(any, margins)):
        return conversation
    token = tokenizer.convert_ids_to_tokens(model.config.image_token_id)
    texts = tuple(f"{before}{token}{after}" for before, after in margins)
    return conversation._replace(image_texts=ImageTexts(model.image_placeholder, texts))


def ids_around_image(
    model: VisionLanguageModel, tokenizer: "PreTrainedTokenizerBase | None", image: ImageSource
) -> tuple[list[int], list[int]]:
    """What precedes and follows its `image_ids` in a text that no chat template has written."""
    before, after = model.image_frame
    if tokenizer is None:  # a model that has margins refuses that in `image_ids`
        return before, after
    left, right = model.image_margins(image)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    return [*encode(left), *before], [*after, *encode(right)]


def expand_images(
    model: VisionLanguageModel,
    tokenizer: "PreTrainedTokenizerBase | None",
    ids: Sequence[int],
    images: Sequence[ImageSource],
) -> list[list[int]]:
    """What each of `ids` becomes: itself, or for the placeholder of an image, all of its ids."""
    placeholder = model.config.image_token_id
    count = ids.count(placeholder)
    if count != len(images):
        raise JaxModelsError(
            f"There are {len(images)} image(s), but the token that marks one is in {count} "
            f"place(s). A text must not spell {model.image_placeholder or 'it'}, and a chat "
            "template must write it once for each image."
        )
    sizes = (image_size(f"Image {number}", image) for number, image in enumerate(images, 1))
    return [model.image_ids(next(sizes), tokenizer) if id == placeholder else [id] for id in ids]


def _encoded(
    model: VisionLanguageModel, ids: jax.Array, inputs: ImageInputs, key: Key
) -> dict[str, Any]:
    arrays = _check_images(model, ids, inputs)
    if not arrays:
        return {}
    require_weights(model)
    check_dropout_key(key)
    return {"images": model.layout.run(_place, model, ids, arrays, key)}


def _check_images(model: VisionLanguageModel, ids: jax.Array, inputs: ImageInputs) -> RowArrays:
    """The images among `inputs` by row, or nothing if there are none."""
    name = model.token_types_name
    if name is not None and inputs.get(name) is not None:
        _require_types_of_ids(model, ids, as_array(name, inputs[name], *ids.shape))
    names = *model.image_input_names, *model.image_format.input_names
    images = {key: inputs[key] for key in names if inputs.get(key) is not None}
    return model.image_format.check(model, ids, images) if images else {}


def _require_types_of_ids(model: VisionLanguageModel, ids: jax.Array, types: jax.Array) -> None:
    """They aren't used, since the ids say the same."""
    if isinstance(ids, jax.core.Tracer) or isinstance(types, jax.core.Tracer):
        return
    if not np.array_equal(to_host(types), to_host(ids) == model.config.image_token_id):
        raise JaxModelsError(
            f"{model.token_types_name} must be 1 at the id {model.config.image_token_id}, and 0 "
            "elsewhere. Other types, such as those of video and audio, aren't supported."
        )


@jax.jit
def _place(
    model: VisionLanguageModel, ids: Int[Array, "batch seq"], arrays: RowArrays, key: Key
) -> ImageTokens:
    images = model.image_format.place(model, ids, arrays, key)
    return images._replace(is_bidirectional=model.bidirectional_span > 0)


@jax.jit
def _embed_inputs(
    model: VisionLanguageModel, ids: Int[Array, "batch seq"], images: ImageTokens
) -> Hidden:
    return images.in_place_of(model.model.embed_ids(ids))
