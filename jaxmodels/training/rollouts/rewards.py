"""Scoring episodes with functions that have trl's signature, and turning that into advantages."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import numpy as np

from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.training.feed import FeedError
from jaxmodels.training.rollouts.calling import name_of, outcomes
from jaxmodels.training.rollouts.episodes import Episode
from jaxmodels.training.rollouts.options import UserFunction

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_ABOUT_THE_RUN = ("trainer_state", "log_metric", "log_extra")
_ADDED_TO_DEVIATION = 1e-4


class TrainerState(NamedTuple):
    """The fields of transformers' class by which a reward can follow a schedule."""

    global_step: int
    max_steps: int
    epoch: float


class Scores(NamedTuple):
    """All that the rewards said of some episodes, as JSON."""

    by_reward: dict[str, list[float | None]]  # None where one doesn't apply
    metrics: dict[str, float]  # from `log_metric`
    extras: dict[str, list[str]]  # from `log_extra`, with a text for each episode


class Rewards:
    """Some functions, for rows that have these `columns` beside their prompt."""

    def __init__(
        self,
        functions: Sequence[UserFunction],
        weights: Sequence[float] | None,
        columns: Collection[str],
    ) -> None:
        self._functions = dict(zip(reward_names(functions), functions, strict=True))
        self._weights = np.ones(len(functions)) if weights is None else np.array(weights, float)
        self._columns = [name for name in columns if name not in _ALWAYS_GIVEN + _ABOUT_THE_RUN]
        offered = [*_ALWAYS_GIVEN, *self._columns, *_ABOUT_THE_RUN]
        self._keywords = {
            name: _keywords_for(name, function, offered)
            for name, function in self._functions.items()
        }

    def score(self, episodes: Sequence[Episode], state: TrainerState) -> Scores:
        """Raises a `FeedError` that names the row, if a function fails or its reward is bad."""
        log = _Log()
        calls = [partial(self._call, name, episodes, state, log) for name in self._functions]
        by_reward = {}
        for name, outcome in zip(self._functions, outcomes(calls), strict=True):
            if isinstance(outcome, Exception):
                row = self._row_that_raises(name, episodes, state)
                raise FeedError(
                    f"The reward {name} failed on {row}, with {type(outcome).__name__}: {outcome}"
                ) from outcome
            by_reward[name] = _checked_rewards(name, outcome, episodes)
        metrics = {name: fmean(values) for name, values in log.metrics.items()}
        return Scores(by_reward, metrics, log.extras)

    def totals(self, scores: Scores) -> np.ndarray:
        """Each episode's weighted sum, or NaN if no function applies to it."""
        table = np.array(list(scores.by_reward.values()), float).T
        return np.where(np.isnan(table).all(axis=1), np.nan, np.nan_to_num(table) @ self._weights)

    def _call(
        self, name: str, episodes: Sequence[Episode], state: TrainerState, log: "_Log"
    ) -> object:
        lists: JsonObject = {
            column: [episode.prompt.columns.get(column) for episode in episodes]
            for column in self._columns
        }
        lists["prompts"] = [episode.prompt.columns["prompt"] for episode in episodes]
        lists["completions"] = [episode.completion for episode in episodes]
        lists["completion_ids"] = [episode.ids for episode in episodes]
        offered = {"trainer_state": state, "log_metric": log.metric, "log_extra": log.extra}
        for key in lists.keys() & self._keywords[name]:
            # Copies, so that a function which appends to a prompt changes no row and no token.
            offered[key] = [copy.deepcopy(item) for item in lists[key]]
        return self._functions[name](**{key: offered[key] for key in self._keywords[name]})

    def _row_that_raises(self, name: str, episodes: Sequence[Episode], state: TrainerState) -> str:
        """A function takes the whole batch, so it is tried on each row's episodes alone."""
        groups = groupby(episodes, key=lambda episode: episode.prompt.name)
        by_row = {row: list(group) for row, group in groups}
        for row, group in by_row.items():
            (outcome,) = outcomes([partial(self._call, name, group, state, _Log())])
            if isinstance(outcome, Exception):
                return row
        return f"the batch of {', '.join(by_row):.300}"


class _Log:
    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: dict[str, list[str]] = {}

    def metric(self, name: str, value: float) -> None:
        self.metrics[name].append(float(value))

    def extra(self, column: str, values: Sequence[object]) -> None:
        self.extras[column] = [str(value) for value in values]


def reward_names(functions: Sequence[UserFunction]) -> list[str]:
    """Functions that share a name, as lambdas do, are numbered."""
    names = [name_of(function) for function in functions]
    return [
        f"{name}_{number}" if names.count(name) > 1 else name
        for number, name in enumerate(names, 1)
    ]


def advantages_of(rewards: np.ndarray, scale: str) -> np.ndarray:
    """For (groups, episodes). A NaN is left out of its group, and has no advantage."""
    groups = np.ma.masked_invalid(rewards)
    advantages = groups - groups.mean(axis=1, keepdims=True)
    if scale != "none":
        deviations = groups.std(axis=1 if scale == "group" else None, ddof=1, keepdims=True)
        advantages /= deviations + _ADDED_TO_DEVIATION
    return np.where(are_equal(rewards)[:, None], 0, advantages.filled(0))


def are_equal(rewards: np.ndarray) -> np.ndarray:
    """For each group, whether its rewards don't differ, so that it teaches nothing."""
    return (np.ma.masked_invalid(rewards).ptp(axis=1) == 0).filled(True)


def _keywords_for(name: str, function: UserFunction, offered: list[str]) -> list[str]:
    """Those that it takes. One that needs any other is refused now, before the weights load."""
    signature = inspect.signature(function)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        keywords = [keyword for keyword in offered if keyword in signature.parameters]
    else:
        keywords = offered
    try:
        signature.bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise JaxModelsError(
            f"The reward {name} can't be called: {error}. It is given these lists, by name: "
            f"{', '.join(key for key in offered if key not in _ABOUT_THE_RUN)}."
        ) from None
    return keywords


def _checked_rewards(name: str, result: Json, episodes: Sequence[Episode]) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(episodes):
        raise FeedError(
            f"The reward {name} must return a list with a number for each of {len(episodes)} "
            f"completions, not {result!r:.80}."
        )
    for value, episode in zip(values, episodes, strict=True):
        if value is not None and not _is_finite(value):
            raise FeedError(
                f"The reward {name} gave {value!r:.40} for {episode.prompt.name}. It must give a "
                "finite number, or None where it doesn't apply."
            )
    return [None if value is None else float(value) for value in values]


def _is_finite(value: Json) -> bool:
    is_scalar = hasattr(value, "__float__") and np.ndim(value) == 0 and not isinstance(value, str)
    return is_scalar and abs(float(value)) <= np.finfo(np.float32).max.item()
