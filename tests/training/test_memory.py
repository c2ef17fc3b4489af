"""What a step holds at its peak by XLA's plan, against sizes worked out by hand."""

import jax
import pytest

import jaxmodels as jm
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.planning import programs

pytestmark = pytest.mark.wheel
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "vocab_size": 64}
LAYER = 4 * (4 * 256 * 256 + 3 * 256 * 1024)  # its weights in float32


def temporary(layers, batch_size=1, sequence_length=8, quantize=None, train="all", **options):
    model = jm.LlamaForCausalLM(jm.LlamaConfig(**SIZES, num_hidden_layers=layers), rngs=None)
    model = WeightStorage(quantize).of(model)
    model = jm.add_lora(model) if train == "lora" else model
    step = programs.train_step(model, batch_size, sequence_length, train=train, **options)
    return jm.analyze(step.function, *step.args).memory.temporary


@pytest.mark.slow
def test_an_update_holds_the_gradients_and_no_second_state():
    assert temporary(4) < 1.3 * 4 * LAYER


@pytest.mark.slow
def test_lora_keeps_no_decoded_weights_for_the_backward_pass():
    assert temporary(4, train="lora", quantize="int4") < 2 * LAYER


@pytest.mark.slow
def test_each_rematerialized_block_adds_only_its_input():
    options = {"train": "lora", "rematerialize": True, "batch_size": 8, "sequence_length": 256}
    added = (temporary(4, **options) - temporary(2, **options)) / 2
    assert added < 1.5 * 8 * 256 * 256 * 4


def test_an_accelerator_rematerializes_behind_barriers_and_without_branches():
    tpu = jax.sharding.AbstractDevice(device_kind="TPU v5e", num_cores=1, platform="tpu")
    absent = jax.sharding.AbstractMesh((2,), ("tp",), abstract_device=tpu)
    model = jm.LlamaModel(jm.LlamaConfig(**SIZES, num_hidden_layers=2), rngs=None, mesh=absent)
    model.layers.rematerialize = True
    traced = jax.jit(jax.grad(lambda m: m([[1, 2]]).last_hidden_state.sum())).trace(model)
    text = traced.lower(lowering_platforms=("tpu",)).compiler_ir("hlo").as_hlo_text()
    assert "opt-barrier" in text
    assert "pred[] opt-barrier" not in text
