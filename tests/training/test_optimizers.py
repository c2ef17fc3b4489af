"""An optimizer sees a checkpoint's tensors, however a mesh pads, fuses and stacks them."""

from contextlib import nullcontext

import jax
import numpy as np
import optax
import peft
import pytest
import torch

import jaxmodels as jm
from jaxmodels.planning import programs
from jaxmodels.training.checkpoint_view import CheckpointView
from jaxmodels.training.optimizer import _gives_the_same_on_stored_arrays
from jaxmodels.training.settings import Settings
from tests.common import assert_close, byte_tokenizer, mesh, seeded_llama, token_ids, traffic
from tests.marks import exhaustive, slow
from tests.references import build, randomized, tiny

IDS = token_ids(4, 8)
BATCH = {"input_ids": IDS, "labels": IDS}


def only_matrices(params):
    return {name: x.ndim == 2 for name, x in params.items()}


def only_first_queries(params):
    return {name: "layers.0.self_attn.q_proj" in name for name in params}


# Adam's usual eps would magnify the rounding of tiny gradients.
OPTIMIZERS = {
    "muon": optax.contrib.muon(0.02, eps=1e-4),
    "lamb": optax.lamb(0.02, eps=1e-4),
    "adafactor": optax.adafactor(0.02, min_dim_size_to_factor=30, eps=1e-8),
    "mask by ndim": optax.adamw(0.02, eps=1e-3, weight_decay=1.0, mask=only_matrices),
    "mask by name": optax.masked(optax.trace(0.9), only_first_queries),
    "noisy": optax.noisy_sgd(0.1, eta=0.01, key=0),
}
OPTIMIZERS["mask by name"] = optax.chain(OPTIMIZERS["mask by name"], optax.scale(-0.1))


def optax_on_torchs_gradients(reference, optimizer, ids=IDS, steps=2):
    """The weights after some steps, by their names in transformers. `reference` is changed."""
    weights = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): weight
        for name, weight in reference.named_parameters()
        if weight.requires_grad
    }
    params = {name: weight.detach().numpy().copy() for name, weight in weights.items()}
    state, update = jax.jit(optimizer.init)(params), jax.jit(optimizer.update)
    for _ in range(steps):
        reference.zero_grad()
        reference(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
        updates, state = update({n: w.grad.numpy() for n, w in weights.items()}, state, params)
        params = {name: x + np.asarray(updates[name]) for name, x in params.items()}
        for name, weight in weights.items():
            weight.data = torch.tensor(params[name])
    return params


def assert_trains_as_optax_does(model, reference, optimizer):
    state = jm.TrainState.create(model, optimizer)
    for _ in range(2):
        state, _ = jm.train_step(state, BATCH)
    trained = state.model.state_dict()
    for name, expected in optax_on_torchs_gradients(reference, optimizer).items():
        assert_close(trained[name], expected)
    return state


@pytest.mark.parametrize(
    ("name", "sizes", "loading"),
    [
        slow("muon", {"tp": 2, "pp": 2}, {}),
        slow("adafactor", {}, {"scan_layers": True}),
        exhaustive("lamb", {"tp": 2, "pp": 2}, {}),
        exhaustive("muon", {}, {}),
        exhaustive("lamb", {"tp": 2, "fsdp": 2}, {"serialize": 3}),
        exhaustive("adafactor", {"tp": 8}, {}),
        exhaustive("mask by ndim", {"fsdp": 5}, {"scan_layers": True}),
        exhaustive("mask by name", {"pp": 2}, {}),
    ],
    ids=str,
)
def test_an_optimizer_sees_the_checkpoints_matrices(name, sizes, loading):
    reference = build(num_hidden_layers=3 if "pp" in sizes else 2)  # with an empty slot
    model = jm.load(reference, mesh=mesh(**sizes), **loading)
    state = assert_trains_as_optax_does(model, reference, OPTIMIZERS[name])
    for path, moment in jax.tree.leaves_with_path(state.opt_state):
        weight = state.trainable.get(getattr(path[-1], "key", None))
        if weight is not None and name != "adafactor":
            assert (moment.shape, moment.sharding) == (weight.shape, weight.sharding)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gpt2", "phi3"])
def test_what_files_fuse_or_transpose_is_one_matrix(family):
    options = {"num_key_value_heads": 9, "pad_token_id": None}
    if family == "gpt2":
        options = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0) | {"n_inner": 50}
    reference = build(family, **options)
    assert_trains_as_optax_does(jm.load(reference, mesh=mesh(2)), reference, OPTIMIZERS["muon"])


