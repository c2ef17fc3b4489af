"""What the accelerators' compilers make of our programs. scripts/test-targets runs these.

A compiler gives memory and collectives, but no values and no times.
"""

import re
from itertools import pairwise

import pytest

import jaxmodels as jm
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.registry import registered_classes
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.models.mixtral import MixtralConfig, MixtralForCausalLM
from jaxmodels.models.modernbert import ModernBertConfig, ModernBertForMaskedLM
from jaxmodels.planning import programs
from jaxmodels.planning.topologies import absent_devices, has_compiler
from tests.marks import exhaustive

SHALLOW = {"num_hidden_layers": 2, "max_position_embeddings": 32768}
WIDTH, INNER, VOCAB = 4096, 14336, 128256
LLAMA_3_8B = jm.LlamaConfig(
    intermediate_size=INNER, num_key_value_heads=8, vocab_size=VOCAB, **SHALLOW
)
BLOCK = WIDTH * (6144 + WIDTH + 3 * INNER)  # the weights in its matrices
SUMS = 1 + 2 * 2  # the lookup's, and two in each block


@pytest.fixture(params=["h100x8", "v5e-8", "v5p-16", "v6e-8"])
def devices(request):
    if not has_compiler(request.param):
        pytest.skip("its compiler isn't installed")
    return absent_devices(request.param)


def placed(devices, cls, config, quantize=None, scan_layers=False, rules=None, **sizes):
    mesh = jm.make_mesh(**sizes, devices=devices)
    model = cls(config, rngs=None, mesh=mesh, rules=rules, dtype="bfloat16")
    return WeightStorage(quantize, scan_layers=scan_layers).of(model)


def llama(devices, layers=2, **options):
    return placed(devices, jm.LlamaForCausalLM, LLAMA_3_8B.with_layers(layers), **options)


def gemma(devices, **options):
    """It has windows, and a soft cap, which rules cuDNN out."""
    return placed(devices, jm.Gemma2ForCausalLM, jm.Gemma2Config(**SHALLOW), **options)


def modernbert(devices, **options):
    """An encoder, whose second layer has a two-sided window."""
    return placed(devices, ModernBertForMaskedLM, ModernBertConfig(**SHALLOW), **options)


def analyze(program):
    return jm.analyze(program.function, *program.args)


def packed_train_step(model, rows, length):
    function, (state, frozen, batch, *rest) = programs.train_step(model, rows, length)
    batch = batch | {"position_ids": batch["input_ids"]}
    return programs.Program(function, (state, frozen, batch, *rest))


def sent(report, kind):
    return sum(each.bytes * each.count for each in report.collectives if each.kind == kind)


@pytest.mark.parametrize(
    ("model", "program"),
    [
        exhaustive(llama, programs.prefill),
        exhaustive(llama, programs.train_step),
        (llama, packed_train_step),
        (gemma, programs.prefill),
        exhaustive(gemma, programs.train_step),
        (modernbert, programs.forward_pass),
        exhaustive(modernbert, programs.train_step),
    ],
)
def test_memory_grows_in_step_with_the_length(devices, model, program):
    steps = (program(model(devices, tp=4), 1, length) for length in (8192, 32768))
    sizes = [analyze(each).memory.temporary for each in steps]
    assert all(longer <= 4.5 * shorter for shorter, longer in pairwise(sizes)), sizes


def test_prefill_has_only_the_all_reduces_of_tensor_parallelism(devices):
    report = analyze(programs.prefill(llama(devices, tp=8), 1, 2048))
    report.assert_no_gathered_weights()
    assert sent(report, "all-reduce") == SUMS * 2048 * WIDTH * 2
    assert sum(each.bytes for each in report.collectives if each.kind != "all-reduce") <= 8 * 8


