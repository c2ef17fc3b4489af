"""Running experts on a mesh: moving tokens to the devices that have their experts, and back.

`Experts` calls `dispatch`. The devices of `ep` have different rows and different experts. They
gather one another's rows, each applies its experts, and a reduce-scatter returns the sums. The
devices of `tp` each have some of every expert's inner channels, and so give partial sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.derivatives import only_when_evaluated
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.dot import Rows
from jaxmodels.kernels.experts import (
    Choices,
    Gates,
    Grouping,
    Tiling,
    batched_experts,
    gathered_experts,
    grouped_experts,
    ragged_dot,
    ragged_experts,
    tiled_experts,
)
from jaxmodels.kernels.matmul import PartialSums
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.feed_forward import AnyFeedForward, Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.fsdp import Shards, gathering_again
from jaxmodels.sharding.layout import Layout, Name
from jaxmodels.sharding.parameters import copied, find_nodes, map_nodes, with_value
from jaxmodels.sharding.stacking import one_of
from jaxmodels.sharding.tokens import sequence_name


class RoutedTokens(NamedTuple):
    x: Hidden
    gates: Float[Array, "batch seq top_k"]
    chosen: Int[Array, "batch seq top_k"]  # -1 stands for no expert


def dispatch(
    layout: Layout, experts: AnyFeedForward, count: int, tokens: RoutedTokens, *, gate_inputs: bool
) -> PartialSums:
    """The sum of each token's experts, before the all-reduce over `tp`.

    `experts` is one module whose parameters hold all `count` of them, along a leading axis.
    """
    ep_axes = layout.mesh_axes("expert")
    params = find_nodes(experts, nnx.Variable)
    stored = {
        path: _StoredParam(param, layout)
        for path, param in params.items()
        if hasattr(param, "declaration")
    }
    # A function that runs on each device can't close over arrays, and a dropout key is one.
    without_keys = map_nodes(lambda _, dropout: type(dropout)(dropout.rate), experts, Dropout)

    def on_device(tokens: RoutedTokens, *arrays: jax.Array) -> jax.Array:
        remaining = iter(arrays)
        values = {path: param.gather(remaining, tokens.x.dtype) for path, param in stored.items()}
        local_experts = _with_bias_on_one_device(layout, _with_values(without_keys, values))
        if ep_axes:
            tokens = _gather_tokens(layout, count, tokens)
        rows, gates, chosen = (jax.lax.collapse(array, 0, 2) for array in tokens)
        apply = _apply_to_gated_inputs if gate_inputs else _apply
        y = apply(layout, local_experts, count, rows, gates, chosen).reshape(tokens.x.shape)
        if ep_axes:
            y = jax.lax.psum_scatter(y, ep_axes, tiled=True)
        return y[None]

    token_axes = ("batch", sequence_name(layout, tokens.x.shape[1]))
    weight_axes = [axes for param in stored.values() for axes in param.axes]
    run = layout.on_each_device(on_device, [token_axes, *weight_axes], ("mlp", *token_axes))
    is_sequence_parallel = layout.shards("residual") > layout.shards("sequence")
    if ep_axes or layout.fsdp_axes or is_sequence_parallel:
        run = gathering_again(run)
    return run(tokens, *(array for param in stored.values() for array in param.arrays))


class _StoredParam:
    """A parameter of the experts, as the arrays that go into `on_each_device` and their axes."""

    def __init__(self, param: nnx.Param, layout: Layout) -> None:
        self.value = param.get_value()
        self.axes: list[tuple[Name, ...]]
        if isinstance(self.value, Quantized):
            self.arrays = self.value.arrays
            self.axes = [("expert", *axes) for axes in self.value.array_axes]
            self.local_outputs = tuple(map(layout.shard_size, param.declaration.groups[0]))
        else:
            self.shards = Shards.of(param, layout)
            self.arrays = [self.shards.array]
            self.axes = [self.shards.names]

    def gather(self, arrays: Iterator[jax.Array], dtype: DTypeLike) -> jax.Array | Quantized:
        """Its value on one device, from the next of `arrays`.

        FSDP must gather it now: the loop over tiles has another length on each device.
        """
        if isinstance(self.value, Quantized):
            gathered = self.value.holding(islice(arrays, len(self.arrays))).gathered()
            return gathered.replace(fsdp_axes=(), outputs=self.local_outputs)
        shard = next(arrays)
        return self.shards.gather(shard.astype(dtype) if self.shards.is_split else shard)


def _with_values(
    experts: AnyFeedForward, values: dict[str, jax.Array | Quantized]
) -> AnyFeedForward:
    def replace(path: str, variable: nnx.Variable) -> nnx.Variable:
        return with_value(variable, values[path]) if path in values else variable

    return map_nodes(replace, experts, nnx.Variable)


def _with_bias_on_one_device(layout: Layout, experts: AnyFeedForward) -> AnyFeedForward:
    """The results of the devices of `tp` are added up, so only the first adds the output bias."""
    tp_axes = layout.mesh_axes("mlp")
    bias = experts.down_proj.bias
    if bias is None or not tp_axes:
        return experts
    experts = copied(experts)
    is_first = jax.lax.axis_index(tp_axes) == 0
    experts.down_proj.bias = with_value(bias, jnp.where(is_first, bias[...], 0))
    return experts


def _gather_tokens(layout: Layout, count: int, tokens: RoutedTokens) -> RoutedTokens:
    """The tokens of all the devices of `ep`, with this device's first expert numbered 0."""
    ep_axes = layout.mesh_axes("expert")
    # The choices travel with their gates, as floats, which saves a collective.
    routing = jnp.stack([tokens.gates, tokens.chosen.astype(tokens.gates.dtype)], axis=-1)
    x, routing = jax.lax.all_gather((tokens.x, routing), ep_axes, tiled=True)
    first_expert = jax.lax.axis_index(ep_axes) * layout.shard_size(Axis("expert", count))
    chosen = routing[..., 1].astype(tokens.chosen.dtype) - first_expert
    return RoutedTokens(x, routing[..., 0], chosen)


