"""Seeded checks of the native kernels at odd sizes, against NumPy in float64.

Run as a module, it takes an instruction set to check, and any flags for the compiler.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.kernels import exactness
from jaxmodels.kernels.attention import KeyValues, Pattern, Scoring, native
from jaxmodels.kernels.attention.masks import Mask
from jaxmodels.kernels.delta_rule.chunked import chunked_delta_rule
from jaxmodels.kernels.delta_rule.native import native_delta_rule
from jaxmodels.kernels.native import products
from jaxmodels.quantization.format import Quantized
from jaxmodels.quantization.scheme import MXFP4, NF4_LEVELS, Scheme
from jaxmodels.quantization.shards import InputShards
from tests.kernels.masks_by_hand import padded_rows, who_sees_whom
from tests.kernels.paged_cases import assert_attends
from tests.kernels.test_delta_rule import (
    assert_follows_the_definition,
    assert_has_the_definitions_gradient,
    drawn,
)

ROWS, SIZES = [1, 1, 1, 2, 3, 5, 7, 13, 40], [1, 3, 16, 31, 64, 65, 96, 130, 256, 333]


def assert_product(
    instruction_set, rng, dtype, weight_of, matrices, *, lone=False, rounds=False, in_blocks=None
):
    """`weight_of(index)` has those of `matrices`. Errors are against the sum of terms' sizes."""
    count = 1 if lone else int(rng.choice(ROWS))
    x = rng.normal(size=(count, matrices.shape[2])) * 10 ** rng.uniform(-3, 3)
    x, numbers = x.astype(jnp.dtype(dtype)), rng.integers(-1, len(matrices) + 1, count, np.int32)
    rounded = in_blocks(x) if in_blocks else np.float64(x)
    matmul = jax.jit(partial(products.matmul, instruction_set))
    if lone or rng.random() < 0.5:
        product, numbers = np.asarray(matmul(x, weight_of(0))), np.zeros(count, int)
    else:
        product = np.asarray(matmul(x, weight_of(slice(None)), numbers))

    def is_product(matrices):
        terms = np.concatenate([matrices, 0 * matrices[:1]])[numbers] * rounded[:, None]
        return np.abs(product - terms.sum(axis=2)) <= 2e-6 * np.abs(terms).sum(axis=2)

    is_right = is_product(matrices)
    if rounds:  # what codes stand for may be rounded to the rows' dtype, as it is in XLA's kernels
        is_right |= is_product(np.float64(np.float32(matrices).astype(x.dtype)))
    assert is_right.all()


def check_plain(instruction_set, seed):
    rng = np.random.default_rng(seed)
    dtype = ["float32", "bfloat16", "float16"][seed % 3]
    shape = (rng.choice([3, 262, 1001]), 320) if (lone := seed >= 24) else rng.choice(SIZES, 2)
    weight = rng.normal(size=(3, *shape)).astype(jnp.dtype(dtype))
    assert_product(instruction_set, rng, dtype, weight.__getitem__, np.float64(weight), lone=lone)


