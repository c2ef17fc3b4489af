"""Sending each token through its experts, on one device, and adding up what they return.

No token is dropped (Gale et al., 2022). The fast forms sort the tokens by expert and multiply them
in groups, so their work follows the experts that were chosen and not those that exist.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.derivatives import with_own_gradient
from jaxmodels.kernels.dot import Rows, dot, precision_for, zeros_after
from jaxmodels.kernels.loops import Count, Loop, exact_loop
from jaxmodels.quantization.format import Quantized

Expert = Callable[[Any, Rows], Rows]  # of one expert's weights. All experts' have a leading axis
Matrices = Float[Array, "experts out in"]
# All experts at once, given a `product(rows, matrices)` that takes each row's own matrix.
Experts = Callable[[Callable, Any, Rows], Rows]
Gates = Float[Array, "rows top_k"]  # what each chosen expert's result is multiplied by
Choices = Int[Array, "rows top_k"]  # a number that isn't one of this device's experts adds nothing


def dense_experts(expert: Expert, weights: Any, rows: Rows, gates: Gates, chosen: Choices) -> Rows:
    """Every expert on every row. This is the reference form."""

    def add(total: jax.Array, each: tuple) -> tuple[jax.Array, None]:
        number, own = each
        gate = jnp.where(chosen == number, gates, 0).sum(axis=1, keepdims=True)
        return total + gate * expert(own, rows), None

    numbered = jnp.arange(_count(weights)), weights
    return jax.lax.scan(add, jnp.zeros(rows.shape, jnp.float32), numbered)[0].astype(rows.dtype)


def ragged_experts(
    experts: Experts, weights: Any, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """For a compiler with a grouped matmul."""
    order, sizes = _sorted(chosen, _count(weights))

    def product(x: Rows, matrices: Matrices) -> Rows:
        by_input = matrices.astype(x.dtype).swapaxes(1, 2)
        return jax.lax.ragged_dot(x, by_input, sizes, precision_for(x.dtype), x.dtype)

    is_used = (jnp.arange(len(order)) < sizes.sum())[:, None]  # the kernel leaves the rest unset
    results = experts(product, weights, jnp.where(is_used, rows[order // chosen.shape[1]], 0))
    return _combined(jnp.where(is_used, results, 0)[jnp.argsort(order)], gates)


def gathered_experts(
    form: Callable, experts: Experts, weights: Any, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """For a decode step, with no loop. `form` takes the arguments of `gathered_dot`."""
    is_here = (chosen >= 0) & (chosen < _count(weights))
    # XLA can't fuse a sort, and so won't work the numbers out again for every weight that it reads.
    numbers, gates = jax.lax.sort_key_val(
        jnp.where(is_here, chosen, 0), jnp.where(is_here, gates, 0)
    )

    def product(x: Rows, matrices: Matrices) -> Rows:
        return _in_form(form, x, matrices, numbers.ravel()).astype(x.dtype)

    results = experts(product, weights, rows.repeat(chosen.shape[1], axis=0))
    return _combined(results, gates)


def batched_experts(
    experts: Experts, weights: Any, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """All experts on all rows at once, for so few rows that reading the weights takes the time."""
    count = _count(weights)
    is_chosen = chosen == jnp.arange(count)[:, None, None]  # (experts, rows, top_k)

    def product(x: Rows, matrices: Matrices) -> Rows:
        by_expert = x.reshape(count, len(rows), -1), matrices.astype(x.dtype)
        return jax.lax.collapse(jax.vmap(partial(dot, dtype=x.dtype))(*by_expert), 0, 2)

    # An expert gets zeros in place of the rows that didn't choose it, on which it might overflow.
    inputs = jnp.where(is_chosen.any(axis=2, keepdims=True), rows, 0)
    results = experts(product, weights, jax.lax.collapse(inputs, 0, 2)).reshape(inputs.shape)
    shares = jnp.where(is_chosen, gates, 0).sum(axis=2, keepdims=True)
    return (shares * results).sum(axis=0).astype(rows.dtype)


def grouped_experts(
    kernel: Callable, experts: Experts, weights: Any, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """For a `kernel` that sorts the rows by expert itself, and skips those that have none here."""

    def product(x: Rows, matrices: Matrices | Quantized) -> Rows:
        return kernel(x, matrices, chosen.ravel().astype(jnp.int32)).astype(x.dtype)

    return _combined(experts(product, weights, rows.repeat(chosen.shape[1], axis=0)), gates)


def gathered_dot(rows: Rows, matrices: Matrices, numbers: Int[Array, " rows"]) -> jax.Array:
    """Each row times the matrix of its number, in float32. A GPU fuses this into one pass."""
    own = matrices.at[numbers].get(mode="promise_in_bounds").astype(rows.dtype)
    return (own.astype(jnp.float32) * rows[:, None]).sum(axis=2)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_form(form: Callable, rows: Rows, matrices: Matrices, numbers: jax.Array) -> jax.Array:
    return form(rows, matrices, numbers)


_in_form.defjvp(lambda form, primals, tangents: jax.jvp(gathered_dot, primals, tangents))


class Tiling(NamedTuple):
    """How `tiled_experts` cuts up its work."""

    size: int  # the rows of a tile
    loop: Loop = exact_loop
    devices: int = 1  # that the experts are spread over, of which this is one


def tiled_experts(
    tiling: Tiling, expert: Expert, weights: Any, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """A loop over tiles of rows that share an expert.

    The backward pass computes each tile again, so nothing is kept but the rows themselves.
    """
    leaves, structure = jax.tree.flatten(weights, is_leaf=lambda x: isinstance(x, Quantized))
    is_coded = [isinstance(leaf, Quantized) for leaf in leaves]

    def apply(own: tuple[tuple, tuple], rows: Rows) -> Rows:
        plain, coded = map(iter, own)
        in_order = [next(coded if each else plain) for each in is_coded]
        return expert(jax.tree.unflatten(structure, in_order), rows)

    def called(form: Callable, inputs: tuple, others: tuple) -> Rows:
        (rows, gates, *plain), (chosen, coded) = inputs, others
        return form(apply, (tuple(plain), coded), rows, gates, chosen)

    plain = (leaf for leaf in leaves if not isinstance(leaf, Quantized))
    return with_own_gradient(
        partial(called, partial(_tiled, tiling)),
        partial(called, dense_experts),
        (rows, gates, *plain),
        (chosen, tuple(leaf for leaf in leaves if isinstance(leaf, Quantized))),
    )


class _Tile(NamedTuple):
    expert: Int[Array, ""]
    # Each row's token, and which of the token's choices it is. Spare rows have no valid token.
    tokens: Int[Array, " size"]
    ranks: Int[Array, " size"]

    def rows_of(self, x: jax.Array) -> jax.Array:
        return x.at[self.tokens].get(mode="fill", fill_value=0)

    def gates_of(self, gates: Gates) -> Float[Array, "size 1"]:
        return gates.at[self.tokens, self.ranks].get(mode="fill", fill_value=0)[:, None]

    def weights_of(self, weights: Any) -> Any:
        return jax.tree.map(partial(_entry, self.expert), weights)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled(
    tiling: Tiling, expert: Expert, weights: tuple, rows: Rows, gates: Gates, chosen: Choices
) -> Rows:
    """`weights` are a pair: the plain ones, and the quantized ones, which have no gradient."""

    def add(total: jax.Array, tile: _Tile) -> jax.Array:
        results = tile.gates_of(gates) * expert(tile.weights_of(weights), tile.rows_of(rows))
        return total.at[tile.tokens].add(results, mode="drop")

    zeros = partial(zeros_after, rows, rows.shape, jnp.float32)
    return _over_tiles(tiling, chosen, _count(weights), add, zeros).astype(rows.dtype)


def _tiled_backward(tiling: Tiling, expert: Expert, saved: tuple, gradient: Rows) -> tuple:
    weights, rows, gates, chosen = saved

    def add(totals: tuple, tile: _Tile) -> tuple:
        plain, coded = tile.weights_of(weights)
        own = plain, tile.rows_of(rows), tile.gates_of(gates)
        pull_back = jax.vjp(lambda plain, x, gate: gate * expert((plain, coded), x), *own)[1]
        of_weights, of_rows, of_gates = pull_back(tile.rows_of(gradient).astype(gates.dtype))
        return (
            jax.tree.map(partial(_add_at, tile.expert), totals[0], of_weights),
            totals[1].at[tile.tokens].add(of_rows, mode="drop"),
            totals[2].at[tile.tokens, tile.ranks].add(of_gates[:, 0], mode="drop"),
        )

    inputs = weights[0], rows, gates
    zeros = partial(jax.tree.map, lambda x: zeros_after(gradient, x.shape, jnp.float32), inputs)
    totals = _over_tiles(tiling, chosen, _count(weights), add, zeros)
    of_weights, of_rows, of_gates = jax.tree.map(lambda g, x: g.astype(x.dtype), totals, inputs)
    return (of_weights, None), of_rows, of_gates, None


_tiled.defvjp(lambda tiling, expert, *args: (_tiled(tiling, expert, *args), args), _tiled_backward)


def _over_tiles(
    tiling: Tiling, chosen: Choices, experts: int, add: Callable, start: Callable
) -> Any:
    size = tiling.size
    order, sizes = _sorted(chosen, experts)
    tiles = -(-sizes // size)
    last_rows, last_tiles = jnp.cumsum(sizes), jnp.cumsum(tiles)

    def step(index: jax.Array, total: Any) -> Any:
        expert = (last_tiles[:-1] <= index).sum()  # a spare tile is the last expert's, and is empty
        earlier_tiles = index - (last_tiles - tiles)[expert]
        places = (last_rows - sizes)[expert] + earlier_tiles * size + jnp.arange(size)
        tokens, ranks = jnp.divmod(order.take(places, mode="clip"), chosen.shape[1])
        return add(
            total, _Tile(expert, jnp.where(places < last_rows[expert], tokens, len(chosen)), ranks)
        )

    def most_tiles(choices: int) -> int:
        """Each expert's last tile may have a single row, and no row chooses an expert twice."""
        return min((choices + experts * (size - 1)) // size, experts * -(-len(chosen) // size))

    even_share = -(-chosen.size // tiling.devices)
    count = Count(last_tiles[-1], most_tiles(even_share), most_tiles(chosen.size))
    return tiling.loop(count, step, start)


def _sorted(chosen: Choices, experts: int) -> tuple[jax.Array, Int[Array, " experts"]]:
    """The flattened choices in order of their experts, and how many each expert has."""
    flat = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).ravel()
    return jnp.argsort(flat), jnp.bincount(flat, length=experts + 1)[:-1]


def _combined(results: Float[Array, "rows*top_k width"], gates: Gates) -> Rows:
    return (gates[..., None] * results.reshape(*gates.shape, -1)).sum(axis=1).astype(results.dtype)


def _entry(index: jax.Array, x: jax.Array) -> jax.Array:
    if x.dtype != jnp.bfloat16:
        return jax.lax.dynamic_index_in_dim(x, index, 0, keepdims=False)
    # As bits, or XLA's CPU backend widens the whole array to take a slice of it.
    return _entry(index, jax.lax.optimization_barrier((index, x))[1].view(jnp.uint16)).view(x.dtype)


def _add_at(index: jax.Array, total: jax.Array, x: jax.Array) -> jax.Array:
    old = jax.lax.dynamic_index_in_dim(total, index, 0)
    return jax.lax.dynamic_update_index_in_dim(total, old + x, index, 0)


def _count(weights: Any) -> int:
    return len(jax.tree.leaves(weights)[0])
