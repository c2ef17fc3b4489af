"""The calling convention that decoder-only models share, with and without an output head."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import ArrayLike

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.layers.cache import Cache
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.head import Head
from jaxmodels.layers.rotary import Rotary
from jaxmodels.models.base import C, Model, require_weights
from jaxmodels.models.blocks import Stack, run_blocks
from jaxmodels.models.checks import check_inputs
from jaxmodels.models.inputs import Inputs
from jaxmodels.models.outputs import Output


class Decoder(Model[C]):
    """Token table, causal blocks, final norm. A family declares the four attributes."""

    embed_tokens: Embedding
    rotary: Rotary
    layers: nnx.List | Stack  # each maps (x, context, cache) to (x, cache)
    norm: Any

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        cache: Cache | None = None,
        final_norm: bool = True,
        output_hidden_states: bool = False,
    ) -> Output:
        """Compute hidden states.

        Args:
            input_ids: (batch, seq). Under jit, an id outside the vocabulary gives NaN.
            attention_mask: (batch, seq) with 0 for padding, covering these tokens only. Or a
                4-D mask that is added to the scores in place of the causal one:
                (batch or 1, heads or 1, seq, keys), where keys is seq or the cache's capacity.
            position_ids: (batch or 1, seq). By default, positions count real tokens.
            inputs_embeds: (batch, seq, hidden_size), in place of `input_ids`.
            cache: From `new_cache` or an earlier output. Under jit, overfilling it gives NaN.
            final_norm: Whether `last_hidden_state` goes through the final norm.
            output_hidden_states: Also return the input of each block, then `last_hidden_state`.
        """
        require_weights(self)
        if cache is not None and not self._could_have_made(cache):
            raise JaxModelsError(
                "cache must come from this model's new_cache, or from a call to it."
            )
        inputs = check_inputs(
            self.config, input_ids, attention_mask, position_ids, inputs_embeds, cache
        )
        forward = partial(_forward, final_norm=final_norm, keep_states=output_hidden_states)
        return self.layout.run(forward, self, inputs)

    def new_cache(self, batch_size: int, capacity: int) -> Cache:
        """An empty cache with room for `capacity` tokens in each of `batch_size` rows."""
        require_int("batch_size", batch_size, 1)
        require_int("capacity", capacity, 1)
        sizes = (batch_size, self.config.num_key_value_heads, capacity, self.config.head_dim)
        layers, stacked = self.config.num_hidden_layers, isinstance(self.layers, Stack)
        return Cache.empty(self.layout, layers, sizes, self.dtype, stacked=stacked)

    def _could_have_made(self, cache: Any) -> bool:
        own = self.layout, self.config.num_hidden_layers, isinstance(self.layers, Stack)
        return isinstance(cache, Cache) and (cache.layout, cache.depth, cache.is_stacked) == own


@partial(jax.jit, static_argnames=("final_norm", "keep_states"))
def _forward(model: Decoder, inputs: Inputs, *, final_norm: bool, keep_states: bool) -> Output:
    layout, batch = model.layout, len(inputs.tokens)
    inputs = inputs.padded(layout)
    tokens, cache, context = inputs.tokens, inputs.cache, inputs.context(model.rotary)

    x = model.embed_tokens.lookup_or_cast(tokens)
    caches = None if cache is None else cache.layers
    (*states, x), written = run_blocks(
        model.layers, x, context, caches, rematerialize=model.rematerialize
    )
    if final_norm:
        x = model.norm(x)

    trim = partial(layout.trim, batch=batch)
    if cache is not None:
        lengths = cache.lengths + inputs.real.sum(axis=1, dtype=jnp.int32)
        x = jnp.where(lengths[:, None, None] > cache.capacity, jnp.nan, x)
        cache = cache.replace(layers=written, lengths=layout.constrain(trim(lengths), "batch"))
    hidden_states = tuple(map(trim, [*states, x])) if keep_states else None
    return Output(trim(x), hidden_states=hidden_states, cache=cache)


class CausalLM(Model[C]):
    """A decoder, an output head and perhaps an `lm_head_bias`. Generation needs nothing more."""

    model: Decoder
    lm_head: Embedding | None  # None when tied, so that the table is one leaf with one gradient

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        cache: Cache | None = None,
        output_hidden_states: bool = False,
    ) -> Output:
        """Compute float32 logits, and all that the bare model does from the same arguments."""
        output = self.model(
            input_ids,
            attention_mask,
            position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            output_hidden_states=output_hidden_states,
        )
        return output.replace(logits=self.layout.run(_logits, self.head, output.last_hidden_state))

    @property
    def head(self) -> Head:
        """The output head, for `jm.serialized_cross_entropy` or to call on hidden states."""
        table = self.model.embed_tokens if self.lm_head is None else self.lm_head
        return Head(table, getattr(self, "lm_head_bias", None), self.config.vocab_size)

    def new_cache(self, batch_size: int, capacity: int) -> Cache:
        """An empty cache with room for `capacity` tokens in each of `batch_size` rows."""
        return self.model.new_cache(batch_size, capacity)


def require_language_head(model: Model) -> None:
    if not isinstance(model, CausalLM):
        raise JaxModelsError(f"A {type(model).__name__} has no language head to predict tokens.")


@jax.jit
def _logits(head: Head, x: Hidden) -> jax.Array:
    return head(x)
