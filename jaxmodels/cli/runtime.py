"""Settings for the whole process, which a command may change and a library may not."""

import logging
import os
import re
import sys
import warnings
import zlib
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from jaxmodels.locations.home import cache_folder

_UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '(.+?)'")


def use_compilation_cache() -> None:
    """Let the next run start from this one's compiled code. JAX's variables take priority."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = cache_folder()
        with suppress(OSError):  # a read-only home only costs time
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _remove_damaged_entries_on_warning()


def _remove_damaged_entries_on_warning() -> None:
    """JAX warns of an entry that a kill cut short, and compiles, but never writes over it."""
    show_warning = warnings.showwarning

    def remove_or_show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        unreadable = _UNREADABLE_ENTRY.match(str(message))
        if unreadable is None or not _remove_damaged_entries(program=unreadable[1]):
            show_warning(message, *args, **kwargs)

    warnings.showwarning = remove_or_show


def _remove_damaged_entries(program: str) -> bool:
    """Returns whether there were any."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder:
        return False
    has_removed = False
    for entry in Path(folder).glob(f"{program}-*-cache"):
        with suppress(OSError):
            if _is_damaged(entry):
                entry.unlink()
                has_removed = True
    return has_removed


def _is_damaged(entry: Path) -> bool:
    try:
        zlib.decompress(entry.read_bytes())
    except zlib.error:
        return True
    return False


def hide_noise_of_failed_saves() -> None:
    """When one write fails, orbax abandons the others, and Python reports each as it finds it."""
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    logging.getLogger("asyncio").disabled = True
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
    report = sys.unraisablehook

    def report_others(unraisable: "sys.UnraisableHookArgs") -> None:
        is_abandoned = isinstance(unraisable.object, Coroutine)
        if not is_abandoned and str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others
