"""The one route by which images enter a language model: as tokens, in places that ids mark.

An image becomes one square tile or several, and each tile a fixed number of tokens.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.images import image_size
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.cache import Cache
from jaxmodels.modeling.base import require_weights
from jaxmodels.modeling.checks import as_array, check_dropout_key, check_ids
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch, NextToken, Task
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import pad_to
from jaxmodels.text.tokenizing import opening_ids

Pixels = Float[Array, "tiles 3 size size"]

CAPTION_REQUEST = "Describe this image."


class Captioning(NextToken):
    row_forms: ClassVar[tuple[str, ...]] = ("caption",)

    def tokens(self, model: Any, batch: Batch, key: Key) -> dict[str, jax.Array]:
        if "pixel_values" not in batch:
            return super().tokens(model, batch, key)
        embeds = model.embed_inputs(batch["input_ids"], batch["pixel_values"], dropout_key=key)
        return {"inputs_embeds": embeds}


class ImagesAndText(Captioning):
    """For a model that also learns from texts, and from chats with or without images."""

    row_forms = ("caption", *NextToken.row_forms)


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
        *("pixel_values", "pixel_attention_mask"),
    )
    image_placeholder: ClassVar[str | None] = None

    def preprocess_images(self, images: Any) -> np.ndarray:
        """The tiles of some paths, Pillow images or arrays, in order: (tiles, 3, size, size)."""
        raise NotImplementedError

    def image_ids(self, size: tuple[int, int], tokenizer: Any) -> list[int]:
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
        output_router_logits: bool = False,
    ) -> Output:
        """Compute logits as `jm.CausalLM` does. `pixel_values` go through `embed_inputs` first.

        A `pixel_attention_mask` from transformers' processor must leave out only unused tiles.
        """
        pixel_values = _masked(pixel_values, pixel_attention_mask)
        if pixel_values is not None:
            if input_ids is None or inputs_embeds is not None:
                raise JaxModelsError("pixel_values go with input_ids, not with inputs_embeds.")
            inputs_embeds = self.embed_inputs(input_ids, pixel_values, dropout_key=dropout_key)
        return super().__call__(
            input_ids if pixel_values is None else None,
            attention_mask,
            position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            output_hidden_states=output_hidden_states,
            output_router_logits=output_router_logits,
            dropout_key=dropout_key,
        )

    def embed_images(self, pixel_values: ArrayLike, *, dropout_key: Key = None) -> Hidden:
        """The tokens of tiles from `preprocess_images`: (tiles, tokens_per_image, hidden_size)."""
        require_weights(self)
        pixels = _check_images(self.config, pixel_values, dropout_key, "images")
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
        ids, pixels = _check_marked_ids(self.config, input_ids, pixel_values, dropout_key)
        return self.layout.run(_embed, self, ids, pixels, dropout_key)

    def check_batch(self, batch: Batch) -> dict[str, Any]:
        arrays = super().check_batch(batch)
        pixels = _masked(batch.get("pixel_values"), batch.get("pixel_attention_mask"))
        if pixels is not None:
            _, arrays["pixel_values"] = _check_marked_ids(
                self.config, batch["input_ids"], pixels, None
            )
        return arrays


def chats_with_images(model: Any) -> bool:
    return getattr(model, "image_placeholder", None) is not None


def image_message(images: Sequence[Any], text: str) -> dict[str, Any]:
    """The user's message that shows some images and then says `text`."""
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def text_start(model: VisionLanguageModel, tokenizer: Any) -> list[int]:
    """What precedes an image that opens a row: BOS, if the family writes images into a text."""
    return opening_ids(tokenizer) if chats_with_images(model) and tokenizer is not None else []


def expand_images(
    model: VisionLanguageModel, tokenizer: Any, ids: Sequence[int], images: Sequence[Any]
) -> list[list[int]]:
    """What each of `ids` becomes: itself, or for the placeholder of an image, all of its ids."""
    mark = model.config.image_token_id
    if (count := ids.count(mark)) != len(images):
        raise JaxModelsError(
            f"There are {len(images)} image(s), but the token that marks one is in {count} "
            f"place(s). A text must not spell {model.image_placeholder or 'it'}, and a chat "
            "template must write it once for each image."
        )
    sizes = (image_size(f"Image {number}", image) for number, image in enumerate(images, 1))
    return [model.image_ids(next(sizes), tokenizer) if id == mark else [id] for id in ids]


