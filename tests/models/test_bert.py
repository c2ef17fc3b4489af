"""BERT against transformers."""

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Builder
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow, sweep
from tests.references import build_bert, run

OUTPUTS = {
    "BertModel": ["last_hidden_state", "pooler_output"],
    "BertForMaskedLM": ["logits"],
    "BertForPreTraining": ["prediction_logits", "seq_relationship_logits"],
    "BertForSequenceClassification": ["logits"],
    "BertForTokenClassification": ["logits"],
    "BertForQuestionAnswering": ["start_logits", "end_logits"],
}
MASK = np.arange(7) < np.array([[7], [4], [2]])
BATCH = {
    "input_ids": token_ids(3, 7) * MASK,
    "attention_mask": MASK.astype(int),
    "token_type_ids": token_ids(3, 7, seed=1) % 2,
}


def assert_same_outputs(model, reference):
    ours, theirs = model(**BATCH), run(reference, **BATCH)
    for field in OUTPUTS[type(model).__name__]:
        assert_close(getattr(ours, field), theirs[field])


@pytest.mark.parametrize(
    ("name", "tp", "dp"),
    sweep(
        OUTPUTS,
        [(1, 1), (2, 1), (4, 2), (5, 1), (8, 1)],
        quick=[("BertForPreTraining", 5, 1)],
        slow=[
            ("BertModel", 1, 1),
            ("BertForMaskedLM", 8, 1),
            ("BertForSequenceClassification", 4, 2),
            ("BertForTokenClassification", 2, 1),
            ("BertForQuestionAnswering", 4, 2),
        ],
    ),
)
def test_outputs_and_gradients_match(name, tp, dp):
    reference = build_bert(name, num_labels=2 if "Question" in name else 3)
    expected = reference(**{key: torch.tensor(value) for key, value in BATCH.items()})
    rng = np.random.default_rng(0)
    directions = {f: rng.standard_normal(expected[f].shape, np.float32) for f in OUTPUTS[name]}
    directions = {field: each / np.linalg.norm(each) for field, each in directions.items()}
    sum((expected[f] * torch.tensor(d)).sum() for f, d in directions.items()).backward()

    def loss(model):
        output = model(**BATCH)
        return sum((getattr(output, f) * d).sum() for f, d in directions.items()), output

    model = jm.load(reference, mesh=mesh(tp, dp))
    gradient, output = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert type(model).__name__ == name
    for field in OUTPUTS[name]:
        assert_close(getattr(output, field), expected[field])
    named = gradient.state_dict()
    assert named.keys() == dict(reference.named_parameters()).keys()
    for key, weight in reference.named_parameters():
        assert_close(named[key], weight.grad)
    norm = np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
    assert_close(norm, torch.nn.utils.get_total_norm([w.grad for w in reference.parameters()]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("BertForPreTraining", "BertForQuestionAnswering")),
        ("BertForSequenceClassification", {}),
        *(exhaustive(name, {}) for name in ("BertModel", "BertForMaskedLM")),
        ("BertForMaskedLM", {"tie_word_embeddings": False}),
        ("BertForTokenClassification", {"id2label": {i: f"tag {i}" for i in range(12)}}),
    ],
)
def test_every_head_loads_and_saves(tmp_path, name, options):
    reference = build_bert(name, **options)
    reference.save_pretrained(tmp_path / "in")
    model = jm.load(tmp_path / "in", mesh=mesh(5))
    assert_same_outputs(model, reference)
    jm.save(model, tmp_path / "out")
    saved, report = type(reference).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert saved.config.id2label == reference.config.id2label
    assert_same_outputs(model, saved)


def test_old_files_load(tmp_path):
    """With gamma and beta, no prefix, a stored copy of the tied head, and position ids."""
    reference = build_bert("BertForPreTraining")
    reference.save_pretrained(tmp_path)
    old = {"embeddings.position_ids": torch.arange(64)[None]}
    for name, tensor in reference.state_dict().items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        old[name.removeprefix("bert.")] = tensor.clone()
    save_file(old, tmp_path / "model.safetensors")
    assert_same_outputs(jm.load(tmp_path), reference)
    with pytest.warns(UserWarning, match=r"doesn't use: cls\.predictions"):
        assert_same_outputs(jm.load(tmp_path, architecture=jm.BertModel), reference.bert)
    with pytest.raises(jm.JaxModelsError, match=r"classifier\.weight is missing"):
        jm.load(tmp_path, architecture="BertForTokenClassification")


