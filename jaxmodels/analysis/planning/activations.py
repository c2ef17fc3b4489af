"""An estimate of what a step holds in passing.

The terms are the large buffers in XLA's plans for a CPU. Their factors, which are bytes for each
value, were fitted to those plans. `tests/benchmarks/plans.py` shows how well they hold.
"""

from typing import Any, NamedTuple

from jaxmodels.analysis.planning.workload import Workload
from jaxmodels.inference.prefilling import ACCELERATOR_CHUNK
from jaxmodels.layers.attend import KEYS_FOR_A_PROMPT
from jaxmodels.layers.feed_forward import GatedFeedForward
from jaxmodels.layers.serialized.loss import usual_factor
from jaxmodels.models.gptj.config import GPTJConfig
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import find_nodes


class Widths(NamedTuple):
    """How many values of each kind one device has for a token."""

    heads: int
    qkv: int
    inner: int  # of the feed-forward
    up: int  # the same, with its gate
    stream: int
    vocab: int

    @classmethod
    def of(cls, model: Any) -> "Widths":
        def share(name: str, size: int) -> int:
            return model.layout.share(Axis(name, size))

        config = model.config
        kv_heads = share("kv_heads", config.num_key_value_heads)
        group = share("heads", config.num_attention_heads // config.num_key_value_heads)
        inner = share("mlp", config.intermediate_size)
        return cls(
            heads=kv_heads * group,
            qkv=kv_heads * (group + 2) * config.head_dim,
            inner=inner,
            up=inner * (2 if find_nodes(model, GatedFeedForward) else 1),
            stream=config.hidden_size,
            vocab=share("vocab", config.vocab_size),
        )


def activation_bytes(model: Any, layers: int, work: Workload, gradients: int) -> int:
    """At the peak, beyond the `gradients`. The one layer of `model` stands for `layers`."""
    if not work.train:
        return round(_in_inference(model, work))
    peak = _in_training(model, layers, work)
    # A fully sharded gradient is whole until it has been summed, like the weight that it is for.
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


def _in_inference(model: Any, work: Workload) -> float:
    """Nothing outlives its block, so one block or the head sets the peak."""
    width, length, size = Widths.of(model), work.sequence_length, model.dtype.itemsize
    decoded = size * width.up * width.stream * bool(work.quantize)
    if not model.config.is_causal:
        return work.rows * length * (9.5 * width.heads * length + 6.5 * width.up) + decoded / 2

    tokens, keys = work.rows * min(length, ACCELERATOR_CHUNK), min(length, KEYS_FOR_A_PROMPT)
    scores = (11.5 if keys == length else 7.5) * tokens * width.heads * keys
    feed_forward = 7 * tokens * width.up
    if isinstance(model.config, GPTJConfig):  # its sublayers run side by side
        smaller, larger = sorted([scores, feed_forward])
        block = larger + 0.5 * smaller + 14 * tokens * width.stream
    else:
        attention = scores + 11 * tokens * width.heads * model.config.head_dim
        block = max(attention, feed_forward + decoded) + 7 * tokens * width.stream

    head: float = size * bool(work.quantize)  # it is decoded whole
    if work.rows == 1 and (work.quantize or size == 2):
        head = 0.5  # or in passing, into partial sums
    return max(block, head * width.vocab * width.stream)


def _in_training(model: Any, layers: int, work: Workload) -> float:
    """As the backward pass starts: what the blocks saved, and the work of the loss or a block."""
    width, size = Widths.of(model), model.dtype.itemsize
    tokens = work.rows * work.sequence_length
    saved = tokens * _saved_by_a_block(model.config, width, work)
    backward = tokens * (16 * width.heads * work.sequence_length + 20 * width.stream)

    loss = 22 * tokens * width.vocab / usual_factor(tokens, width.vocab)
    if work.train != "all" and (work.quantize or size == 2):  # a frozen head is widened
        loss += 6.5 * width.vocab * width.stream
    if not work.rematerialize:
        return (layers - 0.5) * saved + max(loss, backward)
    inputs = layers * tokens * width.stream * size
    return inputs + max(loss, 0.65 * (saved + backward)) + 0.4 * loss * (work.accumulate > 1)


def _saved_by_a_block(config: Any, width: Widths, work: Workload) -> float:
    """For each token."""
    is_narrow, has_dropout = work.dtype != "float32", not config.is_causal
    scores = (4 + 2 * is_narrow + 10 * has_dropout) * width.heads * work.sequence_length
    stream = 60 if has_dropout else 11 if isinstance(config, GPTJConfig) else 23
    rest: float = 8 * width.up + 4 * width.inner + 6 * width.qkv + stream * width.stream
    if is_narrow:
        rest *= 0.56
    if work.train == "adapters":  # a frozen layer needn't keep its input
        rest *= 0.55
    lora = 4 * (width.qkv + width.up) if work.train == "lora" and not is_narrow else 0
    return scores + rest + lora
