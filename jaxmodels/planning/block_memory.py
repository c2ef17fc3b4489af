"""The bytes that one block holds in passing: forward, saved for the gradient, and backward.

Sublayers run one after another, so the largest sets a pass's peak, while what they save adds up.
Functions that end in `_per_token` give the bytes of one sublayer for one token.
"""

from jaxmodels.kernels.attention import MASK_CHUNK, QUERY_CHUNK
from jaxmodels.kernels.platform import PREFILL_KEY_BLOCK
from jaxmodels.planning.blocks import AttentionSizes, BlockSizes, SublayerSizes
from jaxmodels.planning.sizes import ModelSizes

FLOAT32 = 4  # bytes
_WIDEST_FUSED_HEAD = 128
_DECODED_AT_ONCE = 2**24  # of a quantized weight's values, as in kernels/dequantizing.py
_KEEP_A_TANH = ("gelu_fast", "gelu_new", "gelu_pytorch_tanh")


class BlockMemory:
    """Of one type of `block`, in a model with these `sizes`."""

    def __init__(self, block: BlockSizes, sizes: ModelSizes) -> None:
        self.block = block
        self.sizes = sizes
        self.layers = block.layers
        self.work = sizes.work
        self.tokens = sizes.tokens
        self.itemsize = sizes.work.itemsize
        self.stream = sizes.stream_bytes
        # The bytes in a float32 value's copy in the compute dtype, if it needs one.
        self.cast = 0 if self.itemsize == FLOAT32 else self.itemsize

    def forward(self) -> float:
        """At the peak of a pass that saves nothing."""
        block, work = self.block, self.work
        projected = 0
        if block.sublayer_inputs < block.sublayers:  # sublayers with one input run side by side
            projected = self.itemsize * sum(
                attention.query_width + attention.key_value_width for attention in block.attentions
            )
        peaks = [self._attention_forward_per_token(attention) for attention in block.attentions]
        peaks += [self._other_forward_per_token(other) + projected for other in block.others]
        if block.experts:  # the tokens of all of ep, and their sums in float32
            routed = work.ep * (self.stream + FLOAT32 * self.sizes.width)
            peaks.append(3 * self.stream + routed + projected)
        if work.tp > 1:  # in an all-reduce
            peaks.append(5 * self.stream)
        return self.tokens * max(peaks, default=0) + self._weights_in_use()

    def saved(self) -> float:
        """What its forward pass keeps for its backward pass."""
        block, work = self.block, self.work
        if work.pp > 1 and not work.rematerialize:
            return self._saved_in_a_pipeline()
        # Each norm keeps its input, and so does each product whose weight or LoRA trains.
        per_token = block.stream_norms * self.stream / work.stream_shards
        if not self.sizes.is_causal:  # in an encoder, a LayerNorm's is kept in float32
            widening = (FLOAT32 - self.itemsize) * self.sizes.width
            per_token += block.layer_norms * widening / work.stream_shards
        if work.train == "adapters":
            per_token += self.stream
        else:
            per_token += block.sublayer_inputs * self.stream / work.stream_shards
        per_token += sum(map(self._attention_saved_per_token, block.attentions))
        per_token += sum(map(self._other_saved_per_token, block.others))
        if any(attention.has_dropout for attention in block.attentions):
            per_token += block.sublayers * self.sizes.width  # such models drop each result too
        return self.tokens * per_token + self._cast_weights() / self.sizes.schedule.ticks

    def saved_if_rematerialized(self) -> float:
        per_token = self.stream / self.work.stream_shards  # the block's input
        # A loop over chunks of queries stacks its results, in arrays that all layers make early.
        for attention in filter(self._is_chunked, self.block.attentions):
            per_token += self.itemsize * (attention.query_width + attention.output_width)
        for sublayer in self.block.others:
            if sublayer.is_state_space:  # so does its loop: results, gradients and states
                per_token += 2 * self.itemsize * sublayer.inner_width
                per_token += FLOAT32 * sublayer.recurrent_state / sublayer.chunk_size
        return self.tokens * per_token

    def backward(self) -> float:
        """The gradients of its activations, in the sublayer that has most."""
        block, work = self.block, self.work
        peaks = [self._attention_backward_per_token(attention) for attention in block.attentions]
        peaks += [self._other_backward_per_token(other) for other in block.others]
        per_token = max([self.stream, *peaks])
        if work.sequence_parallel:  # a product's gathered input, and the gradient of its output
            per_token += 2 * self.stream
        if block.experts:  # the tokens of all of ep, with two gradients. Sums are float32
            per_token += work.ep * (2 * self.stream + FLOAT32 * self.sizes.width)
        if work.cp > 1 and block.attentions:  # all keys and values, their gradients, and a mask
            key_values = max(attention.key_value_width for attention in block.attentions)
            masked_queries = min(MASK_CHUNK, work.length_on_a_device / 2)
            per_token += work.cp * self.itemsize * (4 * key_values + masked_queries)

        weights = self._weights_in_use()
        if work.fsdp > 1:  # the experts' gradients are whole until they are scattered
            weights += FLOAT32 * max((layer.matrices.trained for layer in block.experts), default=0)
        return self.tokens * per_token + weights

    def sorted_rows(self) -> float:
        """For a grouped matmul, which takes all the rows of all its experts at once."""
        if self.block.is_quantized or self.work.train == "lora":
            return 0
        widths = [
            layer.top_k * (2 * self.sizes.width + 3 * layer.inner_width)
            for layer in self.block.experts
        ]
        passes = 2 if self.work.train else 1
        return self.tokens * self.work.ep * max(widths, default=0) * self.itemsize * passes

    def _attention_forward_per_token(self, attention: AttentionSizes) -> float:
        length, stream = self.work.sequence_length, self.stream
        queries = self.itemsize * attention.query_width
        outputs = self.itemsize * attention.output_width
        key_values = self.itemsize * attention.key_value_width
        if self._is_fused(attention):
            total: float = queries + outputs + key_values + (3 if self.work.tp > 1 else 2) * stream
            if self.sizes.generates:
                # The kernel takes a later chunk's mask spelt out, and the cache in its own layout.
                total += self.itemsize * length + key_values * length / self.tokens
            return total
        if not self.sizes.is_causal:
            scores = attention.heads * min(length, QUERY_CHUNK) * (FLOAT32 + self.itemsize)
            return max(scores + queries, 2 * (queries + key_values)) + stream
        scores = attention.heads * min(length, PREFILL_KEY_BLOCK) * (FLOAT32 + self.cast)
        if attention.latents and self.sizes.generates:  # two products, each of a part of a query
            scores += attention.heads * min(length, PREFILL_KEY_BLOCK) * FLOAT32 + queries
        return scores + 2 * FLOAT32 * attention.output_width + queries + 2 * stream

    def _attention_saved_per_token(self, attention: AttentionSizes) -> float:
        projected = attention.query_width + attention.key_value_width
        values = projected + attention.output_width + 2 * attention.latents
        if self.work.train != "adapters":  # the input of the output projection
            values += attention.output_width
        if attention.normalizes_heads:
            values += projected
        if self._has_local_keys(attention):
            values += 2 * attention.key_value_width
        if self._is_chunked(attention):  # the queries and keys as they were before being cut up
            uncut = 0 if attention.latents else attention.query_width + attention.key_width
            return self.itemsize * (values + uncut)
        if self._is_fused(attention) or self._is_context_parallel():
            return self.itemsize * values
        softmax = FLOAT32 * (2 if attention.has_softcap else 1)
        # The copy of the softmax that multiplies the values. Dropout adds its mask.
        copy = self.itemsize + 1 if attention.has_dropout else self.cast
        scores = attention.heads * self.work.sequence_length
        return self.itemsize * values + scores * (softmax + copy)

    def _attention_backward_per_token(self, attention: AttentionSizes) -> float:
        if self._is_fused(attention):
            return 0
        length, recomputed = self.work.sequence_length, 2 * FLOAT32 + self.itemsize
        if self._is_chunked(attention):  # which computes its softmax again
            scores = QUERY_CHUNK * (recomputed + attention.has_dropout)
        elif self._is_context_parallel():  # a chunk's, with the keys of every device
            scores = min(length, QUERY_CHUNK * self.work.cp) * recomputed
        else:
            scores = length * FLOAT32
        projected = attention.query_width + attention.key_value_width
        return attention.heads * scores + self.itemsize * projected

    def _other_forward_per_token(self, sublayer: SublayerSizes) -> float:
        values = sublayer.up_width + sublayer.convolved_width
        if sublayer.is_gated:  # without a gate, the activation is part of a product
            values += sublayer.inner_width
        total = self.itemsize * values + 3 * self.stream
        if sublayer.is_state_space:  # its input in chunks, and its output in float32
            total += (self.itemsize + FLOAT32) * sublayer.inner_width
        return total + self._chunk_scores_per_token(sublayer)

    def _other_saved_per_token(self, sublayer: SublayerSizes) -> float:
        values = sublayer.up_width + sublayer.convolved_width
        if self.work.train != "adapters":
            values += sublayer.inner_width
        is_gated_feed_forward = sublayer.is_gated and not sublayer.is_state_space
        keeps_lora_apart = is_gated_feed_forward and self.work.train == "lora"
        if keeps_lora_apart:
            values += sublayer.up_width + sublayer.inner_width
        total = self.itemsize * values
        if sublayer.activation in _KEEP_A_TANH:
            tanh = 0 if keeps_lora_apart else FLOAT32  # with LoRA, XLA keeps no float32 copy
            total += (tanh + self.itemsize * sublayer.is_gated) * sublayer.inner_width
        if sublayer.is_state_space:  # its input in chunks, its output, and the gated norm's terms
            total += 2 * (self.itemsize + FLOAT32) * sublayer.inner_width
        # A scan keeps the state before each of its steps.
        return total + FLOAT32 * sublayer.recurrent_state / sublayer.chunk_size

    def _other_backward_per_token(self, sublayer: SublayerSizes) -> float:
        total = self.itemsize * (sublayer.up_width + sublayer.inner_width) + self.stream
        if self.block.is_quantized:  # the terms of a gradient add up in float32
            total += (FLOAT32 - self.itemsize) * sublayer.inner_width
        return total + 3 * self._chunk_scores_per_token(sublayer)

    def _chunk_scores_per_token(self, sublayer: SublayerSizes) -> float:
        """A row has those of one chunk at a time."""
        length = self.tokens if self.sizes.generates else self.work.length_on_a_device
        chunk = min(sublayer.chunk_size, length)
        return FLOAT32 * sublayer.state_space_heads * chunk * chunk / length

    def _saved_in_a_pipeline(self) -> float:
        """A stage keeps only its input and the results of its products."""
        attentions, others = self.block.attentions, self.block.others
        products = sum(layer.query_width + layer.key_value_width for layer in attentions)
        products += sum(layer.up_width for layer in others)
        if self.work.train == "lora":
            products *= 2
        return self.tokens * (2 * self.stream / self.work.stream_shards + self.itemsize * products)

    def _cast_weights(self) -> int:
        """The trained weights' copies in the compute dtype. FSDP and experts make theirs again."""
        if self.work.fsdp > 1:
            return 0
        in_experts = sum(layer.matrices.trained for layer in self.block.experts)
        return self.cast * (self.block.matrices.trained - in_experts)

    def _weights_in_use(self) -> float:
        """Those that it has gathered or decoded."""
        matrices, is_gathered = self.block.matrices, self.work.fsdp > 1
        if self.block.is_quantized:
            decoded = self.itemsize * min(matrices.largest / 4, _DECODED_AT_ONCE)
            return decoded + (matrices.stored_bytes if is_gathered else 0)
        return self.itemsize * matrices.values if is_gathered else 0

    def _is_fused(self, attention: AttentionSizes) -> bool:
        """Whether every accelerator has a kernel for it, which writes out no scores."""
        if attention.has_softcap or attention.has_dropout:
            return False
        return self.itemsize == 2 and attention.key_dim <= _WIDEST_FUSED_HEAD

    def _is_chunked(self, attention: AttentionSizes) -> bool:
        """Whether it trains on a chunk of queries at a time."""
        if self._is_fused(attention) or self.work.cp > 1:
            return False
        return self.work.sequence_length > QUERY_CHUNK

    def _has_local_keys(self, attention: AttentionSizes) -> bool:
        """With a two-sided window, each chunk of queries copies twice as many keys around it."""
        if self.sizes.is_causal or attention.window is None:
            return False
        return 4 * attention.window < self.work.sequence_length

    def _is_context_parallel(self) -> bool:
        return self.sizes.is_causal and self.work.cp > 1
