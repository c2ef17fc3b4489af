"""Kinds of attention that a user writes as subclasses, in a decoder of their own, against NumPy."""

from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmodels as jm
from jaxmodels.kernels.attention import TokenSlots
from jaxmodels.layers.context import Context
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Builder
from jaxmodels.sharding.tensors import fill, to_tensors
from tests.common import SIZES, assert_close, mesh, seeded, token_ids
from tests.marks import exhaustive

WIDTH, KV_HEADS, GROUP, KEY_DIM, VALUE_DIM = 72, 3, 3, 8, 6
WINDOW, CHUNK, RANK = 5, 7, 10
HEADS = {"num_heads": KV_HEADS * GROUP, "num_kv_heads": KV_HEADS, "head_dim": KEY_DIM}
LAYERS = ("sharer", "latent", "reader", "reader")


class LatentAttention(jm.Attention):
    """Keys and values come from one latent. It also has a gate on each head, and sinks."""

    def declare_projections(self, make, embed, *, bias):
        latent, heads = jm.Axis("rank", RANK), [self.kv_heads, self.heads]
        key_dim, value_dim = jm.Axis("head_dim", KEY_DIM), jm.Axis("head_dim", VALUE_DIM)
        self.q_proj = jm.Linear(make, [embed], [*heads, key_dim], bias=bias)
        self.down = jm.Linear(make, [embed], [latent], bias=bias)
        self.k_up = jm.Linear(make, [latent], [self.kv_heads, key_dim], bias=bias)
        self.v_up = jm.Linear(make, [latent], [self.kv_heads, value_dim], bias=bias)
        self.gate = jm.Linear(make, [embed], heads, bias=bias)
        self.sinks = make.normal(heads)

    def project(self, x):
        latent = self.down(x)
        return self.q_proj(x), self.k_up(latent)[:, :, :, None], self.v_up(latent)[:, :, :, None]

    def attend(self, queries, visible, context):
        attended = super().attend(queries, visible, context, log_sum_exp=True)
        return attended.scaled(jax.nn.sigmoid(attended.log_sum_exp - self.sinks[...]))

    def mix_tokens(self, x, context, cache):
        heads, cache = super().mix_tokens(x, context, cache)
        return heads * jax.nn.sigmoid(self.gate(x))[..., None], cache


class Block(nnx.Module):
    def __init__(self, make, kind):
        cls, options = {
            "sharer": (jm.Attention, {"window": WINDOW, "shared_as": "early"}),
            "reader": (jm.Attention, {"window": WINDOW, "keys_from": "early"}),
            "latent": (LatentAttention, {"chunk": CHUNK}),
        }[kind]
        self.attn = cls(make, WIDTH, **HEADS, value_dim=VALUE_DIM, **options)

    def __call__(self, x, context, cache):
        attended, cache = self.attn(x, context, cache)
        return x + attended, cache


@dataclass(frozen=True, kw_only=True)
class VariantsConfig(jm.DecoderConfig):
    model_type: str = "attention_variants"


class VariantsModel(jm.Decoder):
    def declare(self, make):
        embed = jm.Axis("embed", WIDTH)
        self.embed_tokens = jm.Embedding(make, jm.Axis("vocab", self.config.vocab_size), embed)
        self.rotary = None
        self.layers = nnx.List(Block(make, kind) for kind in LAYERS)
        self.norm = jm.RMSNorm(make, embed, 1e-6)


class VariantsForCausalLM(jm.CausalLM):
    config_class = VariantsConfig

    def declare(self, make):
        self.model = self.nested(VariantsModel, make, self.config)
        self.lm_head = None


@cache
def variants(scan_layers=False, **sizes):
    config = VariantsConfig(**SIZES | {"num_hidden_layers": 4, "tie_word_embeddings": True})
    if not sizes:
        return seeded(VariantsForCausalLM, config)
    abstract = VariantsForCausalLM(config, rngs=None, mesh=mesh(**sizes))
    return fill(WeightStorage(scan_layers=scan_layers).of(abstract), to_tensors(variants()))


