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
HANDLERS = ("matmul", "quantized_matmul", "paged_attention", "flash_attention", "flash_gradients")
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
    if (setting := os.environ.get(SETTING) or "1") not in ("0", "1"):
        raise JaxModelsError(f"{SETTING} must be 0 or 1, not {setting!r}.")
    return _best_kernels() if setting == "1" else None


def usable_instruction_sets() -> list[str]:
    return [name for name, needs in INSTRUCTION_SETS.items() if cpu_features() >= {*needs}]


@cache
def cpu_features() -> set[str]:
    with suppress(OSError):
        return {*Path("/proc/cpuinfo").read_text().split()}
    return set()


@cache
def load(instruction_set: str, *flags: str) -> None:
    """Register each handler as `jaxmodels_<handler>_<instruction set>`."""
    flags += tuple(f"-m{feature.replace('_', '')}" for feature in INSTRUCTION_SETS[instruction_set])
    with tempfile.TemporaryDirectory() as scratch:
        library = ctypes.CDLL(str(_built((*_FLAGS, *flags), Path(scratch))))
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


def _built(flags: tuple[str, ...], scratch: Path) -> Path:
    """Its name covers all that it depends on, since unlike machines may share a home folder."""
    sources = [each.read_bytes() for each in sorted(_SOURCES.glob("*.[ch]*"))]
    system = platform.system(), platform.machine(), platform.libc_ver(), jaxlib.__version__
    stem = f"kernels-{_digest(repr((sources, flags, system)).encode())}"
    for kept in cache_folder().glob(f"{stem}-*.so"):
        with suppress(OSError):
            if kept.name == _name(stem, kept):
                return kept
            kept.unlink()
    compiler, built = shlex.split(os.environ.get("CXX") or "c++"), scratch / f"{stem}.so"
    arguments = [*flags, f"-I{jax.ffi.include_dir()}", str(_SOURCES / "kernels.cc"), f"-o{built}"]
    subprocess.run(
        [*compiler, *arguments], check=True, capture_output=True, text=True, errors="replace"
    )
    kept = cache_folder() / _name(stem, built)
    with suppress(OSError):  # a read-only home only costs time
        kept.parent.mkdir(parents=True, exist_ok=True)
        # Processes that start together each build it, and none sees another's half-written file.
        with tempfile.TemporaryDirectory(dir=kept.parent) as beside:
            with (copy := Path(beside, kept.name)).open("wb") as file:
                file.write(built.read_bytes())
                file.flush()
                os.fsync(file.fileno())
            return copy.replace(kept)
    return built


def _name(stem: str, library: Path) -> str:
    """It ends in a digest of the contents, since loading a damaged library kills the process."""
    return f"{stem}-{_digest(library.read_bytes())}.so"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
