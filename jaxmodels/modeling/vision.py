"""The one route by which images enter a language model: as tokens, in places that ids mark.

An image becomes one square tile or several, and each tile a fixed number of tokens.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.images import ImageSource, image_size
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.cache import Cache
from jaxmodels.modeling.base import require_weights
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.checks import as_array, check_dropout_key, check_ids
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch, NextToken, Task
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.layout import pad_to
from jaxmodels.text.tokenizing import opening_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Pixels = Float[Array, "tiles 3 size size"]
Images = ImageSource | Iterable[ImageSource]

CAPTION_REQUEST = "Describe this image."


class ImageSizes(Protocol):
    """What an image model's config has beside its language model's sizes."""

    @property
    def image_size(self) -> int: ...  # the side of a tile

    @property
    def tokens_per_image(self) -> int: ...  # of a tile

    @property
    def image_token_id(self) -> int: ...


class Captioning(NextToken):
    row_formats: ClassVar[tuple[str, ...]] = ("caption",)

    def tokens(self, model: "VisionLanguageModel", batch: Batch, key: Key) -> dict[str, jax.Array]:
        if "pixel_values" not in batch:
            return super().tokens(model, batch, key)
        embeds = model.embed_inputs(batch["input_ids"], batch["pixel_values"], dropout_key=key)
        return {"inputs_embeds": embeds}


class ImagesAndText(Captioning):
    """For a model that also learns from texts, and from chats with or without images."""

    row_formats = ("caption", *NextToken.row_formats)


class VisionLanguageModel(CausalLM):
    """A family implements `preprocess_images` and `encode_images`, and perhaps `image_ids`.

    Its config has `image_token_id`, and a tile's `image_size` and `tokens_per_image`.

    Attributes:
        image_placeholder: What its chat template writes for an image, which is the token
            `image_token_id`. None if its conversations hold no images.
    """

    task: ClassVar[Task] = Captioning()
    input_names: ClassVar[tuple[str, ...]] = (
        *CausalLM.input_names,
        "pixel_values",
        "pixel_attention_mask",
    )
    image_placeholder: ClassVar[str | None] = None

    def preprocess_images(self, images: Images) -> np.ndarray:
        """The tiles of some paths, Pillow images or arrays, in order: (tiles, 3, size, size)."""
        raise NotImplementedError

    def image_ids(
        self, size: tuple[int, int], tokenizer: "PreTrainedTokenizerBase | None"
    ) -> list[int]:
        """What stands in `input_ids` for an image of this width and height.

        That is `config.image_token_id` for each token of each tile, and any markers around them.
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
    ) -> Output:
        """Compute logits as `jm.CausalLM` does. `pixel_values` go through `embed_inputs` first.

        A `pixel_attention_mask` from transformers' processor must leave out only unused tiles.
        As in transformers, `attentions` are the language model's.
        """
        pixel_values = _apply_pixel_mask(pixel_values, pixel_attention_mask)
        if pixel_values is not None:
            if input_ids is None or inputs_embeds is not None:
                raise JaxModelsError("pixel_values go with input_ids, not with inputs_embeds.")
            inputs_embeds = self.embed_inputs(input_ids, pixel_values, dropout_key=dropout_key)
            input_ids = None
        return super().__call__(
            input_ids,
            attention_mask,
            position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
            output_router_logits=output_router_logits,
            dropout_key=dropout_key,
        )

    def embed_images(self, pixel_values: ArrayLike, *, dropout_key: Key = None) -> Hidden:
        """The tokens of tiles from `preprocess_images`: (tiles, tokens_per_image, hidden_size)."""
        require_weights(self)
        check_dropout_key(dropout_key)
        pixels = _check_pixels(self.config, pixel_values, "images")
        return self.layout.run(_embed_images, self, pixels, dropout_key)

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
        require_weights(self)
        check_dropout_key(dropout_key)
        ids = check_ids(self.config, input_ids)
        pixels = _check_pixels_of_rows(self.config, ids, pixel_values)
        return self.layout.run(_embed_inputs, self, ids, pixels, dropout_key)

    def encode(self, image: ImageSource) -> Float[np.ndarray, "tokens embed"]:
        """The tokens of all of one image's tiles, on the host. This is how an engine gets them.

        A fixed number of tiles run at a time, so that the encoder compiles only once.
        """
        tiles = self.preprocess_images([image])
        tile_shape = tiles.shape[1:]
        batch_size = self.layout.shards("batch")
        tokens = []
        for start in range(0, len(tiles), batch_size):
            batch = tiles[start : start + batch_size]
            filled_up = np.resize(batch, (batch_size, *tile_shape))
            tokens.extend(to_host(self.embed_images(filled_up))[: len(batch)])
        return np.concatenate(tokens)

    def compile_encode(self) -> None:
        """Compile what `encode` runs, so that the first image doesn't wait for that."""
        size = self.config.image_size
        self.embed_images(np.zeros((self.layout.shards("batch"), 3, size, size), np.float32))

    def check_batch(self, batch: Batch) -> dict[str, jax.Array | None]:
        arrays = super().check_batch(batch)
        pixels = _apply_pixel_mask(batch.get("pixel_values"), batch.get("pixel_attention_mask"))
        if pixels is not None:
            ids = check_ids(self.config, batch["input_ids"])
            arrays["pixel_values"] = _check_pixels_of_rows(self.config, ids, pixels)
        return arrays


