"""Pipeline parallelism (Huang et al., 2019) as one program, which all the stages run in step.

Weights and activations have a leading axis of stages. At each tick, every stage takes a microbatch
through its blocks and hands it to the next.
"""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import cache, reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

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
from jaxmodels.layers.stack.rematerialization import rematerialized
from jaxmodels.layers.stack.scan import run_scanned
from jaxmodels.layers.stack.split_convolution import guard_gradient
from jaxmodels.layers.stack.stacked import StackedBlocks
from jaxmodels.layers.state.per_token import SharedTokenState
from jaxmodels.sharding.layout import Layout, over_stages
from jaxmodels.sharding.parameters import Stack, find_nodes
from jaxmodels.sharding.stacking import joined, one_of
from jaxmodels.sharding.tokens import sequence_name

RowNumbers = Int[Array, "stages rows"]  # where the rows on each stage are in the whole batch
Carry = tuple[jax.Array, list[BlockStates]]  # each stage's last output, and the cache's entries


class PipelinedBlocks(StackedBlocks):
    """Blocks whose parameters have an axis of stages, and if it is scanned one of layers before."""

    @property
    def blocks_per_device(self) -> int:
        return super().blocks_per_device // self.layout.shards("stage")

    def _run(self, x: Hidden, context: Context, states: list[BlockStates]) -> RunResult:
        has_cache = any(block_states is not None for block_states in states)
        microbatches = microbatches_for(self.layout, context, has_cache=has_cache)
        outputs, states, records = self._run_ticks(microbatches, x, context, states)

        def of_layer(place: tuple[int, ...], ticks: jax.Array) -> jax.Array:
            *scan_index, stage = place
            return _from_stage(microbatches, ticks[:, *scan_index], stage)

        x = _from_stage(microbatches, outputs, self.layout.shards("stage") - 1)
        return RunResult(x, states, self._records_by_layer(records, of_layer))

    def _run_ticks(
        self, microbatches: Microbatches, x: Hidden, context: Context, states: list[BlockStates]
    ) -> RunResult:
        """The result has every stage's output and records, at every tick."""
        layout, stage_count = self.layout, self.layout.shards("stage")
        has_cache = any(states)
        inputs, contexts = jax.tree.map(microbatches.cut, (x, context))
        row_numbers, is_real_row = microbatches.row_numbers(), microbatches.is_real_row()
        axes = "stage", "batch", sequence_name(layout, inputs.shape[2], residual=True)
        # With a copy for each stage, their gradients are summed once, and not at each tick.
        inputs = layout.constrain(inputs[:, None].repeat(stage_count, axis=1), None, *axes)
        stages = layout.constrain(jnp.arange(stage_count), "stage")

        def to_next_stage(output: jax.Array) -> jax.Array:
            pairs = [(stage, stage + 1) for stage in range(stage_count - 1)]
            return jax.lax.ppermute(output, layout.mesh_axes("stage"), pairs)

        def tick(carry: Carry, time: jax.Array) -> tuple[Carry, tuple[jax.Array, list[Record]]]:
            outputs, states = carry
            # Stage `s` is on microbatch `time - s`. An idle stage works on a real microbatch too,
            # since zeros could give a norm NaN, but writes nothing to its cache.
            is_busy = (time >= stages) & (time - stages < microbatches.count)
            turns = (time - stages).clip(0, microbatches.count - 1)
            context = jax.tree.map(lambda array: array[turns], contexts)
            if has_cache:
                context = context.only_where((is_busy[:, None] & is_real_row[turns])[..., None])

            received = layout.on_each_device(to_next_stage, [axes], axes, check_vma=True)(outputs)
            fresh = inputs[jnp.minimum(time, microbatches.count - 1)]
            x = jnp.where((is_busy & (stages > 0))[:, None, None, None], received, fresh)
            x = layout.constrain(x, *axes)
            result = self._run_stages(x, context, states, row_numbers[turns])
            outputs = layout.constrain(result.x, *axes)
            return (outputs, result.states), (outputs, result.records)

        no_outputs = layout.constrain(jnp.zeros(inputs.shape[1:], x.dtype), *axes)
        times = jnp.arange(microbatches.count + stage_count - 1)
        (_, states), (outputs, records) = jax.lax.scan(tick, (no_outputs, states), times)
        return RunResult(outputs, states, records)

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
    """`stack`, with its blocks shared out among the stages of its mesh, if that has several."""
    layout, stage_count = stack.layout, stack.layout.shards("stage")
    if stage_count == 1 or not isinstance(stack, BlockList) or not len(stack):
        return stack
    if find_nodes(stack, SharedTokenState):
        raise JaxModelsError(
            "This model has layers that read an earlier layer's keys, which under pp would be on "
            f"another stage. On the same devices, use pp=1 and {stage_count} times the tp or fsdp."
        )
    slots = [Stack.along("stage", slot) for slot in stage_slots(block_types(stack), stage_count)]
    return PipelinedBlocks(layout, [(slot, joined(stack, slot, layout)) for slot in slots])


