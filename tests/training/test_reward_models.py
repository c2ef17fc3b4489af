"""Reward models against trl, and `jm.classify` on chats."""

import datasets
import optax
import peft
import pytest
import torch
import transformers
import trl

import jaxmodels as jm
from tests.common import SIZES, assert_close, byte_tokenizer, mesh
from tests.marks import exhaustive, slow
from tests.references import randomized, run


def message(role, content):
    return [{"role": role, "content": content}]


TEXTS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " a kind of cheese.", "margin": 0.5},
    {"prompt": "Two and two", "chosen": " make four, always.", "rejected": " no", "margin": 0.0},
    {"prompt": "Hi", "chosen": " there</s>", "rejected": "!", "margin": 2.0},
]
CHATS = [
    {
        "prompt": message("user", row["prompt"]),
        "chosen": message("assistant", row["chosen"].removesuffix("</s>")),
        "rejected": message("assistant", row["rejected"]),
    }
    for row in TEXTS
]


def classifier(labels=1):
    sizes = SIZES | {"vocab_size": 259, "num_hidden_layers": 1, "attention_dropout": 0.5}
    config = transformers.LlamaConfig(**sizes, num_labels=labels)
    return randomized(transformers.LlamaForSequenceClassification(config))


@pytest.mark.parametrize(
    ("rows", "pad", "options", "sizes"),
    [
        slow(TEXTS, "<pad>", {"center_rewards_coefficient": 0.1}, {"tp": 2, "dp": 2}),
        slow(CHATS, None, {}, {}),
        exhaustive(CHATS, "<pad>", {}, {"fsdp": 2}),
    ],
    ids=["texts", "chats", "chats with padding"],
)
def test_a_step_is_trls_and_the_result_scores_alike(rows, pad, options, sizes, tmp_path):
    reference, tokenizer = classifier(), byte_tokenizer()
    tokenizer.pad_token = pad
    trained, (record,) = jm.finetune(
        jm.load(reference, mesh=mesh(**sizes)),
        tokenizer,
        rows,
        optimizer=optax.sgd(0.1),
        accumulate=2,
        output=tmp_path / "ours",
        **options,
    )

    options = options | {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    trainer = trl.RewardTrainer(
        reference,
        trl.RewardConfig(str(tmp_path), report_to=[], **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    reference.eval()
    loss = trainer.compute_loss(reference, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    assert_close(record["loss"], loss, 1e-5)
    assert record["accuracy"] == pytest.approx(trainer._metrics["eval"]["accuracy"][0])
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(saved.state_dict(), reference.state_dict(), rtol=0, atol=1e-5)
    assert saved.config.pad_token_id == reference.config.pad_token_id

    chats = [row["prompt"] + row["chosen"] for row in CHATS]
    results = jm.classify(trained, tokenizer, [*chats, "A text"], progress=False)
    for chat, result in zip(chats, results, strict=False):
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        assert_close(result.logits, run(saved, [ids]).logits[0])
    assert len(jm.classify(trained, tokenizer, chats[0], progress=False)) == 1


@pytest.mark.slow
def test_an_adapter_scores_the_token_that_it_was_trained_on_however_it_is_opened(tmp_path):
    (reference := classifier()).save_pretrained(base := tmp_path / "base")
    jm.finetune(
        base, byte_tokenizer(), CHATS, train="lora", output=(run_folder := tmp_path / "run")
    )
    jm.export(run_folder, tmp_path / "merged", progress=False)
    theirs = peft.PeftModel.from_pretrained(reference, run_folder)
    expected = run(theirs, [[1, 9, 8]]).logits  # EOS serves as padding, so it isn't what is scored
    for model in (
        jm.load(run_folder),
        jm.load_lora(jm.load(base), run_folder),
        jm.load(tmp_path / "merged"),
    ):
        assert_close(model([[1, 9, 8, 2]]).logits, expected)


def test_a_reward_model_has_one_output():
    with pytest.raises(jm.JaxModelsError, match="one output, and this one has 2"):
        jm.finetune(jm.load(classifier(labels=2)), byte_tokenizer(), TEXTS)


def test_classify_names_the_chat_that_is_bad_or_too_long():
    model, tokenizer = jm.load(classifier()), byte_tokenizer()
    with pytest.raises(jm.JaxModelsError, match='Input 2: Message 1 needs a "role"'):
        jm.classify(model, tokenizer, ["a", [{"content": "b"}]])
    with pytest.raises(jm.JaxModelsError, match="Input 1 has 608 tokens"):
        jm.classify(model, tokenizer, [message("user", "a" * 600)])


@pytest.mark.exhaustive
def test_an_encoder_by_name_gets_a_head_for_a_reward(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=259, num_hidden_layers=1, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    options = {"steps": 30, "learning_rate": 1e-2, "train": "lora"}
    trained, records = jm.finetune(tmp_path, byte_tokenizer(), TEXTS, **options)
    assert trained.config.labels == ("reward",)
    assert records[-1]["accuracy"] == 1
