"""Choosing a token for each row of an engine's step, by that row's own options.

What no row has asked for is skipped by a branch, and so needs no other compilation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxmodels.engine.options import MOST_TOP_LOGPROBS, Options
from jaxmodels.engine.sampling import Sampler, Scores, argmax, draw, penalize_repeats
from jaxmodels.layers.head import Head


class Choice(NamedTuple):
    """One row's options, or on the device a column of each. Zero turns any of them off."""

    temperature: Any = 0.0
    top_k: Any = 0.0
    top_p: Any = 0.0
    min_p: Any = 0.0
    repetition_penalty: Any = 0.0
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0
    # The rest are whole numbers.
    seed: Any = 0
    place: Any = 0
    prompt_length: Any = 0
    logprobs: Any = 0
    step: Any = 0  # how many new tokens come before this one
    is_masked: Any = 0
    given: Any = 0  # one more than the id of a token that is only to be scored

    @classmethod
    def of(cls, options: Options, place: int, prompt_length: int) -> "Choice":
        sampler = Sampler.of(options.sampling)
        return cls(
            temperature=sampler.temperature or 0,
            top_k=sampler.top_k or 0,
            top_p=0 if sampler.top_p is None else max(sampler.top_p, 1e-30),
            min_p=sampler.min_p or 0,
            repetition_penalty=sampler.repetition_penalty or 0,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            seed=options.seed,
            place=place,
            prompt_length=prompt_length,
            logprobs=options.sampling.logprobs,
        )


_FLOATS = Choice._fields.index("seed")


def pack(choices: list[Choice]) -> np.ndarray:
    """As one array of bits, since each transfer to the device takes time."""
    table = np.array(choices, np.float64)
    floats = table[:, :_FLOATS].astype(np.float32).view(np.uint32)
    return np.hstack([floats, table[:, _FLOATS:].astype(np.uint32)])


class Chosen(NamedTuple):
    """Whole on every device, so that any host can read it without waiting for a later step."""

    tokens: Int[Array, " most_rows"]  # -1 where a logit was NaN
    logprobs: Float[Array, "batch 1+top"]  # each token's own, and then the likeliest ones'
    top_ids: Int[Array, "batch top"]

    @classmethod
    def empty(cls, rows: int, vocab_size: int) -> "Chosen":
        top = min(MOST_TOP_LOGPROBS, vocab_size)
        logprobs, ids = jnp.zeros((rows, 1 + top), jnp.float32), jnp.zeros((rows, top), jnp.int32)
        return cls(jnp.full(rows, -1, jnp.int32), logprobs, ids)


def choose(
    most_rows: int,
    page_size: int,
    head: Head,
    hidden: Float[Array, "batch 1 embed"],
    packed: jax.Array,
    allowed: UInt8[Array, "batch vocab/8"],
    cached_ids: Int[Array, "copies slots"],
    tables: Int[Array, "batch windows width"],
) -> Chosen:
    floats = jax.lax.bitcast_convert_type(packed[:, :_FLOATS], jnp.float32)
    own = Choice(*floats.T[..., None], *packed[:, _FLOATS:].T[..., None])
    layout, logits = head.table.layout, head.padded(hidden)[:, 0]

    def history() -> jax.Array:
        in_pages = cached_ids.reshape(len(cached_ids), -1, page_size)
        pages = tables[:, 0].reshape(len(cached_ids), -1)
        return jax.vmap(lambda ids, at: ids[at])(in_pages, pages).reshape(len(tables), -1)

    def with_options() -> jax.Array:
        scores = head.unpad(logits)
        penalties = own.repetition_penalty, own.presence_penalty, own.frequency_penalty
        scores = _if_any(jnp.hstack(penalties), lambda: _penalized(scores, history(), own), scores)
        is_allowed = jnp.unpackbits(allowed, axis=1, count=head.vocab_size, bitorder="little")
        scores = jnp.where(is_allowed | (own.is_masked == 0), scores, -jnp.inf)
        best = argmax(scores)
        drawn = _if_any(own.temperature, lambda: _drawn(scores, own), best)
        return layout.constrain(jnp.where(own.temperature[:, 0] > 0, drawn, best))

    is_plain = (floats == 0).all() & (own.is_masked == 0).all()
    tokens = jax.lax.cond(is_plain, lambda: layout.constrain(argmax(logits)), with_options)
    tokens = jnp.where(own.given[:, 0] > 0, own.given[:, 0].astype(jnp.int32) - 1, tokens)

    def scored() -> tuple[jax.Array, jax.Array]:
        logprobs = jax.nn.log_softmax(head.unpad(logits))
        top, ids = jax.lax.top_k(logprobs, empty.top_ids.shape[1])
        return jnp.hstack(
            [jnp.take_along_axis(logprobs, tokens[:, None], 1, mode="clip"), top]
        ), ids

    empty = Chosen.empty(len(tokens), head.vocab_size)
    scores = _if_any(own.logprobs, scored, (empty.logprobs, empty.top_ids))
    chosen = Chosen(jnp.pad(tokens, (0, most_rows - len(tokens))), *scores)
    return jax.tree.map(layout.constrain, chosen)


def _if_any(options: jax.Array, compute: Any, otherwise: Any) -> Any:
    return jax.lax.cond((options != 0).any(), compute, lambda: otherwise)


def _penalized(scores: Scores, history: Int[Array, "batch capacity"], own: Choice) -> Scores:
    """As in transformers for repeats, and as in OpenAI's API for presence and frequency."""
    positions = jnp.arange(history.shape[1])

    def counts(start: Any) -> jax.Array:
        is_counted = (
            (positions >= start) & (positions < own.prompt_length + own.step) & (history >= 0)
        )
        zeros = jnp.zeros(scores.shape[1], scores.dtype)
        return jax.vmap(lambda ids, ones: zeros.at[ids].add(ones, mode="drop"))(history, is_counted)

    penalty = jnp.where(own.repetition_penalty == 0, 1, own.repetition_penalty)
    scores, new = penalize_repeats(scores, counts(0) > 0, penalty), counts(own.prompt_length)
    return scores - own.presence_penalty * (new > 0) - own.frequency_penalty * new


def _drawn(scores: Scores, own: Choice) -> Int[Array, " batch"]:
    temperature = jnp.where(own.temperature == 0, 1, own.temperature)
    sampler = Sampler(None, None, None, temperature, own.top_k, own.top_p, own.min_p)
    keys = jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(own.seed[:, 0]), own.place[:, 0])
    return draw(sampler.truncate(scores), keys, own.step[:, 0])