def softmax_attention(q, keys, values, sees, sinks=-np.inf):
    """For one text, with heads as (kv_heads, group)."""
    scores = np.einsum("sghd,kgd->sghk", q, keys) / np.sqrt(KEY_DIM)
    weights = np.exp(scores) * sees[:, None, None]
    weights /= (weights.sum(axis=-1) + np.exp(sinks))[..., None]
    return np.einsum("sghk,kgd->sghd", weights, values)


def logits_in_numpy(ids, weights=None):
    weights = weights or variants().state_dict()
    table = np.float64(weights["model.embed_tokens.weight"])
    x, at = table[ids], np.arange(len(ids))
    is_past = at[:, None] >= at
    for number, kind in enumerate(LAYERS):
        prefix = f"model.layers.{number}.attn"

        def linear(name, x, *shape, prefix=prefix):
            return (x @ weights[f"{prefix}.{name}.weight"].T).reshape(len(x), *shape, -1)

        q = linear("q_proj", x, KV_HEADS, GROUP)
        if kind == "sharer":
            shared = linear("k_proj", x, KV_HEADS), linear("v_proj", x, KV_HEADS)
        if kind == "latent":
            latent = linear("down", x)
            kv = linear("k_up", latent, KV_HEADS), linear("v_up", latent, KV_HEADS)
            sees = is_past & (at[:, None] // CHUNK == at // CHUNK)
            sinks = weights[f"{prefix}.sinks"].reshape(KV_HEADS, GROUP)
            gates = 1 / (1 + np.exp(-linear("gate", x, KV_HEADS, GROUP)))
            heads = softmax_attention(q, *kv, sees, sinks) * gates
        else:
            heads = softmax_attention(q, *shared, is_past & (at[:, None] - at < WINDOW))
        x = x + linear("o_proj", heads.reshape(len(x), -1))
    x = x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * weights["model.norm.weight"]
    return x @ table.T


def test_a_layer_that_reads_anothers_keys_has_no_projections_or_cache_for_them():
    model = variants()
    names = {name.split(".")[-2] for name in model.state_dict() if ".layers.3." in name}
    assert names == {"q_proj", "o_proj"}
    shapes = [x.shape[2:] for x in jax.tree.leaves(model.new_cache(1, 20).layers)]
    assert shapes == [(WINDOW, KEY_DIM), (WINDOW, VALUE_DIM), (20, KEY_DIM), (20, VALUE_DIM)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"scan_layers": True, "tp": 2, "cp": 2}, exhaustive({"tp": 6}), exhaustive({"pp": 2})],
    ids=str,
)
def test_padded_rows_give_numpys_logits_with_a_cache_and_without(options):
    model, ids = variants(**options), token_ids(2, 24)
    is_real = np.arange(24) >= np.array([[0], [3]])
    state, pieces = model.new_cache(2, 24), []
    for piece in np.split(np.arange(24), [11, 22, 23]):
        output = model(ids[:, piece], is_real[:, piece], cache=state)
        state = output.cache
        pieces.append(output.logits)
    for logits in (np.asarray(model(ids, is_real).logits), np.concatenate(pieces, axis=1)):
        for row, real in enumerate(is_real):
            assert_close(logits[row, real], logits_in_numpy(ids[row, real]))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, exhaustive({"scan_layers": True, "tp": 2})], ids=str)
def test_the_engine_gives_numpys_log_probabilities(options):
    prompt = token_ids(19).tolist()
    generator = jm.Generator(variants(**options), batch_size=1)
    (result,) = generator.generate([prompt], max_new_tokens=4, temperature=0, logprobs=True)
    logits = logits_in_numpy(prompt + result.token_ids)[18:-1]
    expected = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    assert_close(result.logprobs, expected[range(4), result.token_ids])


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tp": 2, "cp": 2}, exhaustive({})], ids=str)
def test_packed_rows_on_the_fused_kernel_give_numpys_gradient(sizes):
    """Along one direction of the embeddings, against a central difference."""
    model, ids, lengths = variants(**sizes), token_ids(256), (100, 156)
    positions = np.concatenate([np.arange(length) for length in lengths])
    weights, name = variants().state_dict(), "model.embed_tokens.weight"
    step = 1e-6 * np.random.default_rng(0).normal(size=weights[name].shape)

    def loss(model):
        return jnp.sin(model(ids[None], position_ids=positions[None]).logits).mean()

    def loss_in_numpy(change):
        changed = weights | {name: weights[name] + change}
        texts = np.split(ids, lengths[:1])
        return np.sin(np.vstack([logits_in_numpy(text, changed) for text in texts])).mean()

    gradient = jax.jit(jax.grad(loss))(model).state_dict()[name]
    expected = (loss_in_numpy(step) - loss_in_numpy(-step)) / 2
    assert (gradient * step).sum() == pytest.approx(expected, rel=1e-3)


