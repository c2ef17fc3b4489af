"""How images become arrays, and those arrays tokens. A model names its `image_format`.

transformers' processors mostly give the arrays of a whole batch's images one after another. A
format deals them to the rows that mark them, so that a batch can be split over devices and into
microbatches like any other. There are two formats: `Tiles` here, and `Patches` in patches.py.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.images import ImageSource
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.image_tokens import ImageTokens
from jaxmodels.modeling.checks import as_array
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.layout import pad_to

if TYPE_CHECKING:
    from jaxmodels.modeling.vision import VisionLanguageModel

Pixels = Float[Array, "tiles 3 size size"]
Images = ImageSource | Iterable[ImageSource]
ImageInputs = Mapping[str, Any]  # a call's arguments for images, by name, before they are checked
RowArrays = dict[str, Any]  # by name. Each is (batch, ...), with its row's images and then zeros


class ImageFormat:
    """It has no state. Each method takes the model, which may be abstract where nothing runs."""

    input_names: ClassVar[tuple[str, ...]] = ()  # that a call or a batch may have

    def batch(
        self, model: Any, images_of_each_row: Sequence[Images], rows: int, *, is_packed: bool
    ) -> RowArrays:
        """For a training batch of this many `rows`, on the host. Its shapes are among a few."""
        raise NotImplementedError

    def check(self, model: Any, ids: jax.Array, inputs: ImageInputs) -> RowArrays:
        """`inputs` by row. They are what `batch` or transformers' processor has returned."""
        raise NotImplementedError

    def place(self, model: Any, ids: jax.Array, arrays: RowArrays, key: Key) -> ImageTokens:
        """Encode the images, and put their tokens where `ids` mark them. This is traced."""
        raise NotImplementedError

    def encode(self, model: Any, image: ImageSource) -> Float[np.ndarray, "tokens depth embed"]:
        """One image's features, on the host. Images of all sizes share a few programs."""
        raise NotImplementedError

    def compile(self, model: Any) -> None:
        """Compile the first program of `encode`."""
        raise NotImplementedError

    def sample(self, model: Any) -> tuple[int, dict[str, np.ndarray]]:
        """How many tokens a random image has, and its inputs as transformers takes them."""
        raise NotImplementedError


@dataclass(frozen=True)
class Tiles(ImageFormat):
    """An image is one square tile or several, and each tile a fixed number of tokens.

    The model's config has a tile's `image_size` and `tokens_per_image`.

    Attributes:
        is_flat: Whether `pixel_values` of four axes are all the batch's tiles in order. If not,
            they are one for each row.
    """

    input_names = ("pixel_values", "pixel_attention_mask")

    is_flat: bool = False

    def batch(
        self,
        model: "VisionLanguageModel",
        images_of_each_row: Sequence[Images],
        rows: int,
        *,
        is_packed: bool,
    ) -> RowArrays:
        tiles = [model.preprocess_images(images) for images in images_of_each_row]
        most_tiles = max(map(len, tiles))
        pixels = padded_rows(tiles, rows, bucket(most_tiles, 4) if is_packed else most_tiles)
        return {"pixel_values": pixels[:, 0] if most_tiles == 1 and not self.is_flat else pixels}

    def check(self, model: "VisionLanguageModel", ids: jax.Array, inputs: ImageInputs) -> RowArrays:
        pixels = _apply_pixel_mask(inputs.get("pixel_values"), inputs.get("pixel_attention_mask"))
        if getattr(pixels, "ndim", 4) == 5:
            pixels = check_tiles(model, pixels, len(ids), "images")
        elif self.is_flat:
            tiles = check_tiles(model, pixels, "images")
            require_concrete(ids, tiles)
            counts = [model.config.tokens_per_image] * len(tiles)
            dealt = [to_host(tiles[span]) for span in deal_to_rows(model, ids, counts)]
            return {"pixel_values": padded_rows(dealt, len(ids), max(map(len, dealt)))}
        else:
            pixels = check_tiles(model, pixels, len(ids))
        if not isinstance(ids, jax.core.Tracer):
            _require_marks_for_tiles(model, ids, pixels)
        return {"pixel_values": pixels}

    def place(
        self, model: "VisionLanguageModel", ids: jax.Array, arrays: RowArrays, key: Key
    ) -> ImageTokens:
        pixels = arrays["pixel_values"]
        tokens = _embed_rows(model, pixels.reshape(len(ids), -1, *pixels.shape[-3:]), key)
        is_marked = ids == model.config.image_token_id
        cuts_a_tile = is_marked.sum(axis=1) % model.config.tokens_per_image != 0
        return placed(is_marked, tokens[:, :, None], is_wrong=cuts_a_tile)

    def encode(
        self, model: "VisionLanguageModel", image: ImageSource
    ) -> Float[np.ndarray, "tokens depth embed"]:
        """A fixed number of tiles run at a time, so that the encoder compiles only once."""
        tiles = model.preprocess_images([image])
        batch_size = model.layout.shards("batch")
        tokens = []
        for start in range(0, len(tiles), batch_size):
            batch = tiles[start : start + batch_size]
            filled_up = np.resize(batch, (batch_size, *tiles.shape[1:]))
            tokens.extend(to_host(model.embed_images(filled_up))[: len(batch)])
        return np.concatenate(tokens)[:, None]

    def compile(self, model: "VisionLanguageModel") -> None:
        size = model.config.image_size
        model.embed_images(np.zeros((model.layout.shards("batch"), 3, size, size), np.float32))

    def sample(self, model: "VisionLanguageModel") -> tuple[int, dict[str, np.ndarray]]:
        size = model.config.image_size
        tile = np.random.default_rng(0).uniform(-1, 1, (1, 3, size, size)).astype(np.float32)
        return model.config.tokens_per_image, {"pixel_values": tile if self.is_flat else tile[None]}


