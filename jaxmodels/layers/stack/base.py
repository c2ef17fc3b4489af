"""`BlockStack`: the one call through which a model runs its blocks, however they are stored."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import VisibleKeys
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Keyed
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.stack.call import BlockStates, Record
from jaxmodels.layers.state.base import State
from jaxmodels.layers.state.per_token import TokenState
from jaxmodels.layers.state.specs import Entry, StateSpec
from jaxmodels.sharding.layout import Layout, pad_to
from jaxmodels.sharding.parameters import Role, Stack, find_nodes, paths_with_role
from jaxmodels.sharding.tokens import constrain_stream, sequence_multiple


class StoredBlock(NamedTuple):
    """A module that holds the weights of one layer or, along leading axes, of several like ones."""

    name: str  # the attribute of the `BlockStack` that holds it
    module: nnx.Module
    layers: Stack  # those leading axes, and which layer is at each place along them

    @property
    def layer_numbers(self) -> np.ndarray:
        """The layer at each place along the leading axes, or -1 where a place is empty."""
        numbers = [-1 if number is None else number for number in self.layers.numbers]
        return np.array(numbers, np.int32).reshape([axis.size for axis in self.layers.axes])


class RunResult(NamedTuple):
    """What comes of running several stored blocks in turn."""

    x: Hidden
    states: list[BlockStates]  # for each stored block
    records: list[Record]
    shared_keys: dict[str, VisibleKeys] | None = None  # all that they have shared, by name


class StackOutput(NamedTuple):
    hidden_states: list[Hidden]  # each block's input, and then the last one's output
    states: tuple[Entry, ...]  # the cache's new entries
    router_logits: tuple[Float[Array, "batch seq experts"], ...]  # of the blocks that have experts
    chosen_experts: tuple[Int[Array, "batch seq top_k"], ...]  # if the context asks for the logits
    attentions: tuple[Float[Array, "batch heads seq keys"], ...]  # if the context asks for them
    cross_attentions: tuple[Float[Array, "batch heads seq keys"], ...] = ()  # likewise


class BlockStack(Keyed, nnx.Module):
    """A model's blocks, called as one. Subclasses decide how they are stored and run.

    A block maps `(x, context, cache)` to `(x, cache)`, or with experts to `(x, cache, logits)`.

    The accessors are properties, since `nnx.tabulate` and `nnx.capture` trace every public method.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.rematerialize = False  # whether the backward pass computes each block again
        # Both are as `Keyed` describes them, and None unless dropout is on.
        self.key = nnx.data(None)
        self.rows = nnx.data(None)

    def __call__(
        self, x: Hidden, context: Context, states: Sequence[Entry] | None = None
    ) -> StackOutput:
        """Run every layer. `states` are a cache's entries, in the order of `state_specs`."""
        _require_one_source_for_shared_keys(self.stored_blocks)
        seq = x.shape[1]
        has_cache = states is not None
        x, context = _padded_for_sharding(self.layout, x, context, has_cache=has_cache)

        x, block_states, records, _ = self._run(x, context, self._states_by_block(states))

        x, records = jax.tree.map(lambda array: array[:, :seq], (x, records))  # without the padding
        attentions = [weights.swapaxes(1, 2) for record in records for weights in record.attentions]
        if not has_cache:  # the keys are then the same tokens as the queries, and were padded too
            attentions = [weights[..., :seq] for weights in attentions]
        router_logits = [record.router_logits for record in records]
        return StackOutput(
            hidden_states=[*(record.block_input for record in records), x],
            states=self._states_in_cache_order(block_states) if has_cache else (),
            router_logits=tuple(logits for logits in router_logits if logits is not None),
            chosen_experts=tuple(chosen for record in records for chosen in record.chosen_experts),
            attentions=tuple(attentions),
            cross_attentions=tuple(
                weights.swapaxes(1, 2) for record in records for weights in record.cross_attentions
            ),
        )

    def _run(self, x: Hidden, context: Context, states: list[BlockStates]) -> RunResult:
        """Run all the blocks. The result has a record for each layer, in order."""
        raise NotImplementedError

    @property
    def stored_blocks(self) -> list[StoredBlock]:
        """The modules that hold the weights, in the order in which they run."""
        raise NotImplementedError

    @property
    def single_blocks(self) -> list[nnx.Module]:
        """The stored blocks, with each parameter's declaration describing a single layer.

        This is for inspecting a block, and not for calling it: stacked arrays stay stacked.
        """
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
            # A parameter's leading axes are (layers, stages), and a cache's are (stages, layers).
            stack = tuple(reversed(block.layers.axes))
            for path, state in find_nodes(block.module, State).items():
                spec = state.spec()
                if spec is not None:
                    specs.append(replace(spec, block=index, path=path, stack=stack))
        return tuple(specs)

    def _states_by_block(self, states: Sequence[Entry] | None) -> list[BlockStates]:
        """From a cache's flat list of entries to a dict of them for each stored block."""
        if states is None:
            return [None for _ in self.stored_blocks]
        by_block: list[dict[str, Entry]] = [{} for _ in self.stored_blocks]
        for spec, entry in zip(self.state_specs, states, strict=True):
            by_block[spec.block][spec.path] = entry
        return list(by_block)

    def _states_in_cache_order(self, by_block: Sequence[BlockStates]) -> tuple[Entry, ...]:
        """The inverse of `_states_by_block`, when there is a cache."""
        entries = []
        for spec in self.state_specs:
            block_states = by_block[spec.block]
            assert block_states is not None
            entries.append(block_states[spec.path])
        return tuple(entries)


def _require_one_source_for_shared_keys(blocks: Sequence[StoredBlock]) -> None:
    """A scan relies on this: a block that shares its keys is like no other."""
    layers_by_name = Counter[str]()
    for block in blocks:
        for state in find_nodes(block.module, TokenState).values():
            if state.shared_as is not None:
                layers_by_name[state.shared_as] += len(block.layers.places)
    for name, count in layers_by_name.items():
        if count > 1:
            raise JaxModelsError(
                f"{count} layers share their keys as {name!r}. Give each a name of its own."
            )


def block_types(blocks: Sequence[nnx.Module]) -> list[int]:
    """A label for each block, equal for like blocks: the number of the first block like it."""
    first_of_type: dict[object, int] = {}
    return [
        first_of_type.setdefault(jax.tree.structure(block), number)
        for number, block in enumerate(blocks)
    ]


def block_projections(model: nnx.Module) -> set[str]:
    """The paths of the projections in the model's blocks, which quantization and LoRA apply to."""
    stacks = tuple(f"{path}." for path in find_nodes(model, BlockStack))
    return {path for path in paths_with_role(model, Role.PROJECTION) if path.startswith(stacks)}


def _padded_for_sharding(
    layout: Layout, x: Hidden, context: Context, *, has_cache: bool
) -> tuple[Hidden, Context]:
    """Add masked tokens at the end, until the sequence divides among the devices that split it."""
    seq, multiple = x.shape[1], sequence_multiple(layout)
    if multiple == 1 or seq == 1:
        return x, context
    length = seq + -seq % multiple
    if length > seq:
        context = context.padded_to(length, has_cache=has_cache)
    return constrain_stream(layout, pad_to(x, [len(x), length])), context
