"""`jm.plan` beside XLA's own figures, for workloads drawn at random. Nothing is run or allocated.

python -m tests.benchmarks.plans --seed 0
"""

import argparse
import random
from dataclasses import replace

import jax

import jaxmodels as jm
from jaxmodels.models.storage import WeightStorage
from jaxmodels.planning.resident import abstract_state
from jaxmodels.planning.sources import model_spec
from jaxmodels.training.step import _step

SMALL = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3}
MODELS = {
    "SmolLM2": (jm.LlamaForCausalLM, jm.LlamaConfig(**SMALL, **HEADS, tie_word_embeddings=True)),
    "Llama 2 7B": (jm.LlamaForCausalLM, model_spec("llama-2-7b", None).config),
    "Llama 3 8B": (jm.LlamaForCausalLM, model_spec("llama-3-8b", None).config),
    "GPT-J": (jm.GPTJForCausalLM, jm.GPTJConfig(adapter_config={"mlp": {}})),
    "BERT": (jm.BertForMaskedLM, jm.BertConfig()),
}


def draw(rng):
    """A model's name, its depth, and arguments for `jm.plan`."""
    pick, name = rng.choice, rng.choice(list(MODELS))
    tp, dp = pick([(1, 1), (1, 1), (2, 1), (4, 1), (8, 1), (2, 2), (1, 4), (2, 4)])
    train = pick([None, None, "all", "all", "lora", "adapters" if name == "GPT-J" else "lora"])
    options = {
        "tp": tp,
        "dp": dp,
        "batch_size": dp * pick([2, 4, 8]),
        "sequence_length": pick([128, 256, 512] + [1024, 2048] * (name != "BERT")),
        "dtype": pick(["float32", "bfloat16"]),
        "quantize": None if train == "all" else pick([None, None, "int8", "int4"]),
    }
    if train:
        options |= {"train": train, "rematerialize": pick([False, False, True])}
        options["accumulate"] = pick([1, 1, 1, 2])
        options["fully_sharded"] = train == "all" and dp > 1 and pick([False, True])
    return name, pick([4, 8, 12]), options


def compiled(cls, config, options):
    """The report on a training step, a prefill, or for BERT a forward pass."""
    mesh = jm.make_mesh(tp=options["tp"], dp=options["dp"])
    rules = jm.Rules(embed="dp" if options.get("fully_sharded") else None)
    model = cls(config, rngs=None, mesh=mesh, rules=rules, dtype=options["dtype"])
    model = WeightStorage(options["quantize"]).of(model)
    shape = options["batch_size"], options["sequence_length"]
    ids = jax.ShapeDtypeStruct(shape, "int32", sharding=model.layout.sharding("batch"))
    if train := options.get("train"):
        model = jm.add_lora(model) if train == "lora" else model
        trunk = model.model if config.is_causal else model.bert
        trunk.layers.rematerialize = options["rematerialize"]
        state, batch = abstract_state(model, train), {"input_ids": ids, "labels": ids}
        return jm.analyze(
            _step, state.replace(frozen=None), state.frozen, batch, options["accumulate"]
        )
    if not config.is_causal:
        return jm.analyze(lambda model, ids: model.bert(ids).last_hidden_state, model, ids)
    cache = jax.jit(lambda: model.new_cache(*shape)).lower().compile().out_info
    return jm.analyze(jax.jit(jm.prefill, donate_argnums=2), model, ids, cache)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    args = parser.parse_args()
    jm.emulate_devices(8)
    rng = random.Random(args.seed)
    print("| model | layers | options | XLA's GiB | total, as a ratio | communication |")
    print("| --- " * 6 + "|")
    for name, layers, options in (draw(rng) for _ in range(args.count)):
        cls, config = MODELS[name]
        config = replace(config, num_hidden_layers=layers)
        plan, report = jm.plan(config, **options), compiled(cls, config, options)
        sent = sum(each.bytes * each.count for each in report.collectives)
        tokens = options["batch_size"] * options["sequence_length"] / options["dp"]
        total, words = report.memory.total, " ".join(f"{n}={v}" for n, v in options.items() if v)
        wide = jm.plan(config, **options | {"dtype": "float32"})  # as a CPU sends any dtype
        communication = f"{wide.communication * tokens / sent:.2f}" if sent else ""
        ratios = f"{plan.total / total:.2f} | {communication}"
        print(f"| {name} | {layers} | {words} | {total / 2**30:.2f} | {ratios} |", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
