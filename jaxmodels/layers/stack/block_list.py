"""Blocks that are stored apart, and run one after another."""

from collections.abc import Iterable, Sequence
from functools import partial

from flax import nnx

from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.stack.base import BlockStack, RunResult, StoredBlock
from jaxmodels.layers.stack.call import BlockInputs, BlockStates, RunBlock, run_block
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Stack


class BlockList(BlockStack, nnx.List):
    """A list of blocks, which may differ from one another."""

    def __init__(self, blocks: Iterable[nnx.Module], layout: Layout) -> None:
        nnx.List.__init__(self, blocks)
        BlockStack.__init__(self, layout)

    def _run(self, x: Hidden, context: Context, states: list[BlockStates]) -> RunResult:
        run = partial(run_block, layout=self.layout, key=self.key, rematerialize=self.rematerialize)
        return run_in_order(run, self.stored_blocks, x, context, states)

    @property
    def stored_blocks(self) -> list[StoredBlock]:
        return [
            StoredBlock(str(number), block, Stack(axes=(), numbers=(number,)))
            for number, block in enumerate(self)
        ]

    @property
    def single_blocks(self) -> list[nnx.Module]:
        return list(self)

    def __delitem__(self, index: int | slice) -> None:
        super().__delitem__(index)
        # Flax moves the later blocks up, and keeps the last under its old number as well.
        left_behind = str(len(self))
        if hasattr(self, left_behind):
            delattr(self, left_behind)


def run_in_order(
    run: RunBlock,
    blocks: Sequence[StoredBlock],
    x: Hidden,
    context: Context,
    states: Sequence[BlockStates],
) -> RunResult:
    """Run each stored block once. The result has a record for each."""
    new_states, records = [], []
    for block, block_states in zip(blocks, states, strict=True):
        inputs = BlockInputs(x, context, block_states, block.layer_numbers)
        result = run(f"layers.{block.name}", block.module, inputs)
        new_states.append(result.states)
        records.append(result.record(x))
        x = result.x
        context = context.with_shared_keys(result.shared_keys)
    return RunResult(x, new_states, records, context.shared_keys)
