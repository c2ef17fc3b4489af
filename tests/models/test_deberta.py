"""DeBERTa's options, against transformers. test_families.py has every head in the form of v3."""

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

import jaxmodels as jm
from jaxmodels.models.deberta.config import DebertaV2Config, relative_rows
from jaxmodels.models.deberta.model import DebertaV2Model
from tests.common import BERT_SIZES, assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import randomized, run

IDS = token_ids(3, 21)
MASK = (np.arange(21) < np.array([[21], [9], [1]])).astype(int)
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
V3 = {
    "relative_attention": True,
    "pos_att_type": "p2c|c2p",
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "position_buckets": 8,
    "max_relative_positions": 16,
}
V2 = V3 | {"conv_kernel_size": 3, "conv_act": "gelu"}
FORMS = {
    "v2": V2,
    "absolute": {"type_vocab_size": 2, "conv_kernel_size": 5, "pos_att_type": ["c2p"]},
    "unshared": {
        "relative_attention": True,
        "pos_att_type": "c2p|p2c",
        "max_relative_positions": 6,
    },
    "c2p": V3 | {"pos_att_type": ["c2p"], "share_att_key": False, "max_relative_positions": -1},
    "p2c": V3 | {"pos_att_type": ["p2c"]},
}


def deberta(head="Model", **options):
    config = transformers.DebertaV2Config(**BERT_SIZES | NO_DROPOUT | options)
    return randomized(getattr(transformers, f"DebertaV2{head}")(config))


@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        slow("v2", {"cp": 2, "tp": 2}),
        slow("absolute", {}),
        slow("unshared", {"tp": 4}),
        exhaustive("c2p", {"fsdp": 5}),
        exhaustive("p2c", {"pp": 2, "dp": 2}),
    ],
)
def test_each_form_is_transformers_with_padding_on_either_side(form, sizes):
    reference, types = deberta(**FORMS[form]), IDS % 2  # which most forms pass over
    model = jm.load(reference, mesh=mesh(**sizes))
    expected = run(reference, IDS, MASK, types).last_hidden_state[MASK == 1]
    assert_close(np.asarray(model(IDS, MASK, types).last_hidden_state)[MASK == 1], expected)

    def padded_left(rows):
        return np.stack([np.roll(row, 21 - n) for row, n in zip(rows, MASK.sum(1), strict=True)])

    output = model(*map(padded_left, (IDS, MASK, types)))
    assert_close(np.asarray(output.last_hidden_state)[padded_left(MASK) == 1], expected)


def test_every_distance_has_the_bucket_that_transformers_gives_it():
    offsets = np.arange(-2000, 2001)
    expected = make_log_bucket_position(torch.tensor(offsets), 256, 512).numpy()
    np.testing.assert_array_equal(relative_rows(offsets, 256, 512), (expected + 256).clip(0, 511))


@pytest.mark.parametrize(
    ("sizes", "scan_layers"),
    [
        slow({"tp": 2}, False),
        exhaustive({"pp": 2, "fsdp": 2}, True),
        exhaustive({"cp": 2, "tp": 2}, False),
    ],
)
def test_a_step_of_training_is_transformers(sizes, scan_layers):
    reference, labels = deberta("ForSequenceClassification", **V2), np.array([0, 1, 1])
    model = jm.load(reference, mesh=mesh(**sizes), scan_layers=scan_layers)
    loss = reference(*map(torch.tensor, (IDS, MASK)), labels=torch.tensor(labels)).loss
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()

    batch = {"input_ids": IDS, "attention_mask": MASK, "labels": labels}
    state, metrics = jm.train_step(jm.TrainState.create(model, optax.sgd(1.0)), batch)
    assert_close(metrics["loss"], loss)
    jax.tree.map(assert_close, state.model.state_dict(), dict(reference.state_dict()))


@pytest.mark.exhaustive
def test_lora_reaches_the_distances_and_no_mesh_changes_the_dropout(tmp_path):
    options = V3 | {"hidden_dropout_prob": 0.2}
    deberta("ForSequenceClassification", **options).save_pretrained(tmp_path / "base")
    targets = ["query_proj", "key_proj"]
    config = peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=targets, task_type="SEQ_CLS")
    theirs = peft.get_peft_model(deberta("ForSequenceClassification", **options), config)
    randomized_names = [name for name, _ in theirs.named_parameters() if "lora_B" in name]
    for name in randomized_names:
        torch.nn.init.normal_(theirs.get_parameter(name), std=0.3)
    theirs.save_pretrained(tmp_path / "adapter")

    alone = jm.load_lora(jm.load(tmp_path / "base"), tmp_path / "adapter")
    assert_close(alone(IDS).logits, run(theirs.eval(), IDS).logits)
    ids, key = token_ids(18, 9), jax.random.key(0)
    pipelined = jm.reshard(alone, mesh(pp=2))
    assert_close(pipelined(ids, dropout_key=key).logits, alone(ids, dropout_key=key).logits)


@pytest.mark.slow
def test_the_published_pretraining_files_open_bare_or_with_their_own_head(tmp_path):
    reference = deberta("ForMaskedLM", **V3, legacy=False)
    reference.save_pretrained(tmp_path)
    expected = run(reference, IDS).logits
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["deberta.embeddings.position_embeddings.weight"] = torch.ones(64, 48)
    tensors["mask_predictions.dense.weight"] = torch.ones(48, 48)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.warns(UserWarning, match="doesn't use: mask_predictions.dense.weight$"):
        assert_close(jm.load(tmp_path)(IDS).logits, expected)

    edit_json(tmp_path / "config.json", drop=["architectures", "legacy"], pos_att_type="p2c|c2p")
    with pytest.warns(UserWarning, match="lm_predictions"):
        assert type(jm.load(tmp_path)) is DebertaV2Model


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"embedding_size": 128}, "embedding_size=128 isn't supported"),
        ({"pos_att_type": "c2p|p2p"}, "pos_att_type must be a list in which each is c2p or p2c"),
        ({"conv_groups": 2}, "conv_groups must be 1"),
        ({"conv_kernel_size": 2}, "must be odd"),
        ({"position_buckets": 1}, r"position_buckets \(1\) must be from 2"),
    ],
)
def test_what_it_cannot_follow_is_refused(entries, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        DebertaV2Config.from_dict(entries)


@pytest.mark.slow
def test_v3_large_is_planned_and_traced():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    entries = V3 | sizes | {"position_buckets": 256, "max_relative_positions": -1}
    model = DebertaV2Model(DebertaV2Config.from_dict(entries), rngs=None)
    with torch.device("meta"):
        reference = transformers.DebertaV2Model(transformers.DebertaV2Config(**entries))
    assert model.num_parameters() == reference.num_parameters() == 434_012_160
    assert jm.plan(model.config, dtype="float32").weights == 4 * 434_012_160
    ids = jax.ShapeDtypeStruct((2, 512), "int32")
    output = jax.eval_shape(lambda model, ids: model(ids), model, ids)
    assert output.last_hidden_state.shape == (2, 512, 1024)