def check_many_rows(instruction_set, seed):
    """Whole and broken registers of rows, and whole and broken tiles and blocks of outputs."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(["float32", "bfloat16"][seed % 2])
    rows, inputs, outputs = [(9, 130, 97), (32, 64, 333), (61, 31, 5), (1, 8, 200), (47, 334, 700)][
        seed // 2
    ]
    x, weight = (rng.normal(size=(size, inputs)).astype(dtype) for size in (rows, outputs))
    matmul = jax.jit(partial(products.matmul, instruction_set))
    product = matmul(x, weight)
    of_a_stack = matmul(x, np.stack([-weight, weight]), np.ones(rows, np.int32))
    np.testing.assert_array_equal(of_a_stack, product)
    x, weight = np.float64(x), np.float64(weight)
    assert (np.abs(product - x @ weight.T) <= 2e-6 * np.abs(x) @ np.abs(weight.T)).all()


def check_quantized(instruction_set, seed):
    rng, kind = np.random.default_rng(seed), ["int8", "int4", "nf4", "fp8"][seed % 4]
    inputs, outputs = int(rng.choice([*SIZES, 128, 192, 320])), int(rng.choice(SIZES))
    if lone := 48 <= seed < 88:  # large enough that tasks share out the inputs
        inputs, outputs = [(320, 256), (333, 201), (24, 16500), (1040, 65), (96, 701)][seed % 5]
    group, scale_dtype = rng.choice([None, 32, 32, 24, 128]), ["float32", "bfloat16", "float16"]
    scheme = Scheme(kind, group, rng.choice(scale_dtype), zero_points=rng.random() < 0.25)
    shards = InputShards.of(scheme, [inputs], [inputs], 1)
    shape, per_group = (3, shards.slots, outputs), shards.slots // shards.groups
    if scheme.bits == 4:
        numbers = rng.integers(-8, 8, shape)
        codes = np.int8(numbers[:, 1::2] << 4 | numbers[:, ::2] & 15)
        levels = NF4_LEVELS[(numbers + 7) % 16] if kind == "nf4" else numbers
    else:
        codes = rng.integers(-128, 128, shape, np.int8)
        codes = (
            codes
            if kind == "int8"
            else np.where(codes & 127 == 127, 0, codes).view(scheme.code_dtype)
        )
        levels = codes
    scales = rng.normal(size=(3, shards.groups, outputs))
    arrays = {"scales": scales.astype(jnp.dtype(scheme.scale_dtype))}
    if scheme.zero_points:
        arrays["zeros"] = rng.integers(-2, 3, arrays["scales"].shape, np.int8)
    spread = {name: np.float64(x).repeat(per_group, axis=1) for name, x in arrays.items()}
    gains = {"gains": np.float32(rng.choice([0.5, 1, 2], shape[:2]))} if seed % 5 == 0 else {}
    matrices = (np.float64(levels) - spread.get("zeros", 0)) * spread["scales"]
    matrices *= gains["gains"][..., None] if gains else 1

    def weight_of(index):
        own = (
            {name: x[index] for name, x in each.items()}
            for each in (arrays | {"codes": codes}, gains)
        )
        return Quantized(*own, shards, (outputs, inputs), np.float32, ((), ()), (outputs,), ())

    matrices = matrices[:, :inputs].swapaxes(1, 2)
    dtype = "bfloat16" if seed >= 68 else "float32"
    rounds = (dtype, instruction_set) == ("bfloat16", "avx512_bf16")
    with exactness.exact_activations():
        assert_product(instruction_set, rng, dtype, weight_of, matrices, lone=lone, rounds=rounds)


def check_rounded(instruction_set, seed):
    """Each 32 inputs are rounded to whole numbers up to 127, times a scale."""
    if instruction_set == "portable":
        return
    rng, kind = np.random.default_rng(seed), ["int8", "int4"][seed % 2]
    inputs, outputs = [(384, 192), (128, 701), (1152, 65), (32, 16500), (256, 259)][seed % 5]
    group = rng.choice([None, 32, 32, 128]) if inputs > 32 else None
    scheme = Scheme(kind, group, "bfloat16", zero_points=seed % 3 == 0)
    shards, limit = InputShards.of(scheme, [inputs], [inputs], 1), 2 ** (scheme.bits - 1)
    levels = rng.integers(-limit, limit, (3, inputs, outputs))
    arrays = {
        "codes": np.int8(levels if kind == "int8" else levels[:, 1::2] << 4 | levels[:, ::2] & 15),
        "scales": rng.normal(size=(3, shards.groups, outputs)).astype(jnp.bfloat16),
    }
    if scheme.zero_points:
        arrays["zeros"] = rng.integers(-2, 3, arrays["scales"].shape, np.int8)
    spread = {
        name: np.float64(x).repeat(inputs // x.shape[1], axis=1) for name, x in arrays.items()
    }
    matrices = ((levels - spread.get("zeros", 0)) * spread["scales"]).swapaxes(1, 2)

    def weight_of(index):
        own = {name: x[index] for name, x in arrays.items()}
        return Quantized(own, {}, shards, (outputs, inputs), np.float32, ((), ()), (outputs,), ())

    def in_blocks(x):
        blocks = np.float32(x).reshape(len(x), -1, 32)
        sizes = np.abs(blocks).max(axis=2, keepdims=True)
        return (np.rint(np.float64(blocks) * (127 / sizes)) * sizes / 127).reshape(x.shape)

    dtype, lone = ["float32", "bfloat16"][seed // 10 % 2], seed < 10
    assert_product(instruction_set, rng, dtype, weight_of, matrices, lone=lone, in_blocks=in_blocks)


def check_mxfp4(instruction_set, seed):
    rng = np.random.default_rng(seed)
    inputs, outputs = [(32, 3), (96, 130), (320, 256)][seed % 3]
    nibbles = rng.integers(16, size=(3, inputs, outputs), dtype=np.uint8)
    exponents = rng.integers(118, 136, (3, inputs // 32, outputs), np.uint8)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * np.where(nibbles & 8, -1, 1)
    matrices = levels * 2.0 ** (np.float64(exponents) - 127).repeat(32, axis=1)
    codes = (nibbles[:, 1::2] << 4 | nibbles[:, ::2]).view(np.int8)
    shards = InputShards.of(MXFP4, [inputs], [inputs], 1)

    def weight_of(index):
        arrays = {"codes": codes[index], "scales": exponents[index]}
        return Quantized(
            arrays, {}, shards, (outputs, inputs), np.float32, ((), ()), (outputs,), ()
        )

    matrices = matrices.swapaxes(1, 2)
    assert_product(instruction_set, rng, "float32", weight_of, matrices, lone=seed < 3)


def check_attention(instruction_set, seed):
    rng = np.random.default_rng(seed)
    assert_attends(
        partial(native.paged_attention, instruction_set),
        seed=seed,
        seq=int(rng.choice([1, 1, 3, 37])),
        head_dim=int(rng.choice([3, 8, 64, 80, 130])),
        value_dim=rng.choice([None, 5, 70]),
        page_size=int(rng.choice([5, 16, 32])),
        dtype=["float32", "float16", "int8", "bfloat16 bits"][seed % 4],
        layer=rng.choice([None, 0, 1]),
        window=rng.choice([None, None, 1, 9, 70]),
        softcap=rng.choice([None, None, 2.0]),
        is_latent=seed % 3 == 1,
        query_heads=int(rng.choice([3, 3, 35])),
    )


def check_long_decode(instruction_set, seed):
    """A row's keys are then shared among tasks, whose results are merged."""
    kernel, window = partial(native.paged_attention, instruction_set), [None, 513, 1024][seed]
    assert_attends(kernel, seed=seed, page_size=200, window=window, is_latent=seed == 1)


