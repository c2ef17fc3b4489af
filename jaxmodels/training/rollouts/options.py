"""GRPO's options, under the names and with the defaults of trl's `GRPOConfig`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from jaxmodels.errors import Json, is_int, is_number
from jaxmodels.training.requirements import (
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    SWITCH,
    OptionValue,
    OptionValues,
    Requirement,
    bad_values,
    one_of,
    refuse_options,
)

UserFunction = Callable[..., Any]  # a reward or a tool, which may be async


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """Those that the compiled step depends on."""

    temperature: float = 1.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    importance_sampling_level: str = "token"
    router_aux_loss_coef: float | None = None


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """Those that the host's work depends on."""

    # Sampling.
    num_generations: int = 8
    num_generations_eval: int | None = None
    max_new_tokens: int = 512
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    chat_template_kwargs: Mapping[str, Json] | None = None
    tools: Sequence[UserFunction] = ()
    max_tool_calling_iterations: int | None = None
    # Scoring.
    rewards: Sequence[UserFunction]
    reward_weights: Sequence[float] | None = None
    scale_rewards: str = "group"
    # Weighing the tokens.
    loss_type: str = "dapo"
    mask_truncated_completions: bool = False
    num_iterations: int = 1

    @property
    def chat_options(self) -> OptionValues:
        """Those that a chat template is given, as generation takes them."""
        options = {"tools": list(self.tools), "chat_template_kwargs": self.chat_template_kwargs}
        return {name: value for name, value in options.items() if value}


def _is_list_of(is_item: Callable[[object], bool]) -> Callable[[OptionValue], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_item, value))


_FRACTION = Requirement("from 0 to 1", lambda value: is_number(value, 0, 1))
_REQUIREMENTS = {
    "rewards": Requirement(
        "a list of functions", lambda value: _is_list_of(callable)(value) and len(value) > 0
    ),
    "reward_weights": Requirement("a list of numbers", _is_list_of(is_number)),
    "scale_rewards": one_of(["group", "batch", "none"]),
    "num_generations": Requirement(
        "at least 2, since a completion is compared with its group", lambda value: is_int(value, 2)
    ),
    "num_generations_eval": COUNT,
    "max_new_tokens": COUNT,
    "max_completion_length": COUNT,
    "temperature": POSITIVE,
    "top_k": Requirement(
        "0, or at least 2, since with 1 a group's completions are all the same",
        lambda value: is_int(value, 0) and value != 1,
    ),
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "repetition_penalty": POSITIVE,
    "chat_template_kwargs": Requirement("a dict", lambda value: isinstance(value, Mapping)),
    "tools": Requirement("a list of functions", _is_list_of(inspect.isroutine)),
    "max_tool_calling_iterations": COUNT,
    "loss_type": one_of(["dapo", "grpo", "dr_grpo"]),
    "importance_sampling_level": one_of(["token", "sequence"]),
    "epsilon": NOT_NEGATIVE,
    "epsilon_high": NOT_NEGATIVE,
    "beta": NOT_NEGATIVE,
    "num_iterations": COUNT,
    "mask_truncated_completions": SWITCH,
    "router_aux_loss_coef": NOT_NEGATIVE,
}
OPTION_NAMES = tuple(_REQUIREMENTS)


def checked_options(options: OptionValues) -> tuple[LossOptions, RolloutOptions]:
    """One error names every problem."""
    given = dict(options)
    if callable(given["rewards"]):
        given["rewards"] = [given["rewards"]]
    if isinstance(given.get("scale_rewards"), bool):
        given["scale_rewards"] = "group" if given["scale_rewards"] else "none"
    refuse_options(bad_values(_REQUIREMENTS, given) or _conflicts(given))
    if "max_completion_length" in given:  # trl's name for it
        given["max_new_tokens"] = given.pop("max_completion_length")

    def values_for(cls: type) -> OptionValues:
        return {field.name: given[field.name] for field in fields(cls) if field.name in given}

    return LossOptions(**values_for(LossOptions)), RolloutOptions(**values_for(RolloutOptions))


def _conflicts(given: OptionValues) -> list[str]:
    problems = []
    if "max_new_tokens" in given and "max_completion_length" in given:
        problems.append("max_new_tokens and max_completion_length are one option, so give one")
    if len(given.get("reward_weights", given["rewards"])) != len(given["rewards"]):
        problems.append(f"reward_weights needs one for each of {len(given['rewards'])} rewards")
    if "max_tool_calling_iterations" in given and not given.get("tools"):
        problems.append("max_tool_calling_iterations needs tools")
    names = [tool.__name__ for tool in given.get("tools", ())]
    if len(set(names)) < len(names):
        problems.append(f"each tool needs a name of its own, and these are {', '.join(names)}")
    return problems
