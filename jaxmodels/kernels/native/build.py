"""Loading a kernel's library when it is first needed, and telling XLA about its handlers."""

import ctypes
import tempfile
import warnings
from functools import cache
from pathlib import Path

import jax

from jaxmodels.kernels.native.compiling import (
    BUILD_ERRORS,
    SETTING,
    cached_library,
    compiler_flags,
    is_switched_on,
    usable_instruction_sets,
)

# Each is built from the .cc file of its name, and has these handlers.
LIBRARIES = {
    "matmul": ("matmul",),
    "quantized_matmul": ("quantized_matmul",),
    "rounded_matmul": ("rounded_matmul",),
    "paged_attention": ("paged_attention",),
    "flash_attention": ("flash_attention", "flash_gradients"),
    "delta_rule": ("delta_rule", "delta_gradients"),
}
_crews: list[int | None] = []  # the address of each loaded library's `run_with_crew`
_failures: list[Exception] = []


def native_kernels(*libraries: str) -> str | None:
    """The instruction set for which these are loaded, or None if XLA's forms must serve."""
    return _load_best(libraries) if is_switched_on(SETTING) else None


def target_name(handler: str, instruction_set: str) -> str:
    """What XLA knows a handler by. Its library is loaded if it isn't yet."""
    (library,) = (name for name, handlers in LIBRARIES.items() if handler in handlers)
    _load(library, instruction_set)
    return f"jaxmodels_{handler}_{instruction_set}"


@cache
def _load(name: str, instruction_set: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = cached_library(name, compiler_flags(instruction_set), Path(scratch))
        library = ctypes.CDLL(str(path))
    crew = ctypes.c_void_p.in_dll(library, "jaxmodels_run_with_crew")
    _crews.append(crew.value)
    crew.value = _crews[0]
    for handler in LIBRARIES[name]:
        capsule = jax.ffi.pycapsule(getattr(library, f"jaxmodels_{handler}"))
        jax.ffi.register_ffi_target(f"jaxmodels_{handler}_{instruction_set}", capsule, "cpu")


@cache
def _load_best(libraries: tuple[str, ...]) -> str | None:
    """An old compiler may not know the best instruction set. Only one failure is ever reported."""
    for instruction_set in usable_instruction_sets():
        try:
            for name in libraries:
                _load(name, instruction_set)
            return instruction_set
        except BUILD_ERRORS as error:
            failure = error
    if not _failures:
        _warn_of(failure)
    _failures.append(failure)
    return None


def _warn_of(error: Exception) -> None:
    lines = (getattr(error, "stderr", None) or str(error)).splitlines()
    reason = next((line for line in lines if "error" in line), lines[0])
    warnings.warn(
        f"The native CPU kernels couldn't be built, so generation is slower: {reason:.200}\n"
        f"Install g++ or clang++, or name one in CXX. {SETTING}=0 silences this.",
        stacklevel=1,
    )
