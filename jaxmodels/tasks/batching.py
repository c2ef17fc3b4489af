"""Running a model over rows of uneven length, in batches of a few fixed shapes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.base import Model
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host

# Lengths round up to a power of two. From this many rows on, the padding costs more than
# compiling three more lengths between each two.
_MANY_ROWS = 1000


class Batch(NamedTuple):
    """The first three arguments of an encoder."""

    input_ids: Any
    attention_mask: Any
    token_type_ids: Any


def call(model: Any, batch: Batch) -> Any:
    return model(**_inputs(model, batch))


def _inputs(model: Model, batch: Batch) -> dict[str, Any]:
    """A decoder takes no token types."""
    names = "input_ids", *model.input_names
    return {name: x for name, x in batch._asdict().items() if name in names}


class Batcher:
    """Rounds lengths up to a few sizes, and gives each of those one batch size.

    With `fewest_shapes`, as for a server, no shape depends on how many rows there are.
    """

    def __init__(
        self, model: Model, max_length: int, batch_size: int | None, *, fewest_shapes: bool = False
    ) -> None:
        if batch_size is not None:
            require_int("batch_size", batch_size, 1)
        self.model, self.max_length, self.batch_size = model, max_length, batch_size
        self._used: set[tuple[int, int]] = set()
        self._rows_seen, self._fewest_shapes = 0, fewest_shapes

    def run(
        self,
        forward: Callable[[Any, Batch], Any],
        rows: Sequence[Any],
        advance: Callable[[int], Any],
    ) -> list[Any]:
        """Each row's slice of what `forward` returns, in order. Rows have `ids` and `type_ids`."""
        results: list[Any] = [None] * len(rows)
        self._rows_seen += len(rows)

        def compute(work: tuple[list[int], Batch]) -> Any:
            return work[0], to_host(forward(self.model, work[1]))

        # One batch's matmuls fill the gaps that the other's serial steps leave. Several devices
        # take one batch at a time, since their collectives must all be launched in one order.
        mesh = self.model.layout.mesh
        pool = ThreadPoolExecutor(2 if mesh is None or mesh.size == 1 else 1)
        try:
            for indices, output in pool.map(compute, self._batches(rows)):
                leaves, structure = jax.tree.flatten(output)
                if any(np.isnan(leaf[: len(indices)]).any() for leaf in leaves):
                    raise JaxModelsError("The model gave NaN. If it runs in float16, try float32.")
                for place, index in enumerate(indices):
                    results[index] = jax.tree.unflatten(structure, [leaf[place] for leaf in leaves])
                advance(len(indices))
        finally:
            pool.shutdown(cancel_futures=True)
        return results

    def _batches(self, rows: Sequence[Any]) -> Iterator[tuple[list[int], Batch]]:
        """Longest first, each batch filled up with the next shorter rows."""
        lengths = [len(row.ids) for row in rows]
        order = sorted(range(len(rows)), key=lambda i: -lengths[i])
        # Some tokenizers mark a pair's second text for a model that can't tell the two apart.
        has_types = getattr(self.model.config, "type_vocab_size", 0) > 1
        while order:
            shape = self._shape(len(order), lengths[order[0]])
            indices = order[: min(shape[0], self.batch_size or shape[0])]
            order = order[len(indices) :]
            batch = Batch(*np.zeros((3, *shape), np.int32))
            for place, i in enumerate(indices):
                types = rows[i].type_ids if has_types else 0
                for array, values in zip(batch, (rows[i].ids, 1, types), strict=True):
                    array[place, : lengths[i]] = values
            self.model.check_batch(_inputs(self.model, batch))
            yield indices, batch

    def _shape(self, rows_left: int, longest: int) -> tuple[int, int]:
        layout = self.model.layout
        power = max(16, 1 << (longest - 1).bit_length())
        step = power // 8 if self._rows_seen >= _MANY_ROWS and not self._fewest_shapes else power
        length = min(longest + -longest % step, self.max_length)
        budget = platform_of(layout).tokens_per_batch * layout.shards("batch")
        full = layout.padded(Axis("batch", self.batch_size or max(1, budget // length)))
        # Once it is compiled, padding rows is cheaper than compiling another.
        if (full, length) not in self._used and not self._fewest_shapes:
            full = min(full, layout.padded(Axis("batch", 1 << (rows_left - 1).bit_length())))
        self._used.add((full, length))
        return full, length
