"""Pipeline parallelism (Huang et al., 2019) as one program, which all the stages run in step.

Weights and activations have a leading axis of stages. At each tick, every stage takes a microbatch
through its blocks and hands it to the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import FEW_QUERIES
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.tokens import sequence_multiple, sequence_name

_MICROBATCHES_PER_STAGE = 4  # stages then idle for under a fifth of the time


def stage_slots(types: Sequence[int], stages: int) -> list[tuple[int | None, ...]]:
    """For each block that a stage runs, the layer that it is on each stage.

    Stages have the same types of block in the same order. One that has fewer layers, or others,
    leaves some slots empty.
    """
    shares = [share.tolist() for share in np.array_split(np.arange(len(types)), stages)]
    template = reduce(_merged, ([types[layer] for layer in share] for share in shares))

    def fill(share: list[int]) -> list[int | None]:
        return [share.pop(0) if share and types[share[0]] == each else None for each in template]

    slots = zip(*map(fill, shares), strict=True)
    return [slot for slot in slots if slot.count(None) < stages]


def require_stages(layers: int, stages: int) -> None:
    if stages > layers:
        fewer = max(count for count in range(1, layers + 1) if stages % count == 0)
        raise JaxModelsError(
            f"pp={stages} is more stages than the {layers} block(s) of this model. On the same "
            f"devices, use pp={fewer} and {stages // fewer} times the tp."
        )


def microbatch_count(rows_per_device: int, stages: int) -> int:
    size = -(-rows_per_device // (_MICROBATCHES_PER_STAGE * stages))
    return -(-rows_per_device // size)


def chunk_count(seq: int, stages: int, multiple: int = 1) -> int:
    """The microbatches of a prefill, which are spans of its tokens."""
    most = min(_MICROBATCHES_PER_STAGE * stages, seq // (FEW_QUERIES + 1))
    return max((n for n in range(2, most + 1) if seq % (n * multiple) == 0), default=1)


@dataclass(frozen=True)
class Microbatches:
    """A way to cut a batch: by rows, or by tokens where each row has a cache of its own."""

    layout: Layout
    batch: int
    count: int
    by_tokens: bool

    @classmethod
    def of(cls, layout: Layout, x: jax.Array, context: Any, *, has_cache: bool) -> "Microbatches":
        (batch, seq), stages = x.shape[:2], layout.shards("stage")
        rows = batch // layout.shards("batch")
        if not has_cache or (context.page_tables and rows > 1):
            return cls(layout, batch, microbatch_count(rows, stages), by_tokens=False)
        count = chunk_count(seq, stages, sequence_multiple(layout)) if context.mask is None else 1
        return cls(layout, batch, count, by_tokens=True)

    def cut(self, x: jax.Array) -> jax.Array:
        """With a first axis of microbatches. Rows stay on the devices that they came on."""
        if self.by_tokens and self.count > 1 and x.shape[1] > 1:
            return x.reshape(len(x), self.count, -1, *x.shape[2:]).swapaxes(0, 1)
        if self.by_tokens or self.count == 1 or x.shape[:1] != (self.batch,):  # all share it
            return jnp.broadcast_to(x, (self.count, *x.shape))
        copies, rest = self.layout.shards("batch"), x.shape[1:]
        extra = -(self.batch // copies) % self.count
        margins = [(0, 0), (0, extra), *[(0, 0)] * len(rest)]
        even = jnp.pad(x.reshape(copies, -1, *rest), margins, "edge")
        apart = even.reshape(copies, self.count, -1, *rest).swapaxes(0, 1)
        return apart.reshape(self.count, -1, *rest)

    def join(self, x: jax.Array) -> jax.Array:
        if self.by_tokens:
            return jax.lax.collapse(x.swapaxes(0, 1), 1, 3)
        copies, rest = self.layout.shards("batch"), x.shape[2:]
        even = x.reshape(self.count, copies, -1, *rest).swapaxes(0, 1).reshape(copies, -1, *rest)
        return even[:, : self.batch // copies].reshape(self.batch, *rest)

    def from_stage(self, ticks: jax.Array, stage: int) -> jax.Array:
        """The whole batch on every stage, from what each had at each tick: (ticks, stages, ...)."""
        is_it = (jnp.arange(ticks.shape[1]) == stage).reshape(-1, *[1] * (ticks.ndim - 2))
        own = jnp.where(is_it, ticks[stage : stage + self.count], 0)
        return self.join(jax.lax.reduce_sum(own, (1,)))


def run_pipeline(
    through_blocks: Callable, parts: Microbatches, x: jax.Array, context: Any, caches: Any
) -> tuple[jax.Array, Any, Any]:
    """The last stage's output, the new caches, and what the stages recorded at each tick.

    `through_blocks(x, context, caches, rows)` runs all the stages, and returns the same three.
    """
    layout, stages = parts.layout, parts.layout.shards("stage")
    inputs, contexts = jax.tree.map(parts.cut, (x, context))
    rows = jnp.arange(len(x))
    row_numbers = jnp.tile(rows, (parts.count, 1)) if parts.by_tokens else parts.cut(rows)
    axes = "stage", "batch", sequence_name(layout, inputs.shape[2], residual=True)
    # With a copy for each stage, their gradients are summed once, and not at each tick.
    inputs = layout.constrain(inputs[:, None].repeat(stages, axis=1), None, *axes)
    stage = layout.constrain(jnp.arange(stages), "stage")

    def to_next_stage(own: jax.Array) -> jax.Array:
        pairs = [(each, each + 1) for each in range(stages - 1)]
        return jax.lax.ppermute(own, layout.mesh_axes("stage"), pairs)

    def tick(carry: tuple, time: jax.Array) -> tuple:
        # An idle stage works on a real microbatch too, since zeros could give a norm NaN.
        (outputs, caches), turn = carry, time - stage
        is_busy, turn = (turn >= 0) & (turn < parts.count), turn.clip(0, parts.count - 1)
        received = layout.on_each_device(to_next_stage, [axes], axes, check_vma=True)(outputs)
        fresh = inputs[jnp.minimum(time, parts.count - 1)]
        x = jnp.where((is_busy & (stage > 0))[:, None, None, None], received, fresh)
        context, rows = jax.tree.map(lambda each: each[turn], (contexts, row_numbers))
        if any(caches):  # but it must write nothing to its cache
            token_mask = context.tokens.token_mask & is_busy[:, None, None]
            context = context._replace(tokens=context.tokens._replace(token_mask=token_mask))
        y, caches, records = through_blocks(layout.constrain(x, *axes), context, caches, rows)
        y = layout.constrain(y, *axes)
        return (y, caches), (y, records)

    outputs: jax.Array
    records: Any
    start = layout.constrain(jnp.zeros(inputs.shape[1:], x.dtype), *axes), caches
    (_, caches), (outputs, records) = jax.lax.scan(
        tick, start, jnp.arange(parts.count + stages - 1)
    )
    return parts.from_stage(outputs, stages - 1), caches, records


def _merged(first: list[int], second: list[int]) -> list[int]:
    """A short list that has both within it, in order."""
    changes = SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    return [
        each
        for kind, start, stop, other_start, other_stop in changes
        for each in first[start:stop] + ([] if kind == "equal" else second[other_start:other_stop])
    ]
