"""Whole runs: the command, and what survives a kill, an interrupt or a change of mesh."""

import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import jaxmodels as jm
from jaxmodels.cli import main
from jaxmodels.training import run as run_module
from tests.common import assert_close, byte_tokenizer, edit_json, mesh
from tests.magma_reference import photo
from tests.marks import exhaustive
from tests.references import build, build_bert, greedy, tiny, word_tokenizer

TOKENIZER, SMALL = byte_tokenizer(), {"vocab_size": 259, "num_hidden_layers": 1}
ROWS = [{"prompt": f"{n} " * (n % 3 + 1), "completion": "abcdefg"[n % 7 :]} for n in range(10)]
OPTIONS = {
    "steps": 6,
    "batch_size": 4,
    "save_every": 2,
    "learning_rate": 1e-2,
    "eval_fraction": 0.2,
}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    tiny(**SMALL).save_pretrained(folder / "model")
    TOKENIZER.save_pretrained(folder / "model")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return str(folder / "model"), str(folder / "data.jsonl")


@pytest.fixture(scope="module")
def unbroken(files):
    """The run that nothing disturbs."""
    return jm.finetune(jm.load(files[0]), TOKENIZER, ROWS, **OPTIONS)


@pytest.fixture
def command(capsys):
    def run(*args):
        main(["finetune", "--dtype=float32", "--json", *map(str, args)])
        return json.loads(capsys.readouterr().out)

    return run


def assert_same_result(folder, unbroken, atol):
    weights, metrics = load_file(folder / "model.safetensors"), read_metrics(folder)
    jax.tree.map(lambda a, b: assert_close(a, b, atol), weights, unbroken.model.state_dict())
    for name in ("step", "loss", "eval_loss"):
        assert_close(
            *(
                np.float32([each.get(name, 0) for each in run])
                for run in (metrics, unbroken.metrics)
            ),
            atol,
        )


def changed(model, ending):
    """A copy in which the parameter whose path ends so is larger by one."""
    chosen, rest = jm.split_trainable(model, lambda path: path.endswith(ending))
    return jm.join_trainable({path: x + 1 for path, x in chosen.items()}, rest)


