"""`jm.analyze` on small functions whose answers are known by hand."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmodels as jm
from tests.common import mesh, seeded_llama, token_ids

pytestmark = pytest.mark.wheel


def array(*shape, split=None):
    sharding = None if split is None else NamedSharding(mesh(4, 2), split)
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)


def pin(x, *spec):
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh(4, 2), P(*spec)))


def summary(report):
    return [(each.kind, each.axes, each.bytes, each.count) for each in report.collectives]


def test_a_row_parallel_product_is_one_all_reduce_traced_to_its_line():
    def project(weight, x):
        with jax.named_scope("down"):
            return x @ weight

    report = jm.analyze(project, array(16, 8, split=P("tp")), array(6, 16, split=P("dp", "tp")))
    assert summary(report) == [("all-reduce", ("tp",), 3 * 8 * 4, 1)]
    assert report.collectives[0].module == "down"
    assert report.collectives[0].source == f"{__file__}:{project.__code__.co_firstlineno + 2}"
    weight, x = report.variables
    assert (weight.name, weight.mesh_axes, weight.bytes) == ("weight", (("tp",), ()), 4 * 8 * 4)
    assert (x.shape, x.bytes) == ((6, 16), 3 * 4 * 4)
    report.assert_collectives(all_reduce=1, axes=["tp"], max_bytes=96)
    report.assert_no_gathered_weights()


def test_a_bad_sharding_shows_as_a_gathered_weight_and_a_gathered_activation_does_not():
    def bad(params, x):  # the rows of x and the columns of the weight both want tp
        return pin(x @ (2 * params["w"].T), "tp")

    args = {"w": array(64, 8, split=P("tp"))}, array(1024, 8, split=P("tp"))
    report = jm.analyze(bad, *args)
    assert summary(report) == [("all-gather", ("tp",), 64 * 8 * 4, 1)]
    with pytest.raises(AssertionError, match=r"params\['w'\] is gathered"):
        report.assert_no_gathered_weights()
    assert "GATHERS params['w']" in str(report)
    jm.analyze(bad, *args, variables=1).assert_no_gathered_weights()
    fine = jm.analyze(lambda p, x: pin(pin(x @ p["w"].T, None, "tp")), args[0], array(2, 8))
    fine.assert_collectives(all_gather=1)
    fine.assert_no_gathered_weights()


def test_loops_multiply_counts_and_a_weight_is_followed_into_them():
    def layers(weights, x):
        def inner(x, weight):
            return pin(jnp.tanh(x @ pin(pin(weight, "dp"))), "dp"), None

        return jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.scan(inner, x, weights)[0], x)

    weights, x = array(3, 8, 8, split=P(None, "dp")), array(4, 8, split=P("dp"))
    report = jm.analyze(layers, weights, x, variables=0)
    report.assert_operations(dot_general=15, tanh=15, scan=6)
    assert summary(report) == [("all-gather", ("dp",), 8 * 8 * 4, 15)]
    assert report.collectives[0].gathered_weights == ("weights",)
    assert "FLOPs of a loop" in report.notes[0]


def test_a_loop_of_unknown_length_cannot_pass_for_a_budget():
    def grow(x):
        return jax.lax.while_loop(lambda x: x.sum() < 100, lambda x: 2 * x, x)

    report = jm.analyze(grow, array(8, split=P("tp")))
    assert summary(report) == [("all-reduce", ("tp",), 4, None)]
    with pytest.raises(AssertionError, match="unknown length"):
        report.assert_collectives()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (partial(jax.lax.psum, axis_name=("dp", "tp")), ("all-reduce", ("dp", "tp"), 64)),
        (partial(jax.lax.all_gather, axis_name="dp"), ("all-gather", ("dp",), 128)),
        (
            partial(jax.lax.psum_scatter, axis_name="tp", tiled=True),
            ("reduce-scatter", ("tp",), 16),
        ),
        (lambda x: jax.lax.all_to_all(x, "tp", 0, 1, tiled=True), ("all-to-all", ("tp",), 64)),
        (lambda x: jax.lax.ppermute(x, "dp", [(0, 1)]), ("collective-permute", ("dp",), 64)),
        (lambda x: sum(jax.lax.psum((x, x[0] ** 2), "tp")), ("all-reduce", ("tp",), 64 + 16)),
    ],
)
def test_every_kind_is_found_with_its_axes_and_bytes(function, expected):
    specs = {"in_specs": P("dp", "tp"), "out_specs": P("dp", "tp")}
    mapped = jax.shard_map(function, mesh=mesh(4, 2), check_vma=False, **specs)
    assert summary(jm.analyze(mapped, array(8, 16))) == [(*expected, 1)]


def test_operations_are_counted_through_calls_and_branches():
    twice = jax.jit(lambda x: jnp.sin(jnp.sin(x)))

    def f(x, flag):
        return jax.lax.cond(flag, twice, lambda x: jnp.cos(jnp.sin(x)), jax.checkpoint(twice)(x))

    report = jm.analyze(f, array(3), True)
    report.assert_operations(sin=4, cos=1, cond=1, jit=0)
    with pytest.raises(AssertionError, match="sin: expected 3, found 4"):
        report.assert_operations(sin=3)


def test_saved_tensors_follow_the_differentiated_arguments_and_rematerialization():
    def f(weight, x):
        return jnp.exp(x @ weight)

    def saved(function, wrt):
        report = jm.analyze(function, array(8, 5), array(3, 8), wrt=wrt)
        return {each.origin: (each.shape, each.bytes, each.is_argument) for each in report.saved}

    weight, x, result = ((8, 5), 160, True), ((3, 8), 96, True), ((3, 5), 60, False)
    assert saved(f, 0) == {"x": x, "exp": result}
    assert saved(f, 1) == {"weight": weight, "exp": result}
    assert saved(jax.jit(f), (0, 1)) == {"weight": weight, "x": x, "exp": result}
    assert saved(jax.checkpoint(f), 0) == {"weight": weight, "x": x}
    report = jm.analyze(f, array(8, 5), array(3, 8), wrt=0)
    report.assert_saved(max_bytes=60)
    with pytest.raises(AssertionError, match="60 bytes are saved"):
        report.assert_saved(max_bytes=59)


def test_flops_and_memory_are_for_one_device():
    weight, x = array(32, 64, split=P(None, "tp")), array(16, 32, split=P("dp"))
    report = jm.analyze(lambda w, x: x @ w, weight, x)
    assert report.flops == 2 * 8 * 32 * 16
    assert (report.memory.arguments, report.memory.outputs) == ((32 * 16 + 8 * 32) * 4, 8 * 16 * 4)
    report.assert_memory(max_bytes=report.memory.total)
    with pytest.raises(AssertionError, match="over the limit"):
        report.assert_memory(max_bytes=3000)


def test_a_jitted_function_keeps_its_options():
    scale = jax.jit(lambda mode, x, unused: x * len(mode), static_argnums=0, donate_argnums=1)
    report = jm.analyze(scale, "abc", jnp.ones(8), jax.random.key(0))
    assert [each.name for each in report.variables] == ["x", "unused"]
    assert report.memory.donated == 32


def test_any_nnx_module_is_its_own_first_argument():
    report = jm.analyze(nnx.Linear(4, 6, rngs=nnx.Rngs(0)), jnp.ones((2, 4)))
    assert [(each.name, each.bytes) for each in report.variables] == [("bias", 24), ("kernel", 96)]
    assert [each.shape for each in report.inputs] == [(2, 4)]


def test_a_model_reports_its_named_axes_and_the_module_behind_each_collective():
    model = seeded_llama(mesh(8))
    report = jm.analyze(model.model, token_ids(1, 4))
    table = report.variables[0]
    assert (table.name, table.axes) == ("embed_tokens.weight", ("vocab", "embed"))
    assert (table.shape, table.bytes) == ((104, 72), 13 * 72 * 4)
    blocks = [f"layers.{i}/{part}" for i in (0, 1) for part in ("attention", "feed_forward")]
    assert [(c.module, c.axes) for c in report.collectives] == [
        (module, ("tp",)) for module in ("embedding", *blocks)
    ]
    assert json.loads(json.dumps(report.to_dict()))["collectives"][0]["kind"] == "all-reduce"
    assert "layers.*/attention" in str(report)
    assert "layers.*/attention</td>" in report._repr_html_()
    for budget, message in [
        ({"all_reduce": 4}, "expected 4, found 5"),
        ({}, "expected 0, found 5"),
        ({"all_reduce": 5, "axes": ["dp"]}, "over tp"),
        ({"all_reduce": 5, "max_bytes": 5759}, "5,760 bytes"),
    ]:
        with pytest.raises(AssertionError, match=message):
            report.assert_collectives(**budget)
    assert "closes over" in jm.analyze(lambda ids: model(ids), token_ids(1, 4)).notes[0]


def test_mistakes_are_named():
    for call, message in [
        (lambda: jm.analyze(jnp.sin, array(2), wrt=1), "from 0 to 0"),
        (lambda: jm.analyze(lambda x, mode: x, array(2), "fast"), "functools.partial"),
        (lambda: jm.analyze(array(2)), "function first"),
        (lambda: jm.analyze(jnp.sin, array(2)).assert_saved(max_bytes=0), "wrt="),
        (lambda: jm.analyze(jnp.sin, array(2)).assert_collectives(allreduce=0), "'all_reduce'"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            call()
