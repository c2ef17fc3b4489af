"""What each device holds, and what the compiled programs send between them."""

import math
import os
import subprocess
import sys
from collections import Counter
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmodels as jm
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.planning import programs
from tests.common import BERT_SIZES, EVEN, SIZES, mesh, seeded, seeded_llama, token_ids
from tests.marks import exhaustive, slow

LAYERS, WIDTH = 2, 72
SUMS = 1 + 2 * LAYERS

SHAPES = {
    "even": EVEN | {"num_key_value_heads": 8},
    "multi-query": EVEN | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "padded": {"attention_bias": True, "mlp_bias": True},
}
DTYPES = ["float32", "bfloat16"]
CASES = [
    ("even", 2, 1),
    ("even", 4, 2),
    ("multi-query", 4, 1),
    ("padded", 2, 2),
    ("padded", 3, 1),
    ("padded", 8, 1),
]
USUAL_CASES = [("even", 4, 2), ("multi-query", 4, 1), ("padded", 8, 1)]


def assert_budget(fn, *args, sums, floats, gathered=()):
    """`sums` all-reduces of `floats` values each, and a gather of each size in `gathered`."""
    report = jm.analyze(fn, *args)
    limit = 4 * (sums * floats + sum(gathered))
    report.assert_collectives(
        all_reduce=sums, all_gather=len(gathered), axes=["tp"], max_bytes=limit
    )
    report.assert_no_gathered_weights()
    sizes = sorted(each.bytes // 4 for each in report.collectives)
    assert sizes == sorted([floats] * sums + list(gathered))


@pytest.mark.wheel
@pytest.mark.parametrize(
    ("shape", "tp", "dp"), [case if case in USUAL_CASES else exhaustive(*case) for case in CASES]
)
def test_a_forward_pass_has_one_all_reduce_and_two_for_each_block(shape, tp, dp):
    model, ids = seeded_llama(mesh(tp, dp), **SHAPES[shape]), token_ids(dp, 6)
    trimming = [6 * math.ceil(101 / tp) * tp] if shape == "padded" else []  # of the logits
    assert_budget(model, ids, sums=SUMS, floats=6 * WIDTH, gathered=trimming)


@pytest.mark.parametrize(("tp", "dp"), [slow(4, 2), *(exhaustive(tp, 1) for tp in (2, 5, 8))])
def test_bert_has_the_same_budget_with_dropout_or_without(tp, dp):
    config = jm.BertConfig(**BERT_SIZES)
    model, ids = seeded(jm.BertForSequenceClassification, config, mesh(tp, dp)), token_ids(dp, 6)
    for key in (None, jax.random.key(0)):
        assert_budget(
            lambda m, x, k: m(x, x > 9, dropout_key=k), model, ids, key, sums=SUMS, floats=6 * 48
        )


@pytest.mark.wheel
@pytest.mark.parametrize(
    ("shape", "tp", "dp", "dtype"),
    [
        slow("padded", 8, 1, "bfloat16"),
        slow("even", 4, 2, "float32"),
        *(exhaustive(*case, dtype) for case in CASES for dtype in DTYPES),
    ],
)
def test_greedy_decoding_gathers_neither_logits_nor_cache(shape, tp, dp, dtype):
    model = seeded_llama(mesh(tp, dp), dtype=dtype, **SHAPES[shape])
    ids, cache = token_ids(dp, 6), model.new_cache(dp, 32)
    sampling = jm.Sampling(eos_token_id=[2, 5], repetition_penalty=1.2, min_new_tokens=2)
    prefill = jax.jit(lambda m, x, c: jm.prefill(m, x, c, sampling=sampling))
    budget = {"sums": SUMS, "gathered": [tp, tp]}  # each device's best score, and its id
    assert_budget(prefill, model, ids, cache, floats=6 * WIDTH, **budget)
    state = prefill(model, ids, cache)
    assert_budget(jm.decode_step, model, state, floats=WIDTH, **budget)
    engines = programs.engine_step(model, (1, 1), 1, 64)
    assert_budget(engines.function, *engines.args, sums=SUMS, floats=WIDTH)


@pytest.mark.slow
def test_a_scanned_step_has_the_same_budget():
    abstract = jm.LlamaForCausalLM(jm.LlamaConfig(**SIZES), rngs=None, mesh=mesh(8))
    model = WeightStorage(scan_layers=True).of(abstract)
    step = programs.decode_step(model, 1, 512)
    jm.analyze(step.function, *step.args).assert_collectives(all_reduce=SUMS, all_gather=2)


@pytest.mark.slow
def test_log_probabilities_add_only_scalar_sums():
    model = seeded_llama(mesh(4))
    sampling = jm.Sampling(logprobs=True)
    state = jax.jit(partial(jm.prefill, sampling=sampling))(
        model, token_ids(1, 6), model.new_cache(1, 32)
    )
    found = jm.analyze(jm.decode_step, model, state).collectives
    assert [each.bytes for each in found if each.bytes > 4 * 4] == [4 * WIDTH] * SUMS


@pytest.mark.slow
def test_data_parallelism_alone_sends_nothing():
    step = programs.decode_step(seeded_llama(mesh(dp=4)), 4, 32)
    jm.analyze(step.function, *step.args).assert_collectives()


def elements_on_each_device(tree):
    held = Counter()
    for array in jax.tree.leaves(tree):
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.size
    return list(held.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "dp", "kv_heads", "heads", "mlp", "vocab"),  # on one device, of 3, 9, 50 and 101
    [
        exhaustive(1, 1, 3, 9, 50, 101),
        exhaustive(2, 2, 2, 6, 25, 51),
        exhaustive(3, 1, 1, 3, 17, 34),
        (4, 2, 1, 3, 13, 26),
        exhaustive(8, 1, 1, 2, 7, 13),
    ],
)
def test_each_device_holds_only_its_shard(tp, dp, kv_heads, heads, mlp, vocab):
    block = (2 * heads + 2 * kv_heads) * 8 + 3 * mlp + 2
    weights = (LAYERS * block + 2 * vocab + 1) * WIDTH
    model = seeded_llama(mesh(tp, dp))
    fresh = jm.LlamaForCausalLM(model.config, mesh=mesh(tp, dp), rngs=nnx.Rngs(0))
    assert elements_on_each_device(model) == [weights] * (tp * dp)
    assert elements_on_each_device(fresh) == [weights] * (tp * dp)

    cache = model.new_cache(4, 16)
    state = jm.decode_step(model, jm.prefill(model, token_ids(4, 5), cache))
    for each in (cache, state.cache):
        shard = LAYERS * 2 * (4 // dp) * kv_heads * 16 * 8
        assert elements_on_each_device(each.layers) == [shard] * (tp * dp)


@pytest.mark.parametrize(
    ("tp", "dp", "dtype"),
    [
        (3, 1, "float32"),
        slow(4, 2, "bfloat16"),
        *(exhaustive(tp, 1, dtype) for tp in (2, 4, 8) for dtype in DTYPES),
    ],
)
def test_hidden_states_are_bit_identical_on_every_tp_device(tp, dp, dtype):
    model = seeded_llama(mesh(tp, dp), dtype=dtype)
    for hidden in model(token_ids(2, 7), output_hidden_states=True).hidden_states:
        replicas = Counter(np.asarray(shard.data).tobytes() for shard in hidden.addressable_shards)
        assert list(replicas.values()) == [tp] * dp


ONE_IS_LATE = """
import time, jaxmodels as jm
jm.emulate_devices(2)
import jax, numpy as np
from jax.sharding import PartitionSpec as P

def late(index):
    time.sleep(43 * int(index))
    return np.float32(1)

def total():
    one = jax.pure_callback(late, jax.ShapeDtypeStruct((), "float32"), jax.lax.axis_index("tp"))
    return jax.lax.psum(one, "tp")

mesh = jm.make_mesh(tp=2, devices=jax.devices("cpu"))
print(jax.jit(jax.shard_map(total, mesh=mesh, in_specs=(), out_specs=P(), check_vma=False))())
"""


def test_emulated_devices_have_long_timeouts():
    """XLA refuses to start with a flag that it doesn't know, and it has started with these."""
    jax.devices()
    assert "--xla_cpu_collective_call_terminate_timeout_seconds=86400" in os.environ["XLA_FLAGS"]


@pytest.mark.exhaustive
@pytest.mark.wheel
def test_emulated_devices_wait_for_a_slow_one():
    """XLA would abort after 40 seconds."""
    process = subprocess.run([sys.executable, "-c", ONE_IS_LATE], capture_output=True, text=True)
    assert (process.stdout.strip(), process.returncode) == ("2.0", 0)
