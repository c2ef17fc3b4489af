"""Each attention kernel on the CPU: splash interpreted, and XLA standing in for cuDNN."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.kernels.attention import KeyValues, Pattern, Scoring, native, plain, splash
from jaxmodels.kernels.attention.cudnn import CudnnAttention, cudnn_decode_attention
from jaxmodels.kernels.attention.fused import FusedAttention
from jaxmodels.kernels.attention.interface import Problem
from jaxmodels.kernels.attention.masks import Mask
from jaxmodels.kernels.gpu import Gpu
from jaxmodels.kernels.loops import padded_loop
from jaxmodels.kernels.native.build import native_kernels
from jaxmodels.kernels.tpu import Tpu
from jaxmodels.sharding.layout import DeviceType
from tests.kernels import attention_checks as checks
from tests.kernels.masks_by_hand import padded_rows, runs, who_sees_whom
from tests.marks import exhaustive, slow

KERNELS = {
    "dense": plain.dense_attention,
    "chunked": partial(plain.query_chunked_attention, 64),
    "triangular": partial(plain.triangular_attention, 84),
    "skipping": partial(plain.skipping_attention, 64),
    "local": partial(plain.local_attention, plain.dense_attention),
    "blockwise": partial(plain.chunked_blockwise_attention, 5, 16),
    "padded blockwise": partial(plain.chunked_blockwise_attention, 5, 16, loop=padded_loop),
    "native": lambda *args: native.flash_attention(native_kernels("flash_attention"), *args),
    "cudnn": CudnnAttention(),
    "cudnn decode": cudnn_decode_attention,
    "splash": splash.SplashAttention(interpret=True),
}
PLAIN, CAPPED, SINK = Scoring(0.3), Scoring(0.7, 1.5), Scoring(0.7, returns_log_sum_exp=True)
CAPPED_SINK = replace(SINK, softcap=1.5)
CAUSAL, WINDOW, CHUNKS = Pattern(), Pattern(window=140), Pattern(chunk=50)
ENCODER, LOCAL = Pattern(is_causal=False), Pattern(is_causal=False, window=40)
PACKED, NARROW = {"packed": True}, {"value_dim": 5}


def name_of(value):
    """For a test's id: only the settings that are made."""
    settings = vars(value) if isinstance(value, Scoring | Pattern) else value
    if not isinstance(settings, dict):
        return None
    return ",".join(f"{name}={x}" for name, x in settings.items() if x and name != "scale")


@pytest.fixture(autouse=True)
def _small_blocks_and_xla_for_cudnn(monkeypatch):
    attend = jax.nn.dot_product_attention

    def like_cudnn(*args, implementation, **options):
        """It has no right window, and drops the gradient of its log-sum-exp, as XLA's does."""
        assert options["local_window_size"] is None or options["is_causal"]
        result = attend(*args, **options)
        return (result[0], jax.lax.stop_gradient(result[1])) if type(result) is tuple else result

    monkeypatch.setattr(jax.nn, "dot_product_attention", like_cudnn)
    monkeypatch.setattr(FusedAttention, "mask_chunk", 130)
    monkeypatch.setattr(splash, "_LARGEST_BLOCK", 128)


@pytest.mark.parametrize("rows", [{}, {"packed": True, "spans": True}], ids=str)
def test_ranges_of_slots_describe_every_pattern(rows):
    tokens = padded_rows(90, **rows)
    limits = [{}, {"window": 1}, {"window": 7}, {"chunk": 11}]
    patterns = [Pattern(is_causal, **limit) for is_causal in (True, False) for limit in limits]
    masks = jax.jit(lambda tokens: [Mask.among(tokens, p).dense(90) for p in patterns])(tokens)
    for pattern, mask in zip(patterns, masks, strict=True):
        is_real = tokens.token_mask
        assert (np.asarray(mask) == who_sees_whom(tokens, pattern))[is_real].all(), pattern


def test_a_token_of_a_span_sees_the_real_tokens_up_to_its_end():
    marked = jax.jit(lambda tokens: tokens.with_spans(runs(90) % 2 == 1))(padded_rows(90))
    np.testing.assert_array_equal(marked.ahead, padded_rows(90, spans=True).ahead)


@pytest.mark.parametrize(
    ("kernel", "scoring", "pattern", "options"),
    [
        ("chunked", CAPPED_SINK, WINDOW, PACKED | NARROW),
        ("triangular", CAPPED_SINK, WINDOW, PACKED),
        ("skipping", CAPPED_SINK, WINDOW, PACKED | NARROW),
        ("local", CAPPED_SINK, LOCAL, PACKED | NARROW),
        ("native", CAPPED_SINK, LOCAL, PACKED | NARROW),
        ("cudnn", SINK, WINDOW, NARROW),
        ("cudnn", PLAIN, CHUNKS, PACKED),
        ("cudnn", PLAIN, ENCODER, {}),
        ("cudnn", PLAIN, LOCAL, PACKED),
        slow("cudnn", SINK, WINDOW, {"spans": True}),
        slow("splash", CAPPED, WINDOW, PACKED),
        slow("splash", PLAIN, LOCAL, NARROW),
        exhaustive("splash", SINK, LOCAL, {}),
        exhaustive("splash", PLAIN, WINDOW, {"spans": True}),
        exhaustive("splash", PLAIN, CAUSAL, {}),
        exhaustive("splash", PLAIN, ENCODER, PACKED),
        exhaustive("splash", PLAIN, CHUNKS, {}),
    ],
    ids=name_of,
)
def test_odd_padded_rows_get_torchs_values_and_gradients(kernel, scoring, pattern, options):
    checks.check_values_and_gradients(KERNELS[kernel], scoring, pattern, 333, **options)


