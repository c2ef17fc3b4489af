"""Losses of a user's own, and DPO against trl."""

import copy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch

import jaxmodels as jm
from jaxmodels.training import evaluation
from jaxmodels.training.objectives.selection import objective_for_loss
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, randomized, tiny

IDS = token_ids(5, 8)
MASK = np.arange(8) < np.array([[8], [3], [0], [6], [8]])  # with a row of nothing


def mean_metrics(model, batches, accumulate, loss):
    return evaluation.mean_metrics(objective_for_loss(loss), model, batches, accumulate)


def assert_steps_down_the_gradient(model, reference, batch, loss, expected, **options):
    """`expected` is torch's loss. With a rate of one, a weight's change is its gradient."""
    state = jm.TrainState.create(model, optax.sgd(1.0), loss=loss)
    state, metrics = jm.train_step(state, batch, **options)
    expected.backward()
    assert_close(metrics["loss"], expected)
    trained = {name: w for name, w in reference.named_parameters() if w.requires_grad}
    after = state.model.state_dict()
    for name, weight in trained.items():
        own = name.removeprefix("base_model.model.").removesuffix(".default.weight")
        assert_close(after[own], weight - weight.grad)
    return metrics


@pytest.mark.slow
def test_distillation_keeps_accumulation_and_sharding():
    def distill(model, batch, key, *, teacher, temperature):
        ours, theirs = (
            jax.nn.log_softmax(each(batch["input_ids"]).logits / temperature)
            for each in (model, teacher)
        )
        weights = batch["attention_mask"] * batch["importance"][:, None]
        agrees = ours.argmax(-1) == theirs.argmax(-1)
        return (jnp.exp(theirs) * (theirs - ours)).sum(-1), weights, {"agreement": agrees}

    student, teacher, devices = build(num_hidden_layers=1), tiny(), mesh(2, 1, 2)
    batch = {"input_ids": IDS, "attention_mask": MASK, "importance": np.arange(1, 6) / 100}
    ours, theirs = ((m(torch.tensor(IDS)).logits / 2).log_softmax(-1) for m in (student, teacher))
    weights = torch.tensor(MASK * batch["importance"][:, None])
    divergences = torch.kl_div(ours, theirs.detach(), log_target=True).sum(-1)
    expected = (divergences * weights).sum() / weights.sum()

    loss = partial(distill, teacher=jm.load(teacher, mesh=devices), temperature=2)
    model = jm.load(student, mesh=devices)
    metrics = assert_steps_down_the_gradient(model, student, batch, loss, expected, accumulate=2)
    agreement = ((ours.argmax(-1) == theirs.argmax(-1)) * weights).sum() / weights.sum()
    assert_close(metrics["agreement"], agreement)
    halves = [{name: x[part] for name, x in batch.items()} for part in (np.s_[:1], np.s_[1:])]
    assert_close(mean_metrics(model, halves, 1, loss)["loss"], expected)


def in_batch_negatives(model, batch, key):
    """Each row's first hidden state should pick out its own second one."""
    hidden = model.model(batch["input_ids"], batch.get("attention_mask")).last_hidden_state
    scores = hidden[:, 1] @ hidden[:, 2].T / 20
    return -jnp.diag(jax.nn.log_softmax(scores)), jnp.ones(len(scores))


def torchs_in_batch_negatives(reference, ids):
    hidden = reference.model(torch.tensor(ids)).last_hidden_state
    return -(hidden[:, 1] @ hidden[:, 2].T / 20).log_softmax(-1).diag()


@pytest.mark.parametrize(
    ("sizes", "batch", "microbatches"),
    [
        exhaustive({"dp": 2}, {"input_ids": IDS[:3]}, [[0, 1, 2]]),
        slow({"dp": 2}, {"input_ids": IDS}, [[0, 2, 4], [1, 3]]),
        exhaustive({"pp": 2, "dp": 2}, {"input_ids": IDS}, [[0, 1, 2, 3, 4]]),
        exhaustive({"fsdp": 2}, {"input_ids": IDS, "attention_mask": MASK}, [[0, 1, 3, 4]]),
    ],
    ids=["dp", "accumulate", "pp", "a blank row"],
)
def test_a_loss_that_compares_rows_sees_only_real_ones(sizes, batch, microbatches):
    reference = build(tie_word_embeddings=True)
    model = jm.load(reference, mesh=mesh(**sizes))
    losses = [torchs_in_batch_negatives(reference, IDS[rows]) for rows in microbatches]
    expected, accumulate = torch.cat(losses).mean(), len(microbatches)
    assert_steps_down_the_gradient(
        model, reference, batch, in_batch_negatives, expected, accumulate=accumulate
    )


