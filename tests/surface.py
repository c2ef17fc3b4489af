"""What a program can call: names, members, arguments and flags.

`offered()` is all that the code has today, and `documented()` the part that the docs show, which a
release promises. At a release, record that:

    python -m tests.surface > tests/data/released-api.json

Each entry maps a name to a list. For a callable, that is its arguments, as in
`"load": ["source", "*", "mesh=", ...]`, where `=` marks an optional one. For a flag, it is its
choices, after "VALUE" if it takes one. `plan().label` is a member of what `jm.plan` returns, whose
class may have any name, since no program imports it. Defaults aren't recorded.
"""

import argparse
import dataclasses
import dis
import inspect
import json
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, get_args

import jaxmodels as jm
from jaxmodels.cli.arguments import _parser

API_REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
ONLY_RETURNED = ("Completion", "TrainState", "Update")  # programs never call their constructors


class Entry(NamedTuple):
    name: str
    details: list[str]
    headings: list[str] | None = None  # any of which documents it. None if it needs none


def offered():
    return {entry.name: entry.details for entry in entries()}


def documented():
    headings = set(re.findall(r"^#+ `(.+)`$", API_REFERENCE.read_text("utf-8"), re.MULTILINE))
    return {
        entry.name: entry.details
        for entry in entries()
        if entry.headings is None or headings.intersection(entry.headings)
    }


def entries():
    for name in jm.__all__:
        value = getattr(jm, name)
        if inspect.isclass(value):
            yield Entry(name, [] if name in ONLY_RETURNED else arguments(value.__init__))
            yield from members(name, value, with_results=True)
        else:
            yield Entry(name, arguments(value))
            yield from result_members(name, value)
    yield from flags()


def members(name, cls, *, with_results):
    lineage = [base for base in cls.__mro__ if is_in_the_package(base)]
    for field in fields(cls):
        yield Entry(f"{name}.{field}", [], [cls.__name__, f"jm.{cls.__name__}"])
    for attribute in {attribute for base in lineage for attribute in instance_attributes(base)}:
        if not hasattr(cls, attribute):  # to a program, it is as good as a property
            yield Entry(f"{name}.{attribute}", [], [])
    for member in sorted({member for base in lineage for member in vars(base)} - {*fields(cls)}):
        if member.startswith("_") and member != "__call__":
            continue
        value = getattr(cls, member)
        is_method = inspect.isroutine(value) and callable(value)
        headings = [f"{base.__name__}.{member}" for base in lineage]
        yield Entry(f"{name}.{member}", arguments(value) if is_method else [], headings)
        if is_method and with_results:
            yield from result_members(f"{name}.{member}", value)


def instance_attributes(cls):
    constructor = vars(cls).get("__init__")
    code = dis.get_instructions(constructor) if inspect.isfunction(constructor) else ()
    assigned = [instruction.argval for instruction in code if instruction.opname == "STORE_ATTR"]
    return [*assigned, *inspect.get_annotations(cls)]


def result_members(name, function):
    annotation = inspect.signature(function).return_annotation
    if isinstance(annotation, str):
        with suppress(NameError):  # it may name what only a type checker imports
            annotation = eval(annotation, inspect.unwrap(function).__globals__)
    for cls in classes_in(annotation):
        if cls.__name__ not in jm.__all__:
            yield from members(f"{name}()", cls, with_results=False)


def classes_in(annotation):
    if inspect.isclass(annotation) and is_in_the_package(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from classes_in(argument)


def is_in_the_package(cls):
    return cls.__module__.startswith("jaxmodels.")


def fields(cls):
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    else:
        names = getattr(cls, "_fields", ())
    return [name for name in names if not name.startswith("_")]


def arguments(function):
    listed = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.KEYWORD_ONLY):
            listed += [] if "*" in listed else ["*"]
        if parameter.kind is parameter.VAR_KEYWORD:
            listed.append("**")
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            listed.append(parameter.name + ("" if parameter.default is parameter.empty else "="))
    return listed


def flags():
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            details = [] if action.nargs == 0 else ["VALUE", *(action.choices or ())]
            for flag in action.option_strings:
                yield Entry(f"jaxmodels {command} {flag}", details)


if __name__ == "__main__":
    record = {"version": version("jaxmodels")} | dict(sorted(documented().items()))
    lines = (f"{json.dumps(name)}: {json.dumps(details)}" for name, details in record.items())
    print("{\n" + ",\n".join(lines) + "\n}")
