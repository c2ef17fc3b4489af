"""An estimate of what a step holds in passing, on an accelerator.

Each term is an array that is live at the peak in XLA's buffer assignment for a GPU.
`benchmarks/plans.py` shows how well their sum holds.
"""

from jaxmodels.kernels.attention import QUERY_CHUNK
from jaxmodels.kernels.fused import FusedAttention
from jaxmodels.kernels.reference import PREFILL_KEY_BLOCK
from jaxmodels.layers.serialized.loss import usual_factor
from jaxmodels.planning.sizes import BlockSizes, ModelSizes
from jaxmodels.planning.workload import Workload

_FLOAT32 = 4
_WIDEST_FUSED_HEAD = 128
_DECODED_AT_ONCE = 2**24  # of a quantized weight's values, as in kernels/dequantizing.py
_KEEP_A_TANH = ("gelu_fast", "gelu_new", "gelu_pytorch_tanh")


def activation_bytes(sizes: ModelSizes, work: Workload, gradients: int, *, grouped: bool) -> int:
    """At the peak, beyond the `gradients`, whose room is free until the backward pass fills it.

    With `grouped`, experts run on a grouped matmul, which takes all of its sorted rows at once.
    """
    extra = _pipeline_buffers(sizes, work)
    if grouped:
        extra += max(_sorted_rows(block, sizes, work) for block in sizes.blocks)
    if work.train:
        return round(max(_training_peak(sizes, work, gradients) - gradients, 0) + extra)
    # Nothing outlives its block, so one of them sets the peak.
    peak = max(_forward_work(block, sizes, work) for block in sizes.blocks) + extra
    tokens = sizes.tokens(work)
    if not sizes.generates:
        return round(peak + tokens * sizes.config.hidden_size * work.itemsize)  # the result
    if work.weight_shards > 1:  # the head is gathered whole, while the blocks still run
        peak += sizes.head.stored_bytes * (1 + 1 / work.weight_shards)
    return round(peak)


def _forward_work(block: BlockSizes, sizes: ModelSizes, work: Workload) -> float:
    size, tokens = work.itemsize, sizes.tokens(work)
    stream, queries = size * sizes.config.hidden_size, size * block.query_width
    keys, length = size * block.key_width, work.sequence_length

    feed_forward = size * block.up_width + 3 * stream
    if block.is_gated:  # without a gate, the activation is part of a product
        feed_forward += size * block.inner_width
    if block.experts:  # the tokens of all of ep, and their sums in float32
        feed_forward += work.ep * (stream + _FLOAT32 * sizes.config.hidden_size)
    if not sizes.config.is_causal:
        scores = block.heads * length * (_FLOAT32 + size)
        attention = max(scores + queries + stream, 2 * (queries + 2 * keys) + stream)
    elif _is_fused(block, work):
        # The kernel takes a later chunk's mask spelt out, and the cache in a layout of its own.
        attention = 2 * queries + 2 * keys + (3 if work.tp > 1 else 2) * stream
        if sizes.generates:
            attention += size * length + 2 * keys * length / tokens
    else:
        scores = block.heads * min(length, PREFILL_KEY_BLOCK) * (_FLOAT32 + _cast(work))
        attention = scores + 2 * _FLOAT32 * block.query_width + queries + 2 * stream
    if sizes.config.parallel_sublayers:
        feed_forward += queries + 2 * keys
    all_reduce = 5 * stream if work.tp > 1 else 0
    return tokens * max(attention, feed_forward, all_reduce) + _weights_in_use(block, work)