# What the formats share.


def bucket(count: int, per_doubling: int) -> int:
    """`count` rounded up to one of a few sizes, since each size is compiled."""
    step = max(1, (1 << (count - 1).bit_length()) // (2 * per_doubling))
    return count + -count % step


def padded_rows(arrays: Sequence[np.ndarray], rows: int, length: int) -> np.ndarray:
    """(rows, length, ...), with each of `arrays` at the start of a row of zeros."""
    padded = np.zeros((rows, length, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in enumerate(arrays):
        padded[row, : len(array)] = array
    return padded


def count_marks(model: "VisionLanguageModel", ids: jax.Array) -> np.ndarray:
    """How many places each row has for images' tokens."""
    return (to_host(ids) == model.config.image_token_id).sum(axis=1)


def deal_to_rows(model: "VisionLanguageModel", ids: jax.Array, counts: list[int]) -> list[slice]:
    """Which of a batch's images each row has, given the number of each one's tokens."""
    marks, ends = count_marks(model, ids), np.cumsum([0, *counts])
    if marks.sum() != ends[-1] or not np.isin(marks.cumsum(), ends).all():
        raise JaxModelsError(
            f"input_ids must hold the id {model.config.image_token_id} once for each token of "
            f"each image. The images have {counts!s:.80} tokens, but the rows have "
            f"{marks.tolist()!s:.80} of those ids."
        )
    stops = np.searchsorted(ends, marks.cumsum()).tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def require_concrete(*arrays: object) -> None:
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise JaxModelsError(
            "A processor's images can't be dealt to their rows under jit, since that decides the "
            "shapes. Call model.check_batch(inputs) first, and pass in the dict that it returns."
        )


def require_normalized(name: str, pixels: jax.Array | np.ndarray) -> None:
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise JaxModelsError(
            f"{name} must be normalized floats, not {pixels.dtype}. "
            "Make them with the model's preprocess_images."
        )


def placed(
    is_marked: Bool[Array, "batch seq"],
    features: Float[Array, "batch tokens depth embed"],
    places: Int[Array, "batch tokens 4"] | None = None,
    *,
    is_wrong: Bool[Array, " batch"],
) -> ImageTokens:
    """The n-th mark in a row takes the n-th token of its images. A row that `is_wrong` is NaN."""
    index = jnp.maximum(jnp.cumsum(is_marked, axis=1) - 1, 0)
    # A row that marks more places than its images fill reads NaN here.
    features = jnp.take_along_axis(features, index[..., None, None], axis=1)
    features = jnp.where(is_wrong[:, None, None, None], jnp.nan, features)
    if places is not None:
        places = jnp.take_along_axis(places, index[..., None], axis=1, mode="clip")
        places = jnp.where(is_marked[..., None], places, 0)
    return ImageTokens(is_marked | is_wrong[:, None], features, places)


# Tiles.


def check_tiles(model: "VisionLanguageModel", pixels: object, *leading: str | int) -> jax.Array:
    size = model.config.image_size
    tiles = as_array("pixel_values", pixels, *leading, 3, size, size)
    require_normalized("pixel_values", tiles)
    return tiles


@jax.jit
def embed_tiles(model: "VisionLanguageModel", pixels: Pixels, key: Key) -> Hidden:
    layout = model.layout
    count = len(pixels)
    pixels = pad_to(pixels, [layout.padded(Axis("batch", count))])
    tokens = with_dropout_key(model, key).encode_images(layout.constrain(pixels, "batch"))
    return layout.trim(tokens.astype(model.dtype), count)


def _embed_rows(
    model: "VisionLanguageModel", pixels: Float[Array, "batch tiles 3 size size"], key: Key
) -> Hidden:
    """One tile of each row at a time, since the encoder's memory for all of them could be vast."""
    rows, tiles = pixels.shape[:2]
    if tiles == 1:
        return embed_tiles(model, pixels[:, 0], key)

    def embed_tile(pixels_and_key: tuple[Pixels, Key]) -> Hidden:
        return embed_tiles(model, *pixels_and_key)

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


def _require_marks_for_tiles(
    model: "VisionLanguageModel", ids: jax.Array, pixels: jax.Array
) -> None:
    """Some row must use the last tile, unless that is only zeros."""
    tiles = pixels.shape[1] if pixels.ndim == 5 else 1
    marks, per_tile = count_marks(model, ids), model.config.tokens_per_image
    used = marks.max() // per_tile
    has_spare_zeros = 0 < used < tiles and isinstance(pixels, np.ndarray)
    has_spare_zeros = has_spare_zeros and not pixels[:, used:].any()
    if (marks % per_tile).any() or not (used == tiles or has_spare_zeros):
        raise JaxModelsError(
            f"input_ids must hold the id {model.config.image_token_id} {per_tile} times for each "
            f"image or tile. Rows have up to {tiles}, but {marks.tolist()!s:.80} of those ids."
        )
