"""Sending each token through its experts, on one device, and adding up what they return.

Every `*_experts` function here computes the same thing, and `dense_experts` is the reference. No
token is dropped (Gale et al., 2022). The fast kernels sort the tokens by expert and multiply them
in groups, so their work follows the experts that were chosen and not those that exist.

A kernel doesn't know what an expert computes. It is given a function for that, of one of two
kinds: `OneExpert` is called in a loop, and `AllExperts` once for all the rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmodels.kernels.derivatives import with_own_gradient
from jaxmodels.kernels.dot import Rows, dot, precision_for, zeros_after
from jaxmodels.kernels.exactness import exact_activations
from jaxmodels.kernels.loops import Count, Loop, exact_loop
from jaxmodels.quantization.format import Quantized

T = TypeVar("T")
Weights: TypeAlias = Any  # a pytree whose arrays have a leading axis of experts
Matrices = Float[Array, "experts out in"]
Gates = Float[Array, "rows top_k"]  # what each chosen expert's result is multiplied by
Choices = Int[Array, "rows top_k"]  # a number that isn't one of this device's experts adds nothing
RowExperts = Int[Array, " rows"]  # the number of each row's expert
Loads = Int[Array, " experts"]  # how many rows each expert has
# Multiplies rows that are sorted by expert. The results of any rows after those are unset.
GroupedMatmul = Callable[[Rows, Matrices, Loads], Rows]
# Multiplies each row by the matrix of its expert, in float32.
GatheredMatmul = Callable[[Rows, Weights, RowExperts], jax.Array]


class Grouping(NamedTuple):
    """How a kernel has arranged rows that belong to different experts."""

    matmul: Callable[[Rows, Weights], Rows]  # each row times its expert's entry of the matrices
    experts: RowExperts  # out of range for a row whose expert isn't on this device

    def take(self, vectors: Float[Array, "experts ..."]) -> Float[Array, "rows ..."]:
        """Each row's expert's entry, such as its bias. A row with no expert here gets zeros."""
        entries = jnp.asarray(vectors).at[self.experts]
        return entries.get(mode="fill", fill_value=0, wrap_negative_indices=False)


OneExpert = Callable[[Weights, Rows], Rows]  # takes one expert's weights, without the leading axis
AllExperts = Callable[[Grouping, Weights, Rows], Rows]


def dense_experts(
    expert: OneExpert, weights: Weights, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """Every expert on every row."""

    def add_expert(total: jax.Array, entry: tuple[jax.Array, Weights]) -> tuple[jax.Array, None]:
        number, expert_weights = entry
        gate = jnp.where(chosen == number, gates, 0).sum(axis=1, keepdims=True)
        return total + gate * expert(expert_weights, rows), None

    numbers = jnp.arange(_num_experts(weights))
    total, _ = jax.lax.scan(add_expert, jnp.zeros(rows.shape, jnp.float32), (numbers, weights))
    return total.astype(rows.dtype)


def ragged_experts(
    kernel: GroupedMatmul,
    experts: AllExperts,
    weights: Weights,
    rows: Rows,
    gates: Gates,
    chosen: Choices,
) -> Rows:
    """For a device with a grouped matmul, which is `ragged_dot` or a faster equal of it."""
    order, loads = _sort_by_expert(chosen, _num_experts(weights))

    def matmul(x: Rows, matrices: Matrices) -> Rows:
        return kernel(x, matrices.astype(x.dtype), loads)

    is_used = (jnp.arange(len(order)) < loads.sum())[:, None]
    sorted_rows = jnp.where(is_used, rows[order // chosen.shape[1]], 0)
    grouping = Grouping(matmul, jnp.ravel(chosen)[order])
    results = jnp.where(is_used, experts(grouping, weights, sorted_rows), 0)
    return _weighted_sum(results[jnp.argsort(order)], gates)


def ragged_dot(rows: Rows, matrices: Matrices, loads: Loads) -> Rows:
    """XLA's `GroupedMatmul`."""
    inputs_first = matrices.swapaxes(1, 2)
    return jax.lax.ragged_dot(rows, inputs_first, loads, precision_for(rows.dtype), rows.dtype)