@pytest.mark.parametrize(
    ("kernel", "pattern"),
    [slow("cudnn", LOCAL), exhaustive("cudnn", WINDOW), exhaustive("splash", LOCAL)],
    ids=name_of,
)
def test_a_devices_part_of_the_queries_gets_torchs_values_and_gradients(kernel, pattern):
    def in_two_parts(scoring, q, kv, mask):
        def attend(part):
            queries, ranges = jax.tree.map(lambda x: x[:, part], (q, mask.ranges))
            return KERNELS[kernel](scoring, queries, kv, mask.for_queries(ranges))

        parts = attend(slice(101)), attend(slice(101, None))
        return jax.tree.map(lambda *arrays: jnp.hstack(arrays), *parts)

    checks.check_values_and_gradients(in_two_parts, PLAIN, pattern, 333, packed=True)


@pytest.mark.parametrize(
    ("kernel", "scoring", "pattern", "seq", "options"),
    [
        ("dense", CAPPED, WINDOW, 5, {}),
        ("blockwise", CAPPED_SINK, WINDOW, 21, NARROW),
        ("padded blockwise", PLAIN, CHUNKS, 21, {}),
        ("cudnn", SINK, WINDOW, 141, NARROW),
        ("cudnn decode", SINK, CAUSAL, 1, {}),
        slow("blockwise", PLAIN, Pattern(window=5), 21, {"span": 12}),
        slow("cudnn", PLAIN, Pattern(window=5), 141, {"span": 30}),
        exhaustive("cudnn decode", PLAIN, CAUSAL, 21, {"span": 12}),
        exhaustive("splash", PLAIN, Pattern(window=5), 141, {"span": 30}),
        ("cudnn decode", PLAIN, WINDOW, 1, {}),
        ("cudnn decode", PLAIN, CHUNKS, 5, {}),
        slow("splash", SINK, WINDOW, 141, {}),
    ],
    ids=name_of,
)
def test_new_tokens_see_the_cache_and_each_other(kernel, scoring, pattern, seq, options):
    cached_counts = [(0, 0), (170, 2)]
    checks.check_with_cache(KERNELS[kernel], scoring, pattern, seq, cached_counts, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["native", exhaustive("cudnn"), exhaustive("splash")])
def test_a_fused_kernel_takes_jvp_vmap_and_second_derivatives(kernel):
    checks.check_transformations(KERNELS[kernel], SINK, Pattern(window=40), 50)


def test_a_two_sided_window_reads_only_the_keys_near_each_chunk():
    def shapes_given(scoring, q, kv, mask):
        assert (q.shape[:2], kv.length) == ((2 * 64, 128), 256)
        return plain.dense_attention(scoring, q, kv, mask)

    def attend(q, keys, values):
        mask = Mask.among(padded_rows(8192), Pattern(is_causal=False, window=65))
        return plain.local_attention(shapes_given, PLAIN, q, KeyValues(keys, values), mask)

    qkv = checks.draw("float32", 8, 8192, 8192)
    assert jax.eval_shape(attend, *qkv).values.shape == qkv[0].shape


@pytest.mark.parametrize(
    ("platform", "changes", "expected"),
    [
        (Gpu, {"scoring": SINK, "pattern": LOCAL, "cache_length": 0}, CudnnAttention()),
        (Gpu, {"queries": 1, "dtype": "float16"}, cudnn_decode_attention),
        (Gpu, {"queries": 1, "value_dim": 32}, None),
        (Gpu, {"scoring": CAPPED}, None),
        (Gpu, {"key_dim": 60, "value_dim": 60}, None),
        (Gpu, {"dtype": "float32"}, None),
        (Tpu, {"key_dim": 72, "scoring": CAPPED}, splash.SplashAttention()),
        (Tpu, {"scoring": SINK}, splash.SplashAttention()),
        (Tpu, {"scoring": CAPPED_SINK}, None),
        (Tpu, {"key_dim": 512}, None),
        (Tpu, {"dtype": "float32"}, None),
    ],
)
def test_a_kernel_gets_only_what_it_can_serve(platform, changes, expected):
    fields = {"rows": 1, "queries": 128, "key_dim": 64, "value_dim": 64, "cache_length": 256}
    fields |= {"scoring": PLAIN, "pattern": WINDOW, "is_band": True} | changes
    problem = Problem(**fields | {"dtype": jnp.dtype(changes.get("dtype", "bfloat16"))})
    assert platform(DeviceType("", "", "9.0")).fused_attention_kernel(problem) == expected
