"""What users' classes do that we must follow, or refuse by name."""

import json
import pickle
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxmodels as jm
from tests.common import SIZES, assert_close, byte_tokenizer, seeded, seeded_llama, token_ids
from tests.references import greedy, run, tiny

IDS, CONFIG = token_ids(1, 5), jm.LlamaConfig(**SIZES)
EMBED, VOCAB = jm.Axis("embed", 72), jm.Axis("vocab", 101)


def llama_with(change=lambda self, make: None, **members):
    """A subclass, whose `declare` ends by calling `change`."""

    def declare(self, make):
        jm.LlamaForCausalLM.declare(self, make)
        change(self, make)

    return type(jm.LlamaForCausalLM)(
        "Mine", (jm.LlamaForCausalLM,), {"declare": declare, **members}
    )


def with_blocks(call, **modules):
    class Block(nnx.Module):
        __call__ = call

        def __init__(self, make):
            self.attn = jm.Attention(make, 72, num_heads=2, num_kv_heads=2, head_dim=8)
            for name, build in modules.items():
                setattr(self, name, build(make))

    return llama_with(
        lambda self, make: setattr(self.model, "layers", nnx.List([Block(make), Block(make)]))
    )


def attend(self, x, context, cache):
    return self.attn(x, context, cache)


def attend_twice(self, x, context, cache):
    x, cache = self.attn(x, context, cache)
    return self.attn(x, context, cache)


def small_attention(make):
    return jm.Attention(make, 72, num_heads=1, num_kv_heads=1, head_dim=8)


def test_a_subclass_with_another_decoder_never_opens_as_its_parent(tmp_path):
    class Scaled(jm.LlamaModel):
        def embed_ids(self, ids):
            return 4 * self.embed_tokens(ids)

    cls = llama_with(
        lambda self, make: setattr(self, "model", self.nested(Scaled, make, self.config))
    )
    jm.save(model := jm.load(tiny(), architecture=cls), tmp_path / "base")
    jm.save_lora(jm.add_lora(model), tmp_path / "adapter", base_model=tmp_path / "base")
    for folder in ("base", "adapter"):
        with pytest.raises(jm.JaxModelsError, match="architecture 'Mine' isn't supported"):
            jm.load(tmp_path / folder)


def test_a_value_head_and_attributes_of_its_own_leave_a_subclass_a_llama(tmp_path):
    def add(self, make):
        self.value = jm.Linear(make, [EMBED], [jm.Axis("label", 1)], bias=False)
        self.context_length, self.task = 3, "summarize"

    def call(self, input_ids, attention_mask):
        print(np.asarray(input_ids).shape)
        output = jm.LlamaForCausalLM.__call__(self, input_ids, attention_mask)
        return output, self.value(output.last_hidden_state)

    model = seeded(llama_with(add, __call__=call), CONFIG)
    jm.save(model, tmp_path)
    with pytest.warns(UserWarning, match="value.weight"):
        assert type(jm.load(tmp_path)) is jm.LlamaForCausalLM
    reference = type(tiny()).from_pretrained(tmp_path)
    assert jm.Generator(model).generate([[5]], max_new_tokens=4)[0].token_ids == greedy(
        reference, [5], 4
    )
    assert all(
        "layers" in name
        for name in jm.TrainState.create(jm.add_lora(model), optax.sgd(1)).trainable
    )


def test_an_override_that_acts_only_on_padded_rows_is_refused():
    def call(self, input_ids, attention_mask=None):
        output = jm.LlamaForCausalLM.__call__(self, input_ids, attention_mask)
        return output if attention_mask is None else output.replace(logits=output.logits / 2)

    with pytest.raises(jm.JaxModelsError, match="overrides its call"):
        jm.plan(llama_with(__call__=call)(CONFIG, rngs=None))


def test_a_generation_config_that_is_read_under_jit_is_never_stale():
    model, eos = seeded_llama(), jax.jit(lambda model: model.generation_config["eos_token_id"])
    for token in (5, 7):
        model.generation_config = {"eos_token_id": token}
        assert eos(model) == token
    leaves, structure = jax.tree.flatten(model)
    assert pickle.loads(pickle.dumps(structure)).unflatten(leaves).generation_config == {
        "eos_token_id": 7
    }


def test_a_plan_counts_what_each_layer_has_outside_the_blocks():
    def add(self, make):
        self.values = nnx.List(jm.Embedding(make, VOCAB, EMBED) for _ in self.model.layers)

    model = llama_with(add)(CONFIG, rngs=None)
    assert jm.plan(model).weights == 4 * (tiny().num_parameters() + 2 * 101 * 72)


