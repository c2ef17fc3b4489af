"""`Feed`: what gives each step of a run its batch, and measures the held-out rows.

This one deals out a `Dataset`. `rollouts.feed` has one whose batches the model writes itself.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxmodels.data.dataset import Dataset
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.tasks import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Measure = Callable[[Iterable[Batch]], dict[str, float]]  # the objective's means over some batches


class FeedError(JaxModelsError):
    """A feed has failed, as when a reward raises. The run's state is sound, and is saved."""


class Learner(Protocol):
    """A training state."""

    @property
    def model(self) -> Model: ...


class FeedSetup(NamedTuple):
    """What a run offers its feed."""

    data: Dataset
    held_out: Dataset
    tokenizer: "PreTrainedTokenizerBase"
    accumulate: int
    count_steps: Callable[[int], int]  # of the whole run, from those of an epoch
    say: Callable[[str], None]


@dataclass(frozen=True)
class StepBatch:
    """One step's batch, and what is recorded of it.

    Attributes:
        arrays: For `train_step`.
        microbatches: How many parts to take it in.
        token_count: Without its padding.
        metrics: For the step's record.
        samples: For people to read, such as some completions.
    """

    arrays: Batch
    microbatches: int
    token_count: int
    metrics: Mapping[str, float] = field(default_factory=dict)
    samples: Iterable[JsonObject] = ()


class Feed:
    """Steps are counted from 0 here.

    Attributes:
        steps_per_batch: How many updates are made on each batch. A run saves only between two.
        has_samples: Whether its batches come with any.
    """

    steps_per_batch = 1
    has_samples = False

    def __init__(self, setup: FeedSetup) -> None:
        self.setup = setup
        self._prefetched: dict[int, StepBatch] = {}

    @property
    def steps_per_epoch(self) -> int:
        return self.setup.data.steps_per_epoch * self.steps_per_batch

    def batch(self, step: int, learner: Learner) -> StepBatch:
        return self._prefetched.pop(step, None) or self._dealt(step)

    def prefetch(self, step: int) -> None:
        """Do what can be done for this step while the devices work on the one before."""
        self._prefetched = {step: self._dealt(step)}

    def past_batch(self, step: int) -> StepBatch | None:
        """The batch that this step had, unless it can't be had again."""
        return self._dealt(step)

    def evaluate(self, learner: Learner, measure: Measure) -> dict[str, float]:
        held_out = self.setup.held_out
        return measure(held_out.batch(index) for index in range(held_out.steps_per_epoch))

    def _dealt(self, step: int) -> StepBatch:
        data = self.setup.data
        return StepBatch(data.batch(step), self.setup.accumulate, data.count_tokens(step))
