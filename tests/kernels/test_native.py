import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.kernels import exactness
from jaxmodels.kernels.native import build, compiling, products
from jaxmodels.quantization.format import Quantized
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.shards import InputShards
from tests.common import assert_close, mesh, seeded_llama, token_ids
from tests.kernels.native_checks import CHECKS
from tests.marks import exhaustive, slow

BEST, *OTHERS = compiling.usable_instruction_sets()
SHOW = (
    "from jaxmodels.kernels.native.build import native_kernels as n;"
    "print(n('matmul'), n('matmul', *{!r}))"
)


def python(*arguments, **variables):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("@jaxmodels_")


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize(
    "name", [pytest.param(BEST, marks=[pytest.mark.wheel, pytest.mark.slow]), *map(slow, OTHERS)]
)
def test_each_kernel_equals_numpy_on_each_instruction_set(name, check):
    for seed in range(CHECKS[check]):
        check(name, seed)


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's sanitizer")
def test_no_kernel_reads_or_writes_outside_its_arrays(tmp_path):
    asks = (["g++", f"-print-file-name=lib{name}.so"] for name in ("asan", "stdc++"))
    preloaded = " ".join(subprocess.check_output(ask, text=True).strip() for ask in asks)
    variables = {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0"}
    variables |= {"CXX": "g++ -fsanitize=address", "XDG_CACHE_HOME": str(tmp_path)}
    python("-m", "tests.kernels.native_checks", BEST, **variables)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ isn't installed")
def test_clang_builds_kernels_that_equal_numpy(tmp_path):
    # It is the compiler of macOS, and refuses some things that GCC allows.
    python("-m", "tests.kernels.native_checks", BEST, CXX="clang++", XDG_CACHE_HOME=str(tmp_path))


def times_equal_codes(name, rows, kind, byte):
    """32 inputs times 2,048 outputs whose codes are all in that byte, with scales of 1."""
    shards = InputShards.of(scheme := Scheme(kind), [32], [32], 1)
    codes = np.full((32 * scheme.bits // 8, 2048), byte, np.uint8).view(np.int8)
    arrays = {"codes": codes, "scales": np.ones((1, 2048), np.float32)}
    weight = Quantized(arrays, {}, shards, (2048, 32), np.float32, ((), ()), (2048,), ())
    return np.asarray(products.matmul(name, np.float32(rows), weight))


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row(bad, kind):
    spoilt, zero = times_equal_codes(BEST, [[1] * 20 + [bad] + [1] * 11, [0] * 32], kind, 0x11)
    assert not np.isfinite(spoilt).any()
    assert not zero.any()


@pytest.mark.parametrize(
    ("kind", "byte", "code"),
    [("int8", 0x7F, 127), ("int8", 0x80, -128), ("int4", 0x77, 7), ("int4", 0x88, -8)],
)
@pytest.mark.parametrize("name", [BEST, *map(slow, OTHERS)])
def test_the_largest_codes_and_inputs_do_not_overflow_a_sum(name, kind, byte, code):
    signs = np.tile([[1], [-1]], (101, 1))  # more rows than a task takes
    found = times_equal_codes(name, signs.repeat(32, axis=1), kind, byte)
    np.testing.assert_allclose(found / signs, 32 * code, rtol=1e-6)


@pytest.mark.skipif(BEST == "portable", reason="it has no byte products")
def test_activations_are_rounded_unless_that_is_switched_off(monkeypatch):
    row = [127, 0.4] + [0] * 30
    assert times_equal_codes(BEST, [row], "int8", 1)[0, 0] == pytest.approx(127)
    with exactness.exact_activations():
        assert times_equal_codes(BEST, [row], "int8", 1)[0, 0] == pytest.approx(127.4)
    monkeypatch.setenv(exactness.ROUNDING_SETTING, "0")
    assert times_equal_codes(BEST, [row], "int8", 1)[0, 0] == pytest.approx(127.4)


def test_many_threads_can_multiply_at_once():
    matrix = np.float32(np.arange(600 * 500).reshape(600, 500) % 7)
    product = jax.jit(partial(products.matmul, BEST))

    def is_right(seed):
        row = np.float32(np.random.default_rng(seed).integers(5, size=(1, 500)))
        return np.array_equal(product(row, matrix), row @ matrix.T)

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(is_right, range(600)))


@pytest.mark.parametrize(
    "sizes", [exhaustive({}), slow({"tp": 3, "dp": 2}), exhaustive({"pp": 2, "fsdp": 2})], ids=str
)
def test_a_model_gives_the_same_with_the_kernels_as_without(sizes, monkeypatch):
    model, ids = seeded_llama(mesh(**sizes) if sizes else None), token_ids(2, 3)

    def results():
        jax.clear_caches()

        def logits(model, ids):
            return model(ids).logits

        gradient = jax.grad(lambda model: jnp.sin(logits(model, ids)).mean())
        mapped = jax.vmap(partial(logits, model))
        found = jax.jit(logits)(model, ids), jax.jit(mapped)(np.stack([ids, ids[::-1]]))
        collectives = [
            (c.kind, c.axes, c.count) for c in jm.analyze(logits, model, ids).collectives
        ]
        values = jax.tree.leaves((found, jax.jit(gradient)(model)))
        return calls(logits, model, ids), sorted(collectives), values

    native_calls, *native = results()
    monkeypatch.setenv(compiling.SETTING, "0")
    plain_calls, *plain = results()
    monkeypatch.undo()
    jax.clear_caches()
    assert (native_calls > 0, plain_calls, native[0]) == (True, 0, plain[0])
    for found, expected in zip(native[1], plain[1], strict=True):
        assert_close(found, expected)


@pytest.mark.slow
def test_processes_that_start_together_build_one_library_that_later_ones_load(tmp_path):
    """Their compiler waits until both have called it, and then copies a library that works."""
    library = compiling.cached_library("matmul", compiling.compiler_flags(BEST), tmp_path)
    (tmp_path / "calls").mkdir()
    wait = 'touch "$1/$$"; while [ "$(ls "$1" | wc -l)" -lt 2 ]; do sleep 0.05; done'
    script = f'{wait}; for last; do :; done; cp "$0" "${{last#-o}}"'
    compiler = shlex.join(["timeout", "120", "sh", "-c", script, str(library), f"{tmp_path}/calls"])
    start = partial(python, "-c", SHOW.format([]), XDG_CACHE_HOME=str(tmp_path), CXX=compiler)
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda _: start(), range(2)))
    assert [each.stdout for each in [*results, start(CXX="false")]] == [f"{BEST} {BEST}\n"] * 3
    assert [each.suffix for each in (tmp_path / "jaxmodels").iterdir()] == [".so"]


