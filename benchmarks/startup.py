"""From a command's start to its first token, beside a script that uses transformers.

    python -m benchmarks.startup

The weights are on disk, and both sides run in float32.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from huggingface_hub import snapshot_download

import jaxmodels
from benchmarks.speed import SMOL, spread

PROMPT = "The capital of France is"
THEIRS = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1:]), flush=True)
"""


def seconds_to_output(*arguments, **environment):
    start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [sys.executable, *arguments], env=os.environ | environment, **pipes
    ) as process:
        assert process.stdout.read(1)
        seconds = time.perf_counter() - start
        if "serve" in arguments:
            process.kill()
        process.communicate()
    return seconds


def seconds_to_serve(folder):
    """With no compiled programs and no native kernels."""
    with tempfile.TemporaryDirectory() as home:
        command = "-m", "jaxmodels", "serve", folder, "--quantize=int8", "--port=0"
        return seconds_to_output(*command, XDG_CACHE_HOME=home, JAX_COMPILATION_CACHE_DIR=home)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    folder = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
    ours = ["-m", "jaxmodels", "generate", folder, PROMPT, "--dtype=float32", "--max-new-tokens=1"]
    compileall.compile_dir(jaxmodels.__path__[0], quiet=1)  # as pip has done for transformers
    times = defaultdict(list)
    for _ in range(args.rounds):
        times["transformers"].append(seconds_to_output("-c", THEIRS, folder, PROMPT))
        times["`serve` in int8, to be ready, with both caches empty"].append(
            seconds_to_serve(folder)
        )
        with tempfile.TemporaryDirectory() as home:
            for title, programs in [
                ("the first run, which builds the native kernels", "first"),
                ("an empty compilation cache", "second"),
                ("a full one", "second"),
            ]:
                caches = {"XDG_CACHE_HOME": home, "JAX_COMPILATION_CACHE_DIR": f"{home}/{programs}"}
                times[title].append(seconds_to_output(*ours, **caches))
    print("| | seconds | ratio |\n| --- | --- | --- |")
    for title, own in times.items():
        ratios = [a / b for a, b in zip(own, times["transformers"], strict=True)]
        print(f"| {title} | {spread(own, 1)} | {spread(ratios, 2)} |")


if __name__ == "__main__":
    main()
