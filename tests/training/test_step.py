"""Gradients and loss curves against torch's, on every kind of mesh."""

import copy
from collections import Counter

import jax
import numpy as np
import optax
import peft
import pytest
import torch

import jaxmodels as jm
from tests.common import assert_close, mesh, seeded, token_ids
from tests.magma_reference import ADAPTERS, GPTJ_SIZES, IMAGE_TOKENS, VOCAB, Magma, build_gptj
from tests.marks import exhaustive, slow
from tests.references import build, build_bert, tiny

RATE, STEPS, CLIP = 2e-3, 8, 0.5
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
FULLY_SHARDED = jm.Rules(embed="dp")
ADAMW = optax.chain(optax.clip_by_global_norm(CLIP), optax.adamw(RATE, weight_decay=0.1))


def text_batch(seed):
    """Five rows of uneven length, so that they divide by nothing."""
    ids, mask = token_ids(5, 8, seed=seed), np.arange(8) < np.array([[8], [3], [6], [2], [7]])
    labels = np.where(mask, ids, -100)
    labels[0, :3] = -100
    return {"input_ids": ids, "attention_mask": mask.astype(int), "labels": labels}


def bert_batch(head, seed):
    batch, rng = text_batch(seed), np.random.default_rng(seed)
    batch["token_type_ids"] = rng.integers(2, size=(5, 8))
    labels = batch.pop("labels")
    return (
        batch
        | {
            "MaskedLM": {"labels": labels},
            "PreTraining": {"labels": labels, "next_sentence_label": rng.integers(2, size=5)},
            "SequenceClassification": {"labels": rng.integers(3, size=5)},
            "regression": {"labels": np.float32(rng.normal(size=5))},
            "several": {"labels": np.float32(rng.integers(2, size=(5, 3)))},
            "TokenClassification": {"labels": np.where(labels < 0, -100, labels % 3)},
            "QuestionAnswering": {
                n: rng.integers(2, size=5) for n in ("start_positions", "end_positions")
            },
        }[head]
    )


def transformers_loss(reference, batch):
    return reference(**{name: torch.tensor(x) for name, x in batch.items()}).loss


def keeping_gradients(optimizer):
    """Its state begins with the last gradients."""
    keep = optax.GradientTransformation(optax.tree.zeros_like, lambda grads, *_: (grads, grads))
    return optax.chain(keep, optimizer)


def assert_trains_like_torch(model, weights, loss_of, batches, accumulate=1, **options):
    """`weights` are torch's trainable parameters, by the names that we give them."""
    state = jm.TrainState.create(model, keeping_gradients(ADAMW), **options)
    optimizer = torch.optim.AdamW(weights.values(), RATE, weight_decay=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(batch := batches(step % 4))).backward()
        state, metrics = jm.train_step(state, batch, accumulate=accumulate)
        if step == 0:
            gradients = jm.join_trainable(state.opt_state[0], state.frozen).state_dict()
            for name, weight in weights.items():
                assert_close(gradients[name], weight.grad)
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), CLIP)
        optimizer.step()
        assert_close(metrics["loss"], loss)
        assert float(metrics["grad_norm"]) == pytest.approx(float(norm), rel=1e-3)
    assert state.step == STEPS
    return state


@pytest.mark.parametrize(
    ("family", "tp", "dp", "options"),
    [
        exhaustive("llama", 1, 1, {}),
        slow("llama", 8, 1, {"accumulate": 2}),  # KV heads are repeated, and query heads padded
        slow("tied", 2, 2, {"rules": FULLY_SHARDED, "serialize": 3}),
        exhaustive("gptj", 4, 2, {"rules": FULLY_SHARDED, "serialize": 2}),
        exhaustive("llama", 1, 1, {"fsdp": 5}),  # which pads the width
        exhaustive("tied", 2, 2, {"fsdp": 2, "serialize": 3}),
        slow("gptj", 1, 1, {"fsdp": 7, "scan_layers": True, "rematerialize": True}),
    ],
)
def test_a_language_model_follows_torch(family, tp, dp, options):
    reference = build_gptj() if family == "gptj" else build(tie_word_embeddings=family == "tied")
    loading = {
        name: options[name] for name in options.keys() & {"rules", "serialize", "scan_layers"}
    }
    training = {name: options[name] for name in options.keys() & {"accumulate", "rematerialize"}}
    model = jm.load(reference, mesh=mesh(tp, dp, options.get("fsdp", 1)), **loading)
    before = copy.deepcopy(reference)
    weights, loss_of = dict(reference.named_parameters()), lambda b: transformers_loss(reference, b)
    state = assert_trains_like_torch(model, weights, loss_of, text_batch, **training)
    unseen = text_batch(9)["input_ids"]
    assert_close(state.model(unseen).logits, reference(torch.tensor(unseen)).logits, atol=2e-3)
    assert_close(model(unseen).logits, before(torch.tensor(unseen)).logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "tp", "dp"),
    [
        exhaustive("MaskedLM", 1, 1),  # whose loss is a part of the next one's
        ("PreTraining", 4, 1),
        ("SequenceClassification", 2, 2),
        exhaustive("regression", 1, 2),  # test_results.py has it on one device
        ("several", 1, 1),
        ("TokenClassification", 1, 1),
        ("QuestionAnswering", 1, 2),
    ],
)
def test_each_bert_head_follows_torch(head, tp, dp):
    name = "SequenceClassification" if head.islower() else head
    count = {"regression": 1, "QuestionAnswering": 2}.get(head, 3)
    reference = build_bert(f"BertFor{name}", num_labels=count, num_hidden_layers=1, **STILL)
    model, weights = jm.load(reference, mesh=mesh(tp, dp)), dict(reference.named_parameters())
    assert_trains_like_torch(
        model,
        weights,
        lambda b: transformers_loss(reference, b),
        lambda seed: bert_batch(head, seed),
    )


