"""A program written against a release keeps working. tests/data has what releases stored."""

import json
from pathlib import Path

import pytest

from tests.surface import surface

pytestmark = pytest.mark.wheel
RELEASED = json.loads((Path(__file__).parent / "data" / "released-api.json").read_text())


def positional(arguments):
    return [each for each in arguments if " POSITIONAL" in each]


def test_every_released_name_argument_and_flag_is_still_offered():
    today, problems = surface(), []
    for name, released in RELEASED.items():
        if name not in today:
            problems.append(f"{name} is gone")
            continue
        problems += [f"{name} lost {each}" for each in released if each not in today[name]]
        if positional(today[name])[: len(positional(released))] != positional(released):
            problems.append(f"{name} has its arguments in another order")
        new = (
            each for each in today[name] if each not in released and not each.startswith("choice")
        )
        problems += [f"{name} now needs {each}" for each in new if " = " not in each]
    assert not problems, "\n".join(problems)