def stage_slots(types: Sequence[int], stages: int) -> list[tuple[int | None, ...]]:
    """For each block that a stage runs, the layer that it is on each stage.

    Stages have the same types of block in the same order. One that has fewer layers, or others,
    leaves some slots empty.
    """
    stage_layers = [layers.tolist() for layers in np.array_split(np.arange(len(types)), stages)]
    slot_types = reduce(_merged, ([types[layer] for layer in layers] for layers in stage_layers))

    def fill_slots(layers: list[int]) -> list[int | None]:
        remaining, slots = list(layers), list[int | None]()
        for slot_type in slot_types:
            fits = remaining and types[remaining[0]] == slot_type
            slots.append(remaining.pop(0) if fits else None)
        return slots

    slots = zip(*map(fill_slots, stage_layers), strict=True)
    return [slot for slot in slots if slot.count(None) < stages]


def require_stages(layers: int, stages: int) -> None:
    if stages > layers:
        fewer = max(count for count in range(1, layers + 1) if stages % count == 0)
        raise JaxModelsError(
            f"pp={stages} is more stages than the {layers} block(s) of this model. On the same "
            f"devices, use pp={fewer} and {stages // fewer} times the tp."
        )


@cache
def _on_every_stage(layout: Layout, rematerialize: bool) -> Callable[..., BlockResult]:
    """Calls one block on each stage. The block and its inputs have an axis of stages."""
    # A cache has its stages after its rows.
    input_axes = BlockInputs(x=0, context=0, states=1, layer=0, scan_index=None)  # type: ignore[arg-type]
    result_axes = BlockResult(x=0, states=1, router_logits=0, attentions=0, shared_keys=0)  # type: ignore[arg-type]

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
    # From a loop, XLA keeps every step of a norm or an activation: over twice the memory.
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
    return result._replace(x=jnp.where(holds_a_layer, result.x.astype(inputs.x.dtype), inputs.x))


def _from_stage(microbatches: Microbatches, ticks: jax.Array, stage: int) -> jax.Array:
    """One stage's whole batch, on every stage. `ticks` has the shape (ticks, stages, ...)."""
    while_busy = ticks[stage : stage + microbatches.count]
    is_this_stage = (jnp.arange(ticks.shape[1]) == stage).reshape(-1, *[1] * (ticks.ndim - 2))
    return microbatches.join(jax.lax.reduce_sum(jnp.where(is_this_stage, while_busy, 0), (1,)))


def _merged(first: list[int], second: list[int]) -> list[int]:
    """A short list that has both within it, in order."""
    merged = []
    changes = SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    for change, first_start, first_stop, second_start, second_stop in changes:
        merged += first[first_start:first_stop]
        if change != "equal":
            merged += second[second_start:second_stop]
    return merged
