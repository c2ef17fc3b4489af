"""Checking images, and the places that `input_ids` marks for them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.models.checks import as_array, check_dropout_key, check_ids
from jaxmodels.models.magma.config import MagmaConfig


def check_images(config: MagmaConfig, pixel_values: Any, key: Any, *leading: str | int) -> Any:
    check_dropout_key(key)
    size = config.image_size
    pixels = as_array("pixel_values", pixel_values, *leading, 3, size, size)
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise JaxModelsError(
            f"pixel_values must be normalized floats, not {pixels.dtype}. "
            f"Make them with jm.load_images(images, {size})."
        )
    return pixels


def check_marked_ids(
    config: MagmaConfig, input_ids: Any, pixel_values: Any, key: Any
) -> tuple[Any, Any]:
    ids, several = check_ids(config, input_ids), getattr(pixel_values, "ndim", 4) == 5
    pixels = check_images(config, pixel_values, key, len(ids), *["images"] * several)
    if not isinstance(ids, jax.core.Tracer):
        marks = (np.asarray(ids) == config.image_token_id).sum(axis=1)
        images, each = pixels.shape[1] if several else 1, config.tokens_per_image
        if (marks % each).any() or marks.max() != images * each:
            raise JaxModelsError(
                f"input_ids must hold the id {config.image_token_id} {each} times for each image. "
                f"Rows have up to {images} image(s), but {marks.tolist()!s:.80} of those ids."
            )
    return ids, pixels