@pytest.mark.parametrize(("rows", "tp", "dp"), [exhaustive(1, 8, 1), (8, 4, 2)])
def test_a_decode_step_sends_one_token_for_each_row_and_no_weight(devices, rows, tp, dp):
    report = analyze(programs.decode_step(llama(devices, tp=tp, dp=dp), rows, 2048))
    report.assert_no_gathered_weights()
    sums = [each.bytes for each in report.collectives if each.kind == "all-reduce"]
    assert sums == [rows // dp * WIDTH * 2] * SUMS
    assert sum(c.bytes for c in report.collectives if c.kind != "all-reduce") <= rows // dp * tp * 8


@pytest.mark.parametrize("scan_layers", [False, True])
def test_a_decode_step_needs_no_more_memory_in_a_longer_cache(devices, scan_layers):
    """Scores for the whole capacity would take more, and so would a copy of any layer's cache."""
    model = llama(devices, scan_layers=scan_layers)
    short, long = (analyze(programs.decode_step(model, 8, n)).memory for n in (16384, 32768))
    assert long.temporary <= short.temporary + 2**20


@pytest.mark.parametrize("int8", [False, True])
def test_an_engines_decode_step_reads_its_pages_in_place(devices, int8):
    program = programs.engine_step(llama(devices, tp=4, dp=2), (8, 1), 8, 32768, int8=int8)
    lowered, report = program.function.lower(*program.args).as_text(), analyze(program)
    if devices[0].platform == "gpu":
        assert "@split_decode_attention" in lowered
    else:
        assert ("tpu_custom_call" in lowered) != int8
    assert report.memory.temporary < 8 * 32768 * 2 * 128 / 4  # of one layer's keys, in 8 bits
    assert [each.bytes for each in report.collectives] == [8 * WIDTH * 2] * SUMS


@pytest.mark.parametrize(
    ("model", "options", "shape"),
    [
        (gemma, {"tp": 2, "scan_layers": True}, (8, 1)),
        exhaustive(gemma, {"tp": 2, "scan_layers": True}, (16, 128)),
        exhaustive(gemma, {"tp": 2, "scan_layers": True}, (1, 2048)),
        exhaustive(llama, {"tp": 2, "pp": 2}, (8, 1)),
        (llama, {"tp": 2, "pp": 2}, (16, 128)),
        exhaustive(llama, {"tp": 2, "pp": 2}, (1, 2048)),
    ],
)
def test_no_other_step_of_an_engine_copies_its_pool(devices, model, options, shape):
    length = 2 * max(shape[1], 512)  # a longer one has more sizes of work to compile
    steps = (programs.engine_step(model(devices, **options), shape, n, length) for n in (16, 64))
    small, large = (analyze(each).memory.temporary for each in steps)
    assert large <= small + 2**20


def test_training_takes_an_odd_length_and_sends_only_sixteen_bit_activations(devices):
    report = analyze(programs.train_step(llama(devices, tp=8), 1, 1001))
    assert {each.kind for each in report.collectives} == {"all-reduce"}
    assert max(each.bytes for each in report.collectives) == 1001 * WIDTH * 2
    assert sent(report, "all-reduce") <= (2 * SUMS + 0.1) * 1001 * WIDTH * 2


def test_adamw_holds_its_state_once(devices):
    """Four bytes each for a weight, its gradient and two moments."""
    report = analyze(programs.train_step(model := llama(devices, tp=2), 1, 128))
    report.assert_memory(max_bytes=16 * model.num_parameters() // 2)


@pytest.mark.parametrize(("fsdp", "rematerialize"), [exhaustive(8, False), (6, True)])
def test_fsdp_gathers_each_weight_twice_and_scatters_its_gradient(devices, fsdp, rematerialize):
    model = llama(devices, fsdp=fsdp)
    report = analyze(programs.train_step(model, fsdp, 128, rematerialize=rematerialize))
    matrices = 2 * (2 * BLOCK + VOCAB * WIDTH)  # in bytes. A lookup moves no weight
    assert sent(report, "all-gather") == pytest.approx(2 * matrices, rel=0.01)
    assert sent(report, "reduce-scatter") == pytest.approx(matrices / fsdp, rel=0.01)
    assert sent(report, "all-reduce") < 2**20  # the norms' gradients
    assert max(each.bytes for each in report.collectives) < 1.01 * 2 * 2 * INNER * WIDTH
    # There is no room for a whole embedding matrix or its gradient, even in 16 bits.
    state = 16 * model.num_parameters() // fsdp
    report.assert_memory(max_bytes=state + 2 * VOCAB * WIDTH)


def test_fsdp_gathers_a_block_at_a_time(devices):
    """So a deeper model adds its share of the gradients, and no whole weights."""
    models = (llama(devices, layers, fsdp=8) for layers in (2, 5))
    shallow, deep = (analyze(programs.train_step(each, 8, 128)).memory for each in models)
    assert deep.temporary - shallow.temporary < 3 * BLOCK * 4 / 8 + BLOCK


def mixtral(devices, **options):
    return placed(devices, MixtralForCausalLM, MixtralConfig(num_hidden_layers=2), **options)


def steps_that_wait_for_the_host(program, folder):
    """A GPU's branches outside a CUDA graph, and its loops of a length that XLA doesn't know."""
    compiled = program.function.lower(*program.args).compile({"xla_dump_to": str(folder)})
    (thunks,) = folder.glob("*forward.thunk_sequence_after_thunk_passes.txt")
    branches = re.findall(r"^\d+: kConditional", thunks.read_text(), re.MULTILINE)
    loops = [line for line in compiled.as_text().splitlines() if " while(" in line]
    assert "kCommandBuffer" in thunks.read_text()
    return branches + [loop for loop in loops if "known_trip_count" not in loop]


@pytest.mark.parametrize(
    ("model", "options", "rows"),
    [
        (llama, {"tp": 2}, 8),
        exhaustive(llama, {"quantize": "int4"}, 1),
        exhaustive(llama, {"quantize": "int4", "scan_layers": True}, 8),
        exhaustive(gemma, {"quantize": "int8"}, 8),
        exhaustive(mixtral, {"tp": 2}, 1),
        (mixtral, {"ep": 2}, 16),
        (mixtral, {"quantize": "int8"}, 2),
    ],
)
def test_a_gpus_decode_step_never_waits_for_the_host(devices, model, options, rows, tmp_path):
    if devices[0].platform != "gpu":
        pytest.skip("a TPU runs its own loops")
    program = programs.engine_step(model(devices, **options), (rows, 1), rows, 2048)
    assert steps_that_wait_for_the_host(program, tmp_path) == []


@pytest.mark.parametrize("shape", [(16, 1), exhaustive((1, 2048))], ids=["decode", "prefill"])
def test_experts_take_a_grouped_kernel_that_copies_no_weight(devices, shape):
    if devices[0].platform != "gpu":
        pytest.skip("a TPU's is XLA's own")
    program = programs.engine_step(mixtral(devices, tp=2), shape, 16, 4096)
    compiled = program.function.lower(*program.args).compile()
    calls = [line for line in compiled.as_text().splitlines() if "custom-call(" in line]
    assert sum("mosaic_gpu" in call for call in calls) == 2 * 2  # for two products in each layer
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * INNER // 2 * WIDTH * 2


STREAM = 8 * 2048 * WIDTH * 2  # the bytes of a batch's hidden states
SEQUENCE_PARALLEL = {"tp": 4, "rules": jm.Rules(residual="tp")}


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (mixtral, {"ep": 4}, {"all-gather": 2, "reduce-scatter": 2 / 4}),
        (llama, {"cp": 4}, {"all-gather": 2 * 2 / 4, "collective-permute": 2 / 4}),
        (llama, SEQUENCE_PARALLEL, {"all-gather": 4, "reduce-scatter": SUMS / 4}),
        (llama, {"pp": 2}, {"all-reduce": 1, "collective-permute": 9 / 8}),
    ],
    ids=["ep", "cp", "sequence parallel", "pp"],
)
def test_an_axis_sends_only_its_own_collectives(devices, model, options, expected):
    report = analyze(programs.forward_pass(model(devices, **options).model, 8, 2048))
    found = {each.kind: sent(report, each.kind) / STREAM for each in report.collectives}
    assert found == pytest.approx(expected, rel=0.01)


