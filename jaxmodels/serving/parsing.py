"""From the bytes of a body to its class in `protocol.py`, at a bounded cost."""

import json
import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxmodels.errors import Json, JsonObject, decode_json
from jaxmodels.serving.errors import ApiError
from jaxmodels.serving.protocol import BodyT

# Parsing stops every other thread, and makes a hundred bytes of objects out of two of JSON.
MAX_VALUES = 2_000_000
MAX_STRUCTURES = 250_000  # strings, lists and objects
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

# In place of pydantic's messages that speak of Python.
_REASONS = {
    "extra_forbidden": "This server doesn't support it",
    "missing": "It is required",
    "model_type": "It must be an object",
    "dict_type": "It must be an object",
    "model_attributes_type": "It must be an object",
    "union_tag_invalid": "Its type must be one of {expected_tags}",
    "union_tag_not_found": "It needs a type",
    "too_long": "It has {actual_length:,} items, and the limit is {max_length:,}",
    "too_short": "It must not be empty",
    "string_unicode": "It must be valid Unicode",
}


def parse_body(body_class: type[BodyT], data: bytes) -> BodyT:
    return validated(body_class, _json_object(data))


def validated(body_class: type[BodyT], given: JsonObject) -> BodyT:
    try:
        return body_class.model_validate(given)
    except ValidationError as error:
        raise _first_problem(error, given) from None


def _json_object(data: bytes) -> JsonObject:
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
    """Count the values without parsing: remove the strings, and count the punctuation."""
    skeleton, num_strings = _STRING.subn("", text, count=MAX_STRUCTURES + 1)
    if num_strings + skeleton.count("[") + skeleton.count("{") > MAX_STRUCTURES:
        raise ApiError(f"The body has over {MAX_STRUCTURES:,} strings, lists and objects.")
    if skeleton.count(",") >= MAX_VALUES:
        raise ApiError(f"The body has over {MAX_VALUES:,} values.")


def _first_problem(error: ValidationError, given: JsonObject) -> ApiError:
    """The best account of what is wrong with the first bad field."""
    problems = error.errors(include_input=False, include_url=False)
    field = problems[0]["loc"][:1]  # empty if the body as a whole is at fault

    def how_informative(problem: ErrorDetails) -> tuple[int, bool]:
        """Each member of a union complains. The one that got furthest says the most."""
        is_only_the_wrong_type = problem["type"].endswith("_type")
        return len(_path(problem, given)), not is_only_the_wrong_type

    in_field = [problem for problem in problems if problem["loc"][:1] == field]
    problem = max(in_field, key=how_informative)
    reason = problem["msg"]
    if problem["type"] in _REASONS:
        reason = _REASONS[problem["type"]].format(**problem.get("ctx", {}))
    path_in_field = ".".join(f"{step!s:.100}" for step in _path(problem, given)[1:])
    param = f"{field[0]!s:.100}" if field else None
    return ApiError(f"{path_in_field}: {reason}." if path_in_field else f"{reason}.", param)


def _path(problem: ErrorDetails, value: Json) -> list[str | int]:
    """The keys and indices that lead to it, without pydantic's names for the members of unions."""
    path: list[str | int] = []
    tagged: Json = None
    for step in problem["loc"]:
        is_key = isinstance(value, dict) and step in value
        if is_key and value is not tagged and value.get("type") == step:  # a union's, not a key
            tagged = value
            continue
        is_index = isinstance(value, list) and isinstance(step, int)
        if is_key or is_index:
            value = value[step]
            path.append(step)
    if problem["type"] == "missing":
        path.append(problem["loc"][-1])
    return path
