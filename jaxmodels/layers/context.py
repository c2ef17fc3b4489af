"""What all the blocks of one forward pass are told about its tokens.

A model builds one `Context` from its arguments. Each block gets it, and passes it on to those of
its layers that mix tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmodels.kernels.attention import MASKED, KeyValues, TokenSlots, VisibleKeys
from jaxmodels.kernels.paged import PageTable
from jaxmodels.layers.rotary import Rotation
from jaxmodels.pytrees import tuple_pytree
from jaxmodels.sharding.layout import pad_to

ScoreBias = Float[Array, "#batch #all_heads #seq keys"]  # to add to attention's scores
# The same for causal attention, by how far back a key is. The last is for all that are farther.
DistanceBias = Float[Array, "1 1 all_heads distances"]


@tuple_pytree(static=1)
class StateSlots(NamedTuple):
    """Where in an engine's pool each row of a step keeps its per-sequence state.

    A row starts from the state in its source slot, or from zeros at the start of its text. It
    leaves its last token's state in its target slot. A row of padding writes nothing.
    """

    sources: Int[Array, "batch 1"]
    targets: Int[Array, "batch 1"]
    starts: Int[Array, "batch 1"]  # how many tokens the state in the source slot has seen
    # Whether a row may start from an earlier row's target, so that the rows must run in order.
    in_order: bool


@tuple_pytree()
class RelayedKeys(NamedTuple):
    """In a pipeline, the new keys that a layer has shared, as they reach a later stage."""

    new: KeyValues
    is_from_earlier_stage: Bool[Array, ""]  # false up to the stage that has the layer


@tuple_pytree()
class Source(NamedTuple):
    """What cross-attention sees: an encoder's output, or the keys that a cache has made of it."""

    hidden: Float[Array, "batch source_seq embed"] | None
    tokens: TokenSlots

    @classmethod
    def cached(cls, lengths: Int[Array, " batch"]) -> "Source":
        """Its `tokens` are one of padding, which stands after each row's `lengths`."""
        return cls(None, TokenSlots(jnp.zeros((len(lengths), 1), bool), lengths[:, None]))


@tuple_pytree(static=4)
class Context(NamedTuple):
    """What the blocks of one forward pass share. A block passes it to its layers.

    Attributes:
        layer_input: This block's own input, if the decoder has `embed_for_layers`.
    """

    tokens: TokenSlots  # which are padding, and where each stands in its text
    rotations: tuple[Rotation, ...] = ()  # one for each of the model's rotary embeddings
    mask: ScoreBias | None = None  # a caller's 4-D mask, which replaces the usual masking
    bias: ScoreBias | None = None  # the model's, as for relative positions, added beside any mask

    # From `embed_for_layers`. `for_layer` turns the first into the second.
    all_layer_inputs: Float[Array, "batch seq layers ..."] | None = None
    layer_input: Float[Array, "batch seq ..."] | None = None
    shared_keys: dict[str, VisibleKeys] | None = None  # those of earlier blocks, by `shared_as`
    relayed_keys: dict[str, RelayedKeys] | None = None  # likewise
    common_input: Float[Array, "1 ..."] | None = None  # an encoder's, for all blocks and rows
    source: Source | None = None  # in an encoder-decoder's decoder

    # Only in an engine's step.
    page_tables: dict[int, PageTable] | None = None  # by the window of the layers that use each
    source_table: PageTable | None = None
    distance_bias: DistanceBias | None = None  # in place of `bias`
    state_slots: StateSlots | None = None
    adapter_ranks: Bool[Array, "batch 1 rank"] | None = None  # which LoRA ranks each row uses

    # Static under jit, so they must stay the last four fields.
    is_causal: bool = True
    padding_is_last: bool = False  # whether it is certain that no real token follows padding
    output_attentions: bool = False
    output_router_logits: bool = False

    @classmethod
    def unpadded(cls, batch: int, seq: int, *, is_causal: bool) -> "Context":
        """For rows that each hold one whole text, with no padding."""
        slots = jnp.broadcast_to(jnp.arange(seq), (batch, seq))
        tokens = TokenSlots(jnp.ones((batch, seq), bool), slots)
        return cls(tokens, is_causal=is_causal, padding_is_last=True)

    def padded_to(self, length: int, *, has_cache: bool) -> "Context":
        """This context, for rows that have been lengthened to `length` with padding."""
        seq = self.tokens.slots.shape[1]

        def lengthen(array: jax.Array) -> jax.Array:
            return pad_to(array, [len(array), length])

        def lengthen_bias(bias: ScoreBias) -> ScoreBias:
            if bias.shape[2] > 1:  # it has a row for each query
                bias = pad_to(bias, [*bias.shape[:2], length])
            if has_cache:  # the keys are then the cache's slots, whose number doesn't change
                return bias
            # Score the added keys below masked ones, so that a query whose keys are all masked
            # still gives them no weight.
            bias = jnp.broadcast_to(bias, (*bias.shape[:3], seq))
            margins = [(0, 0), (0, 0), (0, 0), (0, length - seq)]
            return jnp.pad(bias, margins, constant_values=2 * MASKED)

        tokens = jax.tree.map(lengthen, self.tokens)
        # The added tokens stand where the row's next real token would.
        next_slot = (self.tokens.slots + self.tokens.token_mask)[:, -1:]
        slots = jnp.where(jnp.arange(length) < seq, tokens.slots, next_slot)
        return self._replace(
            tokens=tokens._replace(slots=slots),
            rotations=jax.tree.map(lengthen, self.rotations),
            mask=jax.tree.map(lengthen_bias, self.mask),
            bias=jax.tree.map(lengthen_bias, self.bias),
            all_layer_inputs=jax.tree.map(lengthen, self.all_layer_inputs),
        )

    def only_where(self, is_real: Bool[Array, "..."]) -> "Context":
        """This context, with padding in the rows where `is_real`, of shape (batch, 1), is false."""

        def masked(tokens: TokenSlots) -> TokenSlots:
            return tokens._replace(token_mask=tokens.token_mask & is_real)

        source = self.source and self.source._replace(tokens=masked(self.source.tokens))
        return self._replace(tokens=masked(self.tokens), source=source)

    def for_layer(self, layer: Int[Array | np.ndarray, ""]) -> "Context":
        """This context as one layer sees it: with its `layer_input`, if there is one."""
        if self.all_layer_inputs is None:
            return self
        layer_input = jnp.take(self.all_layer_inputs, layer, axis=2, mode="clip")
        return self._replace(all_layer_inputs=None, layer_input=layer_input)

    def with_shared_keys(self, shared_keys: dict[str, VisibleKeys]) -> "Context":
        """This context, for the blocks after one that has shared these keys."""
        if not shared_keys:
            return self
        return self._replace(shared_keys=(self.shared_keys or {}) | shared_keys)
