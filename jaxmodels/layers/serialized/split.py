"""`jm.SplitProjection` and `jm.SerializedEmbedding`: a weight as separate sub-layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmodels.errors import JaxModelsError, is_int
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.serialized import layer_types
from jaxmodels.layers.serialized.chunking import Chunking, Span
from jaxmodels.layers.serialized.layer_types import Layer, Value
from jaxmodels.layers.serialized.placement import Pieces, Placement
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout, with_auto_axes


class Split(nnx.Module):
    """A layer cut along its outputs, into smaller layers of its own kind."""

    pieces_name: ClassVar[str]

    def __init__(self, layer: Layer, factor: int) -> None:
        self.cut = layer_types.cut_along(layer, layer_types.weight_outputs(layer), factor)
        self.layout = layer_types.layout_of(layer)
        self.placement: Placement | None = None
        pieces = [_piece_of(layer, self.cut, span) for span in self.cut.spans]
        setattr(self, self.pieces_name, nnx.List(pieces))

    @property
    def pieces(self) -> list[Layer]:
        """The sub-layers, in order."""
        return list(getattr(self, self.pieces_name))

    def to_model(self) -> Layer:
        """The kind of layer that this came from, in one piece, with the current weights."""
        pieces = self.pieces
        if self.placement is not None:
            pieces = [_moved(piece, self.placement.home, self.layout) for piece in pieces]
        return _joined(pieces, self.cut)

    def parallelize(
        self, splits_per_device: Sequence[int], *, devices: Sequence[jax.Device] | None = None
    ) -> Self:
        """Move the pieces to devices, and return this layer. It then can't be called under jit.

        Args:
            splits_per_device: How many pieces each device gets, in order, such as [3, 1].
            devices: By default, `jax.local_devices()`. Results arrive on the first.
        """
        placement = Placement.of(splits_per_device, self.cut.factor, devices)
        places = zip(self.pieces, placement.devices, strict=True)
        moved = [_moved(piece, device, Layout()) for piece, device in places]
        setattr(self, self.pieces_name, nnx.List(moved))
        self.placement = placement
        return self

    def _run(
        self,
        compute: Callable[[Pieces, jax.Array], list[jax.Array]],
        combine: Callable[[list[jax.Array]], jax.Array],
        x: jax.Array,
    ) -> jax.Array:
        """`compute` gives results for some of the pieces, and `combine` joins those of all."""
        pieces = dict(enumerate(self.pieces))
        if self.placement is not None:
            return self.placement.run(compute, combine, pieces, x)
        return with_auto_axes(lambda pieces, x: combine(compute(pieces, x)), pieces, x)

    def _project(self, x: jax.Array) -> jax.Array:
        x, leading = layer_types.as_sequences(self.pieces[0], x)
        y = self._run(_project_with, partial(self.cut.join, axis=2), x)
        return y.reshape(*leading, *y.shape[2:])


class SplitProjection(Split):
    """A linear layer as `split_linears`, each of which computes some of the outputs."""

    pieces_name = "split_linears"

    @classmethod
    def from_model(cls, linear: Layer, factor: int) -> Self:
        """Cut an `nnx.Linear`, or a linear layer or output head of one of our models."""
        layer_types.require_type(linear, layer_types.LINEARS)
        return cls(linear, factor)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._project(x)


class SerializedEmbedding(Split):
    """An embedding matrix as `split_embeddings`, each of which holds some of the rows.

    The piece that holds the `padding_idx` has it as an index of its own, and the others have None.
    """

    pieces_name = "split_embeddings"

    def __init__(self, embedding: Layer, factor: int, padding_idx: int | None) -> None:
        super().__init__(embedding, factor)
        rows = self.cut.size
        if not (padding_idx is None or (is_int(padding_idx, -rows) and padding_idx < rows)):
            raise JaxModelsError(
                f"padding_idx must be one of the {rows} rows, not {padding_idx!r}."
            )
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        for piece, span in zip(self.pieces, self.cut.spans, strict=True):
            (places,) = (self.cut.members(*span) == self.padding_idx).nonzero()
            piece.padding_idx = int(places[0]) if len(places) else None

    @classmethod
    def from_model(cls, embedding: Layer, factor: int, *, padding_idx: int | None = None) -> Self:
        """Cut an `nnx.Embed`, or the embedding of one of our models.

        The row `padding_idx` gets no gradient from lookups. By default it is the layer's own.
        """
        layer_types.require_type(embedding, layer_types.EMBEDDINGS)
        if type(embedding).__call__ not in (Embedding.__call__, nnx.Embed.__call__):
            raise JaxModelsError(
                f"A {type(embedding).__name__} has its own call, which serializing would lose. "
                "Scale a plain embedding's result instead, as in jm.Decoder.embed_ids."
            )
        if padding_idx is None:
            padding_idx = getattr(embedding, "padding_idx", None)
        return cls(embedding, factor, padding_idx)

    def to_model(self) -> Layer:
        """The kind of embedding that this came from, in one piece, with the current weights."""
        table = super().to_model()
        table.padding_idx = self.padding_idx
        if isinstance(table, nnx.Embed) and self.padding_idx is None:
            delattr(table, "padding_idx")  # so that its pytree structure is Flax's own again
        return table

    @property
    def rows(self) -> Axis:
        """The axis that ids index."""
        return Axis("vocab", self.cut.size)

    @property
    def dtype(self) -> DTypeLike:
        """Of what a lookup gives."""
        return self.pieces[0].dtype

    @jax.named_scope("embedding")
    def __call__(self, ids: Int[Array, "..."]) -> Float[Array, "... embed"]:
        """As in the embedding that this came from, an id that isn't a row gives NaN."""
        ids = jnp.asarray(ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise JaxModelsError(f"Ids must be integers, not {ids.dtype}.")
        if isinstance(self.pieces[0], nnx.Embed):
            ids = jnp.where(ids < 0, ids + self.cut.size, ids)
        layout = self.layout if self.placement is None else Layout()

        def total(partial_sums: list[jax.Array]) -> jax.Array:
            by_device = layout.constrain(jnp.asarray(sum(partial_sums)), "vocab", "batch")
            return layout.constrain(jax.lax.reduce_sum(by_device, (0,)), "batch")

        return self._run(partial(_look_up_in, self.cut), total, ids)

    def attend(self, x: Float[Array, "... embed"]) -> Float[Array, "... rows"]:
        """The product with every row, for use as an output head."""
        return self._project(x)

    lookup_or_cast = Embedding.lookup_or_cast


@jax.jit
def _project_with(pieces: Pieces, x: jax.Array) -> list[jax.Array]:
    return [layer_types.project(piece, x) for piece in pieces.values()]


@partial(jax.jit, static_argnums=0)
def _look_up_in(cut: Chunking, pieces: Pieces, ids: jax.Array) -> list[jax.Array]:
    """What these pieces hold for `ids` and zero elsewhere, with a first axis for the shards."""
    ids = ids.astype(jnp.int32)
    shard, row_in_shard = jnp.divmod(ids, cut.shard_size)
    shard_numbers = jnp.arange(cut.shards).reshape(-1, *[1] * ids.ndim)
    on_shard = (shard_numbers == shard)[..., None]
    total = jnp.where((ids >= 0) & (ids < cut.size), 0, jnp.nan)[..., None]
    for number, piece in pieces.items():
        start, length = cut.spans[number]
        weight = getattr(piece, layer_types.weight_outputs(piece).name)
        table = weight[...].reshape(cut.shards, length, -1)
        row = row_in_shard - start
        table = table[..., : layer_types.input_shape(piece)[0]]
        vectors = jnp.take(table, row, axis=1, mode="clip").astype(piece.dtype or table.dtype)
        if piece.padding_idx is not None:
            is_padding = (shard * length + row == piece.padding_idx)[..., None]
            vectors = jnp.where(is_padding, jax.lax.stop_gradient(vectors), vectors)
        is_held = on_shard & ((row >= 0) & (row < length))[..., None]
        total = total.astype(vectors.dtype) + jnp.where(is_held, vectors, 0)
    return [total]


def _piece_of(layer: Layer, cut: Chunking, span: Span) -> Layer:
    arrays = {}
    for name, dim in layer_types.output_dims(layer).items():
        take = partial(cut.take, axis=dim, start=span.start, length=span.length)
        arrays[name] = _rearranged(take, getattr(layer, name).get_value())
    return layer_types.resized(layer, arrays, outputs=len(cut.true_members(span)))


def _joined(pieces: list[Layer], cut: Chunking) -> Layer:
    def join(dim: int, *arrays: jax.Array) -> jax.Array:
        return cut.join(arrays, dim)

    arrays = {}
    for name, dim in layer_types.output_dims(pieces[0]).items():
        values = [getattr(piece, name).get_value() for piece in pieces]
        arrays[name] = _rearranged(partial(join, dim), *values)
    return layer_types.resized(pieces[0], arrays, outputs=cut.size)


def _rearranged(function: Callable[..., jax.Array], *values: Value) -> Value:
    """The result of `function`, sharded like the first of `values`, and abstract if that is."""
    compute = partial(with_auto_axes, function)
    abstract = jax.eval_shape(compute, *values)
    sharding = _sharding_for(abstract.shape, like=values[0])
    if isinstance(values[0], jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(abstract.shape, abstract.dtype, sharding=sharding)
    result = compute(*values)
    return result if sharding is None else jax.device_put(result, sharding)


def _sharding_for(shape: tuple[int, ...], like: Value) -> NamedSharding | None:
    """That of `like` if it divides `shape`, and otherwise a replica on each of its devices."""
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    try:
        sharding.shard_shape(shape)
    except ValueError:
        return sharding.update(spec=PartitionSpec())
    return sharding


def _moved(piece: Layer, device: jax.Device, layout: Layout) -> Layer:
    """A copy of `piece` that is split as `layout` says, or with no mesh is on `device` alone."""
    arrays = {}
    for name in layer_types.output_dims(piece):
        param = getattr(piece, name)
        target = layout.storage(param.declaration.axes) if layout.mesh else device
        arrays[name] = jax.device_put(param[...], target)
    copy = layer_types.with_arrays(piece, arrays)
    if hasattr(copy, "layout"):
        copy.layout = layout
    return copy
