"""The reference check passes on sound models, and each planted fault makes it fail."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.analysis.verifying.reference import run_reference
from jaxmodels.analysis.verifying.verify import check_request
from jaxmodels.cli import main
from jaxmodels.engine import programs
from jaxmodels.layers.causal_convolution import CausalConvolution
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.models.mistral import MistralConfig, MistralForCausalLM
from tests.common import EVEN, SIZES, assert_close, mesh
from tests.magma_reference import build_gptj
from tests.marks import exhaustive
from tests.references import build, build_bert, run, tiny

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}  # whose cached keys change past the first length
SHORT = list(range(3, 15))


def failures(result):
    return [name for name, check in result.checks.items() if not check.passed]


@pytest.fixture
def _trace_anew():
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (build_gptj, {"mesh": (2, 2), "dtype": "bfloat16", "scan_layers": True}),
        (lambda: build_bert("BertForPreTraining"), {"mesh": (2, 1, 2)}),
        exhaustive(tiny, {"mesh": (2, 2), "rules": jm.Rules(embed="dp")}),
        exhaustive(tiny, {"mesh": (1, 1, 5)}),
        exhaustive(lambda: build_bert("BertForQuestionAnswering"), {"mesh": (4, 1)}),
    ],
)
def test_a_sound_model_passes(build, options):
    reference = build()
    model = jm.load(reference, **options | {"mesh": mesh(*options["mesh"])})
    result = jm.verify(model, reference, SHORT, max_new_tokens=3)
    assert result, result


@pytest.mark.slow
def test_the_command_names_the_layer_with_a_planted_fault_and_exits_1(folder, capsys, monkeypatch):
    def load_with_a_fault(*args, load=jm.load, **options):
        model = load(*args, **options)
        if not model.is_abstract:
            model.model.layers[1].mlp.down_proj.weight[...] *= 1.01
        return model

    command = ["verify", str(folder), "--tp=2", "--max-new-tokens=2"]
    main([*command, "--json"])
    sound = json.loads(capsys.readouterr().out)
    assert list(sound["errors"]) == ["embeddings", "layers.0", "layers.1", "logits"]
    assert [check["passed"] for check in sound["checks"].values()] == [True] * 4
    assert sound["longest_edge"] < sound["length"] <= 510

    monkeypatch.setattr(jm, "load", load_with_a_fault)
    with pytest.raises(SystemExit, match="1"):
        main(command)
    assert "layers.1 is the first over" in capsys.readouterr().out


@pytest.mark.slow
def test_one_device_with_another_last_bit_is_caught():
    model = jm.load(tiny(), mesh=mesh(2))
    norm = model.model.norm.weight
    first, second = (shard.data for shard in norm[...].addressable_shards)
    replicas = [first, second * np.float32(1 + 2**-22)]
    norm.set_value(jax.make_array_from_single_device_arrays(norm.shape, norm.sharding, replicas))
    result = jm.verify(model, tiny(), max_new_tokens=2)  # with the programs of the test above
    assert failures(result) == ["replicas"]
    assert result.checks["replicas"].detail.endswith("layers.1")


@pytest.mark.slow
def test_a_window_that_is_one_too_wide_shows_only_past_it_and_so_by_default():
    reference = tiny("mistral", head=False, num_hidden_layers=1, sliding_window=300)
    config = replace(jm.load(reference, abstract=True).config, sliding_window=301)
    model = jm.load(reference, config=config)
    assert jm.verify(model, reference).first_divergence == "layers.0"
    too_short = jm.verify(model, reference, SHORT)
    assert too_short.passed
    assert "on 12 tokens" in str(too_short)
    assert "A text of over 301 tokens would cross" in str(too_short)


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"max_position_embeddings": 100}, 100 - 16),
        ({"max_position_embeddings": 32768}, 2048 + 101),  # an accelerator's chunk
        ({"max_position_embeddings": 32768, "sliding_window": 4096}, 4096 + 101),
        ({"max_position_embeddings": 32768, "sliding_window": 16384}, 2048 + 101),  # too slow
        ({"max_position_embeddings": 100, "rope_parameters": DYNAMIC}, 100 - 16),
    ],
)
def test_the_default_text_is_as_long_as_its_edges_need_and_its_positions_allow(options, length):
    config = MistralConfig(**SIZES | {"sliding_window": None} | options, pad_token_id=7)
    ids = check_request(MistralForCausalLM(config, rngs=None), None, 16, None)
    assert len(ids) == length
    assert 7 not in ids


@pytest.mark.slow
@pytest.mark.usefixtures("_trace_anew")
def test_a_recurrent_state_that_is_only_a_little_stale_in_the_engine_is_caught(monkeypatch):
    """A plain call never reads that state, and the best tokens stay the same."""
    convolve = CausalConvolution._convolve
    monkeypatch.setattr(
        CausalConvolution,
        "_convolve",
        lambda self, state, *rest: convolve(self, state * 0.99, *rest),
    )
    reference = tiny("lfm2", full_attn_idxs=(1,), block_multiple_of=8)
    result = jm.verify(jm.load(reference), reference, SHORT, max_new_tokens=3)
    assert failures(result) == ["greedy text"]
    assert "log-probability" in result.checks["greedy text"].detail


def test_the_reference_is_read_at_its_blocks_whatever_its_hidden_states_hold():
    reference = tiny("mamba", head=False, hidden_size=8, state_size=2)
    first, second, _ = run_reference(reference, SHORT).hidden_states
    assert_close(first, reference.embeddings.weight[SHORT], atol=0)
    assert_close(second, run(reference, [SHORT], output_hidden_states=True).hidden_states[0][0])


@pytest.mark.slow
@pytest.mark.usefixtures("_trace_anew")
def test_a_needless_gather_and_a_wrong_choice_of_token_are_caught(monkeypatch):
    model, normalize = jm.load(tiny(**EVEN, num_key_value_heads=2), mesh=mesh(2)), RMSNorm.__call__

    def scatter_and_gather(self, x):
        split = model.layout.constrain(x, None, None, "mlp")
        return model.layout.constrain(normalize(self, split), "batch")

    monkeypatch.setattr(RMSNorm, "__call__", scatter_and_gather)
    monkeypatch.setattr(programs, "argmax", lambda logits, head: logits.argmin(axis=1))
    result = jm.verify(model, tiny(**EVEN, num_key_value_heads=2), SHORT, max_new_tokens=2)
    assert failures(result) == ["collectives", "greedy text"]
    assert not result


@pytest.mark.slow
def test_a_class_of_the_users_own_loads_and_is_checked(folder):
    class Mine(jm.CausalLM):
        def declare(self, make):
            self.model = self.nested(jm.LlamaModel, make, self.config)
            axes = jm.Axis("vocab", 101), jm.Axis("embed", 72)
            self.lm_head = jm.Embedding(make, *axes)

    with pytest.raises(jm.JaxModelsError, match="pass config="):
        jm.load(folder, architecture=Mine)
    model = jm.load(folder, architecture=Mine, config=jm.LlamaConfig(**SIZES), mesh=mesh(2))
    assert jm.verify(model, tiny(), SHORT, max_new_tokens=2)
    with pytest.raises(jm.JaxModelsError, match="Open the reference"):
        jm.verify(model, folder)


@pytest.mark.slow
def test_a_quantized_model_is_held_to_its_weights_and_then_to_the_usual_tolerance():
    model = jm.load(tiny(), quantize="int8")
    result = jm.verify(model, tiny(), SHORT, max_new_tokens=2)
    assert result.passed, result
    assert result.tolerance == 2e-4

    other = build()
    other.model.layers[1].mlp.up_proj.weight.data *= 1.2
    result = jm.verify(model, other, SHORT, max_new_tokens=2)
    assert failures(result) == ["weights"]
    assert result.checks["weights"].detail.startswith("model.layers.1.mlp.up_proj.weight is off")


def test_mistakes_are_named():
    model = jm.load(tiny())
    for mistake, message in [
        (lambda: jm.verify(jm.add_lora(model), tiny()), "Merge it"),
        (lambda: jm.verify(model, model), "transformers model"),
        (lambda: jm.verify(model, tiny(num_hidden_layers=1), SHORT), "other sizes"),
        (lambda: jm.verify(model, tiny(head=False), SHORT), "another head"),
        (lambda: jm.verify(model, build().half()), r"float\(\)"),
        (lambda: jm.verify(model, tiny(), [1] * 500), "room for 496"),
        (lambda: jm.verify(model, tiny(), tolerance=-1), "at least 0"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            mistake()
