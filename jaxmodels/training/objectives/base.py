"""`Objective`: the one type that owns a kind of training's rows, batches, loss and metrics.

The step and the run know no objective by name. They call these methods, in this order:

    before training   takes, from_options, prepared, example_maker, batching, feed, start
    in each step      check_batch, microbatches, known_weights, sums
    after training    finish
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.dataset import Batching, Collate
from jaxmodels.data.examples import ExampleMaker
from jaxmodels.data.token_file import TokenFile
from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.layers.dropout import Key
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.tasks import Batch
from jaxmodels.training.feed import Feed, FeedSetup
from jaxmodels.training.microbatches import (
    Microbatches,
    split_with_filler,
    split_without_filler,
    without_blank_rows,
)
from jaxmodels.training.trainable import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

RowMask = Bool[Array, " batch"]  # true for a real row, and false for filler


class LossSums(NamedTuple):
    """A loss and its metrics as sums, which add up over microbatches, batches and devices.

    Most losses have one term. A head with two kinds of label has a term for each.

    Attributes:
        losses: Each term's weighted sum.
        weights: What each sum is divided by to give a mean, such as the count of its labels.
            These are not the model's weights.
        metrics: Weighted sums too, by name.
    """

    losses: Float[Array, " terms"]
    weights: Float[Array, " terms"]
    metrics: dict[str, jax.Array]

    @classmethod
    def weighted(
        cls, losses: jax.Array, weights: jax.Array, metrics: dict[str, jax.Array], row_mask: RowMask
    ) -> "LossSums":
        """From arrays of one shape, with a value for each row or each token."""
        weights = jax.lax.stop_gradient(weights.astype(jnp.float32))
        weights *= jnp.expand_dims(row_mask, range(1, weights.ndim))

        def total(values: jax.Array) -> jax.Array:
            # The `where` keeps out a NaN that has no weight, as a filler row may give.
            return jnp.where(weights != 0, values * weights, 0).sum()

        return cls(total(losses)[None], weights.sum()[None], jax.tree.map(total, metrics))

    def means(self) -> dict[str, jax.Array]:
        """Each term of the loss is divided by its own weight, and a metric by all the weights."""
        loss = (self.losses / as_divisor(self.weights)).sum()
        total_weight = as_divisor(self.weights.sum())
        return {"loss": loss} | {name: total / total_weight for name, total in self.metrics.items()}


class Objective(struct.PyTreeNode):
    """What a step minimizes. It is an argument of the compiled step, so it may hold arrays.

    A subclass implements at least `takes`, `example_maker` and `sums`.

    Attributes:
        compares_rows: Whether one row's loss depends on the others, as with in-batch negatives.
            Such an objective is never given a filler row, at the price of more compiled shapes.
        skips_blank_microbatches: Whether its batches end in microbatches that have only filler.
        option_names: The options of `jm.finetune` that are this objective's alone.
        selecting_option: One of those, which selects it whatever the rows are.
        default_settings: Its own defaults for options that all objectives have.
        refused_settings: Those of them that can't apply to it, each with the reason.
        rows_description: What it trains on, for messages.
    """

    compares_rows: ClassVar[bool] = False
    skips_blank_microbatches: ClassVar[bool] = False
    option_names: ClassVar[tuple[str, ...]] = ()
    selecting_option: ClassVar[str | None] = None
    default_settings: ClassVar[Mapping[str, Json]] = {}
    refused_settings: ClassVar[Mapping[str, str]] = {}
    rows_description: ClassVar[str] = "rows"

    # Being selected.

    @classmethod
    def takes(cls, model: Model, row_format: str | None) -> bool:
        """Whether rows of this format train this model by this objective."""
        raise NotImplementedError

    @classmethod
    def from_options(cls, options: Mapping[str, Json], rules: RunRules) -> Self:
        """`options` has those of `option_names` that the user gave."""
        return cls()

    @property
    def options(self) -> JsonObject:
        """The value of each of `option_names`. A resumed run must have the same."""
        return {}

    def prepared(self, model: Model, tokenizer: "PreTrainedTokenizerBase") -> Model:
        """The model, which may be abstract, with any config or files that this training needs."""
        return model

    # From rows to batches.

    def example_maker(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> ExampleMaker:
        """What tokenizes this objective's rows."""
        raise NotImplementedError

    def batching(self, model: Model, tokens: TokenFile, requested: Batching) -> Batching:
        """How these examples are batched, given the size, seed and packing that the user chose."""
        return replace(requested, filler=not self.compares_rows)

    def collate_for_own_loss(self, model: Model) -> Collate | None:
        """What gives a user's loss these examples, a row for each, if plain padding can't."""
        return None

    def feed(self, model: Model, setup: FeedSetup) -> Feed:
        """What gives each step its batch. `model` may be abstract."""
        return Feed(setup)

    def check_batch(self, model: Model, batch: Batch) -> Batch:
        """The batch as arrays. By default it has the model's inputs, and any other numbers."""
        main_input = model.main_input_name
        if not (hasattr(batch, "keys") and main_input in batch):
            raise JaxModelsError(f"A batch must be a dict with {main_input}, whatever else it has.")
        arrays = {
            name: value if isinstance(value, jax.Array) else np.asarray(value)
            for name, value in batch.items()
        }
        checked = model.check_batch(arrays)
        inputs = {name: array for name, array in checked.items() if array is not None}
        rows = len(inputs[main_input])
        # An input that the model has turned into others, such as a processor's images, is None.
        arrays = {name: array for name, array in arrays.items() if name not in checked}
        for name, array in arrays.items():
            is_numeric = array.dtype.kind not in "OSU"  # objects, bytes and strings
            if not (is_numeric and array.shape[:1] == (rows,)):
                raise JaxModelsError(f"{name} must be numbers, with a first axis of {rows} rows.")
        arrays |= inputs
        return without_blank_rows(arrays) if self.compares_rows else arrays

    def microbatches(self, model: Model, batch: Batch, count: int) -> list[Microbatches]:
        """Split a batch into `count` microbatches. Those of one shape are stacked together."""
        split = split_without_filler if self.compares_rows else split_with_filler
        return split(batch, model.layout, count)

    # The loss.

    def start(self, model: Model, trainable: Weights, frozen: Model) -> Self:
        """This objective, ready to train `model`, which is split into `trainable` and `frozen`."""
        return self

    def known_weights(self, model: Model, batch: Batch) -> Float[Array, " terms"] | None:
        """A whole batch's `LossSums.weights`, if they can be told without running the model.

        An objective whose loss has several terms must know them.
        """
        return None

    def sums(self, model: Model, batch: Batch, row_mask: RowMask, key: Key) -> LossSums:
        """The loss and metrics of one microbatch. `key` is for dropout, and None in evaluation."""
        raise NotImplementedError

    # Results.

    def require_measurable(self, model: Model) -> None:
        """Raise if `jm.evaluate` can't measure this model, without the one that it began as."""

    def derived_metrics(self, model: Model, means: Mapping[str, float]) -> dict[str, float]:
        """What `jm.evaluate` reports beside the means over all rows."""
        return {}

    def finish(self, model: Model, batching: Batching) -> None:
        """Record in the trained model whatever its users must know of how it was trained."""


def as_divisor(weights: jax.Array) -> jax.Array:
    """With 1 in place of 0, so that a mean over nothing is 0."""
    return weights + (weights == 0)
