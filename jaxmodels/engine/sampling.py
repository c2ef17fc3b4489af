"""Choosing the next token from logits, on the device."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from jaxmodels.errors import JaxModelsError, is_int, is_number
from jaxmodels.layers.head import Head

Scores = Float[Array, "batch vocab"]
_LARGEST_OPTION = 1e30  # any more does the same, and infinity would make a NaN


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The options apply in this order, as they do in transformers.

    The defaults leave the logits alone and take the likeliest token.

    Attributes:
        repetition_penalty: Above 1, discourages tokens that the prompt or the answer holds.
        min_new_tokens: No EOS is chosen before this many tokens.
        temperature: Divides the logits. 0 is greedy.
        top_k: Keep this many of the likeliest tokens. 0 keeps all.
        top_p: Keep the fewest likeliest tokens whose probabilities reach this sum.
        min_p: Keep tokens at least this fraction as likely as the likeliest.
        eos_token_id: An id, or several, at which a row is finished.
        logprobs: Whether to compute each token's log-probability, before any of these options.
    """

    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    eos_token_id: Any = ()
    logprobs: bool = False

    def __post_init__(self) -> None:
        eos: Any = () if self.eos_token_id is None else self.eos_token_id
        eos = tuple(eos) if isinstance(eos, list | tuple) else (eos,)
        object.__setattr__(self, "eos_token_id", eos)
        demands = {
            "repetition_penalty": (is_number(self.repetition_penalty, 1e-30), "a number above 0"),
            "min_new_tokens": (is_int(self.min_new_tokens, 0), "a whole number of at least 0"),
            "temperature": (is_number(self.temperature, 0), "a number of at least 0"),
            "top_k": (is_int(self.top_k, 0), "a whole number of at least 0"),
            "top_p": (is_number(self.top_p, 0, 1), "between 0 and 1"),
            "min_p": (is_number(self.min_p, 0, 1), "between 0 and 1"),
            "eos_token_id": (all(is_int(id, 0) for id in eos), "a token id or a list of them"),
            "logprobs": (isinstance(self.logprobs, bool), "True or False"),
        }
        if problems := [
            f"{name} must be {demand}, not {getattr(self, name)!r}"
            for name, (met, demand) in demands.items()
            if not met
        ]:
            raise JaxModelsError("These sampling options aren't valid:", problems)
        if self.temperature == 0 and (self.top_k > 1 or self.top_p < 1 or self.min_p > 0):
            raise JaxModelsError("top_k, top_p and min_p need a temperature above 0, such as 1.")


SAMPLING_OPTIONS = tuple(field.name for field in fields(Sampling))


class Sampler(NamedTuple):
    """`Sampling` as arrays, so that a new value needs no new compilation. None is off."""

    eos_token_id: Any
    repetition_penalty: Any
    min_new_tokens: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any

    @classmethod
    def of(cls, sampling: Sampling) -> "Sampler":
        off = Sampling()
        on = {
            name: np.float32(min(getattr(sampling, name), _LARGEST_OPTION))
            for name in cls._fields[1:]
            if getattr(sampling, name) != getattr(off, name)
        }
        if sampling.temperature < 1e-20 or sampling.top_k == 1:
            on = {name: on[name] for name in on.keys() & {"repetition_penalty", "min_new_tokens"}}
        return cls(np.array(sampling.eos_token_id, np.int32), *map(on.get, cls._fields[1:]))

    def is_eos(self, ids: jax.Array) -> jax.Array:
        return (ids[..., None] == self.eos_token_id).any(axis=-1)

    def choose(
        self,
        logits: Scores,
        head: Head,
        seen: Bool[Array, "batch vocab"] | None,
        step: Int[Array, " batch"],
        keys: Key[Array, " batch"],
    ) -> Int[Array, " batch"]:
        """The `step`-th new token of each row, from padded, split logits. NaN gives -1."""
        if seen is not None:
            logits = penalize_repeats(logits, seen, self.repetition_penalty)
        if self.min_new_tokens is not None:
            too_soon = self.is_eos(jnp.arange(logits.shape[-1])) & (
                step[:, None] < self.min_new_tokens
            )
            logits = jnp.where(too_soon, -jnp.inf, logits)
        if self.temperature is None:
            return argmax(logits)
        return draw(self.truncate(head.unpad(logits)), keys, step)

    def truncate(self, logits: Scores) -> Scores:
        """Apply the temperature, and put minus infinity for every token that may not be drawn.

        Each option is one number, or a column with one for each row, where 0 turns it off.
        """
        scores = (logits - logits.max(axis=-1, keepdims=True)) / self.temperature
        scores = _where_on(self.top_k, lambda s: _keep_top(s, jnp.ones_like(s), self.top_k), scores)
        scores = _where_on(
            self.top_p, lambda s: _keep_top(s, jax.nn.softmax(s), self.top_p), scores
        )
        return _where_on(
            self.min_p, lambda s: jnp.where(jnp.exp(s) < self.min_p, -jnp.inf, s), scores
        )


def penalize_repeats(logits: Scores, seen: Bool[Array, "batch vocab"], penalty: Any) -> Scores:
    return jnp.where(seen, logits * jnp.where(logits < 0, penalty, 1 / penalty), logits)


def draw(
    scores: Scores, keys: Key[Array, " batch"], step: Int[Array, " batch"]
) -> Int[Array, " batch"]:
    """From whole, unpadded scores, so that every mesh draws the same noise. NaN gives -1."""
    drawn = jax.vmap(jax.random.categorical)(jax.vmap(jax.random.fold_in)(keys, step), scores)
    return jnp.where(jnp.isnan(scores).any(axis=-1), -1, drawn.astype(jnp.int32))


def argmax(logits: Scores) -> Int[Array, " batch"]:
    """The first highest, or -1 if any overflowed. Checking that apart would cost a collective."""
    bad = ~(logits < jnp.inf)  # NaN too
    ids = jnp.where(bad, -1, jnp.arange(logits.shape[-1], dtype=jnp.int32))

    def better(a: tuple, b: tuple) -> tuple:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(first, a[0], b[0]), jnp.where(first, a[1], b[1])

    start = np.float32(-np.inf), np.int32(0)
    return jax.lax.reduce((jnp.where(bad, jnp.inf, logits), ids), start, better, [1])[1]


def _where_on(option: Any, cut: Callable[[Scores], Scores], scores: Scores) -> Scores:
    """`cut(scores)` in the rows that have the option on. If none has, it isn't computed."""
    if option is None or jnp.ndim(option) == 0:
        return scores if option is None else cut(scores)
    is_on = option > 0
    return jax.lax.cond(is_on.any(), lambda: jnp.where(is_on, cut(scores), scores), lambda: scores)


def _keep_top(scores: Scores, weights: Scores, total: jax.Array) -> Scores:
    """Keep the highest scores until their weights reach `total`. The highest is zero.

    Sorting a vocabulary can cost as much as a small model's step. But a score's distance below
    zero orders like its bits, so the cut can be found a bit at a time, with a sum for each.
    """
    depth = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)

    def try_bit(index: jax.Array, cut: jax.Array) -> jax.Array:
        deeper = cut | (1 << (30 - index))
        above = jnp.where(depth < deeper, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(above < total, deeper, cut)

    cut = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros_like(depth[:, :1]))
    return jnp.where((depth <= cut) | jnp.isnan(scores), scores, -jnp.inf)
