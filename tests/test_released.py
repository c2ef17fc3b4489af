"""A program that follows the last release's docs keeps working, or the changelog says what to do.

tests/data/released-api.json has what those docs showed. Any of it may go or change, if a later
section of CHANGELOG.md has a table row with the change and its upgrade step. The change must name
it in backticks: `name` for a function, a class or a member, `name=` for an argument, and `--name`
for a flag or one of its choices.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.surface import offered

pytestmark = pytest.mark.wheel
ROOT = Path(__file__).parents[1]


class Break(NamedTuple):
    description: str
    spelling: str  # by which the changelog names it


def breaks(released, today):
    for name, details in released.items():
        owner = re.split(r"\(\)\.|\.", name)[0]
        if owner != name and owner in released and owner not in today:
            continue  # it has gone with its class or its function
        spelling = re.split(r"[ .]", name.removesuffix(".__call__"))[-1]
        if name not in today:
            yield Break(f"{name} is gone", spelling)
        elif name.startswith("jaxmodels "):
            takes_value = ["VALUE" in flag for flag in (details, today[name])]
            if takes_value[0] != takes_value[1] or set(details) - set(today[name]):
                yield Break(f"{name} no longer takes what it did", spelling)
        else:
            yield from argument_breaks(name, details, today[name])


def argument_breaks(name, released, today):
    def names(arguments):
        return [argument.removesuffix("=") for argument in arguments if "*" not in argument]

    def positional(arguments):
        return names(arguments[: arguments.index("*")] if "*" in arguments else arguments)

    for argument in names(released):
        if argument not in names(today) and "**" not in today:
            yield Break(f"{name} has lost the argument {argument}", f"{argument}=")
    for place, argument in enumerate(positional(released)):
        if argument in names(today) and positional(today)[place : place + 1] != [argument]:
            yield Break(f"{name} takes {argument} in another place", f"{argument}=")
    for argument in names(today):
        if argument in today and argument not in released:
            yield Break(f"{name} now needs {argument}", f"{argument}=")


def announced(changelog, version):
    """The names in those changes since `version` that have an upgrade step."""
    since = changelog.partition(f"\n## {version}\n")[0]
    changes = re.findall(r"^\| (.+) \| \S.* \|$", since, re.MULTILINE)
    code = " ".join(span for change in changes for span in re.findall(r"`([^`]+)`", change))
    words = re.findall(r"--[\w-]+|-\w\b|\w+=?", code)
    return {*words, *(word.removesuffix("=") for word in words)}


def test_what_the_last_release_documented_still_works_or_has_an_upgrade_step():
    released = json.loads((ROOT / "tests" / "data" / "released-api.json").read_text())
    named = announced((ROOT / "CHANGELOG.md").read_text("utf-8"), released.pop("version"))
    silent = [
        f"{description}, and no upgrade step names `{spelling}`"
        for description, spelling in breaks(released, offered())
        if spelling not in named
    ]
    assert not silent, "\n".join(silent)


@pytest.mark.parametrize(
    ("released", "today", "spellings"),
    [
        ({"f": ["a", "b="]}, {"f": ["a=", "b=", "*", "c="], "g": []}, []),
        ({"f": ["*", "a=", "b="]}, {"f": ["b=", "**"]}, []),
        ({"C": [], "C.m": [], "C.m().x": []}, {}, ["C"]),
        ({"C": [], "C.m": [], "f().x": []}, {"C": []}, ["m", "x"]),
        ({"f": ["a", "b="]}, {"f": ["a"]}, ["b="]),
        ({"f": ["a", "b="]}, {"f": ["a", "*", "b="]}, ["b="]),
        ({"f": ["a="]}, {"f": ["a", "*", "c"]}, ["a=", "c="]),
        ({"jaxmodels c --x": ["VALUE", "p"]}, {"jaxmodels c --x": ["VALUE", "q"]}, ["--x"]),
        ({"jaxmodels c --x": ["VALUE", "p"]}, {"jaxmodels c --x": ["VALUE", "p", "q"]}, []),
    ],
)
def test_only_a_change_that_stops_a_program_is_a_break(released, today, spellings):
    assert [change.spelling for change in breaks(released, today)] == spellings


def test_only_a_later_change_with_an_upgrade_step_announces_a_break():
    changelog = (
        "## 0.2\n`listed`\n| `jm.f`, `key=` and `--x-y` are gone. | Use `g`. |\n| `h` went. |  |\n"
        "\n## 0.1\n| `old` is gone. | Use another. |\n"
    )
    assert announced(changelog, "0.1") == {"jm", "f", "key=", "key", "--x-y"}
