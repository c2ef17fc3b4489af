"""The sequence classifier that every decoder gets."""

import pickle

import numpy as np
import optax
import peft
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.modeling.registry import registered
from jaxmodels.sharding.memory import device_bytes
from tests.checkpoints.test_folders import trained
from tests.checkpoints.test_peft import shaken
from tests.common import SIZES, assert_close, byte_tokenizer, mesh, token_ids
from tests.references import randomized, run, run_on_text, tiny

IDS = token_ids(3, 7)
TEXTS = ["Fine.", "Not at all what I asked for", "Yes"]


def classifier(**options):
    config = transformers.LlamaConfig(**SIZES | {"num_labels": 3, "pad_token_id": 0} | options)
    return randomized(transformers.LlamaForSequenceClassification(config))


def test_every_decoder_has_one_that_can_be_pickled():
    for model_type, classes in registered().items():
        if any(issubclass(cls, jm.Decoder) for cls in classes.values()):
            (name,) = (n for n in classes if n.endswith("ForSequenceClassification"))
            assert name.removesuffix("ForSequenceClassification") + "Model" in classes, model_type
    cls = registered()["qwen3"]["Qwen3ForSequenceClassification"]
    assert pickle.loads(pickle.dumps(cls)) is cls


def test_it_reads_the_last_token_that_is_not_padding():
    reference, ids = classifier(), IDS.copy()
    ids[0, :3] = ids[1, -2:] = 0
    model, mask = jm.load(reference, mesh=mesh(2, 2)), (ids != 0).astype(int)
    expected = np.concatenate([run(reference, [row[row != 0].tolist()]).logits for row in ids])
    assert_close(model(ids, mask).logits, expected)
    assert_close(model(np.where(mask, ids, 5), mask).logits, expected)
    assert_close(model(ids).logits, run(reference, ids).logits)


@pytest.mark.slow
def test_a_reward_model_scores_texts_trains_plans_and_verifies(tmp_path):
    reference, tokenizer = classifier(num_labels=1, vocab_size=259), byte_tokenizer()
    reference.save_pretrained(tmp_path / "model")
    model = jm.load(tmp_path / "model", mesh=mesh(2))
    expected = np.concatenate([run_on_text(reference, tokenizer, text).logits for text in TEXTS])
    assert_close([each.logits for each in jm.classify(model, tokenizer, TEXTS)], expected)
    rows = [{"text": text, "label": 0.5} for text in TEXTS]
    assert jm.evaluate(model, tokenizer, rows) == pytest.approx(
        {"loss": np.square(expected - 0.5).mean()}, abs=1e-4
    )
    with pytest.raises(jm.JaxModelsError, match="one label for each row"):
        jm.evaluate(model, tokenizer, rows, packing=True)
    assert jm.plan(tmp_path / "model", tp=2).weights == device_bytes(model)
    assert jm.verify(model, tmp_path / "model", IDS[0]).passed

    labels = np.float32([1, -1, 0.5])
    (loss := reference(torch.tensor(IDS), labels=torch.tensor(labels)).loss).backward()
    torch.optim.SGD(reference.parameters(), lr=0.01).step()
    state = jm.TrainState.create(model, optax.sgd(0.01))
    state, metrics = jm.train_step(state, {"input_ids": IDS, "labels": labels})
    assert_close(metrics["loss"], loss)
    for name, weight in state.model.state_dict().items():
        assert_close(weight, reference.state_dict()[name])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*doesn't use")
def test_a_new_head_on_a_language_model_travels_with_its_adapter(tmp_path):
    tiny(pad_token_id=0).save_pretrained(base := tmp_path / "base")
    with pytest.raises(jm.JaxModelsError, match='architecture="ForSequenceClassification"'):
        jm.load(base, labels=["a", "b"])
    head = {"architecture": "ForSequenceClassification", "labels": ["no", "maybe", "yes"]}
    model = shaken(jm.add_lora(jm.load(base, fresh="head", **head)))
    jm.save_lora(model, tmp_path / "ours", base_model=base)
    auto = peft.AutoPeftModelForSequenceClassification
    expected = run(auto.from_pretrained(tmp_path / "ours", num_labels=3), IDS).logits
    again = jm.load(tmp_path / "ours")
    assert_close(again(IDS).logits, expected)
    jm.save(jm.merge_lora(again), tmp_path / "merged")
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert merged.config.id2label == {0: "no", 1: "maybe", 2: "yes"}
    assert_close(run(merged, IDS).logits, expected)


def test_pefts_score_replaces_the_bases(tmp_path):
    reference = trained(classifier(), tmp_path, task_type="SEQ_CLS", target_modules=["q_proj"])
    assert_close(jm.load(tmp_path / "theirs")(IDS).logits, run(reference, IDS).logits)
