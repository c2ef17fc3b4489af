"""What a command settles for its user: the devices and the compilation cache."""

import logging
import math
import os
import re
import sys
import warnings
import zlib
from argparse import Namespace
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import jax

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.locations.home import cache_folder
from jaxmodels.sharding.axes import MESH_AXES
from jaxmodels.sharding.mesh import emulate_devices, make_mesh


def say(message: str) -> None:
    print(for_terminal(message, sys.stderr), file=sys.stderr, flush=True)


def for_terminal(text: str, stream: TextIO) -> str:
    """A terminal would obey the control characters in a model or a file. A pipe gets them all."""
    if not stream.isatty():
        return text
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda char: f"\\x{ord(char[0]):02x}", text)


def start_devices(args: Namespace) -> jax.sharding.Mesh:
    """Start JAX with enough devices for --tp and the other axes."""
    sizes = {name: getattr(args, name) for name in reversed(MESH_AXES)}
    for name, size in sizes.items():
        require_int(f"--{name}", size, 1)
    if args.sequence_parallel and args.tp == 1:
        raise JaxModelsError(
            "--sequence-parallel splits tokens over --tp, so that must be above 1."
        )
    needed, product = math.prod(sizes.values()), "The product of --tp, --dp and the other axes"
    _keep_compilations()
    hosts = _join_other_hosts(args)
    if needed % hosts:
        raise JaxModelsError(f"{product} must cover the devices of all {hosts} hosts.")
    count = needed // hosts
    if jax.config.jax_num_cpu_devices < count:  # type: ignore[attr-defined]
        emulate_devices(count)
    mesh = make_mesh(**sizes)
    if jax.process_count() > 1 and mesh.size < jax.device_count():
        raise JaxModelsError(f"{product} must be {jax.device_count()}, to use every host.")
    if jax.process_index() > 0:  # all have the same results
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    if jax.default_backend() == "cpu" and count > 1:
        say(f"No accelerator found, so the CPU is emulating {count} devices.")
    return mesh


def _join_other_hosts(args: Namespace) -> int:
    """The number of processes. It can't be asked of JAX, which would start with one CPU device."""
    named = (args.coordinator, args.hosts, args.host_index)
    if named == (None, None, None) and not args.distributed:
        return 1
    if named != (None, None, None) and (None in named or not 0 <= args.host_index < args.hosts):
        raise JaxModelsError("Pass --coordinator, --hosts and a --host-index below that together.")
    try:
        jax.distributed.initialize(*named)
    except (ValueError, RuntimeError) as error:
        raise JaxModelsError(
            f"Joining the other hosts failed: {error}\n"
            "Outside Slurm and TPU slices, pass --coordinator, --hosts and --host-index."
        ) from None
    return args.hosts or int(os.environ.get("SLURM_NTASKS", 1))


def _keep_compilations() -> None:
    """Let the next run start from this one's compiled code. JAX's own variables take priority."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = cache_folder()
        with suppress(OSError):  # a read-only home only costs time
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _replace_damaged_compilations()


def _replace_damaged_compilations() -> None:
    """JAX warns of an entry that a kill cut short, and compiles, but never writes over it."""
    show = warnings.showwarning

    def remove_or_show(message: Any, *details: Any, **more: Any) -> None:
        found = re.match(
            r"Error reading persistent compilation cache entry for '(.+?)'", str(message)
        )
        folder = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
        entries = Path(folder).glob(f"{found[1]}-*-cache") if found and folder else ()
        if not sum(map(_remove_if_damaged, entries)):
            show(message, *details, **more)

    warnings.showwarning = remove_or_show


def _remove_if_damaged(entry: Path) -> bool:
    with suppress(OSError):
        try:
            zlib.decompress(entry.read_bytes())
        except zlib.error:
            entry.unlink()
            return True
    return False


def hide_noise_of_failed_saves() -> None:
    """When one write fails, orbax abandons the others, and Python reports each as it finds it."""
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    logging.getLogger("asyncio").disabled = True
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        is_abandoned = isinstance(unraisable.object, Coroutine)
        if not is_abandoned and str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others
