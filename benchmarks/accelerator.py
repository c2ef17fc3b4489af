"""Generation and training on all the devices at hand, beside what `jm.plan` expects of them.

The models have the shapes of Llama 3 8B and OLMoE 1B-7B. Their weights are drawn on the devices.
"""

import argparse
import dataclasses
import re
import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmodels as jm
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.models.olmoe import OlmoeConfig, OlmoeForCausalLM

LLAMA_3_8B = jm.LlamaConfig(
    intermediate_size=14336, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=32768
)
OLMOE = OlmoeConfig(intermediate_size=1024)
TINY = {"hidden_size": 64, "head_dim": 8, "intermediate_size": 96, "vocab_size": 128}


@partial(jax.jit, static_argnums=1)
def draw(seed, spec):
    key = jax.random.key(seed)
    if spec.dtype == jnp.int8:
        values = jax.random.bits(key, spec.shape, jnp.uint8).view(jnp.int8)
    elif spec.dtype == jnp.int32:  # each input's group, where a mesh cuts through them
        values = jnp.zeros(spec.shape, jnp.int32)
    else:
        values = 0.02 * jax.random.normal(key, spec.shape, spec.dtype)
    return jax.lax.with_sharding_constraint(values, spec.sharding)


def random_model(config, **storage):
    mesh = jm.make_mesh(tp=jax.device_count())
    cls = OlmoeForCausalLM if isinstance(config, OlmoeConfig) else jm.LlamaForCausalLM
    abstract = cls(config, rngs=None, mesh=mesh, dtype="bfloat16")
    specs, structure = jax.tree.flatten(WeightStorage(**storage).of(abstract))
    return structure.unflatten([draw(*each) for each in enumerate(specs)])


def seconds(function):
    """The median of five calls, after one that compiles."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def token_ids(config, rows, length):
    return np.random.default_rng(0).integers(0, config.vocab_size, (rows, length))


def generation(config, length, rows=1, **storage):
    """Decoding's time is what 128 more tokens add to that of the first."""
    generator = jm.Generator(random_model(config, **storage), batch_size=rows)
    generate = partial(
        generator.generate, token_ids(config, rows, length).tolist(), eos_token_id=[]
    )
    first, whole = (seconds(partial(generate, max_new_tokens=n)) for n in (1, 129))
    work = {"batch_size": rows, "sequence_length": length, "quantize": storage.get("quantize")}
    return rows * length / first, rows * 128 / (whole - first), work


def training(config, length, train, *, document=None, **storage):
    model, ids = random_model(config, **storage), token_ids(config, 4, length)
    model = jm.add_lora(model) if train == "lora" else model
    state = jm.TrainState.create(model, optax.adamw(1e-5), rematerialize=True)
    batch = {"input_ids": ids, "labels": ids}
    if document:
        batch["position_ids"] = np.indices(ids.shape)[1] % document

    def step():
        nonlocal state
        state, metrics = jm.train_step(state, batch)
        assert metrics["finite"]

    work = {"batch_size": 4, "sequence_length": length, "train": train, "rematerialize": True}
    return None, ids.size / seconds(step), work | {"quantize": storage.get("quantize")}


def rows(config, mixture, length):
    shallow = config.with_layers(min(4, config.num_hidden_layers))
    return {
        "generate": (generation, config, length, {}),
        "generate, 16 rows": (generation, config, length, {"rows": 16}),
        f"generate, after {8 * length:,} tokens": (generation, config, 8 * length, {}),
        "generate, `scan_layers`": (generation, config, length, {"scan_layers": True}),
        "generate, int8": (generation, config, length, {"quantize": "int8"}),
        "generate, int4": (generation, config, length, {"quantize": "int4"}),
        "generate, OLMoE": (generation, mixture, length, {}),
        "generate, OLMoE, 16 rows": (generation, mixture, length, {"rows": 16}),
        "train LoRA": (training, config, length, {"train": "lora"}),
        "train LoRA, packed": (
            training,
            config,
            length,
            {"train": "lora", "document": length // 4},
        ),
        "train LoRA, int4": (training, config, length, {"train": "lora", "quantize": "int4"}),
        "train all of 4 layers": (training, shallow, length, {"train": "all"}),
        "train LoRA, OLMoE": (training, mixture, length, {"train": "lora"}),
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hardware", metavar="NAME", help="as for plan, to show its estimates")
    parser.add_argument("--layers", type=int, default=32, help="fewer, for under 40 GiB in all")
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to run, by title")
    parser.add_argument("--tiny", action="store_true", help="to try this script itself")
    args = parser.parse_args(argv)
    configs = [
        dataclasses.replace(config.with_layers(layers), **TINY if args.tiny else {})
        for config, layers in [(LLAMA_3_8B, args.layers), (OLMOE, -(-args.layers // 2))]
    ]
    print("| tokens a second | prefill | decode or train | the plan's estimate | ratio |")
    print("| --- " * 5 + "|")
    for title, (measure, own, length, options) in rows(*configs, 16 if args.tiny else 2048).items():
        if not re.search(args.only, title):
            continue
        prefill, speed, work = measure(own, length, **options)
        cells = [title, f"{prefill:,.0f}" if prefill else "", f"{speed:,.0f}", "", ""]
        if args.hardware:
            work |= {"hardware": args.hardware, "tp": jax.device_count(), "dtype": "bfloat16"}
            estimate = jm.plan(own, **work).tokens_per_second
            cells[3:] = f"{estimate:,.0f}", f"{speed / estimate:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
