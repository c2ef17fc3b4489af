"""The attention layer on each of its kernels, against transformers."""

import jax
import numpy as np
import pytest
import torch

import jaxmodels as jm
from jaxmodels.kernels.cpu import Cpu
from jaxmodels.kernels.gpu import Gpu
from jaxmodels.sharding.layout import DeviceType, Layout
from tests.common import assert_close, mesh, token_ids
from tests.references import build, run, tiny

WINDOWS = [{}, {"family": "mistral", "sliding_window": 5}]


@pytest.fixture(autouse=True)
def _trace_anew():
    jax.clear_caches()
    yield
    jax.clear_caches()


def assert_pieces_match(model, reference, mask, cuts, capacity, atol=1e-4):
    """Feed a padded batch through a cache, and compare each row with its real tokens alone."""
    ids, cache, logits = token_ids(*mask.shape), model.new_cache(len(mask), capacity), []
    for piece, real in zip(np.split(ids, cuts, 1), np.split(mask, cuts, 1), strict=True):
        output = model(piece, real, cache=cache)
        cache, logits = output.cache, [*logits, output.logits]
    for row, real, actual in zip(ids, mask, np.concatenate(logits, 1), strict=True):
        assert_close(actual[real], run(reference, row[real][None]).logits[0], atol)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "scan_layers"), [(WINDOWS[0], True), (WINDOWS[1], False)])
def test_a_cache_read_in_blocks_gives_the_same_logits(options, scan_layers, monkeypatch):
    monkeypatch.setattr(Cpu, "decode_key_block", 8)
    reference, mask = tiny(**options), np.arange(27) >= np.array([[0], [17]])
    model = jm.load(reference, mesh=mesh(4, 2), scan_layers=scan_layers)
    assert_pieces_match(model, reference, mask, [13, 26], 29)


@pytest.mark.slow
def test_output_attentions_are_transformers_with_a_window_and_padded_heads():
    reference = build("mistral", sliding_window=5)
    reference.set_attn_implementation("eager")
    ids, mask = token_ids(3, 12), np.arange(12) >= np.array([[0], [4], [1]])
    model = jm.load(reference, mesh=mesh(4, 2))  # 9 heads, in groups of 3
    actual = model(ids, mask, output_attentions=True).attentions
    expected = run(reference, ids, attention_mask=mask, output_attentions=True).attentions
    assert_close(np.stack(actual), np.stack(expected) * mask[:, None, :, None])


def test_blocks_past_the_filled_part_are_never_read():
    model, ids = jm.load(tiny()), token_ids(1, 4)
    cache = model.new_cache(1, 2048)
    poisoned = jax.tree.map(lambda x: x.at[:, :, 256:].set(np.nan), cache.layers)
    assert_close(model(ids, cache=cache.replace(layers=poisoned)).logits, run(tiny(), ids).logits)


@pytest.mark.slow
def test_a_large_cache_can_be_differentiated_through():
    model, embeds = jm.load(tiny()), np.random.default_rng(0).normal(size=(1, 3, 72))
    cache, theirs = model.new_cache(1, 512), torch.tensor(embeds).float().requires_grad_()
    ours = jax.grad(lambda x: model(inputs_embeds=x, cache=cache).logits[0, -1, 7])(embeds)
    (expected,) = torch.autograd.grad(tiny()(inputs_embeds=theirs).logits[0, -1, 7], theirs)
    assert_close(ours, expected)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_chunk_needs_no_more_memory_in_a_longer_cache(platform, monkeypatch):
    monkeypatch.setattr(Layout, "device_type", DeviceType(platform))
    model = jm.load(tiny(max_position_embeddings=2**15))
    read = jax.jit(lambda model, cache: model(token_ids(1, 256), cache=cache), donate_argnums=1)
    short, long = (jm.analyze(read, model, model.new_cache(1, n)).memory for n in (2**10, 2**15))
    assert long.temporary < 1.1 * short.temporary


