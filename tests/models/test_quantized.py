"""Quantized models, against transformers running the weights that the codes stand for."""

import json
import warnings
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxmodels as jm
from jaxmodels.kernels.native.compiling import usable_instruction_sets
from jaxmodels.quantization.quantize import schemes_of
from jaxmodels.sharding.memory import device_bytes
from tests.common import EVEN, assert_close, byte_tokenizer, mesh, token_ids
from tests.engine.common import answers
from tests.magma_reference import build_gptj
from tests.marks import exhaustive, slow
from tests.references import (
    build,
    build_bert,
    greedy,
    read_by_transformers,
    run,
    tiny,
    with_weights_of,
)
from tests.sharding.test_budget import SUMS, WIDTH, assert_budget

IDS = token_ids(2, 7)
TEXT = "The ferry leaves the north pier at seven."
FAMILIES = {
    "llama": tiny,
    "tied": partial(tiny, tie_word_embeddings=True, attention_bias=True),
    "gptj": build_gptj,
    "bert": lambda: build_bert("BertForMaskedLM"),
}


@pytest.mark.parametrize(
    ("family", "kind", "tp", "dp"),
    [
        slow("llama", "int4", 8, 1),
        slow("tied", "int8", 2, 2),
        slow("gptj", "int4", 1, 1),
        slow("bert", "int8", 4, 1),
        exhaustive("llama", "int8", 1, 1),
        exhaustive("gptj", "int4", 4, 2),
        exhaustive("bert", "int4", 1, 1),
    ],
)
def test_weights_are_rounded_by_half_a_step_and_the_rest_is_exact(family, kind, tp, dp):
    reference = FAMILIES[family]()
    model = jm.load(reference, mesh=mesh(tp, dp), quantize=kind)
    rounded = with_weights_of(model, reference)
    for (name, weight), decoded in zip(
        reference.named_parameters(), rounded.parameters(), strict=True
    ):
        error = (decoded - weight).detach()
        if weight.ndim == 1:
            assert not error.any(), name
        elif kind == "int8":
            assert (error.abs().amax(1) <= weight.abs().amax(1) / 254 * 1.001).all(), name
        else:  # 16 even steps, placed at best, miss a normal distribution by 0.107 deviations
            assert error.std() <= 0.107 * weight.std(), name
    assert_close(model(IDS).logits, run(rounded, IDS).logits)
    if family != "bert":
        (result,) = jm.Generator(model).generate(IDS[0], max_new_tokens=6)
        assert result.token_ids == greedy(rounded, IDS[0], 6)


@pytest.mark.filterwarnings("ignore:Only jaxmodels")
@pytest.mark.parametrize("kind", ["int8", slow("int4"), exhaustive("w4a16")])
def test_no_mesh_changes_a_value_whether_loaded_resharded_or_saved(kind, tmp_path):
    """These cut groups, and inside a byte, and share KV heads, and so part q from k and v."""
    alone = jm.load(tiny(), quantize=kind)
    spread = [jm.load(tiny(), mesh=m, quantize=kind) for m in (mesh(2, fsdp=3), mesh(8))]
    jm.save(spread[0], tmp_path)
    saved = jm.load(tmp_path, mesh=mesh(6), scan_layers=True, quantize=kind)
    for model in (*spread, saved, jm.reshard(saved, mesh(3, fsdp=2))):
        assert schemes_of(model) == schemes_of(alone)
        jax.tree.map(np.testing.assert_array_equal, model.state_dict(), alone.state_dict())


@pytest.mark.parametrize(
    ("family", "kind", "dtype"),
    [
        slow("tied", "w4a16", "float32"),
        slow("llama", "int8", "bfloat16"),
        exhaustive("llama", "int8", "float32"),
        exhaustive("llama", "w4a16", "float16"),
        exhaustive("gptj", "int8", "float32"),
        exhaustive("bert", "int8", "float32"),
    ],
)
def test_transformers_reads_what_is_saved_and_so_do_we(family, kind, dtype, tmp_path):
    sizes = {"hidden_size": 288, "head_dim": 32, "intermediate_size": 96}
    reference = FAMILIES[family](**sizes if family in ("tied", "llama") else {})
    model = jm.load(reference, mesh=mesh(3), quantize=kind, dtype=dtype)
    with warnings.catch_warnings(action="error"):
        jm.save(model, tmp_path)
    again = jm.load(tmp_path, mesh=mesh(3))
    jax.tree.map(np.testing.assert_array_equal, again, model)
    if dtype == "float32":
        theirs = type(reference).from_pretrained(tmp_path)
        with jm.exact_activations():
            assert_close(model(IDS).logits, run(theirs, IDS).logits)


@cache
def wide_enough_to_round(family):
    # Every token takes both experts, or a router's near ties would decide the measure.
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2} if family == "mixtral" else {}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 259}
    reference = build(family, **sizes, **heads, **experts)
    for weight in reference.parameters():  # so that a product is no larger than its inputs
        weight.data *= 0.3 if weight.ndim > 1 else 1
    return reference


needs_byte_products = pytest.mark.skipif(
    usable_instruction_sets()[0] == "portable", reason="this CPU has no byte products"
)


