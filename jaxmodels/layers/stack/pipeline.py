"""Pipeline parallelism (Huang et al., 2019) as one program, which all the stages run in step.

Weights and activations have a leading axis of stages. At each tick, every stage takes a microbatch
through its blocks and hands it to the next. With three stages and the microbatches A to D:

    tick      0  1  2  3  4  5
    stage 0   A  B  C  D  .  .
    stage 1   .  A  B  C  D  .
    stage 2   .  .  A  B  C  D

Since the stages run one program, they have the same sequence of blocks. A position in that
sequence is a *slot*: one stored block, which holds a different layer's weights on each stage.
"""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import cache, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.matmul import PRODUCT
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Key
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.stack.base import BlockStack, RunResult, block_types
from jaxmodels.layers.stack.block_list import BlockList, run_in_order
from jaxmodels.layers.stack.call import (
    BlockInputs,
    BlockResult,
    BlockStates,
    Record,
    jitted_call_block,
    with_layer_key,
)
from jaxmodels.layers.stack.microbatches import Microbatches, microbatches_for
from jaxmodels.layers.stack.relay import InTransit, KeyRelay
from jaxmodels.layers.stack.rematerialization import rematerialized
from jaxmodels.layers.stack.scan import run_scanned
from jaxmodels.layers.stack.split_convolution import guard_gradient
from jaxmodels.layers.stack.stacked import LikeLayers, StackedBlocks
from jaxmodels.sharding.layout import Layout, Name, over_stages
from jaxmodels.sharding.parameters import Stack
from jaxmodels.sharding.stacking import joined, one_of
from jaxmodels.sharding.tokens import sequence_name

RowNumbers = Int[Array, "stages rows"]  # where the rows on each stage are in the whole batch


class _Carry(NamedTuple):
    """What one tick leaves for the next."""

    outputs: Float[Array, "stages rows seq width"]
    states: list[BlockStates]
    shared_keys: InTransit


class _TickResult(NamedTuple):
    outputs: Float[Array, "stages rows seq width"]
    records: list[Record]