def _training_peak(sizes: ModelSizes, work: Workload, gradients: int) -> float:
    """The backward pass frees what was saved as it makes gradients, so it peaks at one end."""
    tokens, blocks = sizes.tokens(work), sizes.in_blocks
    block_input = tokens * sizes.config.hidden_size * work.itemsize / work.stream_shards
    if work.rematerialize:
        saved = sizes.layers * block_input
        # A loop over chunks of queries stacks its results, in arrays that all layers make early.
        chunked = [block for block in sizes.blocks if _is_chunked(block, sizes, work)]
        saved += tokens * work.itemsize * sum(2 * b.query_width * b.layers for b in chunked)
    else:
        saved = sum(block.layers * _saved(block, sizes, work) for block in sizes.blocks)
    saved *= sizes.schedule.ticks
    one_saved = max(_saved(block, sizes, work) for block in sizes.blocks)
    if work.train == "adapters" and not work.rematerialize:
        saved -= one_saved  # no gradient goes back past the first adapter
    backward = max(_backward_work(block, sizes, work) for block in sizes.blocks)

    # Gradients. Those of embedding matrices come first, or start early as zeros.
    of_blocks = _FLOAT32 * blocks.trained / work.weight_shards
    of_head = _FLOAT32 * sizes.head.trained / work.weight_shards
    of_tables, is_sharded = max(gradients - of_blocks, 0), work.weight_shards > 1
    sums = 0.0
    if work.accumulate > 1:  # under FSDP, the loop also keeps them in a reduce-scatter's layout
        sums = gradients + (of_blocks + of_head if is_sharded else 0)
    if work.pp > 1:  # the loop over ticks sums its gradients, and each tick makes them in turn
        sums += of_blocks + max(
            of_blocks / sizes.layers, work.itemsize * blocks.trained / work.weight_shards
        )
    if not work.rematerialize:  # each is widened only as its sum or the update reads it
        of_blocks *= 0 if work.accumulate > 1 else work.itemsize / _FLOAT32
    early = of_head if is_sharded or work.accumulate > 1 else of_tables
    head_copy = of_head if is_sharded else 0  # in that other layout

    return sums + max(
        saved + early + head_copy + _loss_work(sizes, work),
        saved + early + backward + (one_saved if work.rematerialize else 0),  # in the last block
        of_blocks * (1 - 1 / sizes.layers) + early + one_saved + backward,  # in the first
        of_blocks + of_tables + head_copy if work.accumulate == 1 else 0,  # in the update
    )


def _saved(block: BlockSizes, sizes: ModelSizes, work: Workload) -> float:
    """What a block's forward pass keeps for its backward pass."""
    config, size, length = sizes.config, work.itemsize, work.sequence_length
    # Each norm keeps its input, and so does each product whose weight or LoRA trains.
    stream = config.hidden_size / work.stream_shards
    if work.pp > 1 and not work.rematerialize:  # the block's input, and the products
        products = block.query_width + 2 * block.key_width + block.up_width
        return sizes.tokens(work) * size * (2 * stream + products * (1 + (work.train == "lora")))
    values = block.stream_norms * stream
    values += 2 * block.query_width + 2 * block.key_width + block.up_width
    if work.train == "adapters":
        values += config.hidden_size
    else:
        sublayer_inputs = 1 if config.parallel_sublayers else 2
        values += sublayer_inputs * stream + block.query_width + block.inner_width
    if block.normalizes_heads:
        values += block.query_width + 2 * block.key_width
    if block.is_gated and work.train == "lora":  # the two terms of gate and up stay apart
        values += block.up_width + block.inner_width

    each_token = size * values
    if block.activation in _KEEP_A_TANH:
        each_token += (_FLOAT32 + size * block.is_gated) * block.inner_width
    if _is_chunked(block, sizes, work):  # the queries and keys as they were before being cut up
        each_token += size * (block.query_width + block.key_width)
    elif not (config.is_causal and (_is_fused(block, work) or work.cp > 1)):
        # The softmax, and the copy that multiplies the values. Dropout adds its mask.
        copy = size + 1 if block.has_dropout else _cast(work)
        each_token += block.heads * length * (_FLOAT32 * (1 + block.has_softcap) + copy)
    if block.has_dropout:  # a model that has it there also has it after each sublayer
        each_token += 2 * config.hidden_size
    cast = block.matrices.trained - (block.experts.matrices.trained if block.experts else 0)
    cast_weights = _cast(work) * cast if work.weight_shards == 1 else 0
    return sizes.tokens(work) * each_token + cast_weights / sizes.schedule.ticks