@pytest.mark.exhaustive
def test_muon_sees_pefts_lora_matrices(tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    reference = randomized(peft.get_peft_model(build(), config))
    reference.save_pretrained(tmp_path)
    base = {
        n.replace(".base_layer", ""): w for n, w in reference.base_model.model.state_dict().items()
    }
    (plain := build()).load_state_dict(base, strict=False)
    model = jm.load_lora(jm.load(plain, mesh=mesh(2), scan_layers=True), tmp_path)
    assert_trains_as_optax_does(model, reference, OPTIMIZERS["muon"])


@pytest.mark.parametrize(
    ("family", "options", "sizes"),
    [
        slow("mixtral", {"num_local_experts": 3}, {"ep": 2, "pp": 2}),
        exhaustive("granitemoe", {"num_local_experts": 3}, {"ep": 2, "tp": 2}),
        exhaustive("gpt_neox", {"num_key_value_heads": 9}, {"tp": 4}),
    ],
    ids=str,
)
def test_the_view_is_the_state_dict_and_converts_back(family, options, sizes):
    model = jm.load(tiny(family, **options), mesh=mesh(**sizes))
    trainable, frozen = jm.split_trainable(model)
    view = CheckpointView(trainable, frozen)
    tensors = jax.jit(view.to_tensors)(trainable)
    jax.tree.map(np.testing.assert_array_equal, tensors, model.state_dict())
    jax.tree.map(np.testing.assert_array_equal, jax.jit(view.to_stored)(tensors), trainable)


@pytest.mark.slow
def test_noise_stays_out_of_the_padding_and_the_saved_model_is_the_trained_one(tmp_path):
    reference, ids = build(vocab_size=259, num_hidden_layers=1), IDS[:1]
    trained, _ = jm.finetune(
        jm.load(reference, mesh=mesh(3)),
        byte_tokenizer(),
        [{"input_ids": ids[0].tolist()}],
        optimizer=OPTIMIZERS["noisy"],
        steps=2,
        output=tmp_path,
    )
    optax_on_torchs_gradients(reference, OPTIMIZERS["noisy"], ids)
    expected = reference(torch.tensor(IDS)).logits
    assert_close(trained(IDS).logits, expected, atol=1e-3)
    assert_close(jm.load(tmp_path)(IDS).logits, expected, atol=1e-3)


@pytest.mark.exhaustive
def test_an_elementwise_optimizer_cannot_fill_padding_or_empty_slots_either():
    model = seeded_llama(mesh(2, pp=2), num_hidden_layers=3)
    add_one = optax.stateless_with_tree_map(lambda grad, _: 0 * grad + 1)
    state, _ = jm.train_step(jm.TrainState.create(model, add_one), BATCH)
    filled = sum(np.count_nonzero(x) for x in state.trainable.values())
    assert filled == model.num_parameters()


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-3, 2, 10)), True),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.lion(1e-3)), True),
        (optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9), True),
        (optax.adamw(1e-3, mask=lambda params: {n: "norm" not in n for n in params}), True),
        (optax.chain(optax.clip_by_block_rms(1.0), optax.sgd(0.1)), False),
        (optax.novograd(0.1), False),
        *((optimizer, False) for optimizer in OPTIMIZERS.values()),
    ],
)
def test_only_an_optimizer_that_cannot_tell_runs_on_the_stored_arrays(optimizer, expected):
    model = jm.LlamaForCausalLM(jm.LlamaConfig(num_hidden_layers=2), rngs=None, mesh=mesh(2, pp=2))
    trainable, frozen = jm.split_trainable(model, lambda path: "layernorm" in path or "qkv" in path)
    view = CheckpointView(trainable, frozen)
    assert _gives_the_same_on_stored_arrays(optimizer, trainable, view) == expected


def test_a_mask_that_lists_our_paths_serves_only_an_elementwise_optimizer():
    model = seeded_llama(num_hidden_layers=1)
    mask = {path: "qkv" in path for path in jm.split_trainable(model)[0]}
    state = jm.TrainState.create(model, optax.masked(optax.trace(0.9), mask))
    assert [x.shape for x in jax.tree.leaves(state.opt_state)] == [(3, 5, 8, 72)]
    with pytest.raises(jm.JaxModelsError, match=r"under its name .* in model.state_dict\(\)"):
        jm.TrainState.create(model, optax.lamb(0.1, mask=mask))


@pytest.mark.parametrize(
    ("family", "make", "words", "is_refused"),
    [
        ("llama", optax.adamw, ["qkv_proj"], True),
        exhaustive("llama", optax.lamb, ["o_proj", "gate_up_proj"], True),
        exhaustive("gpt2", optax.adamw, ["norm"], True),
        ("llama", optax.adamw, ["v_proj", "embed"], False),
        exhaustive("gpt2", optax.adamw, ["norm", "ln_"], False),
        exhaustive("phi3", optax.lamb, ["qkv_proj"], False),
    ],
)
def test_a_mask_that_picks_by_a_word_of_our_paths_alone_is_refused(family, make, words, is_refused):
    options = {"pad_token_id": None} if family == "phi3" else {}
    model = jm.load(tiny(family, num_hidden_layers=1, **options), serialize=2)
    optimizer = make(
        0.1, weight_decay=0.1, mask=lambda params: {n: any(w in n for w in words) for n in params}
    )
    refusal = pytest.raises(jm.JaxModelsError, match=f"part of .*{words[-1]}.* will never see")
    with refusal if is_refused else nullcontext():
        jm.TrainState.create(model, optimizer)


@pytest.mark.exhaustive
def test_a_users_adamw_sends_no_more_than_the_usual_one():
    model = jm.LlamaForCausalLM(seeded_llama().config, rngs=None, mesh=mesh(2, pp=2))
    users = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    usual = Settings(train="all").make_optimizer(10, model)
    assert traffic(programs.train_step(model, 4, 8, optimizer=users)) == traffic(
        programs.train_step(model, 4, 8, optimizer=usual)
    )


def test_weight_decay_passes_over_a_norm_that_is_stored_by_head():
    model = jm.load(tiny("olmo2", num_hidden_layers=1))
    weights, frozen = jm.split_trainable(model, lambda path: "self_attn" in path)
    optimizer = Settings(train="all", weight_decay=1.0).make_optimizer(10, frozen)
    step = jax.jit(lambda w: optimizer.update(optax.tree.zeros_like(w), optimizer.init(w), w)[0])
    decayed = {path for path, update in step(weights).items() if np.any(update)}
    assert decayed == {path for path in weights if "norm" not in path} != set(weights)
