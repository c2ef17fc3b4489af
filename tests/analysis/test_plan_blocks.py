"""Plans and the collective check for a user's blocks, which are unlike any built-in one."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmodels as jm
from jaxmodels.analysis.verifying.checks import check_collectives
from jaxmodels.engine.budget import pool_specs
from jaxmodels.planning.workload import abstract_mesh
from jaxmodels.sharding.memory import device_bytes
from tests.common import assert_close, mesh, seeded, token_ids

pytestmark = pytest.mark.wheel
jm.Axis.define("gated_heads", like="mlp")
jm.Axis.define("gated_channels")
WIDTH, HEADS, CHANNELS, KEY_DIM, VALUE_DIM = 16, 3, 4, 8, 4
EMBED = jm.Axis("embed", WIDTH)


class Recurrence(nnx.Module):
    """A block of its own: a running average in heads that `tp` splits."""

    def __init__(self, make):
        axes = [jm.Axis("gated_heads", HEADS), jm.Axis("gated_channels", CHANNELS)]
        self.in_proj = jm.Linear(make, [EMBED], axes, bias=False)
        self.state = jm.SequenceState(make, axes)
        self.out_proj = jm.Linear(make, axes, [EMBED], bias=False)

    def __call__(self, x, context, cache):
        def step(state, token):
            state = 0.5 * state + token
            return state, jnp.tanh(state)

        y, cache = self.state.scan(step, self.in_proj(x), context, cache)
        return x + self.out_proj(y.astype(x.dtype)), cache


class Attentions(nnx.Module):
    """One attention for each dict of options, and no feed-forward."""

    def __init__(self, make, *options):
        sizes = {"num_heads": 4, "num_kv_heads": 2, "head_dim": KEY_DIM, "value_dim": VALUE_DIM}
        self.layers = nnx.List(jm.Attention(make, WIDTH, **sizes, **extra) for extra in options)

    def __call__(self, x, context, cache):
        for attention in self.layers:
            attended, cache = attention(x, context, cache)
            x = x + attended
        return x, cache


@dataclass(frozen=True, kw_only=True)
class HybridConfig(jm.Config):
    model_type: str = "hybrid"
    vocab_size: int = 20
    hidden_size: int = WIDTH
    num_hidden_layers: int = 7
    num_attention_heads: int = 2
    hidden_act: str = "silu"
    max_position_embeddings: int = 8192


class HybridModel(jm.Decoder):
    """Two attentions, one that reads the first one's keys, and then recurrences."""

    def declare(self, make):
        self.embed_tokens = jm.Embedding(make, jm.Axis("vocab", 20), EMBED)
        self.rotary = None
        blocks = [Attentions(make, {"shared_as": "first"}, {"window": 10})]
        blocks += [Attentions(make, {"keys_from": "first"})]
        blocks += [Recurrence(make) for _ in range(self.config.num_hidden_layers - 2)]
        self.layers = nnx.List(blocks)
        self.norm = jm.RMSNorm(make, EMBED, 1e-6)


class Hybrid(jm.CausalLM):
    config_class = HybridConfig
    decoder_class = HybridModel


ABSTRACT = Hybrid(HybridConfig(), rngs=None)


@pytest.mark.parametrize(("tp", "dp", "heads", "kv_heads"), [(1, 1, 3, 2), (2, 2, 2, 1)])
def test_the_cache_is_the_declared_state(tp, dp, heads, kv_heads):
    plan = jm.plan(ABSTRACT, tp=tp, dp=dp, batch_size=4, sequence_length=4096)
    rows = 4 // dp
    tokens = 4096 + (10 + 2048)  # all in one layer, and a window and a chunk in the other
    keys_and_values = rows * tokens * kv_heads * (KEY_DIM + VALUE_DIM)

    whole = Hybrid(HybridConfig(), rngs=None, mesh=abstract_mesh({"tp": tp, "dp": dp}))
    (pool,) = pool_specs([whole], rows * 4096 // 64, rows, int8=False)
    recurrent = 5 * pool.state_slots * heads * CHANNELS
    assert plan.cache == 4 * (keys_and_values + recurrent)
    assert device_bytes(pool.abstract().layers[2:]) == 4 * recurrent


def test_each_sublayer_has_its_all_reduce():
    sums = 1 + (2 + 1) + 5  # the embedding, the attentions and the recurrences
    assert jm.plan(ABSTRACT, tp=2).communication == sums * WIDTH * 4


def test_flops_count_each_attention_and_each_recurrence():
    plan = jm.plan(ABSTRACT, hardware="h100", sequence_length=100)
    queries_and_outputs = 4 * (KEY_DIM + VALUE_DIM)
    projections = WIDTH * (3 * queries_and_outputs + 2 * 2 * (KEY_DIM + VALUE_DIM))
    attention = queries_and_outputs * (100 + 10 + 100)
    recurrences = 5 * HEADS * CHANNELS * (2 * WIDTH + 2)
    flops = 2 * (projections + attention + recurrences + 20 * WIDTH)
    assert plan.step_seconds["compute"] * 67e12 == pytest.approx(flops)


def test_training_keeps_a_recurrences_state_for_each_token():
    deep, deeper = (
        jm.plan(Hybrid(HybridConfig(num_hidden_layers=layers), rngs=None), train="all")
        for layers in (7, 8)
    )
    each_token = 4 * (WIDTH + 3 * HEADS * CHANNELS)  # its input, two products and its state
    assert deeper.activations - deep.activations == pytest.approx(8 * 2048 * each_token, rel=0.01)


@pytest.mark.slow
def test_a_state_is_split_like_its_heads_and_the_compiler_sends_only_what_is_needed():
    config, ids = HybridConfig(num_hidden_layers=3), token_ids(1, 6, vocab_size=20)
    alone, model = seeded(Hybrid, config), seeded(Hybrid, config, mesh(2))
    expected, output = (each(ids, cache=each.new_cache(1, 8)) for each in (alone, model))
    state = output.cache.layers[-1]
    assert [shard.data.shape for shard in state.addressable_shards] == [(1, 2, CHANNELS)] * 2
    assert_close(np.asarray(state)[:, :HEADS], jax.device_get(expected.cache.layers[-1]))
    assert_close(output.logits, expected.logits)

    check = check_collectives(model, ids)
    assert check == (True, "5 all-reduces of 1.875 KiB; the budget is 5 of 1.875 KiB")