@jax.jit
def _embed_images(model: VisionLanguageModel, pixels: Pixels, key: Key) -> Hidden:
    layout, count = model.layout, len(pixels)
    pixels = layout.constrain(pad_to(pixels, [layout.padded(Axis("batch", count))]), "batch")
    return layout.trim(
        with_dropout_key(model, key).encode_images(pixels).astype(model.dtype), count
    )


@jax.jit
def _embed(
    model: VisionLanguageModel, ids: Int[Array, "batch seq"], pixels: jax.Array, key: Key
) -> Hidden:
    images = _embed_rows(model, pixels.reshape(len(ids), -1, *pixels.shape[-3:]), key)
    marked = (ids == model.config.image_token_id)[..., None]
    count = jnp.cumsum(marked, axis=1)
    placed = jnp.take_along_axis(images, jnp.maximum(count - 1, 0), axis=1)  # NaN past the end
    embeds = jnp.where(marked, placed, model.model.embed_ids(ids))
    return jnp.where(count[:, -1:] % model.config.tokens_per_image, jnp.nan, embeds)


def _embed_rows(
    model: VisionLanguageModel, pixels: Float[Array, "batch tiles 3 size size"], key: Key
) -> Hidden:
    """One tile of each row at a time, since the encoder's memory for all of them could be vast."""
    rows, tiles = pixels.shape[:2]
    if tiles == 1:
        return _embed_images(model, pixels[:, 0], key)
    keys = None if key is None else jax.random.split(key, tiles)
    tokens = jax.lax.map(lambda each: _embed_images(model, *each), (pixels.swapaxes(0, 1), keys))
    return tokens.swapaxes(0, 1).reshape(rows, -1, tokens.shape[-1])


def _masked(pixel_values: Any, mask: Any) -> Any:
    """Rows leave their last tiles unused anyway, so a mask that hides only those does nothing."""
    if mask is None:
        return pixel_values
    pixels = as_array("pixel_values", pixel_values, "batch", "tiles", 3, "size", "size")
    mask = as_array("pixel_attention_mask", mask, *pixels.shape[:2], *pixels.shape[3:]) != 0
    is_sound = mask.all(axis=(2, 3)) | (pixels == 0).all(axis=(2, 3, 4))
    if isinstance(is_sound, jax.core.Tracer):
        return jnp.where(is_sound[..., None, None, None], pixels, jnp.nan)
    if not is_sound.all():
        raise JaxModelsError("pixel_attention_mask may hide only whole tiles that are all zeros.")
    return pixels


def _check_images(config: Any, pixel_values: Any, key: Any, *leading: str | int) -> Any:
    check_dropout_key(key)
    size = config.image_size
    pixels = as_array("pixel_values", pixel_values, *leading, 3, size, size)
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise JaxModelsError(
            f"pixel_values must be normalized floats, not {pixels.dtype}. "
            "Make them with the model's preprocess_images."
        )
    return pixels


def _check_marked_ids(config: Any, input_ids: Any, pixel_values: Any, key: Any) -> tuple[Any, Any]:
    ids, several = check_ids(config, input_ids), getattr(pixel_values, "ndim", 4) == 5
    leading: list[int | str] = [len(ids), "images"] if several else [len(ids)]
    pixels = _check_images(config, pixel_values, key, *leading)
    if not isinstance(ids, jax.core.Tracer):
        marks = (np.asarray(ids) == config.image_token_id).sum(axis=1)
        images, each = pixels.shape[1] if several else 1, config.tokens_per_image
        if (marks % each).any() or marks.max() != images * each:
            raise JaxModelsError(
                f"input_ids must hold the id {config.image_token_id} {each} times for each image "
                f"or tile. Rows have up to {images}, but {marks.tolist()!s:.80} of those ids."
            )
    return ids, pixels
