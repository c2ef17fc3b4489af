"""What XLA's GPU compiler makes of our programs. scripts/test-targets runs these."""

from importlib.util import find_spec
from itertools import pairwise

import pytest

import jaxmodels as jm
from jaxmodels.models.registry import registered_classes
from tests.targets.programs import decode_step, on_h100s, prefill, token_ids, train_step

pytestmark = pytest.mark.skipif(not find_spec("jax_cuda13_plugin"), reason="needs the GPU compiler")
SHALLOW = {"num_hidden_layers": 2, "max_position_embeddings": 32768}
LLAMA_3_8B = jm.LlamaConfig(
    intermediate_size=14336, num_key_value_heads=8, vocab_size=128256, **SHALLOW
)
SUMS = 1 + 2 * 2  # the lookup's, and two in each block


def llama(**mesh):
    return on_h100s(jm.LlamaForCausalLM, LLAMA_3_8B, **mesh)


def gemma(**mesh):
    """Its soft cap rules cuDNN out."""
    return on_h100s(jm.Gemma2ForCausalLM, jm.Gemma2Config(**SHALLOW), **mesh)


@pytest.mark.parametrize("program", [prefill, train_step])
@pytest.mark.parametrize("model", [llama, gemma])
def test_memory_grows_in_step_with_the_length(model, program):
    sizes = [program(model(tp=4), 1, length).memory.temporary for length in (2048, 8192, 32768)]
    assert all(longer <= 4.5 * shorter for shorter, longer in pairwise(sizes)), sizes


@pytest.mark.parametrize(("rows", "tp", "dp"), [(1, 8, 1), (8, 4, 2)])
def test_a_decode_step_sends_one_token_for_each_row_and_no_weight(rows, tp, dp):
    report = decode_step(llama(tp=tp, dp=dp), rows, 2048)
    report.assert_no_gathered_weights()
    assert [c.bytes for c in report.collectives if c.kind == "all-reduce"] == [
        rows // dp * 4096 * 2
    ] * SUMS
    assert sum(c.bytes for c in report.collectives if c.kind != "all-reduce") <= rows // dp * tp * 8


def test_training_takes_an_odd_length_and_sends_only_sixteen_bit_activations():
    report = train_step(llama(tp=8), 1, 1001)
    assert {each.kind for each in report.collectives} == {"all-reduce"}
    assert max(each.bytes for each in report.collectives) == 1001 * 4096 * 2


def test_adamw_holds_its_state_once():
    """Four bytes each for a weight, its gradient and two moments."""
    train_step(model := llama(), 1, 128).assert_memory(max_bytes=16 * model.num_parameters())


@pytest.mark.parametrize(
    "cls", [cls for cls in registered_classes() if cls.task], ids=lambda c: c.__name__
)
def test_every_family_compiles(cls):
    config = cls.config_class().with_layers(1)
    model = on_h100s(cls, config, tp=3, dp=2)
    jm.analyze(model, token_ids(model, 2, 33)).assert_no_gathered_weights()
    if isinstance(model, jm.CausalLM):
        decode_step(model, 2, 64).assert_no_gathered_weights()