class PipelinedBlocks(StackedBlocks):
    """Blocks whose parameters lead with (stages,), or under `scan_layers` (layers, stages)."""

    @property
    def blocks_per_device(self) -> int:
        return super().blocks_per_device // self.layout.shards("stage")

    def _run(self, x: Hidden, context: Context, states: list[BlockStates]) -> RunResult:
        has_cache = any(block_states is not None for block_states in states)
        microbatches = microbatches_for(self.layout, context, has_cache=has_cache)
        outputs, states, records, _ = self._run_ticks(microbatches, x, context, states)

        def of_layer(place: tuple[int, ...], ticks: jax.Array) -> jax.Array:
            *scan_index, stage = place  # there is a `scan_index` only under `scan_layers`
            return _from_stage(microbatches, ticks[:, *scan_index], stage)

        x = _from_stage(microbatches, outputs, self.layout.shards("stage") - 1)
        return RunResult(x, states, self._records_by_layer(records, of_layer))

    def _run_ticks(
        self, microbatches: Microbatches, x: Hidden, context: Context, states: list[BlockStates]
    ) -> RunResult:
        """Run the whole schedule. The result's `x` and records lead with an axis of ticks."""
        layout = self.layout
        stage_count = layout.shards("stage")
        writes_state = any(states)
        inputs, contexts = jax.tree.map(microbatches.cut, (x, context))
        row_numbers = microbatches.row_numbers()
        is_real_row = microbatches.is_real_row()
        axes = "stage", "batch", sequence_name(layout, inputs.shape[2], residual=True)
        # Copy the inputs to every stage here, so that their gradients are summed over the stages
        # once, and not at each tick.
        inputs = layout.constrain(inputs[:, None].repeat(stage_count, axis=1), None, *axes)
        stages = layout.constrain(jnp.arange(stage_count), "stage")

        def to_next_stage(output: jax.Array) -> jax.Array:
            pairs = [(stage, stage + 1) for stage in range(stage_count - 1)]
            return jax.lax.ppermute(output, layout.mesh_axes("stage"), pairs)

        def hand_on(array: jax.Array, axes: Sequence[Name]) -> jax.Array:
            return layout.on_each_device(to_next_stage, [axes], axes, check_vma=True)(array)

        relay = KeyRelay.of(layout, self.stored_blocks)

        def tick(carry: _Carry, time: jax.Array) -> tuple[_Carry, _TickResult]:
            # Stage `s` is on microbatch `time - s`. An idle stage works on a real microbatch too,
            # since zeros could give a norm NaN.
            is_busy = (time >= stages) & (time - stages < microbatches.count)
            microbatch_of_stage = (time - stages).clip(0, microbatches.count - 1)
            context = jax.tree.map(lambda array: array[microbatch_of_stage], contexts)
            if writes_state:  # idle stages and filler rows become padding, which is never stored
                may_write = is_busy[:, None] & is_real_row[microbatch_of_stage]
                context = context.only_where(may_write[..., None])

            # The first stage, and any idle one, start from the stack's input.
            received = hand_on(carry.outputs, axes)
            stack_input = inputs[jnp.minimum(time, microbatches.count - 1)]
            takes_received = is_busy & (stages > 0)
            x = jnp.where(takes_received[:, None, None, None], received, stack_input)
            x = layout.constrain(x, *axes)
            relayed_keys = relay.received(carry.shared_keys, stages, hand_on)
            context = context._replace(relayed_keys=relayed_keys)

            result = self._run_stages(x, context, carry.states, row_numbers[microbatch_of_stage])
            outputs = layout.constrain(result.x, *axes)
            shared_keys = relay.to_send(result.shared_keys, x.dtype)
            return _Carry(outputs, result.states, shared_keys), _TickResult(outputs, result.records)

        no_outputs = layout.constrain(jnp.zeros(inputs.shape[1:], x.dtype), *axes)
        times = jnp.arange(microbatches.count + stage_count - 1)
        last, ticks = jax.lax.scan(tick, _Carry(no_outputs, states, relay.zeros(no_outputs)), times)
        return RunResult(ticks.outputs, last.states, ticks.records)

    def _run_stages(
        self, x: jax.Array, context: Context, states: list[BlockStates], rows: RowNumbers
    ) -> RunResult:
        """Take each stage's microbatch through that stage's blocks."""
        call = _on_every_stage(self.layout, self.rematerialize)

        def run(name: str, blocks: nnx.Module, inputs: BlockInputs) -> BlockResult:
            with jax.named_scope(name):
                result = call(blocks, inputs, self.key, rows)
            return guard_gradient(self.layout, result, call, blocks, inputs, self.key, rows)

        if self.is_scanned:
            return run_scanned(run, self.stored_blocks, self.loop_sizes, x, context, states)
        return run_in_order(run, self.stored_blocks, x, context, states)


def pipelined(stack: BlockStack) -> BlockStack:
    """`stack`, with its blocks divided among the stages of its mesh, if that has several."""
    layout, stage_count = stack.layout, stack.layout.shards("stage")
    if stage_count == 1 or not isinstance(stack, BlockList) or not len(stack):
        return stack
    groups = []
    for layer_on_each_stage in stage_slots(block_types(stack), stage_count):
        layers = Stack.along("stage", layer_on_each_stage)
        groups.append(LikeLayers(layers, joined(stack, layers, layout)))
    pipeline = PipelinedBlocks(layout, groups)
    KeyRelay.of(layout, pipeline.stored_blocks)  # to refuse now what a call would
    return pipeline


