"""Storing like blocks as one module, whose parameters have leading axes of layers or stages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

import jax
from flax import nnx

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.stack.base import BlockStack, StoredBlock
from jaxmodels.layers.stack.call import Record
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Stack
from jaxmodels.sharding.stacking import one_of


class LikeLayers(NamedTuple):
    """Some layers that have like blocks, and the one module that holds all their weights."""

    layers: Stack
    module: nnx.Module


class StackedBlocks(BlockStack):
    """The base of a scan and a pipeline. Its stored blocks are `each`, `each_1`, `each_2`...

    Attributes:
        stacks: For each stored block, the layers that it holds.
        loop_sizes: For each loop of a scan, how many stored blocks its body runs. With (2, 1), one
            loop alternates `each` and `each_1`, and a second runs `each_2`. Empty without a scan.
    """

    def __init__(
        self, layout: Layout, groups: Sequence[LikeLayers], loop_sizes: tuple[int, ...] = ()
    ) -> None:
        super().__init__(layout)
        self.stacks = tuple(group.layers for group in groups)
        self.loop_sizes = loop_sizes
        for index, group in enumerate(groups):
            setattr(self, _attribute(index), group.module)

    @property
    def stored_blocks(self) -> list[StoredBlock]:
        return [
            StoredBlock(_attribute(index), getattr(self, _attribute(index)), layers)
            for index, layers in enumerate(self.stacks)
        ]

    @property
    def single_blocks(self) -> list[nnx.Module]:
        return [one_of(block.module) for block in self.stored_blocks]

    @property
    def is_scanned(self) -> bool:
        return bool(self.loop_sizes)

    def _records_by_layer(
        self, records: Sequence[Record], take: Callable[[tuple[int, ...], jax.Array], jax.Array]
    ) -> list[Record]:
        """From a record for each stored block to a record for each layer, in order.

        `take(place, array)` picks out of a stored block's array the layer at `place` in its stack.
        """
        by_number = {}
        for layers, record in zip(self.stacks, records, strict=True):
            for number, place in layers.places.items():
                by_number[number] = jax.tree.map(partial(take, place), record)
        return [by_number[number] for number in sorted(by_number)]

    def __getitem__(self, index: object) -> NoReturn:
        raise JaxModelsError(
            "Under pp or scan_layers the blocks are stacked in `each`, `each_1` and so on, and are "
            "no list. To get at one block, jm.reshard the model to a mesh without pp, or load it "
            "without scan_layers."
        )


def _attribute(index: int) -> str:
    return f"each_{index}" if index else "each"
