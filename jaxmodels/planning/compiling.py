"""Asking the compiler of absent hardware what a workload needs, in a process of its own.

A compiler has to start with the right variables, or it looks for devices and for a cloud's
metadata server. The caller's process may be long past that, or may never want a backend.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.planning import programs
from jaxmodels.planning.sources import ModelSpec
from jaxmodels.planning.topologies import absent_devices, compiler_environment, require_compiler
from jaxmodels.planning.workload import Workload


def planned_program(spec: ModelSpec, work: Workload, hardware: str) -> programs.Program:
    """The one that a plan is about, with all of the model's layers."""
    model = work.whole_model(spec, absent_devices(hardware))
    rows, length = work.batch_size, work.sequence_length
    if work.train:
        return programs.train_step(
            model,
            rows,
            length,
            train=work.train,
            accumulate=work.accumulate,
            rematerialize=work.rematerialize,
            optimizer=work.optimizer,
        )
    if isinstance(model, CausalLM):
        return programs.chunked_prefill(model, rows, length)
    return programs.forward_pass(model, rows, length)


def compiled_total(spec: ModelSpec, work: Workload, hardware: str) -> int:
    """The bytes on each device, by the compiler's plan."""
    request = _pickled(spec, work, hardware)
    require_compiler(hardware)
    # With this process's path, the child finds the same jaxmodels, and a user's own classes.
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment = {**os.environ, **path, **compiler_environment(hardware)}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")  # not stdout, where a compiler may write too
        command = [sys.executable, "-P", "-m", __name__, str(answer)]
        child = subprocess.run(command, input=request, env=environment, capture_output=True)
        text = answer.read_text() if answer.exists() else ""
    if text.isdecimal():
        return int(text)
    reason = text.splitlines()[:5]
    if not reason:
        last_lines = child.stderr.decode(errors="replace").strip().splitlines()[-5:]
        reason = [f"its process ended with status {child.returncode}", *last_lines]
    raise JaxModelsError(
        f"Compiling {spec.name} for {hardware} failed:",
        reason,
        "Leave out compile to see the estimate.",
    )


def _pickled(spec: ModelSpec, work: Workload, hardware: str) -> bytes:
    if work.optimizer is not None:
        raise JaxModelsError(
            "compile works in another process, to which an optimizer can't be sent. "
            "Leave out optimizer to compile for AdamW, or compile to see the estimate."
        )
    for cls in (spec.model_class, type(spec.config)):
        if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__:
            raise JaxModelsError(
                f"compile works in another process, which can't import {cls.__name__}. "
                "Define it at the top level of a module, and not in a script or a notebook."
            )
    try:
        return pickle.dumps((spec, work, hardware))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise JaxModelsError(
            f"compile works in another process, to which {spec.name} can't be sent: {error}"
        ) from None


def _answer_request(answer: Path) -> None:
    """In the child process: write the bytes, or else what went wrong."""
    try:
        text = str(planned_program(*pickle.load(sys.stdin.buffer)).compiled_bytes())
    except Exception as error:  # such as a TPU's compiler refusing what doesn't fit
        text = f"{type(error).__name__}: {error}"
    answer.write_text(text)


if __name__ == "__main__":
    _answer_request(Path(sys.argv[1]))