def stage_slots(types: Sequence[int], stages: int) -> list[tuple[int | None, ...]]:
    """For each slot, the layer that it holds on each stage. `types` are from `block_types`.

    A stage that has fewer layers than another, or layers of other types, leaves slots empty. Five
    like layers on three stages give `[(0, 2, 4), (1, 3, None)]`.
    """
    stage_layers = [layers.tolist() for layers in np.array_split(np.arange(len(types)), stages)]
    stage_types = [[types[layer] for layer in layers] for layers in stage_layers]
    slot_types = reduce(_common_supersequence, stage_types)

    def fill_slots(layers: list[int]) -> list[int | None]:
        """Put each of one stage's layers in the next slot of its type."""
        remaining = list(layers)
        slots: list[int | None] = []
        for slot_type in slot_types:
            if remaining and types[remaining[0]] == slot_type:
                slots.append(remaining.pop(0))
            else:
                slots.append(None)
        return slots

    slots = zip(*map(fill_slots, stage_layers), strict=True)
    return [slot for slot in slots if any(layer is not None for layer in slot)]


def require_stages(layers: int, stages: int) -> None:
    if stages > layers:
        fewer = max(count for count in range(1, layers + 1) if stages % count == 0)
        raise JaxModelsError(
            f"pp={stages} is more stages than the {layers} block(s) of this model. On the same "
            f"devices, use pp={fewer} and {stages // fewer} times the tp."
        )


@cache
def _on_every_stage(layout: Layout, rematerialize: bool) -> Callable[..., BlockResult]:
    """A function that calls one slot's block on all the stages, by mapping over their axis."""
    # Which axis of each field is that of the stages. A cache has it after its rows. `vmap` wants
    # these numbers in the same named tuples as the arrays, which mypy can't know.
    input_axes = BlockInputs(x=0, context=0, states=1, layer=0, scan_index=None)  # type: ignore[arg-type]
    result_axes = BlockResult._make([0] * len(BlockResult._fields))._replace(states=1)  # type: ignore[arg-type]

    @jax.jit
    def call(blocks: nnx.Module, inputs: BlockInputs, key: Key, rows: RowNumbers) -> BlockResult:
        over_all = jax.vmap(
            _on_one_stage,
            in_axes=(0, input_axes, None, 0),
            out_axes=result_axes,
            spmd_axis_name=layout.mesh_axes("stage"),
        )
        with over_stages(True):
            return over_all(blocks, inputs, key, rows)

    if rematerialize:
        return rematerialized(call, layout)
    # Keep only matrix products for the backward pass. Within a loop, XLA would otherwise keep each
    # intermediate value of the norms and activations too, which takes over twice the memory.
    only_products = jax.checkpoint_policies.save_only_these_names(PRODUCT)
    return jax.checkpoint(call, policy=only_products, prevent_cse=False)


def _on_one_stage(block: nnx.Module, inputs: BlockInputs, key: Key, rows: jax.Array) -> BlockResult:
    block = with_layer_key(one_of(block), key, inputs.layer, rows)
    result, sown = jitted_call_block(block, inputs)
    if jax.tree.leaves(sown):
        raise JaxModelsError(
            f"A {type(block).__name__} sows values, and under pp those can't be kept. "
            "jm.reshard the model to a mesh without pp."
        )
    holds_a_layer = inputs.layer >= 0  # an empty slot passes its input on
    x = jnp.where(holds_a_layer, result.x.astype(inputs.x.dtype), inputs.x)
    return result._replace(x=x)


def _from_stage(microbatches: Microbatches, ticks: jax.Array, stage: int) -> jax.Array:
    """What one stage computed for the whole batch, from an array of (ticks, stages, ...)."""
    while_busy = ticks[stage : stage + microbatches.count]
    is_this_stage = (jnp.arange(ticks.shape[1]) == stage).reshape(-1, *[1] * (ticks.ndim - 2))
    # The sum over stages, of which all the others are zero, gives every stage the result.
    of_this_stage = jax.lax.reduce_sum(jnp.where(is_this_stage, while_busy, 0), (1,))
    return microbatches.join(of_this_stage)


def _common_supersequence(first: list[int], second: list[int]) -> list[int]:
    """A short list from which either can be had by leaving items out."""
    merged = []
    changes = SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    for change, first_start, first_stop, second_start, second_stop in changes:
        merged += first[first_start:first_stop]
        if change != "equal":
            merged += second[second_start:second_stop]
    return merged