@pytest.mark.slow
def test_a_short_batch_is_not_filled_up_for_a_loss_that_compares_rows():
    reference, rows = tiny(num_hidden_layers=1), [{"input_ids": ids.tolist()} for ids in IDS[:3]]
    model, options = jm.load(reference, mesh=mesh(dp=2)), {"loss": in_batch_negatives}
    expected = torchs_in_batch_negatives(reference, IDS[:3]).mean()
    _, (before, step, _) = jm.finetune(model, byte_tokenizer(), rows, eval_rows=rows, **options)
    evaluated = jm.evaluate(model, byte_tokenizer(), rows, **options)
    for loss in (before["eval_loss"], step["loss"], evaluated["loss"]):
        assert_close(loss, expected)


@pytest.mark.slow
def test_dpo_within_ones_own_loss_starts_from_a_tuned_adapter_and_stays_with_it():
    def own_loss(model, batch, key):
        return jm.dpo_loss(model, batch, key)

    adapter, rest = jm.split_trainable(jm.add_lora(jm.load(tiny(num_hidden_layers=1)), rank=2))
    tuned = jm.join_trainable({path: np.asarray(x) + 0.1 for path, x in adapter.items()}, rest)
    sides = {"": IDS[:2], "rejected_": IDS[2:4]}
    batch = {side + name: ids for side, ids in sides.items() for name in ("input_ids", "labels")}
    batch |= {f"{side}attention_mask": np.ones((2, 8), int) for side in sides}
    state = jm.TrainState.create(tuned, optax.sgd(0.1), loss=own_loss)
    state, first = jm.train_step(state, batch)
    assert_close(first["loss"], np.log(2), atol=1e-5)
    assert jm.train_step(state, batch)[1]["loss"] < np.log(2) - 0.01


def test_rows_of_padding_do_not_count_in_a_mean_over_rows():
    def first_id(model, batch, key):
        return 1.0 * batch["input_ids"][:, 0], jnp.ones(len(batch["input_ids"]))

    batch = {"input_ids": IDS, "attention_mask": MASK}
    found = mean_metrics(jm.load(tiny(), mesh=mesh(dp=4)), [batch], 2, first_id)
    assert found == {"loss": pytest.approx(IDS[[0, 1, 3, 4], 0].mean())}


def test_packed_filler_has_no_weight_and_bound_settings_are_read_anew():
    def first_id(model, batch, key, *, options):
        return options["scale"] * (batch["input_ids"][:, 0] + options["shift"]), jnp.ones(5)

    batch, model = {"input_ids": IDS, "position_ids": MASK * np.arange(8)}, jm.load(tiny())
    options = {"shift": np.ones(5)}
    for options["scale"] in (1.0, 2.0):
        found = mean_metrics(model, [batch], 1, partial(first_id, options=options))["loss"]
        assert found == pytest.approx(options["scale"] * (IDS[[0, 1, 3, 4], 0].mean() + 1))


def test_a_bound_model_is_an_argument_and_not_a_constant():
    model = jm.load(tiny())
    loss = partial(jm.dpo_loss, reference=model, beta=0.2)
    state = jm.TrainState.create(jm.add_lora(model), optax.sgd(1.0), loss=loss)
    assert list(map(id, jax.tree.leaves(state.objective))) == list(map(id, jax.tree.leaves(model)))


