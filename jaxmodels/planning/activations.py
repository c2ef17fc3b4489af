"""An estimate of what a step holds in passing, on an accelerator.

Each term is an array that is live at the peak in XLA's buffer assignment for a GPU.
`benchmarks/plans.py` shows how well their sum holds. This module finds the peak of a whole step,
from what `block_memory.py` says of each block.
"""

from typing import NamedTuple

from jaxmodels.layers.serialized.loss import usual_factor
from jaxmodels.planning.block_memory import FLOAT32, BlockMemory
from jaxmodels.planning.sizes import ModelSizes


def activation_bytes(sizes: ModelSizes, gradients: int, *, has_grouped_matmul: bool) -> int:
    """At the peak, beyond the `gradients`, whose room is free until the backward pass fills it."""
    blocks = [BlockMemory(block, sizes) for block in sizes.blocks]
    buffers = _pipeline_buffers(sizes) + _layer_inputs(sizes)
    if has_grouped_matmul:
        buffers += max(block.sorted_rows() for block in blocks)
    if sizes.work.train:
        peak = max(_training_peak(sizes, blocks, gradients) - gradients, 0)
    else:
        peak = _inference_peak(sizes, blocks)
    return round(peak + buffers)


def saved_by_blocks(sizes: ModelSizes) -> float:
    """What a forward pass leaves for the backward one."""
    return _saved_by_all_blocks(sizes, [BlockMemory(block, sizes) for block in sizes.blocks])


def _inference_peak(sizes: ModelSizes, blocks: list[BlockMemory]) -> float:
    """Nothing outlives its block, so one of them sets the peak."""
    peak, fsdp = max(block.forward() for block in blocks), sizes.work.fsdp
    if not sizes.generates:
        return peak + sizes.tokens * sizes.stream_bytes  # the result
    if fsdp > 1:  # the head is gathered whole, while the blocks still run
        return peak + sizes.head.stored_bytes * (1 + 1 / fsdp)
    return peak


class _Gradients(NamedTuple):
    """The bytes of a step's gradients, by when they are live."""

    of_blocks: float  # as the backward pass leaves them
    of_tables: float  # of the embedding matrix and the head
    early: float  # those of them that come first, or start early as zeros
    head_copy: float  # under FSDP, the head's again in a reduce-scatter's layout
    running_sums: float  # that a loop over microbatches or ticks keeps all along


def _training_peak(sizes: ModelSizes, blocks: list[BlockMemory], total_gradients: int) -> float:
    """The backward pass frees what was saved as it makes gradients, so it peaks at one end."""
    work, gradients = sizes.work, _gradients(sizes, total_gradients)
    saved = _saved_by_all_blocks(sizes, blocks) + _saved_outside_blocks(sizes)
    saved_by_one = max(block.saved() for block in blocks)
    backward = max(block.backward() for block in blocks)

    in_the_loss = saved + gradients.early + gradients.head_copy + _loss_work(sizes)
    in_the_last_block = saved + gradients.early + backward
    if work.rematerialize:
        in_the_last_block += saved_by_one
    of_later_blocks = gradients.of_blocks * (1 - 1 / sizes.layers)
    in_the_first_block = of_later_blocks + gradients.early + saved_by_one + backward
    peaks = [in_the_loss, in_the_last_block, in_the_first_block]
    if work.accumulate == 1:  # in the update
        peaks.append(gradients.of_blocks + gradients.of_tables + gradients.head_copy)
    return gradients.running_sums + max(peaks)


def _saved_by_all_blocks(sizes: ModelSizes, blocks: list[BlockMemory]) -> float:
    work, ticks = sizes.work, sizes.schedule.ticks
    if work.rematerialize:
        return ticks * sum(block.layers * block.saved_if_rematerialized() for block in blocks)
    saved = ticks * sum(block.layers * block.saved() for block in blocks)
    if work.train == "adapters":  # no gradient goes back past the first adapter
        saved -= max(block.saved() for block in blocks)
    return saved


def _saved_outside_blocks(sizes: ModelSizes) -> float:
    """An encoder has norms after its embeddings and in its head, each beside a dense layer."""
    if sizes.is_causal:
        return 0
    work = sizes.work
    tokens = work.rows_on_a_device * work.length_on_a_device
    return tokens * sizes.outer_norms * (FLOAT32 * sizes.width + sizes.stream_bytes)


def _gradients(sizes: ModelSizes, total: int) -> _Gradients:
    work, is_sharded = sizes.work, sizes.work.fsdp > 1
    trained_in_blocks = sizes.in_blocks.trained / work.fsdp
    of_blocks = FLOAT32 * trained_in_blocks
    of_head = FLOAT32 * sizes.head.trained / work.fsdp
    of_tables = max(total - of_blocks, 0)

    running_sums = 0.0
    if work.accumulate > 1:
        running_sums += total
        if is_sharded:  # the loop also keeps them in a reduce-scatter's layout
            running_sums += of_blocks + of_head
    if work.pp > 1:  # the loop over ticks sums its gradients, and each tick makes them in turn
        running_sums += of_blocks + max(of_blocks / sizes.layers, work.itemsize * trained_in_blocks)

    if not work.rematerialize:  # each is widened only as its sum or the update reads it
        of_blocks = 0 if work.accumulate > 1 else work.itemsize * trained_in_blocks
    return _Gradients(
        of_blocks=of_blocks,
        of_tables=of_tables,
        early=of_head if is_sharded or work.accumulate > 1 else of_tables,
        head_copy=of_head if is_sharded else 0,
        running_sums=running_sums,
    )


def _loss_work(sizes: ModelSizes) -> float:
    """The serialized loss takes some columns of the logits at a time."""
    if not sizes.head.values:
        return 0
    work = sizes.work
    tokens = work.rows_on_a_device * work.length_on_a_device // work.pp
    vocab = sizes.head.values // sizes.width
    columns = vocab / usual_factor(tokens, vocab)
    # The hidden states, their gradient so far, and one step's term of that.
    hidden = tokens * sizes.width * (work.itemsize + 2 * FLOAT32)
    return hidden + columns * (2 * FLOAT32 * tokens + sizes.stream_bytes)


def _layer_inputs(sizes: ModelSizes) -> float:
    """Those of all layers are made at once. Training also keeps their source and their gradient."""
    tokens = sizes.tokens * sizes.schedule.microbatches
    return (
        tokens * sizes.layer_inputs * sizes.work.itemsize * (3 if sizes.work.train == "all" else 1)
    )


def _pipeline_buffers(sizes: ModelSizes) -> float:
    """The whole batch's input and each tick's output."""
    if sizes.work.pp == 1:
        return 0
    microbatch = sizes.tokens * sizes.stream_bytes / sizes.work.stream_shards
    return microbatch * (sizes.schedule.microbatches + sizes.schedule.ticks)
