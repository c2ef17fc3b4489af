"""The command `finetune` with rewards, and for a reward model."""

import json

import pytest

import jaxmodels as jm
from jaxmodels.cli import main
from tests.common import byte_tokenizer, seeded_llama

CHECKS = """
def longer(completions, weight_of, chosen, log_extra, **kwargs):
    log_extra("chosen", chosen)
    return [len(text) * float(weight) for text, weight in zip(completions, weight_of)]

def broken(completions, **kwargs):
    return [1 / 0 for _ in completions]
"""


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jm.save(seeded_llama(vocab_size=259, num_hidden_layers=1), "base", tokenizer=byte_tokenizer())
    (tmp_path / "my-checks.py").write_text(CHECKS)
    (tmp_path / "rows.csv").write_text("Prompt;weight_of;chosen;rejected\nOne;1;a;b\nTwo;2;c;d\n")
    return lambda *flags: main(
        ["finetune", "base", "rows.csv", "-o", "run", "--dtype=float32", *flags]
    )


@pytest.mark.slow
def test_a_reward_comes_from_a_file_and_its_error_has_no_traceback(finetune, tmp_path, capsys):
    flags = ["--max-new-tokens=4", "--num-generations=3", "--train=lora", "--json"]
    with pytest.raises(SystemExit):
        finetune("--reward=my-checks.py:broken", *flags)
    error = capsys.readouterr().err
    assert "of rows.csv, with ZeroDivisionError" in error
    assert "Traceback" not in error

    finetune("--reward=my-checks.py:longer", "--reward-weight=2", *flags)
    result = json.loads(capsys.readouterr().out)
    assert result["reward"] == pytest.approx(2 * result["rewards/longer"])
    assert result["learning_rate"] == pytest.approx(1e-6)
    samples = (tmp_path / "run" / "completions.jsonl").read_text().splitlines()
    assert [json.loads(line)["logged"]["chosen"] for line in samples] in (["a"] * 3, ["c"] * 3)


@pytest.mark.exhaustive
def test_a_language_model_becomes_a_reward_model(finetune):
    finetune("--reward-model", "--drop-column=weight_of", "--train=lora")
    assert jm.load("run", abstract=True).config.labels == ("reward",)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--reward=my-checks.py", "takes FILE:FUNCTION"),
        ("--reward=my-checks.py:longr", "longer"),
        ("--reward=absent.py:f", "there is no file absent.py"),
        ("--tool=my-checks.py:longer", "tools is for training with rewards"),
        ("--beta=0.1", "beta is for training with rewards"),
    ],
)
def test_a_mistaken_flag_is_named(flag, message, finetune, capsys):
    with pytest.raises(SystemExit):
        finetune(flag)
    assert message in capsys.readouterr().err