def read_metrics(folder):
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def test_a_run_is_torchs_with_warmup_decay_and_clipping():
    reference, row = build(**SMALL), {"prompt": "Say ", "completion": "hello"}
    options = {"steps": 8, "warmup": 2, "learning_rate": 3e-3, "weight_decay": 0.5, "clip": 0.3}
    _, metrics = jm.finetune(
        jm.load(reference), TOKENIZER, [row], eval_rows=[row], batch_size=1, **options
    )

    ids = torch.tensor([[*TOKENIZER.encode("Say hello"), 2]])
    labels = torch.where(torch.arange(11) < 5, -100, ids)
    groups = [
        [w for w in reference.parameters() if (w.ndim > 1) == matrix] for matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], weight_decay=0.5
    )
    rates = [1e-3, 2e-3] + [1.5e-3 * (1 + math.cos(math.pi * n / 6)) for n in range(6)]
    for rate, record in zip(rates, [each for each in metrics if "loss" in each], strict=True):
        optimizer.zero_grad()
        (loss := reference(ids, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        assert_close(record["loss"], loss)
        assert record["learning_rate"] == pytest.approx(rate, rel=1e-5)
    assert_close(metrics[-1]["eval_loss"], reference(ids, labels=labels).loss)


KILLED = """
import os, signal, sys
from jaxmodels.cli import main

event, place, ending, count = {
    "saving": ("os.rename", 1, "training-state/4", 1),
    "logging": ("open", 0, "/metrics.jsonl", 3),
    "finishing": ("os.rename", 1, "out/config.json", 1),
}[sys.argv[1]]


def kill_in_time(name, args, seen=[]):
    if name == event and str(args[place]).endswith(ending):
        seen.append(name)
        if len(seen) == count:
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(kill_in_time)
main(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "kills",  # the moment of each, and the newest state that it leaves
    [{"saving": "2", "finishing": "6"}, exhaustive({"saving": "2", "logging": "2"})],
    ids=" ".join,
)
def test_after_each_kill_the_same_command_goes_on_to_the_same_weights(
    files, unbroken, command, tmp_path, kills
):
    arguments = [*files, f"--output={tmp_path / 'out'}", *FLAGS]
    for moment, newest in kills.items():
        process = subprocess.run(
            [sys.executable, "-c", KILLED, moment, "finetune", *arguments, "--dtype=float32"],
            capture_output=True,
            text=True,
        )
        assert process.returncode == -signal.SIGKILL, process.stderr
        states = [path.name for path in (tmp_path / "out" / "training-state").iterdir()]
        assert max(filter(str.isdigit, states)) == newest
    assert command(*arguments)["step"] == 6
    assert_same_result(tmp_path / "out", unbroken, atol=0)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(unbroken.model([[5, 6]]).logits, opened(torch.tensor([[5, 6]])).logits)


def interrupt_at(monkeypatch, step, signals=(signal.SIGINT,)):
    def train_step(state, batch, **options):
        for number in signals if state.step + 1 == step else ():
            signal.raise_signal(number)
        return jm.train_step(state, batch, **options)

    monkeypatch.setattr(run_module, "train_step", train_step)


@pytest.mark.slow
@pytest.mark.parametrize(
    "meshes",
    [
        ["--tp=4 --fsdp=2 --accumulate=2"],
        exhaustive(["--tp=8", "--fsdp=5", "--tp=2 --fsdp=2 --accumulate=2"]),
    ],
    ids=", ".join,
)
def test_ctrl_c_saves_and_the_run_resumes_on_other_meshes(
    files, unbroken, command, tmp_path, monkeypatch, meshes
):
    arguments = [*files, f"--output={tmp_path}", *FLAGS]
    for step, flags in enumerate(["", *meshes], 1):
        interrupt_at(monkeypatch, step)
        with pytest.raises(SystemExit, match="130"):
            command(*arguments, *flags.split())
        assert (tmp_path / "training-state" / str(step)).is_dir()
    with pytest.raises(
        jm.JaxModelsError, match=r"(?s)different run.*batch_size was 4.*data differ"
    ):
        jm.finetune(
            jm.load(files[0]), TOKENIZER, ROWS[1:], output=tmp_path, **OPTIONS | {"batch_size": 2}
        )
    with pytest.raises(jm.JaxModelsError, match="weights differ"):
        jm.finetune(unbroken.model, TOKENIZER, ROWS, output=tmp_path, **OPTIONS)
    command(*arguments)
    assert_same_result(tmp_path, unbroken, atol=2e-4)  # Adam magnifies rounding in tiny gradients


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A folder with experts and three layers, and its run that nothing disturbs."""
    folder, sizes = tmp_path_factory.mktemp("mixture"), SMALL | {"num_hidden_layers": 3}
    tiny("mixtral", **sizes, num_local_experts=3, intermediate_size=20).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder), jm.finetune(jm.load(folder), TOKENIZER, ROWS, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "meshes",
    [
        ["--pp=2 --ep=2", ""],
        exhaustive(["--pp=2 --ep=2", "--cp=2 --tp=2 --sequence-parallel", "--pp=3"]),
    ],
    ids=", ".join,
)
def test_a_run_resumes_across_experts_contexts_and_pipelines(
    files, mixture, command, tmp_path, monkeypatch, meshes
):
    arguments = [mixture[0], files[1], f"--output={tmp_path}", *FLAGS]
    for step, flags in enumerate(meshes[:-1], 2):
        interrupt_at(monkeypatch, step)
        with pytest.raises(SystemExit, match="130"):
            command(*arguments, *flags.split())
    command(*arguments, *meshes[-1].split())
    assert_same_result(tmp_path, mixture[1], atol=2e-4)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_state(files, tmp_path):
    def options(third_rate):
        rate = optax.join_schedules([lambda _: 0.0, lambda _: third_rate], [2])
        return {"optimizer": optax.sgd(rate), "steps": 5, "output": tmp_path, "batch_size": 2}

    model = jm.load(files[0])
    with pytest.raises(
        jm.JaxModelsError, match=r"isn't finite at step 4. The state after step 2 is saved"
    ):
        jm.finetune(model, TOKENIZER, ROWS, **options(1e38), save_every=1)
    resumed, metrics = jm.finetune(model, TOKENIZER, ROWS, **options(0.0))
    jax.tree.map(np.testing.assert_array_equal, resumed.state_dict(), model.state_dict())
    assert [each["step"] for each in metrics] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_last_step_that_ruins_the_weights_is_not_saved(files, tmp_path):
    options = {"steps": 1, "learning_rate": 1e30, "output": tmp_path}
    with pytest.raises(jm.JaxModelsError, match="aren't finite after step 1"):
        jm.finetune(jm.load(files[0]), TOKENIZER, ROWS, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]


@pytest.mark.slow
def test_a_hangup_saves_and_the_run_resumes_on_another_day_with_the_same_weights_only(
    files, tmp_path, monkeypatch
):
    class Tomorrow(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=1)

    def run(model):
        rows, options = [{"instruction": "Hi", "output": "Yes"}], {"steps": 3, "batch_size": 1}
        jm.finetune(model, tokenizer, rows, output=tmp_path, callback=seen.append, **options)

    tokenizer, seen, model = byte_tokenizer(), [], jm.add_lora(jm.load(files[0]), rank=2)
    tokenizer.chat_template = "{{ strftime_now('%d %b') }}" + tokenizer.chat_template
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup
    interrupt_at(monkeypatch, 2, [signal.SIGHUP, signal.SIGHUP])
    with pytest.raises(KeyboardInterrupt):
        run(model)
    signal.signal(signal.SIGHUP, before)
    assert (tmp_path / "training-state" / "2").is_dir()

    monkeypatch.setattr(run_module, "datetime", Tomorrow)
    for ending in ("lm_head.weight", "o_proj.lora_B"):
        with pytest.raises(jm.JaxModelsError, match="the weights differ"):
            run(changed(model, ending))
    run(model)
    assert [each["step"] for each in seen] == [1, 2, 3]
    assert seen == read_metrics(tmp_path)


def test_running_out_of_memory_is_advice(files, monkeypatch):
    def create(*args, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes.")

    monkeypatch.setattr(jm.TrainState, "create", create)
    with pytest.raises(jm.JaxModelsError, match=r"Out of memory.*--accumulate.*plan"):
        jm.finetune(jm.load(files[0]), TOKENIZER, ROWS)


@pytest.mark.slow
def test_writes_that_a_failed_save_abandons_print_nothing():
    """A real failure leaves them behind only now and then, so these are made on purpose."""
    abandon = """
import asyncio
async def write():
    try:
        await asyncio.Event().wait()
    finally:
        raise OSError
loop = asyncio.new_event_loop()
loop.create_task(write())
loop.run_until_complete(asyncio.sleep(0))
loop.close()
write()
"""
    hide = "from jaxmodels.cli import runtime; runtime.hide_noise_of_failed_saves()"
    loud, quiet = (
        subprocess.run([sys.executable, "-c", first + abandon], capture_output=True, text=True)
        for first in ("", hide)
    )
    assert all(noise in loud.stderr for noise in ("never awaited", "was destroyed", "Traceback"))
    assert (quiet.returncode, quiet.stderr) == (0, "")


@pytest.mark.slow
def test_a_failed_save_is_one_line_and_a_cut_compilation_is_replaced(files, tmp_path):
    """The limit on a file's size also cuts off what goes into the compilation cache."""

    cache_all = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def run(limit):
        arguments = ["finetune", *files, f"--output={tmp_path / 'out'}", "--steps=1"]
        command = ["bash", "-c", f'ulimit -f {limit}; exec "$@"', "-", sys.executable]
        return subprocess.run(
            [*command, "-m", "jaxmodels", *arguments, "--dtype=float32"],
            env=os.environ | cache_all,
            capture_output=True,
            text=True,
        )

    def size_of_the_step():
        return max(path.stat().st_size for path in tmp_path.glob("cache/jit_compiled_step-*"))

    failed = run(20)
    assert "Traceback" not in failed.stderr
    assert "failed: File too large." in failed.stderr.splitlines()[-1]
    assert (failed.returncode, size_of_the_step()) == (2, 20 * 1024)
    again = run("unlimited")
    assert (again.returncode, "warning" in again.stderr) == (0, False), again.stderr
    assert size_of_the_step() > 20 * 1024


@pytest.mark.slow
@pytest.mark.parametrize("train", [exhaustive("all"), "lora"])
def test_a_base_model_tuned_on_chats_stops_at_the_end_of_a_turn(files, tmp_path, train):
    (tokenizer := byte_tokenizer()).add_special_tokens({"pad_token": "<pad>"})
    tokenizer.chat_template = tokenizer.chat_template.replace("</s>", "<pad>")  # whose id is 0
    model = jm.load(files[0])
    model.generation_config = {"eos_token_id": 2}
    model = jm.add_lora(model, rank=2) if train == "lora" else model
    rows, options = [{"instruction": "Hi", "output": "Yes"}], {"steps": 1, "base_model": files[0]}
    trained, _ = jm.finetune(model, tokenizer, rows, output=tmp_path, **options)
    assert model.generation_config["eos_token_id"] == 2
    assert trained.generation_config["eos_token_id"] == [2, 0]
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == [2, 0]
    assert jm.load(tmp_path, abstract=True).generation_config["eos_token_id"] == [2, 0]


@pytest.mark.slow
@pytest.mark.parametrize("train", ["all", exhaustive("lora")])
def test_preferences_train_by_dpo_against_the_starting_model(files, command, tmp_path, train):
    row = {"prompt": "Say ", "chosen": "yes", "rejected": "no, never"}
    (data := tmp_path / "a.jsonl").write_text(json.dumps(row))
    flags = [f"--train={train}", "--steps=2", "--dpo-beta=0.3", "--learning-rate=1e-3"]
    last = command(files[0], data, f"--eval-data={data}", f"--output={tmp_path / 'out'}", *flags)
    assert read_metrics(tmp_path / "out")[1]["loss"] == pytest.approx(math.log(2), abs=1e-5)

    def margin(model):
        each = [torch.tensor([[*TOKENIZER.encode(f"Say {row[key]}"), 2]]) for key in list(row)[1:]]
        labels = [torch.where(torch.arange(ids.numel()) < 5, -100, ids) for ids in each]
        sums = [
            model(i, labels=y).loss * (i.numel() - 5) for i, y in zip(each, labels, strict=True)
        ]
        return (sums[1] - sums[0]).item()

    opener = peft.AutoPeftModelForCausalLM if train == "lora" else transformers.AutoModelForCausalLM
    gained = 0.3 * (margin(opener.from_pretrained(tmp_path / "out")) - margin(tiny(**SMALL)))
    assert gained > 0.01
    assert last["eval_reward_margin"] == pytest.approx(gained, abs=1e-4)
    assert last["eval_loss"] == pytest.approx(math.log1p(math.exp(-gained)), abs=1e-4)


def constant_loss(model, batch, key, *, value):
    ones = jax.numpy.ones(len(batch["input_ids"]))
    return value * ones, ones, {"twice": 2 * value * ones}


def test_a_loss_of_ones_own_is_trained_on_and_evaluated(files):
    options = {"steps": 1, "optimizer": optax.sgd(1.0), "loss": partial(constant_loss, value=3.0)}
    _, (before, step, _) = jm.finetune(
        jm.load(files[0]), TOKENIZER, ROWS, eval_rows=ROWS, **options
    )
    assert before == {"step": 0, "eval_loss": 3, "eval_twice": 6}
    assert (step["loss"], step["twice"]) == (3, 6)


@pytest.mark.slow
def test_training_state_of_format_1_still_resumes(tmp_path):
    """The folder was written when the format was introduced. Never write it again."""
    shutil.copytree(DATA / "training-format-1", tmp_path, dirs_exist_ok=True)
    model = jm.add_lora(jm.load(tmp_path / "base", mesh=mesh(2)), rank=2)
    options = {"steps": 3, "batch_size": 4, "learning_rate": 1e-2}
    other = changed(model, "layers.0.mlp.down_proj.weight")
    with pytest.raises(jm.JaxModelsError, match="the weights differ"):
        jm.finetune(other, TOKENIZER, ROWS, output=tmp_path / "run", **options)
    resumed = jm.finetune(model, TOKENIZER, ROWS, output=tmp_path / "run", **options)
    assert resumed.metrics[0]["tokens_per_second"] == 1  # the stored record, not a new one
    whole = jm.finetune(model, TOKENIZER, ROWS, **options)
    jax.tree.map(assert_close, resumed.model.state_dict(), whole.model.state_dict())
    edit_json(tmp_path / "run" / "training-state" / "3" / "about" / "metadata", format=2)
    with pytest.raises(jm.JaxModelsError, match="format 2, of a newer jaxmodels"):
        jm.finetune(model, TOKENIZER, ROWS, output=tmp_path / "run", **options)


@pytest.mark.slow
def test_lora_from_the_command_opens_in_peft_or_merged(files, command, tmp_path):
    flags = [*files, *FLAGS, "--train=lora", "--lora-rank=2", "--lora-target=v_proj"]
    command(*flags, f"--output={tmp_path / 'lora'}")
    shutil.copytree(tmp_path / "lora", tmp_path / "whole")
    command(*flags, f"--output={tmp_path / 'whole'}", "--merge", "--dtype=bfloat16")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    with torch.no_grad():
        logits = [
            model(torch.tensor([[5, 6]])).logits for model in (adapted, merged, tiny(**SMALL))
        ]
    assert_close(logits[0], logits[1])
    assert (logits[0] - logits[2]).abs().max() > 0.01
    with pytest.raises(SystemExit, match="2"):  # it would be merged a second time
        command(tmp_path / "whole", *flags[1:], f"--output={tmp_path / 'whole'}", "--merge")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*doesn't use")
def test_bert_gets_a_head_for_the_labels_in_a_csv_file(command, tmp_path):
    transformers.set_seed(0)
    config = build_bert(num_hidden_layers=1).config
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    word_tokenizer().save_pretrained(tmp_path / "bert")
    lines = [
        f"{'ab' if n % 2 else 'xy'} {'cdefg'[n % 5]};{['late', 'early'][n % 2]}" for n in range(40)
    ]
    (tmp_path / "a.csv").write_bytes("\r\n".join(["\ufeffText;Label", *lines]).encode())
    flags = [
        "--epochs=8",
        "--learning-rate=3e-3",
        "--eval-fraction=0.2",
        f"--output={tmp_path / 'out'}",
    ]
    assert command(tmp_path / "bert", tmp_path / "a.csv", *flags)["eval_accuracy"] == 1
    pipeline = transformers.pipeline("text-classification", tmp_path / "out")
    assert [each["label"] for each in pipeline(["ab c", "xy c"])] == ["early", "late"]


@pytest.mark.slow
def test_magma_trains_its_adapters_and_prefix_on_captions(command, files, tmp_path):
    for n in range(2):
        photo(seed=n).save(tmp_path / f"{n}.png")
    (tmp_path / "a.csv").write_text("image,caption\n0.png,one\n1.png,another\n")
    source, flags = (
        DATA / "magma-format-1",
        ["--steps=2", "--batch-size=3", f"--tokenizer={files[0]}"],
    )
    command(source, tmp_path / "a.csv", f"--output={tmp_path / 'out'}", *flags, "--rematerialize")
    before, after = (
        load_file(folder / "model.safetensors") for folder in (source, tmp_path / "out")
    )
    for name, weight in before.items():
        rate = 2e-6 if ".enc." in name else 8e-4
        trains = ("adapter" in name or "image_prefix" in name) and "running" not in name
        moved = np.abs(after[name] - weight).max()
        assert 0.3 * rate < moved < 2 * rate if trains else moved == 0, name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora-rank=4"], "--lora-rank needs --train lora"),
        (["--train=lora", "--lora-target=query"], "LoRA target 'query'"),
        (["--train=adapters"], "has no adapters"),
        (["--steps=2", "--epochs=1"], "epochs or steps"),
        (["--accumulate=9"], "can't exceed batch_size"),
        (
            ["--max-length=8", "--column=prompt=completion", "--column=completion=nothing"],
            "Line 1 of",
        ),
        (["--eval-data=BAD"], "Line 3 of BAD needs a text for 'text'"),
        (["--output=MODEL"], "holds a model that training would replace"),
        (["--eval-every=1", "--eval-fraction=0"], "none are held out"),
        (["--warmup=50"], "leaves none of 2 steps"),
        (["--lora-dropout=0.1"], "--lora-dropout needs --train lora"),
        (["--train=lora", "--lora-dropout=2"], "LoRA's dropout"),
        (["--dpo-beta=0.2"], "dpo_beta is for rows with chosen and rejected"),
        (["BAD"], "Line 3 of BAD needs a text for 'text'"),
        (["--hosts=2"], "--coordinator, --hosts and"),
    ],
)
def test_a_mistake_exits_2_before_any_weight_is_loaded(
    files, command, tmp_path, capsys, monkeypatch, flags, message
):
    monkeypatch.setattr("jaxmodels.checkpoints.source.folder_weights", None)
    (bad := tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n\n{"text": 7}\n')
    flags = [flag.replace("BAD", str(bad)).replace("MODEL", files[0]) for flag in flags]
    with pytest.raises(SystemExit, match="2"):
        command(*files, f"--output={tmp_path / 'out'}", *flags)
    assert message.replace("BAD", str(bad)) in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_preview_marks_what_is_learned_and_loads_no_weights(files, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxmodels.checkpoints.source.folder_weights", None)
    row = {"instruction": "Hi\x1b[2J\n⟦", "output": "Oui é\\n"}
    (path := tmp_path / "a.json").write_text(json.dumps([row] * 9))
    main(["finetune", files[0], str(path), "--preview"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"Item 1 of {path}: 38 tokens, 9 learned"
    assert lines[1::2] == [r"<s>user: Hi\x1b[2J\n\u27e6</s>assistant: ⟦Oui é\\n</s>⟧"] * 5


def test_a_model_is_not_replaced_for_the_sake_of_a_run_that_never_saved(files, tmp_path):
    shutil.copytree(files[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "training-state").mkdir()
    with pytest.raises(jm.JaxModelsError, match="no run to resume"):
        jm.finetune(jm.load(tmp_path), TOKENIZER, ROWS, output=tmp_path)


TWO_HOSTS = """
import json, sys
import jax, numpy as np
import jaxmodels as jm
from jaxmodels.analysis.verifying.checks import check_replicas
from jaxmodels.checkpoints import safetensors_file
from jaxmodels.cli import main

main(sys.argv[1:])  # trains and saves, and leaves the processes joined
sys.stdout, read = sys.__stdout__, []


class Counting(np.memmap):
    def __getitem__(self, index):
        read.append((part := np.asarray(self)[index]).size)
        return part


np.memmap = Counting
model = jm.load(sys.argv[2], mesh=jm.make_mesh(tp=4), progress=False)
share = sum(read) / model.num_parameters()
generator = jm.Generator(jm.reshard(model, jm.make_mesh(tp=2, dp=2)))
results = generator.generate([[5, 6, 7], [8]], max_new_tokens=4)
results += generator.generate([[5, 6, 7], [8]], max_new_tokens=4, temperature=1)
for step, passes in [(0, True), (1, False)]:  # what each host adds to its copies
    own = np.full((1, 2), step * jax.process_index(), np.float32)
    copies = jax.make_array_from_callback((1, 2), model.layout.sharding(), lambda index: own)
    assert check_replicas(model, {"x": copies}).passed == passes
print(json.dumps([share, [each.token_ids for each in results]]))
"""


def in_two_processes(start, arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        hosts = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--hosts=2"]
    processes = [
        subprocess.Popen(
            [sys.executable, *start, *arguments, *hosts, f"--host-index={index}"],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [["--pp=2", "--ep=2"], ["--ep=4"]], ids=" ".join)
def test_two_processes_share_out_stages_and_experts(files, mixture, flags, tmp_path):
    arguments = ["finetune", mixture[0], files[1], f"--output={tmp_path / 'out'}", *FLAGS, *flags]
    in_two_processes(["-m", "jaxmodels"], [*arguments, "--dtype=float32"])
    assert_same_result(tmp_path / "out", mixture[1], atol=2e-4)


@pytest.mark.exhaustive
def test_two_processes_learn_from_the_first_ones_rewards(files, command, tmp_path):
    (tmp_path / "by_host.py").write_text(
        "import jax\n"
        "def first_id(completion_ids):\n"
        "    return [(-1) ** jax.process_index() * ids[0] for ids in completion_ids]"
    )
    flags = [f"--reward={tmp_path / 'by_host.py'}:first_id", "--max-new-tokens=4", "--steps=2"]
    flags += ["--batch-size=2", "--num-generations=3", "--learning-rate=1e-3", "--dtype=float32"]
    command(*files, f"--output={tmp_path / 'one'}", *flags)
    arguments = ["finetune", *files, f"--output={tmp_path / 'two'}", *flags, "--tp=2", "--dp=2"]
    in_two_processes(["-m", "jaxmodels"], arguments)
    one, two = ((tmp_path / name / "completions.jsonl").read_text() for name in ("one", "two"))
    assert one == two


@pytest.mark.slow
def test_two_processes_load_generate_train_and_save_as_one_does(files, unbroken, tmp_path):
    arguments = ["finetune", *files, f"--output={tmp_path / 'out'}", *FLAGS, "--dtype=float32"]
    arguments += ["--tp=2", "--fsdp=2"]
    outputs = in_two_processes(["-c", TWO_HOSTS], arguments)
    (first, ours), (second, theirs) = (json.loads(out.splitlines()[-1]) for out, _ in outputs)
    assert first + second == pytest.approx(1, abs=0.01)  # only the norms are read twice
    assert ours == theirs
    assert ours[:2] == [greedy(tiny(**SMALL), prompt, 4) for prompt in ([5, 6, 7], [8])]
    assert_same_result(tmp_path / "out", unbroken, atol=2e-4)
