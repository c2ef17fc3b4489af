"""Running code in a process of its own, where JAX hasn't started yet."""

import subprocess
import sys


def python(code, *args):
    result = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
