"""A resumed run is the run that was saved, or is refused."""

import math
import shutil
import subprocess
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file
from tokenizers.processors import TemplateProcessing

import jaxmodels as jm
from jaxmodels.training.fingerprints import loss_fingerprint, optimizer_fingerprint
from jaxmodels.training.identity import comparable
from tests.common import assert_close, byte_tokenizer, edit_json, mesh, seeded_llama

DATA, TOKENIZER = Path(__file__).parents[1] / "data", byte_tokenizer()
BASE = DATA / "training-format-1" / "base"
ROWS = [{"prompt": f"{n} " * (n % 3 + 1), "completion": "abcdefg"[n % 7 :]} for n in range(10)]


def adapted(base=BASE, devices=None, **options):
    options = {"rank": 2, "targets": ["q_proj", "v_proj"]} | options
    return jm.add_lora(jm.load(base, mesh=devices), **options)


def scaled_loss(model, batch, key, scale=1.0):
    logits = model(batch["input_ids"]).logits
    return scale * logits.mean(axis=-1), batch["attention_mask"]


@pytest.mark.slow
def test_a_resume_with_any_setting_that_changes_the_result_is_refused(tmp_path):
    def run(model=None, **options):
        options = {"steps": 1, "output": tmp_path / "run"} | options
        return jm.finetune(model or adapted(), TOKENIZER, ROWS, **options)

    shutil.copytree(BASE, tmp_path / "other")
    edit_json(tmp_path / "other" / "config.json", attention_dropout=0.25)
    run()
    for options, message in [
        ({"model": adapted(dropout=0.1)}, "lora_dropout was 0.0, and is now 0.1"),
        ({"model": adapted(targets=["k_proj", "v_proj"])}, "lora_targets was"),
        ({"model": adapted(tmp_path / "other")}, "config.attention_dropout was"),
        ({"loss": scaled_loss}, "loss was the usual, and is now scaled_loss"),
        ({"optimizer": optax.adamw(1e-3)}, "optimizer was the usual AdamW"),
        ({"weight_decay": 0.1}, "weight_decay was 0.0"),
        ({"clip": 0}, "clip was 1.0"),
        ({"schedule": "linear"}, "schedule was cosine"),
        ({"warmup": 0}, "warmup was 0.05"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=f"(?s)different run.*{message}"):
            run(**options)
    assert len(run(learning_rate=1e-5, accumulate=2, rematerialize=True).metrics) == 1


def test_a_loss_is_its_code_and_what_it_is_bound_to():
    def closing_over(options, log):
        def loss(model, batch, key):
            log.append(key)
            return options.scale

        return loss

    def with_teacher(devices=None, **options):
        return partial(scaled_loss, scale=seeded_llama(devices, num_hidden_layers=1, **options))

    different = [
        scaled_loss,
        partial(scaled_loss, scale=2.0),
        partial(scaled_loss, scale=np.ones(2)),
        partial(scaled_loss, scale=np.zeros(2)),
        with_teacher(),
        with_teacher(intermediate_size=8),
        lambda model, batch, key: batch + 1,
        lambda model, batch, key: batch - 1,
        closing_over(Namespace(scale=1), []),
        closing_over(Namespace(scale=2), []),
        partial(jm.dpo_loss, beta=0.1),
        partial(jm.dpo_loss, beta=0.2),
    ]
    assert len(set(map(loss_fingerprint, different))) == len(different)
    for first, second in [
        (with_teacher(), with_teacher(mesh(2))),
        (closing_over(Namespace(scale=1, steps=3), []), closing_over(Namespace(scale=1), [5])),
    ]:
        assert loss_fingerprint(first) == loss_fingerprint(second)


def _scale_of(options):
    return options.scale if isinstance(options, Namespace) else options["scale"]


def _loss_with_options(model, batch, key, options):
    return _scale_of(options)


class _Scaled:
    def __init__(self, scale, steps):
        self.scale, self.steps = scale, steps

    def __call__(self, model, batch, key):
        return self.scaled(batch)

    def scaled(self, values):
        return self.scale * values


@pytest.mark.parametrize(
    "make_loss",
    [
        _Scaled,
        lambda **options: partial(_loss_with_options, options=options),
        lambda **options: partial(_loss_with_options, options=Namespace(**options)),
        lambda scale, steps: partial(scaled_loss, scale=np.array([f"{scale}."], object)),
    ],
    ids=["object", "dict", "namespace", "array of objects"],
)
def test_only_the_options_that_a_loss_or_its_helpers_read_count(make_loss):
    losses = [make_loss(scale=scale, steps=steps) for scale, steps in [(1, 3), (1, 4), (2, 3)]]
    first, longer, scaled = map(loss_fingerprint, losses)
    assert first == longer != scaled


def test_a_scripts_variable_is_not_taken_for_an_attribute_or_a_key(monkeypatch):
    before = loss_fingerprint(scaled_loss)
    for name in ("logits", "input_ids"):
        monkeypatch.setitem(globals(), name, np.ones(2))
    assert loss_fingerprint(scaled_loss) == before


def test_an_optimizer_is_all_its_settings_but_its_rate():
    def optimizers(rate):
        return [
            optax.adamw(rate),
            optax.adamw(rate, b1=0.8),
            optax.adamw(rate, weight_decay=0.1),
            optax.adamw(rate, mask=lambda params: {name: "a" in name for name in params}),
            optax.adamw(rate, mask=lambda params: {name: "b" in name for name in params}),
            optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)),
            optax.chain(optax.clip_by_global_norm(2.0), optax.adamw(rate)),
            optax.lamb(rate),
            optax.lion(optax.linear_schedule(rate, 0, round(1 / rate))),
            optax.adafactor(rate),
            optax.contrib.muon(rate),
            optax.contrib.muon(rate, ns_steps=3),
            optax.inject_hyperparams(optax.sgd)(rate),
        ]

    first, second = (list(map(optimizer_fingerprint, optimizers(rate))) for rate in (0.1, 0.01))
    assert first == second
    assert len(set(first)) == len(first)


