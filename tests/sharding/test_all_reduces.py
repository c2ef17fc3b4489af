"""The all-reduces that are read from a trace, against hand counts and against the compiler."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmodels as jm
from jaxmodels.models.olmo2 import Olmo2Config, Olmo2Model
from jaxmodels.sharding.all_reduces import needed_all_reduces
from tests.common import SIZES, mesh

pytestmark = pytest.mark.wheel


def array(*shape, split=(), dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh(4, 2), P(*split)))


ROWS = array(6, 16, split=["dp"])
UP, DOWN = array(16, 8, split=[None, "tp"]), array(8, 16, split=["tp"])


def feed_forward(x, up, down):
    return jnp.tanh(x @ up) @ down


def norm_of_split_heads(x, up):
    heads = (x @ up).reshape(6, 4, 2).transpose(1, 0, 2)
    return heads.sum(axis=2), heads.max(axis=0)  # within each head, and across them


def five_layers(x, up, down):
    return jax.lax.scan(lambda x, _: (feed_forward(x, up, down), None), x, length=5)[0]


def spelt_out(x):
    def total(shard):
        return jax.lax.psum(shard, "tp")

    return jax.shard_map(total, mesh=mesh(4, 2), in_specs=P("tp"), out_specs=P())(x)


@pytest.mark.parametrize(
    ("function", "args", "sizes_and_counts"),
    [
        (feed_forward, (ROWS, UP, DOWN), [(3 * 16, 1)]),
        (lambda x, up: (x @ up).sum(axis=0), (ROWS, UP), []),  # over dp only
        (norm_of_split_heads, (ROWS, UP), [(3 * 2, 1)]),
        (five_layers, (ROWS, UP, DOWN), [(3 * 16, 5)]),
        (lambda table, ids: table[ids], (DOWN, array(5, dtype="int32")), [(5 * 16, 1)]),
        (spelt_out, (DOWN,), [(2 * 16, 1)]),
    ],
)
def test_a_sum_across_a_split_axis_needs_one(function, args, sizes_and_counts):
    needed = needed_all_reduces(function, args, mesh(4, 2), over=["tp"])
    assert [(all_reduce.size, all_reduce.count) for all_reduce in needed] == sizes_and_counts


def test_they_are_the_compilers_for_norms_across_heads_that_share_devices():
    def hidden_states(model, ids):
        return model(ids).last_hidden_state

    config = Olmo2Config(**SIZES | {"num_hidden_layers": 1})
    model, ids = Olmo2Model(config, rngs=None, mesh=mesh(8)), jax.ShapeDtypeStruct((1, 5), "int32")
    viewed = model.layout.mesh
    needed = needed_all_reduces(hidden_states, (model, ids), viewed, viewed.axis_names)
    # The embedding, twice for the queries' norm and once for the keys', and the two sublayers.
    assert [all_reduce.size for all_reduce in needed] == [5 * 72, 5, 5, 5, 5 * 72, 5 * 72]
    assert [all_reduce.feeds_norm for all_reduce in needed[-2:]] == [True, True]
    sent = sum(collective.bytes for collective in jm.analyze(hidden_states, model, ids).collectives)
    assert sent == 4 * sum(all_reduce.size for all_reduce in needed)