@pytest.mark.parametrize("kind", [exhaustive("all"), slow("lora"), exhaustive("mixture")])
def test_dpo_has_trls_loss_and_gradients(kind, tmp_path):
    import datasets
    import trl

    base, devices, lora = build(vocab_size=259), mesh(2, 2), kind == "lora"
    if kind == "mixture":
        balancing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
        base = build(
            "mixtral", vocab_size=259, num_local_experts=3, intermediate_size=20, **balancing
        )
        for name, weight in base.named_parameters():
            weight.requires_grad_(".mlp." not in name)  # those have other names in files
    if lora:
        config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.5)
        policy, frozen = randomized(peft.get_peft_model(base, config)), None
    else:
        policy, frozen = copy.deepcopy(base), base
        policy.lm_head.weight.data *= 1.1
        reference = jm.load(base, mesh=devices)
    answers = [("Hi.", " Hello!", " Go"), ("2+2=", "4", "twenty-two"), ("Yes?", " Yes", " No")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in answers]
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "<pad>"
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        policy,
        frozen,
        trl.DPOConfig(str(tmp_path), beta=0.3, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    if lora:
        policy.delete_adapter("ref")  # a copy of the adapter as it starts. Here it is the base
        policy.save_pretrained(tmp_path / "adapter")
        plain = copy.deepcopy(policy).unload()
        reference = jm.load(plain, mesh=devices)
        model = jm.load_lora(reference, tmp_path / "adapter")
    else:
        model = jm.load(policy, mesh=devices)
    theirs = trainer.data_collator(list(trainer.train_dataset))
    ids, mask = theirs["input_ids"].numpy(), theirs["attention_mask"].numpy()
    labels = np.where(theirs["completion_mask"], ids, -100)
    batch = {
        prefix + name: x[part]
        for prefix, part in [("", np.s_[:3]), ("rejected_", np.s_[3:])]
        for name, x in [("input_ids", ids), ("attention_mask", mask), ("labels", labels)]
    }
    loss = partial(jm.dpo_loss, beta=0.3, reference=reference)
    expected = trainer.compute_loss(policy, theirs)
    assert abs(expected.item() - np.log(2)) > 0.01
    assert_steps_down_the_gradient(model, policy, batch, loss, expected)


@pytest.mark.parametrize("has_lora", [False, True])
def test_when_all_weights_train_dpos_reference_is_the_starting_model_itself(has_lora):
    model = jm.load(tiny(num_hidden_layers=1))
    model = jm.add_lora(model) if has_lora else model
    state = jm.TrainState.create(model, optax.sgd(1.0), train="all", loss=jm.dpo_loss)
    assert list(map(id, jax.tree.leaves(state.objective))) == list(map(id, jax.tree.leaves(model)))


def test_a_model_without_a_head_trains_with_a_loss_of_ones_own():
    def squared_state(model, batch, key):
        hidden = model(batch["input_ids"], dropout_key=key).last_hidden_state[:, -1]
        return jnp.square(hidden).mean(axis=-1), jnp.ones(len(hidden))

    reference = build(head=False, num_hidden_layers=1)
    expected = reference(torch.tensor(IDS)).last_hidden_state[:, -1].square().mean()
    model = jm.load(reference)
    assert_steps_down_the_gradient(model, reference, {"input_ids": IDS}, squared_state, expected)


def test_mistakes_are_named():
    model, batch = jm.load(tiny(num_hidden_layers=1)), {"input_ids": IDS}
    dpo = partial(jm.dpo_loss, reference=model)

    def step(loss, batch=batch, model=model):
        jm.train_step(jm.TrainState.create(model, optax.sgd(1.0), loss=loss), batch)

    for mistake, message in [
        (lambda: step("dpo"), "loss must be a function"),
        (lambda: step(lambda *_: jnp.zeros(())), r"must return \(losses, weights\)"),
        (lambda: step(lambda *_: (IDS, IDS[:, 0])), "arrays of one shape"),
        (lambda: step(lambda *_: (IDS, IDS, {"loss": IDS})), "can't be called 'loss'"),
        (lambda: step(dpo, batch | {"extra": [1, 2]}), "first axis of 5 rows"),
        (lambda: step(dpo, batch | {"position_ids": IDS}), "would ignore the batch's position_ids"),
        (lambda: step(lambda *args: jm.dpo_loss(*args)), "needs the model before training"),
        (lambda: step(dpo), "needs rejected_input_ids"),
        (lambda: step(partial(dpo, beta=0)), "beta must be above 0"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            mistake()
