"""Peak memory of `jaxmodels embed` as its file grows. Linux only.

    python benchmarks/embed_memory.py

The model is all-MiniLM-L6-v2 cut to one layer, which saves time and changes no buffer's size.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from embed import MODEL, sentences

PREPARE = """
import sys, transformers
transformers.AutoModel.from_pretrained(sys.argv[1], num_hidden_layers=1).save_pretrained("model")
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained("model")
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run([sys.executable, "-c", PREPARE, MODEL], capture_output=True, check=True)
        print("| lines | results MiB | peak MiB |\n| --- | --- | --- |")
        for count in (20_000, 100_000):
            Path("in.txt").write_text("\n".join(sentences(count)))
            command = ["jaxmodels", "embed", "model", "--file=in.txt", "-o", "out.npy"]
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"cache-{count}"}
            child = subprocess.Popen([sys.executable, "-m", *command], env=environment)
            _, status, usage = os.wait4(child.pid, 0)
            assert status == 0
            results = Path("out.npy").stat().st_size / 2**20
            print(f"| {count:,} | {results:.0f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)


if __name__ == "__main__":
    main()
