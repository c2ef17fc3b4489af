"""`jm.rerank`: documents in the order of how well they answer a query, by a cross-encoder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxmodels.checkpoints.embedding_files import MODULES, SETTINGS, TEXT_SETTINGS
from jaxmodels.checkpoints.embedding_recipe import Files, torch_activation
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import context_length
from jaxmodels.modeling.pooling import TORCH_ACTIVATIONS
from jaxmodels.modeling.tasks import SequenceClassification, require_task
from jaxmodels.tasks.batching import Batch, Batcher, logits_of
from jaxmodels.tasks.embedding import is_reranker
from jaxmodels.tasks.texts import Texts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, slots=True)
class RankedDocument:
    """`index` is its place in `documents`, and a higher `score` is a better match."""

    index: int
    score: float


def rerank(
    model: Model,
    tokenizer: "PreTrainedTokenizerBase",
    query: str,
    documents: Iterable[str],
    *,
    max_length: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[RankedDocument]:
    """Score each document against the query, and return them best first.

    The model is a cross-encoder: a sequence classifier with one label. Each result has an `index`
    into `documents`, and the `score` that sentence-transformers' `CrossEncoder.rank` gives. That
    is the sigmoid of the logit, unless the checkpoint names another activation. As there, a
    pair that is too long is cut, with a warning. The other arguments are those of `jm.embed`.
    """
    if not isinstance(query, str):
        raise JaxModelsError(f"The query must be one text, not {query!r:.60}.")
    if isinstance(documents, str | Mapping) or not isinstance(documents, Iterable):
        raise JaxModelsError(f"documents must be a list of texts, not {documents!r:.60}.")
    pairs = [(query, document) for document in documents]
    reranker = Reranker(model, tokenizer, pairs, max_length)
    source = reranker.source
    batcher = Batcher(model, source.max_length, batch_size)
    scores: list[float] = []
    for chunk in source.encoded_chunks("Reranking", progress):
        scores += batcher.run(reranker.forward, chunk.encodings, chunk.advance)
    return best_first(scores)


def best_first(scores: Iterable[float]) -> list[RankedDocument]:
    """Documents with equal scores keep their order."""
    ranked = [RankedDocument(index, float(score)) for index, score in enumerate(scores)]
    return sorted(ranked, key=lambda document: -document.score)


class Reranker:
    """`rerank`'s arguments, checked and completed from the checkpoint's files."""

    def __init__(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        pairs: Iterable[tuple[str, str]] = (),
        max_length: int | None = None,
    ) -> None:
        require_task(model, "rerank", SequenceClassification)
        if not is_reranker(model):
            raise JaxModelsError(
                f"rerank needs a model with one label, and this has {len(model.config.labels)}. "
                "Give the pairs to jm.classify, which scores every label."
            )
        files = _cross_encoder_files(model)
        _require_plain_pairs(files)
        limit = context_length(model)
        saved_length = files[TEXT_SETTINGS].get("max_seq_length")
        if max_length is None and saved_length:
            max_length = min(saved_length, limit)
        self.source = Texts(pairs, tokenizer, limit, max_length, pairs=True, cut=True)
        self.forward = partial(_scores, activation=_activation(model, files[SETTINGS]))


@partial(jax.jit, static_argnames="activation")
def _scores(model: Model, batch: Batch, *, activation: str) -> jax.Array:
    return TORCH_ACTIVATIONS[activation](logits_of(model, batch)[:, 0].astype(jnp.float32))


def _cross_encoder_files(model: Model) -> Files:
    """sentence-transformers' files. Those of an embedder that the model began as don't count."""
    is_cross_encoder = model.side_files.get(SETTINGS, {}).get("model_type") == "CrossEncoder"
    files = model.side_files if is_cross_encoder else {}
    return {name: files.get(name, {}) for name in (MODULES, SETTINGS, TEXT_SETTINGS)}


def _require_plain_pairs(files: Files) -> None:
    """Refuse the settings with which sentence-transformers would do more than classify a pair."""
    text_settings = files[TEXT_SETTINGS]
    unsupported = {
        "further modules": len(files[MODULES]) > 1,
        "a default prompt": files[SETTINGS].get("default_prompt_name"),
        "a chat template": "message" in text_settings.get("modality_config", {}),
        "do_lower_case": text_settings.get("do_lower_case"),
        "processing_kwargs": text_settings.get("processing_kwargs"),
    }
    used = [name for name, is_used in unsupported.items() if is_used]
    if used:
        raise JaxModelsError(
            f"This cross-encoder's sentence-transformers files ask for {used[0]}, which rerank "
            "doesn't support. Write the pairs as it expects them, and give them to jm.classify."
        )


def _activation(model: Model, settings: Mapping[str, Json]) -> str:
    """Each generation of sentence-transformers has saved it in a place of its own."""
    config = model.config.extra
    path = str(
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    return torch_activation("This cross-encoder's activation", path)
