"""An estimate of what the devices exchange. Norms and biases are too small to count."""

from typing import NamedTuple

from jaxmodels.planning.block_memory import FLOAT32
from jaxmodels.planning.sizes import ModelSizes


class Traffic(NamedTuple):
    """The bytes in one device's collectives over each mesh axis, for one pass of its rows.

    An all-gather or a reduce-scatter counts the whole array, as an all-reduce does.
    """

    tp: int  # all-reduces of activations
    fsdp: int  # all-gathers of weights, and reduce-scatters of their gradients
    dp: int  # all-reduces of gradients, over all the devices that have replicas of a weight
    ep: int  # all-gathers of tokens, and reduce-scatters of the experts' results
    cp: int  # all-gathers of keys and values, trades of queries, and inputs of recurrent layers
    pp: int  # activations to the next stage, and the last one's to all


def traffic(sizes: ModelSizes, tokens: int) -> Traffic:
    """For a pass with this many `tokens` on each device."""
    work, schedule = sizes.work, sizes.step_schedule

    def activation_bytes(values_per_token: float) -> int:
        return round(values_per_token * tokens * work.itemsize * schedule.ticks_per_microbatch)

    return Traffic(
        tp=activation_bytes(_tp_values(sizes)),
        fsdp=_fsdp_bytes(sizes) * schedule.ticks,
        dp=_replicated_gradient_bytes(sizes) // work.fsdp * schedule.ticks,
        ep=activation_bytes(_ep_values(sizes)),
        cp=activation_bytes(_cp_values(sizes)),
        pp=round(_pp_values(sizes) * tokens * work.itemsize),
    )


def _tp_values(sizes: ModelSizes) -> float:
    """For each token, as are the other `_values`."""
    work = sizes.work
    if work.tp == 1:
        return 0
    values = sizes.embedding_sums.forward
    values += sum(block.layers * block.sums.forward for block in sizes.blocks)
    if not work.train:
        return values
    # The input of each column-parallel layer, and of the head, gets a gradient from all devices.
    inputs = 1 + sum(block.layers * (block.sublayers + block.adapters) for block in sizes.blocks)
    if work.train == "adapters":  # nothing before the first adapter trains
        inputs -= sizes.blocks[0].sublayers + sizes.blocks[0].adapters
    values += inputs * sizes.width
    if work.rematerialize:
        values += sum(block.layers * block.sums.recomputed for block in sizes.blocks)
    return values


def _ep_values(sizes: ModelSizes) -> float:
    if sizes.work.ep == 1:
        return 0
    layers = sum(block.layers * len(block.experts) for block in sizes.blocks)
    return layers * 2 * sizes.work.ep * sizes.width * _passes(sizes)


def _cp_values(sizes: ModelSizes) -> float:
    cp, values = sizes.work.cp, 0
    if cp == 1:
        return 0
    for block in sizes.blocks:
        for attention in block.attentions:
            values += block.layers * (cp * attention.key_value_width + attention.query_width)
        for sublayer in block.others:
            # Convolutions and Mamba-2 send only what is at a span's end, which is too little to
            # count. Any other recurrence can't be split, so each device gathers all the tokens.
            if sublayer.recurrent_state and not sublayer.is_state_space:
                values += block.layers * cp * sublayer.up_width
    return values * _passes(sizes)


def _pp_values(sizes: ModelSizes) -> float:
    if sizes.work.pp == 1:
        return 0
    directions = 2 if sizes.work.train else 1
    return sizes.width * (sizes.step_schedule.ticks_per_microbatch + 1) * directions


def _passes(sizes: ModelSizes) -> float:
    """The backward pass gathers again, and then sends each gradient the opposite way."""
    if not sizes.work.train:
        return 1
    return 3 if sizes.work.rematerialize else 2.5


def _fsdp_bytes(sizes: ModelSizes) -> int:
    work, blocks, head = sizes.work, sizes.in_blocks, sizes.head
    if work.fsdp == 1:
        return 0
    if any(block.is_quantized for block in sizes.blocks):  # they travel as codes
        weights = blocks.stored_bytes + head.stored_bytes
    else:
        weights = (blocks.values + head.values) * work.itemsize
    gathers = 2 if work.train else 1  # the backward pass gathers each weight again
    return gathers * weights + _gradient_bytes(sizes)


def _gradient_bytes(sizes: ModelSizes) -> int:
    """Of the blocks and the head, whose gradient the loss sums in float32."""
    return sizes.in_blocks.trained * sizes.work.itemsize + sizes.head.trained * FLOAT32


def _replicated_gradient_bytes(sizes: ModelSizes) -> int:
    """Of the weights that `dp`, `cp` or `ep` has replicas of, before FSDP splits them."""
    work, total = sizes.work, _gradient_bytes(sizes) + sizes.trained_in_embeddings * FLOAT32
    if work.dp > 1 or work.cp > 1:
        return total
    if work.ep == 1:
        return 0
    in_experts = sum(
        block.layers * layer.matrices.trained for block in sizes.blocks for layer in block.experts
    )
    return total - in_experts * work.itemsize
