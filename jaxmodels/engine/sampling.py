"""The sampler: from logits to the next token, on the device.

A user states options in a `Sampling`. A `Sampler` holds them as arrays, and does the work, both
in an engine, where each row has its own, and in `jm.prefill` and `jm.decode_step`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Key

from jaxmodels.errors import JaxModelsError, is_int, is_number
from jaxmodels.layers.head import Head

Scores = Float[Array, "batch vocab"]
Option = jax.Array | np.float32 | None

NO_TOKEN = -1  # what is sampled from logits that aren't finite
_LARGEST_OPTION = 1e30  # any more does the same, and infinity would make a NaN
_GREEDY_TEMPERATURE = 1e-20  # dividing by any less would overflow
_DRAW_GROUP = 256  # tokens


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are sampled. The options apply in this order, as they do in transformers.

    The defaults leave the logits alone and take the likeliest token.

    Attributes:
        repetition_penalty: Above 1, discourages tokens that the prompt or the answer holds.
        min_new_tokens: No EOS is sampled before this many tokens.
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
    eos_token_id: int | Sequence[int] | None = ()
    logprobs: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "eos_token_id", self.eos_ids)  # so that it can be hashed
        requirements = {
            "repetition_penalty": (is_number(self.repetition_penalty, 1e-30), "a number above 0"),
            "min_new_tokens": (is_int(self.min_new_tokens, 0), "a whole number of at least 0"),
            "temperature": (is_number(self.temperature, 0), "a number of at least 0"),
            "top_k": (is_int(self.top_k, 0), "a whole number of at least 0"),
            "top_p": (is_number(self.top_p, 0, 1), "between 0 and 1"),
            "min_p": (is_number(self.min_p, 0, 1), "between 0 and 1"),
            "eos_token_id": (
                all(is_int(id, 0) for id in self.eos_ids),
                "a token id or a list of them",
            ),
            "logprobs": (isinstance(self.logprobs, bool), "True or False"),
        }
        problems = [
            f"{name} must be {requirement}, not {getattr(self, name)!r}"
            for name, (is_met, requirement) in requirements.items()
            if not is_met
        ]
        if problems:
            raise JaxModelsError("These sampling options aren't valid:", problems)
        if self.temperature == 0 and (self.top_k > 1 or self.top_p < 1 or self.min_p > 0):
            raise JaxModelsError("top_k, top_p and min_p need a temperature above 0, such as 1.")

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """`eos_token_id` as a tuple."""
        if self.eos_token_id is None:
            return ()
        if isinstance(self.eos_token_id, list | tuple):
            return tuple(self.eos_token_id)
        return (cast(int, self.eos_token_id),)


SAMPLING_OPTIONS = tuple(field.name for field in fields(Sampling))


class History(NamedTuple):
    """What the penalties need to know of each row's text."""

    is_seen: Bool[Array, "batch vocab"]  # in the prompt or the answer
    answer_counts: Float[Array, "batch vocab"] | None = None  # for presence and frequency


