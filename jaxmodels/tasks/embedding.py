"""`jm.embed`: a vector for each text, pooled as sentence-transformers would."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer, normalizers

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.modeling.base import Model, require_model
from jaxmodels.modeling.decoder import context_length, without_head
from jaxmodels.modeling.tasks import SequenceClassification
from jaxmodels.tasks.batching import Batch, Batcher, call
from jaxmodels.tasks.embedding_recipe import POOLINGS, Recipe, Step
from jaxmodels.tasks.texts import Texts


def embed(
    model: Model,
    tokenizer: Any,
    texts: Iterable[str] | str,
    *,
    prompt_name: str | None = None,
    pooling: str | None = None,
    normalize: bool | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> np.ndarray:
    """A float32 array with a row for each text, in order.

    Args:
        model: An encoder or a decoder. Its head, if it has one, isn't used. A reranker is
            refused, unless you choose a `pooling`.
        tokenizer: From `jm.load_tokenizer`.
        texts: Any iterable. It is read a few thousand texts at a time.
        prompt_name: One of the checkpoint's prompts, such as "query", to put before each text.
        pooling: "mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean" or "lasttoken".
            This and the next two default to the checkpoint's sentence-transformers files, and
            without those to an encoder's mean or a decoder's last token, unnormalized, over as
            many tokens as the model takes.
        normalize: Whether to scale each vector to length one.
        max_length: Longer texts are cut to this many tokens, with a warning. Without this or
            sentence-transformers files, a text that a decoder can't take whole is refused.
        batch_size: By default, as many rows as suit their length and the device.
        progress: Whether to show a progress bar on standard error.
    """
    embedder = Embedder(model, tokenizer, texts, prompt_name, pooling, normalize, max_length)
    source = embedder.source
    batcher = Batcher(without_head(model), source.max_length, batch_size)

    def vectors() -> Iterator[np.ndarray]:
        for _, encodings, bar in source.encoded_chunks("Embedding", progress, embedder.prompted):
            yield from batcher.run(embedder.forward, encodings, bar.update)

    # Grown in place, so that the results are never in memory twice.
    return np.fromiter(vectors(), np.dtype((np.float32, embedder.width)))


class Embedder:
    """`embed`'s arguments, checked and completed from the checkpoint's files."""

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        texts: Iterable[str] | str = (),
        prompt_name: str | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        max_length: int | None = None,
    ) -> None:
        require_model(model)
        if pooling is None and is_reranker(model):
            raise JaxModelsError(
                "This model is a reranker or a reward model: it was trained to give a score, and "
                "its vectors don't measure similarity. Score texts with jm.rerank or classify. To "
                "pool its hidden states anyway, choose a pooling."
            )
        recipe = Recipe.read(model.side_files, is_causal=model.config.is_causal)
        modes, limit = recipe.pooling if pooling is None else (pooling,), context_length(model)
        if bad := [mode for mode in modes if mode not in POOLINGS]:
            raise JaxModelsError(unknown("The pooling", bad[0], POOLINGS))
        if max_length is None and recipe.max_length:
            max_length = min(recipe.max_length, limit)
        self.source = Texts(texts, tokenizer, limit, max_length, pairs=False, cut=recipe.cuts)
        if recipe.lower_case:
            _add_lower_casing(self.source.backend)
        self._prompt = recipe.prompt(prompt_name)
        steps, skipped = recipe.steps_with(normalize), 0
        if not recipe.pools_prompt:
            skipped = _prompt_length(self.prompted(""), self.source, tokenizer)
        self.forward = partial(_embed, steps=steps, modes=modes, skipped=skipped)
        pooled = jax.ShapeDtypeStruct((1, len(modes) * model.config.hidden_size), jnp.float32)
        (_, self.width) = jax.eval_shape(_follow, steps, pooled).shape

    def prompted(self, text: str) -> str:
        return self._prompt + text


def is_reranker(model: Model) -> bool:
    """Whether it gives one score for a text or a pair, as cross-encoders and reward models do."""
    return isinstance(type(model).task, SequenceClassification) and len(model.config.labels) == 1


def _add_lower_casing(backend: Tokenizer) -> None:
    """In the normalizer, as sentence-transformers has it, so that "[SEP]" in a text stays whole."""
    first = normalizers.Lowercase()
    rest = backend.normalizer
    backend.normalizer = first if rest is None else normalizers.Sequence([first, rest])


def _prompt_length(prompt: str, source: Texts, tokenizer: Any) -> int:
    """With the special tokens before it, but not the one that would end it."""
    ids = source.backend.encode(prompt).ids if prompt else []
    return len(ids) - (bool(ids) and ids[-1] in tokenizer.all_special_ids)


@partial(jax.jit, static_argnames=("modes", "skipped"))
def _embed(
    model: Model, batch: Batch, *, steps: tuple[Step, ...], modes: tuple[str, ...], skipped: int
) -> jax.Array:
    hidden = call(model, batch).last_hidden_state.astype(jnp.float32)
    mask = batch.attention_mask.at[:, :skipped].set(0)
    return _follow(steps, jnp.concatenate([_pool(mode, hidden, mask) for mode in modes], axis=1))


def _follow(steps: tuple[Step, ...], vectors: jax.Array) -> jax.Array:
    for step in steps:
        vectors = step(vectors)
    return vectors


def _pool(mode: str, hidden: jax.Array, mask: jax.Array) -> jax.Array:
    mask, rank = mask[..., None], jnp.cumsum(mask, axis=1)[..., None]
    if mode == "max":
        return jnp.where(mask, hidden, -1e9).max(axis=1)
    place = 1 + jnp.arange(hidden.shape[1])[:, None]
    chosen = {"cls": rank == 1, "lasttoken": rank == rank[:, -1:], "weightedmean": place}
    weights = mask * chosen.get(mode, 1)
    total = jnp.maximum(weights.sum(axis=1), 1)
    return (hidden * weights).sum(axis=1) / (
        total**0.5 if mode == "mean_sqrt_len_tokens" else total
    )