def layer(cls=jm.Attention, **options):
    make = Builder(Layout(), np.dtype("float32"), nnx.Rngs(0), stddev=0.2)
    return cls(make, WIDTH, **HEADS | options)


def test_cross_attention_sees_the_whole_of_a_padded_source():
    rng, attention = np.random.default_rng(0), layer()
    q = np.float32(rng.normal(size=(1, 4, KV_HEADS, GROUP, KEY_DIM)))
    keys, values = np.float32(rng.normal(size=(2, 1, KV_HEADS, 9, KEY_DIM)))
    is_real = np.arange(9) % 4 != 0

    @jax.jit
    def attend(q, kv):
        context = Context.unpadded(1, 4, is_causal=True)
        source = TokenSlots(is_real[None], (is_real.cumsum() - is_real)[None])
        return attention.attend(q, jm.VisibleKeys(kv, context.tokens, source=source), context)

    kv = keys[0].swapaxes(0, 1), values[0].swapaxes(0, 1)
    expected = softmax_attention(q[0], *kv, np.tile(is_real, (4, 1)))
    assert_close(attend(q, jm.KeyValues(keys, values)).values[0], expected)


@pytest.mark.parametrize("sizes", [{}, {"cp": 2}], ids=str)
@pytest.mark.parametrize("window", [None, 65])
def test_an_encoders_gradient_takes_memory_linear_in_the_length(window, sizes):
    layout = Layout.resolve(mesh(**sizes), jm.Rules(), KV_HEADS, GROUP)
    attention = jm.Attention(
        Builder(layout, np.dtype("float32"), None), WIDTH, **HEADS, window=window
    )

    def loss(attention, x):
        return attention(x, Context.unpadded(1, 8192, is_causal=False))[0].sum()

    x = jax.ShapeDtypeStruct((1, 8192, WIDTH), "float32")
    compiled = jax.jit(jax.grad(loss, 1)).lower(attention, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192**2  # a byte for each pair of tokens


def test_a_bias_is_added_beside_the_mask_in_every_chunk_of_queries():
    rng, attention, seq = np.random.default_rng(0), layer(window=300), 520
    q = np.float32(rng.normal(size=(1, seq, KV_HEADS, GROUP, KEY_DIM)))
    keys, values = np.float32(rng.normal(size=(2, 1, KV_HEADS, seq, KEY_DIM)))
    bias, at = np.float32(rng.normal(size=(seq, seq))), np.arange(seq)

    @jax.jit
    def attend(q, kv, bias):
        context = Context.unpadded(1, seq, is_causal=False)._replace(bias=bias[None, None])
        return attention.attend(q, jm.VisibleKeys(kv, context.tokens), context)

    kv = keys[0].swapaxes(0, 1), values[0].swapaxes(0, 1)
    expected = softmax_attention(q[0], *kv, np.exp(bias) * (np.abs(at[:, None] - at) < 300))
    assert_close(attend(q, jm.KeyValues(keys, values), bias).values[0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 3, "chunk": 4}, "a window or a chunk"),
        ({"shared_as": "a", "keys_from": "b"}, "no keys of its own"),
        ({"num_heads": 4}, "multiple of num_kv_heads"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        layer(**options)


def test_a_reader_with_another_window_than_the_sharers_is_refused():
    kv = jm.KeyValues(*np.zeros((2, 1, KV_HEADS, 4, KEY_DIM), np.float32))
    context = Context.unpadded(1, 4, is_causal=True)
    context = context.with_shared_keys({"early": jm.VisibleKeys(kv, context.tokens, window=2)})
    with pytest.raises(jm.JaxModelsError, match="needs the same window"):
        jax.eval_shape(lambda x: layer(keys_from="early")(x, context), jnp.ones((1, 4, WIDTH)))
