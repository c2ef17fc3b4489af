"""Storing like blocks as one module, whose parameters have leading axes of layers or stages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import jax
from flax import nnx

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.stack.base import BlockStack, StoredBlock
from jaxmodels.layers.stack.call import Record
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Stack
from jaxmodels.sharding.stacking import one_of

Group = tuple[Stack, nnx.Module]  # some like layers, and the module that holds all their weights


class StackedBlocks(BlockStack):
    """What a scan and a pipeline share. Its modules are called `each`, `each_1`, `each_2`..."""

    def __init__(
        self, layout: Layout, groups: Sequence[Group], loop_sizes: tuple[int, ...] = ()
    ) -> None:
        super().__init__(layout)
        self.stacks = tuple(layers for layers, _ in groups)
        # If it is scanned, how many of the modules each loop takes turns with.
        self.loop_sizes = loop_sizes
        for index, (_, module) in enumerate(groups):
            setattr(self, _attribute(index), module)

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
        """From each module's record to each layer's. `take` gets a layer's place, and an array."""
        by_number = {
            number: jax.tree.map(partial(take, place), record)
            for layers, record in zip(self.stacks, records, strict=True)
            for number, place in layers.places.items()
        }
        return [by_number[number] for number in sorted(by_number)]

    def __getitem__(self, index: object) -> NoReturn:
        raise JaxModelsError(
            "Under pp or scan_layers the blocks are stacked in `each`, `each_1` and so on, and are "
            "no list. To get at one block, jm.reshard the model to a mesh without pp, or load it "
            "without scan_layers."
        )


def _attribute(index: int) -> str:
    return f"each_{index}" if index else "each"
