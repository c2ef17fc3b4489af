"""Images of any size and shape, as in NaViT (Dehghani et al., 2023).

An image is cut into patches, and each square of neighbouring patches becomes one token. A row's
images follow one another in one sequence, where each attends only to itself. Their sizes are data
and not shapes, so that a program depends only on the length of that sequence, which is rounded up.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.images import ImageSource
from jaxmodels.kernels.attention import TokenSlots
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.image_tokens import ImageTokens, grid_places
from jaxmodels.layers.rotary import Rotation
from jaxmodels.modeling.checks import as_array
from jaxmodels.modeling.image_formats import (
    ImageFormat,
    ImageInputs,
    Images,
    RowArrays,
    bucket,
    count_marks,
    deal_to_rows,
    placed,
    require_concrete,
    require_normalized,
)
from jaxmodels.modeling.vision import VisionLanguageModel
from jaxmodels.pytrees import tuple_pytree
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.layout import pad_to

# One image: for each row and column of its tokens, that token's patches, row by row.
PatchGrid = Float[np.ndarray, "rows columns patches values"]
Features = Float[Array, "batch tokens depth embed"]

_FEWEST_TOKENS = 64  # that a program is compiled for


@tuple_pytree()
class PatchRows(NamedTuple):
    """What a vision tower reads. The patches of each token follow one another."""

    values: Float[Array, "batch patches values"]
    coordinates: Int[Array, "batch patches 2"]  # its row and column in its image
    grid_sizes: Int[Array, "batch patches 2"]  # its image's rows and columns. Zeros for padding

    @classmethod
    def of_tokens(
        cls,
        patches: Float[Array, "batch tokens patches values"],
        places: Int[Array, "batch tokens 4"],
    ) -> "PatchRows":
        side = math.isqrt(patches.shape[2])
        within_token = grid_places(side, side)[:, :2]
        coordinates = places[:, :, None, :2] * side + within_token
        grid_sizes = jnp.broadcast_to(places[:, :, None, 2:] * side, coordinates.shape)
        return cls(*(jax.lax.collapse(array, 1, 3) for array in (patches, coordinates, grid_sizes)))

    @property
    def is_real(self) -> Bool[Array, "batch patches"]:
        return self.grid_sizes[..., 0] > 0

    def context(self, rotation: Rotation) -> Context:
        """For blocks in which each patch sees its whole image, and no other."""
        is_real = self.is_real
        images = jnp.cumsum((self.coordinates == 0).all(axis=-1), axis=1, dtype=jnp.int32)
        slots = jnp.cumsum(is_real, axis=1, dtype=jnp.int32) - is_real
        tokens = TokenSlots(is_real, slots, images)
        return Context(tokens, (rotation,), is_causal=False, padding_is_last=True)


class Patches(ImageFormat):
    """By row, images are `image_patches`, (batch, tokens, patches, values), and `image_places`.

    The second is (batch, tokens, 4), as in `ImageTokens.places`.
    """

    input_names = ("image_patches", "image_places")

    def batch(
        self,
        model: "PatchLanguageModel",
        images_of_each_row: Sequence[Images],
        rows: int,
        *,
        is_packed: bool,
    ) -> RowArrays:
        grids = [[_grid_of(model, image) for image in images] for images in images_of_each_row]
        # A training step takes long to compile, so it has fewer sizes than the tower alone.
        return _by_row(model, grids, rows, sizes_per_doubling=1)

    def check(self, model: "PatchLanguageModel", ids: jax.Array, inputs: ImageInputs) -> RowArrays:
        if inputs.keys() == set(self.input_names):
            return _check_by_row(model, ids, inputs)
        if inputs.keys() != set(model.image_input_names):
            raise JaxModelsError(
                f"Images come as {' and '.join(model.image_input_names)} together, as from "
                f"preprocess_images, and not as {' and '.join(inputs)}."
            )
        require_concrete(ids, *inputs.values())
        grids = model.patch_grids({name: _on_host(value) for name, value in inputs.items()})
        spans = deal_to_rows(model, ids, [math.prod(grid.shape[:2]) for grid in grids])
        return _by_row(model, [grids[span] for span in spans], len(ids))

    def place(
        self, model: "PatchLanguageModel", ids: jax.Array, arrays: RowArrays, key: Key
    ) -> ImageTokens:
        is_marked, places = ids == model.config.image_token_id, arrays["image_places"]
        is_wrong = is_marked.sum(axis=1) != _count_tokens(places)
        return placed(is_marked, _encode_rows(model, arrays, key), places, is_wrong=is_wrong)

    def encode(
        self, model: "PatchLanguageModel", image: ImageSource
    ) -> Float[np.ndarray, "tokens depth embed"]:
        grid = _grid_of(model, image)
        features = model.layout.run(_encode_rows, model, _by_row(model, [[grid]], 1), None)
        return to_host(features)[0, : math.prod(grid.shape[:2])]

    def compile(self, model: "PatchLanguageModel") -> None:
        model.layout.run(_encode_rows, model, _by_row(model, [[]], 1), None)

    def sample(self, model: "PatchLanguageModel") -> tuple[int, dict[str, np.ndarray]]:
        image = np.random.default_rng(0).integers(0, 256, (70, 100, 3), np.uint8)
        return math.prod(model.token_grid((100, 70))), model.preprocess_images([image])


class PatchLanguageModel(VisionLanguageModel):
    """A language model that reads each image at a size and in a shape of its own.

    A family implements the members below but `token_budget`, and `preprocess_images`, which
    returns a dict as transformers' image processor does.
    """

    image_format: ClassVar[ImageFormat] = Patches()
    images_are_embeddings = False

    @property
    def patch_shape(self) -> tuple[int, int]:
        """The patches of one token, and the values of one patch."""
        raise NotImplementedError

    @property
    def token_budget(self) -> int:
        """If all its images have nearly the same number of tokens, the most that one has."""
        return 1

    def token_grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns of tokens for an image of this width and height."""
        raise NotImplementedError

    def patch_grids(self, inputs: dict[str, np.ndarray]) -> list[PatchGrid]:
        """Each image in a result of `preprocess_images`. A user's may be malformed."""
        raise NotImplementedError

    def encode_patches(self, patches: PatchRows) -> Features:
        """Run the tower, on rows that divide over the mesh. `depth` is `image_depth`."""
        raise NotImplementedError


