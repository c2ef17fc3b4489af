import gc
import os
import re
import shutil
import tempfile
from collections import Counter
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

import jaxmodels as jm

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads would spin while others have work
gc.set_threshold(200_000)  # each full collection walks all of torch, transformers and JAX
# Compiling takes most of the tests' time. These make machine code sooner and slower, and leave
# XLA's partitioning alone. Tests that ask for `default_compiler` run as users' programs do.
QUICK = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
QUICK += ["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK))
jm.emulate_devices(8)
AS_USERS_RUN = {"hardware", "targets", "test_docs", "test_installed", "test_smollm2"}

if find_spec("torch") is None:  # as on the newest Python, where the rest run against the wheel
    needs_dev_extra = re.compile(
        r"^(import (torch|pyarrow|openai|jsonschema)|from tests(\.| import )\w*reference"
        r"|from tests(\.| import )(encoder_decoders|speech)"
        r"|from tests\.kernels import|from tests\.text\.published)",
        re.MULTILINE,
    )
    files = Path(__file__).parent.rglob("test_*.py")
    collect_ignore = [str(file) for file in files if needs_dev_extra.search(file.read_text())]
    collect_ignore += ["test_benchmark.py", "test_docs.py"]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow and hub tests")
    parser.addoption("--exhaustive", action="store_true", help="add the exhaustive tests")


def pytest_configure(config):
    if config.option.quick and config.option.exhaustive:
        raise pytest.UsageError("Pass --quick or --exhaustive, not both.")
    if not hasattr(config, "workerinput"):  # workers inherit the environment
        share_compiled_code(config)


def share_compiled_code(config):
    """Between modules, workers and the processes that tests start, for this run only.

    JAX's keys ignore the scope names that `jm.analyze` reads, so older code could hide a change.
    It stores only programs that took over a second. Storing the rest costs more than it saves.
    """
    import jax

    folder = tempfile.mkdtemp(prefix="jaxmodels-compiled-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    # JAX's default. With it stated, a command that a test runs leaves the cache's settings alone.
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "1"
    jax.config.update("jax_compilation_cache_dir", folder)


def pytest_collection_modifyitems(config, items):
    def has(item, *marks):
        return any(map(item.get_closest_marker, marks))

    left_out = ["exhaustive"] * (not config.option.exhaustive)
    left_out += ["slow", "hub"] * config.option.quick
    config.hook.pytest_deselected(items=[item for item in items if has(item, *left_out)])
    items[:] = [item for item in items if not has(item, *left_out)]

    # A worker takes a file at a time. With the long ones first, the workers finish together.
    cost = Counter()
    for item in items:
        cost[item.path] += 100 if has(item, "hub") else 10 if has(item, "slow") else 1
    items.sort(key=lambda item: (-cost[item.path], item.path))


def pytest_runtest_setup(item):
    if item.get_closest_marker("without_torch") and find_spec("torch"):
        pytest.skip("scripts/test-wheel runs this")


@pytest.fixture(autouse=True, scope="session")
def _usual_allocator():
    """CI gives pytest a faster one. Servers and commands have their memory tested without it."""
    os.environ.pop("LD_PRELOAD", None)


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_code():
    """Thousands of live executables exhaust the memory maps that Linux allows a process."""
    import jax

    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _few_programs(request):
    """An engine compiles three programs and not twenty, except in the tests of users' runs."""
    from tests.engine.common import compile_few_programs

    with pytest.MonkeyPatch.context() as patch:
        if not {request.path.parent.name, request.path.stem} & AS_USERS_RUN:
            compile_few_programs(patch)
        yield


@pytest.fixture
def default_compiler(monkeypatch):
    """For the processes that a test starts. This one keeps the flags that it has."""
    import jax

    jax.devices()
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")


@pytest.fixture
def tabulate():
    """`nnx.tabulate` patches the classes, and doesn't leave them as they were."""
    from flax import nnx

    members = {}

    def tabulating(model, *args, **options):
        for _, module in nnx.iter_modules(model):
            members.setdefault(type(module), dict(vars(type(module))))
        return nnx.tabulate(model, *args, **options)

    yield tabulating
    for cls, before in members.items():
        for name, member in list(vars(cls).items()):
            if name not in before:
                delattr(cls, name)
            elif member is not before[name]:
                setattr(cls, name, before[name])


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama that transformers saved."""
    from tests.references import tiny

    tiny().save_pretrained(tmp_path / "model")
    return tmp_path / "model"
