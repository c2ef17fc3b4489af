"""Running a model over rows of uneven length, in batches of a few fixed shapes.

Each shape is compiled once. So a `Batcher` sorts rows by length, pads each batch to one of a few
lengths, and puts the results back in order.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.exactness import as_exact_as_here
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.outputs import Output
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host

Arrays = Any  # a pytree of arrays: for a batch, or on the host for one of its rows

_SHORTEST = 16
# Lengths round up to a power of two. From this many rows on, the padding costs more than
# compiling three more lengths between each two.
_MANY_ROWS = 1000


class Row(Protocol):
    """A tokenized text."""

    @property
    def ids(self) -> Sequence[int]: ...

    @property
    def type_ids(self) -> Sequence[int] | int: ...


class Batch(NamedTuple):
    """The first three arguments of an encoder. Rows are padded on the right."""

    input_ids: np.ndarray
    attention_mask: np.ndarray
    token_type_ids: np.ndarray


def call(model: Model, batch: Batch) -> Output:
    assert callable(model)
    return model(**_arguments(model, batch))


def logits_of(model: Model, batch: Batch) -> jax.Array:
    logits = call(model, batch).logits
    assert logits is not None
    return logits


def _arguments(model: Model, batch: Batch) -> dict[str, np.ndarray]:
    """Those that this model takes. A decoder has no token types."""
    names = "input_ids", *model.input_names
    return {name: array for name, array in batch._asdict().items() if name in names}


class Batcher:
    """Rounds lengths up to a few sizes, and gives each of those one batch size.

    With `fewest_shapes`, as for a server, no shape depends on how many rows there are.
    """

    def __init__(
        self, model: Model, max_length: int, batch_size: int | None, *, fewest_shapes: bool = False
    ) -> None:
        if batch_size is not None:
            require_int("batch_size", batch_size, 1)
        self.model = model
        self.max_length = max_length
        self.batch_size = batch_size
        self._fewest_shapes = fewest_shapes
        self._compiled_shapes: set[tuple[int, int]] = set()
        self._rows_seen = 0

    def run(
        self,
        forward: Callable[..., Arrays],
        rows: Sequence[Row],
        advance: Callable[[int], object],
    ) -> list[Arrays]:
        """Each row's slice of `forward(model, batch)`, in order. `advance` counts finished rows."""
        results: list[Arrays] = [None] * len(rows)
        self._rows_seen += len(rows)

        @as_exact_as_here
        def compute(work: tuple[list[int], Batch]) -> tuple[list[int], Arrays]:
            indices, batch = work
            return indices, to_host(forward(self.model, batch))

        # One batch's matmuls fill the gaps that the other's serial steps leave. Several devices
        # take one batch at a time, since their collectives must all be launched in one order.
        mesh = self.model.layout.mesh
        pool = ThreadPoolExecutor(2 if mesh is None or mesh.size == 1 else 1)
        try:
            for indices, output in pool.map(compute, self._batches(rows)):
                for index, result in zip(indices, _split_rows(output, len(indices)), strict=True):
                    results[index] = result
                advance(len(indices))
        finally:
            pool.shutdown(cancel_futures=True)
        return results

    def _batches(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], Batch]]:
        """Each batch with the indices of its rows: longest first, filled up with shorter ones."""
        lengths = [len(row.ids) for row in rows]
        waiting = sorted(range(len(rows)), key=lambda index: -lengths[index])
        while waiting:
            length = self._padded_length(lengths[waiting[0]])
            height = self._padded_height(len(waiting), length)
            self._compiled_shapes.add((height, length))
            count = min(height, self.batch_size or height)
            indices, waiting = waiting[:count], waiting[count:]
            yield indices, self._padded([rows[index] for index in indices], height, length)

    def _padded(self, rows: Sequence[Row], height: int, length: int) -> Batch:
        # Some tokenizers mark a pair's second text for a model that can't tell the two apart.
        has_types = getattr(self.model.config, "type_vocab_size", 0) > 1
        batch = Batch(*np.zeros((3, height, length), np.int32))
        for place, row in enumerate(rows):
            ids = row.ids
            batch.input_ids[place, : len(ids)] = ids
            batch.attention_mask[place, : len(ids)] = 1
            if has_types:
                batch.token_type_ids[place, : len(ids)] = row.type_ids
        self.model.check_batch(_arguments(self.model, batch))
        return batch

    def _padded_length(self, longest: int) -> int:
        step = max(_SHORTEST, next_power_of_two(longest))
        if self._rows_seen >= _MANY_ROWS and not self._fewest_shapes:
            step //= 8
        return min(longest + -longest % step, self.max_length)

    def _padded_height(self, rows_left: int, length: int) -> int:
        """How many rows a batch of this length has, padding included."""
        layout = self.model.layout
        budget = platform_of(layout).tokens_per_batch * layout.shards("batch")
        full = layout.padded(Axis("batch", self.batch_size or max(1, budget // length)))
        # Once a shape is compiled, filling it with padding is cheaper than compiling another.
        if self._fewest_shapes or (full, length) in self._compiled_shapes:
            return full
        return min(full, layout.padded(Axis("batch", next_power_of_two(rows_left))))


def next_power_of_two(number: int) -> int:
    """The least that isn't below `number`."""
    return 1 << (number - 1).bit_length()


def _split_rows(output: Arrays, count: int) -> list[Arrays]:
    """The first `count` rows of a batch's output. The rest are padding."""
    leaves, structure = jax.tree.flatten(output)
    if any(np.isnan(leaf[:count]).any() for leaf in leaves):
        raise JaxModelsError("The model gave NaN. If it runs in float16, try float32.")
    return [jax.tree.unflatten(structure, [leaf[row] for leaf in leaves]) for row in range(count)]
