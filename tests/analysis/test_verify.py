"""The reference check passes on sound models, and each planted fault makes it fail."""

import json

import jax
import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.cli import main, runtime
from jaxmodels.engine import choosing
from jaxmodels.layers.norms import RMSNorm
from tests.common import EVEN, SIZES, mesh
from tests.magma_reference import build_gptj
from tests.references import build, build_bert, tiny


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
        (tiny, {"mesh": (2, 2), "rules": jm.Rules(embed="dp")}),
        (tiny, {"mesh": (1, 1, 5)}),
        (lambda: build_bert("BertForQuestionAnswering"), {"mesh": (4, 1)}),
        (lambda: build_bert("BertForPreTraining"), {"mesh": (1, 2)}),
    ],
)
def test_a_sound_model_passes(build, options):
    reference = build()
    model = jm.load(reference, **options | {"mesh": mesh(*options["mesh"])})
    result = jm.verify(model, reference, max_new_tokens=3)
    assert result, result


def test_the_command_names_the_layer_with_a_planted_fault_and_exits_1(folder, capsys, monkeypatch):
    def load_with_a_fault(*args, load=jm.load, **options):
        model = load(*args, **options)
        if not model.is_abstract:
            model.model.layers[1].mlp.down_proj.weight[...] *= 1.01
        return model

    monkeypatch.setattr(runtime, "_keep_compilations", lambda: None)
    main(["verify", str(folder), "--tp=8", "--json"])
    sound = json.loads(capsys.readouterr().out)
    assert list(sound["errors"]) == ["embeddings", "layers.0", "layers.1", "logits"]
    assert [check["passed"] for check in sound["checks"].values()] == [True] * 4

    monkeypatch.setattr(jm, "load", load_with_a_fault)
    with pytest.raises(SystemExit, match="1"):
        main(["verify", str(folder), "--tp=8"])
    assert "layers.1 is the first over" in capsys.readouterr().out


@pytest.mark.slow
def test_one_device_with_another_last_bit_is_caught():
    model = jm.load(tiny(), mesh=mesh(2))
    norm = model.model.norm.weight
    first, second = (shard.data for shard in norm[...].addressable_shards)
    copies = [first, second * np.float32(1 + 2**-22)]
    norm.set_value(jax.make_array_from_single_device_arrays(norm.shape, norm.sharding, copies))
    result = jm.verify(model, tiny(), max_new_tokens=2)
    assert failures(result) == ["replicas"]
    assert result.checks["replicas"].detail.endswith("layers.1")


@pytest.mark.slow
@pytest.mark.usefixtures("_trace_anew")
def test_a_needless_gather_and_a_wrong_choice_of_token_are_caught(monkeypatch):
    model, normalize = jm.load(tiny(**EVEN, num_key_value_heads=2), mesh=mesh(2)), RMSNorm.__call__

    def scatter_and_gather(self, x):
        split = model.layout.constrain(x, None, None, "mlp")
        return model.layout.constrain(normalize(self, split), "batch")

    monkeypatch.setattr(RMSNorm, "__call__", scatter_and_gather)
    monkeypatch.setattr(choosing, "argmax", lambda logits: logits.argmin(axis=1))
    result = jm.verify(model, tiny(**EVEN, num_key_value_heads=2), max_new_tokens=2)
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
    assert jm.verify(model, tiny(), max_new_tokens=2)
    with pytest.raises(jm.JaxModelsError, match="Open the reference"):
        jm.verify(model, folder)


def test_mistakes_are_named():
    model = jm.load(tiny())
    for mistake, message in [
        (lambda: jm.verify(jm.load(tiny(), quantize="int8"), tiny()), "unquantized"),
        (lambda: jm.verify(jm.add_lora(model), tiny()), "Merge it"),
        (lambda: jm.verify(model, model), "transformers model"),
        (lambda: jm.verify(model, tiny(num_hidden_layers=1)), "other sizes"),
        (lambda: jm.verify(model, tiny(head=False)), "another head"),
        (lambda: jm.verify(model, build().half()), r"float\(\)"),
        (lambda: jm.verify(model, tiny(), [1] * 500), "room for 496"),
        (lambda: jm.verify(model, tiny(), tolerance=-1), "at least 0"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            mistake()
