"""`jm.plan` beside the compiler's figure. It needs the environment of scripts/test-targets.

.venv-gpu/bin/python -m benchmarks.plans --seed 0
.venv-gpu/bin/python -m benchmarks.plans --whole
.venv-gpu/bin/python -m benchmarks.plans --axes
.venv-gpu/bin/python -m benchmarks.plans --blocks
"""

import argparse
import random
import re
import statistics

import jaxmodels as jm
from jaxmodels.models.gemma4.config import Gemma4TextConfig
from jaxmodels.models.lfm2 import Lfm2Config
from jaxmodels.models.mistral import MistralConfig
from jaxmodels.models.modernbert import ModernBertConfig
from jaxmodels.models.qwen3 import Qwen3Config
from jaxmodels.planning.sources import model_spec


def llama_like(cls, width, inner, vocab, heads, kv_heads, layers, **more):
    return cls(
        hidden_size=width,
        intermediate_size=inner,
        vocab_size=vocab,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        num_hidden_layers=layers,
        max_position_embeddings=32768,
        **more,
    )


BUILT_IN = ["llama-2-13b", "llama-3-8b", "llama-3-70b", "bert-large"]
# Those that no workload is drawn from.
OTHERS = {
    name: model_spec(name, None).config
    for name in (
        *("mixtral-8x7b", "qwen3-235b-a22b", "llama-3.1-8b", "gpt-oss-20b", "deepseek-v3"),
        *("qwen3.5-27b", "granite-4.0-h-small", "nemotron-3-nano-30b-a3b"),
    )
} | {
    "lfm2": Lfm2Config(
        hidden_size=2048, num_hidden_layers=16, full_attn_idxs=(2, 5, 8, 10, 12, 14)
    ),
    "modernbert-base": ModernBertConfig(),
    # With fewer layers than the real one, so that a short run has some that read shared keys.
    "gemma-4-e2b": Gemma4TextConfig(
        hidden_size=1536,
        intermediate_size=6144,
        num_key_value_heads=1,
        num_hidden_layers=8,
        layer_types=("sliding_attention", "full_attention") * 4,
        num_kv_shared_layers=6,
        use_double_wide_mlp=True,
    ),
}
MODELS = {name: model_spec(name, None).config for name in BUILT_IN} | {
    "smollm2-360m": llama_like(
        jm.LlamaConfig, 960, 2560, 49152, 15, 5, 32, tie_word_embeddings=True
    ),
    "mistral-7b": llama_like(MistralConfig, 4096, 14336, 32000, 32, 8, 32, sliding_window=None),
    "qwen3-4b": llama_like(Qwen3Config, 2560, 9728, 151936, 32, 8, 36, head_dim=128),
    "gemma-2-2b": jm.Gemma2Config(),
    "gemma-3": jm.Gemma3TextConfig(),
    "gpt-2": jm.GPT2Config(),
    "gpt-j-6b": jm.GPTJConfig(adapter_config={"mlp": {}}),
}


def rows(count, length):
    return {"batch_size": count, "sequence_length": length}


REMATERIALIZED = {"train": "all", "rematerialize": True}
WHOLE = [  # with all their layers
    ("llama-3-70b", {"hardware": "h100x64", "tp": 4, "fsdp": 16} | REMATERIALIZED | rows(64, 4096)),
    ("llama-3-70b", {"hardware": "h200x8", "tp": 8} | rows(32, 8192)),
    ("llama-3-8b", {"hardware": "h100x8", "fsdp": 8, "train": "all"} | rows(8, 4096)),
    (
        "llama-3-8b",
        {"hardware": "a100-40gx1", "quantize": "int4", "train": "lora", "rematerialize": True}
        | rows(4, 2048),
    ),
    ("gemma-2-2b", {"hardware": "a100-80gx4", "dp": 4} | REMATERIALIZED | rows(16, 2048)),
]