class Sampler(NamedTuple):
    """Sampling options as arrays, so that a new value needs no new compilation.

    An option that is None is off, and is left out of the program. Otherwise it is one number for
    all rows, or a column with a number for each, in which 0 is off. The work for a column is
    skipped, by a branch, when no row has asked for it.
    """

    temperature: Option = None
    top_k: Option = None
    top_p: Option = None
    min_p: Option = None
    repetition_penalty: Option = None
    presence_penalty: Option = None
    frequency_penalty: Option = None

    @classmethod
    def of(cls, sampling: Sampling) -> "Sampler":
        """With one number for all rows, for each option that is on."""

        def option(value: float, *, off: float) -> Option:
            return None if value == off else np.float32(min(value, _LARGEST_OPTION))

        repetition_penalty = option(sampling.repetition_penalty, off=1)
        if sampling.temperature < _GREEDY_TEMPERATURE or sampling.top_k == 1:
            return cls(repetition_penalty=repetition_penalty)
        return cls(
            temperature=option(sampling.temperature, off=0),
            top_k=option(sampling.top_k, off=0),
            top_p=option(max(sampling.top_p, 1e-30), off=1),  # in a column, 0 would turn it off
            min_p=option(sampling.min_p, off=0),
            repetition_penalty=repetition_penalty,
        )

    def sample(
        self,
        logits: Scores,
        head: Head,
        *,
        history: Callable[[], History],
        is_allowed: Bool[Array, "batch vocab"] | None,
        keys: Callable[[], Key[Array, " batch"]],
    ) -> Int[Array, " batch"]:
        """The next token of each row, or NO_TOKEN.

        Args:
            logits: From `head`. If they are padded and split, they stay so unless a row draws.
            head: The model's.
            history: Called only if there is a penalty.
            is_allowed: Which tokens may be sampled, or None for all.
            keys: Called only if there is a temperature.
        """
        return self.choose(self.adjust(logits, history, is_allowed), head, keys)

    def adjust(
        self,
        logits: Scores,
        history: Callable[[], History],
        is_allowed: Bool[Array, "batch vocab"] | None,
    ) -> Scores:
        """The first half of `sample`: the penalties and the mask."""
        penalties = [self.repetition_penalty, self.presence_penalty, self.frequency_penalty]
        scores = _where_on(penalties, lambda: self._penalize(logits, history()), logits)
        return scores if is_allowed is None else jnp.where(is_allowed, scores, -jnp.inf)

    def choose(
        self, scores: Scores, head: Head, keys: Callable[[], Key[Array, " batch"]]
    ) -> Int[Array, " batch"]:
        """The second half."""

        def draw() -> Int[Array, " batch"]:
            # From whole, unpadded scores, so that every mesh draws the same noise.
            kept = self.truncate(head.unpad(scores))
            drawn = jax.vmap(_draw)(keys(), kept)
            return jnp.where(jnp.isnan(kept).any(axis=-1), NO_TOKEN, drawn)

        return _where_on([self.temperature], draw, argmax(scores, head))

    def truncate(self, logits: Scores) -> Scores:
        """Apply the temperature, and put minus infinity for every token that may not be drawn."""
        scores = (logits - logits.max(axis=-1, keepdims=True)) / _or_one(self.temperature)
        cuts = (self.top_k, _keep_top_k), (self.top_p, _keep_top_p), (self.min_p, _keep_min_p)
        for option, cut in cuts:
            if option is not None:
                scores = _where_on([option], partial(cut, scores, option), scores)
        return scores

    def _penalize(self, logits: Scores, history: History) -> Scores:
        """As in transformers for repeats, and as in OpenAI's API for presence and frequency."""
        penalty = _or_one(self.repetition_penalty)
        penalized = logits * jnp.where(logits < 0, penalty, 1 / penalty)
        scores = jnp.where(history.is_seen, penalized, logits)
        counts = history.answer_counts
        if counts is not None and self.presence_penalty is not None:
            scores -= (counts > 0) * self.presence_penalty
        if counts is not None and self.frequency_penalty is not None:
            scores -= counts * self.frequency_penalty
        return scores


def prefer_timestamps(scores: Scores, first: Int[Array, " batch"]) -> Scores:
    """Leave only the ids from `first` on, where they together outweigh each other one. 0 is off."""

    def preferred() -> Scores:
        is_timestamp = jnp.arange(scores.shape[1]) >= first[:, None]
        best_other = scores.max(axis=1, keepdims=True, where=~is_timestamp, initial=-jnp.inf)
        weight = jnp.exp(scores - best_other).sum(axis=1, keepdims=True, where=is_timestamp)
        return jnp.where((weight > 1) & ~is_timestamp, -jnp.inf, scores)

    return _where_on([first[:, None]], preferred, scores)


def fold_in(keys: Key[Array, " batch"], numbers: Int[Array, " batch"]) -> Key[Array, " batch"]:
    """A token's key is its seed's, folded with its prompt's index and then its own."""
    return jax.vmap(jax.random.fold_in)(keys, numbers)


