"""The gated delta rule in XLA, a chunk of tokens at a time.

Within a chunk, a correction depends on the earlier ones through a triangular system, whose inverse
doesn't depend on the state. So only a few matrix products for each chunk must run in order.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmodels.kernels.delta_rule.interface import (
    DeltaState,
    DeltaTokens,
    DeltaValues,
    unit_length,
)
from jaxmodels.kernels.dot import precision_for
from jaxmodels.sharding.layout import pad_to

Triangle = Float[Array, "... chunk chunk"]


def chunked_delta_rule(
    chunk: int, span: int, state: DeltaState, tokens: DeltaTokens
) -> tuple[DeltaState, DeltaValues]:
    """A `DeltaRule`, for chunks of `chunk` tokens, which it prepares `span` tokens at a time.

    The gradient keeps one state for each span, and computes the rest again.
    """
    seq = tokens.is_first.shape[1]
    chunk = min(chunk, seq)
    spans = -(-seq // span)
    chunks = -(-seq // (spans * chunk))

    def cut(array: jax.Array) -> jax.Array:
        batch, _, *others = array.shape
        padded = pad_to(array, [batch, spans * chunks * chunk])
        return jnp.moveaxis(padded.reshape(batch, spans, chunks, chunk, *others), 0, 2)

    advance_span = jax.checkpoint(_advance_span, prevent_cse=False)
    state, outputs = jax.lax.scan(advance_span, state, jax.tree.map(cut, tokens))
    return state, jax.lax.collapse(jnp.moveaxis(outputs, 2, 0), 1, 4)[:, :seq]


class _Chunk(NamedTuple):
    """All about a chunk that doesn't depend on its first state. The axes before are the state's."""

    probes: Float[Array, "... keys_and_queries key_dim"]  # decayed, to read the first state
    values: Float[Array, "... chunk value_dim"]
    corrections_from_errors: Triangle
    outputs_from_corrections: Triangle
    keys_at_the_end: Float[Array, "... chunk key_dim"]  # decayed until the last token
    total_decay: Float[Array, "... 1 1"]


def _advance_span(state: DeltaState, tokens: DeltaTokens) -> tuple[DeltaState, jax.Array]:
    """The tokens and the outputs have a leading axis of chunks."""
    dtype = tokens.values.dtype
    matmul = partial(jnp.matmul, precision=precision_for(dtype))

    def advance_chunk(state: DeltaState, chunk: _Chunk) -> tuple[DeltaState, DeltaValues]:
        recalled, read = jnp.split(matmul(chunk.probes, state), 2, axis=-2)
        corrections = matmul(chunk.corrections_from_errors, chunk.values - recalled)
        outputs = read + matmul(chunk.outputs_from_corrections, corrections)
        state = chunk.total_decay * state + matmul(chunk.keys_at_the_end.mT, corrections)
        return state, jnp.moveaxis(outputs, 3, 1).astype(dtype)

    return jax.lax.scan(advance_chunk, state, jax.vmap(_prepare)(tokens))


def _prepare(tokens: DeltaTokens) -> _Chunk:
    """For one chunk."""
    matmul = partial(jnp.matmul, precision=precision_for(tokens.values.dtype))
    key_dim = tokens.keys.shape[-1]
    keys = unit_length(tokens.keys).swapaxes(1, 2)
    queries = unit_length(tokens.queries).swapaxes(1, 2) * key_dim**-0.5
    strengths = jnp.moveaxis(tokens.strengths, 1, 3)
    from_start, between = _decays(jnp.moveaxis(tokens.log_decays, 1, 3), tokens.is_first)

    # The products of keys and queries are shared by each group.
    probes = jnp.concatenate([keys, queries], axis=-2)
    overlaps, scores = jnp.split(matmul(probes, keys.mT)[:, :, None], 2, axis=-2)
    inverse = _unit_lower_inverse(strengths[..., None] * between * overlaps)
    return _Chunk(
        probes=jnp.concatenate([from_start, from_start], axis=-1)[..., None] * probes[:, :, None],
        values=jnp.moveaxis(tokens.values, 1, 3).astype(jnp.float32),
        corrections_from_errors=inverse * strengths[..., None, :],
        outputs_from_corrections=between * scores,
        keys_at_the_end=between[..., -1, :, None] * keys[:, :, None],
        total_decay=from_start[..., -1:, None],
    )


def _decays(
    log_decays: Float[Array, "batch key_heads group chunk"], is_first: Bool[Array, "batch chunk"]
) -> tuple[Float[Array, "batch key_heads group chunk"], Triangle]:
    """How much each token sees of the chunk's first state, and of what each other token wrote."""
    totals = jnp.cumsum(log_decays, axis=-1)
    documents = jnp.cumsum(is_first, axis=-1)[:, None, None]
    is_earlier = jnp.tril(documents[..., :, None] == documents[..., None, :], -1)
    # Masked before the exponential, which would overflow for later tokens. The diagonal is a
    # constant, since as a difference its two large gradients wouldn't quite cancel.
    between = jnp.where(is_earlier, totals[..., :, None] - totals[..., None, :], -jnp.inf)
    itself = jnp.eye(is_first.shape[1], dtype=totals.dtype)
    return jnp.where(documents == 0, jnp.exp(totals), 0), jnp.exp(between) + itself


@jax.custom_jvp
def _unit_lower_inverse(matrix: Triangle) -> Triangle:
    """The inverse of the identity plus what `matrix` has below its diagonal.

    Each round joins the inverses of neighbouring blocks, and so doubles their size. Unlike
    `triangular_solve`, that is all products, which any platform batches and partitions. Unlike a
    series in the matrix's powers, it stays accurate when a chunk repeats one key.
    """
    size = matrix.shape[-1]
    row, column = jnp.indices((size, size))

    def between_blocks(level: jax.Array | int) -> Triangle:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), matrix, 0)

    def join_blocks(level: jax.Array, inverse: Triangle) -> Triangle:
        return inverse - _exact_matmul(_exact_matmul(inverse, between_blocks(level)), inverse)

    of_pairs = jnp.eye(size, dtype=matrix.dtype) - between_blocks(0)
    return jax.lax.fori_loop(1, (size - 1).bit_length(), join_blocks, of_pairs)


@_unit_lower_inverse.defjvp
def _unit_lower_inverse_jvp(
    primals: tuple[Triangle], tangents: tuple[Triangle]
) -> tuple[Triangle, Triangle]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -_exact_matmul(_exact_matmul(inverse, jnp.tril(tangents[0], -1)), inverse)


_exact_matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