def test_a_config_may_hold_dicts_and_a_value_for_each_layer():
    @dataclass(frozen=True, kw_only=True)
    class Config(jm.LlamaConfig):
        options: dict = field(default_factory=dict)
        rates: tuple = ()

        def __post_init__(self):
            super().__post_init__()
            assert len(self.rates) == self.num_hidden_layers

    config = Config.from_dict(SIZES | {"options": {"a": [1]}, "rates": [[1], [2]]})
    model = jm.load(tiny(), architecture=llama_with(config_class=Config), config=config)
    assert_close(model(IDS).logits, run(tiny(), IDS).logits)
    assert json.loads(json.dumps(config.to_dict()))["options"] == {"a": [1]}


def test_a_config_that_cannot_be_read_says_why():
    class Undecorated(jm.LlamaConfig):
        cap: float = 15.0

    with pytest.raises(jm.JaxModelsError, match="needs @dataclass"):
        Undecorated.from_dict({"cap": 30.0})
    with pytest.raises(jm.JaxModelsError, match="model_type is missing"):
        jm.DecoderConfig.from_dict({})


@pytest.mark.parametrize("members", [("k_proj", "v_proj"), ("q_proj", "k_proj")])
def test_lora_has_one_product_for_each_matrix_of_the_files(members, tmp_path):
    model = seeded(llama_with(checkpoint_names=jm.CheckpointNames(fused={"pair": members})), CONFIG)
    adapted = jax.tree.map(
        lambda x: x + 0.1 * jnp.arange(x.size).reshape(x.shape) / x.size,
        jm.add_lora(model, rank=2, alpha=2),
    )
    trainable, _ = jm.split_trainable(adapted)
    jm.save_lora(jm.join_trainable(trainable, jm.add_lora(model, rank=2, alpha=2)), tmp_path)
    stored, merged = (
        load_file(tmp_path / "adapter_model.safetensors"),
        jm.merge_lora(jm.load_lora(model, tmp_path)).state_dict(),
    )
    for name, weight in model.state_dict().items():
        if "self_attn" in name:
            up, down = (stored[f"base_model.model.{name[:-7]}.lora_{n}.weight"] for n in "BA")
            assert len(down) == 2
            assert_close(merged[name], weight + up @ down)


def test_a_norm_on_the_keys_alone_is_applied():
    model, reference = jm.load(tiny()), type(tiny())(tiny().config).eval()
    reference.load_state_dict(tiny().state_dict())
    for ours, theirs in zip(model.model.layers, reference.model.layers, strict=True):
        ours.self_attn.k_norm = nnx.static(jnp.negative)
        theirs.self_attn.k_proj.weight.data *= -1
    assert_close(model(IDS).logits, run(reference, IDS).logits)


def test_a_chat_past_a_mistrals_window_keeps_its_prefix():
    model = jm.load(tiny("mistral", sliding_window=4, vocab_size=259))
    generator = jm.Generator(model, byte_tokenizer())
    for text in ("Hello there", "Hello you"):
        result = generator.chat([{"role": "user", "content": text}], max_new_tokens=1)
    assert result.cached_tokens == 1 + len("user: Hello ")


class Doubled(jm.Embedding):
    def __call__(self, ids):
        return 2 * super().__call__(ids)


def generate(cls):
    model = seeded(cls, CONFIG)
    jax.eval_shape(lambda: model(IDS, cache=model.new_cache(1, 8)))


def load(**options):
    return lambda cls: jm.load(tiny(), architecture=cls, abstract=True, **options)


def setting(path, build):
    def change(self, make):
        setattr(self.model if path == "embed_tokens" else self, path, build(make))

    return llama_with(change)


@pytest.mark.parametrize(
    ("cls", "use", "message"),
    [
        (llama_with(lambda self, _: delattr(self, "lm_head")), load(), "must set self.lm_head"),
        (
            setting("lm_head", lambda make: jm.Linear(make, [EMBED], [VOCAB], bias=False)),
            load(),
            "must be a jm.Embedding",
        ),
        (
            setting("gate", lambda make: jm.Linear(make, EMBED, VOCAB, bias=False)),
            load(),
            "Axes come in lists",
        ),
        (setting("gain", lambda make: nnx.Param(np.ones(1))), generate, "gain has no named axes"),
        (
            setting("embed_tokens", lambda make: Doubled(make, VOCAB, EMBED)),
            load(serialize=2),
            "Doubled has its own call",
        ),
        (llama_with(embed_ids=lambda self, ids: ids), load(), "to its jm.Decoder"),
        (
            llama_with(checkpoint_names=jm.CheckpointNames(transposed=("attn.o_proj",))),
            lambda cls: jm.load(tiny(), architecture=cls),
            "transposed module 'attn.o_proj'",
        ),
        (with_blocks(lambda *args: attend(*args)[0]), generate, r"as \(x, cache\)"),
        (with_blocks(lambda *args: (attend(*args)[0], args[3])), generate, "return the new cache"),
        (with_blocks(attend, second=small_attention), generate, "lacks second.state"),
        (with_blocks(attend_twice), generate, "uses its attn.state twice"),
        (
            with_blocks(attend, gain=lambda make: jnp.ones(1)),
            load(scan_layers=True),
            "an array of its own",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(cls, use, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        use(cls)
