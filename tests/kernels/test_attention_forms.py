"""Each form of causal attention on the CPU: splash interpreted, and XLA standing in for cuDNN."""

from functools import partial

import jax
import pytest

from jaxmodels.kernels import splash
from jaxmodels.kernels.attention import (
    Scoring,
    chunked_blockwise_attention,
    dense_attention,
    query_chunked_attention,
    skipping_attention,
    triangular_attention,
)
from jaxmodels.kernels.cudnn import CudnnAttention, cudnn_decode_attention
from jaxmodels.kernels.fused import FusedAttention
from jaxmodels.kernels.gpu import Gpu
from jaxmodels.kernels.loops import padded_loop
from jaxmodels.kernels.native.build import native_kernels
from jaxmodels.kernels.native.forms import attention_of_some_queries, flash_attention
from jaxmodels.kernels.tpu import Tpu
from jaxmodels.sharding.layout import DeviceType
from tests.kernels import attention_checks as checks

FORMS = {
    "dense": dense_attention,
    "chunked": partial(query_chunked_attention, 64),
    "triangular": partial(triangular_attention, 84),
    "blockwise": partial(chunked_blockwise_attention, 5, 16),
    "padded blockwise": partial(chunked_blockwise_attention, 5, 16, loop=padded_loop),
    "native": lambda *args: flash_attention(native_kernels(), *args),
    "cudnn": CudnnAttention(),
    "cudnn decode": cudnn_decode_attention,
    "splash": splash.SplashAttention(interpret=True),
}
PLAIN, WINDOW, CAPPED = Scoring(0.3), Scoring(0.7, window=40), Scoring(0.7, 1.5, 140)


@pytest.fixture(autouse=True)
def _small_blocks_and_xla_for_cudnn(monkeypatch):
    fused = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, implementation, **k: fused(*a, **k)
    )
    monkeypatch.setattr(FusedAttention, "masked_chunk", 130)
    monkeypatch.setattr(splash, "_LARGEST_BLOCK", 128)


@pytest.mark.parametrize(
    ("form", "scoring", "packed"),
    [
        ("dense", CAPPED, True),
        ("chunked", CAPPED, True),
        ("triangular", CAPPED, True),
        ("native", CAPPED, True),
        ("native", PLAIN, False),
        ("cudnn", WINDOW, False),
        ("cudnn", WINDOW, True),
        ("splash", CAPPED, True),
        pytest.param("splash", PLAIN, False, marks=[pytest.mark.slow]),
        pytest.param("splash", WINDOW, False, marks=[pytest.mark.slow]),
    ],
)
def test_odd_padded_rows_get_torchs_values_and_gradients(form, scoring, packed):
    checks.check_values_and_gradients(FORMS[form], scoring, 333, packed=packed)


@pytest.mark.parametrize(
    ("form", "scoring"),
    [
        (partial(skipping_attention, 64), CAPPED),
        (lambda *args: attention_of_some_queries(native_kernels(), *args), CAPPED),
        (FORMS["cudnn"].of_some_queries, WINDOW),
        pytest.param(FORMS["splash"].of_some_queries, CAPPED, marks=[pytest.mark.slow]),
    ],
    ids=["skipping", "native", "cudnn", "splash"],
)
def test_a_piece_of_the_queries_gets_torchs_values_and_gradients(form, scoring):
    def in_two_pieces(scoring, q, kv, cached, tokens):
        def attend(span):
            return form(scoring, q[:, span], kv, jax.tree.map(lambda x: x[:, span], tokens), tokens)

        return jax.numpy.concatenate([attend(slice(101)), attend(slice(101, None))], axis=1)

    checks.check_values_and_gradients(in_two_pieces, scoring, 333, packed=True)


@pytest.mark.parametrize("cached_tokens", [(0, 0), (170, 2)])
@pytest.mark.parametrize(
    ("form", "scoring", "seq"),
    [
        ("dense", CAPPED, 5),
        ("chunked", CAPPED, 70),
        ("blockwise", CAPPED, 21),
        ("blockwise", PLAIN, 21),
        ("padded blockwise", CAPPED, 21),
        ("cudnn", WINDOW, 141),
        ("cudnn decode", PLAIN, 1),
        ("cudnn decode", WINDOW, 1),
        ("cudnn decode", PLAIN, 5),
        pytest.param("splash", CAPPED, 141, marks=[pytest.mark.slow]),
    ],
)
def test_new_tokens_see_the_cache_and_each_other(form, scoring, seq, cached_tokens):
    checks.check_with_cache(FORMS[form], scoring, seq, cached_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["native", "cudnn", "splash"])
def test_a_fused_kernel_takes_jvp_vmap_and_second_derivatives(form):
    checks.check_transformations(FORMS[form], WINDOW, 50)


@pytest.mark.parametrize(
    ("platform", "seq", "head_dim", "dtype", "scoring", "expected"),
    [
        (Gpu, 64, 64, "bfloat16", WINDOW, CudnnAttention()),
        (Gpu, 1, 64, "float16", PLAIN, cudnn_decode_attention),
        (Gpu, 64, 64, "bfloat16", CAPPED, None),
        (Gpu, 64, 60, "bfloat16", PLAIN, None),
        (Gpu, 64, 64, "float32", PLAIN, None),
        (Tpu, 128, 72, "bfloat16", CAPPED, splash.SplashAttention()),
        (Tpu, 128, 512, "bfloat16", PLAIN, None),
        (Tpu, 128, 64, "float32", PLAIN, None),
    ],
)
def test_a_kernel_gets_only_what_it_can_serve(platform, seq, head_dim, dtype, scoring, expected):
    q = jax.ShapeDtypeStruct((1, seq, 1, 1, head_dim), dtype)
    assert platform(DeviceType("", "", "9.0")).causal_attention(q, 1, 256, scoring) == expected
