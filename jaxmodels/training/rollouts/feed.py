"""The feed of reinforcement learning: sample episodes, score them, and pack them into a batch."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np

from jaxmodels.data.dataset import Dataset
from jaxmodels.errors import JsonObject
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.sharding.hosts import as_on_first_host
from jaxmodels.training.feed import Feed, FeedSetup, Learner, Measure, StepBatch
from jaxmodels.training.rollouts.batches import BatchShape, episode_batch
from jaxmodels.training.rollouts.episodes import Episode, EpisodeSampler, PromptRow
from jaxmodels.training.rollouts.options import RolloutOptions
from jaxmodels.training.rollouts.rewards import (
    Rewards,
    Scores,
    TrainerState,
    advantages_of,
    are_equal,
)
from jaxmodels.training.rollouts.scoring import batch_logprobs

# The user is told once if, over this many batches, this share of the groups has taught nothing.
_BATCHES_WATCHED = 5
_NEARLY_ALL = 0.9


class _Rollouts(NamedTuple):
    episodes: list[Episode]
    scores: Scores
    rewards: np.ndarray  # (prompts, episodes of each), with NaN where no function applies


class RolloutFeed(Feed):
    """A batch depends only on the seed, its number and the weights, so a run resumes exactly."""

    has_samples = True

    def __init__(self, setup: FeedSetup, model: CausalLM, options: RolloutOptions) -> None:
        """`model` may be abstract."""
        super().__init__(setup)
        self.steps_per_batch = options.num_iterations
        self._options = options
        self._mesh = model.mesh
        self._steps = setup.count_steps(self.steps_per_epoch)
        self._steps_taken = 0

        tokens = setup.data.tokens
        columns = {name: None for objects in tokens.objects.values() for name in objects["row"]}
        del columns["prompt"]
        self._rewards = Rewards(options.rewards, options.reward_weights, columns)

        self._eval_generations = options.num_generations_eval or options.num_generations
        prompts = min(setup.data.batching.batch_size, setup.data.row_count)
        self._capacity = max(prompts * options.num_generations, self._eval_generations)
        longest_prompt = int(tokens.lengths(np.arange(len(tokens))).max())
        self._sampler = EpisodeSampler(
            model, setup.tokenizer, options, self._capacity, longest_prompt
        )
        self._sampler.require_continuable(_prompt_row(setup.data, 0))
        self._shape = BatchShape.holding(
            prompts * options.num_generations,
            self._sampler.longest_episode,
            replicas=model.layout.shards("batch"),
            accumulate=setup.accumulate,
            budget=platform_of(model.layout).tokens_per_batch,
        )

        self._latest: dict[int, StepBatch] = {}  # by the batch's number
        batch_count = -(-self._steps // self.steps_per_batch)
        self._equal_shares: deque[float] = deque(maxlen=min(_BATCHES_WATCHED, batch_count))
        self._warnings_given: set[str] = set()

    def batch(self, step: int, learner: Learner) -> StepBatch:
        self._steps_taken = step
        number = step // self.steps_per_batch
        if number in self._latest:
            return replace(self._latest[number], samples=())
        self._latest = {number: self._new_batch(number, cast(CausalLM, learner.model))}
        return self._latest[number]

    def prefetch(self, step: int) -> None:
        """Nothing can be sampled until the update is done."""
        self._steps_taken = step

    def past_batch(self, step: int) -> StepBatch | None:
        return self._latest.get(step // self.steps_per_batch)

    def evaluate(self, learner: Learner, measure: Measure) -> dict[str, float]:
        """With the same draws each time, so that less of a change is luck."""
        held_out, model = self.setup.held_out, cast(CausalLM, learner.model)
        prompts = [_prompt_row(held_out, index) for index in held_out.examples]
        size = self._capacity // self._eval_generations
        parts = [
            self._roll_out(
                model,
                prompts[start : start + size],
                self._eval_generations,
                self._seed(start, is_held_out=True),
            )
            for start in range(0, len(prompts), size)
        ]
        return self._metrics(parts)

    def _new_batch(self, number: int, model: CausalLM) -> StepBatch:
        data, options = self.setup.data, self._options
        prompts = [_prompt_row(data, index) for index in data.examples_at(number)]
        seed = self._seed(number, is_held_out=False)
        rollouts = self._roll_out(model, prompts, options.num_generations, seed)
        advantages = advantages_of(rollouts.rewards, options.scale_rewards).ravel()

        arrays = episode_batch(rollouts.episodes, advantages, self._shape, options)
        if options.num_iterations > 1:
            # The trainer's own, or in bfloat16 rounding would pass for a change of the policy.
            arrays["old_logprobs"] = batch_logprobs(
                model, arrays, self._shape.microbatches, options.temperature
            )
        metrics = self._metrics([rollouts])
        self._watch_for_equal_rewards(metrics["equal_groups"])
        if options.mask_truncated_completions and metrics["truncated"] == 1:
            self._say_once(
                "truncated",
                "All of a batch's completions ran out of tokens, so with "
                "mask_truncated_completions it teaches nothing. Raise max_new_tokens.",
            )
        return StepBatch(
            arrays,
            self._shape.microbatches,
            token_count=sum(episode.sampled_length for episode in rollouts.episodes),
            metrics=metrics,
            samples=_first_group(rollouts, advantages),
        )

    def _roll_out(
        self, model: CausalLM, prompts: Sequence[PromptRow], count: int, seed: int
    ) -> _Rollouts:
        episodes = self._sampler.sample(model, prompts, count, seed)
        taken = self._steps_taken
        state = TrainerState(taken, self._steps, epoch=taken / self.steps_per_epoch)
        scores = Scores(
            *as_on_first_host(self._mesh, partial(self._rewards.score, episodes, state))
        )
        return _Rollouts(episodes, scores, self._rewards.totals(scores).reshape(-1, count))

    def _seed(self, number: int, *, is_held_out: bool) -> int:
        entropy = [self.setup.data.batching.seed, int(is_held_out), number]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def _metrics(self, parts: Sequence[_Rollouts]) -> dict[str, float]:
        episodes = [episode for part in parts for episode in part.episodes]
        rewards = np.concatenate([part.rewards for part in parts])
        scored = rewards[~np.isnan(rewards)]
        metrics = {
            "reward": float(scored.mean()) if scored.size else 0.0,
            "reward_std": float(scored.std(ddof=1)) if scored.size > 1 else 0.0,
            "equal_groups": float(are_equal(rewards).mean()),
            "completion_length": fmean(episode.sampled_length for episode in episodes),
            "truncated": fmean(episode.is_truncated for episode in episodes),
        }
        if self._options.tools:
            metrics["tool_calls"] = fmean(episode.tool_calls for episode in episodes)
            metrics["tool_failures"] = fmean(episode.tool_failures for episode in episodes)

        others: dict[str, list[float]] = {}
        for part in parts:
            for name, values in part.scores.by_reward.items():
                given = [value for value in values if value is not None]
                others.setdefault(f"rewards/{name}", []).extend(given)
            for name, value in part.scores.metrics.items():
                others.setdefault(f"logged/{name}", []).append(value)
        return metrics | {name: fmean(values) for name, values in others.items() if values}

    def _watch_for_equal_rewards(self, share: float) -> None:
        shares = self._equal_shares
        shares.append(share)
        if len(shares) == shares.maxlen and fmean(shares) >= _NEARLY_ALL:
            self._say_once(
                "equal",
                f"In {fmean(shares):.0%} of the latest groups, all completions got the same "
                "reward, and such a group teaches nothing. Unless the task is learned, give "
                "partial credit, or raise num_generations or the temperature.",
            )

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._warnings_given:
            self._warnings_given.add(topic)
            self.setup.say(message)


def _prompt_row(data: Dataset, index: int) -> PromptRow:
    example = data.tokens.example(index)
    return PromptRow(data.tokens.row_names[index], example["row"], example["input_ids"].tolist())


def _first_group(rollouts: _Rollouts, advantages: np.ndarray) -> list[JsonObject]:
    samples = []
    for index, reward in enumerate(rollouts.rewards[0].tolist()):
        episode, scores = rollouts.episodes[index], rollouts.scores
        samples.append(
            {
                "row": episode.prompt.name,
                "prompt": episode.prompt.columns["prompt"],
                "completion": episode.completion,
                "reward": None if np.isnan(reward) else reward,
                "advantage": float(advantages[index]),
                "rewards": {name: values[index] for name, values in scores.by_reward.items()},
                "logged": {
                    name: values[index]
                    for name, values in scores.extras.items()
                    if index < len(values)
                },
            }
        )
    return samples
