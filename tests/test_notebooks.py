"""Every notebook runs top to bottom, and draws a figure.

By default they share this process, with its imports and its compiled programs, and the longer ones
get smaller inputs. With --exhaustive, each also runs at full size in a Jupyter kernel of its own.
"""

import ast
import json
import re
from pathlib import Path

import pytest

import jaxmodels as jm
from tests.speech import require_espeak

plt = pytest.importorskip("matplotlib.pyplot")

pytestmark = pytest.mark.hub
NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# What these learn isn't checked, so one of the model's 30 layers is enough.
ONE_LAYER = {
    'jm.load(name, dtype="float32")': 'jm.load(name, dtype="float32", check_config=False, '
    "config=jm.load(name, abstract=True).config.with_layers(1))"
}
SMALLER = {
    "01_llama_on_a_mesh": {
        'dtype="float32")\ntokenizer': 'dtype="float32", scan_layers=True)\ntokenizer',
        "jm.reshard(model,": "jm.reshard(jm.load(NAME, check_config=False, "
        "config=model.config.with_layers(1)),",
        "max_new_tokens=64": "max_new_tokens=8",
    },
    "04_serialized_layers": {"[1, 2, 4, 8, 16, 32, 64, 128]": "[1, 8]"},
    "05_lora": ONE_LAYER | {"rows[:48]": "rows[:2]", "steps=STEPS": "steps=STEPS, batch_size=2"},
    "06_magma_from_scratch": {
        "range(8000)": "range(12)",
        "range(200)": "range(4)",
        "batch_size=32": "batch_size=4",
    },
    "07_will_70b_fit": {"(4, 6, 8, 16)": "(4, 6)"},
    "09_calling_a_tool": ONE_LAYER
    | {
        "[:48]": "[:2]",
        "[:16]": "[:2]",
        "rows[48:]": "rows[2:34]",
        "max_new_tokens=40": "max_new_tokens=4",
        "max_length=256": "max_length=128",
    },
    "12_learning_from_rewards": ONE_LAYER
    | {"rows[:64]": "rows[:2]", "batch_size=4": "batch_size=1"},
    "13_translating_and_summarizing": ONE_LAYER
    | {'"facebook/bart-large-cnn"': "name", "rows[:32], rows[32:]": "rows[:1], rows[1:9]"},
    "14_speech": {'"batch_size": 2': '"batch_size": 1', "town in towns]": "town in towns[:1]]"},
}


def with_few_steps(source):
    """The whole training runs would take minutes."""
    return re.sub(r"(?m)^STEPS = \d+$", "STEPS = 3", source)


def smaller_cells(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    if '"espeak-ng"' in sources[0]:
        require_espeak()
    for old, new in SMALLER.get(path.stem, {}).items():
        assert any(old in source for source in sources), f"{old} is gone. Update SMALLER."
        sources = [source.replace(old, new) for source in sources]
    return [with_few_steps(source) for source in sources]


def run_cell(source, name, namespace):
    """As Jupyter does, render the value of its last line. Returns how many figures it drew."""
    body = ast.parse(source).body
    last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.parse("None").body[0].value
    exec(compile(ast.Module(body, []), name, "exec", dont_inherit=True), namespace)
    value = eval(compile(ast.Expression(last), name, "eval"), namespace)
    assert repr(value)
    if hasattr(value, "_repr_html_"):
        value._repr_html_()

    figures = {plt.figure(number) for number in plt.get_fignums()}
    if isinstance(value, plt.Figure):
        figures.add(value)
    for figure in figures:
        figure.canvas.draw()
    plt.close("all")
    return len(figures)


@pytest.fixture
def _devices_as_in_a_new_kernel(monkeypatch):
    """This process has eight already. A notebook may use only as many as it has asked for."""
    counts, make_mesh = [1], jm.make_mesh

    def make_mesh_of_those(**sizes):
        mesh = make_mesh(**sizes)
        assert mesh.size <= counts[-1]
        return mesh

    monkeypatch.setattr(jm, "emulate_devices", counts.append)
    monkeypatch.setattr(jm, "make_mesh", make_mesh_of_those)


@each_notebook
@pytest.mark.usefixtures("_devices_as_in_a_new_kernel")
@pytest.mark.filterwarnings("ignore:.* holds tensors that the model doesn't use")
def test_a_notebook_runs_top_to_bottom_and_draws_a_figure(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {"__name__": "__main__"}
    figures = [
        run_cell(source, f"{path.name}, code cell {number}", namespace)
        for number, source in enumerate(smaller_cells(path), 1)
    ]
    assert any(figures)


@each_notebook
@pytest.mark.exhaustive
@pytest.mark.usefixtures("default_compiler")
def test_a_notebook_runs_at_full_size_in_jupyter(path, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = with_few_steps(cell.source)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
