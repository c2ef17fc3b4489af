"""`jm.embed`: a vector for each text, pooled as sentence-transformers would."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.source import EMBEDDING_MODULES
from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.inference.tasks.batching import Batch, Batcher
from jaxmodels.inference.tasks.texts import Texts
from jaxmodels.models.decoder import context_length
from jaxmodels.models.encoder import Encoder

# With the switch that older files have for each. Several are joined in this order.
POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class Recipe:
    """How a checkpoint's sentence-transformers files say that it embeds."""

    pooling: tuple[str, ...] = ("mean",)
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prefix: str = ""

    @classmethod
    def read(cls, files: Mapping[str, Any]) -> "Recipe":
        if "modules.json" not in files:
            return cls()
        paths = {str(m["type"]).rpartition(".")[2]: m["path"] for m in files["modules.json"]}
        if others := paths.keys() - {*EMBEDDING_MODULES}:
            raise JaxModelsError(
                f"This model's embeddings need a {min(others)} module, which isn't supported."
            )
        if (settings := files.get(f"{paths.get('Pooling')}/config.json")) is None:
            raise JaxModelsError("modules.json needs a Pooling module, with its config.json.")
        modes = settings.get("pooling_mode") or [
            n for n, key in POOLINGS.items() if settings.get(key)
        ]
        general = files.get("config_sentence_transformers.json", {})
        prefix = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
        if prefix and not settings.get("include_prompt", True):
            raise JaxModelsError("A default prompt that is left out of pooling isn't supported.")
        text = files.get("sentence_bert_config.json", {})
        return cls(
            pooling=(modes,) if isinstance(modes, str) else tuple(modes) or ("mean",),
            normalize="Normalize" in paths,
            max_length=text.get("max_seq_length"),
            lower_case=bool(text.get("do_lower_case")),
            prefix=prefix,
        )


def embed(
    model: Encoder,
    tokenizer: Any,
    texts: Iterable[str] | str,
    *,
    pooling: str | None = None,
    normalize: bool | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> np.ndarray:
    """A float32 array with a row for each text, in order.

    Args:
        model: An encoder. Its head, if it has one, isn't used.
        tokenizer: From `jm.load_tokenizer`.
        texts: Any iterable. It is read a few thousand texts at a time.
        pooling: "mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean" or "lasttoken".
            This and the next two default to the checkpoint's sentence-transformers files, and
            without those to an unnormalized mean over as many tokens as the model takes.
        normalize: Whether to scale each vector to length one.
        max_length: Longer texts are cut to this many tokens, with a warning.
        batch_size: By default, as many rows as suit their length and the device.
        progress: Whether to show a progress bar on standard error.
    """
    if not isinstance(model, Encoder):
        raise JaxModelsError(f"embed needs an encoder, and this is a {type(model).__name__}.")
    recipe, limit = Recipe.read(model.side_files), context_length(model)
    modes = recipe.pooling if pooling is None else (pooling,)
    if bad := [mode for mode in modes if mode not in POOLINGS]:
        raise JaxModelsError(unknown("The pooling", bad[0], POOLINGS))
    if max_length is None and recipe.max_length:
        max_length = min(recipe.max_length, limit)
    source = Texts(texts, tokenizer, limit, max_length, pairs=False)
    batcher = Batcher(model.base_model, source.max_length, batch_size)
    unit = recipe.normalize if normalize is None else bool(normalize)
    forward = partial(_embed, modes=modes, normalize=unit)

    def vectors() -> Iterator[np.ndarray]:
        for chunk, bar in source.chunks("Embedding", progress):
            chunk = [recipe.prefix + text for text in chunk]
            chunk = [text.lower() for text in chunk] if recipe.lower_case else chunk
            yield from batcher.run(forward, source.encode(chunk), bar.update)

    # Grown in place, so that the results are never in memory twice.
    return np.fromiter(vectors(), np.dtype((np.float32, len(modes) * model.config.hidden_size)))


@partial(jax.jit, static_argnames=("modes", "normalize"))
def _embed(model: Encoder, batch: Batch, *, modes: tuple[str, ...], normalize: bool) -> jax.Array:
    hidden = model(*batch).last_hidden_state.astype(jnp.float32)
    vectors = jnp.concatenate([_pool(mode, hidden, batch.attention_mask) for mode in modes], axis=1)
    if normalize:
        vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


def _pool(mode: str, hidden: jax.Array, mask: jax.Array) -> jax.Array:
    mask, rank = mask[..., None], jnp.cumsum(mask, axis=1)[..., None]
    if mode == "max":
        return jnp.where(mask, hidden, -1e9).max(axis=1)
    chosen = {"cls": rank == 1, "lasttoken": rank == rank[:, -1:], "weightedmean": rank}
    weights = mask * chosen.get(mode, 1)
    total = jnp.maximum(weights.sum(axis=1), 1)
    return (hidden * weights).sum(axis=1) / (
        total**0.5 if mode == "mean_sqrt_len_tokens" else total
    )
