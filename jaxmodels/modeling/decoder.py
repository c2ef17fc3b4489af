"""The contract of a decoder-only model: embed, run causal blocks, and normalize.

A call, generation, the loss, scoring and plans all compose these same parts. So a family changes
what it computes by changing a part, and never by overriding the call.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.layers.context import Context, Source
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.image_tokens import ImageTokens
from jaxmodels.layers.intermediates import Sown, keep_sown, method_version, sown_in
from jaxmodels.layers.relative_bias import RelativeBias
from jaxmodels.layers.rotary import Rotary, as_rotaries, has_sections
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.layers.state.cache import (
    Cache,
    advanced,
    empty_cache,
    has_sequence_state,
    with_room_for_source,
    with_shifts,
)
from jaxmodels.layers.state.paged import PagedCache
from jaxmodels.layers.state.specs import StateSpec, TokenStateSpec
from jaxmodels.modeling.base import C, Model, require_attributes, require_weights
from jaxmodels.modeling.checks import (
    check_cache_expiry,
    check_cache_keeps_all,
    check_dropout_key,
    check_inputs,
    check_learned_positions,
    outgrows,
)
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch
from jaxmodels.modeling.user_code.probe import findings_of
from jaxmodels.modeling.user_code.refusals import (
    nan_for_wrong_rows,
    require_cacheable,
    require_right_results,
)

if TYPE_CHECKING:
    from jaxmodels.modeling.classifier import DecoderClassifier


class Decoder(Model[C]):
    """Embeddings, causal blocks and a final norm. A family's `declare` sets these attributes.

    Attributes:
        embed_tokens: A `jm.Embedding`.
        rotary: The config's, or a tuple of several, or None for no rotary embedding.
        layers: An `nnx.List` of blocks, each of which maps `(x, context, cache)` to `(x, cache)`.
            One that has experts returns its router logits too.
        norm: Applied to the last block's output.
    """

    embed_tokens: Embedding
    rotary: Rotary | tuple[Rotary, ...] | None
    norm: Callable[[Hidden], Hidden]
    relative_bias: RelativeBias | None = None

    input_names: ClassVar[tuple[str, ...]] = ("attention_mask", "position_ids")
    Classifier: ClassVar[
        type["DecoderClassifier"]
    ]  # with a head for sequences, once the class is registered

    if TYPE_CHECKING:  # a family assigns a list, which `__setattr__` makes a stack

        @property
        def layers(self) -> BlockStack: ...

        @layers.setter
        def layers(self, blocks: nnx.List | BlockStack) -> None: ...

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "layers" and not isinstance(self.layers, BlockStack):
            super().__setattr__(name, BlockList(self.layers, self.layout))

    def embed_ids(self, ids: Int[Array, "batch seq"]) -> Hidden:
        """Each token's embedding, which is what `inputs_embeds` stands in for."""
        return self.embed_tokens(ids)

    def embed_sequence(self, embeds: Hidden, positions: Int[Array, "batch seq"]) -> Hidden:
        """The first block's input. Override this to add learned positions, or a norm."""
        return embeds

    def embed_for_layers(
        self, ids: Int[Array, "batch seq"] | None, embeds: Hidden
    ) -> Float[Array, "batch seq layers ..."] | None:
        """Override this to give each block an input of its own, as its `context.layer_input`.

        `ids` is None if the call had `inputs_embeds`. Where `embeds` has an image's tokens, `ids`
        has the id of padding.
        """
        return None

    @property
    def cache_expires_at(self) -> int | None:
        """If set, a `jm.Generator` computes a row's cache again as the row outgrows this length."""
        return None

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        images: ImageTokens | None = None,
        source: Source | None = None,
        cache: Cache | None = None,
        final_norm: bool = True,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        output_router_logits: bool = False,
        dropout_key: Key = None,
    ) -> Output:
        """Compute hidden states.

        Args:
            input_ids: (batch, seq). Under jit, an id outside the vocabulary gives NaN.
            attention_mask: (batch, seq) with 0 for padding, covering these tokens only. Or a
                4-D mask that is added to the scores in place of the causal one:
                (batch or 1, heads or 1, seq, keys), where keys is seq or the cache's capacity.
            position_ids: (batch or 1, seq). By default, positions count real tokens. With no
                mask and no cache, a row is packed: each position of 0 begins a new document,
                which doesn't see those before it.
            inputs_embeds: (batch, seq, hidden_size), in place of `input_ids`.
            images: What an image model's tower has made, for the places that `input_ids` mark.
            source: What an encoder-decoder's encoder has made, for cross-attention.
            cache: From `new_cache` or an earlier output. Under jit, overfilling it gives NaN.
            final_norm: Whether `last_hidden_state` goes through the final norm.
            output_hidden_states: Also return the input of each block, then `last_hidden_state`.
            output_attentions: Also return the weights of each attention, as (batch, heads, seq,
                keys), with keys as for a 4-D mask. This rules the fused kernels out.
            output_router_logits: Also return the scores of each layer that has experts, and as
                `chosen_experts` the numbers of those that each token went through.
            dropout_key: A JAX random key turns dropout on, the same way on every mesh.
        """
        require_weights(self)
        check_dropout_key(dropout_key)
        if cache is not None and not self._could_have_made(cache):
            raise JaxModelsError(
                "cache must come from this model's new_cache, or from a call to it."
            )
        inputs = check_inputs(
            self.config, input_ids, attention_mask, position_ids, inputs_embeds, cache
        )._replace(images=images, source=source)
        _check_against_model(self, inputs)
        if output_attentions and cache is not None:
            check_cache_keeps_all(cache, "The result of output_attentions")
        wanted = _Wanted(final_norm, output_hidden_states, output_attentions, output_router_logits)
        forward = partial(_forward, wanted=wanted, version=method_version())
        output, sown = self.layout.run(forward, with_dropout_key(self, dropout_key), inputs)
        keep_sown(self, sown)
        return output

    def new_cache(self, batch_size: int, capacity: int, *, sliding: bool = True) -> Cache:
        """An empty cache with room for `capacity` tokens in each of `batch_size` rows.

        A layer that has a window keeps only that many tokens. With `sliding=False` it keeps them
        all, as a 4-D mask and `output_attentions` need.
        """
        require_int("batch_size", batch_size, 1)
        require_int("capacity", capacity, 1)
        specs = state_specs(self) if sliding else _without_windows(state_specs(self))
        has_shifts = has_sections(self.rotary)
        return empty_cache(
            self.layout, specs, batch_size, capacity, self.dtype, has_shifts=has_shifts
        )

    def check_batch(self, batch: Batch) -> dict[str, jax.Array | None]:
        mask, positions = batch.get("attention_mask"), batch.get("position_ids")
        inputs = check_inputs(self.config, batch["input_ids"], mask, positions)
        _check_against_model(self, inputs)
        return {
            "input_ids": inputs.tokens,
            "attention_mask": inputs.attention_mask,
            "position_ids": inputs.position_ids,
        }

    def _check_declared(self) -> None:
        require_attributes(self, Decoder, "embed_tokens", "rotary", "layers", "norm")

    def _could_have_made(self, cache: object) -> bool:
        if not isinstance(cache, Cache) or cache.layout != self.layout:
            return False
        if has_sections(self.rotary) and cache.shifts is None and not isinstance(cache, PagedCache):
            return False
        specs = self.layers.state_specs
        return cache.specs in (specs, _without_windows(specs))


