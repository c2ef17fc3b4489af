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
from jaxtyping import Array, Float

from jaxmodels.checkpoints.embedding_recipe import Recipe, require_embedder, with_stated_recipe
from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.dataset import Batching, Collate
from jaxmodels.data.examples import ExampleMaker
from jaxmodels.data.pair_batches import ANCHORS, DOCUMENTS, PairBatcher, padded_pairs
from jaxmodels.data.pairs import PairExamples
from jaxmodels.data.token_file import TokenFile
from jaxmodels.errors import Json, JsonObject
from jaxmodels.layers.dropout import Key
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import context_length, without_head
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
        return replace(requested, collate=PairBatcher.fitted(model, tokens, requested.batch_size))

    def collate_for_own_loss(self, model: Model) -> Collate:
        return partial(padded_pairs, context_length(model))

    def check_batch(self, model: Model, batch: Batch) -> Batch:
        return batch  # only `PairBatcher` makes them, from examples that were checked

    def microbatches(self, model: Model, batch: Batch, count: int) -> list[Microbatches]:
        """Only one, in which the rows of tokens have an axis for the parts before them."""
        arrays: dict[str, jax.Array] = {}
        for kind in (ANCHORS, DOCUMENTS):
            texts = _of_kind(batch, kind)
            slots = texts.pop("slots")
            (parts,) = split_with_filler(texts, model.layout, count)
            arrays |= {kind + name: array for name, array in parts.batch.items()}
            arrays[kind + "slots"] = slots
        whole = Microbatches(arrays, row_mask=arrays[ANCHORS + "slots"][:, 0] >= 0)
        return [jax.tree.map(lambda array: array[None], whole)]

    def sums(self, model: Model, batch: Batch, row_mask: RowMask, key: Key) -> LossSums:
        anchor_key, document_key = (None, None) if key is None else jax.random.split(key)
        anchors = _embed(model, _of_kind(batch, ANCHORS), anchor_key)
        documents = _embed(model, _of_kind(batch, DOCUMENTS), document_key)

        is_document = batch[DOCUMENTS + "slots"] >= 0
        similarities = jnp.matmul(anchors, documents.T, precision="highest")
        logits = jnp.where(is_document.ravel(), self.scale * similarities, -1e9)
        positives = is_document.shape[1] * jnp.arange(len(anchors))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, positives)
        metrics = {"accuracy": logits.argmax(axis=1) == positives}
        return LossSums.weighted(losses, jnp.ones_like(losses), metrics, row_mask)


def _of_kind(batch: Batch, kind: str) -> dict[str, jax.Array]:
    return {name.removeprefix(kind): batch[name] for name in batch if name.startswith(kind)}


def _embed(model: Model, texts: Batch, key: Key) -> Vectors:
    """A unit vector for each text of each example in turn."""
    parts = {name: array for name, array in texts.items() if name != "slots"}
    count = len(parts["input_ids"])
    keys = None if key is None else jax.random.split(key, count)
    embed = partial(_embed_part, model)
    if count == 1:
        by_row = embed(jax.tree.map(lambda array: array[0], (parts, keys)))
    else:  # the rows were dealt out to the parts
        by_row = jax.lax.map(jax.checkpoint(embed), (parts, keys)).swapaxes(0, 1)
    return by_row.reshape(-1, by_row.shape[-1])[texts["slots"].ravel()]


def _embed_part(model: Model, part_and_key: tuple[Batch, Key]) -> Float[Array, "rows texts width"]:
    part, key = part_and_key
    bare, head = without_head(model), Recipe.of(model).head(normalize=True)
    assert callable(bare)
    inputs = {name: part[name] for name in part.keys() & {"attention_mask", "position_ids"}}
    hidden = bare(part["input_ids"], **inputs, dropout_key=key).last_hidden_state

    # Each text is moved to the start of a row of its own, as `jm.embed` has it.
    rows, length, width = hidden.shape
    tokens = part["starts"][..., None] + jnp.arange(length)
    is_pooled = (tokens >= part["pooling_starts"][..., None]) & (tokens < part["ends"][..., None])
    by_text = jnp.take_along_axis(hidden, tokens.reshape(rows, -1, 1), axis=1, mode="clip")
    vectors = head(by_text.reshape(-1, length, width), is_pooled.reshape(-1, length))
    return vectors.reshape(rows, -1, vectors.shape[-1])