ALL = {"train": "all"}
ON_EVERY_AXIS = [
    ("mixtral-8x7b", 4, {"ep": 8} | rows(16, 4096)),
    ("mixtral-8x7b", 4, {"ep": 4, "tp": 2} | ALL | rows(8, 4096)),
    ("mixtral-8x7b", 4, {"ep": 2, "fsdp": 4} | REMATERIALIZED | rows(16, 4096)),
    ("mixtral-8x7b", 4, {"tp": 2, "quantize": "int4", "train": "lora"} | rows(4, 4096)),
    ("qwen3-235b-a22b", 4, {"ep": 8, "quantize": "int8"} | rows(32, 2048)),
    ("qwen3-235b-a22b", 4, {"ep": 8} | REMATERIALIZED | rows(16, 4096)),
    ("mistral-7b", 4, {"cp": 4} | ALL | rows(1, 32768)),
    ("mistral-7b", 4, {"cp": 2, "fsdp": 4} | REMATERIALIZED | rows(4, 32768)),
    ("mistral-7b", 4, {"cp": 8, "train": "lora"} | rows(2, 32768)),
    ("mistral-7b", 4, {"cp": 4} | rows(4, 32768)),
    ("mistral-7b", 4, {"tp": 8, "sequence_parallel": True} | ALL | rows(8, 4096)),
    ("mistral-7b", 4, {"tp": 4, "sequence_parallel": True} | REMATERIALIZED | rows(16, 4096)),
    ("mistral-7b", 8, {"pp": 4} | ALL | rows(16, 2048)),
    ("mistral-7b", 8, {"pp": 2, "tp": 2} | REMATERIALIZED | rows(16, 4096)),
    ("mistral-7b", 8, {"pp": 2, "fsdp": 4} | REMATERIALIZED | rows(32, 2048)),
    ("mistral-7b", 7, {"pp": 3, "train": "lora"} | rows(6, 2048)),
    ("llama-3-8b", 8, {"pp": 4} | rows(16, 8192)),
    ("bert-large", 8, {"pp": 2} | rows(64, 512)),
    # The estimate wasn't fitted on those from here on.
    ("mixtral-8x7b", 4, {"ep": 2, "pp": 2, "fsdp": 2} | REMATERIALIZED | rows(32, 2048)),
    ("qwen3-235b-a22b", 2, {"ep": 4, "tp": 2, "train": "lora"} | rows(8, 4096)),
    ("qwen3-4b", 6, {"cp": 4, "tp": 2, "sequence_parallel": True} | ALL | rows(1, 32768)),
    ("llama-2-13b", 6, {"pp": 3, "dp": 2} | ALL | rows(24, 1024)),
    ("llama-3-70b", 4, {"pp": 2, "tp": 4, "quantize": "int8"} | rows(8, 4096)),
    ("llama-3.1-8b", 32, {"cp": 4, "tp": 2} | REMATERIALIZED | rows(1, 131072)),
]
ON_OTHER_BLOCKS = [
    ("lfm2", 3, {"tp": 1} | rows(8, 4096)),
    ("lfm2", 3, {"tp": 2} | ALL | rows(16, 4096)),
    ("gpt-oss-20b", 2, {"ep": 2} | rows(8, 8192)),
    ("gpt-oss-20b", 2, {"tp": 1, "train": "lora"} | rows(4, 4096)),
    ("gemma-4-e2b", 4, {"tp": 1} | rows(32, 32768)),
    ("gemma-4-e2b", 8, {"tp": 1, "train": "lora"} | rows(8, 2048)),
    ("gemma-4-e2b", 6, {"fsdp": 4} | REMATERIALIZED | rows(32, 4096)),
    ("deepseek-v3", 2, {"tp": 8} | rows(32, 32768)),
    ("deepseek-v3", 2, {"tp": 4, "train": "lora"} | rows(4, 4096)),
    ("qwen3.5-27b", 4, {"tp": 2} | rows(64, 4096)),
    ("qwen3.5-27b", 4, {"tp": 2, "train": "lora"} | rows(4, 4096)),
    ("qwen3.5-27b", 4, {"fsdp": 8} | REMATERIALIZED | rows(16, 8192)),
    ("granite-4.0-h-small", 2, {"tp": 2} | rows(64, 4096)),
    ("granite-4.0-h-small", 2, {"tp": 2, "train": "lora"} | rows(4, 4096)),
    ("nemotron-3-nano-30b-a3b", 6, {"ep": 8} | REMATERIALIZED | rows(16, 8192)),
    ("modernbert-base", 3, {"tp": 1} | rows(16, 8192)),
    ("modernbert-base", 6, {"dp": 2} | ALL | rows(16, 8192)),
    ("bert-large", 4, {"dp": 2} | ALL | rows(64, 512)),
]


