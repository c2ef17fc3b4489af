"""The kernels as JAX functions. Each is for one device's arrays, and sums in float32."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.kernels.attention import (
    QUERY_CHUNK,
    Heads,
    KeyValues,
    Scoring,
    TokenSlots,
    skipping_attention,
)
from jaxmodels.kernels.derivatives import with_own_gradient
from jaxmodels.kernels.dot import Rows
from jaxmodels.kernels.paged import PagedLayer
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.layout import pad_to

_ABSENT = np.zeros(0, np.int32)


def can_multiply(weight: jax.Array | Quantized) -> bool:
    """Groups must be runs of inputs, which they are unless act-order or a mesh cuts them."""
    return not isinstance(weight, Quantized) or "group_index" not in weight.by_input


def matmul(
    instruction_set: str, rows: Rows, weight: jax.Array | Quantized, numbers: Any = _ABSENT
) -> jax.Array:
    """With `numbers`, the weight has a leading axis from which each row takes its own matrix.

    A row whose number is outside that axis gives zeros.
    """
    if isinstance(weight, Quantized):
        return _quantized_matmul(instruction_set, rows, weight, numbers)
    matrix = weight.astype(rows.dtype)
    rows = rows if _stay_narrow(instruction_set, rows) else rows.astype(jnp.float32)
    return _call("matmul", instruction_set, (len(rows), matrix.shape[-2]), rows, numbers, matrix)


def _quantized_matmul(instruction_set: str, rows: Rows, weight: Quantized, numbers: Any) -> Any:
    x = pad_to(rows.astype(jnp.float32), [len(rows), weight.shards.slots])
    if (gains := weight.by_input.get("gains")) is not None:
        x *= gains.take(numbers, axis=0, mode="clip") if len(numbers) else gains
    if _stay_narrow(instruction_set, rows) and weight.shards.slots % 2 == 0:  # they go in pairs
        x = x.astype(rows.dtype)
    arrays = (weight.by_output.get(name, _ABSENT) for name in ("codes", "scales", "zeros"))
    codebook = weight.scheme.codebook if weight.scheme.bits == 4 else np.zeros(0, np.float32)
    shape = len(rows), weight.codes.shape[-1]
    return _call("quantized_matmul", instruction_set, shape, x, numbers, *arrays, codebook=codebook)


def _stay_narrow(instruction_set: str, rows: Rows) -> bool:
    return instruction_set == "avx512_bf16" and rows.dtype == jnp.bfloat16


def paged_attention(
    instruction_set: str,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: PagedLayer,
    tokens: TokenSlots,
) -> Heads:
    """One of the forms of `kernels.paged`, for any pool that a CPU has."""
    keys, values = cached.pool
    pool = (
        (keys[0], values[0], keys[1], values[1])
        if cached.is_int8
        else (keys, values, *[_ABSENT] * 2)
    )
    attended = _call(
        "paged_attention",
        instruction_set,
        q.shape,
        q.astype(jnp.float32),
        jnp.where(tokens.token_mask, tokens.slots, -1).astype(jnp.int32),
        cached.table.pages,
        np.zeros(1, np.int32) if cached.layer is None else cached.layer.astype(jnp.int32),
        *pool,
        scale=np.float32(scoring.scale),
        page_size=np.int32(cached.table.page_size),
        **_limits(scoring),
    )
    return attended.astype(q.dtype)


def flash_attention(
    instruction_set: str, scoring: Scoring, q: Heads, new: KeyValues, _: None, tokens: TokenSlots
) -> Heads:
    """A form like `dense_attention`, for no cache."""
    return attention_of_some_queries(instruction_set, scoring, q, new, tokens, tokens)


def attention_of_some_queries(
    instruction_set: str,
    scoring: Scoring,
    q: Heads,
    kv: KeyValues,
    queries: TokenSlots,
    keys: TokenSlots,
) -> Heads:
    """A form like `skipping_attention`. It too skips the keys of a row's other documents."""

    def kernel(qkv: tuple, tokens: tuple) -> Heads:
        (q, *kv), (queries, keys) = (x.astype(jnp.float32) for x in qkv), tokens
        by_kv_head = (q * scoring.scale).swapaxes(1, 2)
        of_queries = _places(queries).repeat(q.shape[3], axis=1)
        of_keys = jnp.where(keys.token_mask[..., None], _places(keys), -1)
        flat = jax.lax.collapse(by_kv_head, 2, 4)
        attended = _flash(instruction_set, scoring, flat, of_queries, of_keys, *kv)
        return attended.reshape(by_kv_head.shape).swapaxes(1, 2).astype(qkv[0].dtype)

    def plain(qkv: tuple, tokens: tuple) -> Heads:
        return skipping_attention(QUERY_CHUNK, scoring, qkv[0], KeyValues(*qkv[1:]), *tokens)

    return with_own_gradient(kernel, plain, (q, *kv), (queries, keys))


def _places(tokens: TokenSlots) -> jax.Array:
    """Each token's slot and document."""
    documents = jnp.zeros_like(tokens.slots) if tokens.documents is None else tokens.documents
    return jnp.stack([tokens.slots, documents], axis=-1, dtype=jnp.int32)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _flash(instruction_set: str, scoring: Scoring, *arrays: jax.Array) -> jax.Array:
    """Of queries, their places, the keys' places, keys and values."""
    return _flash_forward(instruction_set, scoring, *arrays)[0]


def _flash_forward(instruction_set: str, scoring: Scoring, *arrays: jax.Array) -> tuple:
    shapes = [arrays[0].shape, (*arrays[0].shape[:3], 2)]
    y, softmaxes = _call("flash_attention", instruction_set, shapes, *arrays, **_limits(scoring))
    return y, (*arrays, y, softmaxes)


def _flash_backward(instruction_set: str, scoring: Scoring, saved: tuple, of_y: jax.Array) -> tuple:
    q, _, _, keys, values, *_ = saved
    shapes = [q.shape, keys.shape, values.shape]
    of_q, *of_kv = _call(
        "flash_gradients", instruction_set, shapes, *saved, of_y, **_limits(scoring)
    )
    return of_q, None, None, *of_kv


_flash.defvjp(_flash_forward, _flash_backward)


def _limits(scoring: Scoring) -> dict[str, Any]:
    """0 stands for none."""
    window = min(scoring.window or 0, 2**30)
    return {"softcap": np.float32(scoring.softcap or 0), "window": np.int32(window)}


def _call(name: str, instruction_set: str, shapes: Any, *arrays: Any, **attributes: Any) -> Any:
    """`shapes` is the result's, or a list with each result's."""
    results = jax.tree.map(
        partial(jax.ShapeDtypeStruct, dtype="f4"), shapes, is_leaf=lambda x: isinstance(x, tuple)
    )
    call = jax.ffi.ffi_call(f"jaxmodels_{name}_{instruction_set}", results)
    devices = min(max(jax.sharding.get_abstract_mesh().size, 1), jax.local_device_count())
    attributes["devices"] = np.int32(devices)  # which share the cores
    # Under `shard_map`, JAX would take the result for the same on every device.
    varying = {axis for each in arrays for axis in jax.typeof(each).manual_axis_type.varying}
    return jax.lax.pcast(call(*arrays, **attributes), tuple(sorted(varying)), to="varying")