def chats_with_images(model: object) -> bool:
    return getattr(model, "image_placeholder", None) is not None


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


@jax.jit
def _embed_images(model: VisionLanguageModel, pixels: Pixels, key: Key) -> Hidden:
    layout = model.layout
    count = len(pixels)
    pixels = pad_to(pixels, [layout.padded(Axis("batch", count))])
    tokens = with_dropout_key(model, key).encode_images(layout.constrain(pixels, "batch"))
    return layout.trim(tokens.astype(model.dtype), count)


@jax.jit
def _embed_inputs(
    model: VisionLanguageModel, ids: Int[Array, "batch seq"], pixels: jax.Array, key: Key
) -> Hidden:
    """The n-th place that `ids` mark in a row takes the n-th token of that row's tiles."""
    image_tokens = _embed_rows(model, pixels.reshape(len(ids), -1, *pixels.shape[-3:]), key)
    is_marked = (ids == model.config.image_token_id)[..., None]
    marks_so_far = jnp.cumsum(is_marked, axis=1)
    # A row that marks more places than its tiles fill reads NaN here.
    placed = jnp.take_along_axis(image_tokens, jnp.maximum(marks_so_far - 1, 0), axis=1)
    embeds = jnp.where(is_marked, placed, model.model.embed_ids(ids))
    cuts_a_tile = marks_so_far[:, -1:] % model.config.tokens_per_image != 0
    return jnp.where(cuts_a_tile, jnp.nan, embeds)


def _embed_rows(
    model: VisionLanguageModel, pixels: Float[Array, "batch tiles 3 size size"], key: Key
) -> Hidden:
    """One tile of each row at a time, since the encoder's memory for all of them could be vast."""
    rows, tiles = pixels.shape[:2]
    if tiles == 1:
        return _embed_images(model, pixels[:, 0], key)

    def embed_tile(pixels_and_key: tuple[Pixels, Key]) -> Hidden:
        return _embed_images(model, *pixels_and_key)

    keys = None if key is None else jax.random.split(key, tiles)
    tokens = jax.lax.map(embed_tile, (pixels.swapaxes(0, 1), keys))
    return tokens.swapaxes(0, 1).reshape(rows, -1, tokens.shape[-1])


def _apply_pixel_mask(pixel_values: ArrayLike | None, mask: ArrayLike | None) -> ArrayLike | None:
    """Accept a mask that hides only whole tiles of zeros, which rows leave unused anyway.

    Any other is refused. Under jit, where it can't be, the tiles that it hides become NaN.
    """
    if mask is None:
        return pixel_values
    pixels = as_array("pixel_values", pixel_values, "batch", "tiles", 3, "size", "size")
    is_shown = as_array("pixel_attention_mask", mask, *pixels.shape[:2], *pixels.shape[3:]) != 0
    is_harmless = is_shown.all(axis=(2, 3)) | (pixels == 0).all(axis=(2, 3, 4))
    if isinstance(is_harmless, jax.core.Tracer):
        return jnp.where(is_harmless[..., None, None, None], pixels, jnp.nan)
    if not is_harmless.all():
        raise JaxModelsError("pixel_attention_mask may hide only whole tiles that are all zeros.")
    return pixels


def _check_pixels(config: ImageSizes, pixel_values: ArrayLike, *leading: str | int) -> jax.Array:
    size = config.image_size
    pixels = as_array("pixel_values", pixel_values, *leading, 3, size, size)
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise JaxModelsError(
            f"pixel_values must be normalized floats, not {pixels.dtype}. "
            "Make them with the model's preprocess_images."
        )
    return pixels


def _check_pixels_of_rows(config: ImageSizes, ids: jax.Array, pixel_values: ArrayLike) -> jax.Array:
    """One tile for each row or several, for which `ids` must mark the right number of places."""
    if getattr(pixel_values, "ndim", 4) == 5:
        pixels = _check_pixels(config, pixel_values, len(ids), "images")
        tiles = pixels.shape[1]
    else:
        pixels = _check_pixels(config, pixel_values, len(ids))
        tiles = 1
    if isinstance(ids, jax.core.Tracer):
        return pixels

    marks = (np.asarray(ids) == config.image_token_id).sum(axis=1)
    per_tile = config.tokens_per_image
    if (marks % per_tile).any() or marks.max() != tiles * per_tile:
        raise JaxModelsError(
            f"input_ids must hold the id {config.image_token_id} {per_tile} times for each image "
            f"or tile. Rows have up to {tiles}, but {marks.tolist()!s:.80} of those ids."
        )
    return pixels