def state_specs(model: Decoder) -> tuple[StateSpec, ...]:
    """What a cache must hold for this model. It raises if a block has undeclared state."""
    require_cacheable(findings_of(model, as_rotaries(model.rotary)))
    return model.layers.state_specs


def _without_windows(specs: tuple[StateSpec, ...]) -> tuple[StateSpec, ...]:
    return tuple(
        replace(spec, window=None) if isinstance(spec, TokenStateSpec) else spec for spec in specs
    )


def decoder_context_length(model: Decoder) -> int:
    """The most tokens in a row that it is meant for, with any rotary scaling."""
    lengths = (rotary.context_length for rotary in as_rotaries(model.rotary))
    return max(lengths, default=model.config.max_sequence_length)


def stable_length(model: Decoder) -> int:
    """Up to this length, a token's keys don't depend on how many tokens follow it."""
    lengths = (rotary.stable_length for rotary in as_rotaries(model.rotary))
    return min(lengths, default=decoder_context_length(model))


def _check_against_model(model: Decoder, inputs: Inputs) -> None:
    """Refuse arguments that are well formed, but that this model's layers can't follow."""
    if inputs.source is not None and len(inputs.source.tokens.slots) != len(inputs.tokens):
        raise JaxModelsError(
            f"The encoder's input has {len(inputs.source.tokens.slots)} row(s), and "
            f"decoder_input_ids has {len(inputs.tokens)}. Give each source one target."
        )
    if model.rotary is None:
        check_learned_positions(inputs, decoder_context_length(model))
    if (limit := _cache_expiry(model, inputs.cache)) is not None:
        check_cache_expiry(inputs, limit)
    if inputs.attention_mask is not None and not inputs.has_padding_mask:
        _require_only_attention(model)
    require_right_results(findings_of(model, as_rotaries(model.rotary)), model.layout, inputs)


