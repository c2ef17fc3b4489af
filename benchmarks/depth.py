"""Seconds to trace and compile, for a Llama of SmolLM2's widths with 10 layers and with 80.

python -m benchmarks.depth
"""

import time

import jax
import numpy as np

import jaxmodels as jm
from jaxmodels.modeling.storage import WeightStorage


def seconds(layers, scan_layers):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers}
    config = jm.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3)
    model = WeightStorage(scan_layers=scan_layers).of(jm.LlamaForCausalLM(config, rngs=None))
    cache, ids = model.new_cache(1, 256), np.ones((1, 128), int)
    jax.clear_caches()
    start = time.perf_counter()
    state = jax.jit(jm.prefill, donate_argnums=2).lower(model, ids, cache).compile().out_info
    jax.jit(jm.decode_step, donate_argnums=1).lower(model, state).compile()
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds(1, False)  # starts the compiler
    print("| prefill and a step, seconds | 10 layers | 80 layers | ratio |\n" + "| --- " * 4 + "|")
    for scan_layers in (False, True):
        shallow, deep = (seconds(layers, scan_layers) for layers in (10, 80))
        print(f"| `{scan_layers=}` | {shallow:.1f} | {deep:.1f} | {deep / shallow:.1f} |")
