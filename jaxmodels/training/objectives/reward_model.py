"""Training a reward model: a sequence classifier learns to score `chosen` above `rejected`."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.comparisons import ComparisonExamples
from jaxmodels.data.examples import ExampleMaker
from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.layers.dropout import Key
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.classifier import DecoderClassifier
from jaxmodels.modeling.tasks import Batch, SequenceClassification
from jaxmodels.sharding.parameters import copied
from jaxmodels.training.objectives.base import LossSums, Objective, RowMask
from jaxmodels.training.objectives.dpo import interleaved
from jaxmodels.training.requirements import NOT_NEGATIVE, bad_values, refuse_options

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class RewardModel(Objective):
    """The loss of Bradley and Terry (1952), as in trl's `RewardTrainer`, and so without dropout."""

    option_names: ClassVar[tuple[str, ...]] = ("center_rewards_coefficient",)
    rows_description: ClassVar[str] = "a sequence classifier's rows with chosen and rejected"

    center_rewards_coefficient: float = struct.field(pytree_node=False, default=0.0)

    @classmethod
    def takes(cls, model: Model, row_format: str | None) -> bool:
        return row_format == "preference" and isinstance(type(model).task, SequenceClassification)

    @classmethod
    def from_options(cls, options: Mapping[str, Json], rules: RunRules) -> Self:
        refuse_options(bad_values({"center_rewards_coefficient": NOT_NEGATIVE}, options))
        return cls(**options)

    @property
    def options(self) -> JsonObject:
        return {"center_rewards_coefficient": self.center_rewards_coefficient}

    def prepared(self, model: Model, tokenizer: "PreTrainedTokenizerBase") -> Model:
        """A decoder scores its last token that isn't padding, so it must know which that is."""
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        if not isinstance(model, DecoderClassifier) or pad is None:
            return model
        model = copied(model)
        model.config = replace(model.config, pad_token_id=pad)
        return model

    def example_maker(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> ExampleMaker:
        if len(model.config.labels) != 1:
            raise JaxModelsError(
                f"A reward model has one output, and this one has {len(model.config.labels)}. "
                'Load it with labels=["reward"] and fresh="head".'
            )
        return ComparisonExamples(model, tokenizer, max_length, now)

    def sums(self, model: Model, batch: Batch, row_mask: RowMask, key: Key) -> LossSums:
        assert callable(model)
        ids, mask = (interleaved(batch, name) for name in ("input_ids", "attention_mask"))
        scores = model(ids, mask).logits[:, 0]
        chosen, rejected = scores[0::2], scores[1::2]
        losses = -jax.nn.log_sigmoid(chosen - rejected - batch["margin"])
        losses += self.center_rewards_coefficient * (chosen + rejected) ** 2
        metrics = {
            "accuracy": chosen > rejected,
            "reward_margin": chosen - rejected,
            "mean_reward": (chosen + rejected) / 2,
        }
        return LossSums.weighted(losses, jnp.ones_like(losses), metrics, row_mask)
