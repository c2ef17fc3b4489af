"""Context and sequence parallelism against transformers."""

import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.kernels.attention.context_parallel import halves_of
from jaxmodels.planning import programs
from tests.common import SIZES, assert_close, byte_tokenizer, mesh, seeded_llama, token_ids
from tests.marks import exhaustive
from tests.references import greedy, run, tiny

SEQUENCE_PARALLEL = jm.Rules(residual="tp")


@pytest.mark.parametrize("devices", [2, 3, 8])
def test_every_device_has_the_same_causal_work(devices):
    pieces = np.array([halves_of(device, devices) for device in range(devices)])
    assert sorted(pieces.flat) == list(range(2 * devices))
    assert set((pieces + 1).sum(axis=1)) == {2 * devices + 1}  # a piece sees those up to itself


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"cp": 3, "tp": 2}, {"rules": SEQUENCE_PARALLEL}),
        exhaustive({"cp": 2, "fsdp": 2}, {"scan_layers": True}),
        exhaustive({"cp": 2, "tp": 4}, {"rules": SEQUENCE_PARALLEL, "serialize": 2}),
    ],
)
def test_it_prefills_and_scores_with_a_window(sizes, options):
    reference = tiny("mistral", vocab_size=259, sliding_window=7)
    model = jm.load(reference, mesh=mesh(**sizes), **options)
    prompts = [token_ids(n, seed=n).tolist() for n in (300, 5)]  # the first takes several chunks
    results = jm.Generator(model).generate(prompts, max_new_tokens=4, prompt_lookup_num_tokens=2)
    assert [result.token_ids for result in results] == [greedy(reference, p, 4) for p in prompts]

    (score,) = jm.score(model, tokenizer := byte_tokenizer(), "A dozen bytes")
    ids = tokenizer.encode("A dozen bytes")
    expected = run(reference, [ids]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert_close(score.token_logprobs, expected)


@pytest.mark.slow
def test_a_mask_of_the_callers_own_is_followed():
    ids, visible = token_ids(2, 7), np.random.default_rng(0).random((2, 1, 7, 7)) > 0.5
    mask = np.where(visible | np.eye(7, dtype=bool), 0, -1e9).astype(np.float32)
    model = jm.load(tiny(), mesh=mesh(2, cp=2), rules=SEQUENCE_PARALLEL)
    assert_close(model(ids, mask).logits, run(tiny(), ids, attention_mask=mask).logits)


def test_the_residual_stream_holds_only_its_share():
    model = jm.reshard(seeded_llama(), mesh(3, cp=2), rules=SEQUENCE_PARALLEL)
    states = model.model(token_ids(1, 24), output_hidden_states=True).hidden_states
    assert {state.addressable_shards[0].data.shape for state in states} == {(1, 4, 72)}


@pytest.mark.slow
def test_activations_fall_with_the_number_of_devices():
    def temporary(cp):
        config = jm.LlamaConfig(**SIZES).with_layers(1)
        model = jm.LlamaForCausalLM(config, rngs=None, mesh=mesh(cp=cp))
        step = programs.train_step(model, 1, 16384)
        return step.function.lower(*step.args).compile().memory_analysis().temp_size_in_bytes

    assert temporary(4) < temporary(1) / 2