@pytest.fixture
def cudnn_calls(monkeypatch):
    """Pose as a GPU, with XLA standing in for cuDNN behind the same arguments."""
    calls, fused = [], jax.nn.dot_product_attention

    def stand_in(q, *args, implementation, **options):
        assert implementation == "cudnn"
        given = {name for name, x in options.items() if x is not None and x is not False}
        calls.append((q.shape[1], given - {"scale"}))
        return fused(q, *args, implementation="xla", **options)

    monkeypatch.setattr(Layout, "device_type", DeviceType("gpu", "H100", "9.0"))
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


@pytest.mark.parametrize("options", WINDOWS)
def test_the_arguments_for_cudnn_describe_the_same_attention(options, cudnn_calls, monkeypatch):
    monkeypatch.setattr(Gpu, "has_cudnn", lambda *_: True)  # even float32, to compare closely
    reference, mask = tiny(**options), np.random.default_rng(0).random((2, 64)) > 0.2
    model = jm.load(reference, mesh=mesh(4, 2))
    assert_pieces_match(model, reference, mask, [32], 70)
    assert_close(model(ids := token_ids(2, 32)).logits, run(reference, ids).logits)
    assert len(cudnn_calls) == 3


def test_a_gpu_gives_cudnn_its_sixteen_bit_attention_and_nothing_else(cudnn_calls):
    for dtype in ("float32", "bfloat16"):
        model = jm.load(tiny(), dtype=dtype)
        state = jax.eval_shape(jm.prefill, model, token_ids(1, 40), model.new_cache(1, 64))
        jax.eval_shape(jm.decode_step, model, state)
    assert cudnn_calls == [
        (40, {"is_causal"}),
        (40, {"mask", "key_value_seq_lengths"}),
        (1, {"key_value_seq_lengths"}),
    ]


@pytest.mark.parametrize(
    ("capability", "head_dim", "has_cudnn"),
    [
        ("7.5", 64, False),
        ("8.0", 128, True),
        ("8.0", 256, False),
        ("9.0", 256, True),
        ("9.0", 12, False),
        ("10.0", 256, False),
        ("gfx942", 64, False),
    ],
)
def test_cudnn_is_chosen_by_the_meshs_own_gpus(capability, head_dim, has_cudnn):
    assert (
        Gpu(DeviceType("gpu", "", capability)).has_cudnn(np.dtype("float16"), head_dim) is has_cudnn
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "scan_layers"),
    [("float32", False), ("bfloat16", False), ("float16", False), ("float32", True)],
)
def test_a_step_neither_copies_a_large_cache_nor_repeats_its_rotation(dtype, scan_layers):
    model = jm.load(tiny(), dtype=dtype, scan_layers=scan_layers)
    state = jax.eval_shape(jm.prefill, model, token_ids(1, 4), model.new_cache(1, 2**14))
    step = jax.jit(jm.decode_step, donate_argnums=1).lower(model, state).compile()
    assert step.memory_analysis().temp_size_in_bytes < 3 * 2**14 * 8  # half of one layer's keys
    assert step.as_text().count(" cosine(") <= 2


@pytest.mark.slow
def test_each_document_of_a_packed_row_scales_its_rotation_by_its_own_length():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    ids, positions = token_ids(1, 24), np.array([[*range(6), *range(18)]])
    reference = build(max_position_embeddings=8, rope_parameters=rope)
    logits = jm.load(reference)(ids, position_ids=positions).logits
    for span in (np.s_[:, :6], np.s_[:, 6:]):
        assert_close(logits[span], run(reference, ids[span]).logits)


@pytest.mark.slow
def test_padding_sees_nothing_on_any_kernel(request, monkeypatch):
    """On the left, it predicts the first token, and so must not see that."""
    model, mask = jm.load(tiny()), np.arange(40)[None] >= 3
    ids, others = (np.where(mask, token_ids(1, 40, seed=seed), 0) for seed in (0, 1))
    plain = model(ids, mask).logits[:, :3]
    assert_close(model(others, mask).logits[:, :3], plain)
    calls = request.getfixturevalue("cudnn_calls")
    monkeypatch.setattr(Gpu, "has_cudnn", lambda *_: True)
    jax.clear_caches()
    assert_close(model(others, mask).logits[:, :3], plain)
    assert calls
