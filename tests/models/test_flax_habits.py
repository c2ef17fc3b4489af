"""What people do with any Flax module works with ours."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmodels as jm
from tests.common import (
    BERT_SIZES,
    assert_close,
    byte_tokenizer,
    mesh,
    seeded,
    seeded_llama,
    token_ids,
)

pytestmark = pytest.mark.wheel
IDS = token_ids(1, 5)
BATCH = {"input_ids": IDS, "labels": IDS}


def with_lora(base, folder):
    jm.save_lora(jm.add_lora(base), folder)
    return jm.load_lora(base, folder)


@pytest.mark.parametrize(
    "copy_of",
    [
        lambda base, _: jm.add_lora(base),
        with_lora,
        lambda base, _: jm.merge_lora(jm.add_lora(base)),
        lambda base, _: jm.join_trainable(*jm.split_trainable(base, lambda path: "norm" in path)),
        lambda base, _: jm.SerializedLinear.from_model(base.model.layers[0].mlp.down_proj, 2),
    ],
    ids=["add_lora", "load_lora", "merge_lora", "join_trainable", "serialized"],
)
def test_an_optimizer_that_updates_a_copy_leaves_the_original_alone(copy_of, tmp_path):
    base = seeded_llama(num_hidden_layers=1)
    before, copy = base.state_dict(), copy_of(base, tmp_path)
    old = jax.tree.leaves(copy)
    optimizer = nnx.Optimizer(copy, optax.sgd(1.0), wrt=nnx.Param)
    optimizer.update(copy, jax.tree.map(np.ones_like, nnx.state(copy, nnx.Param)))
    for weight, updated in zip(old, jax.tree.leaves(copy), strict=True):
        assert_close(updated, np.asarray(weight) - 1)
    jax.tree.map(np.testing.assert_array_equal, base.state_dict(), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: jm.add_lora(seeded_llama(mesh(2), num_hidden_layers=1)),
        lambda: seeded(
            jm.BertForPreTraining, jm.BertConfig(**BERT_SIZES | {"num_hidden_layers": 1})
        ),
    ],
    ids=["llama", "bert"],
)
def test_tabulate_lists_the_modules_and_leaves_their_classes_working(build, tabulate):
    model = build()
    before = model(IDS).last_hidden_state
    table = tabulate(model, IDS, console_kwargs={"width": 400})
    assert "layers/0/mlp/down_proj" in table
    jax.clear_caches()
    assert_close(build()(IDS).last_hidden_state, before, atol=0)


@pytest.mark.slow
def test_weights_that_a_step_has_consumed_give_an_error_and_no_crash():
    state = jm.TrainState.create(seeded_llama(mesh(2), vocab_size=259), optax.sgd(0.1))
    generator = jm.Generator(model := state.model, byte_tokenizer())
    generator.generate("Hi", max_new_tokens=2)
    next(stream := generator.stream("Hi", max_new_tokens=100))
    state, _ = jm.train_step(state, BATCH)
    for use in (
        lambda: generator.generate("Hi"),
        lambda: stream.completion,
        lambda: model(IDS),
        model.state_dict,
    ):
        with pytest.raises(jm.JaxModelsError, match=r"donated.*the new state's model"):
            use()
    assert jm.Generator(state.model).generate([[5]], max_new_tokens=2)[0].finish_reason == "length"


def test_a_donated_cache_gives_an_error_and_no_crash():
    model = seeded_llama(mesh(2))
    cache = model.new_cache(1, 8)
    jax.jit(lambda cache: model(IDS, cache=cache), donate_argnums=0)(cache)
    with pytest.raises(jm.JaxModelsError, match="cache's arrays were donated"):
        model(IDS, cache=cache)


def test_a_new_generation_config_follows_copies():
    model = seeded_llama()
    model.generation_config = {"eos_token_id": 7}
    for copy in (jax.tree.map(abs, model), nnx.clone(model), nnx.merge(*nnx.split(model))):
        assert copy.generation_config == {"eos_token_id": 7}
        copy.generation_config = {}
    assert model.generation_config == {"eos_token_id": 7}


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit])
@pytest.mark.parametrize("nested", [False, True])
def test_a_jitted_function_returns_each_model_with_its_own_generation_config(jit, nested):
    double = jit(lambda model: jax.tree.map(lambda x: 2 * x, model))
    models = [seeded_llama(num_hidden_layers=1) for _ in range(2)]
    for eos, model in enumerate(models):
        model.generation_config = {"eos_token_id": eos}

    def double_both(models):
        return [double(model) for model in models]

    for _ in range(2):
        doubled = (jit(double_both) if nested else double_both)(models)
        assert [m.generation_config["eos_token_id"] for m in (*models, *doubled)] == [0, 1, 0, 1]
