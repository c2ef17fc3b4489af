"""Looking rows up in an embedding matrix. Each device looks in its own shard of it.

This is spelt out because, for a single id, XLA's GPU partitioner would gather the matrix.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.fsdp import Shards
from jaxmodels.sharding.layout import FSDP, Layout, Name, pad_to
from jaxmodels.sharding.tokens import sequence_name, sum_into_stream


class _Table(NamedTuple):
    """An embedding matrix, plain or quantized, as it goes into `on_each_device`."""

    arrays: Sequence[jax.Array]
    axes: Sequence[tuple[Name, ...]]  # of each array
    take: Callable[..., jax.Array]  # from ids and the arrays to those ids' rows

    @classmethod
    def of(cls, weight: nnx.Param, layout: Layout) -> "_Table":
        value = weight.get_value()
        if isinstance(value, Quantized):
            return cls(value.arrays, value.array_axes, partial(_take_quantized, value))
        shards = Shards.of(weight, layout)
        return cls([shards.array], [shards.names], _take)


def look_up(
    weight: nnx.Param, ids: Int[Array, "batch seq"], layout: Layout, dtype: DTypeLike
) -> Float[Array, "batch seq embed"]:
    """One all-reduce joins the shards. What an id outside the matrix gives is up to the caller."""
    table = _Table.of(weight, layout)
    width = weight.declaration.axes[1].size
    if all(layout.shards(name) == 1 for name in table.axes[0]):
        return table.take(ids, *table.arrays)[..., :width].astype(dtype)

    vocab = weight.axes[0]
    rows_per_shard = weight.shape[0] // layout.shards(vocab)

    def from_local_rows(ids: jax.Array, first_id: jax.Array, *arrays: jax.Array) -> jax.Array:
        local_ids = ids - first_id
        # Cast before the sum, whose bytes a wider type would double.
        rows = table.take(local_ids, *arrays).astype(dtype)
        is_here = (local_ids >= 0) & (local_ids < rows_per_shard)
        return jnp.where(is_here[..., None], rows, 0)[None]

    def from_local_columns(ids: jax.Array, first_id: jax.Array, *arrays: jax.Array) -> jax.Array:
        """Under FSDP, look up every device's ids and trade the results. The matrix stays put."""
        all_ids = jax.lax.all_gather(ids, layout.fsdp_axes, tiled=True)
        columns = from_local_rows(all_ids, first_id, *arrays)
        return jax.lax.all_to_all(columns, layout.fsdp_axes, 1, columns.ndim - 1, tiled=True)

    tokens = ("batch", sequence_name(layout, ids.shape[1]))
    run = layout.on_each_device(
        from_local_columns if FSDP in table.axes[0] else from_local_rows,
        [tokens, (vocab,), *table.axes],
        (vocab, *tokens),
    )
    padded_ids = pad_to(ids, [layout.padded(Axis("batch", len(ids)))])
    first_ids = jnp.arange(0, weight.shape[0], rows_per_shard)
    sums = run(padded_ids, first_ids, *table.arrays)[:, : len(ids), ..., :width]
    return sum_into_stream(layout, sums, layout.mesh_axes(vocab))


def _take(ids: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.take(matrix, ids, axis=0, mode="clip")


def _take_quantized(like: Quantized, ids: jax.Array, *arrays: jax.Array) -> jax.Array:
    """Under FSDP, devices trade the codes that they have of one another's ids."""
    fsdp_axes = like.fsdp_axes
    wanted = ids.ravel()
    if fsdp_axes:
        wanted = jax.lax.all_gather(wanted, fsdp_axes, tiled=True)
    taken = like.holding(arrays).map(lambda x: jnp.take(x, wanted, axis=1, mode="clip"))
    if fsdp_axes:
        taken = taken.map(lambda x: jax.lax.all_to_all(x, fsdp_axes, 1, 0, tiled=True)).trimmed()
    return taken.decode(jnp.float32).T.reshape(*ids.shape, -1)
