"""Compiling the kernels for this CPU, once, and telling XLA about them."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import jaxlib

from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.home import cache_folder

SETTING = "JAXMODELS_NATIVE_KERNELS"
HANDLERS = (
    "matmul",
    "quantized_matmul",
    "paged_attention",
    "flash_attention",
    "flash_gradients",
    "delta_rule",
    "delta_gradients",
)
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The best first, each with the features that it needs, by Linux's names.
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}
_FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-strict-aliasing"),
    *("-shared", "-fPIC", "-fvisibility=hidden", "-w"),
)
_SOURCES = Path(__file__).parent


def native_kernels() -> str | None:
    """The instruction set whose kernels are loaded, or None if XLA's forms must serve."""
    setting = os.environ.get(SETTING) or "1"
    if setting not in ("0", "1"):
        raise JaxModelsError(f"{SETTING} must be 0 or 1, not {setting!r}.")
    return _best_kernels() if setting == "1" else None


def usable_instruction_sets() -> list[str]:
    """Those that this CPU has, the best first."""
    return [name for name, needs in INSTRUCTION_SETS.items() if cpu_features() >= {*needs}]


@cache
def cpu_features() -> set[str]:
    """By Linux's names. Elsewhere there are none, and the portable kernels serve."""
    with suppress(OSError):
        return {*Path("/proc/cpuinfo").read_text().split()}
    return set()


def compiler_flags(instruction_set: str) -> tuple[str, ...]:
    """Those that build the kernels for `instruction_set`."""
    features = INSTRUCTION_SETS[instruction_set]
    return *_FLAGS, *(f"-m{feature.replace('_', '')}" for feature in features)


@cache
def load(instruction_set: str, *extra_flags: str) -> None:
    """Register each handler as `jaxmodels_<handler>_<instruction set>`."""
    flags = compiler_flags(instruction_set) + extra_flags
    with tempfile.TemporaryDirectory() as scratch:
        library = ctypes.CDLL(str(_cached_library(flags, Path(scratch))))
    for name in HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"jaxmodels_{name}"))
        jax.ffi.register_ffi_target(f"jaxmodels_{name}_{instruction_set}", handler, platform="cpu")


@cache
def _best_kernels() -> str | None:
    best = usable_instruction_sets()[0]
    try:
        load(best)
    except (OSError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", None) or str(error)).splitlines()
        reason = next((line for line in lines if "error" in line), lines[0])
        warnings.warn(
            f"The native CPU kernels couldn't be built, so generation is slower: {reason:.200}\n"
            f"Install g++ or clang++, or name one in CXX. {SETTING}=0 silences this.",
            stacklevel=1,
        )
        return None
    return best


def _cached_library(flags: tuple[str, ...], scratch: Path) -> Path:
    """The library for these flags, which is compiled in `scratch` if the cache lacks it."""
    # The name covers all that it depends on, since unlike machines may share a home folder.
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]*"))]
    system = platform.system(), platform.machine(), platform.libc_ver(), jaxlib.__version__
    stem = f"kernels-{_digest(repr((sources, flags, system)).encode())}"
    for cached in cache_folder().glob(f"{stem}-*.so"):
        with suppress(OSError):
            if cached.name == _file_name(stem, cached):
                return cached
            cached.unlink()

    library = scratch / f"{stem}.so"
    _compile(flags, library)
    try:
        return _copy_atomically(library, cache_folder() / _file_name(stem, library))
    except OSError:  # a read-only home only costs time
        return library


def _compile(flags: tuple[str, ...], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    source = _SOURCES / "kernels.cc"
    command = [*compiler, *flags, f"-I{jax.ffi.include_dir()}", str(source), f"-o{library}"]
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
