"""Rotary position embeddings (Su et al., 2021), and the scalings that stretch them.

`Rotary` has a model's settings. Once in each pass it turns the positions into a `Rotation`, which
every attention layer applies to its queries and keys.
"""

import math
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmodels.errors import is_int, is_number, unknown
from jaxmodels.pytrees import tuple_pytree

Heads = Float[Array, "batch seq kv_heads heads head_dim"]

_REQUIRED_FIELDS = {  # by rope_type
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}


@tuple_pytree(static=1)
class Rotation(NamedTuple):
    """The angle of each pair of channels at each position. Channels past the pairs don't turn."""

    cos: Float[Array, "batch seq pairs"]
    sin: Float[Array, "batch seq pairs"]
    query_scale: Float[Array, "batch seq"] | None
    interleaved: bool  # as in `Rotary`

    @classmethod
    def at(
        cls, angles: Float[Array, "batch seq pairs"], *, interleaved: bool = False
    ) -> "Rotation":
        """For a layer that works out its own angles, as from a patch's row and column."""
        cos, sin = _computed_once(jnp.cos(angles)), _computed_once(jnp.sin(angles))
        return cls(cos, sin, None, interleaved)

    def __call__(self, x: Heads) -> Heads:
        cos, sin = self.cos[:, :, None, None], self.sin[:, :, None, None]
        turning, still = jnp.split(x.astype(jnp.float32), [2 * cos.shape[-1]], axis=-1)
        if self.interleaved:
            pairs, pair_axis = turning.reshape(*x.shape[:-1], -1, 2), -1
        else:
            pairs, pair_axis = turning.reshape(*x.shape[:-1], 2, -1), -2
        first, second = jnp.unstack(pairs, axis=pair_axis)
        turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], pair_axis)
        return jnp.concatenate([turned.reshape(turning.shape), still], axis=-1).astype(x.dtype)

    def of_queries(self, q: Heads) -> Heads:
        """Rotated, and in some models lengthened by their position."""
        if self.query_scale is None:
            return self(q)
        return (self(q) * self.query_scale[:, :, None, None, None]).astype(q.dtype)


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Rotary settings. From `rope_type` on, the fields are transformers' `rope_parameters`."""

    head_dim: int  # how many of a head's channels turn
    max_position_embeddings: int
    interleaved: bool  # whether pairs are neighbours, or one from each half of those channels
    clockwise: bool = False  # whether they turn the opposite way to the usual one
    query_growth: float = 0.0  # how fast queries lengthen past the trained length
    # How many pairs follow a token's time, row and column, taking turns. See image_tokens.py.
    sections: tuple[int, int, int] | None = None
    rope_type: str = "default"
    rope_theta: float = 10_000.0
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    attention_factor: float | None = None
    partial_rotary_factor: float = 1.0
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    def __call__(
        self,
        positions: Int[Array, "batch seq"],
        documents: Int[Array, "batch seq"] | None = None,
        lengths: Int[Array, "batch seq"] | None = None,
        offsets: Int[Array, "batch seq 3"] | None = None,
    ) -> Rotation:
        """Some scalings depend on the text's `lengths`. By default, it ends with these tokens.

        With `sections`, a token's time, row and column are its position plus its `offsets`.
        """
        if lengths is None:
            lengths = _last_positions(positions, documents) + 1
        by_pair = positions[..., None]
        if offsets is not None and self.sections is not None:
            by_pair += offsets[..., _axis_of_each_pair(self.sections, self.head_dim // 2)]
        angles = by_pair.astype(jnp.float32) * self._frequencies(lengths[..., None])
        cos = jnp.cos(angles) * self._amplitude
        sin = jnp.sin(angles) * self._amplitude
        if self.clockwise:
            sin = -sin
        query_scale = None
        if self.query_growth:
            query_scale = 1 + self.query_growth * jnp.log1p(positions // self._trained_length)
        return Rotation(_computed_once(cos), _computed_once(sin), query_scale, self.interleaved)

    @property
    def context_length(self) -> int:
        """The longest sequence that these settings are meant for."""
        if self.rope_type in ("linear", "dynamic", "yarn"):
            return max(self.max_position_embeddings, int(self._trained_length * self._stretch))
        return self.max_position_embeddings

    @property
    def stable_length(self) -> int:
        """Up to this length, a token's angles don't depend on how many tokens follow it."""
        depends_on_length = self.rope_type in ("dynamic", "longrope")
        return self._trained_length if depends_on_length else self.context_length

    def problems(self) -> list[str]:
        """What is wrong with these settings, a line for each."""
        rope_type = self.rope_type
        if not isinstance(rope_type, str) or rope_type not in _REQUIRED_FIELDS:
            return [unknown("rope_type", rope_type, _REQUIRED_FIELDS)]
        missing = [name for name in _REQUIRED_FIELDS[rope_type] if not getattr(self, name)]
        problems = [f"rope_type {rope_type!r} needs {name}" for name in missing]
        problems += self._problems_with_numbers()
        if self.sections is not None and not _are_sections(self.sections):
            problems.append(f"mrope_section must list three counts, not {self.sections!r}")
        if self.head_dim % 2:
            problems.append(f"head_dim must be even for rotary embeddings, not {self.head_dim}")
        if self.partial_rotary_factor != 1 and rope_type != "proportional":
            problems.append("partial_rotary_factor is supported only with rope_type 'proportional'")
        return problems

    def _problems_with_numbers(self) -> list[str]:
        problems, pairs = [], self.head_dim // 2
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            is_no_number = name in ("interleaved", "sections", "rope_type", "truncate")
            if is_no_number or value == field.default:
                continue
            if isinstance(field.default, tuple):
                is_list = isinstance(value, tuple) and all(map(_is_positive, value))
                if not is_list or len(value) != pairs:
                    problems.append(f"{name} must list {pairs} positive numbers, one for each pair")
            elif not _is_positive(value):
                problems.append(f"{name} must be a positive number, not {value!r}")
        return problems

    @property
    def _trained_length(self) -> int:
        """The context before any scaling. As in transformers, dynamic has no original length."""
        if self.rope_type == "dynamic":
            return self.max_position_embeddings
        return self.original_max_position_embeddings or self.max_position_embeddings

    @property
    def _stretch(self) -> float:
        """How many times longer the scaling makes the context."""
        return self.factor or self.max_position_embeddings / self._trained_length

    def _frequencies(self, lengths: jax.Array) -> jax.Array | np.ndarray:
        """Radians per position for each pair, in rows that are `lengths` tokens long."""
        dim, trained, stretch = self.head_dim, self._trained_length, self._stretch
        exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
        plain = 1 / self.rope_theta**exponents
        match self.rope_type:
            case "linear":
                return plain / stretch
            case "proportional":
                turning = np.arange(dim // 2) < int(self.partial_rotary_factor * dim // 2)
                return np.where(turning, plain / (self.factor or 1), 0)
            case "dynamic":
                growth = stretch * jnp.maximum(lengths, trained) / trained - (stretch - 1)
                return 1 / (self.rope_theta * growth ** (dim / (dim - 2))) ** exponents
            case "longrope":
                short, long = np.array([self.short_factor, self.long_factor], np.float32)
                return plain / jnp.where(lengths > trained, long, short)
            case "llama3":
                turns = trained * plain / (2 * math.pi)
                kept = _ramp(turns, self.low_freq_factor, self.high_freq_factor)
                return plain * kept + plain / stretch * (1 - kept)
            case "yarn":
                kept = 1 - _ramp(np.arange(dim // 2, dtype=np.float32), *self._yarn_band())
                return plain * kept + plain / stretch * (1 - kept)
        return plain

    def _yarn_band(self) -> tuple[float, float]:
        """The pairs that turn `beta_fast` and `beta_slow` times within the trained length."""

        def pair_that_makes(turns: float) -> float:
            positions_per_radian = self._trained_length / math.tau / turns
            return self.head_dim / 2 * math.log(positions_per_radian, self.rope_theta)

        low, high = pair_that_makes(self.beta_fast), pair_that_makes(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, self.head_dim - 1)

    @property
    def _amplitude(self) -> float:
        """YaRN and LongRoPE also sharpen attention, by lengthening queries and keys."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        log_stretch = math.log(max(self._stretch, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + log_stretch / math.log(self._trained_length))
        if self.mscale and self.mscale_all_dim:
            return (10 + self.mscale * log_stretch) / (10 + self.mscale_all_dim * log_stretch)
        return 1 + log_stretch / 10


def as_rotaries(rotary: Rotary | tuple[Rotary, ...] | None) -> tuple[Rotary, ...]:
    """A model's `rotary` attribute, which may hold none, one or several."""
    if rotary is None:
        return ()
    return rotary if isinstance(rotary, tuple) else (rotary,)


def has_sections(rotary: Rotary | tuple[Rotary, ...] | None) -> bool:
    """Whether a model with this `rotary` gives an image's tokens positions on a grid."""
    return any(member.sections is not None for member in as_rotaries(rotary))


def _axis_of_each_pair(sections: tuple[int, int, int], pairs: int) -> np.ndarray:
    """0 for time, 1 for the row and 2 for the column. Time has all that the others leave."""
    turn, axis = np.divmod(np.arange(pairs), 3)
    return np.where(turn < np.array(sections)[axis], axis, 0)


def _are_sections(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 3 and all(is_int(n, 0) for n in value)


def _computed_once(x: jax.Array) -> jax.Array:
    """XLA would repeat the sines in each head of each layer, but it never repeats a matmul."""
    return jnp.matmul(x, np.eye(x.shape[-1], dtype=x.dtype), precision="highest")


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """Rises from 0 at `low` to 1 at `high`."""
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)


def _is_positive(value: object) -> bool:
    return is_number(value, 1e-30)


def _last_positions(positions: jax.Array, documents: jax.Array | None) -> jax.Array:
    """Of each row, or in packed rows of each token's own document."""
    if documents is None:
        return positions.max(axis=1, keepdims=True)
    last_in_a_row = partial(jax.ops.segment_max, num_segments=positions.shape[1] + 1)
    last_by_document = jax.vmap(last_in_a_row)(positions, documents)
    return jnp.take_along_axis(last_by_document, documents, axis=1)