def _require_only_attention(model: Decoder) -> None:
    if has_sequence_state(model.layers.state_specs):
        raise JaxModelsError(
            f"A {type(model).__name__} has recurrent layers, from which a 4-D attention_mask can't "
            "hide tokens. Pass a padding mask of shape (batch, seq), or position_ids to pack a row."
        )


def _cache_expiry(model: Decoder, cache: Cache | None) -> int | None:
    """The length past which a row's cached keys are stale. An engine renews its pages itself."""
    return None if cache is None or isinstance(cache, PagedCache) else model.cache_expires_at


class _Wanted(NamedTuple):
    """The options of a call that change its program."""

    final_norm: bool
    hidden_states: bool
    attentions: bool
    router_logits: bool


@partial(jax.jit, static_argnames=("wanted", "version"))
def _forward(
    model: Decoder, inputs: Inputs, *, wanted: _Wanted, version: Hashable
) -> tuple[Output, Sown]:
    cache = inputs.cache
    if inputs.source is not None and cache is not None and not isinstance(cache, PagedCache):
        cache = with_room_for_source(cache, inputs.source.tokens.token_mask)
    padded = inputs._replace(cache=cache).padded(model.layout)
    trim = partial(model.layout.trim, batch=len(inputs.tokens))

    x, context = first_block_inputs(model, padded)
    context = context._replace(
        output_attentions=wanted.attentions, output_router_logits=wanted.router_logits
    )
    stack = model.layers(x, context, None if cache is None else cache.layers)
    *block_inputs, x = stack.hidden_states
    x = trim(model.norm(x) if wanted.final_norm else x)

    # Traced arguments can't be refused, so a row whose result would be wrong gets NaN.
    x = nan_for_wrong_rows(x, findings_of(model, as_rotaries(model.rotary)), inputs)
    if cache is not None:
        lengths = cache.lengths + inputs.token_mask.sum(axis=1, dtype=jnp.int32)
        x = jnp.where(_has_lost_tokens(model, cache, lengths)[:, None, None], jnp.nan, x)
        cache = advanced(cache, stack.states, lengths)
        if cache.shifts is not None and (grid := inputs.grid_positions) is not None:
            cache = with_shifts(cache, grid.shifts, inputs.slots, inputs.token_mask)

    if wanted.router_logits and not stack.router_logits:
        raise JaxModelsError(f"A {type(model).__name__} has no experts, and so no router logits.")
    output = Output(
        x,
        hidden_states=(*map(trim, block_inputs), x) if wanted.hidden_states else None,
        attentions=tuple(map(trim, stack.attentions)) if wanted.attentions else None,
        cross_attentions=tuple(map(trim, stack.cross_attentions)) or None,
        router_logits=tuple(map(trim, stack.router_logits)) if wanted.router_logits else None,
        chosen_experts=tuple(map(trim, stack.chosen_experts)) if wanted.router_logits else None,
        cache=cache,
    )
    return output, sown_in(model)


def first_block_inputs(model: Decoder, inputs: Inputs) -> tuple[Hidden, Context]:
    """For checked inputs, whose batch divides over the mesh."""
    embeds, layer_inputs = _embed(model, inputs)
    context = inputs.causal_context(as_rotaries(model.rotary))
    if model.relative_bias is not None:
        context = inputs.with_relative_bias(context, model.relative_bias)
    x = model.embed_sequence(embeds, inputs.positions)
    return x, context._replace(all_layer_inputs=layer_inputs)


def _embed(model: Decoder, inputs: Inputs) -> tuple[Hidden, jax.Array | None]:
    """Each token's embedding, and the inputs of single layers."""
    ids, images = inputs.tokens if inputs.tokens.ndim == 2 else None, inputs.images
    embeds = (inputs.tokens if ids is None else model.embed_ids(ids)).astype(model.dtype)
    if images is None:
        return embeds, model.embed_for_layers(ids, embeds)
    embeds = images.in_place_of(embeds)
    if (layer_inputs := images.layer_inputs) is not None:
        return embeds, layer_inputs
    if ids is not None:
        ids = jnp.where(images.mask, model.config.pad_token_id or 0, ids)
    return embeds, model.embed_for_layers(ids, embeds)


def _has_lost_tokens(
    model: Decoder, cache: Cache, lengths: Int[Array, " batch"]
) -> Bool[Array, " batch"]:
    """Whether each row, in growing to `lengths`, needed what `cache` doesn't hold."""
    is_lost = lengths > cache.capacity
    if cache.min_lengths is not None:
        is_lost |= cache.lengths < cache.min_lengths
    if (limit := _cache_expiry(model, cache)) is not None:
        is_lost |= outgrows(cache.lengths, lengths, limit)
    return is_lost
