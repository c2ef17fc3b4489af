"""An estimate of what a step holds in passing.

The terms are the large buffers in XLA's plans for a CPU. Their factors, which are bytes for each
value, were fitted to those plans. `tests/benchmarks/plans.py` shows how well they hold.
"""

import math
from typing import Any, NamedTuple

from jaxmodels.kernels.reference import PREFILL_KEY_BLOCK, Platform
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.serialized.loss import usual_factor
from jaxmodels.models.sizing import LayerSample
from jaxmodels.planning.workload import Workload
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Role, find_nodes, named_params


class Widths(NamedTuple):
    """How many values of each kind one device has for a token, in one block."""

    heads: int
    head_dim: int
    qkv: int
    inner: int  # of the feed-forward
    up: int  # the same, with its gate
    stream: int
    vocab: int

    @classmethod
    def of(cls, model: Any, block: Any) -> "Widths":
        config, share = model.config, model.layout.share
        attentions = find_nodes(block, Attention).values()
        declared = (param.declaration for param in named_params(block).values())
        weights = [each.groups for each in declared if each.role is Role.PROJECTION]

        def width(side: int, name: str) -> int:
            """Of the projections' outputs (side 0) or inputs (1) that have this axis."""
            groups = (each[side] for each in weights if name in (a.name for a in each[side]))
            return sum(math.prod(map(share, axes)) for axes in groups)

        return cls(
            heads=sum(share(each.kv_heads) * share(each.heads) for each in attentions),
            head_dim=max((each.head_dim for each in attentions), default=config.head_dim),
            qkv=width(0, "kv_heads"),
            inner=width(1, "mlp"),
            up=width(0, "mlp"),
            stream=config.hidden_size,
            vocab=share(Axis("vocab", config.vocab_size)),
        )


def activation_bytes(model: Any, layers: LayerSample, work: Workload, gradients: int) -> int:
    """At the peak, beyond the `gradients`. `model` has only the sampled `layers`."""
    blocks = [(Widths.of(model, block), count) for block, count in layers.blocks(model)]
    if not work.train:
        return round(max(_in_inference(model, width, work) for width, _ in blocks))
    peak = _in_training(model, blocks, work)
    # Under FSDP a gradient is whole until it has been summed, like the weight that it is for.
    whole = gradients * (work.dp if work.fully_sharded else 1)
    if work.fully_sharded:
        peak += whole * (0.5 if work.rematerialize else 1.25)
    # Gradients take the places of activations as the backward pass goes on.
    peak += gradients * (1 if work.rematerialize else 0.6)
    if work.dp > 1:  # the all-reduce at the end needs its own buffers
        peak = max(peak, whole * (1.2 if work.fully_sharded else 2.5))
    if work.accumulate > 1:
        peak += gradients + whole * work.fully_sharded
    return round(max(peak - gradients, 0))


def _in_inference(model: Any, width: Widths, work: Workload) -> float:
    """Nothing outlives its block, so one block or the head sets the peak."""
    length, size = work.sequence_length, model.dtype.itemsize
    decoded = size * width.up * width.stream * bool(work.quantize)
    if not model.config.is_causal:
        return work.rows * length * (9.5 * width.heads * length + 6.5 * width.up) + decoded / 2

    tokens, keys = work.rows * min(length, Platform.prefill_chunk), min(length, PREFILL_KEY_BLOCK)
    scores = (11.5 if keys == length else 7.5) * tokens * width.heads * keys
    feed_forward = 7 * tokens * width.up
    if model.config.parallel_sublayers:
        smaller, larger = sorted([scores, feed_forward])
        block = larger + 0.5 * smaller + 14 * tokens * width.stream
    else:
        attention = scores + 11 * tokens * width.heads * width.head_dim
        block = max(attention, feed_forward + decoded) + 7 * tokens * width.stream

    head: float = size * bool(work.quantize)  # it is decoded whole
    if work.rows == 1 and (work.quantize or size == 2):
        head = 0.5  # or in passing, into partial sums
    return max(block, head * width.vocab * width.stream)


def _in_training(model: Any, blocks: list[tuple[Widths, int]], work: Workload) -> float:
    """As the backward pass starts: what the blocks saved, and the work of the loss or a block."""
    size, tokens = model.dtype.itemsize, work.rows * work.sequence_length
    savings = [(tokens * _saved_by_a_block(model.config, w, work), w, count) for w, count in blocks]
    saved, width, _ = max(savings)  # the largest block's
    backward = tokens * (16 * width.heads * work.sequence_length + 20 * width.stream)

    loss = 22 * tokens * width.vocab / usual_factor(tokens, width.vocab)
    if work.train != "all" and (work.quantize or size == 2):  # a frozen head is widened
        loss += 6.5 * width.vocab * width.stream
    if not work.rematerialize:
        return sum(each * count for each, _, count in savings) - 0.5 * saved + max(loss, backward)
    inputs = sum(count for _, count in blocks) * tokens * width.stream * size
    return inputs + max(loss, 0.65 * (saved + backward)) + 0.4 * loss * (work.accumulate > 1)


def _saved_by_a_block(config: Any, width: Widths, work: Workload) -> float:
    """For each token."""
    is_narrow, has_dropout = work.dtype != "float32", not config.is_causal
    scores = (4 + 2 * is_narrow + 10 * has_dropout) * width.heads * work.sequence_length
    stream = 60 if has_dropout else 11 if config.parallel_sublayers else 23
    rest: float = 8 * width.up + 4 * width.inner + 6 * width.qkv + stream * width.stream
    if is_narrow:
        rest *= 0.56
    if work.train == "adapters":  # a frozen layer needn't keep its input
        rest *= 0.55
    lora = 4 * (width.qkv + width.up) if work.train == "lora" and not is_narrow else 0
    return scores + rest + lora
