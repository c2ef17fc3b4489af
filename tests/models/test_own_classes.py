"""The seams that users' classes go through. test_families.py runs the tutorial's class."""

import json

import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxmodels as jm
from jaxmodels.modeling import registry
from tests.common import BERT_SIZES, SIZES, assert_close, byte_tokenizer, mesh, seeded, token_ids
from tests.references import build, greedy, randomized, run, tiny, word_tokenizer

IDS = token_ids(2, 6)
CONFIG = jm.LlamaConfig(**SIZES)


@pytest.fixture(autouse=True)
def _forget_registrations(monkeypatch):
    for model_type, classes in registry.registered().items():
        monkeypatch.setitem(registry.registered(), model_type, dict(classes))


class Plain(jm.CausalLM):
    def declare(self, make):
        vocab, embed = jm.Axis("vocab", self.config.vocab_size), jm.Axis("embed", 72)
        self.model = self.nested(jm.LlamaModel, make, self.config)
        self.lm_head = jm.Embedding(make, vocab, embed)


class Capped(jm.LlamaForCausalLM):
    @property
    def head(self):
        return super().head.replace(scale=3.0, softcap=2.0)


class CappedInItsCall(jm.LlamaForCausalLM):
    def __call__(self, *args, **options):
        output = super().__call__(*args, **options)
        return output.replace(logits=2 * nnx.tanh(output.logits / 2))


class Logging(jm.LlamaForCausalLM):
    def __call__(self, *args, **options):
        print("called")
        return super().__call__(*args, **options)


def test_an_unregistered_class_saves_and_loads_with_the_same_two_arguments(tmp_path):
    jm.save(jm.load(tiny(), architecture=Plain, config=CONFIG), tmp_path)
    model = jm.load(tmp_path, architecture=Plain, config=CONFIG, mesh=mesh(2))
    assert_close(model(IDS).logits, run(tiny(), IDS).logits)
    with pytest.raises(jm.JaxModelsError, match="architecture 'Plain' isn't supported"):
        jm.load(tmp_path)


