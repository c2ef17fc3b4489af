"""What a model returns."""

from flax import struct
from jaxtyping import Array, Float, Int

from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.cache import Cache


class Output(struct.PyTreeNode):
    """Under transformers' names, at true shapes. What a model doesn't compute is None."""

    last_hidden_state: Hidden
    hidden_states: tuple[Hidden, ...] | None = None
    logits: Float[Array, "batch ..."] | None = None
    cache: Cache | None = None
    pooler_output: Float[Array, "batch embed"] | None = None
    prediction_logits: Float[Array, "batch seq vocab"] | None = None
    seq_relationship_logits: Float[Array, "batch 2"] | None = None
    start_logits: Float[Array, "batch seq"] | None = None
    end_logits: Float[Array, "batch seq"] | None = None
    router_logits: tuple[Float[Array, "batch seq experts"], ...] | None = None
    attentions: tuple[Float[Array, "batch heads seq keys"], ...] | None = None
    chosen_experts: tuple[Int[Array, "batch seq top_k"], ...] | None = None  # beside router_logits
    # An encoder-decoder's. Its `last_hidden_state` is the decoder's.
    encoder_last_hidden_state: Hidden | None = None
    encoder_hidden_states: tuple[Hidden, ...] | None = None
    decoder_hidden_states: tuple[Hidden, ...] | None = None
    encoder_attentions: tuple[Float[Array, "batch heads seq keys"], ...] | None = None
    decoder_attentions: tuple[Float[Array, "batch heads seq keys"], ...] | None = None
    cross_attentions: tuple[Float[Array, "batch heads seq keys"], ...] | None = None