def gathered_experts(
    kernel: GatheredMatmul,
    experts: AllExperts,
    weights: Weights,
    rows: Rows,
    gates: Gates,
    chosen: Choices,
) -> Rows:
    """For a decode step, with no loop. `kernel` is `gathered_dot` or a faster equal of it."""
    is_here = _is_here(chosen, _num_experts(weights))
    # XLA can't fuse a sort, and so won't work the numbers out again for every weight that it reads.
    numbers, gates = jax.lax.sort_key_val(
        jnp.where(is_here, chosen, 0), jnp.where(is_here, gates, 0)
    )

    def matmul(x: Rows, matrices: Matrices) -> Rows:
        return _as_gathered_dot(kernel, x, matrices, numbers.ravel()).astype(x.dtype)

    repeated_rows = rows.repeat(chosen.shape[1], axis=0)
    return _weighted_sum(experts(Grouping(matmul, numbers.ravel()), weights, repeated_rows), gates)


def batched_experts(
    experts: AllExperts, weights: Weights, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """All experts on all rows at once, for so few rows that reading the weights takes the time."""
    num_experts = _num_experts(weights)
    is_chosen = chosen == jnp.arange(num_experts)[:, None, None]  # (experts, rows, top_k)

    def matmul(x: Rows, matrices: Matrices) -> Rows:
        by_expert = x.reshape(num_experts, len(rows), -1)
        products = jax.vmap(partial(dot, dtype=x.dtype))(by_expert, matrices.astype(x.dtype))
        return jax.lax.collapse(products, 0, 2)

    # An expert gets zeros in place of the rows that didn't choose it, on which it might overflow.
    inputs = jnp.where(is_chosen.any(axis=2, keepdims=True), rows, 0)
    grouping = Grouping(matmul, jnp.arange(num_experts).repeat(len(rows)))
    results = experts(grouping, weights, jax.lax.collapse(inputs, 0, 2)).reshape(inputs.shape)
    expert_gates = jnp.where(is_chosen, gates, 0).sum(axis=2, keepdims=True)
    return (expert_gates * results).sum(axis=0).astype(rows.dtype)


def grouped_experts(
    kernel: GatheredMatmul,
    experts: AllExperts,
    weights: Weights,
    rows: Rows,
    gates: Gates,
    chosen: Choices,
) -> Rows:
    """For a `kernel` that sorts the rows by expert itself. A row with none here gets zeros."""
    numbers = chosen.ravel().astype(jnp.int32)

    def matmul(x: Rows, matrices: Matrices | Quantized) -> Rows:
        return kernel(x, matrices, numbers).astype(x.dtype)

    results = experts(Grouping(matmul, numbers), weights, rows.repeat(chosen.shape[1], axis=0))
    return _weighted_sum(results, gates)


def gathered_dot(rows: Rows, matrices: Matrices, numbers: RowExperts) -> jax.Array:
    """Each row times the matrix of its number, in float32. A GPU fuses this into one pass."""
    row_matrices = matrices.at[numbers].get(mode="promise_in_bounds").astype(rows.dtype)
    return (row_matrices.astype(jnp.float32) * rows[:, None]).sum(axis=2)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_gathered_dot(
    kernel: GatheredMatmul, rows: Rows, matrices: Matrices, numbers: RowExperts
) -> jax.Array:
    """`kernel`, with the derivatives of `gathered_dot`."""
    return kernel(rows, matrices, numbers)


_as_gathered_dot.defjvp(lambda kernel, primals, tangents: jax.jvp(gathered_dot, primals, tangents))


class Tiling(NamedTuple):
    """How `tiled_experts` cuts up its work."""

    size: int  # the rows of a tile
    loop: Loop = exact_loop
    devices: int = 1  # that the experts are spread over, of which this is one


class _SplitWeights(NamedTuple):
    """The leaves of the weights, by whether they have a gradient."""

    plain: tuple[jax.Array, ...]
    quantized: tuple[Quantized, ...] | None  # None in a gradient


class _Gradients(NamedTuple):
    """Of the inputs of `_tiled` that have one."""

    weights: tuple[jax.Array, ...]
    rows: Rows
    gates: Gates


def tiled_experts(
    tiling: Tiling, expert: OneExpert, weights: Weights, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """A loop over tiles of rows that share an expert.

    The backward pass computes each tile again, so nothing is kept but the rows themselves.
    """
    leaves, structure = jax.tree.flatten(weights, is_leaf=lambda x: isinstance(x, Quantized))
    is_quantized = [isinstance(leaf, Quantized) for leaf in leaves]
    plain = tuple(leaf for leaf in leaves if not isinstance(leaf, Quantized))
    quantized = tuple(leaf for leaf in leaves if isinstance(leaf, Quantized))

    def expert_from_split(split: _SplitWeights, rows: Rows) -> Rows:
        remaining = {False: iter(split.plain), True: iter(split.quantized or ())}
        in_order = [next(remaining[kind]) for kind in is_quantized]
        return expert(jax.tree.unflatten(structure, in_order), rows)

    def call(
        kernel: Callable[..., Rows],
        differentiable: tuple[jax.Array, ...],
        constant: tuple[Choices, tuple[Quantized, ...]],
    ) -> Rows:
        rows, gates, *plain = differentiable
        chosen, quantized = constant
        split = _SplitWeights(tuple(plain), quantized)
        return kernel(expert_from_split, split, rows, gates, chosen)

    return with_own_gradient(
        partial(call, partial(_tiled, tiling)),
        partial(call, dense_experts),
        (rows, gates, *plain),
        (chosen, quantized),
    )


class _Tile(NamedTuple):
    """Some rows that go through one expert."""

    expert: Int[Array, ""]
    tokens: Int[Array, " size"]  # out of range in the spare rows of an expert's last tile
    ranks: Int[Array, " size"]  # which of its token's choices each row is

    def rows_of(self, x: jax.Array) -> jax.Array:
        return x.at[self.tokens].get(mode="fill", fill_value=0)

    def gates_of(self, gates: Gates) -> Float[Array, "size 1"]:
        return gates.at[self.tokens, self.ranks].get(mode="fill", fill_value=0)[:, None]

    def weights_of(self, weights: _SplitWeights) -> _SplitWeights:
        return jax.tree.map(partial(_entry, self.expert), weights)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled(
    tiling: Tiling,
    expert: OneExpert,
    weights: _SplitWeights,
    rows: Rows,
    gates: Gates,
    chosen: Choices,
) -> Rows:
    def add_tile(total: jax.Array, tile: _Tile) -> jax.Array:
        results = tile.gates_of(gates) * expert(tile.weights_of(weights), tile.rows_of(rows))
        return total.at[tile.tokens].add(results, mode="drop")

    zeros = partial(zeros_after, rows, rows.shape, jnp.float32)
    return _fold_tiles(tiling, chosen, _num_experts(weights), add_tile, zeros).astype(rows.dtype)


def _tiled_backward(
    tiling: Tiling,
    expert: OneExpert,
    saved: tuple[_SplitWeights, Rows, Gates, Choices],
    gradient: Rows,
) -> tuple[_SplitWeights, Rows, Gates, None]:
    weights, rows, gates, chosen = saved

    def add_tile(totals: _Gradients, tile: _Tile) -> _Gradients:
        plain, quantized = tile.weights_of(weights)

        def forward(plain: tuple[jax.Array, ...], x: Rows, gate: jax.Array) -> Rows:
            return gate * expert(_SplitWeights(plain, quantized), x)

        _, pull_back = jax.vjp(forward, plain, tile.rows_of(rows), tile.gates_of(gates))
        of_weights, of_rows, of_gates = pull_back(tile.rows_of(gradient).astype(gates.dtype))
        return _Gradients(
            weights=jax.tree.map(partial(_add_at, tile.expert), totals.weights, of_weights),
            rows=totals.rows.at[tile.tokens].add(of_rows, mode="drop"),
            gates=totals.gates.at[tile.tokens, tile.ranks].add(of_gates[:, 0], mode="drop"),
        )

    inputs = _Gradients(weights.plain, rows, gates)

    def zeros() -> _Gradients:
        return jax.tree.map(lambda x: zeros_after(gradient, x.shape, jnp.float32), inputs)

    totals = _fold_tiles(tiling, chosen, _num_experts(weights), add_tile, zeros)
    totals = jax.tree.map(lambda total, x: total.astype(x.dtype), totals, inputs)
    return _SplitWeights(totals.weights, None), totals.rows, totals.gates, None


def _tiled_forward(tiling: Tiling, expert: OneExpert, *args: Any) -> tuple[Rows, Any]:
    with exact_activations():  # as the backward pass has them
        return _tiled(tiling, expert, *args), args


_tiled.defvjp(_tiled_forward, _tiled_backward)


def _fold_tiles(
    tiling: Tiling,
    chosen: Choices,
    num_experts: int,
    add_tile: Callable[[T, _Tile], T],
    start: Callable[[], T],
) -> T:
    """Sort the choices by expert, cut each expert's into tiles, and pass each to `add_tile`."""
    size = tiling.size
    num_rows, top_k = chosen.shape
    order, loads = _sort_by_expert(chosen, num_experts)
    tile_counts = -(-loads // size)
    row_ends = jnp.cumsum(loads)
    tile_ends = jnp.cumsum(tile_counts)

    def step(index: jax.Array, total: T) -> T:
        expert = (tile_ends[:-1] <= index).sum()  # a spare tile is the last expert's, and is empty
        earlier_tiles = index - (tile_ends - tile_counts)[expert]
        places = (row_ends - loads)[expert] + earlier_tiles * size + jnp.arange(size)
        tokens, ranks = jnp.divmod(order.take(places, mode="clip"), top_k)
        tokens = jnp.where(places < row_ends[expert], tokens, num_rows)
        return add_tile(total, _Tile(expert, tokens, ranks))

    def most_tiles(choices: int) -> int:
        """Each expert's last tile may have a single row, and no row chooses an expert twice."""
        if_last_tiles_are_emptiest = (choices + num_experts * (size - 1)) // size
        return min(choices, if_last_tiles_are_emptiest, num_experts * -(-num_rows // size))

    even_load = -(-chosen.size // tiling.devices)
    count = Count(tile_ends[-1], usual=most_tiles(even_load), most=most_tiles(chosen.size))
    return tiling.loop(count, step, start)


def _sort_by_expert(chosen: Choices, num_experts: int) -> tuple[jax.Array, Loads]:
    """The order that sorts the flattened choices, and each expert's load. Others' come last."""
    flat = jnp.where(_is_here(chosen, num_experts), chosen, num_experts).ravel()
    return jnp.argsort(flat), jnp.bincount(flat, length=num_experts + 1)[:-1]


def _is_here(chosen: Choices, num_experts: int) -> Bool[Array, "rows top_k"]:
    return (chosen >= 0) & (chosen < num_experts)


def _weighted_sum(results: Float[Array, "rows*top_k width"], gates: Gates) -> Rows:
    return (gates[..., None] * results.reshape(*gates.shape, -1)).sum(axis=1).astype(results.dtype)


def _entry(index: jax.Array, x: jax.Array) -> jax.Array:
    """`x[index]`."""
    if x.dtype != jnp.bfloat16:
        return jax.lax.dynamic_index_in_dim(x, index, 0, keepdims=False)
    # Slice it as bits, or XLA's CPU backend widens the whole array first.
    _, x = jax.lax.optimization_barrier((index, x))
    return _entry(index, x.view(jnp.uint16)).view(x.dtype)


def _add_at(index: jax.Array, total: jax.Array, x: jax.Array) -> jax.Array:
    old = jax.lax.dynamic_index_in_dim(total, index, 0)
    return jax.lax.dynamic_update_index_in_dim(total, old + x, index, 0)


def _num_experts(weights: Weights) -> int:
    return len(jax.tree.leaves(weights)[0])