@pytest.mark.parametrize(
    ("cls", "name"),
    [(Capped, "Capped"), (CappedInItsCall, "CappedInItsCall"), (Logging, "LlamaForCausalLM")],
)
def test_a_subclass_is_saved_as_its_parent_only_if_it_computes_the_same(cls, name, tmp_path):
    jm.save(jm.load(tiny(), architecture=cls), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [name]


@pytest.mark.slow
@pytest.mark.parametrize("serialize", [None, 2])
def test_the_loss_applies_a_heads_scale_and_cap(serialize):
    model = jm.load(tiny(), architecture=Capped, mesh=mesh(3), serialize=serialize)
    logits = 2 * torch.tanh(3 * run(tiny(), IDS).logits / 2)
    assert_close(model(IDS).logits, logits)
    loss = torch.nn.functional.cross_entropy(
        logits[:, :-1].transpose(1, 2), torch.tensor(IDS[:, 1:])
    )
    state = jm.TrainState.create(
        model, optax.sgd(0.1), train=lambda path: path == "model.norm.weight"
    )
    assert_close(jm.train_step(state, {"input_ids": IDS, "labels": IDS})[1]["loss"], loss)


@pytest.mark.parametrize(
    "job",
    [
        jm.Generator,
        jm.plan,
        lambda model: jm.prefill(model, IDS, model.new_cache(2, 8)),
        lambda model: jm.score(model, byte_tokenizer(), "a"),
        lambda model: jm.TrainState.create(model, optax.sgd(0.1)),
        lambda model: jm.finetune(model, byte_tokenizer(), [{"text": "a"}]),
        lambda model: jm.verify(model, tiny()),
    ],
)
def test_an_override_that_a_job_would_miss_is_refused(job):
    with pytest.raises(jm.JaxModelsError, match=r"overrides its call.*softcap="):
        job(jm.load(tiny(), architecture=CappedInItsCall))


@pytest.mark.slow
def test_an_override_that_changes_nothing_is_accepted():
    generator = jm.Generator(jm.load(tiny(), architecture=Logging))
    assert generator.generate([[5]], max_new_tokens=3)[0].token_ids == greedy(tiny(), [5], 3)


def test_overrides_in_an_encoder_a_head_or_a_linear_layer_are_refused_too():
    class Halved(jm.BertForMaskedLM):
        def __call__(self, *args, **options):
            output = super().__call__(*args, **options)
            return output.replace(logits=output.logits / 2)

    class HalvedHead(jm.Embedding):
        def attend(self, x):
            return super().attend(x) / 2

    class HalvedLinear(jm.Linear):
        def __call__(self, x):
            return super().__call__(x) / 2

    class Odd(Plain):
        def declare(self, make):
            super().declare(make)
            self.lm_head = HalvedHead(make, jm.Axis("vocab", 101), embed := jm.Axis("embed", 72))
            self.extra = HalvedLinear(make, [embed], [embed], bias=False)

    encoder, odd = seeded(Halved, jm.BertConfig(**BERT_SIZES)), seeded(Odd, CONFIG)
    with pytest.raises(jm.JaxModelsError, match="Halved overrides its call"):
        jm.fill_mask(encoder, word_tokenizer(), "a [MASK]")
    with pytest.raises(jm.JaxModelsError, match="Halved overrides its call"):
        jm.TrainState.create(encoder, optax.sgd(0.1))
    with pytest.raises(jm.JaxModelsError, match="HalvedHead overrides attend"):
        jm.serialized_cross_entropy(odd.head, np.zeros((1, 72)), [1])
    with pytest.raises(jm.JaxModelsError, match="extra is a HalvedLinear"):
        jm.add_lora(odd, targets=["extra"])


def test_registering_names_what_is_wrong_and_may_be_repeated(tmp_path):
    with pytest.raises(jm.JaxModelsError, match="Expected a model class"):
        jm.register(CONFIG)
    with pytest.raises(jm.JaxModelsError, match="Plain needs a config_class"):
        jm.register(Plain)
    with pytest.raises(jm.JaxModelsError, match="LlamaForCausalLM is built in"):
        jm.register(Capped, architecture="LlamaForCausalLM")
    jm.register(Logging, architecture="Capped")
    jm.save(jm.load(tiny(), architecture=jm.register(Capped)), tmp_path / "base")
    model = jm.load(tmp_path / "base")
    assert type(model) is Capped
    jm.save_lora(jm.add_lora(model), tmp_path / "adapter", base_model=tmp_path / "base")
    assert type(jm.load(tmp_path / "adapter")) is Capped
    assert type(jm.load(tiny())) is jm.LlamaForCausalLM


def test_fused_tensors_load_and_save_as_phi_3_stores_them(tmp_path):
    class Phi3(jm.LlamaForCausalLM):
        checkpoint_names = jm.CheckpointNames(
            fused={
                "qkv_proj": ("q_proj", "k_proj", "v_proj"),
                "gate_up_proj": ("gate_proj", "up_proj"),
            }
        )

    reference = randomized(
        transformers.Phi3ForCausalLM(
            transformers.Phi3Config(**SIZES, pad_token_id=None, rms_norm_eps=1e-6)
        )
    )
    model = jm.load(reference, architecture=Phi3, config=CONFIG, mesh=mesh(8))
    assert_close(model(IDS).logits, run(reference, IDS).logits)
    weights = {name: torch.tensor(x) for name, x in model.state_dict().items()}
    torch.testing.assert_close(weights, dict(reference.state_dict()), rtol=0, atol=0)
    with pytest.raises(jm.JaxModelsError, match=r"rules=jm.Rules\(heads=None\)"):
        jm.add_lora(model)


@pytest.mark.parametrize("options", [{}, {"scan_layers": True, "mesh": 8}])
def test_interleaved_transposed_and_stacked_tensors_go_both_ways(options, tmp_path):
    class Rearranged(Plain):
        checkpoint_names = jm.CheckpointNames(
            interleaved={
                "qkv": ("q_proj", "k_proj", "v_proj"),
                "gate_up": ("gate_proj", "up_proj"),
            },
            transposed=("qkv", "down_proj"),
            stacked=("layers",),
        )

    plain = {name: x.numpy() for name, x in tiny().state_dict().items()}

    def stack(name):
        return np.stack([plain.pop(f"model.layers.{i}.{name}.weight") for i in range(2)])

    heads = [stack(f"self_attn.{n}_proj").reshape(2, 3, -1, 72) for n in "qkv"]
    stored = {
        "self_attn.qkv": np.concatenate(heads, axis=2).reshape(2, -1, 72).swapaxes(1, 2),
        "mlp.gate_up": np.stack([stack("mlp.gate_proj"), stack("mlp.up_proj")], 2).reshape(
            2, -1, 72
        ),
        "mlp.down_proj": stack("mlp.down_proj").swapaxes(1, 2),
    }
    stored |= {
        n: stack(n) for n in ("self_attn.o_proj", "input_layernorm", "post_attention_layernorm")
    }
    stored = plain | {
        f"model.layers.{n}.weight": np.ascontiguousarray(x) for n, x in stored.items()
    }
    tiny().config.save_pretrained(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")

    options = options | {"mesh": mesh(options.get("mesh", 2))}
    model = jm.load(tmp_path, architecture=Rearranged, config=CONFIG, **options)
    assert_close(model(IDS).logits, run(tiny(), IDS).logits)
    jm.save(model, tmp_path / "again")
    np.testing.assert_equal(load_file(tmp_path / "again" / "model.safetensors"), stored)

    save_file(
        stored | {"model.layers.mlp.gate_up.weight": np.zeros((2, 50, 72), "f")},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(
        jm.JaxModelsError, match=r"gate_up.weight has shape .* implies \(2, 100, 72\)"
    ):
        jm.load(tmp_path, architecture=Rearranged, config=CONFIG)


class Gated(Plain):
    def declare(self, make):
        super().declare(make)
        embed = jm.Axis("embed", 72)
        self.gate = jm.Linear(make.auxiliary(), [embed], [jm.Axis("label", 2)], bias=False)
        self.recurrence = jm.Linear(make, [embed], [jm.Axis("state", 7)], bias=False)


def test_a_custom_axis_follows_the_rule_that_it_is_like_unless_it_has_its_own():
    jm.Axis.define("state", like="mlp")
    for rules, share in [(None, 4), (jm.Rules(custom={"state": None}), 7)]:
        model = Gated(CONFIG, rngs=None, mesh=mesh(2), rules=rules)
        weight = model.recurrence.weight.get_value()
        assert weight.sharding.shard_shape(weight.shape) == (share, 72)
    with pytest.raises(jm.JaxModelsError, match="did you mean 'state'"):
        jm.Rules(custom={"stat": "tp"})
    with pytest.raises(jm.JaxModelsError, match="did you mean 'state'"):
        jm.Axis("stat", 7)
    for name in ("state", "heads"):
        with pytest.raises(jm.JaxModelsError, match="already has a meaning"):
            jm.Axis.define(name)


def test_lora_passes_over_auxiliary_layers_and_those_outside_the_blocks():
    class GatedBlocks(Gated):
        def declare(self, make):
            super().declare(make)
            axes = [jm.Axis("embed", 72)], [jm.Axis("state", 7)]
            for block in self.model.layers:
                block.switch = jm.Linear(make.auxiliary(), *axes, bias=False)
                block.memory = jm.Linear(make, *axes, bias=False)

    jm.Axis.define("state", like="mlp")
    trainable, _ = jm.split_trainable(jm.add_lora(GatedBlocks(CONFIG, rngs=None)))
    assert [name for name in trainable if "self_attn" not in name and "mlp" not in name] == [
        f"model.layers.{layer}.memory.lora_{half}"
        for layer in range(CONFIG.num_hidden_layers)
        for half in "AB"
    ]


def test_finetune_checks_its_rows_before_it_calls_for_weights(tmp_path):
    calls = []

    def load(abstract):
        calls.append(abstract)
        return jm.add_lora(jm.load(build(vocab_size=259), abstract=abstract))

    with pytest.raises(jm.JaxModelsError, match="Row 1 needs a text"):
        jm.finetune(load, byte_tokenizer(), [{"text": 1}])
    with pytest.raises(jm.JaxModelsError, match="needs an output, and train="):
        jm.finetune(load, byte_tokenizer(), [{"text": "a"}], merge=True)
    assert calls == [True, True]
