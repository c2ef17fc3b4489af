"""How the options of each row of a step reach the sampler: as one array, since each takes time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxmodels.engine.options import Options
from jaxmodels.engine.sampling import Sampler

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
    wants_logprobs: int = 0
    answer_length: int = 0
    is_masked: int = 0
    forced_id_plus_one: int = 0

    @classmethod
    def of(cls, options: Options, place: int, prompt_length: int) -> "RowOptions":
        """For the first token of an answer."""
        sampler = Sampler.of(options.sampling)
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
            wants_logprobs=options.sampling.logprobs,
        )


GREEDY = RowOptions()
_FLOATS = len(Sampler._fields)


class RowCounts(NamedTuple):
    """The options that are whole numbers, on the device. Each has the shape (batch,)."""

    seed: jax.Array
    place: jax.Array  # among the prompts that share that seed
    prompt_length: jax.Array
    wants_logprobs: jax.Array
    answer_length: jax.Array  # how many new tokens come before the one to sample
    is_masked: jax.Array  # whether only some tokens are allowed
    forced_id_plus_one: jax.Array  # of a token that is only to be scored, or 0 to sample one


def pack(rows: list[RowOptions]) -> np.ndarray:
    table = np.array(rows, np.float64)
    float_bits = table[:, :_FLOATS].astype(np.float32).view(np.uint32)
    return np.hstack([float_bits, table[:, _FLOATS:].astype(np.uint32)])


def unpack(packed: PackedOptions) -> tuple[Sampler, RowCounts]:
    floats = jax.lax.bitcast_convert_type(packed[:, :_FLOATS], jnp.float32)
    return Sampler(*floats.T[..., None]), RowCounts(*packed[:, _FLOATS:].T)


def is_all_greedy(packed: PackedOptions) -> jax.Array:
    """Whether every row just takes its highest logit."""
    floats = jax.lax.bitcast_convert_type(packed[:, :_FLOATS], jnp.float32)
    is_masked = packed[:, RowOptions._fields.index("is_masked")]
    return (floats == 0).all() & (is_masked == 0).all()