def as_patch_grid(pixels: Float[np.ndarray, "3 height width"], patch: int, merge: int) -> PatchGrid:
    """Cut an image whose sides are whole tokens. A patch's values are (channel, row, column)."""
    _, height, width = pixels.shape
    rows, columns = height // (patch * merge), width // (patch * merge)
    cut = pixels.reshape(3, rows, merge, patch, columns, merge, patch)
    return cut.transpose(1, 4, 2, 5, 0, 3, 6).reshape(rows, columns, merge**2, -1)


def require_whole_tokens(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The rows and columns of tokens in an image that isn't scaled."""
    width, height = size
    if width % side or height % side:
        raise JaxModelsError(
            f"An image is {width:,} by {height:,} pixels, and without do_resize each side must be "
            f"a multiple of {side}."
        )
    return height // side, width // side


def _grid_of(model: PatchLanguageModel, image: ImageSource) -> PatchGrid:
    (grid,) = model.patch_grids(model.preprocess_images([image]))
    return grid


def _by_row(
    model: PatchLanguageModel,
    grids_of_each_row: Sequence[Sequence[PatchGrid]],
    rows: int,
    sizes_per_doubling: int = 2,
) -> RowArrays:
    counts = [sum(math.prod(grid.shape[:2]) for grid in grids) for grids in grids_of_each_row]
    budget = model.token_budget
    length = budget * bucket(-(-max(*counts, _FEWEST_TOKENS) // budget), sizes_per_doubling)
    patches = np.zeros((rows, length, *model.patch_shape), np.float32)
    places = np.zeros((rows, length, 4), np.int32)
    for row, grids in enumerate(grids_of_each_row):
        start = 0
        for grid in grids:
            require_normalized("pixel_values", grid)
            stop = start + math.prod(grid.shape[:2])
            patches[row, start:stop] = grid.reshape(-1, *model.patch_shape)
            places[row, start:stop] = grid_places(*grid.shape[:2])
            start = stop
    return {"image_patches": patches, "image_places": places}


def _check_by_row(model: PatchLanguageModel, ids: jax.Array, inputs: ImageInputs) -> RowArrays:
    shape = len(ids), "tokens", *model.patch_shape
    patches = as_array("image_patches", inputs["image_patches"], *shape)
    require_normalized("image_patches", patches)
    places = as_array("image_places", inputs["image_places"], *patches.shape[:2], 4, whole=True)
    if not isinstance(ids, jax.core.Tracer) and not isinstance(places, jax.core.Tracer):
        marks, tokens = count_marks(model, ids), _count_tokens(to_host(places))
        if (marks != tokens).any():
            raise JaxModelsError(
                f"The rows' images have {tokens.tolist()!s:.80} tokens, but input_ids hold the id "
                f"{model.config.image_token_id} {marks.tolist()!s:.80} times."
            )
    return {"image_patches": patches, "image_places": places}


def _count_tokens(places: Int[Array, "batch tokens 4"]) -> Int[Array, " batch"]:
    return (places[..., 2] > 0).sum(axis=1)


def _on_host(value: object) -> np.ndarray:
    return to_host(value) if isinstance(value, jax.Array) else np.asarray(value)


@jax.jit
def _encode_rows(model: PatchLanguageModel, arrays: RowArrays, key: Key) -> Features:
    layout = model.layout
    count = len(arrays["image_places"])

    def over_the_mesh(array: jax.Array) -> jax.Array:
        return layout.constrain(pad_to(array, [layout.padded(Axis("batch", count))]), "batch")

    values = over_the_mesh(arrays["image_patches"]).astype(model.dtype)
    patches = PatchRows.of_tokens(values, over_the_mesh(arrays["image_places"]))
    features = with_dropout_key(model, key).encode_patches(patches)
    return layout.trim(features.astype(model.dtype), count)
