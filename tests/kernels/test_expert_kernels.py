"""Each kernel for the experts' product on the CPU, against a loop over tokens in torch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxmodels as jm
from jaxmodels.kernels import experts
from jaxmodels.kernels.cpu import Cpu
from jaxmodels.kernels.experts import Tiling
from jaxmodels.kernels.loops import padded_loop
from jaxmodels.sharding.layout import DeviceType
from tests.common import assert_close

ROWS, WIDTH, INNER, COUNT = 11, 16, 6, 4
RNG = np.random.default_rng(0)
SHAPES = [(INNER, WIDTH), (WIDTH, INNER), (WIDTH,)]  # of up, down and down's bias
WEIGHTS = tuple(RNG.normal(0, 0.4, (COUNT, *shape)) for shape in SHAPES)
INPUTS = jax.tree.map(np.float32, (WEIGHTS, RNG.normal(size=(ROWS, WIDTH)), RNG.random((ROWS, 2))))
# Expert 0 has most of the rows and expert 2 has none. -1 and 5 are other devices'.
CHOSEN = np.int32([[0, [1, 3, -1, 5][row % 4]] for row in range(ROWS - 1)] + [[-1, 4]])


def one(weights, rows):
    return jnp.tanh(rows @ weights[0].T) @ weights[1].T + weights[2]


def together(grouping, weights, rows):
    up, down, bias = weights
    return grouping.matmul(jnp.tanh(grouping.matmul(rows, up)), down) + grouping.take(bias)


def skipping_matmul(rows, matrices, numbers):
    """As the native kernel does, it gives zeros for a row whose expert isn't here."""
    is_here = (numbers >= 0) & (numbers < COUNT)
    return is_here[:, None] * experts.gathered_dot(rows, matrices, numbers.clip(0, COUNT - 1))


KERNELS = {
    "dense": partial(experts.dense_experts, one),
    "tiles of 1": partial(experts.tiled_experts, Tiling(1), one),
    "tiles of 4": partial(experts.tiled_experts, Tiling(4), one),
    "tiles in a padded loop": partial(experts.tiled_experts, Tiling(4, padded_loop), one),
    "more tiles than usual": partial(experts.tiled_experts, Tiling(2, padded_loop, 8), one),
    "batched": partial(experts.batched_experts, together),
    "ragged": partial(experts.ragged_experts, experts.ragged_dot, together),
    "grouped": partial(experts.grouped_experts, skipping_matmul, together),
    "gathered": partial(experts.gathered_experts, experts.gathered_dot, together),
    "gathered on a CPU": partial(
        experts.gathered_experts, Cpu(DeviceType("cpu")).gathered_matmul, together
    ),
}


def in_torch(up, down, bias, rows, gates):
    def row(x, gates, chosen):
        own = [(gate, n) for gate, n in zip(gates, chosen, strict=True) if 0 <= n < COUNT]
        return sum((gate * (down[n] @ torch.tanh(up[n] @ x) + bias[n]) for gate, n in own), 0 * x)

    return torch.stack([row(*each) for each in zip(rows, gates, CHOSEN, strict=True)])


COTANGENT = INPUTS[1][::-1].copy()


@pytest.fixture(scope="module")
def expected():
    """The value, the gradients, and the change along the inputs themselves."""
    inputs = tuple(map(torch.tensor, jax.tree.leaves(INPUTS)))
    value, gradients = torch.autograd.functional.vjp(in_torch, inputs, torch.tensor(COTANGENT))
    return value, *gradients, torch.autograd.functional.jvp(in_torch, inputs, inputs)[1]


@pytest.mark.parametrize("kernel", KERNELS)
def test_values_and_derivatives_are_torchs(kernel, expected):
    def ours(*inputs):
        return KERNELS[kernel](*inputs, CHOSEN)

    @jax.jit
    def with_derivatives(*inputs):
        _, pull_back = jax.vjp(ours, *inputs)
        return ours(*inputs), pull_back(COTANGENT), jax.jvp(ours, inputs, inputs)[1]

    for actual, wanted in zip(jax.tree.leaves(with_derivatives(*INPUTS)), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("kernel", ["tiles of 4", "gathered on a CPU"])
def test_sixteen_bit_weights_are_read_as_what_they_are(kernel):
    weights, rows = jax.tree.map(jnp.bfloat16, INPUTS[:2])
    exact = (torch.tensor(np.float32(x)) for x in (*weights, rows, INPUTS[2]))
    result = jax.jit(KERNELS[kernel])(weights, rows, INPUTS[2], CHOSEN)
    assert_close(result, in_torch(*exact), atol=0.03)


def test_the_work_follows_the_choices_and_not_the_number_of_experts():
    used = []

    def counting(weights, rows):
        jax.debug.callback(lambda number: used.append(int(number)), weights)
        return rows

    chosen = np.int32([[7, 300]] * 5 + [[7, 20]])
    rows, gates = np.ones((6, 2), np.float32), np.ones((6, 2), np.float32)
    weights = np.arange(512.0)
    tiled = jax.jit(partial(experts.tiled_experts, Tiling(4), counting))
    jax.block_until_ready(tiled(weights, rows, gates, chosen))
    jax.effects_barrier()
    assert sorted(used) == [7, 7, 20, 300, 300]


@jax.jit
def scaled_in_a_padded_loop(*arguments):
    return experts.tiled_experts(Tiling(4, padded_loop), jnp.multiply, *arguments)


@pytest.mark.parametrize("loads", [(5, 5, 1), (9, 1, 1), (0, 11, 0)])
def test_a_padded_loop_has_room_for_the_most_tiles_that_rows_can_fill(loads):
    chosen, gates = np.repeat(np.arange(3), loads)[:, None], np.ones((11, 1), np.float32)
    factors, rows = np.float32([2, 3, 5]), np.ones((11, 2), np.float32)
    assert_close(scaled_in_a_padded_loop(factors, rows, gates, chosen), factors[chosen] * rows)


def test_the_load_balancing_loss_of_an_even_load_is_top_k():
    logits = np.float32([[[1, 1, 0, 0], [0, 0, 1, 1], [9, 8, 0, 0]]])
    loss = jax.jit(jm.load_balancing_loss, static_argnums=1)
    assert_close(loss([logits], 2, np.int32([[1, 1, 0]])), 2)
    # With the third token, the first two experts get two thirds of the tokens and of the scores.
    assert_close(loss([logits], 2), 4 * (4 / 9 + 1 / 9), atol=1e-3)
