"""Group relative policy optimization (Shao et al., 2024), for prompts and `rewards`.

The model writes a group of completions for each prompt. A token's advantage is how far its
completion's reward is above the group's. `training.rollouts` makes such batches, and this is
their loss.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar, Self, cast

import jax
import jax.numpy as jnp
from flax import struct

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.examples import ExampleMaker
from jaxmodels.data.prompts import PromptExamples
from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.layers.dropout import Key
from jaxmodels.layers.experts import Experts, load_balancing_loss
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.lora.adapt import lora_layers
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM, require_language_head
from jaxmodels.modeling.encoder_decoder import require_decoder_only
from jaxmodels.modeling.tasks import Batch, token_mask_of
from jaxmodels.sharding.parameters import find_nodes
from jaxmodels.training.feed import Feed, FeedSetup
from jaxmodels.training.objectives.base import LossSums, Objective, RowMask
from jaxmodels.training.objectives.reference import Reference, fixed_reference
from jaxmodels.training.rollouts.calling import name_of
from jaxmodels.training.rollouts.feed import RolloutFeed
from jaxmodels.training.rollouts.options import (
    OPTION_NAMES,
    LossOptions,
    RolloutOptions,
    checked_options,
)
from jaxmodels.training.rollouts.scoring import ByToken, token_scores
from jaxmodels.training.trainable import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Grpo(Objective):
    """The clipped policy gradient of trl's `GRPOTrainer`, with an optional KL term."""

    option_names: ClassVar[tuple[str, ...]] = OPTION_NAMES
    selecting_option: ClassVar[str | None] = "rewards"
    rows_description: ClassVar[str] = "training with rewards (--reward)"
    default_settings: ClassVar[Mapping[str, Json]] = {
        "learning_rate": 1e-6,
        "schedule": "linear",
        "warmup": 0.0,
    }
    refused_settings: ClassVar[Mapping[str, str]] = {
        "max_length": "prompts are never cut, and max_new_tokens limits a completion",
        "packing": "completions are always packed",
    }
    skips_blank_microbatches: ClassVar[bool] = True

    loss: LossOptions = struct.field(pytree_node=False)
    # None once training has started, so that the compiled step doesn't hold a user's functions.
    rollouts: RolloutOptions | None = struct.field(pytree_node=False)
    reference: Reference = struct.field(default_factory=Reference)

    @classmethod
    def takes(cls, model: Model, row_format: str | None) -> bool:
        return False  # only `rewards` selects it

    @classmethod
    def from_options(cls, options: Mapping[str, Json], rules: RunRules) -> Self:
        return cls(*checked_options(options))

    @property
    def options(self) -> JsonObject:
        """Functions go by their names, so that a run resumes once one has been corrected."""
        rollouts = self._rollout_options
        values = {field.name: getattr(rollouts, field.name) for field in fields(rollouts)}
        for name in ("rewards", "tools"):
            values[name] = [name_of(function) for function in values[name]]
        del values["num_generations_eval"]
        return values | asdict(self.loss)

    def example_maker(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> ExampleMaker:
        require_language_head(model)
        require_decoder_only(model, "GRPO")
        if any(layer.dropout.rate for layer in lora_layers(model)):
            raise JaxModelsError(
                "With dropout, the trainer would disagree with the sampler. Set LoRA's to 0."
            )
        if self.loss.router_aux_loss_coef and not _has_experts(model):
            raise JaxModelsError("router_aux_loss_coef is for a mixture of experts.")
        return PromptExamples(model, tokenizer, now, self._rollout_options.chat_options)

    def feed(self, model: Model, setup: FeedSetup) -> Feed:
        return RolloutFeed(setup, cast(CausalLM, model), self._rollout_options)

    def start(self, model: Model, trainable: Weights, frozen: Model) -> Self:
        reference = self.reference
        if self.loss.beta:
            reference = reference.as_training_begins(model, trainable, frozen)
        return self.replace(rollouts=None, reference=reference)

    def sums(self, model: Model, batch: Batch, row_mask: RowMask, key: Key) -> LossSums:
        options = self.loss
        is_learned = batch["labels"] != IGNORED
        balancing_weight = self._balancing_weight(model)
        logprobs, entropies, router_logits = token_scores(
            cast(CausalLM, model),
            batch,
            options.temperature,
            with_router_logits=bool(balancing_weight),
        )

        # With one update for each batch, the policy that sampled is this one.
        old_logprobs = batch.get("old_logprobs", jax.lax.stop_gradient(logprobs))
        log_ratios = logprobs - old_logprobs
        if options.importance_sampling_level == "sequence":  # Zheng et al. (2025)
            ratios = jnp.exp(_mean_of_each_episode(log_ratios, is_learned, batch["position_ids"]))
        else:
            ratios = jnp.exp(log_ratios)

        epsilon_high = options.epsilon if options.epsilon_high is None else options.epsilon_high
        lowest, highest = 1 - options.epsilon, 1 + epsilon_high
        advantages = batch["advantages"]
        is_clipped = (ratios < lowest) & (advantages < 0) | (ratios > highest) & (advantages > 0)
        losses = -advantages * jnp.where(is_clipped, ratios.clip(lowest, highest), ratios)
        metrics = {
            "entropy": entropies,
            "clip_ratio": is_clipped,
            "logprob_gap": jnp.abs(old_logprobs - batch["sampler_logprobs"]),
        }

        if options.beta:
            reference = fixed_reference(model, self.reference.of(model))
            difference = token_scores(reference, batch, options.temperature).logprobs - logprobs
            # Schulman's (2020) estimate, weighted for tokens that an older policy drew.
            metrics["kl"] = (jnp.expm1(difference) - difference) * jnp.exp(log_ratios)
            losses += options.beta * metrics["kl"]

        losses *= batch["token_weights"]
        if router_logits is not None:
            top_k = model.config.num_experts_per_tok
            imbalance = load_balancing_loss(router_logits, top_k, token_mask_of(batch))
            losses += balancing_weight * imbalance
        return LossSums.weighted(losses, is_learned, metrics, row_mask)

    @property
    def _rollout_options(self) -> RolloutOptions:
        assert self.rollouts is not None
        return self.rollouts

    def _balancing_weight(self, model: Model) -> float:
        """As in trl, the config's coefficient applies whether or not it asks for router logits."""
        if self.loss.router_aux_loss_coef is not None:
            return self.loss.router_aux_loss_coef
        config = getattr(model.config, "text_config", model.config)
        return getattr(config, "router_aux_loss_coef", 0.0) if _has_experts(model) else 0.0


def _has_experts(model: Model) -> bool:
    return bool(find_nodes(model, Experts))


def _mean_of_each_episode(values: ByToken, is_learned: jax.Array, positions: jax.Array) -> ByToken:
    """At each token, the mean over its episode's learned tokens."""

    @jax.vmap
    def in_row(values: jax.Array, is_learned: jax.Array, positions: jax.Array) -> jax.Array:
        episodes = jnp.cumsum(positions == 0) - 1
        sums = jax.ops.segment_sum(values * is_learned, episodes, len(values))
        counts = jax.ops.segment_sum(is_learned.astype(jnp.float32), episodes, len(values))
        return (sums / jnp.maximum(counts, 1))[episodes]

    return in_row(values, is_learned, positions)
