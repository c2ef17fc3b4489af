"""`jm.embed`: a vector for each text, pooled as sentence-transformers would."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.embedding_recipe import Recipe, require_embedder
from jaxmodels.modeling.base import Model, require_model
from jaxmodels.modeling.causal_lm import context_length, without_head
from jaxmodels.modeling.encoder_decoder import require_decoder_only
from jaxmodels.modeling.pooling import PoolingHead, Vectors
from jaxmodels.modeling.tasks import SequenceClassification
from jaxmodels.tasks.batching import Batch, Batcher, call
from jaxmodels.tasks.texts import Texts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def embed(
    model: Model,
    tokenizer: "PreTrainedTokenizerBase",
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
        model: An encoder or a decoder. Its head, if it has one, isn't used. A sequence
            classifier, such as a cross-encoder, is refused unless you choose a `pooling`.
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
        for chunk in source.encoded_chunks("Embedding", progress, embedder.prompted):
            yield from batcher.run(embedder.forward, chunk.encodings, chunk.advance)

    # Grown in place, so that the results are never in memory twice.
    return np.fromiter(vectors(), np.dtype((np.float32, embedder.width)))


class Embedder:
    """`embed`'s arguments, checked and completed from the checkpoint's files."""

    def __init__(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        texts: Iterable[str] | str = (),
        prompt_name: str | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        max_length: int | None = None,
    ) -> None:
        require_model(model)
        require_decoder_only(model, "Embedding")
        if pooling is None:
            require_embedder(model)
        recipe = Recipe.of(model)
        head = recipe.head(pooling, normalize)
        self.width = head.width(model.config.hidden_size)

        limit = context_length(model)
        if max_length is None and recipe.max_length:
            max_length = min(recipe.max_length, limit)
        self.source = Texts(texts, tokenizer, limit, max_length, pairs=False, cut=recipe.cuts)
        backend = self.source.backend
        recipe.apply_casing(backend)

        self._prompt = recipe.prompt(prompt_name)
        self.skipped_tokens = recipe.unpooled_tokens(
            prompt_name, backend, tokenizer.all_special_ids
        )
        self.forward = partial(_embed, head=head, skipped=self.skipped_tokens)

    def prompted(self, text: str) -> str:
        return self._prompt + text


def is_reranker(model: Model) -> bool:
    """Whether it gives one score for a text or a pair, as cross-encoders and reward models do."""
    return isinstance(type(model).task, SequenceClassification) and len(model.config.labels) == 1


@partial(jax.jit, static_argnames="skipped")
def _embed(model: Model, batch: Batch, *, head: PoolingHead, skipped: int) -> Vectors:
    """The first `skipped` tokens of each row are read, but not pooled."""
    hidden = call(model, batch).last_hidden_state
    return head(hidden, jnp.asarray(batch.attention_mask).at[:, :skipped].set(0))
