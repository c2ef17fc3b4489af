"""The `fsdp` axis: any size gives the reference's numbers, and no gradient is summed whole."""

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxmodels as jm
from jaxmodels.modeling.base import Model
from tests.common import assert_close, mesh, token_ids
from tests.marks import exhaustive
from tests.references import build, build_bert, greedy, run, tiny

IDS = token_ids(3, 9)


def spec(param):
    return tuple(param[...].sharding.spec)


def test_the_default_rules_split_matrices_over_it_and_pad_them():
    model = jm.load(tiny(), mesh=mesh(fsdp=5))
    block = model.model.layers[0]
    assert block.mlp.down_proj.weight.shape == (75, 50)  # of a width of 72
    assert spec(block.mlp.down_proj.weight) == ("fsdp", None)
    assert spec(block.input_layernorm.weight) == (None,)
    assert_close(model(IDS).logits, run(tiny(), IDS).logits)
    for name, weight in model.state_dict().items():
        assert_close(weight, tiny().get_parameter(name), atol=0)


@pytest.mark.parametrize(
    ("names", "rules", "expected"),
    [
        (("dp", "fsdp"), jm.Rules(), "fsdp"),
        (("dp", "fsdp"), jm.Rules(embed="dp"), ("dp", "fsdp")),
        (("data", "zero"), jm.Rules.using(dp="data", fsdp="zero"), "zero"),
        (("tp", "fsdp"), jm.Rules.using(dp="fsdp"), None),  # a rule that names it has the say
    ],
)
def test_rules_choose_the_axes_that_split_stored_weights(names, rules, expected):
    model = jm.load(tiny(), mesh=jax.make_mesh((2, 2), names), rules=rules, abstract=True)
    assert model.lm_head.weight.get_value().sharding.spec[1] == expected


def test_a_mesh_has_the_axis_only_if_it_is_asked_for():
    assert dict(mesh(2, 2).shape) == {"dp": 2, "tp": 2}
    assert dict(mesh(2, 1, 3).shape) == {"dp": 1, "fsdp": 3, "tp": 2}
    with pytest.raises(jm.JaxModelsError, match="tp=2 and fsdp=5 and dp=1 need 10 devices"):
        mesh(2, 1, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "options"), [((1, 1, 7), {"serialize": 3}), exhaustive((2, 2, 2), {})]
)
def test_it_generates_the_references_tokens(sizes, options):
    generator = jm.Generator(jm.load(tiny(), mesh=mesh(*sizes), **options))
    results = generator.generate(IDS.tolist(), max_new_tokens=5)
    assert [each.token_ids for each in results] == [greedy(tiny(), row, 5) for row in IDS]


@pytest.mark.slow
def test_an_encoder_with_square_matrices_and_small_tables_is_padded_too():
    reference = build_bert("BertForPreTraining")
    ours, theirs = jm.load(reference, mesh=mesh(fsdp=7))(IDS), run(reference, IDS)
    assert_close(ours.prediction_logits, theirs.prediction_logits)
    assert_close(ours.seq_relationship_logits, theirs.seq_relationship_logits)


@pytest.mark.slow
def test_lora_trains_as_on_one_device_and_merges():
    def trained(mesh):
        model = jm.load(tiny(num_hidden_layers=1), mesh=mesh)
        state = jm.TrainState.create(jm.add_lora(model), optax.sgd(0.1))
        for _ in range(2):
            state, _ = jm.train_step(state, {"input_ids": IDS, "labels": IDS})
        return jm.merge_lora(state.model).state_dict()

    jax.tree.map(assert_close, trained(mesh(fsdp=5)), trained(None))


@pytest.mark.slow
def test_serialized_layers_cut_a_padded_width():
    model = jm.load(tiny(), mesh=mesh(fsdp=5))
    first, second = (block.mlp for block in model.model.layers)
    first.gate_up_proj = jm.SplitProjection.from_model(first.gate_up_proj, 4)
    first.down_proj = jm.SerializedLinear.from_model(first.down_proj, 4, "output_channels")
    second.gate_up_proj = jm.SerializedLinear.from_model(second.gate_up_proj, 4, "reducing_dim")
    second.down_proj = jm.SerializedLinear.from_model(second.down_proj, 4, "input_rows")
    assert_close(model(IDS).logits, run(tiny(), IDS).logits)
    for name, weight in model.state_dict().items():
        assert_close(weight, tiny().get_parameter(name), atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", [None, "output_channels", "reducing_dim", "input_rows"])
def test_each_serialized_layer_cuts_a_padded_input_and_a_padded_output(mode):
    def serialize(layer):
        if mode is None:
            return jm.SplitProjection.from_model(layer, 4)
        return jm.SerializedLinear.from_model(layer, 4, mode)

    model = jm.load(tiny(), mesh=mesh(fsdp=5))
    mlp = model.model.layers[0].mlp
    mlp.gate_up_proj, mlp.down_proj = serialize(mlp.gate_up_proj), serialize(mlp.down_proj)
    assert_close(model(IDS).logits, run(tiny(), IDS).logits)


def test_a_users_own_matrix_keeps_its_shape_where_the_axis_does_not_divide():
    class Mixer(Model):
        config_class = jm.LlamaConfig

        def declare(self, make):
            self.own = make.normal([jm.Axis("label", 2)], [jm.Axis("embed", 72)])

    made = [Mixer(jm.LlamaConfig(), rngs=nnx.Rngs(0), mesh=mesh(fsdp=n)).own for n in (4, 5)]
    assert [(each.shape, spec(each)[1]) for each in made] == [((2, 72), "fsdp"), ((2, 72), None)]


@pytest.mark.slow
def test_forward_mode_derivatives_go_through_the_gather():
    embeds, change = np.float32(np.random.default_rng(0).normal(size=(2, 2, 5, 72)))
    model, reference = jm.load(tiny(), mesh=mesh(fsdp=2)), build()
    reference.set_attn_implementation("eager")
    _, ours = jax.jvp(lambda x: model(inputs_embeds=x).logits, (embeds,), (change,))
    _, theirs = torch.autograd.functional.jvp(
        lambda x: reference(inputs_embeds=x).logits, torch.tensor(embeds), torch.tensor(change)
    )
    assert_close(ours, theirs)


@pytest.mark.slow
def test_gradients_leave_by_reduce_scatter():
    state = jm.TrainState.create(jm.load(tiny(), mesh=mesh(fsdp=4)), optax.sgd(0.1))
    ids = token_ids(4, 9)
    report = jm.analyze(jm.train_step, state, {"input_ids": ids, "labels": ids})

    def total(kind):
        return sum(each.bytes * each.count for each in report.collectives if each.kind == kind)

    matrices = sum(w.numel() for n, w in tiny().named_parameters() if "proj" in n or "head" in n)
    assert total("reduce-scatter") == 4 * matrices // 4  # float32, and a quarter for each device
    assert total("all-reduce") < 4 * 6 * 72  # five norms' gradients, and a few scalars
