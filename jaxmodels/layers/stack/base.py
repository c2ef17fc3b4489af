"""`BlockStack`: the one call through which a model runs its blocks, however they are stored."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Keyed
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.stack.call import BlockStates, Record
from jaxmodels.layers.state.base import State
from jaxmodels.layers.state.specs import Entry, StateSpec
from jaxmodels.sharding.layout import Layout, pad_to
from jaxmodels.sharding.parameters import Role, Stack, find_nodes, paths_with_role
from jaxmodels.sharding.tokens import constrain_stream, sequence_multiple


class StoredBlock(NamedTuple):
    """A module that holds the weights of one layer or, along leading axes, of several like ones."""

    name: str  # of its attribute in the stack
    module: nnx.Module
    layers: Stack  # those leading axes, and which layer is at each place along them

    @property
    def layer_numbers(self) -> np.ndarray:
        """In the shape of its leading axes. A place that holds no layer has -1."""
        numbers = [-1 if number is None else number for number in self.layers.numbers]
        return np.array(numbers, np.int32).reshape([axis.size for axis in self.layers.axes])


class RunResult(NamedTuple):
    """What a runner returns."""

    x: Hidden
    states: list[BlockStates]  # for each stored block
    records: list[Record]


class StackOutput(NamedTuple):
    hidden_states: list[Hidden]  # each block's input, and then the last one's output
    states: tuple[Entry, ...]  # the cache's new entries
    router_logits: tuple[Float[Array, "batch seq experts"], ...]  # of the blocks that have experts
    attentions: tuple[Float[Array, "batch heads seq keys"], ...]  # if the context asks for them


class BlockStack(Keyed, nnx.Module):
    """Blocks that each map `(x, context, cache)` to `(x, cache)`, and any router logits.

    All but the call are properties, since `nnx.tabulate` and `nnx.capture` trace public methods.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.rematerialize = False  # whether the backward pass computes each block again
        self.key = nnx.data(None)  # for dropout
        self.rows = nnx.data(None)

    def __call__(
        self, x: Hidden, context: Context, states: Sequence[Entry] | None = None
    ) -> StackOutput:
        """`states` are the entries of a cache, in the order of `state_specs`."""
        seq, has_cache = x.shape[1], states is not None
        x, context = _with_even_sequence(self.layout, x, context, has_cache=has_cache)
        x, block_states, records = self._run(x, context, self._by_block(states))

        x, records = jax.tree.map(lambda array: array[:, :seq], (x, records))
        attentions = [weights.swapaxes(1, 2) for record in records for weights in record.attentions]
        new_states = []
        if has_cache:
            new_states = [(block_states[spec.block] or {})[spec.path] for spec in self.state_specs]
        else:  # the keys were padded as the queries were
            attentions = [weights[..., :seq] for weights in attentions]
        return StackOutput(
            hidden_states=[*(record.block_input for record in records), x],
            states=tuple(new_states),
            router_logits=tuple(r.router_logits for r in records if r.router_logits is not None),
            attentions=tuple(attentions),
        )

    def _run(self, x: Hidden, context: Context, states: list[BlockStates]) -> RunResult:
        """Run all the blocks. The result has a record for each layer, in order."""
        raise NotImplementedError

    @property
    def stored_blocks(self) -> list[StoredBlock]:
        """The blocks as they are kept."""
        raise NotImplementedError

    @property
    def single_blocks(self) -> list[nnx.Module]:
        """Each stored block, declared as one layer. If it is stacked, its arrays still are."""
        raise NotImplementedError

    @property
    def is_scanned(self) -> bool:
        return False

    @property
    def blocks_per_device(self) -> int:
        """How many blocks a device runs: all of them, or in a pipeline one stage's."""
        return sum(len(block.layers.numbers) for block in self.stored_blocks)

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        """What a cache must hold: an entry for each state that a stored block declares."""
        specs = []
        for index, block in enumerate(self.stored_blocks):
            # A parameter has its layers before its stages. A cache has them the other way round.
            stack = tuple(reversed(block.layers.axes))
            for path, state in find_nodes(block.module, State).items():
                if (spec := state.spec()) is not None:
                    specs.append(replace(spec, block=index, path=path, stack=stack))
        return tuple(specs)

    def _by_block(self, states: Sequence[Entry] | None) -> list[BlockStates]:
        if states is None:
            return [None for _ in self.stored_blocks]
        by_block: list[dict[str, Entry]] = [{} for _ in self.stored_blocks]
        for spec, entry in zip(self.state_specs, states, strict=True):
            by_block[spec.block][spec.path] = entry
        return list(by_block)


def block_types(blocks: Sequence[nnx.Module]) -> list[int]:
    """For each block, the number of the first that has the same modules and settings."""
    first_of_type: dict[object, int] = {}
    return [
        first_of_type.setdefault(jax.tree.structure(block), number)
        for number, block in enumerate(blocks)
    ]


def block_projections(model: nnx.Module) -> set[str]:
    """The paths of the weights in its blocks that quantization and LoRA take."""
    stacks = tuple(f"{path}." for path in find_nodes(model, BlockStack))
    return {path for path in paths_with_role(model, Role.PROJECTION) if path.startswith(stacks)}


def _with_even_sequence(
    layout: Layout, x: Hidden, context: Context, *, has_cache: bool
) -> tuple[Hidden, Context]:
    """With tokens added at the end, which nothing sees, so that the sequence can be split."""
    seq, multiple = x.shape[1], sequence_multiple(layout)
    if multiple == 1 or seq == 1:
        return x, context
    length = seq + -seq % multiple
    if length > seq:
        context = context.padded_to(length, has_cache=has_cache)
    return constrain_stream(layout, pad_to(x, [len(x), length])), context