@pytest.mark.exhaustive
def test_fingerprints_are_the_same_in_another_process():
    script = (
        "from tests.training.test_resuming import *\n"
        "print(loss_fingerprint(scaled_loss), optimizer_fingerprint(optax.contrib.muon(0.1)))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=DATA.parents[1], text=True
    )
    expected = loss_fingerprint(scaled_loss), optimizer_fingerprint(optax.contrib.muon(0.1))
    assert printed.strip() == " ".join(expected)


def test_after_an_upgrade_only_what_was_recorded_alike_is_compared():
    saved = {"release": "1", "fingerprinted_with": "a", "loss": "f #1", "optimizer": "AdamW"}
    now = {"release": "2", "fingerprinted_with": "b", "loss": "f #2", "optimizer": "own #3", "x": 1}
    assert comparable(now, saved) == {"optimizer": "own #3"}


@pytest.mark.slow
def test_a_run_that_release_0_1_began_with_muon_ends_as_it_would_have(tmp_path):
    """That release wrote the folder, with the weights that it ended at. Never write it again."""
    shutil.copytree(DATA / "training-format-1-muon", tmp_path, dirs_exist_ok=True)
    options = {"batch_size": 4, "optimizer": optax.contrib.muon(1e-2), "output": tmp_path / "run"}
    expected = load_file(tmp_path / "expected.safetensors")
    for _ in range(2):  # the second time, from the state that this release has saved
        weights = jm.finetune(adapted(), TOKENIZER, ROWS, steps=3, **options).model.state_dict()
        jax.tree.map(assert_close, {name: weights[name] for name in expected}, expected)


@pytest.mark.slow
def test_a_run_that_release_0_1_tokenized_wrongly_resumes_on_the_corrected_rows(tmp_path):
    def resumed(tokenizer, rows):
        shutil.copytree(DATA / "training-format-1" / "run", tmp_path, dirs_exist_ok=True)
        model = jm.add_lora(jm.load(BASE), rank=2)
        return jm.finetune(model, tokenizer, rows, steps=3, batch_size=4, output=tmp_path).metrics

    other_rows, closing = ROWS[::-1], byte_tokenizer()
    with pytest.raises(jm.JaxModelsError, match="the data differ"):
        resumed(TOKENIZER, other_rows)
    closing.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    metrics = resumed(closing, other_rows)  # whose checksum differs, as corrected rows' would
    assert [record["step"] for record in metrics] == [1, 2, 3]
    assert metrics[0]["tokens_per_second"] == 1  # the stored record


@pytest.mark.exhaustive
def test_adafactor_resumes_on_another_mesh(tmp_path):
    def run(devices, steps, output):
        options = {"optimizer": optax.adafactor(0.01, min_dim_size_to_factor=2), "output": output}
        model = jm.load(BASE, mesh=devices)
        return jm.finetune(model, TOKENIZER, ROWS, steps=steps, **options).model.state_dict()

    run(mesh(2), 1, tmp_path)
    jax.tree.map(assert_close, run(mesh(fsdp=4), 2, tmp_path), run(None, 2, None))


@pytest.mark.slow
def test_dpo_after_lora_tuning_starts_at_ln_2_and_resumes_with_that_reference(tmp_path):
    adapter, rest = jm.split_trainable(adapted())
    tuned = jm.join_trainable({path: x + 0.5 for path, x in adapter.items()}, rest)
    rows = [{"prompt": "Say ", "chosen": "yes", "rejected": "no"}]
    options = {"optimizer": optax.sgd(1.0), "eval_rows": rows, "output": tmp_path}
    _, (before, first, after) = jm.finetune(tuned, TOKENIZER, rows, steps=1, **options)
    assert before["eval_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert after["eval_loss"] < math.log(2) - 1e-3
    resumed = jm.finetune(tuned, TOKENIZER, rows, steps=2, **options).metrics[3]
    assert resumed["loss"] == pytest.approx(after["eval_loss"], abs=1e-5)