def check_flash_attention(instruction_set, seed):
    """Its gradient along a direction is held against a central difference."""
    rng = np.random.default_rng(seed)
    seq, heads = [1, 5, 64, 65, 150, 333][seed % 6], int(rng.choice([1, 3, 4]))
    head_dim = int(rng.choice([3, 8, 64, 80]))
    scoring = Scoring(head_dim**-0.5, rng.choice([None, 2.0]), returns_log_sum_exp=seed % 4 > 1)
    pattern = Pattern(is_causal=seed % 5 > 1, window=rng.choice([None, None, 1, 70]))
    tokens = padded_rows(seq, packed=rng.random() < 0.5, spans=seed % 3 == 0, seed=seed)
    sees = who_sees_whom(tokens, pattern)
    sink = 1 if scoring.returns_log_sum_exp else 1e-30  # the weight of a key that has no value

    def in_numpy(q, keys, values):
        scores = q.transpose(0, 2, 3, 1, 4) @ keys[:, :, None].swapaxes(3, 4) * scoring.scale
        scores = scoring.softcap * np.tanh(scores / scoring.softcap) if scoring.softcap else scores
        weights = np.exp(scores) * sees[:, None, None]
        weights /= weights.sum(axis=-1, keepdims=True) + sink
        return (weights @ values[:, :, None]).transpose(0, 3, 1, 2, 4)

    def in_jax(q, *kv):
        mask = Mask.among(tokens, pattern)
        attended = native.flash_attention(instruction_set, scoring, q, KeyValues(*kv), mask)
        if scoring.returns_log_sum_exp:
            attended = attended.scaled(jax.nn.sigmoid(attended.log_sum_exp))
        return attended.values * tokens.token_mask[:, :, None, None, None]

    @jax.jit
    def value_and_gradients(qkv, given):
        value, pull_back = jax.vjp(in_jax, *qkv)
        return value, pull_back(given)

    shapes = (2, seq, 2, heads, head_dim), *[(2, 2, seq, head_dim)] * 2
    qkv, given = [rng.normal(size=shape) for shape in shapes], rng.normal(size=shapes[0])
    value, gradients = value_and_gradients(qkv, given)
    assert np.abs(np.asarray(value) - in_numpy(*qkv)).max() < 1e-5
    for which, gradient in enumerate(gradients):
        step = 1e-6 * rng.normal(size=gradient.shape)
        up, down = (
            in_numpy(*(x + s * step if i == which else x for i, x in enumerate(qkv)))
            for s in (1, -1)
        )
        error = (np.float64(gradient) * step).sum() - ((up - down) * given).sum() / 2
        assert abs(error) < 1e-5 * np.linalg.norm(step)


def check_delta_rule(instruction_set, seed):
    seq, key_dim, value_dim = [(37, 7, 70), (16, 8, 3), (1, 1, 130)][seed]
    state, tokens = drawn(seq, range(5, seq, 16), key_dim, value_dim)
    kernel = partial(native_delta_rule, instruction_set, partial(chunked_delta_rule, 64, 64))
    assert_follows_the_definition(kernel, state, tokens)
    if seq > 1:
        assert_has_the_definitions_gradient(kernel, state, tokens, rtol=1e-4)


# With how many seeds.
CHECKS = {
    check_plain: 30,
    check_many_rows: 10,
    check_quantized: 120,
    check_rounded: 30,
    check_mxfp4: 9,
    check_attention: 12,
    check_long_decode: 3,
    check_flash_attention: 12,
    check_delta_rule: 3,
}

if __name__ == "__main__":
    for check, count in CHECKS.items():
        for seed in range(count):
            check(sys.argv[1], seed)
