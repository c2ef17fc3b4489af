"""From the bytes of a body to its class in `protocol.py`, at a bounded cost."""

import json
import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxmodels.errors import decode_json
from jaxmodels.serving.errors import ApiError
from jaxmodels.serving.protocol import OFF, WITHOUT_EFFECT, B

# Parsing stops every other thread, and makes a hundred bytes of objects out of two of JSON.
MOST_VALUES = 2_000_000
MOST_STRUCTURES = 250_000  # strings, lists and objects
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

# In place of pydantic's messages that speak of Python.
_REASONS = {
    "extra_forbidden": "This server doesn't support it",
    "missing": "It is required",
    "model_type": "It must be an object",
    "dict_type": "It must be an object",
    "too_long": "It has {actual_length:,} items, and the limit is {max_length:,}",
    "too_short": "It must not be empty",
    "string_unicode": "It must be valid Unicode",
}


def parse_body(cls: type[B], data: bytes) -> B:
    """A field that is null counts as absent."""
    given = {
        name: value
        for name, value in _json_object(data).items()
        if value is not None and name not in WITHOUT_EFFECT and value != OFF.get(name)
    }
    try:
        return cls.model_validate(given)
    except ValidationError as error:
        raise _first_problem(error, given) from None


def _json_object(data: bytes) -> dict[str, object]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ApiError("The body isn't valid UTF-8.") from None
    _require_few_values(text)
    try:
        fields = decode_json(text)
    except json.JSONDecodeError as error:
        raise ApiError(f"The body isn't valid JSON: {error}") from None
    except ValueError:
        raise ApiError("The body is nested too deeply, or has a number that is too long.") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    return fields


def _require_few_values(text: str) -> None:
    skeleton, strings = _STRING.subn("", text, count=MOST_STRUCTURES + 1)
    if strings + skeleton.count("[") + skeleton.count("{") > MOST_STRUCTURES:
        raise ApiError(f"The body has over {MOST_STRUCTURES:,} strings, lists and objects.")
    if skeleton.count(",") >= MOST_VALUES:
        raise ApiError(f"The body has over {MOST_VALUES:,} values.")


def _first_problem(error: ValidationError, given: dict[str, object]) -> ApiError:
    problems = error.errors(include_input=False, include_url=False)
    field = problems[0]["loc"][:1]
    # Each member of a union complains. The one that got furthest says the most.
    problem = max(
        (problem for problem in problems if problem["loc"][:1] == field),
        key=lambda problem: (len(_path(problem, given)), not problem["type"].endswith("_type")),
    )
    reason = problem["msg"]
    if problem["type"] in _REASONS:
        reason = _REASONS[problem["type"]].format(**problem.get("ctx", {}))
    inner = ".".join(f"{step!s:.100}" for step in _path(problem, given)[1:])
    param = f"{field[0]!s:.100}" if field else None
    return ApiError(f"{inner}: {reason}." if inner else f"{reason}.", param)


def _path(problem: ErrorDetails, given: object) -> list[str | int]:
    """The keys and indices that lead to it, without pydantic's names for the members of unions."""
    path: list[str | int] = []
    for step in problem["loc"]:
        is_key = isinstance(given, dict) and step in given
        if is_key or (isinstance(given, list) and isinstance(step, int)):
            given = given[step]  # type: ignore[index]
            path.append(step)
    return [*path, problem["loc"][-1]] if problem["type"] == "missing" else path
