"""Prefill and the decode step as pure functions, for users' own jitted code.

They work on a plain cache, with no engine: `prefill` makes a `DecodeState`, and `decode_step`
takes it to the next.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from jaxmodels.engine.sampling import NO_TOKEN, History, Sampler, Sampling, Scores, fold_in
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.cache import Cache
from jaxmodels.modeling.causal_lm import CausalLM, require_language_head
from jaxmodels.modeling.checks import as_array, check_ids, check_token_ids
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM, as_source, run_encoder
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.vision import images_for_decoder


class DecodeState(struct.PyTreeNode):
    """Generation between two steps. Its shapes never change, so it can be donated or scanned.

    Attributes:
        token: The newest token of each row, which the cache doesn't hold yet. A finished row
            repeats its last. It is -1 where the model's output wasn't finite.
        logprob: That token's log-probability, if `Sampling.logprobs` asked for it.
        done: Whether each row has finished.
        cache: What the model remembers of all the tokens before.
    """

    token: Int[Array, " batch"]
    logprob: Float[Array, " batch"] | None
    done: Bool[Array, " batch"]
    cache: Cache
    sampler: Sampler
    seen: Bool[Array, "batch padded_vocab"] | None  # for the repetition penalty
    step: Int[Array, " batch"]  # how many new tokens each row has before `token`
    keys: Key[Array, " batch"]
    eos_ids: Int[Array, " ids"]
    min_new_tokens: Float[Array, ""] | None


def prefill(
    model: CausalLM,
    input_ids: ArrayLike,
    cache: Cache,
    attention_mask: ArrayLike | None = None,
    *,
    inputs_embeds: ArrayLike | None = None,
    sampling: Sampling | None = None,
    key: jax.Array | None = None,
    **image_inputs: ArrayLike | None,
) -> DecodeState:
    """Run a batch of prompts into `cache`, and sample the first new token of each.

    Args:
        model: A language model.
        input_ids: (batch, seq), padded on either side. For an encoder-decoder, its source.
        cache: From `model.new_cache`, with room for the prompts and the tokens to come.
        attention_mask: (batch, seq), with 0 for padding.
        inputs_embeds: To read in place of the ids' own, such as those of text with images.
        sampling: By default greedy, with no EOS. Under jit, close over it or make it static.
        key: A JAX random key, needed when the temperature is above 0.
        **image_inputs: For a model that takes images, `pixel_values` and the like, as in its call.
            For an encoder-decoder, any `decoder_input_ids` that its answers go on from.
    """
    sampling = Sampling() if sampling is None else sampling
    _check_arguments(model, cache, attention_mask, sampling, key)
    if isinstance(model, Seq2SeqLM):
        return _prefill_after_source(
            model,
            input_ids,
            cache,
            attention_mask,
            sampling,
            key,
            inputs_embeds=inputs_embeds,
            **image_inputs,
        )
    ids = check_ids(model.config, input_ids)
    images = images_for_decoder(model, ids, inputs_embeds, image_inputs)
    if inputs_embeds is None:
        output = model.model(ids, attention_mask, cache=cache, **images)
    else:
        as_array("inputs_embeds", inputs_embeds, *ids.shape, model.config.hidden_size)
        output = model.model(None, attention_mask, inputs_embeds=inputs_embeds, cache=cache)

    return _start(model, output, ids, attention_mask, sampling, key)


def decode_step(model: CausalLM, state: DecodeState) -> DecodeState:
    """Feed `state.token` to the model and sample the next. Under jit, donate `state`."""
    is_running = ~state.done[:, None]
    ids = jnp.where(is_running, state.token[:, None], 0)
    output = model.model(ids, is_running, cache=state.cache)
    state = state.replace(cache=output.cache, step=state.step + 1)
    return model.layout.run(_with_next_token, model, output.last_hidden_state, state)


def _prefill_after_source(
    model: Seq2SeqLM,
    source: ArrayLike,
    cache: Cache,
    attention_mask: ArrayLike | None,
    sampling: Sampling,
    key: jax.Array | None,
    decoder_input_ids: ArrayLike | None = None,
    **others: ArrayLike | None,
) -> DecodeState:
    if given := [name for name, value in others.items() if value is not None]:
        raise JaxModelsError(f"An encoder-decoder's prefill takes no {' or '.join(given)}.")
    inputs = model.check_source(source, attention_mask)
    if decoder_input_ids is None:
        decoder_input_ids = jnp.full((len(inputs.tokens), 1), model.config.decoder_start_token_id)
    ids = check_ids(model.config, decoder_input_ids)
    output = model.model(ids, source=as_source(inputs, run_encoder(model, inputs)), cache=cache)
    return _start(model, output, ids, None, sampling, key)


def _start(
    model: CausalLM,
    output: Output,
    ids: Int[Array, "batch seq"],
    attention_mask: ArrayLike | None,
    sampling: Sampling,
    key: jax.Array | None,
) -> DecodeState:
    token_mask = jnp.ones(ids.shape, bool)
    if attention_mask is not None:
        token_mask = jnp.asarray(attention_mask) != 0
    key = jax.random.key(0) if key is None else key
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(ids)))
    prompts = jnp.where(token_mask, ids, -1)
    start = partial(_first_state, sampling=sampling)
    return model.layout.run(start, model, output, token_mask, prompts, keys)


def _check_arguments(
    model: CausalLM,
    cache: Cache | None,
    attention_mask: ArrayLike | None,
    sampling: Sampling,
    key: jax.Array | None,
) -> None:
    require_language_head(model)
    if cache is None:
        raise JaxModelsError("prefill needs a cache: pass model.new_cache(batch_size, capacity).")
    if not isinstance(sampling, Sampling):
        raise JaxModelsError(f"sampling must be a jm.Sampling, not a {type(sampling).__name__}.")
    check_token_ids("eos_token_id", sampling.eos_ids, model.config.vocab_size)
    if (sampling.temperature or key is not None) and not isinstance(key, jax.Array):
        raise JaxModelsError("Sampling needs a random key: pass key=jax.random.key(seed).")
    if getattr(attention_mask, "ndim", 2) != 2:
        raise JaxModelsError("prefill takes a padding mask of shape (batch, seq).")


def _first_state(
    model: CausalLM,
    output: Output,
    token_mask: Bool[Array, "batch seq"],
    prompts: Int[Array, "batch seq"],
    keys: Key[Array, " batch"],
    *,
    sampling: Sampling,
) -> DecodeState:
    """Start from the bare model's `output`. `prompts` has a negative id for padding."""
    batch, seq = token_mask.shape
    last_column = jnp.where(token_mask, jnp.arange(seq), 0).max(axis=1)
    hidden = jnp.take_along_axis(output.last_hidden_state, last_column[:, None, None], axis=1)
    sampler = Sampler.of(sampling)
    seen = None
    if sampler.repetition_penalty is not None:
        unseen = jnp.zeros(model.layout.padded(model.head.table.rows), bool)
        seen = jax.vmap(lambda ids: unseen.at[ids].set(True, wrap_negative_indices=False))(prompts)
    assert output.cache is not None
    state = DecodeState(
        token=jnp.zeros(batch, jnp.int32),
        logprob=jnp.zeros(batch, jnp.float32) if sampling.logprobs else None,
        done=~token_mask.any(axis=1),
        cache=output.cache,
        sampler=jax.tree.map(jnp.asarray, sampler),
        seen=seen,
        step=jnp.zeros(batch, jnp.int32),
        keys=keys,
        eos_ids=jnp.array(sampling.eos_ids, jnp.int32),
        min_new_tokens=jnp.float32(sampling.min_new_tokens) if sampling.min_new_tokens else None,
    )
    return _with_next_token(model, hidden, state)


