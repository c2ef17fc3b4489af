"""The one exception for bad input, and the checks and phrases that its messages share.

A message may be read in Python, on the command line or by an HTTP client. So word it for all
three, and put a fix that only a Python program can apply in `python_advice`.
"""

import difflib
import json
import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

Json = Any  # whatever `json.loads` can return
JsonObject = dict[str, Json]

_MAX_JSON_DEPTH = 100


class JaxModelsError(ValueError):
    """Something the caller can fix. The message names the cause and the fix.

    Where several things are wrong at once, `problems` holds a line for each.
    """

    def __init__(
        self,
        message: str,
        problems: Sequence[str] = (),
        advice: str = "",
        *,
        python_advice: str = "",
    ) -> None:
        lines = [message, *(f"  {problem}" for problem in problems), advice]
        self.problems = list(problems) or [message]
        # For a reader who can't change the program, such as a server's client.
        self.plain_message = "\n".join(line for line in lines if line)
        if python_advice:
            super().__init__(f"{self.plain_message} {python_advice}")
        else:
            super().__init__(self.plain_message)


def unknown(what: str, name: object, known: Iterable[str], *, guess: bool = True) -> str:
    """Say that `name` isn't one of `known`, and with `guess`, point at a likely misspelling."""
    choices = list(known)
    similar = difflib.get_close_matches(str(name), choices, n=1, cutoff=0.75) if guess else []
    hint = f" (did you mean {similar[0]!r}?)" if similar else ""
    return f"{what} {name!r} isn't supported{hint}; choose from {', '.join(choices)}"


def over_limit(name: str, value: object, limit: float) -> str:
    return f"{name} is {value!s:.20}, and the limit is {limit:,}."


def is_int(value: object, minimum: float = -math.inf) -> bool:
    """Whether `value` is a whole number of at least `minimum`. True and False aren't."""
    return isinstance(value, Integral) and is_number(value, minimum)


def is_number(value: object, minimum: float = -math.inf, maximum: float = math.inf) -> bool:
    """Whether `value` is a finite number within the bounds. True and False aren't."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    try:
        return math.isfinite(value) and minimum <= float(value) <= maximum
    except OverflowError:  # a whole number that no float can hold
        return False


def is_seed(value: object) -> bool:
    return is_int(value) and is_number(value, 0, 2**32 - 1)


def require_int(name: str, value: object, minimum: int, limit: float = math.inf) -> None:
    if isinstance(value, Integral) and int(value) > limit:
        raise JaxModelsError(over_limit(name, value, limit))
    if not is_int(value, minimum):
        raise JaxModelsError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_seed(seed: object) -> None:
    if not is_seed(seed):
        raise JaxModelsError(f"seed must be a whole number from 0 and below 2**32, not {seed!r}.")


def require_utf8(name: str, text: str) -> None:
    """Python passes undecodable bytes along as surrogates, which no tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise JaxModelsError(f"{name} holds bytes that aren't text. Convert it to UTF-8.") from None


def decode_json(text: str | bytes) -> Json:
    """`json.loads`. It also raises a ValueError for nesting that would overflow the stack later."""
    too_deep = f"it is nested more than {_MAX_JSON_DEPTH} deep"
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(too_deep) from None
    if _is_nested_too_deep(value):
        raise ValueError(too_deep)
    return value


def _is_nested_too_deep(value: Json) -> bool:
    """Walks a level at a time, since recursion is what a deep value would break."""
    level = [value]
    for _ in range(_MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True
