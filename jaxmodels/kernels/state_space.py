"""Mamba-2's recurrence (Dao and Gu, 2024), over many tokens at once.

Each head keeps a matrix, which every token decays, writes to and reads:

    state = exp(log_decay) * state + outer(dt * x, B)
    y = state @ C

Within a chunk of tokens that is attention without a softmax, in which C queries the B of each
earlier token. So a chunk is a few matrix products, and only the state passes between chunks.

In subscripts, b is the batch, i and j are tokens, g is a group of heads that share B and C, h is a
head in that group, p is a channel of x, and n is a channel of B and C.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmodels.kernels.dot import precision_for
from jaxmodels.sharding.layout import Layout, pad_to
from jaxmodels.sharding.tokens import sequence_name

State = Float[Array, "batch groups heads p n"]
Heads = Float[Array, "batch seq groups heads p"]
PerHead = Float[Array, "batch seq groups heads"]

CHUNK = 256  # tokens, on an accelerator


class Tokens(NamedTuple):
    """The inputs of the recurrence. With zero `dt` and `log_decay`, a token leaves the state be."""

    x: Heads
    B: Float[Array, "batch seq groups n"]
    C: Float[Array, "batch seq groups n"]
    dt: PerHead  # float32, as is the next
    log_decay: PerHead
    is_first: Bool[Array, "batch seq"]  # of a document, which starts from zeros


# Returns the float32 state after the last token, and each token's y in the dtype of x.
StateSpaceKernel = Callable[[State, Tokens], tuple[State, Heads]]


def chunked_state_space(chunk: int, state: State, tokens: Tokens) -> tuple[State, Heads]:
    """A loop over chunks. For its gradient it keeps the tokens, and the state before each chunk."""
    batch, seq = tokens.is_first.shape
    if seq == 1:
        return _one_token(state, tokens)
    if seq <= chunk:
        return _one_chunk(state, tokens)
    count = -(-seq // chunk)

    def in_chunks(array: jax.Array) -> jax.Array:
        padded = pad_to(array, [batch, count * chunk])
        return padded.reshape(batch, count, chunk, *array.shape[2:]).swapaxes(0, 1)

    step = jax.checkpoint(_one_chunk, prevent_cse=False)
    state, y = jax.lax.scan(step, state, jax.tree.map(in_chunks, tokens))
    return state, jax.lax.collapse(y.swapaxes(0, 1), 1, 3)[:, :seq]


def state_space_in_spans(
    kernel: StateSpaceKernel, layout: Layout, state: State, tokens: Tokens
) -> tuple[State, Heads]:
    """`kernel`, for rows that `cp` may split. The devices exchange states, and no tokens.

    The recurrence is linear. So each device runs its span from zeros, and afterwards adds what its
    tokens read from the state that the span should have started with.
    """
    batch, seq = tokens.is_first.shape
    count = layout.shards(sequence_name(layout, seq))
    if count == 1:
        return kernel(state, tokens)

    def in_spans(array: jax.Array) -> jax.Array:
        spans = array.reshape(batch, count, -1, *array.shape[2:])
        return layout.constrain(spans, *("batch", "sequence", None, "mlp")[: spans.ndim])

    spans = jax.tree.map(in_spans, tokens)
    written, y = jax.vmap(kernel, (None, 1), 1)(jnp.zeros_like(state), spans)
    kept = jax.vmap(_kept_of_the_state, 1, 1)(spans)

    written = layout.constrain(written, "batch", None, "mlp")
    kept_to_the_end = layout.constrain(kept[:, :, -1], "batch", None, "mlp")
    starts = []
    for span in range(count):
        starts.append(state)
        state = state * kept_to_the_end[:, span, ..., None, None] + written[:, span]
    start = layout.constrain(jnp.stack(starts, axis=1), "batch", "sequence", "mlp")

    y += (kept[..., None] * jax.vmap(_read, 1, 1)(start, spans)).astype(y.dtype)
    return state, layout.constrain(jax.lax.collapse(y, 1, 3), "batch", "sequence", "mlp")


def _one_token(state: State, tokens: Tokens) -> tuple[State, Heads]:
    x, B, _, dt, log_decay, is_first = (array[:, 0] for array in tokens)
    decay = jnp.where(is_first[:, None, None], 0, jnp.exp(log_decay))
    written = (dt[..., None] * x)[..., None] * B[:, :, None, None]
    state = decay[..., None, None] * state + written
    return state, _read(state, tokens).astype(tokens.x.dtype)


def _one_chunk(state: State, tokens: Tokens) -> tuple[State, Heads]:
    product = _product_for(tokens)
    written = tokens.dt[..., None] * tokens.x
    decays = _decays_between(tokens)
    kept = _kept_of_the_state(tokens)

    scores = product("bign,bjgn->bgij", tokens.C, tokens.B)
    y = product("bghij,bjghp->bighp", decays * scores[:, :, None], written)
    y += kept[..., None] * _read(state, tokens)

    left_at_the_end = jnp.moveaxis(decays[..., -1, :], -1, 1)[..., None] * written
    state *= kept[:, -1, ..., None, None]
    state += product("bjghp,bjgn->bghpn", left_at_the_end, tokens.B)
    return state, y.astype(tokens.x.dtype)


def _read(state: State, tokens: Tokens) -> Heads:
    """What each token would read from `state`, were none of it to decay."""
    return _product_for(tokens)("bign,bghpn->bighp", tokens.C, state)


def _kept_of_the_state(tokens: Tokens) -> PerHead:
    """How much is left at each token of the state that came before them all."""
    has_restarted = jnp.cumsum(tokens.is_first, axis=1) > 0
    return jnp.where(has_restarted[..., None, None], 0, jnp.exp(tokens.log_decay.cumsum(axis=1)))


def _decays_between(tokens: Tokens) -> Float[Array, "batch groups heads i j"]:
    """How much is left at token i of what token j wrote. None, if j is later or elsewhere."""
    seq = tokens.is_first.shape[1]
    documents = jnp.cumsum(tokens.is_first, axis=1)
    is_earlier = (documents[:, :, None] == documents[:, None]) & np.tri(seq, k=-1, dtype=bool)
    totals = jnp.moveaxis(tokens.log_decay.cumsum(axis=1), 1, -1)
    # The diagonal is a constant. As a difference, its two large gradients wouldn't quite cancel.
    otherwise = jnp.where(jnp.eye(seq, dtype=bool), 0, -jnp.inf)
    differences = totals[..., :, None] - totals[..., None, :]
    return jnp.exp(jnp.where(is_earlier[:, None, None], differences, otherwise))


def _product_for(tokens: Tokens) -> Callable[[str, jax.Array, jax.Array], jax.Array]:
    """Products in float32. For a 16-bit model, an accelerator may round their operands."""
    einsum = partial(jnp.einsum, precision=precision_for(tokens.x.dtype))
    return lambda subscripts, a, b: einsum(subscripts, a.astype("float32"), b.astype("float32"))
