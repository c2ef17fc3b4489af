"""A relative position bias (Raffel et al., 2020): a learned score for each head and distance."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.layers.context import DistanceBias, ScoreBias
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

Axis.define("relative_position")


class RelativeBias(nnx.Module):
    """One table for all the layers of a stack. It is split as the heads are.

    Near tokens get a bucket each, and the farther buckets widen geometrically up to `farthest`.
    If it `is_causal`, all the buckets are for earlier tokens. Otherwise each direction has half.
    The table may have more `rows` than buckets.
    """

    def __init__(
        self,
        make: Builder,
        heads: int,
        buckets: int,
        farthest: int,
        *,
        is_causal: bool,
        rows: int | None = None,
    ) -> None:
        table_rows = Axis("relative_position", rows or buckets)
        self.weight = make.normal([table_rows], [Axis("kv_heads", heads)])
        self.buckets = buckets
        self.farthest = farthest
        self.is_causal = is_causal
        self.layout = make.layout

    def __call__(self, query_slots: Int[Array, "#batch seq"], keys: int) -> ScoreBias:
        """For queries in these slots, and keys in those from 0 on."""
        by_offset = self._scores(np.arange(-self.farthest, self.farthest + 1))
        offsets = jnp.arange(keys) - query_slots[..., None]
        bias = by_offset[:, offsets.clip(-self.farthest, self.farthest) + self.farthest]
        rows = "batch" if len(query_slots) > 1 else None
        return self.layout.constrain(bias.swapaxes(0, 1), rows, "kv_heads")

    def among(self, seq: int) -> ScoreBias:
        """For a row's own tokens. As in transformers, any padding counts in the distances."""
        return self(jnp.arange(seq)[None], seq)

    def by_distance(self) -> DistanceBias:
        """The short form of a causal one, which attention over pages takes."""
        return self._scores(-np.arange(self.farthest + 1))[None, None]

    def _scores(self, offsets: np.ndarray) -> Float[Array, "heads offsets"]:
        """For keys this far after their queries."""
        if self.is_causal:
            buckets = _bucket(np.maximum(-offsets, 0), self.buckets, self.farthest)
        else:
            half = self.buckets // 2
            buckets = _bucket(np.abs(offsets), half, self.farthest) + half * (offsets > 0)
        return self.weight[...].astype(jnp.float32)[buckets].T


def _bucket(distance: np.ndarray, count: int, farthest: int) -> np.ndarray:
    exact = count // 2  # how many of the buckets hold a single distance
    # In float32, since the rounding decides for a distance at the edge of two buckets.
    log_ratio = np.log(np.maximum(distance, exact) / exact).astype(np.float32)
    far_bucket = exact + (log_ratio / math.log(farthest / exact) * (count - exact)).astype(int)
    return np.where(distance < exact, distance, np.minimum(far_bucket, count - 1))
