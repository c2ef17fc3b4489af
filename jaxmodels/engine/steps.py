"""Prefill and the decode step as pure functions, for users' own jitted code."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from jaxmodels.engine.sampling import Sampler, Sampling
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.cache import Cache
from jaxmodels.modeling.checks import as_array, check_ids, check_token_ids
from jaxmodels.modeling.decoder import CausalLM, require_language_head


class DecodeState(struct.PyTreeNode):
    """Generation between two steps. Its shapes never change, so it can be donated or scanned.

    Attributes:
        token: The newest token of each row, which the cache doesn't hold yet. A finished row
            repeats its last. It is -1 where the model's output wasn't finite.
        logprob: That token's log-probability, if `Sampling.logprobs` asked for it.
        done: Whether each row has finished.
        cache: The keys and values of all the tokens before.
    """

    token: Int[Array, " batch"]
    logprob: Float[Array, " batch"] | None
    done: Bool[Array, " batch"]
    cache: Cache
    sampler: Sampler
    seen: Bool[Array, "batch padded_vocab"] | None  # for the repetition penalty
    step: Int[Array, " batch"]  # how many tokens each row has before `token`
    keys: Key[Array, " batch"]


def prefill(
    model: CausalLM,
    input_ids: ArrayLike,
    cache: Cache,
    attention_mask: ArrayLike | None = None,
    *,
    inputs_embeds: ArrayLike | None = None,
    sampling: Sampling | None = None,
    key: jax.Array | None = None,
) -> DecodeState:
    """Run a batch of prompts into `cache`, and choose the first new token of each.

    Args:
        model: A causal language model.
        input_ids: (batch, seq), padded on either side.
        cache: From `model.new_cache`, with room for the prompts and the tokens to come.
        attention_mask: (batch, seq), with 0 for padding.
        inputs_embeds: To read in place of the ids' own, such as those of text with images.
        sampling: By default greedy, with no EOS. Under jit, close over it or make it static.
        key: A JAX random key, needed when the temperature is above 0.
    """
    sampling = Sampling() if sampling is None else sampling
    require_language_head(model)
    if cache is None:
        raise JaxModelsError("prefill needs a cache: pass model.new_cache(batch_size, capacity).")
    if not isinstance(sampling, Sampling):
        raise JaxModelsError(f"sampling must be a jm.Sampling, not a {type(sampling).__name__}.")
    check_token_ids("eos_token_id", sampling.eos_token_id, model.config.vocab_size)
    if (sampling.temperature or key is not None) and not isinstance(key, jax.Array):
        raise JaxModelsError("Sampling needs a random key: pass key=jax.random.key(seed).")
    if getattr(attention_mask, "ndim", 2) != 2:
        raise JaxModelsError("prefill takes a padding mask of shape (batch, seq).")
    ids = check_ids(model.config, input_ids)
    if inputs_embeds is not None:
        as_array("inputs_embeds", inputs_embeds, *ids.shape, model.config.hidden_size)
    own_ids = ids if inputs_embeds is None else None
    hidden = model.model(own_ids, attention_mask, inputs_embeds=inputs_embeds, cache=cache)
    token_mask = (
        jnp.ones(ids.shape, bool) if attention_mask is None else jnp.asarray(attention_mask) != 0
    )
    key = jax.random.key(0) if key is None else key
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(ids)))
    prompts = jnp.where(token_mask, ids, -1)
    args = (model, hidden, token_mask, prompts, Sampler.of(sampling), keys)
    return model.layout.run(lambda *args: _first_state(*args, logprobs=sampling.logprobs), *args)


def decode_step(model: CausalLM, state: DecodeState) -> DecodeState:
    """Feed `state.token` to the model and choose the next. Under jit, donate `state`."""
    running = ~state.done[:, None]
    output = model.model(jnp.where(running, state.token[:, None], 0), running, cache=state.cache)
    state = state.replace(cache=output.cache, step=state.step + 1)
    return model.layout.run(_choose, model, output.last_hidden_state, state)


def _first_state(
    model: CausalLM,
    output: Any,
    token_mask: Bool[Array, "batch seq"],
    prompts: Int[Array, "batch any"],
    sampler: Sampler,
    keys: Key[Array, " batch"],
    *,
    logprobs: bool,
) -> DecodeState:
    """Start from the bare model's `output`. `prompts` has every id so far. Negatives are none."""
    batch, seq = token_mask.shape
    last = jnp.where(token_mask, jnp.arange(seq), 0).max(axis=1)
    hidden = jnp.take_along_axis(output.last_hidden_state, last[:, None, None], axis=1)
    seen = None
    if sampler.repetition_penalty is not None:
        unseen = jnp.zeros(model.layout.padded(model.head.table.rows), bool)
        seen = jax.vmap(lambda ids: unseen.at[ids].set(True, wrap_negative_indices=False))(prompts)
    state = DecodeState(
        token=jnp.zeros(batch, jnp.int32),
        logprob=jnp.zeros(batch, jnp.float32) if logprobs else None,
        done=~token_mask.any(axis=1),
        cache=output.cache,
        sampler=jax.tree.map(jnp.asarray, sampler),
        seen=seen,
        step=jnp.zeros(batch, jnp.int32),
        keys=keys,
    )
    return _choose(model, hidden, state)


def _choose(model: CausalLM, hidden: Hidden, state: DecodeState) -> DecodeState:
    constrain, logits = model.layout.constrain, model.head.padded(hidden)[:, 0]
    token = state.sampler.choose(logits, model.head, state.seen, state.step, state.keys)
    token = jnp.where(jnp.isfinite(hidden[:, 0]).all(axis=1), token, -1)
    token = constrain(jnp.where(state.done, state.token, token), "batch")

    chosen = jnp.arange(logits.shape[-1]) == token[:, None]  # unlike a lookup, this stays split
    if state.seen is not None:
        state = state.replace(seen=constrain(state.seen | chosen, "batch", "vocab"))
    if state.logprob is not None:
        logprob = jnp.where(chosen, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)
        state = state.replace(logprob=constrain(jnp.where(state.done, 0, logprob), "batch"))
    done = state.done | state.sampler.is_eos(token) | (token < 0)
    by_row = {"done": done, "keys": state.keys, "step": state.step}
    return state.replace(token=token, **{n: constrain(x, "batch") for n, x in by_row.items()})