def _apply_to_gated_inputs(
    layout: Layout, experts: AnyFeedForward, count: int, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """`_apply`, where a gate multiplies an expert's input. So each choice is a row of its own."""
    gated = jax.lax.collapse(gates[..., None] * rows[:, None], 0, 2).astype(rows.dtype)
    ones = jnp.ones((len(gated), 1), gates.dtype)
    results = _apply(layout, experts, count, gated, ones, chosen.reshape(-1, 1))
    return results.reshape(*gates.shape, -1).sum(axis=1)


def _apply(
    layout: Layout, experts: AnyFeedForward, count: int, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """Apply one device's experts, with the fastest kernel that can serve them."""
    platform = platform_of(layout)
    arguments = (experts, rows, gates, chosen)
    tile_size = platform.expert_tile(len(rows), chosen.size / count)
    tiling = Tiling(tile_size, platform.loop, layout.shards("expert"))
    tiled = partial(tiled_experts, tiling, partial(_one_expert, layout.local))

    # The other kernels stand in for the expert's linear layers, so it must have nothing else.
    layers = find_nodes(experts, Linear).values()
    matrices = [layer.weight.get_value() for layer in layers]
    schemes = [matrix.scheme for matrix in matrices if isinstance(matrix, Quantized)]
    if not _has_only_plain_linears(experts) or any(scheme.activations for scheme in schemes):
        return tiled(*arguments)

    if kernel := platform.experts_kernel(len(rows), matrices):
        grouped = partial(grouped_experts, kernel, _all_experts)
        return only_when_evaluated(grouped, tiled, *arguments)
    if schemes:
        return tiled(*arguments)
    if platform.has_grouped_matmul:
        # Without the checkpoint, the backward pass would keep `top_k` copies of every row.
        return jax.checkpoint(partial(ragged_experts, ragged_dot, _all_experts))(*arguments)
    if chosen.size <= layout.shard_size(Axis("expert", count)):
        return gathered_experts(platform.gathered_matmul, _all_experts, *arguments)
    shapes = tuple(map(_matrix_shape, layers))
    if grouped_kernel := platform.grouped_kernel(len(rows), rows.dtype, shapes):
        ragged = partial(ragged_experts, grouped_kernel, _all_experts)
        return only_when_evaluated(ragged, tiled, *arguments)
    if platform.batches_experts and len(rows) <= platform.smallest_expert_tile:
        return batched_experts(_all_experts, *arguments)
    return tiled(*arguments)


def _matrix_shape(layer: Linear) -> tuple[int, int]:
    """The outputs and the inputs that one of this device's experts has."""
    _, *shape = layer.weight.shape
    outputs = len(layer.weight.declaration.groups[0])
    return math.prod(shape[:outputs]), math.prod(shape[outputs:])


def _has_only_plain_linears(experts: AnyFeedForward) -> bool:
    """Whether all its weights are in linear layers, and none of those has LoRA."""
    nodes = find_nodes(experts, (Linear, nnx.Param, nnx.BatchStat)).values()
    return all(type(node) is Linear for node in nodes)


def _one_expert(local_layout: Layout, expert: AnyFeedForward, rows: Rows) -> Rows:
    """A `OneExpert`. The loop has sliced the expert's arrays out of the stack."""

    def on_this_device(_: str, layer: Linear) -> Linear:
        layer = copied(layer)
        layer.layout = local_layout
        return layer

    return map_nodes(on_this_device, one_of(expert), Linear)(rows[None])[0]


def _all_experts(grouping: Grouping, experts: AnyFeedForward, rows: Rows) -> Rows:
    """An `AllExperts`: the expert's own code, with a grouped product for each linear layer."""
    grouped = map_nodes(lambda _, layer: _GroupedLinear(layer, grouping), experts, Linear)
    return grouped(rows[None])[0]


@jax.tree_util.register_static  # so that the expert that holds it is still a pytree of arrays
@dataclass(frozen=True, eq=False)
class _GroupedLinear:
    """Stands in for the same `layer` of all experts. Each row gets that of its own expert."""

    layer: Linear
    grouping: Grouping

    def __call__(
        self, x: Float[Array, "1 rows *inputs"], dtype: DTypeLike | None = None
    ) -> Float[Array, "1 rows *outputs"]:
        matrices = self.layer.weight.get_value()
        if isinstance(matrices, Quantized):
            outputs = matrices.outputs
        else:
            outputs = matrices.shape[1 : 1 + len(self.layer.weight.declaration.groups[0])]
            matrices = matrices.reshape(len(matrices), math.prod(outputs), -1)
        y = self.grouping.matmul(x.reshape(x.shape[1], -1), matrices).reshape(1, -1, *outputs)
        y = y if dtype is None else y.astype(dtype)
        if self.layer.bias is None:
            return y
        # In float32, since the gradient of an expert's bias is a sum over all its rows.
        biases = self.layer.bias[...].astype(jnp.float32)
        return y + self.grouping.take(biases).astype(y.dtype)
