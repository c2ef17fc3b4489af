"""The main job with nothing but the package, against a record of what transformers gives."""

import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import optax
import pytest

import jaxmodels as jm
from tests.common import SMOL, assert_close, mesh

pytestmark = pytest.mark.wheel
# test_smollm2.py checks that this is what transformers gives.
RECORD = json.loads((Path(__file__).parent / "data" / "smollm2.json").read_text())


def test_the_package_is_marked_as_typed():
    assert files("jaxmodels").joinpath("py.typed").is_file()


@pytest.mark.hub
@pytest.mark.without_torch
@pytest.mark.usefixtures("default_compiler")
def test_the_command_answers_on_four_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [Path(sys.executable).with_name("jaxmodels"), "generate", SMOL, RECORD["question"]]
    command += ["--tp=4", "--dtype=float32", "--max-new-tokens=8", "--json"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed)["token_ids"] == RECORD["answer"]


@pytest.mark.hub
@pytest.mark.without_torch
def test_a_model_trains_and_is_saved(tmp_path):
    model = jm.load(SMOL, mesh=mesh(2, 2), dtype="float32", scan_layers=True)
    state = jm.TrainState.create(jm.add_lora(model), optax.adam(1e-3))
    batch = {"input_ids": [RECORD["prompt"]], "labels": [RECORD["prompt"]]}
    state, first = jm.train_step(state, batch)
    assert_close(first["loss"], RECORD["loss"])
    assert jm.train_step(state, batch)[1]["loss"] < RECORD["loss"] - 0.01
    jm.save(model, tmp_path)
    assert jm.load(tmp_path).num_parameters() == 134_515_008


@pytest.mark.without_torch
def test_verify_says_that_it_needs_torch():
    command = [sys.executable, "-m", "jaxmodels", "verify", SMOL]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr.strip()[-17:]) == (2, "pip install torch")
