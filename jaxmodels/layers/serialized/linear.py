"""`jm.SerializedLinear`: one weight, multiplied in steps."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import JaxModelsError, require_int, unknown
from jaxmodels.layers.serialized import layer_types
from jaxmodels.layers.serialized.chunking import Chunking, Step
from jaxmodels.layers.serialized.layer_types import Layer
from jaxmodels.sharding.layout import with_auto_axes
from jaxmodels.sharding.parameters import copied

_MODES = ("output_channels", "reducing_dim", "input_rows")


class SerializedLinear(nnx.Module):
    """A linear layer that runs its matmul in `factor` steps, and so needs less memory in passing.

    The steps are a loop, which the compiler can neither merge nor overlap.
    """

    def __init__(self, linear: Layer, factor: int, mode: str) -> None:
        layer_types.require_type(linear, layer_types.LINEARS)
        require_int("factor", factor, 1)
        if mode not in _MODES:
            raise JaxModelsError(unknown("mode", mode, _MODES))
        self.linear = copied(linear)
        self.factor = factor
        self.mode = mode
        if mode != "input_rows":
            self._weight_cut()  # a factor that is too large fails now, not at the first call

    @classmethod
    def from_model(cls, linear: Layer, factor: int, mode: str = "output_channels") -> Self:
        """Wrap an `nnx.Linear`, or a linear layer or output head of one of our models.

        Args:
            linear: Its weight is shared, not copied.
            factor: The number of steps. It needn't divide anything.
            mode: What each step takes a part of: "output_channels", "reducing_dim" (the inputs
                that are summed over) or "input_rows".
        """
        return cls(linear, factor, mode)

    def to_model(self) -> Layer:
        """The kind of layer that this came from, with the current weights."""
        return copied(self.linear)

    def __call__(self, x: jax.Array) -> jax.Array:
        return with_auto_axes(SerializedLinear._forward, self, x)

    @jax.jit
    def _forward(self, x: jax.Array) -> jax.Array:
        x, leading = layer_types.as_sequences(self.linear, x)
        result = jax.eval_shape(layer_types.project, self.linear, x)
        y = jnp.zeros(result.shape, result.dtype)
        if self.mode == "output_channels":
            y = self._by_output_channels(x, y)
        elif self.mode == "reducing_dim":
            y = self._by_reducing_dim(x, y)
        else:
            y = self._by_input_rows(x, y)
        return y.reshape(*leading, *y.shape[2:])

    # In each of these, `x` is (batch, seq, *inputs), and `y` is zeros in the shape of the result.

    def _by_output_channels(self, x: jax.Array, y: jax.Array) -> jax.Array:
        cut = self._weight_cut()
        dims = layer_types.output_dims(self.linear)

        def write_channels(y: jax.Array, step: Step) -> tuple[jax.Array, None]:
            piece = layer_types.with_arrays(self.linear, dict(zip(dims, step.pieces, strict=True)))
            return cut.put(y, layer_types.project(piece, x), 2, step.start), None

        params = [getattr(self.linear, name)[...] for name in dims]
        y, _ = cut.scan(write_channels, y, params, list(dims.values()))
        return y

    def _by_reducing_dim(self, x: jax.Array, y: jax.Array) -> jax.Array:
        name, dim = layer_types.weight_inputs(self.linear)

        def add_product(total: jax.Array, step: Step) -> tuple[jax.Array, None]:
            weight, inputs = step.pieces
            piece = layer_types.with_arrays(self.linear, {name: weight})
            in_piece = step.in_piece.reshape(-1, *[1] * (x.ndim - 3))
            return total + layer_types.wide_product(piece, jnp.where(in_piece, inputs, 0)), None

        total = y.astype(jnp.promote_types(y.dtype, jnp.float32))
        weight = getattr(self.linear, name)[...]
        total, _ = self._weight_cut().scan(add_product, total, [weight, x], [dim, 2])
        y = total.astype(y.dtype)
        bias = getattr(self.linear, "bias", None)
        return y if bias is None else y + bias[...].astype(y.dtype)

    def _by_input_rows(self, x: jax.Array, y: jax.Array) -> jax.Array:
        # Each data-parallel replica steps through its own rows.
        layout = layer_types.layout_of(self.linear)
        replicas = layout.shards(layout.if_even("batch", len(x)))
        rows = x.reshape(replicas, -1, *x.shape[2:])
        results = y.reshape(replicas, -1, *y.shape[2:])
        count = rows.shape[1]
        if count == 0:
            return y
        cut = Chunking(count, 1, min(self.factor, count))

        def write_rows(results: jax.Array, step: Step) -> tuple[jax.Array, None]:
            (inputs,) = step.pieces
            return cut.put(results, layer_types.project(self.linear, inputs), 1, step.start), None

        results, _ = cut.scan(write_rows, results, [rows], [1])
        return results.reshape(y.shape)

    def _weight_cut(self) -> Chunking:
        if self.mode == "reducing_dim":
            along = layer_types.weight_inputs(self.linear)
        else:
            along = layer_types.weight_outputs(self.linear)
        return layer_types.cut_along(self.linear, along, self.factor)
