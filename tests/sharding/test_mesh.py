import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxmodels as jm
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.mesh import device_grid, mesh_shape
from tests.common import assert_close, mesh, token_ids
from tests.marks import exhaustive
from tests.references import greedy, run, tiny


def test_a_mesh_has_auto_axes_and_takes_the_devices_it_needs():
    made = jm.make_mesh(tp=3, dp=2)
    assert dict(made.shape) == {"dp": 2, "tp": 3}
    assert made.axis_types == (AxisType.Auto, AxisType.Auto)


class Gpu:
    platform = device_kind = "gpu"

    def __init__(self, id):
        self.id, self.process_index, self.slice_index = id, id // 2, id // 2


def test_gpus_on_several_nodes_make_a_mesh_with_tp_inside_each():
    made = jm.make_mesh(tp=2, dp=2, devices=[Gpu(id) for id in range(4)])
    assert [[gpu.slice_index for gpu in row] for row in made.devices] == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.make_mesh(tp=4, dp=4), r"need 16 devices, but only 8.*emulate_devices\(16\)"),
        (lambda: jm.make_mesh(tp=0), "tp must be a whole number of at least 1"),
        (lambda: jm.make_mesh(dp=1.5), "dp must be a whole number"),
        (lambda: jm.emulate_devices(16), r"Restart.*emulate_devices\(16\) first"),
        (lambda: Axis("head", 4), "did you mean 'heads'"),
        (lambda: Layout().sharding("vocabb"), "did you mean 'vocab'"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    jax.devices()
    with pytest.raises(jm.JaxModelsError, match=message):
        call()


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (jm.Rules(), "nothing goes on 'model'"),
        (jm.Rules.using(tp="modle", dp="data"), "'modle', which isn't an axis"),
        (jm.Rules.using(tp="model", dp="model"), "batch and mlp both go on 'model'"),
    ],
)
def test_rules_that_do_not_fit_the_mesh_are_refused(rules, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load(tiny(), mesh=jax.make_mesh((2, 4), ("data", "model")), rules=rules)


@pytest.mark.parametrize(
    ("tp", "kv_heads", "group", "expected"),
    [
        (2, 3, 3, (2, 1)),
        (4, 3, 3, (4, 1)),
        (8, 3, 3, (4, 2)),
        (4, 1, 8, (1, 4)),
        (8, 2, 1, (8, 1)),  # one query head can't be split
        (16, 8, 8, (8, 2)),  # Llama 70B
    ],
)
def test_spare_devices_split_the_query_heads_of_a_group(tp, kv_heads, group, expected):
    abstract = jax.sharding.AbstractMesh((tp,), ("tp",))
    layout = Layout.resolve(abstract, jm.Rules(), kv_heads, group)
    assert (layout.shards("kv_heads"), layout.shards("heads")) == expected
    assert layout.shards("mlp") == tp


@pytest.mark.parametrize(
    ("shape", "rules"),
    [
        exhaustive({"tp": 4}, None),
        ({"model": 4, "data": 2}, jm.Rules.using(tp="model", dp="data")),
        ({"tp": 8}, jm.Rules(vocab=None, heads=None)),
        ({"tp": 2, "other": 3}, jm.Rules(mlp="other")),
    ],
)
def test_any_explicit_mesh_works_through_the_rules(shape, rules):
    explicit = jax.make_mesh(tuple(shape.values()), tuple(shape))
    model, ids = jm.load(tiny(), mesh=explicit, rules=rules), token_ids(2, 5)
    assert_close(model(ids).logits, run(tiny(), ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("tp", [2, exhaustive(8)])
def test_explicitly_sharded_inputs_and_an_ambient_mesh_work(tp):
    explicit, ids = jax.make_mesh((8 // tp, tp), ("dp", "tp")), token_ids(4, 5)
    expected = run(tiny(), ids).logits
    placed = jax.device_put(ids, NamedSharding(explicit, PartitionSpec("dp")))
    assert_close(jm.load(tiny(), mesh=explicit)(placed).logits, expected)
    with jax.set_mesh(explicit):
        model = jm.load(tiny(), mesh=explicit)
        assert_close(model(ids).logits + 1, expected + 1)
        assert_close(jax.jit(lambda m, x: m(x).logits + 1)(model, placed), expected + 1)
        (result,) = jm.Generator(model).generate(ids[:1], max_new_tokens=3)
        state = jm.decode_step(model, jm.prefill(model, ids, model.new_cache(4, 8)))
    assert result.token_ids == greedy(tiny(), ids[0], 3)
    assert np.asarray(state.token)[0] == result.token_ids[1]


@pytest.mark.slow
def test_resharding_pads_anew_and_keeps_every_bit():
    reference = tiny(attention_bias=True, mlp_bias=True)
    model, ids = jm.load(reference), token_ids(2, 5)
    model.generation_config = {"top_k": 7}
    for target in [mesh(8), mesh(3, 2), None]:
        model = jm.reshard(model, target)
        assert model.mesh == target
        assert model.generation_config == {"top_k": 7}
        assert_close(model(ids).logits, run(reference, ids).logits)
        weights = model.state_dict()
        assert weights.keys() == reference.state_dict().keys()
        for name, expected in reference.state_dict().items():
            np.testing.assert_array_equal(weights[name], expected)


@pytest.mark.parametrize("link", ["slice_index", "process_index"])
def test_the_talkative_axes_stay_within_a_slice_or_a_host(link):
    class Device:
        platform, device_kind, slice_index, process_index = "gpu", "H100", 0, 0

    devices = [Device() for _ in range(32)]
    for number, device in enumerate(devices):
        device.id = number
        setattr(device, link, number % 4)  # four groups of eight, in the worst order
    shape = mesh_shape({"tp": 2, "ep": 2, "fsdp": 4, "pp": 2})
    groups = np.vectorize(lambda each: getattr(each, link))(
        device_grid((*shape.values(),), devices)
    )
    crossing = [name for dim, name in enumerate(shape) if np.ptp(groups, axis=dim).any()]
    assert crossing == ["pp", "fsdp"]
