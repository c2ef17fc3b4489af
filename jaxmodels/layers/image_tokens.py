"""What images bring to a decoder's call, and where they put its tokens.

A rotary embedding with `sections` gives each token three positions: a time, a row and a column
(Wang et al., 2024). In a text all three count tokens. An image's tokens share one time, and count
their rows and columns from it. The text after it goes on from the largest of those, so each image
*shifts* all that follows it back: it takes up as many positions as its longer side has tokens.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmodels.pytrees import tuple_pytree

Count = TypeVar("Count", int, jax.Array)


@tuple_pytree(static=1)
class ImageTokens(NamedTuple):
    """The images among a call's tokens.

    Attributes:
        mask: Which tokens are an image's.
        features: The first of each token's replaces its embedding. Any others are the
            `context.layer_input` of the first blocks, one for each.
        places: Each token's row and column, and its image's rows and columns. Zeros in a text.
        ahead: As in `TokenSlots`. Only an engine gives it, since there an image takes several rows.
        is_bidirectional: Whether each run of `mask` sees itself both ways.
    """

    mask: Bool[Array, "batch seq"]
    features: Float[Array, "batch seq depth embed"]
    places: Int[Array, "batch seq 4"] | None = None
    ahead: Int[Array, "batch seq"] | None = None
    is_bidirectional: bool = False

    def in_place_of(
        self, embeds: Float[Array, "batch seq embed"]
    ) -> Float[Array, "batch seq embed"]:
        return jnp.where(self.mask[..., None], self.features[:, :, 0].astype(embeds.dtype), embeds)

    @property
    def layer_inputs(self) -> Float[Array, "batch seq depth embed"] | None:
        """They end with zeros, which all the later blocks get. None if no block has any."""
        if self.features.shape[2] == 1:
            return None
        inputs = jnp.where(self.mask[..., None, None], self.features[:, :, 1:], 0)
        return jnp.pad(inputs, [(0, 0), (0, 0), (0, 1), (0, 0)])


class GridPositions(NamedTuple):
    """How far each token's positions are from the number of tokens before it."""

    offsets: Int[Array, "batch seq 3"]  # of its time, row and column
    shifts: Int[Array, "batch seq"]  # of the text that would follow it

    @classmethod
    def of(
        cls,
        places: Int[Array, "batch seq 4"],
        first_shift: Int[Array, " batch"] | None,
        documents: Int[Array, "batch seq"] | None,
    ) -> "GridPositions":
        """For tokens after a `first_shift`. They may begin or end within an image."""
        row, column, rows, columns = jnp.unstack(places, axis=-1)
        index = row * columns + column  # of a token within its image, and 0 in a text
        # An image's last token makes its whole shift, which moves only the tokens after it.
        own_shift = jnp.where(index == rows * columns - 1, shift_after(rows, columns), 0)
        before = jnp.cumsum(own_shift, axis=1) - own_shift
        if documents is not None:
            starts = jnp.diff(documents, axis=1, prepend=documents[:, :1]) != 0
            # Shifts only fall, so the least so far is that at the start of this document.
            before -= jax.lax.cummin(jnp.where(starts, before, 0), axis=1)
        if first_shift is not None:
            before += first_shift[:, None]
        # Going back by `index` reaches the position of the image's first token. From there the
        # time stands still, and the row and the column count on. A text is moved only by `before`.
        within = jnp.stack([jnp.zeros_like(row), row, column], axis=-1)
        return cls((before - index)[..., None] + within, before + own_shift)


def shift_after(rows: Count, columns: Count) -> Count:
    """How far an image of this many tokens moves the positions that follow it. It isn't above 0."""
    longer_side = (rows + columns + abs(rows - columns)) // 2
    return longer_side - rows * columns


def grid_places(rows: int, columns: int) -> Int[np.ndarray, "tokens 4"]:
    """`ImageTokens.places` for one image."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    return np.stack(np.broadcast_arrays(row, column, rows, columns), axis=-1).astype(np.int32)