def test_a_bare_model_without_a_pooler_gets_no_made_up_one(tmp_path):
    reference = build_bert("BertForMaskedLM").bert
    reference.save_pretrained(tmp_path)
    assert "pooler.dense.weight" not in load_file(tmp_path / "model.safetensors")
    output = jm.load(tmp_path)(**BATCH)
    assert output.pooler_output is None
    assert_close(output.last_hidden_state, run(reference, **BATCH).last_hidden_state)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_decoder": True}, "is_decoder is set"),
        ({"position_embedding_type": "relative_key"}, "'relative_key' isn't supported"),
        ({"architectures": ["BertLMHeadModel"]}, "'BertLMHeadModel' isn't supported"),
        ({"num_attention_heads": 5}, "must be a multiple"),
        ({"hidden_dropout_prob": 1}, "below 1"),
        ({"id2label": {"1": "a"}}, "each id from 0 up"),
        ({"id2label": {"0": "a"}}, r"classifier.bias has shape \(2,\), but labels=\('a',\)"),
    ],
)
def test_unsupported_configs_are_refused(tmp_path, changes, message):
    build_bert("BertForSequenceClassification").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load(tmp_path)


def test_defaults_equal_transformers():
    ours, theirs = jm.BertConfig(), transformers.BertConfig()
    for name in {*vars(ours)} & {*vars(theirs)}:
        assert getattr(ours, name) == getattr(theirs, name), name
    assert jm.BertModel(ours, rngs=None).num_parameters() == 109_482_240


def test_other_ways_to_give_the_input_match():
    reference, ids = build_bert(), token_ids(3, 5)
    model, rng = jm.load(reference, mesh=mesh(2, 2)), np.random.default_rng(0)
    for given in [
        {"input_ids": ids, "attention_mask": ids > 0, "position_ids": rng.integers(0, 64, (1, 5))},
        {"inputs_embeds": rng.standard_normal((3, 5, 48), np.float32)},
        {"input_ids": ids, "attention_mask": rng.standard_normal((3, 6, 5, 5), np.float32)},
    ]:
        ours, theirs = (
            call(**given, output_hidden_states=True)
            for call in (model, lambda **k: run(reference, **k))
        )
        assert_close(np.stack(ours.hidden_states), torch.stack(theirs.hidden_states))


def test_left_padding_changes_nothing():
    reference, ids = build_bert(), token_ids(2, 6)
    output = jm.load(reference)(ids, [[0, 0, 1, 1, 1, 1], [0] * 6])
    expected = run(reference, ids[:1, 2:])
    assert_close(output.last_hidden_state[:1, 2:], expected.last_hidden_state)
    assert_close(output.pooler_output[:1], expected.pooler_output)
    assert np.isfinite(output.last_hidden_state).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_models_are_as_close_to_float32_as_transformers_own(dtype):
    exact = run(build_bert("BertForMaskedLM"), **BATCH).logits.numpy()
    theirs = run(build_bert("BertForMaskedLM").to(getattr(torch, dtype)), **BATCH).logits.float()
    ours = jm.load(build_bert("BertForMaskedLM"), mesh=mesh(2), dtype=dtype)(**BATCH).logits
    assert np.abs(ours - exact).mean() < 1.25 * np.abs(theirs.numpy() - exact).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "site", ["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"]
)
def test_dropout_spreads_the_output_as_transformers_does(site):
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, site: 0.3}
    reference, ids = (
        build_bert("BertForTokenClassification", **rates),
        token_ids(1, 6).repeat(3000, 0),
    )
    ours = np.asarray(jm.load(reference)(ids, dropout_key=jax.random.key(0)).logits)
    torch.manual_seed(0)
    theirs = run(reference.train(), ids).logits.numpy()
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), rtol=0.1)
    assert (np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) < 0.1 * theirs.std(axis=0)).all()


@pytest.mark.parametrize("sizes", [slow((4, 2)), exhaustive((5,))])
def test_a_dropout_key_means_the_same_on_every_mesh(sizes):
    model, key = jm.load(build_bert(num_hidden_layers=1)), jax.random.key(1)
    alone = model(**BATCH, dropout_key=key).last_hidden_state
    assert not np.allclose(alone, model(**BATCH, dropout_key=jax.random.key(2)).last_hidden_state)
    assert_close(jm.reshard(model, mesh(*sizes))(**BATCH, dropout_key=key).last_hidden_state, alone)


def test_layer_norm_survives_a_large_mean():
    make = Builder(Layout(), np.dtype("float32"), nnx.Rngs(0))
    norm = jm.LayerNorm(make, jm.Axis("embed", 48), 1e-12)
    x = 4096 + np.tile(np.float32([-1, 1]), 24)
    assert_close(norm(x), x - 4096)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": token_ids(1, 65)}, "at most 64 tokens, not 65"),
        ({"input_ids": [[1]], "token_type_ids": [[2]]}, "token_type_ids must be between 0 and 1"),
        ({"input_ids": [[1]], "position_ids": [[64]]}, "position_ids must be between 0 and 63"),
        ({"input_ids": [[1]], "dropout_key": 0}, r"jax.random.key\(0\)"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load(build_bert())(**arguments)