def _with_next_token(model: CausalLM, hidden: Hidden, state: DecodeState) -> DecodeState:
    constrain = model.layout.constrain
    logits = model.head.padded(hidden)[:, 0]
    token = _sample(model, logits, state)
    token = jnp.where(jnp.isfinite(hidden[:, 0]).all(axis=1), token, NO_TOKEN)
    token = constrain(jnp.where(state.done, state.token, token), "batch")

    is_token = jnp.arange(logits.shape[-1]) == token[:, None]  # unlike a lookup, this stays split
    if state.seen is not None:
        state = state.replace(seen=constrain(state.seen | is_token, "batch", "vocab"))
    if state.logprob is not None:
        logprob = jnp.where(is_token, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)
        state = state.replace(logprob=constrain(jnp.where(state.done, 0, logprob), "batch"))
    done = state.done | _is_eos(state, token) | (token == NO_TOKEN)
    return state.replace(
        token=token,
        done=constrain(done, "batch"),
        keys=constrain(state.keys, "batch"),
        step=constrain(state.step, "batch"),
    )


def _sample(model: CausalLM, logits: Scores, state: DecodeState) -> Int[Array, " batch"]:
    is_allowed = None
    if state.min_new_tokens is not None:
        may_end = state.step[:, None] >= state.min_new_tokens
        is_allowed = may_end | ~_is_eos(state, jnp.arange(logits.shape[-1]))

    def history() -> History:
        assert state.seen is not None
        return History(state.seen)

    keys = partial(fold_in, state.keys, state.step)
    return state.sampler.sample(
        logits, model.head, history=history, is_allowed=is_allowed, keys=keys
    )


def _is_eos(state: DecodeState, ids: jax.Array) -> jax.Array:
    return (ids[..., None] == state.eos_ids).any(axis=-1)
