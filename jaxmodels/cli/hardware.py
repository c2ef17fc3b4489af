"""Which dtype a device is fast at."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxmodels.sharding.memory import host_memory


def fast_dtype(device: Any, parameters: int) -> tuple[str, str]:
    """The dtype for a model of this size on `device`, and why."""
    if device.platform != "cpu":
        capability = str(getattr(device, "compute_capability", ""))  # NVIDIA's looks like "7.5"
        if capability.replace(".", "").isdigit() and float(capability) < 8:
            return "float16", f"the {device.device_kind} has no bfloat16 instructions"
        return "bfloat16", f"the {device.device_kind} is fast at it"
    if _cpu_has_bfloat16():
        return "bfloat16", "this CPU has instructions for it"
    if 4 * parameters > host_memory() / 2:
        return "bfloat16", "float32 would take over half of this machine's memory"
    return "float32", "this CPU has no bfloat16 instructions"


def _cpu_has_bfloat16() -> bool:
    with suppress(OSError):
        if sys.platform == "darwin":
            query = ["sysctl", "-n", "hw.optional.arm.FEAT_BF16"]
            return subprocess.run(query, capture_output=True).stdout.strip() == b"1"
        return bool(
            {"avx512_bf16", "amx_bf16", "bf16"} & {*Path("/proc/cpuinfo").read_text().split()}
        )
    return False