@pytest.mark.slow
def test_magmas_adapters_and_prefix_follow_torch(tmp_path):
    reference = Magma(ADAPTERS["version 2"])
    checkpoint, _ = reference.save(tmp_path)
    settings = {
        "encoder_name": "clip_resnet",
        "adapter_config": reference.adapters,
        "image_size": 64,
    }
    settings["use_image_embed_layernorm"] = True
    model = jm.load_magma(checkpoint, settings, mesh=mesh(2, 2), lm_config=GPTJ_SIZES)
    named = zip(
        reference.original_state(), reference.state_dict(keep_vars=True).values(), strict=True
    )
    weights = {
        n: w for n, w in named if w.requires_grad and ("adapter" in n or "image_prefix" in n)
    }

    def batch_for(seed):
        batch = text_batch(seed)
        marks = {"input_ids": VOCAB - 1, "attention_mask": 1, "labels": -100}
        batch = {
            n: np.pad(x, [(0, 0), (IMAGE_TOKENS, 0)], constant_values=marks[n])
            for n, x in batch.items()
        }
        return batch | {
            "pixel_values": np.random.default_rng(seed).normal(size=(5, 3, 64, 64)).astype("f")
        }

    def loss_of(batch):
        ids, labels, pixels = (
            torch.tensor(batch[n]) for n in ("input_ids", "labels", "pixel_values")
        )
        parts = [
            reference.image_prefix(pixels),
            reference.lm.transformer.wte(ids[:, IMAGE_TOKENS:]),
        ]
        logits = reference.lm(inputs_embeds=torch.cat(parts, 1), use_cache=False).logits[
            :, :-1, :VOCAB
        ]
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:])

    state = assert_trains_like_torch(model, weights, loss_of, batch_for)
    assert len(state.trainable) == len(weights)


@pytest.mark.slow
def test_lora_follows_peft_and_only_it_has_optimizer_state(tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
    )
    reference = peft.get_peft_model(build(), config)
    reference.save_pretrained(tmp_path)
    model = jm.load_lora(jm.load(tiny(), mesh=mesh(8)), tmp_path)
    weights = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): weight
        for name, weight in reference.named_parameters()
        if weight.requires_grad
    }
    state = assert_trains_like_torch(
        model, weights, lambda b: transformers_loss(reference, b), text_batch
    )
    trained = sum(array.size for array in state.trainable.values())
    assert all(name.endswith(("lora_A", "lora_B")) for name in state.trainable)
    assert sum(x.size for x in jax.tree.leaves(state.opt_state[1]) if x.ndim) == 2 * trained


def bytes_on_each_device(tree):
    held = Counter()
    for shard in (s for x in jax.tree.leaves(tree) if x.ndim for s in x.addressable_shards):
        held[shard.device] += shard.data.nbytes
    return list(held.values())


@pytest.mark.slow
def test_state_is_sharded_like_its_weights_and_donated():
    plain, model = (
        jm.load(tiny(), mesh=mesh(2, 4), rules=rules) for rules in (None, FULLY_SHARDED)
    )
    norms = 5 * 72 * 4  # which stay whole
    share = (bytes_on_each_device(plain)[0] - norms) // 4 + norms
    first = jm.TrainState.create(model, optax.adam(1e-3))
    assert bytes_on_each_device(first.opt_state) == [2 * share] * 8
    state, _ = jm.train_step(first, text_batch(0))
    assert bytes_on_each_device(model) == bytes_on_each_device(state.model) == [share] * 8
    assert bytes_on_each_device(state.opt_state) == [2 * share] * 8
    assert all(x.is_deleted() for x in jax.tree.leaves((first.trainable, first.opt_state)))
    with pytest.raises(jm.JaxModelsError, match="consumed this state"):
        jm.train_step(first, text_batch(0))


@pytest.mark.slow
def test_an_ambient_explicit_mesh_and_a_batch_sharded_over_it_work():
    devices, reference = jax.make_mesh((5,), ("dp",)), tiny(num_hidden_layers=1)
    with jax.set_mesh(devices):
        state = jm.TrainState.create(jm.add_lora(jm.load(reference, mesh=devices)), ADAMW)
        _, metrics = jm.train_step(state, jax.device_put(text_batch(0), jax.P("dp")))
    assert_close(metrics["loss"], transformers_loss(reference, text_batch(0)))


