"""`jm.SerializedLinear`: one weight, multiplied in steps."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import JaxModelsError, require_int, unknown
from jaxmodels.layers.serialized import layer_types
from jaxmodels.layers.serialized.chunking import Chunking
from jaxmodels.sharding.layout import with_auto_axes

_MODES = ("output_channels", "reducing_dim", "input_rows")


class SerializedLinear(nnx.Module):
    """A linear layer that runs its matmul in `factor` steps, and so needs less memory in passing.

    The steps are a loop, which the compiler can neither merge nor overlap.
    """

    def __init__(self, linear: Any, factor: int, mode: str) -> None:
        layer_types.require_type(linear, layer_types.LINEARS)
        require_int("factor", factor, 1)
        if mode not in _MODES:
            raise JaxModelsError(unknown("mode", mode, _MODES))
        self.linear, self.factor, self.mode = layer_types.with_arrays(linear, {}), factor, mode
        if mode != "input_rows":
            self._weight_cut()  # a factor that is too large fails now, not at the first call

    @classmethod
    def from_model(cls, linear: Any, factor: int, mode: str = "output_channels") -> Self:
        """Wrap an `nnx.Linear`, or a linear layer or output head of one of our models.

        Args:
            linear: Its weight is shared, not copied.
            factor: The number of steps. It needn't divide anything.
            mode: What each step takes a part of: "output_channels", "reducing_dim" (the inputs
                that are summed over) or "input_rows".
        """
        return cls(linear, factor, mode)

    def to_model(self) -> Any:
        """The kind of layer that this came from, with the current weights."""
        return layer_types.with_arrays(self.linear, {})

    def __call__(self, x: jax.Array) -> jax.Array:
        return with_auto_axes(SerializedLinear._forward, self, x)

    @jax.jit
    def _forward(self, x: jax.Array) -> jax.Array:
        x, leading = layer_types.as_sequences(self.linear, x)
        result = jax.eval_shape(layer_types.project, self.linear, x)
        y = getattr(self, f"_by_{self.mode}")(x, jnp.zeros(result.shape, result.dtype))
        return y.reshape(*leading, *y.shape[2:])

    def _by_output_channels(self, x: jax.Array, y: jax.Array) -> jax.Array:
        cut, dims = self._weight_cut()

        def step(y: jax.Array, start: jax.Array, _: jax.Array, *arrays: jax.Array) -> tuple:
            piece = layer_types.with_arrays(self.linear, dict(zip(dims, arrays, strict=True)))
            return cut.put(y, layer_types.project(piece, x), 2, start), None

        return cut.scan(step, y, [getattr(self.linear, n)[...] for n in dims], [*dims.values()])[0]

    def _by_reducing_dim(self, x: jax.Array, y: jax.Array) -> jax.Array:
        cut, dims = self._weight_cut()
        ((name, dim),) = dims.items()

        def step(total: jax.Array, _: Any, own: Any, weight: jax.Array, some: jax.Array) -> tuple:
            piece = layer_types.with_arrays(self.linear, {name: weight})
            some = jnp.where(own.reshape(-1, *[1] * (x.ndim - 3)), some, 0)
            return total + layer_types.wide_product(piece, some), None

        total = y.astype(jnp.promote_types(y.dtype, jnp.float32))
        total, _ = cut.scan(step, total, [getattr(self.linear, name)[...], x], [dim, 2])
        bias = getattr(self.linear, "bias", None)
        return total.astype(y.dtype) + (0 if bias is None else bias[...].astype(y.dtype))

    def _by_input_rows(self, x: jax.Array, y: jax.Array) -> jax.Array:
        layout = layer_types.layout_of(self.linear)
        copies = layout.shards(layout.if_even("batch", len(x)))
        rows, results = (a.reshape(copies, -1, *a.shape[2:]) for a in (x, y))
        if not (count := rows.shape[1]):
            return y
        cut = Chunking(count, 1, min(self.factor, count))

        def step(results: jax.Array, start: jax.Array, _: jax.Array, some: jax.Array) -> tuple:
            return cut.put(results, layer_types.project(self.linear, some), 1, start), None

        return cut.scan(step, results, [rows], [1])[0].reshape(y.shape)

    def _weight_cut(self) -> tuple[Chunking, dict[str, int]]:
        dims = (layer_types.input_dims if self.mode == "reducing_dim" else layer_types.output_dims)(
            self.linear
        )
        return layer_types.cut_along(self.linear, dims, self.factor), dims
