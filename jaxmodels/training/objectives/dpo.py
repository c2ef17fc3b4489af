"""Direct preference optimization (Rafailov et al., 2023), for rows with `chosen` and `rejected`."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar, Self, cast

import jax
import jax.numpy as jnp
from flax import struct

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.examples import ExampleMaker
from jaxmodels.data.preferences import PreferenceExamples
from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_number
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.experts import load_balancing_loss
from jaxmodels.layers.serialized.loss import IGNORED, next_token_losses
from jaxmodels.lora.adapt import lora_layers
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM, require_language_head
from jaxmodels.modeling.encoder_decoder import require_decoder_only
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch, task_of
from jaxmodels.training.objectives.base import LossSums, Objective, RowMask
from jaxmodels.training.objectives.reference import Reference, default_reference, fixed_reference
from jaxmodels.training.trainable import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_BETA = 0.1
_BATCH_KEYS = ("input_ids", "attention_mask", "labels")  # and each with the prefix "rejected_"


class Dpo(Objective):
    """`dpo_loss`, against the model as training begins unless it is given another reference."""

    option_names: ClassVar[tuple[str, ...]] = ("dpo_beta",)
    rows_description: ClassVar[str] = "rows with chosen and rejected"

    reference: Reference
    beta: float = struct.field(pytree_node=False)
    dropout: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def takes(cls, model: Model, row_format: str | None) -> bool:
        return row_format == "preference" and "completion" in task_of(model).row_formats

    @classmethod
    def from_options(cls, options: Mapping[str, Json], rules: RunRules) -> Self:
        beta = options.get("dpo_beta", _DEFAULT_BETA)
        _require_positive("dpo_beta", beta)
        return cls.from_keywords(rules, beta=beta)

    @classmethod
    def from_keywords(
        cls,
        rules: RunRules,
        *,
        beta: float = _DEFAULT_BETA,
        reference: Model | None = None,
        dropout: bool = False,
    ) -> Self:
        """From the keywords that a user has bound to `dpo_loss`."""
        _require_positive("beta", beta)
        return cls(Reference(reference, keeps_lora=not rules.reference_has_no_lora), beta, dropout)

    @property
    def options(self) -> JsonObject:
        return {"dpo_beta": self.beta}

    def example_maker(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> ExampleMaker:
        require_language_head(model)
        require_decoder_only(model, "DPO")
        return PreferenceExamples(model, tokenizer, max_length, now)

    def start(self, model: Model, trainable: Weights, frozen: Model) -> Self:
        return self.replace(reference=self.reference.as_training_begins(model, trainable, frozen))

    def sums(self, model: Model, batch: Batch, row_mask: RowMask, key: Key) -> LossSums:
        for name in batch:
            if name.removeprefix("rejected_") not in _BATCH_KEYS:
                raise JaxModelsError(f"DPO would ignore the batch's {name}. Leave it out.")
        reference = self.reference.of(model)
        losses, weights, metrics = dpo_loss(
            model, batch, key, beta=self.beta, reference=reference, dropout=self.dropout
        )
        return LossSums.weighted(losses, weights, metrics, row_mask)

    def require_measurable(self, model: Model) -> None:
        if self.reference.model is None and not lora_layers(model):
            raise JaxModelsError(
                "Preferences are measured against the model before training. Evaluate a LoRA "
                "adapter, or pass loss=functools.partial(jm.dpo_loss, reference=that_model)."
            )


def dpo_loss(
    model: Model,
    batch: Mapping[str, jax.Array],
    key: Key = None,
    *,
    beta: float = _DEFAULT_BETA,
    reference: Model | None = None,
    dropout: bool = False,
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    """Direct preference optimization (Rafailov et al., 2023). Bind options with `partial`.

    Args:
        model: A language model.
        batch: `input_ids`, `attention_mask` and `labels` for the chosen answers, and the same three
            with the prefix `rejected_`. All have one shape, and a prompt's labels are -100.
        key: For dropout. With one, a mixture adds any load-balancing loss that its config asks for.
        beta: The higher, the nearer the model stays to the reference.
        reference: As `loss=`, it is by default the model that training began with. Elsewhere, the
            default is the model without its LoRA.
        dropout: Whether to apply it to the model. As in trl it is off, since its noise would pass
            for a preference.

    Returns:
        Each pair's loss and weight, and the metrics `reward_margin` and `reward_accuracy`.
    """
    _require_positive("beta", beta)
    for name in batch:  # which may also have a row's other columns, for the loss that calls this
        if name not in _BATCH_KEYS and name.removeprefix("rejected_") in _other_inputs(model):
            raise JaxModelsError(f"DPO would ignore the batch's {name}. Leave it out.")
    require_language_head(model)
    require_decoder_only(model, "DPO")
    policy = cast(CausalLM, with_dropout_key(model, key if dropout else None))
    if reference is None:
        reference = default_reference()  # the run's, if a user's own loss has called this
    fixed = fixed_reference(model, reference)
    ids, mask, labels = (interleaved(batch, name) for name in _BATCH_KEYS)

    balancing_weight = 0 if key is None else model.config.load_balancing_weight
    if balancing_weight:
        output = policy.model(ids, mask, output_router_logits=True)
    else:
        output = policy.model(ids, mask)
    policy_logprobs = _answer_logprobs(policy, output, labels)
    reference_logprobs = _answer_logprobs(fixed, fixed.model(ids, mask), labels)

    rewards = beta * (policy_logprobs - reference_logprobs)
    margin = rewards[0::2] - rewards[1::2]  # chosen less rejected
    losses = -jax.nn.log_sigmoid(margin)
    if balancing_weight:
        assert output.router_logits is not None
        top_k = model.config.num_experts_per_tok
        losses += balancing_weight * load_balancing_loss(output.router_logits, top_k, mask)
    has_answer = (batch["labels"] != IGNORED).any(axis=1)
    return losses, has_answer, {"reward_margin": margin, "reward_accuracy": margin > 0}


def interleaved(batch: Mapping[str, jax.Array], name: str) -> jax.Array:
    """Chosen and rejected rows in turn, so that a pair stays on one device."""
    shape = batch["input_ids"].shape
    keys = (name, f"rejected_{name}")
    for key in keys:
        if key not in batch or batch[key].shape != shape:
            raise JaxModelsError(f"A batch of preferences needs {key}, of the shape {shape}.")
    return jnp.stack([batch[key] for key in keys], axis=1).reshape(-1, shape[1])


def _other_inputs(model: Model) -> set[str]:
    return {*model.input_names, "inputs_embeds"} - {*_BATCH_KEYS}


def _answer_logprobs(model: CausalLM, output: Output, labels: jax.Array) -> jax.Array:
    return -next_token_losses(model.head, output.last_hidden_state, labels).sum(axis=1)


def _require_positive(name: str, beta: float) -> None:
    if not (is_number(beta) and beta > 0):
        raise JaxModelsError(f"{name} must be above 0, not {beta!r}.")
