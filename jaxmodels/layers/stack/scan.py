"""`scan_layers`: a loop for each repeating pattern of blocks, so that depth compiles once.

Blocks of the types A B A B A B C become two loops. The first has the pattern (A, B) and three
iterations, and the second has (C,) and one. Each place in a pattern is one stored block, whose
weights are stacked over the iterations.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.kernels.attention import VisibleKeys
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.intermediates import Sown, keep_sown, sown_in
from jaxmodels.layers.linear import with_places
from jaxmodels.layers.stack.base import BlockStack, RunResult, StoredBlock, block_types
from jaxmodels.layers.stack.call import (
    BlockInputs,
    BlockResult,
    BlockStates,
    Record,
    RunBlock,
    run_block,
)
from jaxmodels.layers.stack.stacked import LikeLayers, StackedBlocks
from jaxmodels.layers.user_code import has_users_code
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Stack
from jaxmodels.sharding.stacking import abstract_one_of, one_of, stacked

# For each place in a pattern, the blocks that stand there: A B A B A B is [0, 2, 4] and [1, 3, 5].
Pattern = list[range]


class ScannedBlocks(StackedBlocks):
    """Blocks whose parameters have a leading axis of layers, for `jax.lax.scan`."""

    def _run(self, x: Hidden, context: Context, states: list[BlockStates]) -> RunResult:
        blocks = self.stored_blocks
        # A user's block might change a weight before it is used.
        in_place = platform_of(self.layout).copies_slices and not has_users_code(self)
        in_place &= any(block_states is not None for block_states in states)
        result = run_scanned(
            self._run_layer, blocks, self.loop_sizes, x, context, states, in_place=in_place
        )
        records = self._records_by_layer(result.records, lambda place, array: array[place])
        return result._replace(records=records)

    def _run_layer(self, name: str, sliced: nnx.Module, inputs: BlockInputs) -> BlockResult:
        """`sliced` is a stored block, of whose weights the loop has taken one layer's."""
        block = one_of(sliced)
        result = run_block(
            name, block, inputs, layout=self.layout, key=self.key, rematerialize=self.rematerialize
        )
        keep_sown(sliced, sown_in(block))
        return result


def scanned(stack: BlockStack) -> BlockStack:
    """The abstract `stack`, with each repeating pattern of its blocks stored for one loop."""
    stored = stack.stored_blocks
    if isinstance(stack, StackedBlocks):  # a pipeline, which stays one, with loops in its stages
        cls = type(stack)
        modules = [abstract_one_of(block.module) for block in stored]
    else:
        cls = ScannedBlocks
        modules = [block.module for block in stored]

    patterns = list(_repeating_patterns(block_types(modules)))
    groups = []
    for pattern in patterns:
        for indices in pattern:
            stage_axes = stored[0].layers.axes  # none, unless it is a pipeline
            axes = Axis("layer", len(indices)), *stage_axes
            numbers = tuple(number for index in indices for number in stored[index].layers.numbers)
            layers = Stack(axes, numbers)
            groups.append(LikeLayers(layers, stacked(modules[indices[0]], layers, stack.layout)))
    return cls(stack.layout, groups, loop_sizes=tuple(map(len, patterns)))


def run_scanned(
    run: RunBlock,
    blocks: Sequence[StoredBlock],
    loop_sizes: Sequence[int],
    x: Hidden,
    context: Context,
    states: Sequence[BlockStates],
    *,
    in_place: bool = False,
) -> RunResult:
    """Run each loop in turn. The result has a record for each stored block, of all its layers.

    With `in_place`, linear layers may read their weights from the stacks, and not from slices.
    """
    new_states: list[BlockStates] = []
    records: list[Record] = []
    for start, stop in pairwise(accumulate(loop_sizes, initial=0)):
        result = _run_loop(run, blocks[start:stop], x, context, states[start:stop], in_place)
        new_states += result.states
        records += result.records
        x = result.x
        context = context.with_shared_keys(result.shared_keys or {})
    return RunResult(x, new_states, records, context.shared_keys)


class _Carry(NamedTuple):
    x: Hidden
    states: list[BlockStates]  # carried whole and updated in place. As outputs they would be copied


class _Iteration(NamedTuple):
    """What differs between the iterations of a loop."""

    scan_index: jax.Array
    layers: list[jax.Array]  # the layer's number, for each place in the pattern
    modules: list[nnx.Module]  # and its weights


class _IterationResult(NamedTuple):
    records: list[Record]
    sown: list[Sown]
    shared_keys: dict[str, VisibleKeys]


def _run_loop(
    run: RunBlock,
    blocks: Sequence[StoredBlock],
    x: Hidden,
    context: Context,
    states: Sequence[BlockStates],
    in_place: bool,
) -> RunResult:
    """Run one loop, whose pattern is `blocks`."""

    def run_pattern(carry: _Carry, iteration: _Iteration) -> tuple[_Carry, _IterationResult]:
        x = carry.x
        new_states, records = [], []
        shared_keys: dict[str, VisibleKeys] = {}
        sliced = iteration.modules
        if in_place:
            sliced = list(map(partial(with_places, index=iteration.scan_index), sliced, modules))
        places = zip(sliced, iteration.layers, carry.states, strict=True)
        for module, layer, block_states in places:
            inputs = BlockInputs(x, context, block_states, layer, iteration.scan_index)
            result = run("layers.each", module, inputs)
            new_states.append(result.states)
            records.append(result.record(x))
            shared_keys |= result.shared_keys
            x = result.x.astype(x.dtype)  # a loop's carry keeps its dtype
        sown = [sown_in(module) for module in sliced]
        return _Carry(x, new_states), _IterationResult(records, sown, shared_keys)

    layers = [jnp.asarray(block.layer_numbers) for block in blocks]
    modules = [block.module for block in blocks]
    iterations = _Iteration(jnp.arange(len(layers[0])), layers, modules)
    last, results = jax.lax.scan(run_pattern, _Carry(x, list(states)), iterations)
    for module, sown in zip(modules, results.sown, strict=True):
        keep_sown(module, sown)
    # A block that shares keys has a name that no other shares under. So no block is like it, and
    # its loop has just one iteration.
    shared_keys = jax.tree.map(lambda array: array[0], results.shared_keys)
    return RunResult(last.x, last.states, results.records, shared_keys)


def _repeating_patterns(types: Sequence[int]) -> Iterator[Pattern]:
    """Cover the blocks in order, each time with the pattern whose repeats reach farthest."""
    start = 0
    while start < len(types):
        rest = types[start:]
        best_period, best_repeats = 1, 1
        for period in range(1, len(rest) // 2 + 1):
            repeats = _count_repeats(rest, period)
            if repeats > 1 and repeats * period > best_repeats * best_period:
                best_period, best_repeats = period, repeats
        stop = start + best_period * best_repeats
        yield [range(start + place, stop, best_period) for place in range(best_period)]
        start = stop


def _count_repeats(types: Sequence[int], period: int) -> int:
    """How many times in a row `types` begins with its first `period` items."""
    repeats = 1
    while types[repeats * period : (repeats + 1) * period] == types[:period]:
        repeats += 1
    return repeats
