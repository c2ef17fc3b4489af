"""Speed by the roofline (Williams et al., 2009): a step takes as long as its slowest resource.

The step is one of training, one of decoding with a full cache, or an encoder's forward pass.
"""

import math

from jaxmodels.planning.blocks import AttentionSizes, BlockSizes
from jaxmodels.planning.communication import traffic
from jaxmodels.planning.hardware import GPUS_IN_A_HOST, Chip
from jaxmodels.planning.resident import Resident
from jaxmodels.planning.sizes import ModelSizes


def tokens_in_a_step(sizes: ModelSizes) -> int:
    """Over all devices."""
    work = sizes.work
    return work.batch_size if sizes.generates else work.batch_size * work.sequence_length


def step_seconds(sizes: ModelSizes, resident: Resident, chip: Chip) -> dict[str, float]:
    """How long each resource would take over a step, at its peak rate."""
    work = sizes.work
    tokens = work.rows_on_a_device * (1 if sizes.generates else work.length_on_a_device)
    flops = chip.float32_flops if work.dtype == "float32" else chip.flops
    return {
        "compute": work.accumulate * tokens * _flops_per_token(sizes) / flops,
        "memory": _bytes_moved(sizes, resident, tokens) / chip.bandwidth,
        "links": work.accumulate * _link_seconds(sizes, tokens, chip),
    }


def _flops_per_token(sizes: ModelSizes) -> float:
    """On one device. Only products count, with a multiplication and an addition for each term."""
    work, head = sizes.work, sizes.head
    mixing = sum(block.layers * _mixing_terms(block, sizes) for block in sizes.blocks)
    weights, trained = float(sizes.in_blocks.values), float(sizes.in_blocks.trained)
    for block in sizes.blocks:
        for experts in block.experts:  # a device serves the tokens of all, each with few experts
            spared = block.layers * (1 - work.ep * experts.chosen_fraction)
            weights -= spared * experts.matrices.values
            trained -= spared * experts.matrices.trained

    in_blocks, in_head = weights + mixing, float(head.values)
    if work.train:
        # A product's backward pass is one more product for each operand that needs a gradient.
        backward = weights + trained + 2 * mixing
        in_blocks = (2 if work.rematerialize else 1) * in_blocks + backward
        in_head = (3 * head.values + head.trained) / work.pp  # the loss computes its logits twice
    return 2 * (in_blocks * sizes.step_schedule.ticks_per_microbatch + in_head)


def _mixing_terms(block: BlockSizes, sizes: ModelSizes) -> float:
    """The terms of the products that have no weight, for one token.

    Attention multiplies queries by keys, and the results by values. A recurrence updates its state
    and reads it. A convolution's taps count among the weights.
    """
    terms = 2.0 * sum(sublayer.recurrent_state for sublayer in block.others)
    for attention in block.attentions:
        terms += (attention.query_width + attention.output_width) * _keys_seen(attention, sizes)
    return terms


def _keys_seen(attention: AttentionSizes, sizes: ModelSizes) -> float:
    """By a query, on average."""
    length = min(sizes.work.sequence_length, attention.chunk or math.inf)
    window = min(length, attention.window or length)
    if sizes.generates:
        return window
    on_one_side = window - window**2 / (2 * length)  # the first tokens have fewer before them
    return on_one_side if sizes.is_causal else 2 * on_one_side


def _bytes_moved(sizes: ModelSizes, resident: Resident, tokens: int) -> float:
    """Between a device and its memory. Activations are left out."""
    work, schedule, head = sizes.work, sizes.step_schedule, sizes.head.stored_bytes
    routed = work.ep * tokens / schedule.microbatches
    unchosen_experts = sum(
        block.layers * experts.matrices.stored_bytes * (1 - experts.chosen_fraction) ** routed
        for block in sizes.blocks
        for experts in block.experts
    )
    blocks = (sizes.in_blocks.stored_bytes - unchosen_experts) * schedule.ticks
    if not work.train:
        return blocks + head + resident.cache * schedule.ticks
    passes = 2 * (blocks + head) + (blocks if work.rematerialize else 0)
    # The update reads the gradients, and reads and writes the trained weights and their state.
    update = 3 * resident.gradients + 2 * resident.optimizer_state
    return work.accumulate * (passes + resident.gradients) + update


def _link_seconds(sizes: ModelSizes, tokens: int, chip: Chip) -> float:
    """A ring sends all but a device's own shard of an array. An all-reduce goes round twice."""
    work, sent = sizes.work, traffic(sizes, tokens)

    def ring(size: int, devices: int, *, stride: int) -> float:
        """For `devices` whose numbers are `stride` apart."""
        bandwidth = chip.links
        if chip.network is not None and devices * stride > GPUS_IN_A_HOST:
            # The ring leaves a host through the adapters of its members there.
            bandwidth = min(bandwidth, chip.network * max(1, GPUS_IN_A_HOST // stride))
        return size * (devices - 1) / devices / bandwidth

    return (
        2 * ring(sent.tp, work.tp, stride=1)
        + ring(sent.ep, work.ep, stride=work.tp)
        + ring(sent.cp, work.cp, stride=work.tp * work.ep)
        + ring(sent.fsdp, work.fsdp, stride=work.tp * work.ep * work.cp)
        + 2 * ring(sent.dp, work.dp * work.ep * work.cp, stride=work.tp * work.fsdp)
        + ring(sent.pp, work.pp, stride=work.devices // work.pp)
    )