def test_cp_of_four_cuts_the_activations_to_a_third(devices):
    """Those of the blocks, by LoRA, so that the weights' gradients don't count."""
    models = (jm.add_lora(llama(devices, 4, cp=cp)) for cp in (1, 4))
    whole, split = (analyze(programs.train_step(m, 1, 32768, train="lora")).memory for m in models)
    assert split.temporary <= whole.temporary / 3


def test_frozen_experts_get_no_gradient(devices):
    step = programs.train_step(jm.add_lora(mixtral(devices, ep=2)), 2, 128, train="lora")
    assert analyze(step).memory.temporary < 4 * 2 * INNER * WIDTH * 2  # one layer's gate and up


@pytest.mark.parametrize("quantize", [exhaustive("int8"), "int4"])
@pytest.mark.parametrize(
    "program",
    [
        lambda model: programs.decode_step(model, 1, 256),
        lambda model: programs.decode_step(model, 16, 256),
        lambda model: programs.prefill(model, 1, 256),
        lambda model: programs.train_step(jm.add_lora(model), 1, 128, train="lora"),
    ],
    ids=["decode", "decode 16 rows", "prefill", "lora"],
)
def test_no_quantized_weight_is_written_out_whole(devices, program, quantize):
    down_projection = 2 * INNER * WIDTH
    assert analyze(program(llama(devices, 1, quantize=quantize))).memory.temporary < down_projection


def test_a_prefill_needs_no_more_memory_for_more_layers(devices):
    """Quantized products, blockwise attention and rings each have a buffer that could pile up."""
    configs = (jm.Gemma2Config(num_hidden_layers=n) for n in (2, 6))
    models = (placed(devices, jm.Gemma2ForCausalLM, each, quantize="int4") for each in configs)
    shallow, deep = (analyze(programs.chunked_prefill(m, 2, 8192)).memory for m in models)
    assert deep.temporary < 1.25 * shallow.temporary


@pytest.mark.parametrize(
    "cls",
    [cls for cls in registered_classes() if cls.task and not issubclass(cls, EncoderDecoder)],
    ids=lambda c: c.__name__,
)
def test_every_family_compiles(devices, cls):
    model = placed(devices, cls, cls.config_class().with_layers(1), tp=3, dp=2)
    jm.analyze(model, programs.token_ids(model, 2, 129)).assert_no_gathered_weights()
    if isinstance(model, jm.CausalLM):
        analyze(programs.decode_step(model, 2, 64)).assert_no_gathered_weights()


@pytest.mark.parametrize("cls", [jm.T5ForConditionalGeneration, jm.WhisperForConditionalGeneration])
def test_an_encoder_decoders_programs_compile(devices, cls):
    config = cls.config_class(encoder_layers=1, num_hidden_layers=1)
    model = placed(devices, cls, config, tp=2, dp=2)
    for program in (
        programs.chunked_prefill(model, 4, 256),
        programs.engine_step(model, (4, 1), 4, 256),
        programs.train_step(model, 4, 256),
    ):
        analyze(program).assert_no_gathered_weights()
