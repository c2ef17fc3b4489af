"""What the value of a training option must be, and the lines that name the bad ones."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jaxmodels.errors import JaxModelsError, is_int, is_number

OptionValue = Any  # whatever a caller passed, until it has been checked
OptionValues = Mapping[str, OptionValue]


class Requirement(NamedTuple):
    description: str
    is_met_by: Callable[[OptionValue], bool]


COUNT = Requirement("a whole number above 0", lambda value: is_int(value, 1))
POSITIVE = Requirement("above 0", lambda value: is_number(value) and value > 0)
NOT_NEGATIVE = Requirement("a number of at least 0", lambda value: is_number(value, 0))
SWITCH = Requirement("True or False", lambda value: isinstance(value, bool))


def one_of(choices: Collection[str]) -> Requirement:
    return Requirement(" or ".join(choices), lambda value: value in tuple(choices))


def bad_values(requirements: Mapping[str, Requirement], given: OptionValues) -> list[str]:
    return [
        f"{name} must be {requirement.description}, not {given[name]!r:.100}"
        for name, requirement in requirements.items()
        if name in given and not requirement.is_met_by(given[name])
    ]


def refuse_options(problems: list[str]) -> None:
    if problems:
        raise JaxModelsError("These training options aren't valid:", problems)