def _backward_work(block: BlockSizes, sizes: ModelSizes, work: Workload) -> float:
    """Gradients of a block's activations, in its feed-forward or in its attention."""
    size, length = work.itemsize, work.sequence_length
    each_token = size * (block.up_width + block.inner_width + sizes.config.hidden_size)
    if block.is_quantized:  # the blocks' shares of a gradient add up in float32
        each_token += (_FLOAT32 - size) * block.inner_width
    if not (sizes.config.is_causal and _is_fused(block, work)):
        scores = block.heads * length * _FLOAT32
        if _is_chunked(block, sizes, work):  # which computes its softmax again
            scores = block.heads * QUERY_CHUNK * (2 * _FLOAT32 + size + block.has_dropout)
        elif sizes.config.is_causal and work.cp > 1:  # a chunk's, with the keys of every device
            scores = block.heads * min(length, QUERY_CHUNK * work.cp) * (2 * _FLOAT32 + size)
        each_token = max(each_token, scores + size * (block.query_width + 2 * block.key_width))
    if work.sequence_parallel:  # a product's gathered input, and the gradient of its output
        each_token += 2 * size * sizes.config.hidden_size
    whole = _weights_in_use(block, work)
    if experts := block.experts:  # the tokens of all of ep, with two gradients. Sums are float32
        each_token += work.ep * sizes.config.hidden_size * (2 * size + _FLOAT32)
        whole += _FLOAT32 * experts.matrices.trained * (work.weight_shards > 1)
    if work.cp > 1:  # all the keys and values, their gradients, and one chunk's mask
        chunk = min(FusedAttention.masked_chunk, work.length / 2)
        whole += sizes.tokens(work) * work.cp * size * (8 * block.key_width + chunk)
    return sizes.tokens(work) * each_token + whole


def _loss_work(sizes: ModelSizes, work: Workload) -> float:
    if not sizes.head.values:
        return 0
    tokens, width = work.rows * work.length // work.pp, sizes.config.hidden_size
    vocab = sizes.head.values // width
    columns = vocab / usual_factor(tokens, vocab)
    # The hidden states, their gradient so far, and one step's share of that.
    hidden = tokens * width * (work.itemsize + 2 * _FLOAT32)
    step = columns * (2 * _FLOAT32 * tokens + work.itemsize * width)
    return hidden + step


def _pipeline_buffers(sizes: ModelSizes, work: Workload) -> float:
    """The whole batch's input and each tick's output."""
    if work.pp == 1:
        return 0
    one = sizes.tokens(work) * sizes.config.hidden_size * work.itemsize / work.stream_shards
    return one * (sizes.schedule.microbatches + sizes.schedule.ticks)


def _sorted_rows(block: BlockSizes, sizes: ModelSizes, work: Workload) -> float:
    if not (experts := block.experts) or block.is_quantized or work.train == "lora":
        return 0
    values = 2 * sizes.config.hidden_size + 3 * experts.inner_width
    rows = sizes.tokens(work) * work.ep * experts.top_k
    return rows * values * work.itemsize * (2 if work.train else 1)


def _weights_in_use(block: BlockSizes, work: Workload) -> float:
    """Those that a block has gathered or decoded."""
    matrices = block.matrices
    if block.is_quantized:
        gathered = matrices.stored_bytes if work.weight_shards > 1 else 0
        return gathered + work.itemsize * min(matrices.largest / 4, _DECODED_AT_ONCE)
    return work.itemsize * matrices.values if work.weight_shards > 1 else 0


def _is_fused(block: BlockSizes, work: Workload) -> bool:
    """Whether every accelerator has an attention kernel for it, which writes out no scores."""
    is_plain = not (block.has_softcap or block.has_dropout)
    return work.itemsize == 2 and is_plain and block.head_dim <= _WIDEST_FUSED_HEAD


def _is_chunked(block: BlockSizes, sizes: ModelSizes, work: Workload) -> bool:
    """Whether its attention trains on a chunk of queries at a time."""
    is_long = work.sequence_length > QUERY_CHUNK
    return sizes.config.is_causal and is_long and work.cp == 1 and not _is_fused(block, work)


def _cast(work: Workload) -> int:
    """The bytes in a float32 value's copy in the compute dtype, if it needs one."""
    return 0 if work.itemsize == _FLOAT32 else work.itemsize
