"""Seeded cases, each held against the plain layer."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxmodels as jm
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.linear import Linear
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Builder
from tests.common import mesh
from tests.marks import exhaustive, sweep
from tests.references import tiny

MODES = ["output_channels", "reducing_dim", "input_rows"]
WRAPPERS = {mode: partial(jm.SerializedLinear.from_model, mode=mode) for mode in MODES}
WRAPPERS |= {"split": jm.SplitProjection.from_model, "table": jm.SerializedEmbedding.from_model}


def case(seed, table, devices=None):
    """A layer, an input and a factor. Eight seeds in a row cover every kind, dtype and bias."""
    rng, rngs = np.random.default_rng(seed), nnx.Rngs(seed)
    ours, dtype, bias = seed % 2, jnp.dtype(["float32", "bfloat16"][seed // 2 % 2]), seed // 4 % 2
    inputs, outputs = map(int, rng.integers(17, 40, 2))
    make = Builder(Layout.resolve(devices, jm.Rules(), 8, 1), dtype, rngs, 0.3)
    if table and ours:
        layer = Embedding(make, Axis("vocab", outputs), Axis("embed", inputs))
    elif table:
        layer = nnx.Embed(outputs, inputs, param_dtype=dtype, rngs=rngs)
    elif ours:
        layer = Linear(make, [Axis("embed", inputs)], [Axis("mlp", outputs)], bias=bias)
        layer.bias = make.normal([Axis("mlp", outputs)]) if bias else None
    else:
        options = {"use_bias": bias, "bias_init": nnx.initializers.normal(1), "param_dtype": dtype}
        layer = nnx.Linear(inputs, outputs, **options, rngs=rngs)
    x = rng.integers(outputs, size=(2, 9)) if table else rng.normal(size=(2, 5, inputs))
    return layer, jnp.asarray(x, "int32" if table else dtype), int(rng.integers(2, 6))


def outputs_and_gradients(layer, x, call=lambda layer, x: layer(x)):
    def loss(layer, x):
        y = call(layer, x)
        return (y * jnp.cos(jnp.arange(y.size)).reshape(y.shape)).sum(), y

    wrt = (0,) if x.dtype == "int32" else (0, 1)
    gradients, y = jax.grad(loss, wrt, has_aux=True)(layer, x)
    return y, *gradients


def assert_same(actual, expected):
    """To a few roundings of the largest value, since the pieces sum in another order."""
    y, layer_gradient, *rest = actual
    pairs = zip(
        *map(jax.tree.leaves, ((y, layer_gradient.to_model(), *rest), expected)), strict=True
    )
    for ours, theirs in pairs:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        bound = 4 * float(jnp.finfo(ours.dtype).eps) * np.abs(np.float32(theirs)).max()
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), rtol=0, atol=bound)


jitted = jax.jit(outputs_and_gradients, static_argnames="call")


@pytest.mark.parametrize(
    ("kind", "seed"),
    sweep(
        WRAPPERS,
        range(8),
        quick=list(zip(WRAPPERS, (5, 4, 6, 7, 3), strict=True)),
        # Each kind also gets the opposite layer, dtype and bias.
        slow=list(zip(WRAPPERS, (2, 3, 1, 0, 4), strict=True)),
    ),
)
def test_outputs_and_gradients_are_the_plain_layers_and_weights_come_back(kind, seed):
    layer, x, factor = case(seed, kind == "table")
    serialized = WRAPPERS[kind](layer, factor)
    assert_same(jitted(serialized, x), jitted(layer, x))
    back = serialized.to_model()
    assert jax.tree.structure(back) == jax.tree.structure(layer)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), back, layer)


# Both kinds of layer under each wrapper, and every way of placing.
PLACED = [("split", 3), ("split", 4), ("table", 1), ("table", 6)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        (kind, seed) if (kind, seed) in PLACED else exhaustive(kind, seed)
        for kind in ("split", "table")
        for seed in range(8)
    ],
)
def test_placed_pieces_live_only_on_their_devices_and_compute_the_same(kind, seed):
    (layer, x, _), counts = (
        case(seed, kind == "table"),
        [[2, 2], [3, 1], [0, 4], [1, 0, 3]][seed // 2],
    )
    placed = WRAPPERS[kind](layer, 4).parallelize(counts)
    rows = (
        layer.kernel.shape[1] if isinstance(layer, nnx.Linear) else len(jax.tree.leaves(layer)[0])
    )
    row_bytes = sum(array.nbytes for array in jax.tree.leaves(layer)) // rows
    edges = np.cumsum([0, *counts]) * rows // 4
    expected = {i: n * row_bytes for i, n in enumerate(np.diff(edges)) if n}
    actual = outputs_and_gradients(placed, x)
    for tree in (placed, actual[1]):
        held = Counter()
        for shard in (s for array in jax.tree.leaves(tree) for s in array.addressable_shards):
            held[shard.device.id] += shard.data.nbytes
        assert held == expected
    assert_same(actual, jitted(layer, x))
    jax.tree.map(np.testing.assert_array_equal, placed.to_model(), layer)


def test_only_activations_move_and_each_device_runs_one_function(monkeypatch):
    layer, x, _ = case(4, table=False)
    placed, moved, put = (
        jm.SplitProjection.from_model(layer, 4).parallelize([1, 3]),
        [],
        jax.device_put,
    )
    monkeypatch.setattr(jax, "device_put", lambda x, *a, **k: moved.append(x) or put(x, *a, **k))
    with jax.transfer_guard_device_to_device("disallow"):  # all but those through device_put
        assert placed(x).devices() == {jax.devices()[0]}
    assert {array.shape[:2] for array in jax.tree.leaves(moved)} == {x.shape[:2]}
    assert [len(results) for results in moved if isinstance(results, list)] == [1, 3]
    with pytest.raises(jm.JaxModelsError, match="can't run inside jit"):
        jax.jit(lambda layer: layer(x))(placed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRAPPERS)
def test_on_a_mesh_no_weight_moves(kind):
    layer, x, _ = case(5, kind == "table", mesh(4, 2))
    serialized = WRAPPERS[kind](layer, 3)
    assert_same(jitted(serialized, x), jitted(layer, x))
    jm.analyze(serialized, x).assert_collectives(all_reduce=int(kind == "table"))
    if kind in ("split", "table"):
        back = serialized.parallelize([1, 2]).to_model()
        np.testing.assert_allclose(serialized(x), layer(x), atol=1e-6)
        assert back.weight.sharding == layer.weight.sharding
        np.testing.assert_array_equal(back.weight[...], layer.weight[...])


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [exhaustive(AxisType.Auto), AxisType.Explicit])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_flax_layers_work_on_a_users_mesh(kind, axis_type):
    table, rngs = kind == "table", nnx.Rngs(0)
    layer = nnx.Embed(16, 8, rngs=rngs) if table else nnx.Linear(8, 16, rngs=rngs)
    x = jnp.arange(16).reshape(4, 4) if table else rngs.normal((4, 8))
    devices = jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2)
    sharded = jax.device_put(layer, NamedSharding(devices, PartitionSpec("model")))
    rows = jax.device_put(x, NamedSharding(devices, PartitionSpec("data")))
    actual = jax.jit(lambda layer, x: layer(x))(WRAPPERS[kind](sharded, 3), rows)
    np.testing.assert_allclose(actual, layer(x), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["reducing_dim", "split", exhaustive("output_channels"), exhaustive("input_rows")]
)
def test_the_fused_row_parallel_and_head_layers_of_a_model_can_be_cut(kind):
    model = jm.load(
        tiny(attention_bias=True, num_attention_heads=8, num_key_value_heads=4), mesh=mesh(2)
    )
    attention, rngs = model.model.layers[0].self_attn, nnx.Rngs(0)
    for layer, shape in [
        (attention.qkv_proj, [72]),
        (attention.o_proj, [4, 2, 8]),
        (model.lm_head, [72]),
    ]:
        x, call = rngs.normal((2, 3, *shape)), getattr(type(layer), "attend", type(layer).__call__)
        assert_same(jitted(WRAPPERS[kind](layer, 2), x), jitted(layer, x, call=call))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "split", "local", "placed"),
    sweep(
        [(0, 0, 0), (-17, 2, 15)],
        [False, True],
        slow=[(0, 0, 0, False), (-17, 2, 15, True)],
    ),
)
def test_the_padding_row_goes_to_its_split_and_gets_no_gradient(index, split, local, placed):
    make = Builder(Layout(), jnp.dtype("float32"), nnx.Rngs(0))
    ours = Embedding(make, Axis("vocab", 64), Axis("embed", 2), padding_idx=index)
    for table in (
        jm.SerializedEmbedding.from_model(ours, 4),
        jm.SerializedEmbedding.from_model(nnx.Embed(64, 2, rngs=make.rngs), 4, padding_idx=index),
    ):
        table = table.parallelize([3, 1]) if placed else table
        found = [piece.padding_idx for piece in table.split_embeddings]
        assert found == [local if number == split else None for number in range(4)]
        assert table.to_model().padding_idx == index % 64
        gradient = jax.grad(lambda t: t(np.arange(128).reshape(2, 64) % 64).sum())(table).to_model()
        assert jax.tree.leaves(gradient)[0][:, 0].tolist() == [
            2 * (n != index % 64) for n in range(64)
        ]


@pytest.mark.parametrize("seed", [0, 1])
def test_ids_outside_the_table_do_what_they_do_in_the_plain_one(seed):
    layer, ids = case(seed, table=True)[0], jnp.array([[-99, -1, 0, 99]])
    np.testing.assert_array_equal(jm.SerializedEmbedding.from_model(layer, 3)(ids), layer(ids))


@pytest.mark.parametrize("mode", MODES)
def test_the_matmul_takes_factor_steps_on_inputs_of_any_rank(mode):
    layer = case(4, table=False)[0]
    serialized = jm.SerializedLinear.from_model(layer, 4, mode=mode)
    for leading in [(), (0,), (2, 3, 2)]:
        x = nnx.Rngs(0).normal((*leading, layer.in_features))
        np.testing.assert_allclose(serialized(x), layer(x), atol=1e-5, strict=True)
    jm.analyze(serialized, x).assert_operations(dot_general=4)


def test_steps_lower_the_memory_that_widening_a_weight_takes():
    layer = nnx.eval_shape(lambda: nnx.Linear(512, 8192, param_dtype="float16", rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((16, 512), "float32")
    plain = jm.analyze(layer, x).memory.temporary
    serialized = jm.SerializedLinear.from_model(layer, 16)
    assert jm.analyze(serialized, x).memory.temporary < plain / 4
    backward = jax.grad(lambda layer, x: jnp.square(layer(x)).sum(), (0, 1))
    assert jm.analyze(backward, serialized, x).memory.temporary < plain / 4


@pytest.mark.slow
def test_mistakes_are_named():
    linear, table = nnx.Linear(3, 8, rngs=nnx.Rngs(0)), nnx.Embed(8, 3, rngs=nnx.Rngs(0))
    split = jm.SplitProjection.from_model(linear, 4)
    for mistake, message in [
        (lambda: split.parallelize([2, 1]), r"\[2, 1\] adds up to 3, but the layer has 4"),
        (lambda: split.parallelize([0] * 8 + [4]), "9 entries, but there are only 8"),
        (lambda: split.parallelize([5, -1]), "must list whole numbers"),
        (lambda: split(np.ones(4)), r"end in \(3,\)"),
        (lambda: jm.SplitProjection.from_model(linear, 9), "factor is 9, but .* length of 8"),
        (lambda: jm.SerializedLinear.from_model(linear, 4, "reducing_dim"), "length of 3"),
        (lambda: jm.SerializedLinear.from_model(linear, 0), "factor must be"),
        (lambda: jm.SerializedLinear.from_model(linear, 2, "rows"), "mode 'rows'"),
        (lambda: jm.SerializedEmbedding.from_model(linear, 2), "Expected an nnx.Embed"),
        (lambda: jm.SerializedEmbedding.from_model(table, 2, padding_idx=8), "one of the 8 rows"),
        (lambda: jm.SerializedEmbedding.from_model(table, 2)(np.ones(1)), "must be integers"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            mistake()
