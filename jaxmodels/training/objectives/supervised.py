"""Supervised training: the loss that transformers computes for the model's head.

The head's `Task` has the labels and the formula. This is the objective unless another applies.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.causal import CausalExamples
from jaxmodels.data.dataset import Batching, Collate
from jaxmodels.data.encoders import EncoderExamples
from jaxmodels.data.examples import ExampleMaker
from jaxmodels.data.targets import TargetExamples, target_batch
from jaxmodels.data.token_file import TokenFile
from jaxmodels.errors import JaxModelsError, Json, unknown
from jaxmodels.layers.dropout import Key
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.tasks import Batch, may_be_binary, predicts_next_token, task_of
from jaxmodels.modeling.user_code.refusals import require_no_override
from jaxmodels.training.objectives.base import LossSums, Objective, RowMask
from jaxmodels.training.trainable import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Supervised(Objective):
    """The loss of the model's own head. It needs no row mask: a filler row has no labels."""

    # Whether a classifier with one output, whose labels are all 0 or 1, learns them by binary
    # cross-entropy, and not as a regression.
    allows_binary_labels: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def takes(cls, model: Model, row_format: str | None) -> bool:
        return True  # its example makers name the rows that the head can't learn from

    @classmethod
    def from_options(cls, options: Mapping[str, Json], rules: RunRules) -> Self:
        return cls(allows_binary_labels=not rules.one_output_is_regression)

    def example_maker(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> ExampleMaker:
        _require_head(model)
        if isinstance(model, Seq2SeqLM):
            return TargetExamples(model, tokenizer, max_length, now)
        maker = CausalExamples if predicts_next_token(model) else EncoderExamples
        return maker(model, tokenizer, max_length, now)

    def batching(self, model: Model, tokens: TokenFile, requested: Batching) -> Batching:
        if isinstance(model, Seq2SeqLM):
            return replace(requested, collate=partial(target_batch, model))
        can_be_binary = self.allows_binary_labels and may_be_binary(model)
        return replace(requested, binary_labels=can_be_binary and _all_labels_are_binary(tokens))

    def collate_for_own_loss(self, model: Model) -> Collate | None:
        return partial(target_batch, model) if isinstance(model, Seq2SeqLM) else None

    def check_batch(self, model: Model, batch: Batch) -> Batch:
        """Shapes are always checked, and values where they are on the host."""
        task = task_of(model)
        _require_keys(model, batch, needed=[model.main_input_name, *task.labels])
        checked = model.check_batch(batch)
        arrays = {name: array for name, array in checked.items() if array is not None}
        rows, length = arrays[model.main_input_name].shape[:2]
        for name in task.labels:
            arrays[name] = task.check_labels(model, name, batch[name], rows, length)
        marks_tokens = "attention_mask" in arrays or "position_ids" in arrays
        if model.config.load_balancing_weight and not marks_tokens:
            # Filler rows then get a mask of zeros, which keeps them out of the experts' load.
            arrays["attention_mask"] = np.ones((rows, length), bool)
        return arrays

    def start(self, model: Model, trainable: Weights, frozen: Model) -> Self:
        _require_head(model)
        return self

    def known_weights(self, model: Model, batch: Batch) -> jax.Array:
        return task_of(model).counts(batch)

    def sums(self, model: Model, batch: Batch, row_mask: RowMask, key: Key) -> LossSums:
        task = task_of(model)
        terms = task.terms(model, batch, key)
        metrics = {}
        is_evaluation = key is None
        if is_evaluation and all(term.correct is not None for term in terms):
            metrics["accuracy"] = jnp.array([term.correct for term in terms]).sum()
        return LossSums(jnp.stack([term.loss for term in terms]), task.counts(batch), metrics)

    def derived_metrics(self, model: Model, means: Mapping[str, float]) -> dict[str, float]:
        if not isinstance(model, CausalLM):
            return {}
        with np.errstate(over="ignore"):
            return {"perplexity": float(np.exp(means["loss"]))}

    def finish(self, model: Model, batching: Batching) -> None:
        if may_be_binary(model) and not batching.binary_labels:
            # As transformers records it. Otherwise its scores would go through a sigmoid.
            model.config = model.config.with_labels(model.config.labels, "regression")


def _require_head(model: Model) -> None:
    task_of(model)  # which raises if there is none
    # The loss applies a language model's head itself, so it would skip a user's override.
    if hasattr(model, "head"):
        require_no_override(model)


def _require_keys(model: Model, batch: Batch, needed: list[str]) -> None:
    keys = list(batch) if hasattr(batch, "keys") else []
    known = [*needed, *model.input_names]
    problems = [f"{key} is missing" for key in needed if key not in keys]
    problems += [unknown("the key", key, known) for key in keys if key not in known]
    if problems:
        raise JaxModelsError(f"This isn't a batch for a {type(model).__name__}:", problems)


def _all_labels_are_binary(tokens: TokenFile) -> bool:
    """Whether there is only 0 and 1 to learn, as for a reranker."""
    examples = (example for row in range(len(tokens)) for example in tokens[row])
    return all(example["labels"] in (0, 1, IGNORED) for example in examples)
