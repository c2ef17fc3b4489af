"""Training an embedder: each `anchor` learns to pick its `positive` among the batch's documents."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxmodels.checkpoints.embedding_recipe import Recipe, require_embedder, with_stated_recipe
from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.dataset import Batching
from jaxmodels.data.examples import ExampleMaker
from jaxmodels.data.pairs import PairExamples, pair_batch
from jaxmodels.data.token_file import TokenFile
from jaxmodels.errors import Json, JsonObject
from jaxmodels.layers.dropout import Key
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import without_head
from jaxmodels.modeling.pooling import Vectors
from jaxmodels.modeling.tasks import Batch
from jaxmodels.training.microbatches import Microbatches, split_with_filler
from jaxmodels.training.objectives.base import LossSums, Objective, RowMask
from jaxmodels.training.requirements import POSITIVE, bad_values, refuse_options

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Contrastive(Objective):
    """sentence-transformers' `MultipleNegativesRankingLoss` (Henderson et al., 2017).

    Every anchor meets the whole batch's documents. So under `accumulate`, only the embedding is
    done in parts, and the backward pass embeds each part again (Gao et al., 2021).
    """

    option_names: ClassVar[tuple[str, ...]] = ("scale",)
    rows_description: ClassVar[str] = "rows with anchor and positive"

    scale: float = struct.field(pytree_node=False, default=20.0)

    @classmethod
    def takes(cls, model: Model, row_format: str | None) -> bool:
        return row_format == "pair"

    @classmethod
    def from_options(cls, options: Mapping[str, Json], rules: RunRules) -> Self:
        refuse_options(bad_values({"scale": POSITIVE}, options))
        return cls(**options)

    @property
    def options(self) -> JsonObject:
        return {"scale": self.scale}

    def prepared(self, model: Model, tokenizer: "PreTrainedTokenizerBase") -> Model:
        require_embedder(model)
        return with_stated_recipe(model)

    def example_maker(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> ExampleMaker:
        return PairExamples(model, tokenizer, max_length, now)

    def batching(self, model: Model, tokens: TokenFile, requested: Batching) -> Batching:
        examples = (example for row in range(len(tokens)) for example in tokens[row])
        documents = limit = 0
        for example in examples:
            documents = max(documents, len(example["document_lengths"]))
            limit = max(limit, len(example["input_ids"]), *example["document_lengths"].tolist())
        return replace(requested, collate=partial(pair_batch, documents=documents, limit=limit))

    def microbatches(self, model: Model, batch: Batch, count: int) -> list[Microbatches]:
        """Only one, whose arrays have an axis for the parts before their rows."""
        (parts,) = split_with_filler(batch, model.layout, count)
        return [jax.tree.map(lambda array: array[None], parts)]

    def sums(self, model: Model, batch: Batch, row_mask: RowMask, key: Key) -> LossSums:
        parts = len(row_mask)
        keys = None if key is None else jax.random.split(key, (parts, 2))
        embed = partial(_embed_part, model)
        if parts == 1:
            anchors, documents = embed(jax.tree.map(lambda array: array[0], (batch, keys)))
        else:
            anchors, documents = jax.lax.map(jax.checkpoint(embed), (batch, keys))
        width, per_row = anchors.shape[-1], batch["document_input_ids"].shape[2]
        anchors, documents = anchors.reshape(-1, width), documents.reshape(-1, width)

        similarities = jnp.matmul(anchors, documents.T, precision="highest")
        is_document = batch["document_attention_mask"].any(axis=-1).ravel()
        logits = jnp.where(is_document, self.scale * similarities, -1e9)
        positives = per_row * jnp.arange(len(anchors))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, positives)
        metrics = {"accuracy": logits.argmax(axis=1) == positives}
        return LossSums.weighted(losses, jnp.ones_like(losses), metrics, row_mask.ravel())


def _embed_part(model: Model, part_and_keys: tuple[Batch, Key]) -> tuple[Vectors, Vectors]:
    """Unit vectors for the anchors, and for each one's documents in turn."""
    part, keys = part_and_keys
    bare, head = without_head(model), Recipe.of(model).head(normalize=True)
    assert callable(bare)

    def embed(prefix: str, key: Key) -> Vectors:
        ids, mask, is_pooled = (
            part[prefix + name].reshape(-1, part[prefix + name].shape[-1])
            for name in ("input_ids", "attention_mask", "pooling_mask")
        )
        return head(bare(ids, mask, dropout_key=key).last_hidden_state, is_pooled)

    anchor_key, document_key = (None, None) if keys is None else keys
    return embed("", anchor_key), embed("document_", document_key)