def _draw(key: Key[Array, ""], scores: Float[Array, " vocab"]) -> Int[Array, ""]:
    """A group of tokens first, and then one of its own. The highest score is zero.

    Noise for every token would cost as much as a small model's step. A search of the summed
    probabilities would be cheap too, but there a mesh's rounding would change more of the draws.
    """
    padded = jnp.pad(scores, (0, -len(scores) % _DRAW_GROUP), constant_values=-jnp.inf)
    groups = padded.reshape(-1, _DRAW_GROUP)
    group_key, token_key = jax.random.split(key)
    group = jax.random.categorical(group_key, jnp.log(jnp.exp(groups).sum(axis=1)))
    token = jax.random.categorical(token_key, groups[group])
    return (group * _DRAW_GROUP + token).astype(jnp.int32)


def argmax(logits: Scores, head: Head) -> Int[Array, " batch"]:
    """The first highest of `head`'s logits, or NO_TOKEN if any overflowed."""
    if head.table.layout.shards("vocab") > 1:
        return _argmax_in_one_reduction(logits)
    # Plain reductions are four times as fast on a CPU. Float32 holds any id exactly.
    highest = jnp.where(jnp.isnan(logits), jnp.inf, logits).max(axis=-1, keepdims=True)
    ids = jnp.arange(logits.shape[-1], dtype=jnp.float32)
    first = jnp.where(logits == highest, ids, logits.shape[-1]).min(axis=-1).astype(jnp.int32)
    return jnp.where(highest[:, 0] < jnp.inf, first, NO_TOKEN)


def _argmax_in_one_reduction(logits: Scores) -> Int[Array, " batch"]:
    """For split logits, of which each further reduction would be a collective."""
    is_bad = ~(logits < jnp.inf)  # NaN too
    ids = jnp.where(is_bad, NO_TOKEN, jnp.arange(logits.shape[-1], dtype=jnp.int32))
    candidates = jnp.where(is_bad, jnp.inf, logits), ids
    _, best = jax.lax.reduce(candidates, (np.float32(-np.inf), np.int32(0)), _better, [1])
    return best


def _better(
    first: tuple[jax.Array, jax.Array], second: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (first_score, first_id), (second_score, second_id) = first, second
    wins_tie = (first_score == second_score) & (first_id < second_id)
    is_first = (first_score > second_score) | wins_tie
    return jnp.where(is_first, first_score, second_score), jnp.where(is_first, first_id, second_id)


def _where_on(
    options: list[Option], compute: Callable[[], jax.Array], otherwise: jax.Array
) -> jax.Array:
    """`compute()` in the rows that have any of the options on. If none has, it isn't run."""
    given = [option for option in options if option is not None]
    if not given:
        return otherwise
    if jnp.ndim(given[0]) == 0:
        return compute()
    is_on = (jnp.hstack(given) != 0).any(axis=1, keepdims=jnp.ndim(otherwise) == 2)
    return jax.lax.cond(
        is_on.any(), lambda: jnp.where(is_on, compute(), otherwise), lambda: otherwise
    )


def _or_one(option: Option) -> jax.Array | float:
    """For an option that multiplies or divides, so that it does nothing where it is off."""
    return 1.0 if option is None else jnp.where(option == 0, 1, option)


def _keep_top_k(scores: Scores, top_k: ArrayLike) -> Scores:
    return _keep_highest(scores, jnp.ones_like(scores), top_k)


def _keep_top_p(scores: Scores, top_p: ArrayLike) -> Scores:
    return _keep_highest(scores, jax.nn.softmax(scores), top_p)


def _keep_min_p(scores: Scores, min_p: ArrayLike) -> Scores:
    return jnp.where(jnp.exp(scores) < min_p, -jnp.inf, scores)


def _keep_highest(scores: Scores, weights: Scores, total: ArrayLike) -> Scores:
    """Keep the highest scores until their weights reach `total`. The highest is zero.

    Sorting a vocabulary can cost as much as a small model's step. But a score's distance below
    zero orders like its bits, so the cut can be found a bit at a time, with a sum for each.
    """
    depth = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)

    def try_bit(index: jax.Array, cut: jax.Array) -> jax.Array:
        deeper = cut | (1 << (30 - index))
        weight_above = jnp.where(depth < deeper, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(weight_above < total, deeper, cut)

    cut = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros_like(depth[:, :1]))
    return jnp.where((depth <= cut) | jnp.isnan(scores), scores, -jnp.inf)
