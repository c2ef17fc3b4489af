"""Users' blocks that mix tokens, read padding or sow values: each is followed or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmodels as jm
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.user_code import probe
from tests.common import (
    BERT_SIZES,
    SIZES,
    assert_close,
    byte_tokenizer,
    mesh,
    seeded,
    seeded_llama,
    token_ids,
)
from tests.marks import exhaustive, slow

CONFIG = jm.LlamaConfig(**SIZES | {"vocab_size": 259})
EMBED, MLP = jm.Axis("embed", 72), jm.Axis("mlp", 50)
IDS = token_ids(2, 6)
LEFT, RIGHT = np.array([[0, 0, 1, 1, 1, 1], [1] * 6]), np.array([[1, 1, 1, 1, 0, 0], [1] * 6])
PACKED = np.array([[0, 1, 2, 0, 1, 2]])


def model_class(change, depth=None):
    """A language model whose blocks apply `change(block, inner)` within their feed-forward."""

    class Block(nnx.Module):
        def __init__(self, make):
            self.attn = jm.Attention(make, 72, num_heads=2, num_kv_heads=2, head_dim=8)
            self.up = jm.Linear(make, [EMBED], [MLP], bias=True)
            self.norm = jm.LayerNorm(make, MLP, 1e-5)
            self.down = jm.Linear(make, [MLP], [EMBED], bias=False)

        def __call__(self, x, context, cache):
            attended, cache = self.attn(x, context, cache)
            x = x + attended
            return x + self.down(change(self, self.up(x))), cache

    class Trunk(jm.Decoder):
        def declare(self, make):
            self.embed_tokens = jm.Embedding(make, jm.Axis("vocab", 259), EMBED)
            self.rotary = None
            self.layers = nnx.List(
                Block(make) for _ in range(depth or self.config.num_hidden_layers)
            )
            self.norm = jm.RMSNorm(make, EMBED, 1e-6)

    class Mine(jm.CausalLM):
        decoder_class = Trunk

    return Mine


def convolve(block, inner):
    return inner + jnp.pad(inner, [(0, 0), (2, 0), (0, 0)])[:, :-2]


def sow(block, inner):
    block.sow(nnx.Intermediate, "inner", inner)
    return inner


Convolving, Sowing = model_class(convolve), model_class(sow)


def loaded(cls, folder, **options):
    jm.save(seeded(cls, CONFIG), folder)
    options["mesh"] = mesh(**options["mesh"]) if "mesh" in options else None
    return jm.load(folder, architecture=cls, config=CONFIG, **options)


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (jm.Generator, "can't generate"),
        (lambda model: model.new_cache(1, 8), "can't generate"),
        (lambda model: model(IDS, LEFT), "Pad only on the right"),
        (lambda model: model(IDS, position_ids=PACKED), "packed row"),
        (lambda model: model(IDS, np.ones((1, 1, 6, 6), bool)), "4-D"),
        slow(
            lambda model: jm.finetune(model, byte_tokenizer(), [{"text": "ab"}] * 4, packing=True),
            "packed row",
        ),
    ],
)
def test_a_convolution_is_refused_where_it_would_be_wrong(use, reason):
    with pytest.raises(jm.JaxModelsError, match=f"Block mixes tokens.*{reason}"):
        use(seeded(Convolving, CONFIG))


@pytest.mark.slow
def test_a_convolution_runs_on_whole_texts_and_under_jit_gives_nan_for_a_wrong_row():
    model = seeded(Convolving, CONFIG)
    logits = jax.jit(lambda model, mask: model(IDS, mask).logits)
    assert_close(logits(model, RIGHT)[:1, :4], model(IDS[:1, :4]).logits)
    assert np.isnan(logits(model, LEFT)).all(axis=(1, 2)).tolist() == [True, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        {"mesh": {"tp": 4, "dp": 2}},
        {"mesh": {"cp": 2, "fsdp": 2}},
        {"mesh": {"pp": 2, "tp": 2}},
        {"scan_layers": True, "dtype": "bfloat16"},
        {"quantize": "int8"},
        {"serialize": 2},
    ],
    ids=str,
)
def test_a_convolution_is_found_however_the_model_is_stored(options, tmp_path):
    model = loaded(Convolving, tmp_path / "model", **options)
    jm.save_lora(jm.add_lora(model), adapter := tmp_path / "adapter")
    for use in (
        lambda: jm.Generator(model),
        lambda: jm.Generator(jm.add_lora(model)),
        lambda: jm.Generator(model, adapters={"one": adapter}),
    ):
        with pytest.raises(jm.JaxModelsError, match="mixes tokens"):
            use()
    if "mesh" in options:
        assert_close(model(IDS).logits, np.asarray(seeded(Convolving, CONFIG)(IDS).logits))


@pytest.mark.parametrize(
    ("change", "looks_ahead"),
    [
        slow(lambda _, x: x.cumsum(axis=1) / 8, False),
        slow(lambda _, x: x - x.mean(axis=1, keepdims=True), True),
        exhaustive(lambda _, x: x - x.mean(axis=0), True),
        exhaustive(lambda _, x: x + 0.01 * jnp.roll(x, -1, axis=1), True),
        exhaustive(lambda _, x: x * jnp.cos(jnp.arange(x.shape[1]))[:, None], False),
    ],
)
def test_other_ways_to_mix_tokens_are_refused_too(change, looks_ahead):
    model = seeded(model_class(change), CONFIG)
    with pytest.raises(jm.JaxModelsError, match="mixes tokens"):
        model.new_cache(1, 8)
    if looks_ahead:
        with pytest.raises(jm.JaxModelsError, match="one text at a time"):
            model(IDS, RIGHT)
    else:
        model.check_batch({"input_ids": IDS, "attention_mask": RIGHT})


def test_mixing_tokens_before_the_blocks_is_refused():
    class Smeared(jm.LlamaModel):
        def embed_sequence(self, embeds, positions):
            return convolve(self, embeds)

    with pytest.raises(jm.JaxModelsError, match="Smeared mixes tokens"):
        Smeared(CONFIG, rngs=None).new_cache(1, 8)


@pytest.mark.slow
def test_a_block_that_sorts_its_tokens_and_puts_them_back_is_accepted():
    def by_size(block, inner):
        rows = inner.reshape(-1, inner.shape[-1])
        order = jnp.argsort(rows[:, 0])
        return jnp.tanh(rows[order].astype("bfloat16"))[jnp.argsort(order)].reshape(inner.shape)

    assert seeded(model_class(by_size), CONFIG).new_cache(1, 8).capacity == 8


def test_a_built_in_decoder_is_not_probed(monkeypatch):
    monkeypatch.setattr(probe, "_findings", lambda *_: pytest.fail("it was probed"))
    assert jm.add_lora(seeded_llama()).new_cache(1, 8).capacity == 8


@pytest.mark.parametrize(
    "change",
    [
        slow(lambda _, x: x - x.mean(axis=-1, keepdims=True)),
        exhaustive(lambda _, x: 50 * jax.nn.softmax(x)),
    ],
)
def test_a_mean_across_a_padded_axis_is_refused(change):
    cls = model_class(change)
    with pytest.raises(jm.JaxModelsError, match="Block's result depends on that padding"):
        seeded(cls, CONFIG, mesh(4))(IDS)
    seeded(cls, CONFIG, mesh(2)).check_batch({"input_ids": IDS})


@pytest.mark.slow
def test_a_sigmoid_and_a_layer_norm_on_a_padded_axis_train_as_on_one_device():
    cls = model_class(lambda block, x: jax.nn.sigmoid(block.norm(x)), depth=1)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0))
    results = []
    for devices in (None, mesh(4)):
        state = jm.TrainState.create(seeded(cls, CONFIG, devices), optimizer)
        for _ in range(2):
            state, metrics = jm.train_step(state, {"input_ids": IDS, "labels": IDS})
        results.append(state.model.state_dict() | {"loss": np.asarray(metrics["loss"])})
    jax.tree.map(lambda a, b: assert_close(a, b, atol=1e-5), *results)


def inner_values(model):
    """What each block of a `Sowing` model sows, from calling its layers by hand."""
    output = jax.jit(lambda model: model(IDS, output_hidden_states=True))(model)
    inputs = output.hidden_states[:2]
    context = Inputs(IDS, None, None, None).causal_context(())
    blocks = zip(model.model.layers, inputs, strict=True)
    return [np.asarray(block.up(x + block.attn(x, context)[0])) for block, x in blocks]


@pytest.mark.slow
@pytest.mark.wheel
@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
@pytest.mark.parametrize("way", ["eager", "jit", "dropout", "rematerialized", "scan", "bare"])
def test_what_a_block_sows_is_captured(way, tmp_path):
    expected = inner_values(seeded(Sowing, CONFIG))
    model = loaded(Sowing, tmp_path, scan_layers=way == "scan")

    def capture(model):
        key = jax.random.key(0) if way == "dropout" else None
        output, sown = nnx.capture(model, nnx.Intermediate)(IDS, dropout_key=key)
        return output.logits.mean(), sown

    if way == "rematerialized":
        model = jm.TrainState.create(model, optax.sgd(1), rematerialize=True).model
        _, sown = jax.jit(jax.grad(capture, has_aux=True))(model)
    elif way == "bare":
        model(IDS)
        assert model.state_dict().keys() == seeded(Sowing, CONFIG).state_dict().keys()
        sown = nnx.pop(model, nnx.Intermediate)
    else:
        _, sown = (jax.jit(capture) if way == "jit" else capture)(model)
    layers = nnx.to_pure_dict(sown)["model"]["layers"]
    values = (
        layers["each"]["inner"][0] if way == "scan" else [layers[n]["inner"][0] for n in (0, 1)]
    )
    assert_close(np.stack(values), np.stack(expected))


@pytest.mark.slow
@pytest.mark.wheel
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_outputs_of_a_built_in_blocks_methods_are_captured(family):
    bert = jm.BertModel, jm.BertConfig(**BERT_SIZES)
    model = seeded_llama().model if family == "llama" else seeded(*bert)
    nnx.capture(model, nnx.Intermediate)(IDS, output_hidden_states=True)  # its trace mustn't serve
    capture = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)
    output, sown = capture(IDS, output_hidden_states=True)
    ((first_output, *_),) = nnx.to_pure_dict(sown)["layers"][0]["__call__"]
    assert_close(first_output, np.asarray(output.hidden_states[1]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_sowing_in_a_pipeline_is_refused():
    with pytest.raises(jm.JaxModelsError, match="Block sows values, and under pp"):
        nnx.capture(seeded(Sowing, CONFIG, mesh(pp=2)), nnx.Intermediate)(IDS)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_class_with_a_fixed_number_of_blocks_loads(depth, tmp_path):
    cls = model_class(lambda _, inner: inner, depth)
    model, expected = loaded(cls, tmp_path), seeded(cls, CONFIG).state_dict()
    np.testing.assert_equal(model.state_dict(), expected)
    sizes = sum(weight.nbytes for weight in expected.values())
    assert jm.plan(model, train="all").weights == sizes