def draw(rng):
    """A model's name, its depth, and arguments for `jm.plan`."""
    pick, name = rng.choice, rng.choice(list(MODELS))
    train = pick([None, None, "all", "all", "lora", "adapters" if name == "gpt-j-6b" else "lora"])
    quantize = None if train == "all" else pick([None, None, "int8", "int4"])
    tp, replicas = pick([(1, 1), (2, 1), (4, 1), (8, 1), (2, 2), (1, 4), (1, 8), (2, 4)])
    axis = pick(["dp", "fsdp", "fsdp"]) if train else "dp"
    longest = min(MODELS[name].max_position_embeddings, 4096 if train else 32768)
    options = {
        "hardware": pick(["h100x8", "h200x8", "a100-80gx8"]),
        "tp": tp,
        axis: replicas,
        "batch_size": replicas * pick([2, 4, 8]),
        "sequence_length": pick([n for n in (128, 512, 1000, 2048, 4096, 32768) if n <= longest]),
        "dtype": pick(["bfloat16", "bfloat16", "bfloat16", "float32"]),
        "quantize": quantize,
    }
    if train:
        options |= {"train": train, "rematerialize": pick([False, True])}
        options["accumulate"] = pick([1, 1, 1, 2])
    return name, pick([4, 6, 8]), options


def shortened(name, layers):
    return (MODELS | OTHERS)[name].with_layers(layers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--whole", action="store_true", help="compile whole models, not draws")
    parser.add_argument("--axes", action="store_true", help="compile set cases for ep, cp and pp")
    parser.add_argument("--blocks", action="store_true", help="compile other kinds of block")
    parser.add_argument("--only", default="", metavar="REGEX", help="the models to take, by name")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    workloads = [draw(rng) for _ in range(args.count)]
    if args.whole:
        workloads = [(name, MODELS[name].num_hidden_layers, options) for name, options in WHOLE]
    if args.axes or args.blocks:
        cases = ON_EVERY_AXIS if args.axes else ON_OTHER_BLOCKS
        workloads = [(*case, {"hardware": "h100x8"} | options) for *case, options in cases]

    print("| model | layers | options | compiled GiB | total, as a ratio | temporaries alone |")
    print("| --- " * 6 + "|")
    ratios = []
    for name, layers, options in (each for each in workloads if re.search(args.only, each[0])):
        plan = jm.plan(shortened(name, layers), **{"dtype": "bfloat16"} | options, compile=True)
        exact = plan.weights + plan.cache + plan.optimizer_state
        ratios.append(plan.total / plan.compiled_total)
        temporaries = (plan.total - exact) / (plan.compiled_total - exact)
        words = " ".join(f"{option}={value}" for option, value in options.items() if value)
        figures = f"{plan.compiled_total / 2**30:.2f} | {ratios[-1]:.2f} | {temporaries:.2f}"
        print(f"| {name} | {layers} | {words} | {figures} |", flush=True)
    close = sum(abs(ratio - 1) <= 0.15 for ratio in ratios)
    print(f"\nMedian {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}.")
    print(f"{close} of {len(ratios)} are within 15%.")


if __name__ == "__main__":
    main()
