"""The one linear layer. Every projection is one, so that it can be quantized and take LoRA."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxmodels.kernels.in_stack import InStack
from jaxmodels.kernels.matmul import matmul, matmul_partial_sums
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.sharding.axes import Axis, gathered
from jaxmodels.sharding.parameters import Builder, Role, copied, find_nodes, map_nodes

M = TypeVar("M", bound=nnx.Module)


class Factors(NamedTuple):
    """The weight `matrix + up @ down`, as plain arrays. Their `embed` axes may be padded."""

    matrix: Float[Array, "*outputs inputs"]
    up: Float[Array, "*outputs rank"] | None = None
    down: Float[Array, "rank inputs"] | None = None
    ranks: Bool[Array, "batch 1 rank"] | None = None  # those that each row uses, if not all


class Linear(nnx.Module):
    """Maps (batch, seq, *inputs) to (batch, seq, *outputs).

    The axes decide the parallelism: a split output makes it column-parallel, and a split input
    row-parallel, with one all-reduce.
    """

    _place: InStack | None = None  # set only on a scan's passing copy of the layer

    def __init__(
        self, make: Builder, inputs: Sequence[Axis], outputs: Sequence[Axis], *, bias: bool
    ) -> None:
        self.weight = make.normal(gathered(outputs), gathered(inputs), role=Role.PROJECTION)
        self.bias = make.constant(0, outputs) if bias else None
        self.layout = make.layout

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "weight" and self._place is not None:  # as a serialized layer does, for a piece
            self._place = nnx.data(None)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """The result is in `dtype`, or else in that of `x`."""
        y = matmul(x, self.weight, self.layout, x.dtype if dtype is None else dtype, self._place)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)

    def partial(self, x: jax.Array) -> PartialSum:
        """The result of a row-parallel layer, before its all-reduce."""
        spread_over = self.layout.mesh_axes(self.weight.axes[1:])
        terms = {spread_over: matmul_partial_sums(x, self.weight, self.layout, self._place)}
        bias = 0 if self.bias is None else self.bias[...]
        return PartialSum(terms, bias, self.layout, x.dtype)

    @property
    def factors(self) -> Factors:
        """For a caller that multiplies by the weight in another way. A quantized one is decoded."""
        return Factors(self.weight[...])


def with_places(sliced: M, stacked: M, index: jax.Array) -> M:
    """`sliced` is entry `index` of `stacked`. In this copy of it, the linear layers know that."""
    stacked_layers = find_nodes(stacked, Linear)

    def with_place(path: str, layer: Linear) -> Linear:
        weight = stacked_layers[path].weight
        if len(weight.declaration.stacks) > 1:  # an expert's, which has a kernel of its own
            return layer
        layer = copied(layer)
        layer._place = nnx.data(InStack(weight.get_value(), index[None]))
        return layer

    return map_nodes(with_place, sliced, Linear)


class Switchable:
    """A layer that holds several LoRA adapters side by side, of which each row chooses one."""

    ranks: jax.Array | None

    def using(self, ranks: jax.Array) -> Self:
        """A copy that uses only the ranks that are true in `ranks`, of shape (batch, 1, rank)."""
        layer = copied(self)
        layer.ranks = nnx.data(ranks)
        return layer