@pytest.mark.parametrize("damage", [b"libr", b"", b"librarX"], ids=["cut", "empty", "changed"])
def test_a_damaged_library_is_built_again(tmp_path, monkeypatch, damage):
    """Loading a truncated one would end the process with SIGBUS."""
    compiler = 'for last; do :; done; printf library > "${last#-o}"; echo >> "$0"'
    monkeypatch.setenv("CXX", shlex.join(["sh", "-c", compiler, str(tmp_path / "builds")]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library = partial(compiling.cached_library, "matmul", (), tmp_path)
    library().write_bytes(damage)
    assert [library().read_bytes() for _ in range(2)] == [b"library"] * 2
    assert (tmp_path / "builds").read_text() == "\n" * 2


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_there_is_one_notice(tmp_path, compiler):
    result = python("-c", SHOW.format(["delta_rule"]), XDG_CACHE_HOME=str(tmp_path), CXX=compiler)
    assert (result.stdout, result.stderr.count("couldn't be built")) == ("None None\n", 1)


def test_a_compiler_that_lacks_the_best_instruction_set_builds_the_next(monkeypatch):
    monkeypatch.setitem(compiling.INSTRUCTION_SETS, "future", ("no_such_feature",))
    monkeypatch.setattr(build, "usable_instruction_sets", lambda: ["future", BEST])
    assert build._load_best.__wrapped__(("matmul",)) == BEST


@pytest.mark.parametrize(
    ("features", "best"),
    [("avx2 fma f16c avx512f", "avx2"), ("avx2 fma", "portable"), ("asimd asimddp", "neon_dot")],
)
def test_the_instruction_set_follows_the_cpu(monkeypatch, features, best):
    monkeypatch.setattr(compiling, "cpu_features", lambda: {*features.split()})
    assert compiling.usable_instruction_sets()[0] == best


def test_a_misspelt_setting_is_refused(monkeypatch):
    monkeypatch.setenv(compiling.SETTING, "off")
    with pytest.raises(jm.JaxModelsError, match="must be 0 or 1"):
        build.native_kernels()