@pytest.mark.slow
@needs_byte_products
def test_exact_activations_reach_scorings_threads_and_get_nothing_from_an_engines_cache():
    reference, prompt = wide_enough_to_round("llama"), byte_tokenizer().encode(TEXT)
    model = jm.load(reference, quantize="int8")
    logits = run(with_weights_of(model, reference), [prompt]).logits[0].log_softmax(-1).numpy()
    engine = jm.Engine(model, cache_tokens=256)

    def errors():
        (score,) = jm.score(model, byte_tokenizer(), TEXT, progress=False)
        (answer,) = answers(engine, [prompt], max_new_tokens=1, logprobs=True)
        of_prompt = np.abs(score.token_logprobs - logits[range(len(prompt) - 1), prompt[1:]]).max()
        return of_prompt, abs(answer.logprobs[0] - logits[-1, answer.token_ids[0]])

    assert min(errors()) > 1e-4
    with jm.exact_activations():
        assert max(errors()) < 1e-4


@needs_byte_products
@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        slow("llama", "int4", {"mesh": (2, 1)}),
        slow("mixtral", "int8", {}),
        exhaustive("llama", "int8", {"scan_layers": True}),
        exhaustive("mixtral", "int4", {"mesh": (2, 2)}),
    ],
)
def test_rounded_activations_stay_near_the_exact_ones_whatever_the_neighbours(
    family, kind, options
):
    reference = wide_enough_to_round(family)
    options = options | {"mesh": mesh(*options["mesh"])} if "mesh" in options else options
    model, ids = jm.load(reference, quantize=kind, **options), token_ids(2, 150)
    expected = run(read_by_transformers(model, reference), ids).logits.numpy()

    logits = np.asarray(model(ids).logits)
    assert 1e-4 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.03
    beside_another = model(np.stack([ids[0], ids[1, ::-1]])).logits
    np.testing.assert_array_equal(beside_another[0], logits[0])
    with jm.exact_activations():
        assert_close(model(ids).logits, expected)


def test_the_first_format_still_opens():
    folder = Path(__file__).parents[1] / "data" / "quantized-format-1"
    for name in ("int4", "w4a16"):
        expected = json.loads((folder / name / "expected.json").read_text())
        logits = jm.load(folder / name)(np.array(expected["input_ids"])).logits
        assert_close(logits, np.array(expected["logits"]))


@pytest.mark.parametrize("kind", [slow("int4"), exhaustive("int8")])
def test_a_mesh_changes_neither_the_codes_nor_the_budget(kind):
    reference = tiny(**EVEN | {"num_key_value_heads": 8, "head_dim": 16, "intermediate_size": 128})
    alone, spread = (jm.load(reference, mesh=m, quantize=kind) for m in (None, mesh(4, 2)))
    jax.tree.map(np.testing.assert_array_equal, alone.state_dict(), spread.state_dict())
    state = jax.jit(jm.prefill)(spread, IDS, spread.new_cache(2, 16))
    assert_budget(jm.decode_step, spread, state, sums=SUMS, floats=WIDTH, gathered=[4, 4])


@pytest.mark.parametrize(("kind", "limit"), [slow("int4", 0.18), exhaustive("int8", 0.30)])
def test_devices_hold_less_and_a_pass_decodes_one_weight_at_a_time(kind, limit):
    sizes = {"hidden_size": 288, "head_dim": 32, "intermediate_size": 768, "num_hidden_layers": 8}
    model = jm.load(tiny(**sizes), mesh=mesh(3), quantize=kind, abstract=True)
    assert 3 * device_bytes(model) <= limit * 4 * model.num_parameters()
    assert 3 * jm.analyze(model, IDS).memory.temporary < 0.2 * 4 * model.num_parameters()


@pytest.mark.parametrize(
    ("kind", "shape"),
    [slow("int4", (2, 1, 2)), exhaustive("int4", (2,)), exhaustive("int8", (1, 1, 5))],
)
def test_lora_trains_on_a_quantized_base_as_on_the_rounded_weights(kind, shape):
    reference = tiny(num_hidden_layers=1)
    model = jm.load(reference, mesh=mesh(*shape), quantize=kind)
    curves, batch = [], {"input_ids": IDS, "labels": IDS}
    for base in (model, jm.load(with_weights_of(model, reference))):
        state, losses = jm.TrainState.create(jm.add_lora(base), optax.adam(3e-3)), []
        for _ in range(5):
            state, metrics = jm.train_step(state, batch)
            losses.append(float(metrics["loss"]))
        curves.append(losses)
    assert_close(*curves)
    assert curves[0][-1] < curves[0][0] - 0.5


@pytest.mark.slow
def test_fsdp_splits_the_codes_and_gathers_them_one_weight_at_a_time():
    sizes = {"hidden_size": 288, "head_dim": 32, "intermediate_size": 768, "num_hidden_layers": 6}
    load = partial(jm.load, tiny(**sizes), quantize="int4", abstract=True)
    model = load(mesh=mesh(fsdp=4))
    whole = device_bytes(load())
    assert device_bytes(model) < 0.27 * whole
    assert jm.analyze(model, token_ids(4, 2)).memory.temporary < whole / 2


def test_mistakes_are_named():
    model = jm.load(tiny(), quantize="int8")
    for mistake, message in [
        (lambda: jm.load(tiny(), quantize="nf4"), "choose from int8, int4"),
        (lambda: jm.load(tiny(), quantize="int8", serialize=2), "Choose one of the two"),
        (lambda: jm.merge_lora(jm.add_lora(model)), "can't be merged"),
        (lambda: jm.TrainState.create(model, optax.adam(1)), "Train LoRA on top"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            mistake()
