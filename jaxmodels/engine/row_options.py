"""How the options of each row of a step reach the sampler: as one array, since each takes time."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxmodels.engine.options import MOST_BIASES, Options
from jaxmodels.engine.sampling import Sampler, Scores

PackedOptions = UInt32[Array, "batch options"]


class RowOptions(NamedTuple):
    """One row's, on the host. With the defaults, it takes the likeliest token."""

    # The fields of a `Sampler`, in its order.
    temperature: float = 0
    top_k: float = 0
    top_p: float = 0
    min_p: float = 0
    repetition_penalty: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    # The fields of `RowCounts`, in its order.
    seed: int = 0
    place: int = 0
    prompt_length: int = 0
    wanted_logprobs: int = 0  # how many: that of the token, and then those of the likeliest
    answer_length: int = 0
    is_masked: int = 0
    forced_id_plus_one: int = 0
    is_biased: int = 0
    tempers_logprobs: int = 0
    is_beam: int = 0
    first_timestamp: int = 0

    @classmethod
    def of(cls, options: Options, place: int, prompt_length: int) -> "RowOptions":
        """For the first token of an answer."""
        sampler, timestamps = Sampler.of(options.sampling), options.rules.timestamps
        is_beam = options.beams.num_beams > 1
        return cls(
            temperature=float(sampler.temperature or 0),
            top_k=float(sampler.top_k or 0),
            top_p=float(sampler.top_p or 0),
            min_p=float(sampler.min_p or 0),
            repetition_penalty=float(sampler.repetition_penalty or 0),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            seed=options.seed,
            place=place,
            prompt_length=prompt_length,
            wanted_logprobs=is_beam or options.sampling.logprobs * (1 + options.top_logprobs),
            is_beam=is_beam,
            first_timestamp=0 if timestamps is None else timestamps.first,
            is_biased=bool(options.logit_bias),
        )


GREEDY = RowOptions()
_FLOATS = len(Sampler._fields)
_SCALARS = len(RowOptions._fields)  # after those come the biased ids, and then their biases


class RowCounts(NamedTuple):
    """The options that are whole numbers, on the device. Each has the shape (batch,)."""

    seed: jax.Array
    place: jax.Array  # among the prompts that share that seed
    prompt_length: jax.Array
    wanted_logprobs: jax.Array
    answer_length: jax.Array  # how many new tokens come before the one to sample
    is_masked: jax.Array  # whether only some tokens are allowed
    forced_id_plus_one: jax.Array  # of a token that is only to be scored, or 0 to sample one
    is_biased: jax.Array  # whether it has a `logit_bias`
    tempers_logprobs: jax.Array  # whether its log-probabilities are at its temperature
    is_beam: jax.Array  # whether it wants its best tokens, with their scores
    first_timestamp: jax.Array  # the id, or 0 if the row follows no `Timestamps`


def pack(rows: list[RowOptions], biases: Mapping[int, Mapping[int, float]]) -> np.ndarray:
    """`biases` has the `logit_bias` of each row that has one."""
    table = np.array(rows, np.float64)
    packed = np.zeros((len(rows), _SCALARS + 2 * MOST_BIASES), np.uint32)
    packed[:, :_FLOATS] = _float_bits(table[:, :_FLOATS])
    packed[:, _FLOATS:_SCALARS] = table[:, _FLOATS:]
    for row, bias in biases.items():
        ids, values = packed[row, _SCALARS:].reshape(2, MOST_BIASES)
        ids[: len(bias)] = list(bias)
        values[: len(bias)] = _float_bits(np.array(list(bias.values())))
    return packed


def unpack(packed: PackedOptions) -> tuple[Sampler, RowCounts]:
    floats = jax.lax.bitcast_convert_type(packed[:, :_FLOATS], jnp.float32)
    return Sampler(*floats.T[..., None]), RowCounts(*packed[:, _FLOATS:_SCALARS].T)


def with_bias(logits: Scores, packed: PackedOptions) -> Scores:
    """Each row's `logit_bias` is added. If no row has one, no work is done."""

    @jax.vmap
    def dense(ids: jax.Array, bits: jax.Array) -> jax.Array:
        values = jax.lax.bitcast_convert_type(bits, jnp.float32)
        return jnp.zeros(logits.shape[1], jnp.float32).at[ids].add(values)

    ids, bits = jnp.split(packed[:, _SCALARS:], 2, axis=1)
    is_biased = unpack(packed)[1].is_biased != 0
    return jax.lax.cond(is_biased.any(), lambda: logits + dense(ids, bits), lambda: logits)


def needed_sampler(packed: PackedOptions) -> jax.Array:
    """0 if every row takes its highest logit, 1 if some have just a temperature, and else 2."""
    is_on = jax.lax.bitcast_convert_type(packed[:, :_FLOATS], jnp.float32) != 0
    has_temperature, has_others = is_on[:, 0].any(), is_on[:, 1:].any()
    _, counts = unpack(packed)
    has_others |= (counts.is_masked | counts.is_biased | counts.is_beam).any()
    return jnp.where(has_others, 2, has_temperature)


def _float_bits(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.float32).view(np.uint32)
