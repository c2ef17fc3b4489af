"""A user's model class reaches the commands by `--import`, or by an entry point."""

import json
import sys

import pytest

from jaxmodels.cli import main
from tests.common import byte_tokenizer, edit_json
from tests.processes import python
from tests.references import run, tiny

FAMILY = """
from __future__ import annotations
from dataclasses import dataclass
import jaxmodels as jm

@dataclass(frozen=True, kw_only=True)
class Config(jm.DecoderConfig):
    model_type: str = "{name}"

@jm.register
class Renamed(jm.CausalLM):
    config_class = Config

    def declare(self, make):
        config = self.config
        sizes = "vocab_size hidden_size intermediate_size num_hidden_layers head_dim rms_norm_eps"
        sizes += " num_attention_heads num_key_value_heads"
        llama = jm.LlamaConfig(**{{name: getattr(config, name) for name in sizes.split()}})
        self.model = self.nested(jm.LlamaModel, make, llama)
        vocab, embed = jm.Axis("vocab", config.vocab_size), jm.Axis("embed", config.hidden_size)
        self.lm_head = jm.Embedding(make, vocab, embed)
"""
# One process, since a registration lasts. Each command is for a family of its own.
COMMANDS = """
import json, sys
sys.path.remove("")  # as for the installed command
sys.path.append("site")
from jaxmodels.cli import main
for command in json.loads(sys.argv[1]):
    main(command)
"""


@pytest.mark.slow
def test_classes_come_from_a_file_a_module_or_an_installed_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference, tokenizer = tiny(vocab_size=259), byte_tokenizer()
    files = {
        "a": "code/my-family.py",
        "b": "family_b.py",
        "c": "site/plugin.py",
        "d": "code/json.py",  # which mustn't be taken for the library
    }
    for name, file in files.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(FAMILY.format(name=name))
        reference.save_pretrained(name)
        tokenizer.save_pretrained(name)
        edit_json(tmp_path / name / "config.json", model_type=name, architectures=["Renamed"])
    metadata = tmp_path / "site" / "plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[jaxmodels.families]\nmine = plugin\n")

    commands = [
        ["score", "a", "Hi", "--import=code/my-family.py", "--dtype=float32", "--json"],
        ["plan", "b", "--import=family_b", "--json"],
        ["plan", "c", "--json"],
        ["export", "d", "--import", "code/json.py", "-o", "exported"],
    ]
    score, *plans = map(json.loads, python(COMMANDS, json.dumps(commands)).splitlines())
    ids = tokenizer.encode("Hi")
    logprobs = run(reference, [ids]).logits[0, :-1].log_softmax(-1)
    assert score["logprob"] == pytest.approx(logprobs[range(2), ids[1:]].sum().item(), abs=1e-4)
    assert [plan["weights"] for plan in plans] == [4 * reference.num_parameters()] * 2
    assert json.loads((tmp_path / "exported" / "config.json").read_text())["model_type"] == "d"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.py", "there is no file absent.py"),
        ("absent", "No module named 'absent'"),
        ("./folder/", "takes a module's name or a .py file"),
        ("faulty.py", "failed at line 2 of {folder}/faulty.py: NameError"),
        ("unfinished", "SyntaxError: '(' was never closed (unfinished.py, line 1)"),
    ],
)
def test_an_import_that_fails_says_where(name, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "faulty.py").write_text("x = 1\nundefined\n")
    (tmp_path / "unfinished.py").write_text("x = (\n")
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "llama-3-8b", "--import", name])
    assert message.format(folder=tmp_path) in capsys.readouterr().err
