"""Running one block on the samples, and noting what the inputs of its linear layers are like."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxmodels.kernels.matmul import PartialSums
from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import Experts, TokenChoices, TokenGates
from jaxmodels.layers.feed_forward import AnyFeedForward, Hidden
from jaxmodels.layers.intermediates import sown_in
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.layers.stack.call import BlockInputs, call_block
from jaxmodels.quantization.calibrated import InputMoments
from jaxmodels.sharding.parameters import Role, find_nodes, map_nodes
from jaxmodels.sharding.stacking import one_of

# By the path of a weight, and its place in a stack of experts if it is in one.
Key = tuple[str, tuple[int, ...]]
_EXPERT_ROWS = 256  # tokens that an expert takes at once


class Batch(NamedTuple):
    """Some samples, as they enter a block."""

    x: Hidden
    context: Context


class _Routed(NamedTuple):
    """What the experts of a layer were given."""

    x: Hidden
    gates: TokenGates
    chosen: TokenChoices


class _RecordingLinear(Linear):
    def __init__(self, layer: Linear) -> None:
        self.weight, self.bias, self.layout = layer.weight, layer.bias, layer.layout

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        self.inputs = nnx.Intermediate(x)
        return super().__call__(x, dtype)

    def partial(self, x: jax.Array) -> PartialSum:
        self.inputs = nnx.Intermediate(x)
        return super().partial(x)


class _RecordingExperts(Experts):
    def __init__(self, experts: Experts) -> None:
        self.each, self.count, self.top_k = experts.each, experts.count, experts.top_k
        self.gate_inputs, self.layout = experts.gate_inputs, experts.layout

    def _partial_sums(
        self, x: Hidden, gates: TokenGates, chosen: TokenChoices, context: Context
    ) -> PartialSums:
        self.routed = nnx.Intermediate(_Routed(x, gates, chosen))
        return super()._partial_sums(x, gates, chosen, context)


@jax.jit
def through(block: nnx.Module, layer: jax.Array | np.integer, batch: Batch) -> Batch:
    """`batch`, as it enters the next block."""
    result, _ = call_block(block, BlockInputs(batch.x, batch.context, None, jnp.asarray(layer)))
    return Batch(result.x, batch.context.with_shared_keys(result.shared_keys))


def record(
    block: nnx.Module, layer: int, batches: list[Batch]
) -> Iterator[tuple[Key, InputMoments]]:
    """The moments of each projection that the block calls.

    Before the first is yielded, each of `batches` is replaced by what the next block gets.
    """
    totals: dict[str, jax.Array] = {}
    routed: dict[str, list[_Routed]] = {}
    for number, batch in enumerate(batches):
        batches[number], products, given = _recorded(block, np.int32(layer), batch)
        totals = jax.tree.map(jnp.add, totals, products) if number else products
        for path, tokens in given.items():
            routed.setdefault(path, []).append(tokens)

    count = sum(batch.x.shape[0] * batch.x.shape[1] for batch in batches)
    for path in list(totals):
        yield (path, ()), InputMoments(np.asarray(totals.pop(path)), count)
    all_experts = find_nodes(block, Experts)
    for path, all_tokens in routed.items():
        yield from _of_each_expert(path, all_experts[path], all_tokens)


@jax.jit
def _recorded(
    block: nnx.Module, layer: jax.Array, batch: Batch
) -> tuple[Batch, dict[str, jax.Array], dict[str, _Routed]]:
    inputs = BlockInputs(batch.x, batch.context, None, layer)
    result, sown = call_block(_recording(block), inputs)
    values = {path: variable.get_value() for path, variable in sown.items()}
    routed = {path.removesuffix(".routed"): x for path, x in values.items() if type(x) is _Routed}
    after = Batch(result.x, batch.context.with_shared_keys(result.shared_keys))
    return after, _products(values), routed


def _recording(module: nnx.Module) -> nnx.Module:
    """Layers of other classes are left as they are, and so are rounded without calibration."""

    def swap(_: str, layer: Linear | Experts) -> nnx.Module:
        if type(layer) is Experts:
            return _RecordingExperts(layer)
        if type(layer) is Linear and layer.weight.declaration.role is Role.PROJECTION:
            return _RecordingLinear(layer)
        return layer

    return map_nodes(swap, module, (Linear, Experts))


def _products(sown: dict[str, jax.Array], factors: jax.Array | float = 1) -> dict[str, jax.Array]:
    """By the path of each weight. Each token's inputs are first multiplied by its factor."""
    products = {}
    for path, x in sown.items():
        if path.endswith(".inputs"):
            rows = x.reshape(x.shape[0] * x.shape[1], -1).astype(jnp.float32) * factors
            name = f"{path.removesuffix('.inputs')}.weight"
            products[name] = jnp.matmul(rows.T, rows, precision="highest")
    return products


def _of_each_expert(
    path: str, experts: Experts, all_tokens: Sequence[_Routed]
) -> Iterator[tuple[Key, InputMoments]]:
    """One expert at a time, since the moments of all would take more room than their weights."""
    x, gates, chosen = (
        np.concatenate(arrays).reshape(-1, arrays[0].shape[-1])
        for arrays in zip(*all_tokens, strict=True)
    )
    for number in range(experts.count):
        tokens, ranks = np.nonzero(chosen == number)
        rows, factors = x[tokens], gates[tokens, ranks, None]
        if experts.gate_inputs:
            rows, factors = rows * factors, np.ones_like(factors)
        totals: dict[str, jax.Array] = {}
        for start in range(0, len(tokens), _EXPERT_ROWS):
            spare = (0, max(start + _EXPERT_ROWS - len(tokens), 0)), (0, 0)
            own = (np.pad(array[start : start + _EXPERT_ROWS], spare) for array in (rows, factors))
            products = _expert_products(experts.each, number, *own)
            totals = jax.tree.map(jnp.add, totals, products) if start else products
        for name, total in totals.items():
            yield (f"{path}.each.{name}", (number,)), InputMoments(np.asarray(total), len(tokens))


@jax.jit
def _expert_products(
    stacked: AnyFeedForward, number: jax.Array, rows: jax.Array, gates: jax.Array
) -> dict[str, jax.Array]:
    """A token counts as much as its gate lets the expert's error through."""
    expert = _recording(one_of(jax.tree.map(lambda array: array[number], stacked)))
    assert callable(expert)
    expert(rows[None])
    return _products({path: each.get_value() for path, each in sown_in(expert).items()}, gates)
