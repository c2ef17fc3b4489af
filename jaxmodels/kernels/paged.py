"""How an engine stores keys and values: in pages (Kwon et al., 2023), and perhaps in eight bits.

A device has one pool of slots for all its rows, and a row's table says which pages of the pool hold
its tokens. `attention.paged` reads them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int8

from jaxmodels.pytrees import tuple_pytree

BFLOAT16_BITS = jnp.dtype("uint16")  # a pool of this dtype holds the bits of bfloat16 numbers


@tuple_pytree()
class Int8Heads(NamedTuple):
    """Keys or values in eight bits, with a scale for each head of each token."""

    codes: Int8[Array, "... head_dim"]
    scales: Float[Array, "... 1"]

    @classmethod
    def of(cls, heads: jax.Array) -> "Int8Heads":
        scales = jnp.abs(heads).max(axis=-1, keepdims=True).astype(jnp.float32) / 127
        codes = jnp.round(heads / jnp.where(scales == 0, 1, scales))
        return cls(codes.astype(jnp.int8), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


@tuple_pytree(static=1)
class PageTable(NamedTuple):
    """Each row's pages, in order. Entries that a row doesn't need name another of its pages."""

    pages: Int[Array, "batch 1 width"]  # all of a row's tokens share them
    page_size: int

    @property
    def width(self) -> int:
        return self.pages.shape[-1]

    def locate(self, slots: Int[Array, "batch seq"]) -> Int[Array, "batch seq"]:
        """Where in the pool each of these slots of a row lies."""
        pages = jnp.take_along_axis(self.pages[:, 0], slots // self.page_size, 1, mode="clip")
        return pages * self.page_size + slots % self.page_size

    def pages_at(
        self, rows: Int[Array, " runs"], first: Int[Array, " runs"], count: int
    ) -> Int[Array, "runs count"]:
        """`count` pages of each of `rows`, from its `first` on. A row's last entry repeats."""
        columns = first[:, None] + jnp.arange(count)
        return jnp.asarray(self.pages).at[rows[:, None], 0, columns].get(mode="clip")
