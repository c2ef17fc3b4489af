"""Compiling each kernel's C++ into a library for this CPU, once. This needs no import of JAX."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import jaxlib

from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.home import cache_folder

SETTING = "JAXMODELS_NATIVE_KERNELS"
BUILD_ERRORS = (OSError, subprocess.CalledProcessError)
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The best first, each with the features that it needs, by Linux's names.
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2_vnni": (*_AVX2, "avx_vnni"),
    "avx2": _AVX2,
    "neon_dot": ("asimddp",),
    "portable": (),
}
_FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-strict-aliasing"),
    *("-shared", "-fPIC", "-fvisibility=hidden", "-w"),
)
_SOURCES = Path(__file__).parent
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by library


def is_switched_on(variable: str) -> bool:
    """Whether this variable of the environment is 1, as it is by default."""
    setting = os.environ.get(variable) or "1"
    if setting not in ("0", "1"):
        raise JaxModelsError(f"{variable} must be 0 or 1, not {setting!r}.")
    return setting == "1"


def usable_instruction_sets() -> list[str]:
    """Those that this CPU has, the best first."""
    return [name for name, needs in INSTRUCTION_SETS.items() if cpu_features() >= {*needs}]


@cache
def cpu_features() -> set[str]:
    """By Linux's names. Elsewhere only Apple's own chips are known, and others have none."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return {"asimddp"}
    with suppress(OSError):
        return {*Path("/proc/cpuinfo").read_text().split()}
    return set()


def compiler_flags(instruction_set: str) -> tuple[str, ...]:
    """Those that build the kernels for `instruction_set`."""
    if instruction_set == "neon_dot":
        return *_FLAGS, "-march=armv8.2-a+dotprod"
    features = INSTRUCTION_SETS[instruction_set]
    return *_FLAGS, *(f"-m{feature.replace('_', '')}" for feature in features)


def build_in_background(*names: str) -> None:
    """Have these libraries in the cache by the time that they are needed."""

    def build(name: str) -> None:
        # Whoever needs it tries again, and reports the failure.
        with suppress(*BUILD_ERRORS), tempfile.TemporaryDirectory() as scratch:
            cache_folder().mkdir(parents=True, exist_ok=True)
            if os.access(cache_folder(), os.W_OK):
                cached_library(name, compiler_flags(usable_instruction_sets()[0]), Path(scratch))

    for name in names if is_switched_on(SETTING) else ():
        threading.Thread(target=build, args=[name], name="jaxmodels-build", daemon=True).start()


def cached_library(name: str, flags: tuple[str, ...], scratch: Path) -> Path:
    """The library of `name`.cc, which is compiled in `scratch` if the cache lacks it."""
    # The name covers all that it depends on, since unlike machines may share a home folder.
    source = _SOURCES / f"{name}.cc"
    texts = [path.read_bytes() for path in [source, *sorted(_SOURCES.glob("*.h"))]]
    system = platform.system(), platform.machine(), platform.libc_ver(), jaxlib.__version__
    stem = f"{name}-{_digest(repr((texts, flags, system)).encode())}"
    with _locks[stem]:
        for cached in cache_folder().glob(f"{stem}-*.so"):
            with suppress(OSError):
                if cached.name == _file_name(stem, cached):
                    return cached
                cached.unlink()

        library = scratch / f"{stem}.so"
        _compile(source, flags, library)
        try:
            return _copy_atomically(library, cache_folder() / _file_name(stem, library))
        except OSError:  # a read-only home only costs time
            return library


def _compile(source: Path, flags: tuple[str, ...], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    headers = Path(jaxlib.__file__).with_name("include")  # as `jax.ffi.include_dir()` has it
    command = [*compiler, *flags, f"-I{headers}", str(source), f"-o{library}"]
    subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")


def _copy_atomically(source: Path, target: Path) -> Path:
    """Processes that start together each build the library, and none may see half of another's."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as beside:
        unfinished = Path(beside, target.name)
        with unfinished.open("wb") as file:
            file.write(source.read_bytes())
            file.flush()
            os.fsync(file.fileno())
        return unfinished.replace(target)


def _file_name(stem: str, library: Path) -> str:
    """It ends in a digest of the contents, since loading a damaged library kills the process."""
    return f"{stem}-{_digest(library.read_bytes())}.so"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
