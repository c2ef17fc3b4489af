"""A convolution along the tokens gets one device's gradient on any mesh, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmodels as jm
from jaxmodels.layers.context import Context
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.tokens import constrain_stream
from tests.common import assert_close

pytestmark = pytest.mark.wheel
X = np.random.default_rng(0).normal(size=(2, 16, 8)).astype(np.float32)


class Convolving(nnx.Module):
    def __init__(self, layout):
        self.conv, self.layout = nnx.Conv(8, 8, 3, padding="CAUSAL", rngs=nnx.Rngs(0)), layout

    def __call__(self, x, context, cache):
        return constrain_stream(self.layout, self.conv(x)), cache


def loss(stack):
    return jnp.sin(stack(X, Context.unpadded(2, 16, is_causal=True)).hidden_states[-1]).sum()


def stack_on(**sizes):
    layout = Layout.resolve(jm.make_mesh(**sizes) if sizes else None, jm.Rules(), 2, 1)
    return BlockList([Convolving(layout)], layout)


@pytest.mark.parametrize("sizes", [{"cp": 2, "dp": 2}, {"cp": 2, "tp": 2}], ids=str)
def test_the_kernels_gradient_is_right_or_refused(sizes):
    stack, gradient = stack_on(**sizes), jax.jit(jax.grad(loss))
    assert_close(jax.jit(loss)(stack), loss(stack_on()))
    if "tp" in sizes and jax.__version_info__ < (0, 12):
        with pytest.raises(jm.JaxModelsError, match="A Convolving has a convolution"):
            gradient(stack)
    else:
        assert_close(gradient(stack)[0].conv.kernel[...], gradient(stack_on())[0].conv.kernel[...])