@pytest.mark.slow
def test_a_step_gathers_neither_weights_nor_logits_and_rematerializing_keeps_only_inputs():
    config = jm.LlamaConfig(
        vocab_size=101,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
    )
    model = jm.add_lora(seeded(jm.LlamaForCausalLM, config, mesh(2, 2)))
    batch = dict.fromkeys(["input_ids", "labels"], token_ids(4, 256))
    plain, forgetful = (jm.TrainState.create(model, ADAMW, rematerialize=r) for r in (False, True))
    assert {each.kind for each in jm.analyze(jm.train_step, plain, batch).collectives} == {
        "all-reduce"
    }

    def hidden(trainable, frozen):
        return jm.join_trainable(trainable, frozen).model(batch["input_ids"]).last_hidden_state

    saved = jm.analyze(hidden, forgetful.trainable, forgetful.frozen, wrt=0).saved
    stream = 4 * 256 * 64 * 4  # each block keeps its input, and the final norm a few more
    assert sum(each.bytes for each in saved if not each.is_argument) < (3 + 4) * stream


@pytest.mark.slow
def test_bfloat16_computes_but_tiny_updates_still_add_up():
    model = jm.load(tiny(), mesh=mesh(2), dtype="bfloat16")
    state, metrics = jm.train_step(jm.TrainState.create(model, optax.adam(1e-5)), text_batch(0))
    assert_close(metrics["loss"], transformers_loss(tiny(), text_batch(0)), atol=0.05)
    assert {x.dtype.name for x in jax.tree.leaves(state.opt_state) if x.ndim} == {"float32"}
    moved = state.model.state_dict()["model.norm.weight"] - np.float32(
        model.state_dict()["model.norm.weight"]
    )
    assert_close(np.abs(moved), np.full(72, 1e-5), atol=1e-6)  # Adam's first step is its rate
    narrowed = jm.TrainState.create(jm.load(tiny()), ADAMW, dtype="bfloat16").model
    assert (
        narrowed([[5]]).last_hidden_state.dtype
        == state.model([[5]]).last_hidden_state.dtype
        == "bfloat16"
    )


@pytest.mark.slow
def test_dropout_differs_between_steps_but_not_between_meshes():
    reference, batch = (
        build_bert("BertForTokenClassification", num_labels=3, num_hidden_layers=1),
        bert_batch("TokenClassification", 0),
    )
    curves = []
    for devices in (None, mesh(4, 2)):
        state, losses = jm.TrainState.create(jm.load(reference, mesh=devices), optax.sgd(0.0)), []
        for _ in range(2):
            state, metrics = jm.train_step(state, batch)
            losses.append(float(metrics["loss"]))
        curves.append(losses)
    assert_close(*curves)
    assert abs(curves[0][0] - curves[0][1]) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [exhaustive(optax.adafactor(0.01, min_dim_size_to_factor=2)), optax.lbfgs()],
    ids=["factored", "line search"],
)
def test_unusual_optimizers_lower_the_loss(optimizer):
    model = jm.load(tiny(num_hidden_layers=1), mesh=mesh(2))
    state = jm.TrainState.create(model, optimizer, train=lambda path: "down_proj" in path)
    state, first = jm.train_step(state, text_batch(0))
    assert jm.train_step(state, text_batch(0))[1]["loss"] < first["loss"]


@pytest.mark.slow
def test_a_step_that_is_not_finite_changes_nothing():
    model, batch = (
        jm.load(build_bert("BertForSequenceClassification", num_labels=1, num_hidden_layers=1)),
        bert_batch("regression", 0),
    )
    batch["labels"][0] = np.inf
    state, metrics = jm.train_step(jm.TrainState.create(model, ADAMW), batch)
    assert (metrics["finite"], state.step) == (False, 0)
    jax.tree.map(np.testing.assert_array_equal, state.model, model)


def test_mistakes_are_named():
    model, batch = jm.load(tiny()), text_batch(0)
    state = jm.TrainState.create(model, ADAMW)
    for mistake, message in [
        (
            lambda: jm.train_step(state, {"input_ids": [[1]], "label": [[1]]}),
            "(?s)labels is missing.*'label'",
        ),
        (
            lambda: jm.train_step(state, batch | {"labels": batch["labels"] + 1}),
            "from 0 to 100, or -100",
        ),
        (
            lambda: jm.train_step(state, batch | {"labels": batch["labels"][:, 1:]}),
            r"shape \(5, 8\)",
        ),
        (lambda: jm.TrainState.create(model.model, ADAMW), "no head to train"),
        (lambda: jm.TrainState.create(model, ADAMW, train="lora"), "jm.add_lora"),
        (lambda: jm.TrainState.create(model, ADAMW, train="adapters"), "has no adapters"),
        (lambda: jm.TrainState.create(model, ADAMW, dtype="float16"), "Train in bfloat16"),
        (lambda: jm.TrainState.create(model, optax.adamw), "must be optax's"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            mistake()
