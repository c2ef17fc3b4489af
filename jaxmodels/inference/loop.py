"""The one decode loop. It keeps the device a step ahead of the host."""

import weakref
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.images import load_images
from jaxmodels.inference.completion import Row
from jaxmodels.inference.options import DEFAULT_NEW_TOKENS
from jaxmodels.inference.prompts import IMAGE
from jaxmodels.inference.sampling import Sampler
from jaxmodels.inference.steps import DecodeState, decode_step, first_state, row_keys
from jaxmodels.layers.cache import Cache
from jaxmodels.models.decoder import CausalLM
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.mesh import CPU_COMPILER_OPTIONS


class Memory(NamedTuple):
    """A one-row cache from an earlier turn, the tokens in it, and the weights that made it."""

    token_ids: list[int]
    cache: Cache
    weights: list[weakref.ref]


class Loop:
    """Generates for one batch at a time. Every shape is rounded up, so compilations are few."""

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self._memory: Memory | None = None

    def run(self, rows: dict[int, Row], *, remember: bool = False) -> Iterator[None]:
        """Advance `rows`, keyed by their place in the request, and yield after each token.

        With `remember`, the one row starts from the last remembered cache and leaves its own.
        """
        batch = list(rows.values())
        # Once for each batch: flattening takes milliseconds, and the model may have been updated.
        weights, structure = jax.tree.flatten(self.model)
        prefill, decode = compiled_steps(structure, self.model.layout.platform)
        with jax.set_mesh(None):  # an ambient Explicit mesh would clash with the model's
            state, chosen = prefill(weights, *self._prefill_arguments(rows, weights, remember))
        steps, longest = max(row.limit for row in batch), max(len(row.prompt) for row in batch)
        try:
            for step in range(1, steps + 1):
                previous = chosen
                if step < steps:  # queue the next step, and only then wait for this one's token
                    with jax.set_mesh(None):
                        if longest + step > state.cache.capacity:
                            state = state.replace(cache=state.cache.grown(bucket(longest + step)))
                        state, chosen = decode(weights, state)
                tokens, logprobs = to_host(previous)
                for i, row in enumerate(batch):
                    if row.finish_reason is None:
                        row.append(int(tokens[i]), None if logprobs is None else float(logprobs[i]))
                if all(row.finish_reason for row in batch):
                    break
                yield
        except GeneratorExit:  # an abandoned stream still leaves a sound cache
            pass
        if remember:
            token_ids = batch[0].prompt + batch[0].token_ids[:-1]
            self._memory = Memory(token_ids, state.cache, list(map(weakref.ref, weights)))

    def _prefill_arguments(self, rows: dict[int, Row], weights: list, remember: bool) -> tuple:
        batch = list(rows.values())
        options = batch[0].options
        size = self.model.layout.padded(Axis("batch", bucket(len(batch), smallest=1)))
        # Attention pays for the whole cache, so a high limit gets its room only if it's reached.
        needed = max(len(row.prompt) + min(row.limit, DEFAULT_NEW_TOKENS) for row in batch)
        capacity = bucket(needed, smallest=128)
        cache = self._recall(batch[0], weights, capacity) if remember else None
        cache = cache or self.model.new_cache(size, capacity)

        sampler = Sampler.of(options.sampling)
        unseen = _padded([row.prompt[row.cached_tokens :] for row in batch], size)
        penalized = sampler.repetition_penalty is not None
        prompts = _padded([row.prompt for row in batch], size) if penalized else None
        places = np.array([*rows, *[0] * (size - len(rows))], np.int32)
        seed, logprobs = np.uint32(options.seed), options.sampling.logprobs
        images = self._image_tokens(batch, unseen)
        return cache, unseen, images, prompts, sampler, seed, places, logprobs

    def _image_tokens(self, batch: list[Row], ids: np.ndarray) -> np.ndarray | None:
        """Embeddings shaped like `ids`, with the images' in their places.

        Images go through the encoder a fixed few at a time, so that it compiles once.
        """
        if not (images := [image for row in batch for image in row.images]):
            return None
        model: Any = self.model
        size, count, tokens = model.config.image_size, model.layout.shards("batch"), []
        for start in range(0, len(images), count):
            some = images[start : start + count]
            pixels = np.resize(load_images(some, size), (count, 3, size, size))
            tokens += list(to_host(model.embed_images(pixels))[: len(some)])
        embeds = np.zeros((*ids.shape, model.config.hidden_size), model.dtype)
        embeds[ids == IMAGE] = np.concatenate(tokens)
        return embeds

    def _recall(self, row: Row, weights: list, capacity: int) -> Cache | None:
        """The remembered cache, cut back to the tokens with which `row` begins."""
        memory, self._memory = self._memory, None  # it is about to be donated
        stable = self.model.model.rotary.stable_length
        if memory is None or max(len(row.prompt), len(memory.token_ids)) > stable:
            return None
        if any(old() is not new for old, new in zip(memory.weights, weights, strict=False)):
            return None
        pairs = list(zip(memory.token_ids, row.prompt[:-1], strict=False))
        row.cached_tokens = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        if row.cached_tokens == 0 or memory.cache.capacity > 2 * capacity:
            row.cached_tokens = 0  # a new, short conversation shouldn't pay for a long one's cache
            return None
        lengths = jnp.full_like(memory.cache.lengths, row.cached_tokens)
        return memory.cache.replace(lengths=lengths).grown(capacity)


def bucket(size: int, smallest: int = 32) -> int:
    """Round up to a power of two, or from 256 on also to the point half-way between two."""
    power = max(smallest, 1 << (size - 1).bit_length())
    return power * 3 // 4 if 256 < size <= power * 3 // 4 else power


def _padded(sequences: list[list[int]], rows: int) -> np.ndarray:
    ids = np.full((rows, bucket(max(map(len, sequences)))), -1, np.int32)
    for row, sequence in zip(ids, sequences, strict=False):
        row[: len(sequence)] = sequence
    return ids


@lru_cache(maxsize=16)  # so that generators for one architecture and mesh share their code
def compiled_steps(structure: Any, platform: str) -> tuple[Any, Any]:
    options = CPU_COMPILER_OPTIONS if platform == "cpu" else None
    jit = partial(jax.jit, donate_argnums=1, compiler_options=options)

    # Each returns the new tokens a second time, since the next step consumes the state.
    def prefill(
        weights: list[jax.Array],
        cache: Cache,
        ids: jax.Array,
        images: jax.Array | None,
        prompts: jax.Array,
        sampler: Sampler,
        seed: jax.Array,
        places: jax.Array,
        logprobs: bool,
    ) -> Any:
        model, real = jax.tree.unflatten(structure, weights), ids != -1
        embeds = model.model.embed_tokens(jnp.maximum(ids, 0))
        if images is not None:
            embeds = jnp.where(ids[..., None] == IMAGE, images, embeds)
        output = model.model(None, real, inputs_embeds=embeds, cache=cache)
        keys = row_keys(jax.random.key(seed), places)
        state = first_state(model, output, real, prompts, sampler, keys, logprobs=logprobs)
        return state, (state.token, state.logprob)

    def step(weights: list[jax.Array], state: DecodeState) -> Any:
        state = decode_step(jax.tree.unflatten(structure, weights), state)
        return state, (state.token, state.logprob)

    return jit(prefill, static_argnames="logprobs"), jit(step)
